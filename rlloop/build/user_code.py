"""The user's planner, network, policy and functions: found, built, and held to their shapes."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import unflatten
from torch import Tensor, nn

from rlloop.config.schema import ModelConfig, PlannerConfig
from rlloop.envs.actions import Actions
from rlloop.identification.grey_box import MAX_PARAMETERS
from rlloop.models.history import Layout
from rlloop.models.modules import Modules
from rlloop.models.nominal import Physics
from rlloop.protocols import Loss, Planner
from rlloop.support.errors import UserError
from rlloop.support.imports import check_arguments, locate
from rlloop.support.parsing import unknown_key
from rlloop.support.seeding import seeded_globally
from rlloop.training.actor_critic import ActorCriticLearner
from rlloop.training.losses import dynamics_loss, users_dynamics_loss


def make_planner(config: PlannerConfig, action_dim: int, device: torch.device, horizon: int) -> Planner:
    """Gives the planner its own settings, and whichever of the standard arguments it takes."""
    kind = locate(config._target_, "planner._target_")
    signature = inspect.signature(kind)
    standard: dict[str, Any] = {"action_dim": action_dim, "device": device}
    standard |= {"horizon": horizon, "population": config.population, "iterations": config.iterations}
    own = [name for name in signature.parameters if name not in ("action_dim", "device")]
    open_ended = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    for name in config.others:
        if name not in own and not open_ended:
            raise unknown_key(f"planner.{name}", [f"planner.{known}" for known in own])
    kwargs = {k: v for k, v in standard.items() if open_ended or k in signature.parameters}
    check_arguments(kind, f"planner {config._target_}", True, **kwargs | config.others)
    return kind(**kwargs | copy.deepcopy(config.others))


def make_network(config: ModelConfig, n_in: int, n_out: int, device: torch.device, seed: int) -> Modules:
    kind = locate(str(config.network), "model.network")
    check_arguments(kind, f"model.network={config.network}, with model.kwargs", True, n_in, n_out, **config.kwargs)
    return Modules(lambda: kind(n_in, n_out, **copy.deepcopy(config.kwargs)), config.members, n_in, n_out, device, seed)


def make_physics(path: str, layout: Layout, actions: Actions, seed: int) -> Physics:
    kind = locate(path, "model.physics")
    check_arguments(kind, f"model.physics={path} is built with no arguments", True)
    with seeded_globally(seed, actions.device):
        module = kind()
    if not isinstance(module, nn.Module):
        raise UserError(f"model.physics gave a {type(module).__name__}: it must be a torch.nn.Module")
    if (count := sum(weight.numel() for weight in module.parameters() if weight.requires_grad)) > MAX_PARAMETERS:
        raise UserError(f"model.physics has {count:,} parameters to fit, and the limit is {MAX_PARAMETERS}")
    return Physics(module, layout, actions)


def make_loss(path: str | None) -> Loss:
    if path is None:
        return dynamics_loss
    check_arguments(function := locate(path, "model.loss"), f"model.loss={path} gets mean, std, target", True, 0, 0, 0)
    return partial(users_dynamics_loss, function)


def learner_class(path: str | None) -> type[ActorCriticLearner]:
    kind = locate(path, "value.learner") if path else ActorCriticLearner
    if not (isinstance(kind, type) and issubclass(kind, ActorCriticLearner)):
        raise UserError(f"value.learner={path} must be a subclass of rlloop.learners.ActorCriticLearner")
    return kind


@dataclass
class Checked:
    """A function of rows. An output of the wrong shape is refused, since it would broadcast into nonsense."""

    function: Callable[..., Tensor]
    role: str
    columns: tuple[int, ...] | None = ()  # None for any number of them
    observed: int | None = None  # the observations' leading columns that it gets: a picture's code means nothing to it

    def __call__(self, *rows: Tensor) -> Tensor:
        count = len(rows[0])
        rows = tuple(x if i == 1 else x[:, : self.observed] for i, x in enumerate(rows))
        result = self.function(*(x.clone() for x in rows))  # it may well work in place
        what = f"the {self.role} function {getattr(self.function, '__name__', self.function)}"
        if not isinstance(result, Tensor):
            raise UserError(f"{what} returned a {type(result).__name__}: it must return a tensor")
        wanted = (count, *(result.shape[1:2] if self.columns is None else self.columns))
        if result.shape != wanted and (self.columns or result.shape != (count, 1)):
            raise UserError(f"{what} returned shape {tuple(result.shape)}: it must be {wanted}")
        return result if any(x.requires_grad for x in rows) else result.detach()  # it may have weights of its own


class UserPolicy:
    """The user's present controller: a function of the observation, or a class with `reset` and `act`."""

    def __init__(self, path: str, observation_space: Space, actions: Actions, count: int) -> None:
        found = locate(path, "explore.policy")
        self._name, self._space, self._actions = f"explore.policy={path}", observation_space, actions
        if inspect.isclass(found):
            check_arguments(found, self._name, True)
            if not all(callable(getattr(found, name, None)) for name in ("reset", "act")):
                raise UserError(f"{self._name} is a class, so it needs the methods reset and act")
        self._policies: list[Any] = [found() if inspect.isclass(found) else found for _ in range(count)]
        self._fresh = True

    def __call__(self, obs: np.ndarray, first: np.ndarray) -> np.ndarray:
        """obs[B,O], first[B] -> action[B,V]"""
        given = []
        for policy, flat, starts in zip(self._policies, obs, first | self._fresh, strict=True):
            if starts and hasattr(policy, "reset"):
                policy.reset()
            given.append((policy.act if hasattr(policy, "act") else policy)(unflatten(self._space, flat.copy())))
        self._fresh = False
        try:
            action = self._actions.from_env(np.array(given, np.float64)).astype(np.float32)
        except (TypeError, ValueError):
            action = np.full(1, np.nan, np.float32)
        codec = self._actions
        if not np.isfinite(action).all() or (
            codec.groups and not codec.allows(torch.tensor(action).to(codec.device)).all()
        ):
            raise UserError(f"{self._name} gave {given[0]!r}, which is no action of {self._actions.space}")
        return action
