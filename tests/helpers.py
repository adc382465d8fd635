import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlloop
from rlloop import train
from rlloop.agent.agent import Situation
from rlloop.backends.cpu import Fused
from rlloop.backends.cuda import Graphed, Trimmed
from rlloop.build.agent import Reference, build
from rlloop.config.composition import compose
from rlloop.config.recipes import Sizes
from rlloop.config.schema import parse_config
from rlloop.config.settling import settle
from rlloop.data.buffer import COLUMNS
from rlloop.data.storage import stored_buffer
from rlloop.planners import cem
from rlloop.run import checkpoint

ROOT = Path(__file__).parent.parent
# Small enough that a run takes a fraction of a second.
TINY = [
    "device=cpu",
    "steps=60",
    "model.hidden=[16]",
    "model.members=2",
    "model.batch_size=32",
    "model.updates=0.5",
    "value.hidden=[16]",
    "value.batch_size=16",
    "value.updates=0.1",
    "planner.horizon=4",
    "planner.population=16",
    "planner.iterations=2",
    "explore.warmup=20",
    "learn.every=10",
    "eval.episodes=0",
    "offline.updates=250",
]
POINT = ["env=gym", "env.id=toys:Point-v0", *TINY]


def slow(*values):
    """A case that `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def untuned(horizon=14, linearisations=0):
    """Settings that leave a table nothing to tune, which saves most of its simulations."""
    given = {"horizon": horizon, "linearisations": linearisations, "moves": 12}
    return [*(f"planner.{key}={value}" for key, value in given.items()), "model.observer_speed=1"]


def learn(env, folder, *overrides, **more):
    return rlloop.learn(env, [*TINY, f"hydra.run.dir={folder}", *overrides], **more)


def settings(sizes, *overrides):
    return settle(parse_config(compose(["env=gym", *overrides])[0]), sizes)


def make_backend(backend, device):
    return {"torch": Reference(), "fused": Fused(True), "cuda_trimmed": Trimmed(), "cuda_graph": Graphed(device, True)}[
        backend
    ]


def make_parts(*overrides, backend="torch", states=3, action_space=None, device=None, space=None):
    both = (spaces.Box(-9, 9, (states,)) if space is None else space, action_space or spaces.Box(-1, 1, (2,)))
    config = settings(Sizes.of(*both), *TINY, *overrides)
    return build(config, *both, [make_backend(backend, device)], device=device)


def first_decision(agent, obs, seed=0):
    obs = np.float32([obs])
    return agent.act(Situation(obs, np.ones(1, bool), agent.start(1)), seed)


def stored(folder):
    """A run's rows, column by column."""
    return columns(stored_buffer(Path(folder), checkpoint.read(Path(folder))))


def columns(buffer):
    return {name: getattr(buffer, name)[: buffer.size] for name in COLUMNS}


def scramble(parts, seed=0):
    """Gives an untrained agent real normalisers, and terminations that happen."""
    rng, model = torch.Generator().manual_seed(seed), parts.model
    device = parts.agent.device
    model.inputs.update((torch.randn(50, model.state_size, generator=rng) * 2 + 1).to(device))
    model.targets.update((torch.randn(50, model.heads.targets, generator=rng) * 0.3 + 0.1).to(device))
    model.net.layers[-1][0].mul_(5)
    model.net.layers[-1][1][:, model.heads.end] = -0.2
    model.can_end.fill_(1)
    if not model.nominal:
        model.terminal_bounds[0, 0], model.terminal_bounds[1, -1] = -1.5, 2.0
    if model.arx:
        for tensor, size in ((model.arx.centre, 1), (model.arx.coefficients, 0.05), (model.arx.drift, 0.1)):
            tensor.copy_(torch.randn(tensor.shape, generator=rng) * size)
        model.trust.fill_(0.5)
    if parts.value:
        parts.value.actor.layers[-1][0].mul_(5)
        parts.value.tensors()["units"].copy_(torch.tensor([1.0, 5.0, -50.0, 50.0]))
        parts.value.tensors()["for_search"].copy_(torch.tensor([0.9, 0.02, 0.35]))
    return parts


def noting_ties(monkeypatch):
    """Gives a list that gets a flag[B] for each of CEM's iterations: whether different elites tied within rounding."""
    tied, best = [], cem.best

    def noted(candidates, returns, count):
        elites, top = best(candidates, returns, min(count + 1, returns.shape[1]))
        tied.append(((top.diff().abs() <= 2e-7 * top[:, 1:].abs()) & elites.diff(dim=1).flatten(2).any(2)).any(1))
        return best(candidates, returns, count)

    monkeypatch.setattr(cem, "best", noted)
    return tied


def call(module, *arguments):
    """Runs a command in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [module.__name__, *map(str, arguments)])
        module.main()


def refusal(*arguments, module=train):
    """The one line with which a command stops."""
    with pytest.raises(SystemExit) as stop:
        call(module, *arguments)
    assert isinstance(stop.value.code, str) and "\n" not in stop.value.code
    return stop.value.code


def spawn(*arguments, cwd=None, timeout=None, **variables):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])} | variables
    return subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout
    )


def training_state(folder):
    """All of a checkpoint that decides what happens next, as flat comparable data."""
    contents = checkpoint.read(Path(folder))
    del contents["training"]["progress"], contents["training"]["log_bytes"], contents["config"]
    contents["training"].pop("origin", None), contents["training"].pop("log_mark", None)
    contents["rows"] = stored(folder)

    def leaves(node, path):
        if isinstance(node, dict | list):
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                yield from leaves(child, f"{path}/{key}")
        else:
            yield path, node.numpy().tobytes() if isinstance(node, torch.Tensor) else node

    return dict(leaves(contents, ""))
