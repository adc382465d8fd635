"""Exports, against the Python controller."""

import ctypes
import json
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from helpers import ROOT, call, learn, make_parts, noting_ties, refusal, scramble, slow

import rlloop
from rlloop.deploy import __main__ as deploy
from rlloop.deploy import c_source, vectors
from rlloop.deploy.portable import CYCLE, Portable

TABLE = ROOT / "tests/fixtures/table3"
STRICT = ["cc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
PLANT = "signals.setpoints=[1] signals.disturbances=[2] model.history=3"
BOX, CHOICES = spaces.Box(np.float32([0, -3]), np.float32([5, 1])), spaces.MultiDiscrete([2, 3], start=[4, -1])
CASES = {
    "plain": ("value=none model.members=3 planner.momentum=0.2 planner.population=45 terminal_reward=-1", BOX),
    "proposals": ("model.particles=2 model.sample_noise=true move_cost=[0.1,0.3] limits.move=0.8", BOX),
    "offsets": ("value.pessimism=0.4", BOX),
    "choices": ("move_cost=0.2", CHOICES),
    "no search": ("planner.horizon=0", CHOICES),
    "whole numbers": ("model.history=3 model.linear=false planner.population=5", spaces.Box(-3, 4, (2,), np.int32)),
    "plant": (f"{PLANT} limits.high=[1] limits.low=[null,null,-9] limits.move=0.5 move_cost=0.05", BOX),
    "solver": (
        f"{PLANT} signals.bands=0.1 limits.high=[1,null,2] limits.priority=[1,0] limits.move=2 move_cost=0.05",
        BOX,
    ),
    "prices": (f"{PLANT.replace('disturbances', 'prices')} signals.weights=3 limits.low=[-1]", BOX),
    "nonlinear": (
        f"{PLANT.replace('disturbances', 'prices')} signals.weights=3 limits.low=[-1] move_cost=0.05 planner.moves=3 "
        "planner.linearisations=2 planner.setpoint_rate=[[0.3,0.1]] model.observer_speed=2",
        BOX,
    ),
    "levels": ("env.action_levels=[null,[-3,0,1]] limits.dwell=2 limits.move=3", BOX),
    "beam": (f"{PLANT} signals.weights=2 env.action_levels=[[0,2,5],null] limits.dwell=2 move_cost=0.01", BOX),
    "angles": (f"{PLANT} signals.periods={{0:4,1:4}}", BOX),
    "plant with a value": (f"{PLANT} value=learned model.sample_noise=true discount=0.9", CHOICES),
}


def portable_of(case, offline=False):
    overrides, space = CASES[case]
    parts = scramble(make_parts(*overrides.split(), action_space=space))
    parts.model.targets.mean[parts.model.heads.reward :] = torch.tensor([-0.3, -1.2])
    parts.model.net.layers[-1][1][:, parts.model.heads.end] = -0.6
    parts.refresh()
    return Portable(rlloop.Controller(parts, offline=offline))


def in_c(folder, prefix="rlloop"):
    library = Path(folder, "library.so").absolute()
    subprocess.run([*STRICT, "-O2", "-shared", "-fPIC", f"{folder}/controller.c", "-lm", "-o", library], check=True)
    loaded = ctypes.CDLL(str(library))

    def act(obs, previous, state, *preview):
        arrays = [np.array(x, np.float32) for x in (obs, *preview, previous, state, previous)]
        status = getattr(loaded, f"{prefix}_act" + "_preview" * len(preview))(
            *(x.ctypes.data_as(ctypes.c_void_p) for x in arrays)
        )
        assert len(state) == getattr(loaded, f"{prefix}_state_size")()
        act.statuses.append(status)
        return arrays[-1], arrays[-2]

    act.statuses = []
    return act


def in_onnx(folder):
    session, names = (
        onnxruntime.InferenceSession(f"{folder}/controller.onnx"),
        ("obs", "previous_action", "state", "preview"),
    )
    return lambda *arrays: session.run(None, {name: np.float32(x) for name, x in zip(names, arrays, strict=False)})


@pytest.mark.parametrize("case", CASES)
def test_the_c_runtime_repeats_the_reference_and_is_clean_under_the_sanitizers(case, monkeypatch):
    portable = portable_of(case, offline=case in ("plain", "plant with a value"))
    c_source.export(portable, Path(), "rlloop")
    checks = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run([*STRICT, *checks, "controller.c", "examples/selftest.c", "-lm"], check=True)
    subprocess.run(["./a.out"], check=True)
    tied = noting_ties(monkeypatch)
    known, act = vectors.make_vectors(portable), in_c(".")
    states = np.array([act(*row)[1] for row in zip(*known[:3], known.preview, strict=True)])
    assert not any(act.statuses)
    clear = ~np.reshape(tied, (len(states), -1)).any(1) if tied else slice(None)
    np.testing.assert_allclose(states[clear], known.next_state[clear], atol=2e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root, settings = tmp_path_factory.mktemp("exports"), ["planner.horizon=8", "planner.iterations=2", "limits.move=4"]
    for kind in ("c", "onnx"):
        call(deploy, f"run={TABLE}", f"out={root / kind}", f"format={kind}", *settings)
    return root, {"c": in_c(root / "c"), "onnx": in_onnx(root / "onnx")}, rlloop.load(TABLE, overrides=settings)


@pytest.mark.parametrize("kind", ["c", "onnx"])
def test_in_closed_loop_it_costs_what_python_does_and_keeps_the_limit_on_moves(exports, kind):
    root, acts, controller = exports
    costs, size = [], json.loads((root / kind / "controller.json").read_text())["state_size"]
    for exported in (False, True):
        env, state, total = gym.make("experiments.heater:Heater-v0"), np.zeros(size), 0
        obs = env.reset(seed=0)[0]
        controller.reset()
        for _ in range(120):
            action, state = (
                acts[kind](obs[:2], obs[2:], state) if exported else (controller.act(obs[:2], obs[2:]), state)
            )
            assert abs(action[0] - obs[2]) <= 4
            obs, reward, *_ = env.step(action)
            total -= reward
        costs.append(total)
    assert costs[1] == pytest.approx(costs[0], rel=0.05)
    assert kind != "c" or not any(acts[kind].statuses[-120:])


@pytest.mark.parametrize("kind", ["c", "onnx"])
def test_it_predicts_through_bad_readings_and_then_holds(exports, kind):
    act, size = exports[1][kind], json.loads((exports[0] / kind / "controller.json").read_text())["state_size"]
    start = np.zeros(size)
    for bad in ([np.nan, 70], [60, np.inf], [1e30, 70], [60, -9999]):
        assert [act(bad, [previous], start)[0] for previous in (np.nan, 12, -9999, 101)] == [50, 12, 50, 100]
        assert not act(bad, [np.nan], start)[1].any()
        assert kind != "c" or act.statuses[-5:] == [1] * 5
        actions, state = [], act([60, 70], [10], start)[1]
        for _ in range(7):
            action, state = act(bad, [-9999], state)
            actions.append(action[0])
        assert ((np.diff(actions[:5]) > 2) & (np.diff(actions[:5]) <= 4)).all() and len(set(actions[4:])) == 1
        assert np.isfinite(state).all()
        assert kind != "c" or act.statuses[-8:] == [0] * 6 + [1] * 2
        assert act([62, 70], [np.nan], state)[0] > actions[-1]
    state[0] = CYCLE
    assert act([60, 70], [np.nan], state)[1][0] == 1  # the count wraps without looking like a start


@pytest.mark.parametrize("kind", ["c", "onnx"])
def test_it_believes_and_rejects_what_python_does(exports, kind):
    """Each starts from Python's last state, through spikes, a dead sensor, an upset and a frozen reading."""
    portable, env = Portable(exports[2]), gym.make("experiments.heater:Heater-v0", length=300)
    obs, state, memory = env.reset(seed=0)[0], torch.zeros(sum(portable.sizes)), portable.sizes[-1]
    faults, missed = {20: -9999, 25: np.nan, 30: 110} | dict.fromkeys(range(40, 48), 0), []
    for step in range(170):
        env.unwrapped.temperature += 12 * (step == 69)
        faults |= dict.fromkeys(range(110, 160), obs[0]) if step == 109 else {}
        given = (np.float32([faults.get(step, obs[0]), 50 if step > 112 else 70]), obs[2:], state.numpy())
        with torch.no_grad():
            action, state = portable(*map(torch.tensor, given))
        np.testing.assert_allclose(exports[1][kind](*given)[1][-memory:], state[-memory:], atol=2e-3, rtol=1e-3)
        missed += [step] * bool(portable.parts.agent.missed(state[None, -memory:]).any())
        obs = env.step(action.numpy())[0]
    assert missed[:14] == [20, 25, 30, *range(40, 48), 70, 71, 72] and 110 < missed[14] < 130 and missed[-1] == 159


def test_without_signals_a_bad_reading_holds_at_once_and_a_steady_climb_is_believed():
    learn("Pendulum-v1", "run")
    call(deploy, "run=run", "out=c", "format=c")
    act, controller = in_c("c"), rlloop.load("run")
    action, state = act([1, 0, 0], [np.nan], np.zeros(sum(Portable(controller).sizes)))
    for bad in (np.nan, 1e30, 60):
        assert np.array_equal(np.concatenate(act([1, 0, bad], [-9999], state)), np.concatenate([action, state]))
        with pytest.raises(rlloop.UserError, match="in column 2"):
            controller.act([1, 0, bad])
    for speed in range(0, 64, 2):
        state = act([1, 0, speed], [np.nan], state)[1]
        controller.act([1, 0, speed])
    assert act.statuses == [0, 1, 1, 1] + [0] * 32


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-ffast-math", "checks for NaN"),
        ("-ffinite-math-only", "checks for NaN"),
        ("-U__INT_MAX__ -D__INT_MAX__=32767", "32 bits"),
    ],
)
def test_a_compiler_that_would_break_it_is_refused(exports, flags, words):
    result = subprocess.run(["cc", *flags.split(), "-E", exports[0] / "c/controller.c"], capture_output=True, text=True)
    assert result.returncode and words in result.stderr


def test_the_opset_is_the_stated_one(exports):
    (opset,) = (one.version for one in onnx.load(exports[0] / "onnx/controller.onnx").opset_import if not one.domain)
    assert all(
        f"opset {opset}" in path.read_text() for path in (exports[0] / "onnx/README.md", ROOT / "docs/deploying.md")
    )


def test_the_folder_explains_itself(exports):
    root = exports[0]
    for kind in ("c", "onnx"):
        page = (root / kind / "README.md").read_text()
        assert "every 10 seconds" in page and 'obs[1] {"name": "SP"' in page
        assert '"OP", "at": 0, "bounds": [0.0, 100.0]' in page
    subprocess.run([*STRICT, root / "c/controller.c", root / "c/examples/example.c", "-lm"], check=True)
    assert len(subprocess.check_output(["./a.out"]).split()) == 3
    exec((root / "onnx/examples/example.py").read_text(), {"__file__": root / "onnx/examples/example.py"})
    assert str(ROOT).encode() not in (root / "onnx/controller.onnx").read_bytes()


def test_two_controllers_share_a_program_and_names_stay_text():
    name = '*/ "\n#error \\ ??/ é'
    space = spaces.Dict({name: spaces.Box(-np.inf, np.inf, (2,))})
    learn(lambda: gym.wrappers.TransformObservation(gym.make("toys:Point-v0"), lambda x: {name: x}, space), "run")
    call(deploy, "run=run", "out=a", "format=c", "prefix=left")
    call(deploy, f"run={TABLE}", "out=b", "format=c", "prefix=right")
    main = "int main(void) { return left_state_size() != LEFT_STATE || right_state_size() != RIGHT_STATE; }"
    Path("main.c").write_text(f'#include "a/controller.h"\n#include "b/controller.h"\n{main}\n')
    subprocess.run([*STRICT, "main.c", "a/controller.c", "b/controller.c", "-lm"], check=True)
    subprocess.run(["./a.out"], check=True)
    assert name in json.loads(Path("a/controller.json").read_text())["observations"][0]["name"]


def wall(obs, action, next_obs):
    return next_obs[:, 0] - 0.5


def beyond(obs, action, next_obs):
    return next_obs[:, 1] > 1


def branching(obs, action, next_obs):
    return next_obs[:, 0] if next_obs.sum() > 0 else next_obs[:, 1]


@pytest.mark.parametrize(
    ("env", "overrides"),
    [
        ("toys:Point-v0", "model.network=toys.Network reward=toys.near_corner planner=mppi value=none"),
        slow("toys:Point-v0", "limits.function=test_deploy.wall termination=test_deploy.beyond planner=icem"),
        slow("CartPole-v1", "planner=random model.history=2 model.linear=false"),
    ],
)
def test_onnx_holds_what_c_refuses(env, overrides, capsys):
    learn(env, "run", "planner.horizon=2", "planner.iterations=1", *overrides.split())
    assert "use format=onnx" in refusal("run=run", "out=out", "format=c", module=deploy)
    assert sorted(path.name for path in Path().iterdir()) == ["run"]
    call(deploy, "run=run", "out=out", "format=onnx")
    assert "of 20 decisions agree" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("format=rust", "name the run"),
        ("format=c prefix=1x", "name in C"),
        ("format=c out=.", "new or empty"),
        ("format=onnx planner=gradient", "needs gradients"),
        ("format=c planner.deadline_ms=1", "fixed amount"),
        ("format=onnx planner.horizon=1 reward=test_deploy.branching", "could not be traced"),
    ],
)
def test_refusals(arguments, words):
    Path("mine.txt").touch()
    assert words in refusal(f"run={TABLE}", "out=out", *arguments.split(), module=deploy)
    assert [path.name for path in Path().iterdir()] == ["mine.txt"]


def test_an_export_that_disagrees_or_cannot_be_checked_is_not_written(monkeypatch):
    numbers = c_source.numbers_of
    monkeypatch.setattr(c_source, "numbers_of", lambda portable: numbers(portable) | {"SETPOINTS": [0]})
    assert "failed its check" in refusal(f"run={TABLE}", "out=out", "format=c", module=deploy)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "set CC" in refusal(f"run={TABLE}", "out=out", "format=c", module=deploy) and not list(Path().iterdir())
