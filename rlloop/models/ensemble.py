"""The probabilistic dynamics ensemble."""

import torch
from torch import Tensor

from rlloop.models.mlp import MLP
from rlloop.models.modules import Modules
from rlloop.models.moments import Moments
from rlloop.models.observed import FullyObserved
from rlloop.protocols import Prediction
from rlloop.support.state import nest

# Soft bounds on a normalised target's log standard deviation: LOW + SPAN * sigmoid(output).
LOG_STD_LOW, LOG_STD_SPAN = -5.0, 6.0


class Heads:
    """Where each prediction lies among a member's outputs: T means, the termination logit, and T spreads.

    The T = O + 2 targets are the observation's change, the reward and the end reward. That last is what a terminating
    step pays: kept apart from the usual reward, a goal's bonus does not smear over the states near it.
    """

    def __init__(self, observed: int) -> None:
        self.targets, self.outputs = observed + 2, 2 * observed + 5
        self.change, self.reward, self.end_reward = slice(observed), observed, observed + 1
        self.means, self.end, self.spreads = slice(self.targets), self.targets, slice(self.targets + 1, None)
        self.change_spreads = slice(self.targets + 1, self.targets + 1 + observed)

    @classmethod
    def of(cls, outputs: int) -> "Heads":
        return cls((outputs - 5) // 2)


class Ensemble(FullyObserved):
    """Gaussian members. `net` maps a normalised state and an action's point to the heads."""

    def __init__(self, state_size: int, net: MLP | Modules, observed: int | None = None) -> None:
        super().__init__(net.params.device)
        self.net, self.members, self.state_size, self.heads = (
            net,
            net.members,
            state_size,
            Heads(observed or state_size),
        )
        start = net.params.new_zeros(self.heads.outputs, 1)
        start[self.heads.end], start[self.heads.spreads] = -4.0, 1.0  # ends are rare, and all else is unsure
        net.shift(start)
        self.inputs, self.targets = Moments(state_size, self.device), Moments(self.heads.targets, self.device)
        # Off until the data holds a termination, or the planner would hunt for false ones.
        self.can_end = net.params.new_zeros(1)
        self.reward_scale = net.params.new_ones(())

    def tensors(self) -> dict[str, Tensor]:
        own = self.net.tensors() | {"can_end": self.can_end, "reward_scale": self.reward_scale}
        own |= nest(encoder=self.encoder.tensors()) if self.encoder else {}
        return own | nest(inputs=self.inputs.tensors(), targets=self.targets.tensors())

    def normalise(self, z: Tensor) -> Tensor:
        return (z - self.inputs.mean) * self.inputs.inverse

    def views(self, z: Tensor) -> list[Tensor]:
        """What the network sees of z[*,Z]: for the dynamics, and then for the rewards if that differs."""
        return [self.normalise(z)]

    def unexplained(self, z: Tensor, action: Tensor, next_z: Tensor) -> Tensor:
        """-> the change[*,O] that the network is to predict."""
        return next_z - z

    def step(self, z: Tensor, action: Tensor, noise: Tensor | None = None) -> Prediction:
        """z[E,M,Z], action[E,M,A], noise[E,M,Z]"""
        heads = self.heads
        out = self.net(torch.cat([self.normalise(z), action], -1).mT).mT
        mean = out[..., heads.means] * self.targets.std + self.targets.mean
        change = mean[..., heads.change]
        if noise is not None:
            change = change + log_std(out[..., heads.change_spreads]).exp() * self.targets.std[heads.change] * noise
        ended = (out[..., heads.end] > 0) * self.can_end
        return Prediction(z + change, mean[..., heads.reward], mean[..., heads.end_reward], ended)

    def noise(self, z: Tensor, action: Tensor) -> Tensor:
        """z[E,M,Z], action[E,M,A] -> the predicted deviation of each change, [E,M,*]"""
        out = self.net(torch.cat([self.views(z)[0], action], -1).mT).mT
        return log_std(out[..., self.heads.change_spreads]).exp() * self.targets.std[self.heads.change]

    def as_learned(self, z: Tensor) -> Tensor:
        """z[*,Z] less whatever has been estimated since, to make up for the model's errors."""
        return z

    def relevant(self) -> Tensor:
        """[Z], 0 or 1: the columns that anything learned depends on."""
        return torch.ones_like(self.inputs.mean)

    def forfeit(self, end_rewards: Tensor) -> Tensor:
        """-> what each step after such an end is taken to pay: the usual cost, if the end is plainly a penalty.

        Otherwise, wherever steps cost, an agent that has not yet done well would crash on purpose.
        """
        threshold, cost = self.penalty()
        return (end_rewards < threshold) * cost

    def penalty(self) -> tuple[Tensor, Tensor]:
        """The reward below which an end is plainly a penalty, and the usual step's reward if that is a cost."""
        mean, std = (x[self.heads.reward] for x in (self.targets.mean, self.targets.std))
        return mean - 3 * std - 0.1 * mean.abs(), mean.clamp_max(0)

    def disagreement(self, states: Tensor) -> Tensor:
        """states[H+1,E,*,Z] -> [H,E,*]: how far each member's step is from the mean one, in reward units."""
        change = states[..., self.heads.change].diff(dim=0) * self.targets.inverse[self.heads.change]
        gap = (change - change.mean(1, keepdim=True)).abs_().mean(-1)
        return gap.nan_to_num_(1.0).clamp_max_(1.0) * self.reward_scale


def log_std(output: Tensor) -> Tensor:
    return output.sigmoid() * LOG_STD_SPAN + LOG_STD_LOW
