"""From a config and two spaces to an agent and its learners."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Generator, Tensor

from rlloop.acting.agent import Agent
from rlloop.envs.actions import Actions, make_actions
from rlloop.envs.spaces import describe, observation_size
from rlloop.fast.capture import Captured, Compiler, eager
from rlloop.fast.trimmed_rollout import TrimmedRollout
from rlloop.imagine.imagination import Imagination
from rlloop.imagine.rollout import ReferenceRollout
from rlloop.learners.action_value import ActorCritic
from rlloop.learners.dynamics import EnsembleLearner
from rlloop.learners.spikes import Spikes
from rlloop.learners.state_value import ValueLearner
from rlloop.models.ensemble import Ensemble
from rlloop.models.known import KnownDynamics
from rlloop.models.mlp import MLP
from rlloop.models.value import Value
from rlloop.protocols import Planner, Rollout
from rlloop.settings.config import Config, PlannerConfig
from rlloop.settings.schema import unknown_key
from rlloop.support.errors import UserError
from rlloop.support.imports import locate
from rlloop.support.machine import check_memory, find_device
from rlloop.support.seeding import derive_seed
from rlloop.support.state import nest, snapshot

Function = Callable[..., Tensor]


@dataclass
class Parts:
    config: Config
    observation_space: Space
    actions: Actions
    agent: Agent
    model: Ensemble | None  # None with known dynamics
    value: Value | None
    backend: str
    compiler: Compiler

    def tensors(self) -> dict[str, Tensor]:
        return nest(model=self.model.tensors() if self.model else {}, value=self.value.tensors() if self.value else {})

    def contents(self, offline: bool) -> dict[str, Any]:
        """The part of a checkpoint that a controller needs."""
        return {
            "config": self.config.plain(),
            "spaces": [describe(self.observation_space), describe(self.actions.space)],
            "weights": snapshot(self.tensors()),
            "offline": offline,
        }

    def learners(self) -> tuple[EnsembleLearner, ValueLearner | ActorCritic | None]:
        assert self.model is not None
        m, v = self.config.model, self.config.value
        fitting = (m.batch_size, m.learning_rate, m.weight_decay, self.compiler)
        model = EnsembleLearner(self.model, self.actions, *fitting, Spikes(self.model) if v.kind == "action" else None)
        if self.value is None:
            return model, None
        if self.value.of_actions:
            trained = (self.value, self.actions, self.agent.imagination)
            return model, ActorCritic(*trained, v.batch_size, v.horizon, v.learning_rate, self.compiler)
        settings = (v.batch_size, v.horizon, v.candidates, v.real_weight, v.learning_rate)
        return model, ValueLearner(self.value, self.agent.imagination, *settings, self.compiler)

    def rehearse(self, obs: np.ndarray, curiosity: float = 0.0) -> None:
        """One throwaway decision on obs[B,O]: it compiles, and it tries the user's functions."""
        with warnings.catch_warnings(action="ignore"):
            self.agent.act(obs, np.ones(len(obs), bool), self.agent.planner.init(len(obs)), 0, curiosity)


def build(
    config: Config,
    observation_space: Space,
    action_space: Space,
    backend: str,
    *,
    batch: int = 1,
    dynamics: Function | None = None,
    reward: Function | None = None,
    termination: Function | None = None,
    device: torch.device | None = None,
) -> Parts:
    """`backend` is a path named in backends.py; `batch` is the most envs planned for at once."""
    device = device or find_device(config.device)
    state_size, actions = observation_size(observation_space), make_actions(action_space, device)
    _check_size(config, state_size + actions.size, batch, device)
    planner = _planner(config.planner, actions.size, device)
    rng = Generator().manual_seed(derive_seed(config.seed, "weights"))
    ensemble = value = None
    model: Ensemble | KnownDynamics
    if dynamics is not None:
        model = KnownDynamics(_checked(dynamics, "dynamics", state_size), actions)
        rollout: Rollout = ReferenceRollout(model, actions)
    else:
        shape = (state_size, actions.size, config.model.members, config.model.hidden)
        model = ensemble = Ensemble(*shape, device, rng, _network(backend, config))
        if config.value.learned:
            value = Value(ensemble, actions.size, config.value.hidden, rng, of_actions=config.value.kind == "action")
        rollout = _rollout(backend)(ensemble, actions, value)

    def user_function(given: Function | None, key: str) -> Function | None:
        path = getattr(config, key)
        function = given if path is None else locate(path, key)
        return None if function is None else _checked(function, key)

    imagination = Imagination(
        rollout,
        actions,
        model.members,
        config.discount,
        config.model.particles,
        config.model.sample_noise and ensemble is not None,
        config.terminal_reward,
        user_function(reward, "reward"),
        user_function(termination, "termination"),
        value,
        ensemble.disagreement if ensemble else None,
    )
    compiler: Compiler = partial(Captured, device=device) if backend == "cuda_graph" else eager
    proposals = config.value.proposals if value else 0
    agent = Agent(model, imagination, planner, device, config.planner.horizon, proposals, compiler)
    return Parts(config, observation_space, actions, agent, ensemble, value, backend, compiler)


def _rollout(backend: str) -> Callable[[Ensemble, Actions, Value | None], Rollout]:
    if backend == "fused":
        from rlloop.fast.fused_rollout import FusedRollout  # Numba is slow to import

        return FusedRollout
    return ReferenceRollout if backend == "torch" else TrimmedRollout


def _network(backend: str, config: Config) -> type[MLP]:
    """The kernels use one thread, and short runs of small networks would not repay compiling them."""
    if backend == "fused" and config.threads == 1 and config.value.learned and config.value.kind == "action":
        from rlloop.fast.fused_mlp import FusedMLP

        return FusedMLP
    return MLP


def _planner(config: PlannerConfig, action_dim: int, device: torch.device) -> Planner:
    """Gives the planner its own settings, and whichever of the standard arguments it takes."""
    kind = locate(config._target_, "planner._target_")
    signature = inspect.signature(kind)
    standard: dict[str, Any] = {"action_dim": action_dim, "device": device}
    standard |= {"horizon": config.horizon, "population": config.population, "iterations": config.iterations}
    own = [name for name in signature.parameters if name not in ("action_dim", "device")]
    open_ended = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    for name in config.others:
        if name not in own and not open_ended:
            raise unknown_key(f"planner.{name}", [f"planner.{known}" for known in own])
    kwargs = {k: v for k, v in standard.items() if open_ended or k in signature.parameters} | config.others
    try:
        signature.bind(**kwargs)
    except TypeError as error:
        raise UserError(f"planner {config._target_}: {error}; set it in the planner's YAML file") from error
    return kind(**kwargs)


def _checked(function: Function, role: str, *columns: int) -> Function:
    """Refuses an output of the wrong shape, which would otherwise broadcast into nonsense."""
    name = getattr(function, "__name__", repr(function))

    def call(obs: Tensor, *rest: Tensor) -> Tensor:
        result, wanted = function(obs, *rest), (len(obs), *columns)
        if not isinstance(result, Tensor):
            raise UserError(f"the {role} function {name} returned a {type(result).__name__}: it must return a tensor")
        if result.shape != wanted and (columns or result.shape != (len(obs), 1)):
            raise UserError(f"the {role} function {name} returned shape {tuple(result.shape)}: it must be {wanted}")
        return result

    return call


def _check_size(config: Config, features: int, batch: int, device: torch.device) -> None:
    model, planner, value = config.model, config.planner, config.value
    widths = sum(model.hidden) + 3 * features

    def imagined(rows: int, horizon: int) -> int:
        return rows * model.members * model.particles * (horizon * (3 * features + 8) + widths)

    def network(members: int, hidden: list[int], batch_size: int) -> int:
        sizes = [features, *hidden, 2 * features]
        return members * sum(6 * a * b + 4 * b * batch_size for a, b in pairwise(sizes))

    needs = {
        "model.members, model.hidden or model.batch_size": network(model.members, model.hidden, model.batch_size),
        "planner.population, planner.horizon or model.particles": imagined(batch * planner.population, planner.horizon),
    }
    if value.learned:
        rows = value.batch_size * value.candidates + batch * value.proposals
        floats = network(3, value.hidden, value.batch_size) + imagined(rows, value.horizon)
        needs["value.hidden, value.batch_size, value.candidates or value.proposals"] = floats
    for keys, floats in needs.items():
        check_memory(4 * floats, device, "this config", f"lower {keys}")
