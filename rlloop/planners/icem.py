"""iCEM (Pinneri et al., 2020): CEM that remembers its elites and shrinks its population."""

import torch
from torch import Generator, Tensor

from rlloop.planners._search import DeviationScales, Noise, best, check, include, rank_weights, refit, shift
from rlloop.protocols import Score


class ICEM:
    """The plan, [B,1+K,H,A], is the mean and then the K elites that are kept."""

    def __init__(
        self,
        *,
        action_dim: int,
        horizon: int,
        population: int,
        iterations: int,
        elite_fraction: float = 0.2,
        keep_fraction: float = 0.3,
        decay: float = 1.25,
        rank_decay: float = 0.7,
        init_std: float = 2.0,
        std_ratio: float = 40.0,
        min_std: float = 0.02,
        momentum: float = 0.1,
        noise_beta: float = 1.0,
        device: torch.device | str = "cpu",
    ) -> None:
        check("elite_fraction", elite_fraction, 0, 1)
        check("keep_fraction", keep_fraction, 0, 1)
        check("decay", decay, 1, 100)
        check("init_std", init_std, 1e-6, 10)
        check("min_std", min_std, 0, 10)
        check("momentum", momentum, 0, 0.99)
        self._elites = max(1, round(elite_fraction * population))
        self._kept = round(keep_fraction * self._elites)
        smallest = min(population, 2 * self._elites)
        self._populations = [max(smallest, int(population * decay**-i)) for i in range(iterations)]
        self._weights = rank_weights(rank_decay, self._elites, device)
        self._scales = DeviationScales(init_std, std_ratio, population, device)
        self._min_std, self._momentum = min_std, momentum
        self._noise = Noise(horizon, action_dim, noise_beta, device)

    def init(self, batch: int) -> Tensor:
        return self._noise.zeros(batch, 1 + self._kept)

    def __call__(
        self, objective: Score, plan: Tensor, rng: Generator, proposals: Tensor | None = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        mean, kept, std = plan[:, :1], plan[:, 1:], self._scales.beside(plan, proposals)
        for population in self._populations:
            # Kept elites are scored again: a lucky draw of model noise must not keep one on top.
            candidates = include(self._noise.around(mean, std, population, rng), mean, kept, proposals)
            elites, returns = best(candidates, objective(candidates), self._elites)
            mean, std = refit(elites, returns, self._weights, mean, std, self._momentum, self._min_std)
            kept = elites[:, : self._kept]
        stats = {"best_return": returns[:, 0], "std": std.mean((1, 2, 3))}
        return mean[:, 0, 0].clamp(-1, 1), shift(torch.cat([mean, kept], dim=1)), stats
