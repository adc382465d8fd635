"""The pieces that the planners share."""

import math

import torch
from torch import Generator, Tensor

from rlloop.support.errors import UserError
from rlloop.support.machine import readable


class Noise:
    """Draws action sequences whose noise has power spectrum 1/f^beta along the horizon."""

    def __init__(self, horizon: int, action_dim: int, beta: float, device: torch.device | str) -> None:
        check("noise_beta", beta, 0, 10)
        self._shape = (horizon, action_dim)
        # A cosine basis, since a Fourier one would tie the horizon's end to its start.
        k = torch.arange(horizon, dtype=torch.float64)
        basis = torch.cos(math.pi * k[:, None] * (k + 0.5) / horizon)
        basis[0] /= math.sqrt(2)
        colour = basis * (k[:, None] + 1) ** (-beta / 2)
        self._colour = (colour / colour.norm(dim=0)).float().to(device)  # [H,H], unit columns

    def zeros(self, *batch: int) -> Tensor:
        return self._colour.new_zeros(*batch, *self._shape)

    def draw(self, batch: int, count: int, rng: Generator) -> Tensor:
        """[B,N,H,A], each entry standard normal."""
        horizon, action_dim = self._shape
        white = self._colour.new_empty(batch, count, action_dim, horizon).normal_(generator=rng)
        return (white @ self._colour).mT

    def around(self, mean: Tensor, std: Tensor | float, count: int, rng: Generator) -> Tensor:
        """mean[B,1,H,A], std[B,1,H,A] or [1,N,1,1] -> candidates[B,N,H,A], not yet clamped"""
        return self.draw(mean.shape[0], count, rng).mul_(std).add_(mean)


class DeviationScales:
    """Deviations that rise geometrically from top / ratio to top, one for each random candidate.

    Small ones refine the warm start and large ones escape it, so no task needs its own step size.
    """

    def __init__(self, top: float, ratio: float, count: int, device: torch.device | str) -> None:
        check("std_ratio", ratio, 1, 1e6)
        self._top, self._ratio, self._count, self._device = top, ratio, count, device
        self._tables: dict[int, Tensor] = {}

    def beside(self, *known: Tensor | None) -> Tensor:
        """[1,N,1,1]. The whole range falls on the candidates that `include` leaves random, given the same `known`."""
        used = min(sum(sequences.shape[1] for sequences in known if sequences is not None), _room(self._count))
        if used not in self._tables:
            rungs = torch.arange(self._count - 1, -1, -1, dtype=torch.float32, device=self._device)
            depth = (rungs / max(1, self._count - used - 1)).clamp_max(1)
            self._tables[used] = (self._top * self._ratio**-depth).view(1, -1, 1, 1)
        return self._tables[used]


def _room(count: int) -> int:
    return (count + 1) // 2


def rank_weights(decay: float, count: int, device: torch.device | str) -> Tensor:
    """[K,1,1]: each elite weighs `decay` times the one before. Equal weights blur two good plans into a bad one."""
    check("rank_decay", decay, 0, 1)
    weights = float(decay) ** torch.arange(count, dtype=torch.float32)
    return (weights / weights.sum()).view(-1, 1, 1).to(device)


def include(candidates: Tensor, *known: Tensor | None) -> Tensor:
    """Put each known[B,K,H,A] in place of random candidates[B,N,H,A], in up to half of them, and clamp."""
    used, room = 0, _room(candidates.shape[1])
    for sequences in known:
        if sequences is not None:
            count = min(sequences.shape[1], room - used)
            candidates[:, used : used + count] = sequences[:, :count]
            used += count
    return candidates.clamp_(-1, 1)


def finite(returns: Tensor) -> Tensor:
    """A return that is not a finite number ranks last."""
    return returns.nan_to_num(-math.inf, -math.inf, -math.inf)


def best(candidates: Tensor, returns: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """candidates[B,N,H,A], returns[B,N] -> the top [B,K,H,A] and their returns[B,K], best first."""
    top, index = finite(returns).topk(count, dim=1)
    return candidates.gather(1, index[..., None, None].expand(-1, -1, *candidates.shape[2:])), top


def refit(
    elites: Tensor, returns: Tensor, weights: Tensor, mean: Tensor, std: Tensor, momentum: float, min_std: float
) -> tuple[Tensor, Tensor]:
    """Move mean[B,1,H,A] and std towards those of elites[B,K,H,A], less the ones with no finite return.

    The mean is weighted by weights[K,1,1]. The deviation is not, so that the search does not narrow at once.
    """
    if readable(returns) and returns.numpy().min() > -math.inf:  # the usual case, in half the operations
        centre = (elites * weights).sum(1, keepdim=True)
        spread = torch.linalg.vector_norm(elites - centre, dim=1, keepdim=True).mul_(weights.shape[0] ** -0.5)
    else:
        usable = (returns > -math.inf)[..., None, None]
        usable[:, 0] = True
        centre = _average(elites, usable * weights)
        spread = _average((elites - centre).square_(), usable.float()).sqrt_()
    if momentum:
        centre, spread = centre.lerp(mean, momentum), spread.lerp(std.mean(1, keepdim=True), momentum)
    return centre, spread.clamp_min_(min_std)


def _average(sequences: Tensor, weights: Tensor) -> Tensor:
    return (sequences * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)


def shift(sequences: Tensor) -> Tensor:
    """[*,H,A] one step later, holding the last action."""
    return torch.cat([sequences[..., 1:, :], sequences[..., -1:, :]], dim=-2)


def check(name: str, value: float, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise UserError(f"planner.{name} must be a number from {low} to {high}, not {value!r}")
