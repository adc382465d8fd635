"""The fused CPU search's torch face."""

import math
import statistics
import time
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from rlloop.agent.actor_critic import perturbations
from rlloop.agent.objective import TIE
from rlloop.agent.search import Search
from rlloop.backends.fused_rollout import FusedRollout, array
from rlloop.backends.kernels.search import cem
from rlloop.models.ensemble import Ensemble
from rlloop.planners import CEM
from rlloop.protocols import Context, Searched

_AFTER = 2e-4  # seconds that the rest of a decision takes
_SPENT = 0.8  # of the time left, since a machine's speed wanders
_NO_VALUE = (
    np.zeros(0, np.float32),
    np.zeros(1, np.int64),
    False,
    np.zeros(4, np.float32),
    np.float32(0),
    np.zeros(3, np.float32),
)


class FusedSearch:
    """What the kernels of CEM share. They draw the same random numbers as the reference, in the same order."""

    def __init__(self, search: Search, shortest: int) -> None:
        """A deadline may cut the horizon down to `shortest`."""
        model, problem = search.imagination.model, search.imagination.problem
        assert isinstance(search.planner, CEM) and isinstance(model, Ensemble)
        self._planner, self._imagination, self._members = search.planner, search.imagination, model.members
        self._horizon, self._shortest = search.horizon, shortest
        numbers = [problem.discount, problem.terminal_reward, problem.steps_forfeited * (problem.forfeit is not None)]
        self._goal = (*np.array(numbers, np.float32), model.reward_scale.view(1).numpy())
        self._paces: deque[float] = deque(maxlen=5)  # recent seconds for one env's step of one round

    def _affordable(self, seconds: float, batch: int) -> tuple[int, int]:
        """The rounds and the horizon that should fit. The kernel cannot read a clock, so recent calls are the guide."""
        if seconds == math.inf:
            return self._planner._iterations, self._horizon
        steps = (
            int(_SPENT * (seconds - _AFTER) / batch / statistics.median(self._paces)) if self._paces else self._horizon
        )
        rounds = min(max(steps // self._horizon, 1), self._planner._iterations)
        return rounds, min(max(steps, self._shortest), self._horizon)

    def _randomness(
        self, z: Tensor, rounds: int, horizon: int, rng: Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        planner, imagination, (batch, size) = self._planner, self._imagination, z.shape
        count, noisy = planner._population, imagination.noisy
        draws = array(planner._noise.draw(batch, rounds * count, rng))[:, :, :horizon]
        draws = np.ascontiguousarray(draws).reshape(batch, rounds * count, -1)
        ties = np.zeros((rounds if imagination.actions.groups else 0, batch, count, draws.shape[2]), np.float32)
        horizon, particles = (horizon, imagination.particles) if noisy else (0, 1)
        noise = np.empty((rounds, horizon, self._members, batch, particles, size), np.float32)
        for i in range(rounds):
            if len(ties):
                ties[i] = imagination.actions.break_ties(torch.from_numpy(ties[i]), rng)
            if noisy:
                torch.from_numpy(noise[i]).normal_(generator=rng)
        return draws, ties, noise

    def _refitting(self, plan: Tensor, known: Tensor) -> tuple[Any, ...]:
        planner = self._planner
        tables = (array(x).ravel() for x in (planner._weights, planner._scales.beside(plan, known)))
        return *tables, *np.array([planner._momentum, planner._min_std], np.float32)


class FusedCEM(FusedSearch):
    """CEM on the learned reward alone."""

    def __init__(self, search: Search) -> None:
        value, rollout = search.value, search.imagination.rollout
        # Only a value can stand for the steps left out.
        super().__init__(search, search.horizon if value is None else 1)
        assert isinstance(rollout, FusedRollout)
        self._rollout, self._proposals, self._offsets, critics = rollout, search.proposals, search.offsets, _NO_VALUE
        if value is not None:
            net, units = value.critics, value.tensors()["units"].numpy()
            critics = (
                net.params.numpy(),
                np.array(net.sizes, np.int64),
                net.norm,
                units,
                np.float32(value.pessimism),
                value.tensors()["for_search"].numpy(),
            )
        self._fixed = (rollout.model, rollout.actor, critics, self._goal)
        self._settings: dict[int, tuple] = {}

    def __call__(
        self, z: Tensor, context: Context, plan: Tensor, rng: Generator, optimism: float, seconds: float
    ) -> Searched:
        began, batch, whole = time.perf_counter(), len(z), array(plan).reshape(len(z), -1)
        rounds, horizon = self._affordable(seconds, batch)
        length = whole.shape[1] // self._horizon * horizon
        known = np.zeros((batch, int(self._offsets), length), np.float32)
        if self._proposals and not self._offsets:
            known = self._proposed(z, horizon, rng)
        start = (array(z), np.ascontiguousarray(whole[:, :length]), known)
        settings, randomness = self._settings_beside(plan, known, horizon), self._randomness(z, rounds, horizon, rng)
        mean, best, score, std = cem(*self._fixed, settings, start, randomness, float(optimism))
        if horizon < self._horizon:
            mean, best = (np.concatenate([head, whole[:, length:]], 1) for head in (mean, best))
        self._paces.append((time.perf_counter() - began) / (batch * rounds * horizon))
        mean, stats = mean.reshape(plan.shape), {"best_return": torch.from_numpy(score), "std": torch.from_numpy(std)}
        normalised, shifted = mean[:, 0, 0].clip(-1, 1), np.concatenate([mean[:, :, 1:], mean[:, :, -1:]], 2)
        action, after, champion = map(torch.from_numpy, (normalised, shifted, best.reshape(plan.shape)))
        return action, after, stats, champion, action

    def _proposed(self, z: Tensor, horizon: int, rng: Generator) -> np.ndarray:
        """[B,K,H*A]: the reference's proposals, without the members whose rollouts it throws away."""
        imagination, batch, count = self._imagination, len(z), self._proposals
        offsets = torch.from_numpy(np.zeros((batch, count, horizon, imagination.actions.size), np.float32))
        offsets[:, 1:, 0] = perturbations((batch, count - 1, offsets.shape[3]), rng, z.device)
        offsets, noise = imagination.actions.break_ties(offsets, rng), imagination.noise(z, horizon, rng)
        actions = self._rollout(z, offsets, noise, True, first_only=True).actions.numpy()[:, 0, :, 0]
        proposals = np.where(np.isnan(actions), 0, actions).transpose(1, 2, 0, 3)
        return np.ascontiguousarray(proposals).reshape(batch, count, -1)

    def _settings_beside(self, plan: Tensor, known: np.ndarray, horizon: int) -> tuple[Any, ...]:
        if horizon not in self._settings:
            refitting = self._refitting(plan, torch.from_numpy(known))
            self._settings[horizon] = (*refitting, self._members, horizon, self._offsets, np.float32(TIE))
        return self._settings[horizon]
