"""The fused CPU search's torch face."""

from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from rlloop.fast.fused_rollout import FusedRollout
from rlloop.fast.kernels.search import cem
from rlloop.imagine.imagination import Imagination
from rlloop.imagine.objective import TIE
from rlloop.models.ensemble import Ensemble
from rlloop.models.value import Value
from rlloop.planners import CEM

_NO_VALUE = (
    np.zeros(0, np.float32),
    np.zeros(1, np.int64),
    False,
    np.zeros(4, np.float32),
    np.float32(0),
    np.zeros(1, np.float32),
)


class FusedCEM:
    """CEM on the built-in objective. It draws the same random numbers as the reference, in the same order."""

    def __init__(
        self, planner: CEM, imagination: Imagination, value: Value | None, horizon: int, offsets: bool
    ) -> None:
        rollout, model, goal = imagination.rollout, imagination.model, imagination.goal
        assert isinstance(rollout, FusedRollout) and isinstance(model, Ensemble)
        self._planner, self._imagination, self._members, self._horizon = planner, imagination, model.members, horizon
        self._offsets, critics = offsets, _NO_VALUE
        if value is not None:
            net, units = value.critics, value.tensors()["units"].numpy()
            critics = (
                net.params.numpy(),
                np.array(net.sizes, np.int64),
                net.norm,
                units,
                np.float32(value.pessimism),
                value.summit.view(1).numpy(),
            )
        numbers = np.array(
            [goal.discount, goal.terminal_reward, goal.steps_forfeited * (goal.forfeit is not None)], np.float32
        )
        self._fixed = (rollout.model, rollout.prior, critics, (*numbers, model.reward_scale.view(1).numpy()))
        self._settings: dict[int, tuple] = {}

    def __call__(
        self, z: Tensor, plan: Tensor, proposals: Tensor | None, rng: Generator, optimism: float
    ) -> tuple[Tensor, Tensor, dict[str, Tensor], Tensor]:
        """What the planner gives, and then its best candidate[B,1,H,A]."""
        batch, length = len(z), plan[0].numel()
        others = np.empty((batch, 0, length), np.float32) if proposals is None else _array(proposals, batch, -1, length)
        start, luck = (_array(z, batch, -1), _array(plan, batch, -1), others), self._luck(z, length, rng)
        mean, best, score, std = cem(*self._fixed, self._settings_beside(plan, proposals), start, luck, float(optimism))
        mean, stats = mean.reshape(plan.shape), {"best_return": torch.from_numpy(score), "std": torch.from_numpy(std)}
        point, shifted = mean[:, 0, 0].clip(-1, 1), np.concatenate([mean[:, :, 1:], mean[:, :, -1:]], 2)
        return torch.from_numpy(point), torch.from_numpy(shifted), stats, torch.from_numpy(best.reshape(plan.shape))

    def _luck(self, z: Tensor, length: int, rng: Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        planner, imagination, (batch, size) = self._planner, self._imagination, z.shape
        rounds, count, noisy = planner._iterations, planner._population, imagination.sample_noise
        draws = _array(planner._noise.draw(batch, rounds * count, rng), batch, -1, length)
        ties = np.zeros((rounds if imagination.actions.groups else 0, batch, count, length), np.float32)
        horizon, particles = (self._horizon, imagination.particles) if noisy else (0, 1)
        noise = np.empty((rounds, horizon, self._members, batch, particles, size), np.float32)
        for i in range(rounds):
            if len(ties):
                ties[i] = imagination.actions.break_ties(torch.from_numpy(ties[i]), rng)
            if noisy:
                torch.from_numpy(noise[i]).normal_(generator=rng)
        return draws, ties, noise

    def _settings_beside(self, plan: Tensor, proposals: Tensor | None) -> tuple[Any, ...]:
        planner, count = self._planner, 0 if proposals is None else proposals.shape[1]
        if count not in self._settings:
            tables = (_array(x, -1) for x in (planner._weights, planner._ladder.beside(plan, proposals)))
            numbers = np.array([planner._momentum, planner._min_std], np.float32)
            self._settings[count] = (*tables, *numbers, self._members, self._horizon, self._offsets, np.float32(TIE))
        return self._settings[count]


def _array(tensor: Tensor, *shape: int) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(), np.float32).reshape(shape)
