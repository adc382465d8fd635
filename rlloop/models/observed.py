"""The simplest state that a model can have."""

import torch
from torch import Tensor


class FullyObserved:
    """The state is the observation, and nothing is remembered."""

    history = 1

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def initial(self, batch: int) -> Tensor:
        return torch.zeros(batch, 0, dtype=torch.float32, device=self.device)

    def observe(self, carry: Tensor, obs: Tensor, previous_action: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        return carry, obs

    def recall(self, obs: Tensor, past: Tensor | None) -> Tensor:
        return obs

    def decode(self, z: Tensor) -> Tensor:
        return z
