"""From a sampler's steps to what learners take: the model's states and normalised actions, on the model's device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import Generator, Tensor

from rlloop.envs.actions import Actions
from rlloop.protocols import Model, Sampler, Steps
from rlloop.training.hindsight import Hindsight

_CHUNK = 32  # gradient steps whose windows are gathered at once
_ROWS, _FLOATS = 8192, 2**22  # wide observations are gathered in smaller chunks
_CACHED = 2**20  # floats of observations whose table of inputs, targets and weights still fits the cache


@dataclass
class Experience:
    model: Model
    actions: Actions
    relabel: Callable[[Steps], Steps]  # to the rewards and ends that are planned for
    observed: int = 1  # the numbers in an observation and its past
    hindsight: Hindsight | None = None

    @property
    def chunk(self) -> int:
        """Rows to prepare at once: few torch calls for each step, and bounded memory."""
        return min(_ROWS, max(1, _CACHED // self.observed))

    def planned_for(self, steps: Steps) -> Steps:
        return self.encoded(self.relabel(self._moved(steps)))

    def encoded(self, steps: Steps) -> Steps:
        """With the env's own rewards and ends."""
        steps = self._moved(steps)
        obs, after, past = steps.states.flatten(0, -2), steps.next_states.flatten(0, -2), steps.past
        later = None
        if past is not None:
            past = past.flatten(0, -3)
            later = torch.cat([torch.cat([obs, steps.actions.flatten(0, -2)], 1)[:, None], past[:, :-1]], 1)
        z, next_z = (
            self.model.from_past(*x).unflatten(0, steps.states.shape[:-1]) for x in ((obs, past), (after, later))
        )
        return steps._replace(states=z, actions=self.actions.encode(steps.actions), next_states=next_z, past=None)

    def focused(self, source: Sampler, rng: Generator) -> Sampler:
        return self.hindsight.focused(source, rng) if self.hindsight else source

    def varied(self, steps: Steps, rng: Generator) -> Steps:
        """Rows[M,*] for the model to learn from."""
        return self.hindsight.scattered(steps, rng) if self.hindsight else steps

    def windows(
        self, source: Sampler, rates: Tensor, batch_size: int, length: int, rng: Generator, group: int = 1
    ) -> Iterator[tuple[Steps, Tensor]]:
        """For each G = `group` gradient steps: G*B relabelled windows, [G*B,L,*], and the steps' rates[G]."""
        source = self.focused(source, rng)
        steps = min(_CHUNK, _FLOATS // (batch_size * length * self.observed))
        for some in rates.split(max(1, steps // group) * group):
            drawn = source.replay(len(some) * batch_size, length, rng)
            drawn = self.planned_for(self.hindsight.replayed(drawn, source, rng) if self.hindsight else drawn)
            for i, own in enumerate(some.split(group)):
                yield drawn.map(itemgetter(slice(i * group * batch_size, (i + 1) * group * batch_size))), own

    def _moved(self, steps: Steps) -> Steps:
        if steps.states.device == self.actions.device:
            return steps
        return steps.map(lambda column: column.to(self.actions.device))
