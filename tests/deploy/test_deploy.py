"""Exports, against the Python controller."""

import ctypes
import json
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from helpers import ACTIONS, ROOT, call, learn, make_parts, noting_ties, refusal, scramble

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
    "proposals": ("model.particles=2 move_cost=[0.1,0.3] limits.move=0.8", BOX),
    "offsets": (f"{ACTIONS} value.pessimism=0.4", BOX),
    "choices": ("move_cost=0.2", CHOICES),
    "no search": (f"{ACTIONS} planner.horizon=0", CHOICES),
    "whole numbers": ("model.history=3 model.linear=false planner.population=5", spaces.Box(-3, 4, (2,), np.int32)),
    "plant": (f"{PLANT} limits.high=[1] limits.low=[null,null,-9] limits.move=0.5 move_cost=0.05", BOX),
    "plant with a value": (f"{PLANT} value=learned model.sample_noise=true discount=0.9", CHOICES),
}


def portable_of(case, offline=False):
    overrides, space = CASES[case]
    parts = scramble(make_parts(*overrides.split(), action_space=space))
    parts.model.targets.mean[parts.model.heads.reward :] = torch.tensor([-0.3, -1.2])
    parts.model.net.layers[-1][1][:, parts.model.heads.end] = -0.6
    return Portable(rlloop.Controller(parts, offline=offline))


def in_c(folder, prefix="rlloop"):
    library = Path(folder, "library.so").absolute()
    subprocess.run([*STRICT, "-O2", "-shared", "-fPIC", f"{folder}/controller.c", "-lm", "-o", library], check=True)
    loaded = ctypes.CDLL(str(library))

    def act(obs, previous, state):
        arrays = [np.array(x, np.float32) for x in (obs, previous, state, previous)]
        status = getattr(loaded, f"{prefix}_act")(*(x.ctypes.data_as(ctypes.c_void_p) for x in arrays))
        assert status == (not np.isfinite(obs).all()) and len(state) == getattr(loaded, f"{prefix}_state_size")()
        return arrays[3], arrays[2]

    return act


def in_onnx(folder):
    session, names = onnxruntime.InferenceSession(f"{folder}/controller.onnx"), ("obs", "previous_action", "state")
    return lambda *arrays: session.run(None, {name: np.float32(x) for name, x in zip(names, arrays, strict=True)})


@pytest.mark.parametrize("case", CASES)
def test_the_c_runtime_repeats_the_reference_and_is_clean_under_the_sanitizers(case, monkeypatch):
    portable = portable_of(case, offline=case in ("plain", "plant with a value"))
    c_source.export(portable, Path(), "rlloop")
    checks = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run([*STRICT, *checks, "controller.c", "examples/selftest.c", "-lm"], check=True)
    subprocess.run(["./a.out"], check=True)
    tied = noting_ties(monkeypatch)
    known, act = vectors.make_vectors(portable), in_c(".")
    states = np.array([act(*row)[1] for row in zip(*known[:3], strict=True)])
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


@pytest.mark.parametrize("kind", ["c", "onnx"])
def test_a_bad_reading_holds_the_action_and_the_state(exports, kind):
    act, start = (
        exports[1][kind],
        np.zeros(json.loads((exports[0] / kind / "controller.json").read_text())["state_size"]),
    )
    action, state = act([60, 70], [30], start)
    for bad in ([np.nan, 70], [60, np.inf]):
        assert [act(bad, [previous], state)[0] for previous in (np.nan, 12)] == [action, 12]
        assert np.array_equal(act(bad, [np.nan], state)[1], state) and act(bad, [np.nan], start)[0] == 50
    state[0] = CYCLE
    assert act([60, 70], [np.nan], state)[1][0] == 1  # the count wraps without looking like a start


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
        ("toys:Point-v0", f"limits.function=test_deploy.wall termination=test_deploy.beyond planner=icem {ACTIONS}"),
        ("CartPole-v1", "planner=random model.history=2 model.linear=false"),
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
