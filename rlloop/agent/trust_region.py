"""A trust region for the actions of an agent that has limits to keep, and no model yet to keep them by."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_FIRST, _WARMED, _BLIND = 0.005, 0.25, 0.1  # reaches: at the start, after a good warm-up, and with an untrusted model
_CREEP = 1.003  # growth in a step past that last, so that a noisy plant shows its response in the end
_NOISE, _PLANNED, _FOLLOWS = 2.0, 3.0, 0.02  # in reaches, how far noise and plans may go; how fast the centre follows
_READ_BACK = 0.04  # an actuator that reads further than this from its command was moved by someone else


class Region(NamedTuple):
    """Of normalised actions."""

    centre: Tensor  # [B,A], NaN until the actuator's position is known
    reach: float  # the noise's deviation; from 1 on, actions are free
    slack: Tensor | None = None  # [B,K] to each limit, at the episode's start
    near: bool = False  # whether much of that has gone


class TrustRegion:
    def __init__(self, slack: Callable[[Tensor, Tensor], Tensor], warmup: int) -> None:
        """`slack` maps z[B,Z] and normalised[B,A] to how far each limit is, [B,K]. `warmup` counts decisions."""
        self._slack, self._growth = slack, (_WARMED / _FIRST) ** (1 / max(warmup, 10))

    @staticmethod
    def start(like: Tensor) -> Region:
        return Region(torch.full_like(like, torch.nan), _FIRST)

    def next(self, region: Region, z: Tensor, last: Tensor, first: Tensor, trusted: bool) -> Region:
        """last[B,A] is where the actuator stands, or NaN. With no trusted model, growth waits near a limit."""
        room = _PLANNED * region.reach + _READ_BACK
        centre = region.centre.clamp(last - room, last + room).where(~last.isnan(), region.centre)
        centre = centre.where(~centre.isnan(), last).nan_to_num(0.0).clamp(-1, 1)
        slack = self._slack(z, centre.to(z.device)).cpu()
        known = region.slack is not None and region.slack.shape == slack.shape
        start = slack.where(first, region.slack) if known else slack  # type: ignore[arg-type]
        near = (slack < 0.6 * start) | (slack < 0)
        waits = region.reach >= _BLIND or bool((near & (slack > 0)).any())
        growth = _CREEP if waits and not trusted else self._growth
        return Region(centre, min(region.reach * growth, 1.0), start, bool(near.any()))

    @staticmethod
    def wander(region: Region, noise: Tensor, choices: Tensor) -> Tensor:
        """Standard normal noise[B,A] -> actions[B,A]. Where choices[A] have no small step, they get short pulses."""
        pulses, steps = noise * (0.35 + 3 * region.reach), region.reach * noise.clamp(-_NOISE, _NOISE)
        return region.centre + pulses.where(choices, steps)

    @staticmethod
    def confine(region: Region, normalised: Tensor) -> tuple[Region, Tensor]:
        """Planned normalised[B,A], brought within reach. The region moves after them."""
        normalised = normalised.clamp(region.centre - _PLANNED * region.reach, region.centre + _PLANNED * region.reach)
        return region._replace(centre=region.centre.lerp(normalised, _FOLLOWS)), normalised
