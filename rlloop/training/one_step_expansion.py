"""Value expansion by one imagined step from a real state, as in MBPO (Janner et al., 2019), with a noisy action."""

import torch
from torch import Generator, Tensor

from rlloop.agent.imagination import Imagination
from rlloop.agent.objective import ExpectedReturn
from rlloop.protocols import Later
from rlloop.support.machine import readable
from rlloop.training.returns import mixed

_WINDOW = 3  # steps


class OneStepExpansion:
    """The data shows one action in each state, so it says little about a critic's gradient, which is all that the actor
    learns from. The model can show any other, and one step from a real state is what it predicts best."""

    def __init__(
        self,
        imagination: Imagination,
        objective: ExpectedReturn,
        share: float,
        size: float,
        can_end: Tensor | None = None,
    ) -> None:
        """`share` is the imagined rows' part of the critics' loss, and `size` the noise's deviation.

        Give the model's can_end[1] if the actor has no action penalty. It would then find the actions for which the
        model
        misses an end, so the expansion stops with the first real one.
        """
        self._imagination, self._objective, self._share, self._size = imagination, objective, share, size
        self._can_end = can_end

    def window(self, wanted: int) -> int:
        """Of real returns. If long, the critics put the gap to imagined ones down to the action."""
        return wanted if self._can_end is None or self._can_end else min(wanted, _WINDOW)

    def join(self, real: list[Tensor], later: Later, rng: Generator, optimism: float) -> tuple[list[Tensor], Tensor]:
        """Real z[G,B,Z], normalised[G,B,A], targets[G,B,1] -> those with imagined rows, and weights[G,*,1].

        `later` values the states that the steps lead to.
        """
        z, normalised, targets = real
        count, batch = z.shape[:2]
        share = self._share if self._can_end is None else self._share * (1 - self._can_end)
        if readable(z) and not share:
            return real, torch.ones_like(targets)
        starts = z[:, : batch // 2]
        one_step = z.new_empty(count * (batch // 2), 1, 1, normalised.shape[2]).normal_(0, self._size, generator=rng)
        paths = self._imagination.unroll(starts.flatten(0, 1), one_step, rng, follow_actor=True)
        returns = self._objective.returns(paths, optimism, later).view(count, -1, 1)
        tried = paths.actions[0, 0, :, 0, 0].unflatten(0, (count, -1))
        return mixed(real, [starts, tried, returns], share)
