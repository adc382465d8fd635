"""Trains the critics on real steps and on a share of imagined ones, and the actor on the critics."""

from functools import partial

import torch
from torch import Generator, Tensor

from rlloop.agent.actor_critic import ActorCritic, DiscreteActorCritic
from rlloop.protocols import Backend, Metrics, Sampler, Steps
from rlloop.support.state import nest
from rlloop.training.experience import Experience
from rlloop.training.losses import actor_loss, choice_loss, critic_loss, squared_loss
from rlloop.training.one_step_expansion import OneStepExpansion
from rlloop.training.optimiser import falling_rates
from rlloop.training.returns import window_targets
from rlloop.training.value_expansion import ValueExpansion

_GROUP = 5  # gradient steps whose targets are worked out at once; the slow critics barely move in that time
# How far the slow critics move towards the critics for each step. Short windows, as with choices, need more.
_FOLLOW, _FOLLOW_SHORT = 0.01, 0.04
_WIDENING = (
    0.5  # of a choice's regret, taken off its target, so that small gaps outlast errors (Bellemare et al., 2016)
)


class ActorCriticLearner:
    def __init__(
        self,
        value: ActorCritic,
        experience: Experience,
        backend: Backend,
        discount: float,
        batch_size: int,
        horizon: int,
        learning_rate: float,
        pulls: tuple[float, float],
        expansion: ValueExpansion | None = None,
        one_step: OneStepExpansion | None = None,
    ) -> None:
        """`pulls` are those on the actor, as in `actor_loss`. Imagined steps come from one kind of expansion."""
        self._value, self._experience, self._discount = value, experience, discount
        self._expansion, self._one_step = expansion, one_step
        self._batch_size, self._horizon, self._learning_rate = batch_size, horizon, learning_rate
        self._follow, self._pulls = _FOLLOW_SHORT if isinstance(value, DiscreteActorCritic) else _FOLLOW, pulls
        if expansion:  # imagined returns end in the critics themselves, and stale targets would hold them back
            self._follow += expansion.share * (1 - self._follow)
        self.kernel = backend.steps(critic_loss, actor_loss, choice_loss, squared_loss)
        self._slow = value.critics.copy()
        self._critics, self._actor = (backend.optimiser(net, 1e-2) for net in (value.critics, value.actor))
        self.step = backend.compile(self._step, [*value.tensors().values(), *self.tensors().values()])

    def tensors(self) -> dict[str, Tensor]:
        parts = {"critics": self._critics, "actor": self._actor, "expansion": self._expansion}
        return {"slow": self._slow.params} | nest(**{name: part.tensors() for name, part in parts.items() if part})

    def update(self, source: Sampler, rng: Generator, steps: int, optimism: float = 0.0) -> Metrics:
        rates = falling_rates(self._learning_rate, steps, self._slow.params.device)
        length = self._one_step.window(self._horizon) if self._one_step else self._horizon
        batches = self._experience.windows(source, rates, self._batch_size, length, rng, _GROUP)
        losses = [self.step(some, rng, optimism, *windows)[0].clone() for windows, some in batches]
        return dict(zip(("value/loss", "value/prior_loss"), torch.stack(losses).mean(0).tolist(), strict=True))

    def _step(self, rates: Tensor, rng: Generator, optimism: float, *columns: Tensor) -> tuple[Tensor]:
        """G updates, at rates[G], from the columns of G*B windows."""
        value, real, count = self._value, Steps(*columns), len(rates)
        value.widen_range(real.rewards, real.dones, self._discount)
        rows = [x.unflatten(0, (count, -1)) for x in (real.states[:, 0], real.actions[:, 0], self._targets(real, rng))]
        weights = torch.ones_like(rows[2])
        if self._expansion:
            rows, weights, best = self._expansion.join(rows, rng, optimism)
        elif self._one_step:
            rows, weights = self._one_step.join(rows, partial(value, critics=self._slow, rng=rng), rng, optimism)
        z, normalised, targets = rows
        targets = targets.clamp(value.low, value.high)
        value.rescale(targets, self._slow, steps=count)

        size, parts = z.shape[2], [value.normalise(z), normalised, (targets - value.centre) / value.scale, weights]
        tables = torch.cat(parts, 2).mT.contiguous()
        actor_batches = tables[:, :-2, : self._batch_size]  # the real rows
        if self._expansion:
            actor_batches = torch.cat([value.normalise(best[0]), best[1]], 2).mT
        if self.kernel:
            losses = self.kernel(
                self._critics, self._actor, tables, actor_batches, rates, value.actions.groups, *self._pulls
            )
        else:
            for table, actor_batch, rate in zip(tables, actor_batches, rates, strict=True):
                losses = self._descend(table[:-2], table[-2], table[-1], actor_batch[:size], actor_batch[size:], rate)
        follow = _FOLLOW_SHORT if real.rewards.shape[1] < self._horizon else self._follow
        self._slow.params.lerp_(value.critics.params, 1 - (1 - follow) ** count)
        return (losses,)

    def _targets(self, real: Steps, rng: Generator) -> Tensor:
        """M windows -> [M,1]: their rewards, and then the slow critics' value."""
        size = real.states.shape[2]
        last = real.next_states.gather(1, (real.mask.sum(1, keepdim=True) - 1).expand(-1, 1, size))[:, 0]
        later = self._value(last, self._slow, rng)[:, None, None].expand_as(real.rewards)
        targets = window_targets(real.rewards, later, real.dones, real.mask, self._discount)
        if isinstance(self._value, DiscreteActorCritic):
            targets -= _WIDENING * self._value.regret(real.states[:, 0], real.actions[:, 0], self._slow)[:, None]
        return targets

    def _descend(
        self, pairs: Tensor, targets: Tensor, weights: Tensor, states: Tensor, taken: Tensor, rate: Tensor
    ) -> Tensor:
        """The critics on pairs[Z+A,M], targets[M] and weights[M]; the actor on states[Z,N], shown taken[A,N]."""
        value, size = self._value, len(states)
        if isinstance(value, DiscreteActorCritic):
            first = self._critics.step(
                choice_loss, pairs[:size], value.picks(pairs[size:]), targets, weights, rate=rate
            )
            second = self._actor.step(squared_loss, states, value.greedy(value.critics(states)), rate=rate)
        else:
            first = self._critics.step(critic_loss, pairs, targets, weights, rate=rate)
            second = self._actor.step(actor_loss, states, value.critics, states, taken, *self._pulls, rate=rate)
        return torch.stack([first, second])
