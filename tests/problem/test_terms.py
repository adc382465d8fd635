"""Previews, weights, prices, levels and priorities, from a log to the closed loop."""

import json
from functools import cache
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import POINT, TINY, call, learn, refusal, slow, stored, training_state, untuned
from test_deploy import in_c, in_onnx

import rlloop
from experiments.process import SUITE, Batch, HeatPump, operate, write_log
from rlloop import train
from rlloop.deploy import __main__ as deploy

SEEDS = range(2)


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    @cache
    def fitted(name, *more):
        root = tmp_path_factory.mktemp(name)
        write_log(SUITE[name], root / "log.csv", 3)
        settings = [f"dataset={root}/log.csv", "steps=0", "offline.updates=250", f"hydra.run.dir={root}/run", *more]
        return rlloop.learn(
            None, [*settings, *SUITE[name].settings(), *untuned(26 if name == "Building" else 13)]
        ).run_dir

    return fitted


def played(plant, controller, seeds=SEEDS):
    def start():
        controller.reset()
        return lambda obs, last: controller.act(obs, last, plant.preview())

    return operate(plant, start, seeds)


@pytest.mark.parametrize(("name", "most"), [("Batch", 0.9), ("Column", 0.8), ("Building", 1.1), slow("HeatPump", 1.1)])
def test_it_is_about_as_good_as_the_tuned_baseline_or_better(name, most, run_of):
    plant, seeds = SUITE[name], range(10) if name == "HeatPump" else SEEDS  # one switch more or less tells on two
    (cost, violations), (baseline, _) = (
        played(plant, rlloop.load(run_of(name)), seeds),
        operate(plant, lambda: plant.baseline(plant.gains), seeds),
    )
    assert cost < most * baseline and violations <= 2 * (name == "Building")


def test_the_defaults_follow_from_the_log(run_of):
    weights = rlloop.load(run_of("Column")).config["signals"]["weights"]
    assert weights[0] == 1 and weights[1] == pytest.approx(1e-6, rel=0.3)
    assert rlloop.load(run_of("Column"), overrides=["signals.weights=[2,null]"]).config["signals"]["weights"] == [
        2,
        2 * weights[1],
    ]
    assert rlloop.load(run_of("HeatPump")).config["env"]["action_levels"] == [[0, 1]]


def test_an_explicit_null_keeps_a_switch_continuous():
    write_log(HeatPump(rows=600), "log.csv")
    settings = [one for one in SUITE["HeatPump"].settings() if "dwell" not in one]
    controller = rlloop.learn(
        None, ["dataset=log.csv", "steps=0", "offline.updates=250", "env.action_levels=[null]", *settings, *untuned()]
    )
    assert 0.1 < controller.act([20, 20], [0.45])[0] < 0.9


def test_a_preview_is_held_and_a_step_is_charged_as_it_starts(run_of):
    controller, past = rlloop.load(run_of("Building")), (np.tile([21, 4, 0.05], (30, 1)), np.full((30, 1), 4))
    future = controller.imagine([21, 4, 0.05], np.full((4, 1), 4), past, {"price": [0.1, 0.2], 1: [4, 4, -5]})
    np.testing.assert_allclose(future.observations[0, :, 1:].T, [[4, 4, -5, -5], [0.1, 0.2, 0.2, 0.2]], rtol=1e-6)
    np.testing.assert_allclose(future.rewards[0], [-0.2, -0.4, -0.8, -0.8], rtol=1e-5)
    inside = controller.imagine([21, 4, 5], np.full((4, 1), 4), past).observations[0, :, 0]
    assert np.array_equal(inside[:3], future.observations[0, :3, 0]) and inside[3] > future.observations[0, 3, 0] + 0.2


def test_a_bad_preview_is_refused_or_left_out(run_of):
    controller = rlloop.load(run_of("Batch"))
    for preview, words in (
        ({"PV": [1]}, "use SP"),
        ([70], "a dict"),
        ({"SP": [[1, 2]]}, "1 number"),
        ({"SP": "x"}, "1 number"),
    ):
        with pytest.raises(rlloop.UserError, match=words):
            controller.act([60, 60], preview=preview)
    why = controller.decide([60, 60], [40], {"SP": [60, -9999, np.nan, 60]})
    assert why.rejected == ("preview",) and (why.forecast[:, 1] == 60).all()
    assert controller.decide([60, 60], [40], {"SP": [60] * 6 + [75]}).plan[:4].max() > 55


def test_nothing_moves_inside_a_band(run_of):
    for band, moves in ((0, True), (5, False)):
        controller = rlloop.load(run_of("Batch"), overrides={"signals.bands": band})
        assert (abs(controller.act([60, 63], [40])[0] - 40) > 0.5) == moves


@pytest.mark.parametrize("backend", ["fused", "torch"])
@pytest.mark.parametrize(("priority", "kept"), [([2, 1], 0), ([1, 2], 1), ([None, 5, None], 1)])
def test_the_higher_priority_is_kept_where_both_cannot_be(priority, kept, backend, run_of):
    """With the second action all but still, a purer top means a richer bottom."""
    limits = {"low": [0.97], "high": [None, 2e4], "move": [1, 1e-6], "priority": priority}
    controller, plant = rlloop.load(run_of("Column"), overrides={"limits": limits, "backend": backend}), SUITE["Column"]
    obs = plant.reset(seed=0)[0]
    top, bottom = np.median([(obs := plant.step(controller.act(obs, plant.u))[0])[:2] for _ in range(49)][20:], 0)
    assert (top > 0.97, bottom < 2e4) == (kept == 0, kept == 1)


def test_priorities_rank_any_size_of_violation_on_known_dynamics():
    line, plane = spaces.Box(-1, 1, (1,)), spaces.Box(-1e6, 1e6, (2,))
    for priority, sign in (([1, 0], 1), ([0, 1], -1)):
        settings = {"limits": {"low": [0.5], "high": [None, -5e4], "priority": priority}, "planner.horizon": 1}
        controller = rlloop.mpc(
            lambda obs, u: u * obs.new_tensor([1, 1e5]), lambda *step: 0 * step[0][:, 0], plane, line, settings
        )
        assert 0.5 <= sign * controller.act([0, 0])[0] < 0.55


@pytest.mark.parametrize(
    ("name", "kind"), [("Batch", "c"), ("HeatPump", "c"), ("Building", "c"), slow("HeatPump", "onnx")]
)
def test_an_export_costs_what_python_does(name, kind, run_of):
    brief = ["planner.iterations=1", "planner.solver_iterations=2", "planner.horizon=4"] * (kind == "onnx")  # to trace
    call(deploy, f"run={run_of(name)}", "out=out", f"format={kind}", "preview=true", *brief)
    plant, facts = SUITE[name], json.loads(Path("out/controller.json").read_text())
    act, (rows, columns) = (in_c if kind == "c" else in_onnx)("out"), facts["preview"].values()

    def start():
        state = [np.zeros(facts["state_size"])]

        def control(obs, last):
            ahead = [plant.preview().get(plant.columns[i], np.full(rows, np.nan))[:rows] for i in columns]
            action, state[0] = act(obs, last, state[0], np.transpose(ahead).copy())
            return action

        return control

    cost, violations = operate(plant, start, SEEDS)
    assert cost == pytest.approx(played(plant, rlloop.load(run_of(name), overrides=brief))[0], rel=0.05)
    assert violations <= 2 * (name == "Building")
    assert name != "HeatPump" or {
        act([np.nan] * 2, [x], np.zeros(facts["state_size"]), np.zeros((rows, 1)))[0][0] for x in (np.nan, 0.98)
    } == {0, 1}


class Announced(gym.Wrapper):
    def reset(self, **given):
        return self.env.reset(**given)[0], {"preview": {1: self.env.preview()["SP"]}}

    def step(self, action):
        return *self.env.step(action)[:4], {"preview": {1: self.env.preview()["SP"]}}


@pytest.mark.slow
def test_an_envs_preview_is_used_in_training_and_evaluation_and_resumes_exactly():
    write_log(Batch(rows=750), "log.csv")
    settings = [one for one in Batch().settings() if "env.action" not in one]
    settings += ["dataset=log.csv", "offline.updates=250", "eval.episodes=1", *untuned()]
    returns = {}
    for name, make, steps in (("blind", Batch, 50), ("whole", None, 50), ("parts", None, 23), ("parts", None, 50)):
        make = make or (lambda: Announced(Batch()))
        rlloop.learn(make, [*settings, f"steps={steps}", f"hydra.run.dir={name}"])
        returns[name] = (
            json.loads(Path(name, "summary.json").read_text())["eval_return"],
            stored(name)["rewards"][-50:].sum(),
        )
    assert all(told > 0.6 * blind for told, blind in zip(returns["whole"], returns["blind"], strict=True))
    assert training_state("whole") == training_state("parts")


def dwell_times(actions):
    return np.diff(np.flatnonzero(np.diff(actions)))


@pytest.mark.parametrize("more", ["explore.noise=1", "limits.high=[5]", "signals.setpoints=[1] signals.bands=0"])
def test_training_keeps_to_the_levels_and_the_dwell_time(more):
    learn("Point-v0", "run", "env.action_levels=[[-1,0,0.5],null]", "limits.dwell=3", "steps=150", *more.split())
    rows = stored("run")
    ends = np.flatnonzero(rows["truncated"][:, 0] | (rows["dones"][:, 0] > 0)) + 1
    times = np.concatenate([dwell_times(episode) for episode in np.split(rows["actions"][:, 0].numpy(), ends)])
    assert set(rows["actions"][:, 0].tolist()) == {-1, 0, 0.5} and len(rows["actions"][:, 1].unique()) > 20
    assert times.min() == 3


@pytest.mark.parametrize("background", [False, True])
def test_the_dwell_time_outlasts_truncations_restarts_and_new_settings(background):
    space, actions = spaces.Box(-9, 9, (1,)), []
    settings = [*TINY, "env.action_levels=[[0,1]]", "limits.dwell=4", "explore.correlation=0", "explore.warmup=500"]
    for _ in range(6):
        with rlloop.online(space, spaces.Box(0, 1, (1,)), [*settings, "hydra.run.dir=run"], background) as agent:
            for step in range(13):
                actions.append(agent.act([0])[0])
                agent.record([0], actions[-1:], 0, [0], truncated=step % 3 == 0)
                if step == 6:
                    agent.configure({"move_cost": 0.1})
    assert dwell_times(actions).min() == 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("limits.dwell=3", "give env.action_levels"),
        ("env.action_levels=[[0,2]]", "from -1 to 1"),
        ("env.action_levels=[[0,1],null,null]", "each of the 2"),
        ("env.action_levels=[[0,1]] limits.move=0.5", "less than a step"),
        ("env.id=CartPole-v1 env.action_levels=[[0,1]]", "needs Box actions"),
        ("signals.weights=2", "signals.weights is for"),
        ("signals.setpoints=[1] signals.bands=1 reward=toys.near_corner", "signals.bands is for"),
        ("signals.setpoints=[1] signals.weights=[1,2]", "1 or 1 number"),
        ("signals.setpoints=[1] signals.prices=[1]", "must not overlap"),
        ("limits.high=[1,1] limits.priority=[1]", "each of the 2"),
    ],
)
def test_refusals(arguments, words):
    assert words in refusal(*POINT, *arguments.split(), module=train)
