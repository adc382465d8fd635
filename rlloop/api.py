"""The three ways to get a controller."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from gymnasium import Space
from torch import Tensor

from rlloop.assembly.backends import build_fastest
from rlloop.assembly.build import build
from rlloop.assembly.task import EnvFunction
from rlloop.assembly.training import train
from rlloop.controller import Controller
from rlloop.envs.spaces import observation_size, rebuild
from rlloop.run import checkpoint
from rlloop.settings.composition import compose, key_of, overlay, resolve
from rlloop.settings.config import PLANNERS, parse_config, under
from rlloop.settings.recipes import Sizes
from rlloop.support.errors import UserError
from rlloop.support.state import restore

# What the value was learned for.
_GOAL = ("reward", "termination", "discount", "terminal_reward")
_HORIZON_ALONE = 20  # the short horizon that goes with a value of actions is blind without it


def learn(env: str | EnvFunction | None, overrides: Sequence[str] = ()) -> Controller:
    """Train on an env's id, or on a function that makes the env, and write a run folder.

    With None, the overrides say what to learn from: a preset, a run to resume, or a dataset.
    """
    if not (env is None or isinstance(env, str) or callable(env)):
        raise UserError("learn takes an env's id or a function that makes the env: try `lambda: gym.make(...)`")
    keys = {key_of(override) for override in _listed(overrides)}
    tree, path = compose([*([] if "env" in keys else ["env=gym"]), *overrides])
    if env is not None:
        tree["env"]["id"] = env if isinstance(env, str) else None
        overrides = [*overrides, "env.id"]
    tree, path = resolve(tree, overrides, path)
    parts, summary = train(tree, path, env if callable(env) else None)
    return Controller(parts, path, offline=summary["steps"] == 0)


def load(path: str | Path, device: str = "cpu", overrides: Sequence[str] = (), trust: bool = False) -> Controller:
    """Open a run or a saved controller; no env is needed. Code that it names is imported only with `trust`."""
    path = Path(path).expanduser()
    contents = checkpoint.read(path, lazy=True)
    saved, keys = contents["config"], [key_of(override) for override in _listed(overrides)]
    for key in keys:
        if under(key, ("model", "env", "value.hidden", "value.kind")):
            raise UserError(f"{key} cannot change at load time: the weights were learned with the saved setting")
    tree = overlay(saved | {"device": str(device)}, _compose_over(saved, overrides), overrides)
    observation_space, action_space = map(rebuild, contents["spaces"])
    config = parse_config(tree, Sizes.of(observation_space, action_space), saved["value"]["kind"])
    for key, source in (
        ("reward", config.reward),
        ("termination", config.termination),
        ("planner", config.planner._target_),
    ):
        named = key in keys or f"{key}._target_" in keys or (key == "planner" and source in PLANNERS)
        if source is not None and not (named or trust):
            raise UserError(
                f"{path} names the {key} {source}, and importing it runs code: pass trust=True if you trust it"
            )
    if config.value.learned and not saved["value"]["learned"]:
        raise UserError(f"{path} was trained with value=none, so it has no value to load")
    if config.value.learned and (changed := [key for key in _GOAL if getattr(config, key) != saved[key]]):
        warnings.warn(f"the value was learned for another {changed[0]}, so planning goes without it", stacklevel=2)
        config.value.learned = False
    if saved["value"]["kind"] == "action" and not config.value.learned and "planner.horizon" not in keys:
        config.planner.horizon = max(config.planner.horizon, _HORIZON_ALONE)
    parts = build_fastest(config, observation_space, action_space)
    restore(parts.tensors(), contents["weights"])
    controller = Controller(parts, path if path.is_dir() else path.parent, contents["offline"])
    controller._rehearse(contents["weights"]["model.inputs.table"][0].numpy())
    return controller


def mpc(
    dynamics: Callable[[Tensor, Tensor], Tensor],
    reward: Callable[[Tensor, Tensor, Tensor], Tensor],
    observation_space: Space,
    action_space: Space,
    overrides: Sequence[str] = (),
    termination: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
) -> Controller:
    """Plan on `dynamics(obs, action) -> next_obs` and `reward(obs, action, next_obs)`, with no learning."""
    defaults = [
        "env=gym",
        "value=none",
        "device=cpu",
        "planner.horizon=40",
        "planner.population=256",
        "planner.iterations=4",
    ]
    keys = {key_of(override) for override in _listed(overrides)}
    config = parse_config(compose([*(d for d in defaults if key_of(d) not in keys), *overrides])[0])
    if config.value.learned or config.backend == "fused":
        raise UserError("value=learned and backend=fused need a learned model: leave them out with known dynamics")
    functions = {"dynamics": dynamics, "reward": reward, "termination": termination}
    controller = Controller(build(config, observation_space, action_space, "torch", **functions))  # type: ignore[arg-type]
    controller._rehearse(np.ones(observation_size(observation_space), np.float32))
    return controller


def _compose_over(saved: dict, overrides: Sequence[str]) -> dict:
    """Composes the overrides so that those of the saved planner's own settings are known keys."""
    forced = [f"++{o.lstrip('+')}" if key_of(o).startswith("planner.") else o for o in overrides]
    return compose(forced)[0] if overrides else saved


def _listed(overrides: Sequence[str]) -> Sequence[str]:
    if isinstance(overrides, str):
        raise UserError(f"overrides is a list of strings, such as {overrides.split()}")
    return overrides
