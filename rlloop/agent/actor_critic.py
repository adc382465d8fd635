"""A Gaussian actor and twin critics, as in SAC (Haarnoja et al., 2018). They give a plan's terminal value."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor

from rlloop.envs.actions import Actions
from rlloop.models.ensemble import Ensemble, log_std
from rlloop.models.mlp import MLP

_TEMPERATURE = 0.05  # of choices made with no search, in standard deviations of the value
_CHOICE_NOISE = 0.7  # on a choice's columns, which are 2 apart: it overturns one in 50 of two choices, and 6% of four
PRIOR_STD = 0.6  # of the Gaussian that the actor starts as, and is drawn towards: about a uniform action's


class ActorCritic:
    """Two critics of a state and an action, and a policy, on the ensemble's normalised states.

    The actor gives each column's mean and then its spread, and actions are clipped. A state's value is the mean's.
    """

    def __init__(
        self,
        model: Ensemble,
        actions: Actions,
        hidden: Sequence[int],
        rng: Generator,
        kernel: Callable[[MLP], MLP],
        pessimism: float,
        norm: bool,
    ) -> None:
        self.normalise, self.actions, size = model.normalise, actions, model.state_size
        self.pessimism, self.can_end = pessimism, model.can_end
        sizes = [size, *hidden, 1 + actions.size] if actions.groups else [size + actions.size, *hidden, 1]
        self.critics = kernel(MLP.random(2, sizes, model.device, rng, norm))
        outputs = actions.size * (1 if actions.groups else 2)
        self.actor = kernel(MLP.random(1, [size, *hidden, outputs], model.device, rng))
        self.actor.layers[-1][1][:, actions.size :] = 1.0  # a deviation of about PRIOR_STD
        self._units = self.actor.params.new_tensor([0.0, 0.0, math.inf, -math.inf])
        # A value is centre + scale * output, within the range [low, high] that real rewards allow.
        self.centre, self.scale, self.low, self.high = self._units
        self._for_search = self._units.new_zeros(3)
        # Values above the ceiling are too near the best to tell apart, and a planner would chase their errors.
        # The offset cost is that of each squared unit by which a plan leaves the actor's, in units of `scale`.
        self.ceiling, self.offset_cost, self.least_pessimism = self._for_search

    def tensors(self) -> dict[str, Tensor]:
        networks = {"critics": self.critics.params, "actor": self.actor.params}
        return networks | {"units": self._units, "for_search": self._for_search}

    def __call__(
        self, z: Tensor, critics: MLP | None = None, rng: Generator | None = None, blocked: Tensor | None = None
    ) -> Tensor:
        """z[*,Z] -> [*]. For a target, give a copy of the critics, a generator, and any masks' blocked[M,A]."""
        inputs = self.normalise(z).flatten(0, -2).T
        return self.read(self._judge(critics or self.critics, inputs, rng, blocked)).view(z.shape[:-1])

    def choose(self, z: Tensor, rng: Generator, optimism: float, blocked: Tensor | None = None) -> Tensor:
        """z[B,Z] -> the normalised[B,A] to act on with no search."""
        return self.act(z)

    def read(self, outputs: Tensor) -> Tensor:
        """Critics' outputs[2,1,M] -> values[M], from their mean at a pessimism of 0 to the lower one at 1."""
        output = torch.minimum(*outputs[:, 0])
        if self.pessimism < 1:
            output = outputs[:, 0].mean(0).lerp(output, self.least_pessimism.clamp_min(self.pessimism))
        value = torch.addcmul(self.centre, output, self.scale)
        return value.clamp(self.low, self.high).where(self.low <= self.high, 0.0)

    def act(self, z: Tensor) -> Tensor:
        """z[*,Z] -> the mean[*,A], before snapping."""
        return self.actor(self.normalise(z).flatten(0, -2).T)[0, : self.actions.size].T.unflatten(0, z.shape[:-1])

    def deviation(self, z: Tensor) -> Tensor:
        """z[M,Z] -> [M,A]"""
        return self._policy(self.normalise(z).T)[1].T

    def sample(self, z: Tensor, rng: Generator) -> Tensor:
        """z[M,Z] -> normalised[M,A]"""
        return self.actions.snap(self._drawn(self.normalise(z).T, rng).T)

    def widen_range(self, rewards: Tensor, dones: Tensor, discount: float) -> None:
        """Any return is a weighted mean of the rewards' worth if paid for ever, and of an end's reward."""
        going = 1 - dones
        worth = rewards / (1 - going * discount)
        usual = (worth * going).sum() / going.sum().clamp_min(1)
        self.centre.copy_(self.centre.where(self.low <= self.high, usual))
        self.low.clamp_(max=worth.min())
        self.high.clamp_(min=worth.max())

    def rescale(self, targets: Tensor, *copies: MLP, steps: int = 1) -> None:
        """Keep the targets near unit size in any units, without changing the critics' values or `copies`' (PopArt)."""
        rate = 0.01 * steps
        centre = self.centre.lerp(targets.mean(), rate)
        variance = self.scale.square().lerp((targets - centre).square().mean(), rate)
        scale = variance.sqrt().clamp_min(1e-6 * centre.abs() + 1e-15)
        for net in (self.critics, *copies):
            weight, bias = net.layers[-1]
            weight.mul_(self.scale / scale)
            bias.mul_(self.scale)[:, 0].add_(self.centre - centre)
            bias.div_(scale)
        self.centre.copy_(centre)
        self.scale.copy_(scale)
        self.ceiling.copy_((self.high - 0.5 * scale).maximum(self.low))

    def _judge(self, critics: MLP, inputs: Tensor, rng: Generator | None, blocked: Tensor | None) -> Tensor:
        """inputs[Z,M] -> each critic's output for the state, [2,1,M]"""
        chosen = self.actor(inputs)[0, : self.actions.size] if rng is None else self._drawn(inputs, rng)
        return critics(torch.cat([inputs, chosen.clamp(-1, 1)]))

    def _policy(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """inputs[Z,M] -> the mean and the deviation, each [A,M]"""
        mean, spread = self.actor(inputs)[0].chunk(2)
        return mean, log_std(spread).exp_()

    def _drawn(self, inputs: Tensor, rng: Generator) -> Tensor:
        mean, std = self._policy(inputs)
        return torch.addcmul(mean, std, inputs.new_empty(mean.shape).normal_(generator=rng))


class DiscreteActorCritic(ActorCritic):
    """For discrete actions. A critic takes the state alone, and gives a base and each choice's advantage.

    A state's value is that of the critics' best choices. The actor copies those, for rollouts to follow.
    """

    def choose(self, z: Tensor, rng: Generator, optimism: float, blocked: Tensor | None = None) -> Tensor:
        """With `optimism`, choices whose values are nearly equal are all tried."""
        advantages = self.critics(self.normalise(z).T)[:, 1:].mean(0).T
        if optimism > 0:
            randomness = z.new_empty(advantages.shape).exponential_(generator=rng).log_()
            advantages = advantages.sub(randomness, alpha=_TEMPERATURE * optimism)
        return self.actions.snap(_allowed(advantages, blocked))

    def regret(self, z: Tensor, normalised: Tensor, critics: MLP) -> Tensor:
        """z[M,Z], normalised[M,A] -> [M]: how much less these choices are worth than the best."""
        outputs = critics(self.normalise(z).T)
        return (outputs.mean(0) * (self.picks(self.greedy(outputs)) - self.picks(normalised.T))).sum(0) * self.scale

    def greedy(self, outputs: Tensor, blocked: Tensor | None = None) -> Tensor:
        """Critics' outputs[2,1+A,M] -> the best normalised[A,M]"""
        return self.actions.snap(_allowed(outputs[:, 1:].detach().sum(0).T, blocked)).T

    def picks(self, normalised: Tensor) -> Tensor:
        """normalised[A,M] -> [1+A,M], 0 or 1: the outputs whose sum is their value."""
        return torch.cat([torch.ones_like(normalised[:1]), (normalised > 0).float()])

    def _judge(self, critics: MLP, inputs: Tensor, rng: Generator | None, blocked: Tensor | None) -> Tensor:
        outputs = critics(inputs)
        return (outputs * self.picks(self.greedy(outputs, blocked))).sum(1, keepdim=True)

    def _policy(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.actor(inputs)[0]
        return mean, torch.full_like(mean, _CHOICE_NOISE)


def _allowed(advantages: Tensor, blocked: Tensor | None) -> Tensor:
    return advantages if blocked is None else advantages.masked_fill(blocked, -math.inf)


def perturbations(shape: tuple[int, ...], rng: Generator, device: torch.device) -> Tensor:
    """Random offsets [*,A] from the actor's action, sized from 0.06 to 2: the useful size depends on the task."""
    sizes = torch.rand(*shape[:-1], 1, generator=rng, dtype=torch.float32, device=device).mul_(math.log(0.03)).exp_()
    return torch.randn(shape, generator=rng, dtype=torch.float32, device=device).mul_(2 * sizes)
