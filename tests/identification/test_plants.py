"""From a log to a controller: memory, roles, the cost of moving, and limits."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from helpers import POINT, TINY, call, learn, refusal, slow, stored, training_state, untuned

import rlloop
from rlloop import ReplayBuffer, train
from rlloop.data.roles import Roles
from rlloop.data.sampler import Uniform
from rlloop.identification import arx
from rlloop.models.history import Layout

COLUMNS = ["signals.outputs=[Level $a_1$ (m)]", "signals.actions=[_valve]", "steps=0", "device=cpu"]


class Lagging:
    """A first-order plant with a gain of 2, behind a dead time of 3 steps."""

    def __init__(self, level=0.0, load=0.0, noise=0.01):
        self.level, self.load, self.noise, self.rng = level, load, noise, np.random.default_rng(0)
        self.pipe = [level / 2] * 3

    def step(self, valve):
        self.pipe.append(float(valve))
        self.level += 0.15 * (2 * self.pipe.pop(0) + self.load - self.level)
        return self.level + self.rng.normal(0, self.noise)


def write_log(name, count=1500):
    """Under a PI loop, so that the set-point seems to move the level."""
    plant, rng, reading, integral, rows = Lagging(), np.random.default_rng(1), 0.0, 0.0, []
    for target in np.repeat(rng.uniform(-1, 1, count // 30), 30):
        integral += 0.04 * (target - reading)
        valve = np.clip(integral + 0.3 * (target - reading), -1, 1)
        rows.append([2 * len(rows), reading, target, valve])
        reading = plant.step(valve)
    np.savetxt(name, rows, delimiter=",", header="t,Level $a_1$ (m),target,_valve", comments="")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("plant")
    write_log(root / "log.csv")
    settings = [
        "signals.setpoints=[target]",
        "signals.time=t",
        "env.action_low=-1",
        "env.action_high=1",
        "move_cost=0.5",
        *untuned(),
    ]
    return rlloop.learn(None, [*COLUMNS, *settings, f"dataset={root}/log.csv", f"hydra.run.dir={root}/run"]).run_dir


def loop(controller, plant, target, steps=60):
    reading, rows = plant.level, []
    for step in range(steps):
        valve = controller.act([reading, target], plant.pipe[-1:] if step == 0 else None)[0]
        reading = plant.step(valve)
        rows.append((plant.level, valve))
    return np.array(rows).T


def test_the_log_gives_the_dead_time_the_gain_and_a_report(run):
    controller, fit = rlloop.load(run), json.loads((run / "fit.json").read_text())
    past = (np.zeros((20, 2)), np.zeros((20, 1)))
    calm, tempted = (controller.imagine([0, target], np.full((40, 1), 0.3), past).observations for target in (0, 1))
    assert np.abs(calm[:, :3, 0]).max() < 0.02 and calm[:, -1, 0] == pytest.approx(0.6, abs=0.03)
    assert np.array_equal(calm[..., 0], tempted[..., 0]) and (tempted[..., 1] == 1).all()
    assert (fit["rows_used"], fit["rows_dropped"], fit["segments"], controller.sample_time) == (1500, 0, 1, 2)
    errors = {name: columns["Level $a_1$ (m)"][19] for name, columns in fit["errors"].items()}
    assert errors["model"] <= errors["linear"] < 0.03 < errors["no_change"] and (run / "fit.png").stat().st_size


def test_a_forecast_far_outside_the_data_or_far_ahead_stays_sound(run):
    with pytest.warns(UserWarning, match="without past="):
        future = rlloop.load(run).imagine([50, 0], np.full((1000, 1), -0.25)).observations[..., 0]
    assert future.max() <= 50 and future[:, -1] == pytest.approx(-0.5, abs=0.05)


def test_it_tracks_without_chatter_and_without_offset_under_a_load(run):
    level, valve = loop(rlloop.load(run), Lagging(load=0.4), 0.5, 200)
    assert level[-30:].mean() == pytest.approx(0.5, abs=0.02) and np.abs(np.diff(valve[-30:])).sum() < 0.1


def test_a_limit_given_at_load_time_holds_with_a_margin_and_is_steered_back_to(run):
    level, _ = loop(rlloop.load(run, overrides={"limits.high": [0.5]}), Lagging(), 0.9)
    assert level[-1] > 0.42 and level.max() < 0.5
    level, _ = loop(rlloop.load(run, overrides={"limits.high": [0.5]}), Lagging(level=1.0), 0.9, 20)
    assert (level[6:] < 0.5).all()


def above_half(obs, action, next_obs):
    return next_obs[:, :1] - 0.5


def test_a_limit_as_a_function_needs_trust(run):
    controller = rlloop.load(run, overrides={"limits.function": above_half})
    assert 0.42 < loop(controller, Lagging(), 0.9, 40)[0].max() < 0.5
    controller.save("kept")
    with pytest.raises(rlloop.UserError, match=r"limits\.function.*trust=True"):
        rlloop.load("kept")
    assert rlloop.load("kept", trust=True).sample_time == 2


@pytest.mark.parametrize("planner", ["planner=cem", "planner=gradient", "planner._target_=toys.Constant"])
def test_a_move_is_never_over_its_limit(run, planner):
    controller = rlloop.load(run, overrides=["limits.move=0.03", planner])
    moves = np.abs(np.diff(loop(controller, Lagging(), 0.9, 10)[1].astype(float), prepend=0))
    assert 0.029 < moves.max() <= 0.03
    assert controller.act({"Level $a_1$ (m)": 0, "target": 0.9}, previous_action=[-0.8]) == pytest.approx(
        -0.8, abs=0.03
    )
    controller.reset()
    assert controller.act([0, 0.9]) > 0.1  # with no previous action, the first move is free


def test_a_log_with_no_reward_is_a_model_only_and_resumes_without_its_file():
    write_log("log.csv", 90)
    call(train, *COLUMNS, "dataset=[log.csv]", "hydra.run.dir=run")
    before = training_state("run"), Path("run/fit.json").read_text()
    Path("log.csv").unlink()
    call(train, "resume=run")
    assert (training_state("run"), Path("run/fit.json").read_text()) == before
    with pytest.raises(rlloop.UserError, match="model only"):
        rlloop.load("run").act([0])
    assert rlloop.load("run", overrides=["reward=toys.near_corner"]).act([0]) > 0.2


def test_a_model_that_explains_nothing_is_told():
    noise = np.random.default_rng(0).normal(size=(600, 2))
    np.savetxt("log.csv", np.c_[noise[:, 0].cumsum(), noise[:, 1]], delimiter=",", header="y,u", comments="")
    with pytest.warns(UserWarning, match="model of y is no better than predicting no change"):
        controller = rlloop.learn(None, ["dataset=log.csv", "steps=0", "signals.outputs=[y]", "signals.actions=[u]"])
    assert controller.config["model"]["history"] == 1


@pytest.mark.parametrize("more", [slow([]), ["model.method=least_squares", "model.history=1"]])
def test_the_network_is_trusted_where_the_plant_is_not_linear(more):
    valve, level = np.repeat(np.random.default_rng(0).uniform(-1, 1, 80), 5), [0.0]
    for u in valve[:-1]:
        level.append(0.8 * level[-1] + u**2)
    np.savetxt("log.csv", np.c_[level, valve], delimiter=",", header="y,u", comments="")
    settings = ["dataset=log.csv", "steps=0", "signals.outputs=[y]", "signals.actions=[u]", "hydra.run.dir=run"]
    call(train, *settings, *more)
    errors = json.loads(Path("run/fit.json").read_text())["errors"]
    assert errors["model"]["y"][9] < 0.3 * errors["linear"]["y"][9]


def test_a_pole_just_outside_the_circle_is_pulled_in_and_a_truly_unstable_one_is_kept():
    for pole, expected in ((1.005, 0.9999), (1.1, 1.1), (0.9, 0.9)):
        inputs = torch.randn(200, 3) * torch.tensor([1, 0, 1])
        fit = arx.solve(arx.products(inputs, (pole - 1) * inputs[:, :1] + inputs[:, 2:]), Layout(Roles(1), 1, 1))
        assert 1 + fit.coefficients[0, 0] == pytest.approx(expected, abs=1e-4)


def test_a_rows_past_stops_at_its_episodes_start_in_a_wrapped_ring_of_two_streams():
    buffer = ReplayBuffer(7, 1, 1)
    for t in range(5):
        for stream in (0, 1):
            buffer.add([10 * stream + t], [-t], 0, [10 * stream + t + 1], False, (stream, t) == (1, 2), stream=stream)
    steps = Uniform(buffer, history=4).rows(torch.tensor([1, 2]))
    assert steps.states.flatten().tolist() == [4, 14]
    assert steps.past.nan_to_num(99).tolist() == [[[3, -3], [2, -2], [99, 99]], [[13, -3], [99, 99], [99, 99]]]


@pytest.mark.parametrize(
    "overrides",
    [
        "model.history=3 move_cost=0.1",
        "model.history=2 move_cost=[0.1,0] num_envs=2 model.network=toys.Network",
        "signals.setpoints=[1] limits.high=[0.9] limits.move=0.5",
        "env.id=CartPole-v1 model.history=2 move_cost=0.1",
    ],
)
def test_a_run_with_memory_resumes_exactly(overrides):
    settings = [*POINT, *overrides.split(), "eval.episodes=1", "eval.max_steps=4"]
    call(train, *settings, "steps=50", "hydra.run.dir=whole")
    call(train, *settings, "steps=34", "hydra.run.dir=parts")
    call(train, "resume=parts", "steps=50")
    assert training_state("whole") == training_state("parts")


def test_the_controllers_memory_is_the_past_that_it_was_shown(tmp_path):
    controller, rng = learn("Point-v0", tmp_path, "model.history=4"), np.random.default_rng(0)
    readings, actions = rng.uniform(-1, 1, (2, 6, 2))
    for i, obs in enumerate(readings):
        controller.act(obs, actions[i - 1] if i else None)
    recalled = controller._agent.model.from_past(
        torch.tensor(readings[-1:]).float(), controller._reader.past((readings[:-1], actions[:-1]), 3)
    )
    torch.testing.assert_close(controller._last.carry[:, :-2], recalled[:, :-2])


@pytest.mark.parametrize("kind", ["planner.offsets=false", "value=learned"])
def test_the_warm_up_and_the_noise_keep_to_the_limit_on_moves(kind, tmp_path):
    learn("Point-v0", tmp_path, "limits.move=0.1", "explore.noise=1", kind)
    rows = stored(tmp_path)
    going = ~(rows["truncated"] | (rows["dones"] > 0))[:-1, 0]
    moves = rows["actions"].double().diff(dim=0).abs()
    assert 0.099 < moves[going].max() <= 0.1 < moves[~going].max()


def test_the_warm_up_keeps_to_the_limits_once_there_is_a_model(tmp_path):
    def inside():
        return gym.wrappers.TimeLimit(toys.Cliff(), 30)

    highest = []
    for i, limit in enumerate(["limits.high=[0.6]", "limits.high=null"]):
        learn(inside, tmp_path / str(i), limit, "steps=300", "explore.warmup=300", "value=none")
        highest.append(stored(tmp_path / str(i))["next_states"][30:].max())
    assert highest[0] <= 0.6 and highest[1] > 1


def test_a_value_learned_without_a_limit_does_not_override_it(tmp_path):
    learn("Point-v0", tmp_path, "steps=200", "model.updates=4", "model.hidden=[32,32]", "terminal_reward=-100")
    controller = rlloop.load(tmp_path, overrides=["limits.low=[0.5,null]", "planner.population=128"])
    obs = np.array([0.9, 0.9])
    for _ in range(12):
        obs = obs + 0.2 * controller.act(obs)
    assert 0.5 < obs[0] < 0.7 and abs(obs[1]) < 0.2 and controller.config["value"]["learned"]


def test_a_move_that_costs_more_than_it_gains_is_not_made():
    line = spaces.Box(-1, 1, (1,))
    for cost, expected in ((0, 0.7), (50, -0.4)):
        settings = {"move_cost": cost, "planner.horizon": 3}
        controller = rlloop.mpc(lambda obs, action: action, toys.near_corner, line, line, settings)
        assert controller.act([0], previous_action=[-0.4]) == pytest.approx(expected, abs=0.06)


def test_signals_may_be_keys_of_a_dict(tmp_path):
    one = spaces.Box(-9, 9, (1,))
    space = spaces.Dict([("y", spaces.Box(-9, 9, (2,))), ("target", one), ("wind", one)])

    def make():
        parts = lambda x: {"y": x, "target": np.float32([1]), "wind": np.float32([2])}  # noqa: E731
        return gym.wrappers.TransformObservation(toys.Point(), parts, space)

    controller = learn(make, tmp_path, "signals.setpoints=[target]", "signals.disturbances=[wind]", "steps=30")
    assert controller._parts.agent.problem.signals[1:3] == ((2,), (3,))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("signals.setpoints=[2]", "positions below 2"),
        ("signals.setpoints=[0] signals.disturbances=[0]", "must not overlap"),
        ("signals.outputs=[0]", "without a table"),
        ("limits.high=[1,1,1]", "limits.high has 3 numbers"),
        ("limits.low=[2] limits.high=[1]", "lies above"),
        ("limits.move=[1,1,1]", "1 or 2 number"),
        ("move_cost=-1", "at least 0"),
        ("signals.setpoints=[1] model.linear=false", "need model.linear=true"),
        ("env.id=CartPole-v1 limits.move=1", "needs Box actions"),
        ("dataset=log.csv reward=toys.near_corner", "needs its columns named"),
        ("dataset=log.csv signals.outputs=[y] signals.actions=[u]", "with an env, a table needs reward="),
    ],
)
def test_refusals(arguments, words):
    assert words in refusal("env.id=toys:Point-v0", *TINY, *arguments.split())
