"""Model-predictive path integral control."""

import math

import torch
from torch import Generator, Tensor

from rlloop.planners._search import DeviationScales, Noise, check, finite, include, shift
from rlloop.protocols import Score


class MPPI:
    """Averages all candidates, weighted by exp(return / temperature). The plan is that mean, [B,1,H,A]."""

    def __init__(
        self,
        *,
        action_dim: int,
        horizon: int,
        population: int,
        iterations: int,
        temperature: float = 0.03,
        std: float = 2.0,
        std_ratio: float = 40.0,
        noise_beta: float = 1.0,
        device: torch.device | str = "cpu",
    ) -> None:
        check("temperature", temperature, 1e-6, 1e6)
        check("std", std, 1e-6, 10)
        self._population, self._iterations = population, iterations
        self._temperature, self._scales = temperature, DeviationScales(std, std_ratio, population, device)
        self._noise = Noise(horizon, action_dim, noise_beta, device)

    def init(self, batch: int) -> Tensor:
        return self._noise.zeros(batch, 1)

    def __call__(
        self, objective: Score, plan: Tensor, rng: Generator, proposals: Tensor | None = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        mean, std = plan, self._scales.beside(plan, proposals)
        for _ in range(self._iterations):
            candidates = include(self._noise.around(mean, std, self._population, rng), mean, proposals)
            returns = finite(objective(candidates))
            top = returns.amax(1, keepdim=True)
            regret = (top - returns).nan_to_num(0.0, math.inf)
            # The temperature is in units of the median regret, so it survives a change of reward units.
            spread = regret.nan_to_num(posinf=0.0).sort(1).values[:, self._population // 2, None]
            weights = torch.softmax(-regret / (self._temperature * spread).clamp_min(1e-30), dim=1)
            mean = (candidates * weights[..., None, None]).sum(1, keepdim=True).clamp(-1, 1)
        return mean[:, 0, 0], shift(mean), {"best_return": top[:, 0]}
