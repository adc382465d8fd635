"""Trains the critics on real steps and on a share of imagined ones, and the actor on the critics."""

from typing import NamedTuple

import torch
from torch import Generator, Tensor

from rlloop.agent.actor_critic import ActorCritic, DiscreteActorCritic
from rlloop.protocols import Backend, Metrics, Sampler, Steps
from rlloop.support.errors import UserError
from rlloop.support.state import nest
from rlloop.training import losses
from rlloop.training.adaptive_discount import AdaptiveDiscount
from rlloop.training.experience import Experience
from rlloop.training.optimiser import falling_rates
from rlloop.training.regularisation import Regularisation
from rlloop.training.returns import mixed, window_targets
from rlloop.training.value_expansion import ValueExpansion

GROUP = 8  # gradient steps whose targets are worked out at once
_DELAY = 2  # of the critics' steps to each of the actor's (Fujimoto et al., 2018)
_FOLLOW = 0.01  # the least that the target critics move towards the critics in a step
_FOLLOW_CHOICES = 0.04  # with no gradient to climb, errors feed back less
# After so many gradient steps the learning rate falls with the square root of their count, down to a share of itself.
_FULL_RATE_STEPS, _SLOWEST = 15_000, 0.2
_MASKED = 0.1  # the masked choices' part of the critics' loss
# Of a choice's regret, taken off its target, so that small gaps outlast errors (Bellemare et al., 2016).
_WIDENING = 0.5


class Settings(NamedTuple):
    discount: float
    batch_size: int
    horizon: int
    learning_rate: float
    least_discount: float = 1.0


class ActorCriticLearner:
    """For `value.learner`, subclass it and replace `targets`, `critic_loss`, `choice_loss`, `actor_loss` or `update`.

    Attributes:
        value: the actor and critics. `value(z, critics, rng)` is the value[*] of states z[*,Z].
        target_critics: the critics' slow copy.
        settings: the `discount`, and `value.*`'s `batch_size`, `horizon` and `learning_rate`.
    """

    critic_loss, choice_loss = staticmethod(losses.critic_loss), staticmethod(losses.choice_loss)
    actor_loss = staticmethod(losses.actor_loss)

    def __init__(
        self,
        value: ActorCritic,
        experience: Experience,
        backend: Backend,
        settings: Settings,
        regularisation: Regularisation,
        expansion: ValueExpansion,
    ) -> None:
        self.value, self.settings, self.target_critics = value, settings, value.critics.copy()
        self._experience, self._regularisation, self._expansion = experience, regularisation, expansion
        self.kernel = backend.steps(self.critic_loss, self.actor_loss, self.choice_loss, losses.squared_loss)
        self.pace = 1.0  # the share of the learning rate in use
        self._critics, self._actor = (backend.optimiser(net, 1e-2) for net in (value.critics, value.actor))
        self._follow = value.centre.new_zeros(())
        adapts = type(self).targets is ActorCriticLearner.targets and not value.actions.groups
        least = settings.least_discount if adapts else 1.0
        self._adaptive = AdaptiveDiscount(settings.discount, least, value.centre.device)
        self.step = backend.compile(self._step, [*value.tensors().values(), *self.tensors().values()])

    def tensors(self) -> dict[str, Tensor]:
        parts = {"critics": self._critics, "actor": self._actor}
        parts |= {"regularisation": self._regularisation, "expansion": self._expansion}  # type: ignore[dict-item]
        parts |= {"adaptive_discount": self._adaptive}  # type: ignore[dict-item]
        return {"slow": self.target_critics.params} | nest(**{name: part.tensors() for name, part in parts.items()})

    def score(self, unseen: Sampler, rng: Generator) -> Metrics:
        """Adapts the discount to the Bellman residuals of new rows."""
        value, adaptive, residuals = self.value, self._adaptive, []
        if not adaptive.adapts:
            return {}
        if value.can_end:  # a fall comes long after its cause, so a shorter horizon would not learn to avoid it
            adaptive.restore()
            return {}
        for stored in unseen.pieces(self._experience.chunk):
            steps = self._experience.planned_for(stored)
            now, later = value(torch.stack([steps.states, steps.next_states]), rng=rng)[..., None]
            targets = steps.rewards + (1 - steps.dones) * self.settings.discount * adaptive.shrunk(later)
            residuals.append((now - targets)[:, 0])
        return adaptive.measure(torch.cat(residuals), value.scale)

    def update(self, source: Sampler, rng: Generator, steps: int, optimism: float = 0.0) -> Metrics:
        """One round of `steps` gradient steps. Gives the figures to log."""
        settings, share = self.settings, self._expansion.adapt(source.dataset_share, source.added)
        error, done = self._expansion.predictability.error, int(self._critics.tensors()["steps"])
        copying = self._regularisation.begin(source.dataset_share, error, done)
        # The targets move on about once for each pass over the rows, which is often while those are few.
        least = _FOLLOW_CHOICES if self.value.actions.groups else _FOLLOW
        self._follow.fill_(min(max(settings.batch_size / len(source), least), 1))
        decay = max(_FULL_RATE_STEPS / max(done, _FULL_RATE_STEPS), _SLOWEST**2) ** 0.5
        rates = falling_rates(decay * self.pace * settings.learning_rate, steps, self._follow.device)
        figures = []
        for real, some in self._experience.windows(source, rates, settings.batch_size, settings.horizon, rng, GROUP):
            figures.append(self.step(some, rng, optimism, share > 0, *real)[0].clone())
        if copying:
            self._regularisation.measure(real.states[:, 0], real.actions[:, 0])
        metrics = dict(zip(("value/loss", "value/prior_loss"), torch.stack(figures).mean(0).tolist(), strict=False))
        return metrics | self._regularisation.metrics() | {"value/imagined": share}

    def targets(self, real: Steps, rng: Generator) -> Tensor:
        """M windows -> [M,1]: their discounted rewards, and then the target critics' value."""
        blocked = None if real.blocked is None else real.blocked[:, -1]  # a window repeats its last step
        later = self.value(real.next_states[:, -1], self.target_critics, rng, blocked)[:, None, None].expand_as(
            real.rewards
        )
        if not (adaptive := self._adaptive).adapts:
            return window_targets(real.rewards, later, real.dones, real.mask, self.settings.discount)
        rewards = real.rewards + (1 - real.dones) * adaptive.remainder
        return window_targets(rewards, later, real.dones, real.mask, adaptive.discount)

    def _step(self, rates: Tensor, rng: Generator, optimism: float, imagines: bool, *columns: Tensor) -> tuple[Tensor]:
        """G updates, at rates[G], from the columns of G*B windows."""
        value, real, count = self.value, Steps(*columns), len(rates)
        value.widen_range(real.rewards, real.dones, self.settings.discount)
        if self._adaptive.adapts:
            self._adaptive.observe(real.rewards[:, 0], real.dones[:, 0])
        z, normalised, targets, weights, cloning = self._rows(real, count, rng, optimism, imagines)
        if isinstance(value, DiscreteActorCritic):
            regret = value.regret(z.flatten(0, 1), normalised.flatten(0, 1), self.target_critics)
            regret = regret.view_as(targets)
            regret[:, self.settings.batch_size :] *= real.blocked is None
            targets = targets - _WIDENING * regret
        targets = targets.clamp(value.low, value.high)
        value.rescale(targets, self.target_critics, steps=count)

        parts = [value.normalise(z), normalised, (targets - value.centre) / value.scale, weights, cloning]
        tables, pulls = torch.cat(parts, 2).mT.contiguous(), self._regularisation.weights()
        noise = z.new_empty(-(-count // _DELAY), value.actions.size, self.settings.batch_size).normal_(generator=rng)
        if self.kernel:
            figures = self.kernel(self._critics, self._actor, tables, noise, rates, pulls, value.actions.groups, _DELAY)
        else:
            figures = self._descend(tables, noise, rates, pulls)
        self._regularisation.adapt(figures[1:], len(noise))
        self.target_critics.params.lerp_(value.critics.params, 1 - (1 - self._follow) ** count)
        return (figures[:2],)

    def _rows(self, real: Steps, count: int, rng: Generator, optimism: float, imagines: bool) -> list[Tensor]:
        """For each of G steps: states, actions, targets, their weights and cloning weights, each [G,M,*]."""
        assert real.logged is not None
        columns = (real.states[:, 0], real.actions[:, 0], self.targets(real, rng))
        if not isinstance(columns[2], Tensor) or columns[2].shape != (len(real.states), 1):
            raise UserError(
                f"{type(self).__name__}.targets must return a tensor with one column and a row for each window"
            )
        rows = [x.unflatten(0, (count, -1)) for x in (*columns, self._regularisation.cloning(real.logged[:, 0]))]
        rows.insert(3, torch.ones_like(rows[2]))
        if real.blocked is not None:
            half = count * (self.settings.batch_size // 2)
            masked = self._masked(real.next_states[:half, 0], real.blocked[:half, 0], rng)
            return mixed(rows, [x.unflatten(0, (count, -1)) for x in masked], _MASKED)
        if not imagines:
            return rows
        starts = rows[0][:, : rows[0].shape[1] // 2].flatten(0, 1)
        imagined = self._expansion.step(
            starts, lambda z: self._adaptive.shrunk(self.value(z, self.target_critics, rng)), rng, optimism
        )
        return mixed(rows, [x.unflatten(0, (count, -1)) for x in imagined], self._expansion.share)

    def _masked(self, z: Tensor, blocked: Tensor, rng: Generator) -> list[Tensor]:
        """z[M,Z], blocked[M,A] -> z, a masked choice[M,A], and a target[M,1] below the best allowed one's.

        No step shows a masked choice's value, and the actor and the planner see later states with no mask.
        """
        value = self.value
        assert isinstance(value, DiscreteActorCritic)
        best = value.greedy(self.target_critics(value.normalise(z).T), blocked).T
        choice = value.actions.snap(best + blocked * z.new_empty(blocked.shape).uniform_(3, 4, generator=rng))
        changed = (choice > best).sum(1)
        worth = value(z, self.target_critics, rng, blocked) - 0.5 * value.scale * changed
        return [z, choice, worth.where(changed > 0, torch.nan)[:, None]]

    def _descend(self, tables: Tensor, noise: Tensor, rates: Tensor, pulls: Tensor) -> Tensor:
        """tables[G,Z+A+3,M] -> the mean figures. The actor learns from the last N rows, with noise[K,A,N]."""
        value, size, own, others = self.value, self.value.actor.sizes[0], [], []
        for i, (table, rate) in enumerate(zip(tables, rates, strict=True)):
            states, taken, (cloning,) = (x[:, -noise.shape[2] :] for x in (table[:size], table[size:-3], table[-1:]))
            if isinstance(value, DiscreteActorCritic):
                given = (value.picks(table[size:-3]), *table[-3:], value.actions.groups)
                own.append(self._critics.step(self.choice_loss, table[:size], *given, rate=rate))
                if not i % _DELAY:
                    best = value.greedy(value.critics(states))
                    others.append(self._actor.step(losses.squared_loss, states, best, rate=rate)[None])
            else:
                own.append(self._critics.step(self.critic_loss, table[:-3], *table[-3:-1], rate=rate))
                if not i % _DELAY:
                    given = (value.critics, states, noise[i // _DELAY], taken, cloning, pulls)
                    others.append(self._actor.step(self.actor_loss, states, *given, rate=rate))
        return torch.cat([torch.stack(own).mean()[None], torch.stack(others).mean(0)])
