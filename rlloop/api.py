"""The four ways to get a controller."""

import shutil
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import gymnasium as gym
from torch import Tensor

from rlloop.build.agent import build
from rlloop.build.backends import build_fastest
from rlloop.config.composition import amend, compose, resolve
from rlloop.config.overrides import Overrides, key_of, listed
from rlloop.config.recipes import Sizes
from rlloop.config.schema import GOAL, ON_REQUEST, Config, check_tracking, parse_config
from rlloop.config.settling import HORIZON_ALONE, filled_weights, settle
from rlloop.controller import Controller
from rlloop.envs.spaces import rebuild
from rlloop.online_controller import Online
from rlloop.planners._names import NAMES
from rlloop.run import checkpoint
from rlloop.runner.online import Background, Inline, copy_run, open_run
from rlloop.runner.task import EnvSource
from rlloop.runner.training import train
from rlloop.support.errors import UserError
from rlloop.support.keys import under
from rlloop.support.machine import computing
from rlloop.training.loop import Callback

_MPC = ["env=gym", "value=none", "device=cpu", "planner.horizon=40", "planner.population=256", "planner.iterations=4"]


def learn(env: str | EnvSource, overrides: Overrides = (), callback: Callback | None = None) -> Controller:
    """Train on an env's id, a function that makes the env, or an env object, and write a run folder.

    With None, the overrides say what to learn from: a preset, a run to resume, or a dataset.
    `callback(step, metrics)` gets each logged line; if it returns False, the run saves and stops.
    """
    if not (env is None or isinstance(env, str | gym.Env) or callable(env)):
        raise UserError(f"learn takes an env's id, a gymnasium.Env or a function that makes one, not {type(env)}")
    if not (callback is None or callable(callback)):
        raise UserError(f"callback is a function of (step, metrics), not {callback!r}")
    given = listed(overrides)
    tree, path = compose(_with_defaults(given, ["env=gym"]))
    if env is not None:
        tree["env"]["id"] = str(env) if isinstance(env, str) else None
        given.append("env.id")
    tree, path = resolve(tree, given, path)
    parts, summary = train(parse_config(tree), path, None if isinstance(env, str) else env, callback)
    return Controller(parts, path, offline=summary["steps"] == 0)


def online(
    observation_space: gym.Space, action_space: gym.Space, overrides: Overrides = (), background: bool = False
) -> Online:
    """An agent that learns in the caller's own loop, and writes a run folder. A run in that folder goes on.

    With `resume=` and a new `hydra.run.dir`, it starts from a copy of that run. With `background`, a thread learns.
    """
    if not (isinstance(observation_space, gym.Space) and isinstance(action_space, gym.Space)):
        raise UserError("online takes two Gymnasium spaces, for the observations and for the actions")
    given = listed(overrides)
    tree, path = compose(_with_defaults(given, ["env=gym"]))
    copies = tree["resume"] is not None and "hydra.run.dir" in map(key_of, given)
    with ExitStack() as undo:
        if copies and not (path / checkpoint.NAME).exists():
            copy_run(resolve(tree, given, path)[1], path)
            undo.callback(shutil.rmtree, path, ignore_errors=True)
        if (path / checkpoint.NAME).exists():
            tree["resume"] = str(path)
        tree, path = resolve(tree, given, path)
        config = parse_config(tree)
        with computing(config.threads), ExitStack() as stack:
            run = open_run(config, path, (observation_space, action_space), stack)
            agent = Online((Background if background else Inline)(run), stack.pop_all())
        undo.pop_all()
    return agent


def load(path: str | Path, device: str = "cpu", overrides: Overrides = (), trust: bool = False) -> Controller:
    """Open a run or a saved controller; no env is needed. Code that it names is imported only with `trust`."""
    path, given = Path(path).expanduser().absolute(), listed(overrides)
    contents = checkpoint.read(path, lazy=True)
    saved, keys = contents["config"], [key_of(override) for override in given]
    observation_space, action_space = map(rebuild, contents["spaces"])
    config = parse_config(amend(saved | {"device": str(device)}, given))
    _refuse_changes(keys)
    if not trust:
        _refuse_code(config, keys, path)
    if config.value.learned and not saved["value"]["learned"]:
        raise UserError(f"{path} was trained with value=none, so it has no value to load")
    check_tracking(config, keys, saved)
    config.signals.weights = filled_weights(config, saved["signals"]["weights"])
    config = settle(config, Sizes.of(observation_space, action_space))
    if config.value.learned and (changed := [key for key in GOAL if getattr(config, key) != saved[key]]):
        warnings.warn(f"the value was learned for another {changed[0]}, so planning goes without it", stacklevel=2)
        config.value.learned = False
    blind = saved["value"]["learned"] > config.value.learned or (config.needs_search and not config.planner.horizon)
    if blind and "planner.horizon" not in keys:
        config.planner.horizon = max(config.planner.horizon, HORIZON_ALONE)
    with computing(config.threads):
        parts = build_fastest(config, observation_space, action_space)
        parts.restore(contents)
    controller = Controller(parts, path if path.is_dir() else path.parent, contents["offline"])
    controller._dry_run()
    return controller


def mpc(
    dynamics: Callable[[Tensor, Tensor], Tensor],
    reward: Callable[[Tensor, Tensor, Tensor], Tensor],
    observation_space: gym.Space,
    action_space: gym.Space,
    overrides: Overrides = (),
    termination: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
) -> Controller:
    """Plan on `dynamics(obs, action) -> next_obs` and `reward(obs, action, next_obs)`, with no learning."""
    given = _with_defaults(listed(overrides), _MPC)
    tree, path = compose(given)
    config = parse_config(resolve(tree, given, path)[0])
    model = config.model
    if config.value.learned or config.backend == "fused" or model.network or model.physics or model.history > 1:
        needs = "value=learned, model.network, model.physics, model.history and backend=fused need a learned model"
        raise UserError(f"{needs}: leave them out")
    if config.limits.cost is not None or config.start_from or model.loss:
        raise UserError("limits.cost, start_from and model.loss need a learned model: leave them out")
    if config.tracks:
        raise UserError("signals.weights and signals.bands do not go with a reward function: put them in it")
    with computing(config.threads):
        spaces = (observation_space, action_space)
        controller = Controller(build(config, *spaces, dynamics=dynamics, reward=reward, termination=termination))
    controller._dry_run()
    return controller


def _with_defaults(overrides: list[str], defaults: list[str]) -> list[str]:
    keys = {key_of(override) for override in overrides}
    return [*(default for default in defaults if key_of(default) not in keys), *overrides]


def _refuse_changes(keys: list[str]) -> None:
    """A network or the physics may be named again, where its class has moved or to vouch for it."""
    for key in keys:
        free = under(key, ("model.network", "model.physics", "model.sample_noise", "model.observer_speed", *ON_REQUEST))
        if under(key, ("model", "env", "signals", "value.hidden", "value.layer_norm")) and not free:
            raise UserError(f"{key} cannot change at load time: the weights were learned with the saved setting")


def _refuse_code(config: Config, keys: list[str], path: Path) -> None:
    """Code that an override names is the caller's own choice."""
    planner = None if config.planner._target_ in NAMES else config.planner._target_
    named = {"reward": config.reward, "termination": config.termination, "model.network": config.model.network}
    named |= {"model.physics": config.model.physics, "limits.function": config.limits.function, "planner": planner}
    for key, source in named.items():
        if source is not None and key not in keys and f"{key}._target_" not in keys:
            raise UserError(
                f"{path} names the {key} {source}, and importing it runs code: pass trust=True if you trust it"
            )
