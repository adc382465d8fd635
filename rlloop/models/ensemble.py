"""The probabilistic dynamics ensemble."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from rlloop.models.mlp import MLP
from rlloop.models.moments import Moments
from rlloop.protocols import Prediction
from rlloop.support.state import nest

# Soft bounds on a normalised target's log standard deviation: LOW + SPAN * sigmoid(output).
LOG_STD_LOW, LOG_STD_SPAN = -5.0, 6.0


class Ensemble:
    """Gaussian members over T = Z + 2 targets: the state's change, the reward and the end reward.

    A member's outputs are T means, the termination logit and T deviations. The end reward is what a
    terminating step pays: kept apart from the usual reward, a goal's bonus does not smear over the
    states near it.
    """

    def __init__(
        self,
        state_size: int,
        action_size: int,
        members: int,
        hidden: Sequence[int],
        device: torch.device,
        rng: Generator,
        network: type[MLP] = MLP,
    ) -> None:
        self.members, self.state_size = members, state_size
        targets = state_size + 2
        self.net = network(members, [state_size + action_size, *hidden, 2 * targets + 1], device, rng)
        self.net.layers[-1][1][:, targets] = -4.0  # ends are rare
        self.net.layers[-1][1][:, targets + 1 :] = 1.0  # start unsure
        self.inputs, self.targets = Moments(state_size, device), Moments(targets, device)
        # Off until the data holds a termination, or the planner would hunt for false ones.
        self.can_end = torch.zeros(1, device=device)
        self.reward_scale = torch.ones((), device=device)

    def tensors(self) -> dict[str, Tensor]:
        own = {"params": self.net.params, "can_end": self.can_end, "reward_scale": self.reward_scale}
        return own | nest(inputs=self.inputs.tensors(), targets=self.targets.tensors())

    def encode(self, obs: Tensor) -> Tensor:
        return obs

    def normalise(self, z: Tensor) -> Tensor:
        return (z - self.inputs.mean) * self.inputs.inverse

    def step(self, z: Tensor, action: Tensor, noise: Tensor | None = None) -> Prediction:
        """z[E,M,Z], action[E,M,A], noise[E,M,Z]"""
        size = self.state_size
        out = self.net(torch.cat([self.normalise(z), action], -1).mT).mT
        mean = out[..., : size + 2] * self.targets.std + self.targets.mean
        change = mean[..., :size]
        if noise is not None:
            change = change + log_std(out[..., size + 3 : 2 * size + 3]).exp() * self.targets.std[:size] * noise
        return Prediction(z + change, mean[..., size], mean[..., size + 1], (out[..., size + 2] > 0) * self.can_end)

    def disagreement(self, states: Tensor) -> Tensor:
        """states[H+1,E,*,Z] -> [H,E,*]: how far each member's step is from the mean one, in reward units."""
        change = states.diff(dim=0) * self.targets.inverse[: self.state_size]
        gap = (change - change.mean(1, keepdim=True)).abs_().mean(-1)
        return gap.nan_to_num_(1.0).clamp_max_(1.0) * self.reward_scale


def log_std(output: Tensor) -> Tensor:
    return output.sigmoid() * LOG_STD_SPAN + LOG_STD_LOW
