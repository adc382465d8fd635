"""CEM, and then steps up the objective's gradient."""

import torch
from torch import Generator, Tensor

from rlloop.planners._search import best, check, shift
from rlloop.planners.cem import CEM
from rlloop.protocols import Score

_LENGTHS = 8  # of a step, tried at once, each half the one before


class Gradient(CEM):
    """Refines CEM's mean and its best candidate, and acts on the winner. The plan is that sequence, [B,1,H,A]."""

    needs_gradients = True

    def __init__(
        self,
        *,
        action_dim: int,
        horizon: int,
        population: int,
        iterations: int,
        steps: int = 2,
        step_size: float = 1.0,
        elite_fraction: float = 0.2,
        rank_decay: float = 0.7,
        init_std: float = 2.0,
        std_ratio: float = 40.0,
        min_std: float = 0.02,
        noise_beta: float = 1.0,
        device: torch.device | str = "cpu",
    ) -> None:
        check("steps", steps, 1, 1000)
        check("step_size", step_size, 1e-6, 10)
        super().__init__(
            action_dim=action_dim,
            horizon=horizon,
            population=population,
            iterations=iterations,
            elite_fraction=elite_fraction,
            rank_decay=rank_decay,
            init_std=init_std,
            std_ratio=std_ratio,
            min_std=min_std,
            noise_beta=noise_beta,
            device=device,
        )
        # Standing still is among the lengths, so a step never loses.
        lengths = [0.0, *(step_size / 2**n for n in range(_LENGTHS - 1))]
        self._steps, self._lengths = int(steps), torch.tensor(lengths, dtype=torch.float32, device=device)

    def __call__(
        self, objective: Score, plan: Tensor, rng: Generator, proposals: Tensor | None = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        mean, elites, stats = self._search(objective, plan, rng, proposals)
        plans = torch.cat([mean.clamp(-1, 1), elites[:, :1]], 1)
        for _ in range(self._steps):
            tried = plans[:, :, None] + self._lengths[:, None, None] * _uphill(objective, plans)[:, :, None]
            candidates = tried.flatten(1, 2).clamp(-1, 1)
            plans, returns = best(candidates, objective(candidates), 1)
        return plans[:, 0, 0], shift(plans), stats | {"best_return": returns[:, 0]}


def _uphill(objective: Score, plans: Tensor) -> Tensor:
    """plans[B,K,H,A] -> the gradient within the bounds, with its largest entry scaled to 1, whatever the units."""
    with torch.enable_grad():
        free = plans.detach().requires_grad_()
        returns = objective(free)
        if not returns.requires_grad:
            return torch.zeros_like(plans)
        gradient = torch.autograd.grad(returns.sum(), free)[0].nan_to_num(0, 0, 0)
    gradient = gradient.masked_fill(plans * gradient.sign() >= 1, 0)
    return gradient / gradient.abs().amax((2, 3), keepdim=True).clamp_min(1e-30)
