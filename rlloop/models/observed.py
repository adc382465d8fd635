"""The simplest state that a model can have."""

import torch
from torch import Tensor

from rlloop.models.encoder import Encoder


class FullyObserved:
    """The state is the observation, and nothing is remembered."""

    history = 1
    encoder: Encoder | None = None

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def encode(self, obs: Tensor) -> Tensor:
        return self.encoder.encode(obs) if self.encoder else obs

    def decode(self, encoded: Tensor) -> Tensor:
        return self.encoder.decode(encoded) if self.encoder else encoded

    def initial(self, batch: int) -> Tensor:
        return torch.zeros(batch, 0, dtype=torch.float32, device=self.device)

    def observe(self, carry: Tensor, obs: Tensor, previous_action: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        return carry, obs

    def recall(self, obs: Tensor, past: Tensor | None) -> Tensor:
        return obs

    def nearest(self, obs: Tensor, other: Tensor) -> Tensor:
        return obs

    def output(self, z: Tensor) -> Tensor:
        return z
