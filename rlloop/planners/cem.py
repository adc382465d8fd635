"""The cross-entropy method."""

import torch
from torch import Generator, Tensor

from rlloop.planners._search import DeviationScales, Noise, best, check, include, rank_weights, refit, shift
from rlloop.protocols import Score


class CEM:
    """Refits a Gaussian to the best candidates, and acts on its mean. The plan is that mean, [B,1,H,A]."""

    def __init__(
        self,
        *,
        action_dim: int,
        horizon: int,
        population: int,
        iterations: int,
        elite_fraction: float = 0.2,
        rank_decay: float = 0.7,
        init_std: float = 2.0,
        std_ratio: float = 40.0,
        min_std: float = 0.02,
        momentum: float = 0.0,
        noise_beta: float = 1.0,
        device: torch.device | str = "cpu",
    ) -> None:
        check("elite_fraction", elite_fraction, 0, 1)
        check("init_std", init_std, 1e-6, 10)
        check("min_std", min_std, 0, 10)
        check("momentum", momentum, 0, 0.99)
        self._population, self._iterations = population, iterations
        self._elites = max(1, round(elite_fraction * population))
        self._weights = rank_weights(rank_decay, self._elites, device)
        self._scales = DeviationScales(init_std, std_ratio, population, device)
        self._min_std, self._momentum = min_std, momentum
        self._noise = Noise(horizon, action_dim, noise_beta, device)

    def init(self, batch: int) -> Tensor:
        return self._noise.zeros(batch, 1)

    def __call__(
        self, objective: Score, plan: Tensor, rng: Generator, proposals: Tensor | None = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        mean, _, stats = self._search(objective, plan, rng, proposals)
        return mean[:, 0, 0].clamp(-1, 1), shift(mean), stats

    def _search(
        self, objective: Score, plan: Tensor, rng: Generator, proposals: Tensor | None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """-> the last mean[B,1,H,A], its elites[B,K,H,A] and the statistics."""
        mean, std, champion = plan, self._scales.beside(plan, proposals), None
        draws = self._noise.draw(plan.shape[0], self._iterations * self._population, rng)
        for noise in draws.chunk(self._iterations, 1):
            candidates = include(torch.addcmul(mean, noise, std), mean, champion, proposals)
            elites, returns = best(candidates, objective(candidates), self._elites)
            mean, std = refit(elites, returns, self._weights, mean, std, self._momentum, self._min_std)
            champion = elites[:, :1]
        return mean, elites, {"best_return": returns[:, 0], "std": std.mean((1, 2, 3))}
