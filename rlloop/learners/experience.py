"""From a sampler's steps to what learners take: the model's states and the planner's points, on the model's device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from rlloop.envs.actions import Actions
from rlloop.protocols import Model, Sampler, Steps, encode

_CHUNK = 32  # gradient steps whose windows are gathered at once
FLOATS_AT_ONCE = 2**22  # wide observations are gathered in smaller chunks


@dataclass
class Experience:
    model: Model
    actions: Actions
    relabel: Callable[[Steps], Steps]  # to the rewards and ends that are planned for
    observed: int = 1  # the size of an observation

    def encoded(self, steps: Steps) -> Steps:
        """With the env's own rewards and ends."""
        steps = self._moved(steps)
        obs, action, after = (x.flatten(0, -2) for x in (steps.states, steps.actions, steps.next_states))
        carry, z = encode(self.model, obs, self.actions.width)
        _, next_z = self.model.observe(carry, after, action, obs.new_zeros(len(obs), dtype=torch.bool))
        z, next_z = (x.unflatten(0, steps.states.shape[:-1]) for x in (z, next_z))
        return steps._replace(states=z, actions=self.actions.encode(steps.actions), next_states=next_z)

    def windows(
        self, source: Sampler, rates: Tensor, batch_size: int, length: int, rng: Generator, group: int = 1
    ) -> Iterator[tuple[Steps, Tensor]]:
        """For each G = `group` gradient steps: G*B relabelled windows, [G*B,L,*], and the steps' rates[G]."""
        steps = min(_CHUNK, FLOATS_AT_ONCE // (batch_size * length * self.observed))
        for some in rates.split(max(1, steps // group) * group):
            drawn = source.windows(source.draw((len(some) * batch_size,), rng), length)
            columns = (x.split(group * batch_size) for x in self.encoded(self.relabel(self._moved(drawn))))
            yield from zip(map(Steps._make, zip(*columns, strict=True)), some.split(group), strict=True)

    def _moved(self, steps: Steps) -> Steps:
        return Steps(*(column.to(self.actions.device) for column in steps))
