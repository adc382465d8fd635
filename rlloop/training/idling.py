"""Notices a task in which, so far, nothing but the actions has changed the reward."""

import torch
from torch import Tensor

from rlloop.protocols import Sampler
from rlloop.training.experience import Experience

_EXPLAINED = 1e-4  # the share of the rewards' variance that may be left
_WIDEST = 64  # columns of an action


class Idling:
    """There, any planner would learn to do nothing, and so would never find what does pay."""

    def __init__(self, experience: Experience, action_size: int) -> None:
        self._experience, size = experience, 3 * min(action_size, _WIDEST) + 2
        self._sums = torch.zeros(size, size, dtype=torch.float64)
        self._flags = torch.tensor([False, action_size > _WIDEST])  # idling pays; it is known not to

    @property
    def pays(self) -> bool:
        return bool(self._flags[0])

    def tensors(self) -> dict[str, Tensor]:
        return {"sums": self._sums, "flags": self._flags}

    def observe(self, source: Sampler) -> None:
        for stored in () if self._flags[1] else source.pieces(self._experience.chunk):
            steps = self._experience.planned_for(stored)
            normalised, rewards = steps.actions.cpu().double(), steps.rewards.cpu().double()
            table = torch.cat([torch.ones_like(rewards), normalised, normalised.abs(), normalised.square(), rewards], 1)
            self._sums += table.T @ table
            self._flags[1] |= bool(steps.dones.any())
        sums, count = self._sums, self._sums[0, 0]
        if not self._flags[1] and count > 2 * len(sums):
            spread = sums[-1, -1] - sums[0, -1] ** 2 / count
            left = sums[-1, -1] - sums[-1, :-1] @ torch.linalg.pinv(sums[:-1, :-1], hermitian=True) @ sums[:-1, -1]
            self._flags[0] = spread > 1e-9 * sums[-1, -1]
            self._flags[1] = self._flags[0] & (left > _EXPLAINED * spread)
        self._flags[0] &= ~self._flags[1]
