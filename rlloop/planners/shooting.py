"""Random shooting: the baseline that the other planners must beat."""

import torch
from torch import Generator, Tensor

from rlloop.planners._search import Noise, best, check, include, shift
from rlloop.protocols import Score


class RandomShooting:
    """Acts on the best of `iterations` independent draws. The plan is that sequence, [B,1,H,A]."""

    def __init__(
        self,
        *,
        action_dim: int,
        horizon: int,
        population: int,
        iterations: int,
        std: float = 0.8,
        noise_beta: float = 2.0,
        device: torch.device | str = "cpu",
    ) -> None:
        check("std", std, 1e-6, 10)
        self._population, self._iterations, self._std = population, iterations, std
        self._noise = Noise(horizon, action_dim, noise_beta, device)

    def init(self, batch: int) -> Tensor:
        return self._noise.zeros(batch, 1)

    def __call__(
        self, objective: Score, plan: Tensor, rng: Generator, proposals: Tensor | None = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        centre = torch.zeros_like(plan)
        for _ in range(self._iterations):
            candidates = self._noise.around(centre, self._std, self._population, rng)
            include(candidates, *((plan, proposals) if self._population > 1 else ()))
            plan, returns = best(candidates, objective(candidates), 1)
        return plan[:, 0, 0], shift(plan), {"best_return": returns[:, 0]}
