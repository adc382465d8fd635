"""An assembled agent, with what it was made from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from torch import Tensor

from rlloop.acting.agent import Agent, Situation
from rlloop.envs.actions import Actions
from rlloop.envs.spaces import describe
from rlloop.models.encoder import Encoder
from rlloop.models.ensemble import Ensemble
from rlloop.models.outlook import Outlook
from rlloop.models.value import Value
from rlloop.protocols import Accelerator
from rlloop.run.formats import NEWER
from rlloop.settings.config import Config
from rlloop.support.state import nest, restore, snapshot


@dataclass(eq=False)
class Parts:
    config: Config
    observation_space: Space
    actions: Actions
    agent: Agent
    model: Ensemble | None  # None with known dynamics
    value: Value | None
    accelerator: Accelerator
    outlook: Outlook | None
    sample_time: float | None = None  # in seconds, if a table gave one

    @property
    def encoder(self) -> Encoder | None:
        return self.model.encoder if self.model else None

    def tensors(self) -> dict[str, Tensor]:
        learned = {"model": self.model, "value": self.value, "outlook": self.outlook}
        return nest(**{name: part.tensors() for name, part in learned.items() if part})

    def restore(self, contents: dict[str, Any]) -> None:
        """From a checkpoint's."""
        restore(self.tensors(), contents["weights"], NEWER)
        self.sample_time = contents.get("sample_time")
        if self.outlook and "outlook.range" not in contents["weights"]:
            self.outlook.guess_range()

    def contents(self, offline: bool) -> dict[str, Any]:
        """The part of a checkpoint that a controller needs."""
        return {
            "config": self.config.plain(),
            "spaces": [describe(self.observation_space), describe(self.actions.space)],
            "weights": snapshot(self.tensors()),
            "offline": offline,
            "sample_time": self.sample_time,
        }

    def rehearse(self, obs: np.ndarray, optimism: float = 0.0, wholly: bool = False) -> None:
        """One throwaway decision on obs[B,O]: it compiles, and tries the user's code. `wholly` adds a forecast."""
        now = Situation(obs, np.ones(len(obs), bool), self.agent.start(len(obs)))
        decision = self.agent.act(now, 0, optimism, quiet=True)
        if wholly:
            self.agent.foresee(now, decision)
