"""`decide`, and the deadline."""

import itertools
import time

import gymnasium as gym
import numpy as np
import pytest
import toys
from gymnasium import spaces
from helpers import ROOT, learn

import rlloop
from rlloop.run import logs

LINE = spaces.Box(-1, 1, (1,))


class Noisy(toys.Point):
    def __init__(self, gain=0.1):
        self.gain = gain

    def step(self, action):
        self.x = 0.9 * self.x + self.gain * action + self.np_random.normal(0, 0.02, 2)
        return self.x.astype(np.float32), -float(np.abs(self.x - np.sign(self.x[::-1])).sum()), False, False, {}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Mostly random steps: left to itself the agent holds one action, and intervals are for data like the data."""
    settings = [
        "steps=1520",
        "explore.warmup=1500",
        "value=none",
        "learn.every=100",
        "model.updates=2",
        "planner.horizon=6",
    ]
    return learn(lambda: gym.wrappers.TimeLimit(Noisy(), 50), tmp_path_factory.mktemp("run"), *settings).run_dir


@pytest.mark.parametrize(
    ("env", "overrides"),
    [
        ("Point-v0", ""),
        ("Point-v0", "explore.noise=0"),
        ("Point-v0", "signals.setpoints=[1] limits.move=0.2 move_cost=0.1"),
        ("Point-v0", "planner._target_=toys.Constant"),
        ("Point-v0", "planner=gradient backend=torch"),
        ("Corridor-v0", "planner.horizon=0"),
        ("CartPole-v1", "model.history=2 model.linear=false"),
    ],
)
def test_deciding_is_the_same_step_as_acting(env, overrides):
    one = learn(env, "run", *overrides.split())
    other, env = rlloop.load("run", trust=True), gym.make(env)
    obs, past = env.reset(seed=0)[0], ([], [])
    for _ in range(4):
        action, why = one.act(obs), other.decide(obs)
        assert np.array_equal(action, why.action) and np.array_equal(action, why.plan[0])
        assert (why.low < why.forecast).all() and (why.forecast < why.high).all() and why.feasible
        assert np.isfinite([why.expected_return, why.novelty, why.surprise]).all()
        if not one.config["model"]["linear"]:  # a plant's estimate of its load is no part of `past`
            future = one.imagine(obs, why.plan, past)
            np.testing.assert_allclose(why.forecast, future.observations.mean(0), atol=1e-4)
        past[0].append(obs), past[1].append(action)
        obs = env.step(action)[0]


def test_the_intervals_hold_most_of_what_follows(run):
    controller, env, inside = rlloop.load(run), Noisy(), []
    for seed in range(100):
        controller.reset()
        why = controller.decide(env.reset(seed=seed)[0] / 2)
        env.x /= 2
        seen = np.array([env.step(action)[0] for action in why.plan])
        inside.append((why.low <= seen) & (seen <= why.high))
    assert np.mean(inside, (0, 2)) == pytest.approx([0.885] * 6, abs=0.085)
    last = logs.read(run)[-1]
    assert 0.7 < last["model/coverage"] < 1 and 0 < last["model/disagreement"] < last["model/multistep_error"] < 0.1


@pytest.mark.parametrize(("gain", "low", "high"), [(0.1, 0.8, 1.2), (0.16, 1.5, 9)])
def test_surprise_is_about_1_until_the_plant_changes(run, gain, low, high):
    controller, env, surprises = rlloop.load(run), Noisy(gain), []
    obs = env.reset(seed=0)[0]
    for _ in range(100):
        why = controller.decide(obs)
        obs = env.step(why.action)[0]
        surprises.append(why.surprise)
    assert low < np.mean(surprises[50:]) < high


def test_novelty_passes_1_at_the_edge_of_the_data(run):
    controller = rlloop.load(run)
    assert [controller.decide([x, 0]).novelty for x in (0, 3, -5)] == pytest.approx([0, 3, 5], abs=0.3, rel=0.3)


def test_feasible_is_false_where_no_plan_keeps_the_limits():
    settings = ["limits.high=[0.5]", "planner.horizon=3", "discount=1"]
    controller = rlloop.mpc(lambda obs, action: obs + 0.1 * action, toys.near_corner, LINE, LINE, settings)
    inside, outside = controller.decide([0.2]), controller.decide([0.9])
    assert inside.feasible and not outside.feasible and outside.action < -0.9
    assert inside.expected_return == pytest.approx(-np.abs(inside.forecast - 0.7).sum())


def test_the_logged_best_return_has_no_bonus():
    lines = logs.read(learn("Cliff-v0", "run", "value=none", "explore.bonus=1e6").run_dir)
    returns = [line["planner/best_return"] for line in lines if "planner/best_return" in line]
    assert len(returns) == 4 and all(-4.01 < figure < -0.99 for figure in returns)


def test_a_run_from_before_intervals_says_that_they_are_guesses():
    with pytest.warns(UserWarning, match="guesses"):
        why = rlloop.load(ROOT / "tests/fixtures/format1").decide([0, 0])
    assert np.isnan(why.surprise) and why.novelty < 1


@pytest.mark.parametrize("planner", ["cem", "icem", "mppi", "random", "gradient"])
@pytest.mark.parametrize(("deadline", "batches"), [(1e-3, 1), (3500, 2)])
def test_the_search_stops_in_time_with_its_best_plan_so_far(planner, deadline, batches, monkeypatch):
    """By a clock that moves a second at each look."""
    calls = []

    def reward(obs, action, after):
        calls.append(-(action[:, 0] - 0.3).abs())
        return calls[-1]

    settings = [f"planner={planner}", "planner.horizon=1", "planner.iterations=9", f"planner.deadline_ms={deadline}"]
    controller = rlloop.mpc(lambda obs, action: obs, reward, LINE, LINE, settings)
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)
    for _ in range(2):
        calls.clear()
        action = controller.act([0])
        assert len(calls) == batches and -abs(action[0] - 0.3) == pytest.approx(
            max(float(c.max()) for c in calls), abs=1e-6
        )
