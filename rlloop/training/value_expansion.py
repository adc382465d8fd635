"""Imagined steps for the critics, from short rollouts that branch off real states, as in MBPO (Janner et al., 2019).

The data shows one action in each state, so it says little about a critic's gradient. The model can show any other.
"""

from dataclasses import replace

import torch
from torch import Generator, Tensor

from rlloop.agent.actor_critic import ActorCritic
from rlloop.agent.imagination import Imagination
from rlloop.agent.objective import ExpectedReturn
from rlloop.protocols import Later
from rlloop.training.predictability import Predictability

_FAR = 10  # standard deviations from the data, past which a rollout starts again
_DRIFT = 0.25  # a rollout goes on until its errors would sum to about this many standard deviations
_COMPARED = 5  # one rollout in this many is also stepped with no noise
_USELESS = 0.5  # the error of one step at which imagined ones have no weight left
# With pictures, imagined steps help early on, but later make the policy collapse.
_PICTURE_ROWS = 25_000  # by which the share has fallen to 0


class ValueExpansion:
    """Each call takes every rollout one step further. Their length and their share follow the held-out error."""

    def __init__(
        self,
        value: ActorCritic,
        imagination: Imagination,
        objective: ExpectedReturn,
        predictability: Predictability,
        share: float,
        rollouts: int,
        pictures: bool = False,
    ) -> None:
        """`share` is the imagined rows' part of the critics' loss, with a perfect model."""
        self._value, self._objective, self.predictability, self._most = value, objective, predictability, share
        self._imagination, zeros = replace(imagination, sample_noise=True, particles=1), value.centre.new_zeros
        self._states, self._going = zeros(rollouts, value.actor.sizes[0]), zeros(rollouts, 1, dtype=torch.bool)
        self.share, self._restarts = zeros(2)
        self._fades = pictures and not value.actions.groups  # choices have no gradient to climb

    def tensors(self) -> dict[str, Tensor]:
        return {"states": self._states, "going": self._going}

    def adapt(self, dataset_share: float, rows: int) -> float:
        """Call it before each round. Gives the share. Only the agent's own rows correct what it wrongly imagines."""
        error = self.predictability.error
        fade = max(1 - rows / _PICTURE_ROWS, 0) if self._fades else 1
        self._restarts.fill_(error / _DRIFT)
        self.share.fill_(share := self._most * fade * (1 - dataset_share) * max(1 - error / _USELESS, 0))
        return share

    def step(self, real: Tensor, later: Later, rng: Generator, optimism: float) -> list[Tensor]:
        """Real states[M,Z] to start from -> z[M,Z], normalised actions[M,A], and returns[M,1] that end in `later`."""
        count, rows = len(real), torch.arange(len(real), device=real.device)
        going = self._going[:count] & (real.new_empty(count, 1).uniform_(generator=rng) > self._restarts)
        z = self._states[:count].where(going, real)
        actions = self._value.sample(z, rng)
        paths = self._imagination.unroll(z, actions[:, None, None], rng)
        member = rows % paths.states.shape[1]  # one each, since a value costs more than a step
        after, ended = paths.states[1, member, rows, 0, 0], paths.terminated[0, member, rows, 0]
        # Noise shows which states are risky. But the critics can tell a noisy state from a real one, and would learn
        # that it is worth less, by more at each pass. So its mean effect on the value is taken out.
        some = slice(None, None, _COMPARED)
        means = self._imagination.unroll(z[some], actions[some, None, None], None).states[1, :, :, 0, 0]
        values, noiseless = later(torch.cat([after, means[member[some], rows[: means.shape[1]]]])).tensor_split([count])
        values = values - (values[some] - noiseless).nanmean()
        returns = self._objective.returns(paths, optimism, lambda _: values[:, None, None])
        self._states[:count] = after.nan_to_num()
        self._going[:count] = (ended == 0) & (self._value.normalise(after).abs().amax(1, keepdim=True) < _FAR)
        return [z, actions, returns]
