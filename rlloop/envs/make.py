"""From an id, or a function, to envs."""

import copy
import inspect
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from rlloop.support.errors import UserError
from rlloop.support.imports import check_arguments, import_module, locate


def make_by_id(env_id: str, kwargs: dict[str, Any]) -> gym.Env:
    module, _, name = env_id.rpartition(":")
    if module:
        import_module(module, "env.id")
    try:
        if name in gym.registry and (entry := gym.registry[name].entry_point) is not None:
            own = {k: v for k, v in kwargs.items() if k not in inspect.signature(gym.make).parameters}
            check_arguments(load_env_creator(entry) if isinstance(entry, str) else entry, "env.kwargs", False, **own)
        # FlatEnv does the checking, and its messages name the step.
        return gym.make(env_id, **{"disable_env_checker": True, **kwargs})
    except gym.error.DependencyNotInstalled as error:
        raise UserError(f"env.id={env_id} needs a package that is missing: {error}") from error
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        raise UserError(
            f"env.id={env_id} is unknown: {error} For your own env, use env.id=my_module:MyEnv-v0"
        ) from error
    except gym.error.Error as error:
        if name in gym.registry:
            raise
        raise UserError(f"env.id={env_id}: {error}") from error


def wrap(env: gym.Env, wrappers: list[dict[str, Any]]) -> gym.Env:
    """Innermost first. Each entry is a `_target_` that takes the env, and its other arguments."""
    for i, entry in enumerate(wrappers):
        key = f"env.wrappers[{i}]"
        if "_target_" not in entry:
            raise UserError(f"{key} needs a _target_, such as gymnasium.wrappers.TimeLimit")
        wrapper = locate(str(entry["_target_"]), f"{key}._target_")
        kwargs = {name: value for name, value in entry.items() if name not in ("_target_", "_partial_")}
        check_arguments(wrapper, key, False, **kwargs)
        env = wrapper(env, **copy.deepcopy(kwargs))
    return env
