"""An assembled agent, with what it was made from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from torch import Tensor

from rlloop.agent.actor_critic import ActorCritic
from rlloop.agent.agent import Agent, Situation
from rlloop.agent.violations import Violations
from rlloop.config.schema import Config
from rlloop.envs.actions import Actions
from rlloop.envs.spaces import describe
from rlloop.identification.checks import refit
from rlloop.models.cost import CostModel
from rlloop.models.encoder import Encoder
from rlloop.models.ensemble import Ensemble
from rlloop.models.intervals import Intervals
from rlloop.models.ranges import Ranges
from rlloop.protocols import Backend
from rlloop.run.formats import NEWER
from rlloop.support.errors import UserError
from rlloop.support.state import nest, restore, snapshot
from rlloop.training.calibration import guess_spreads

UNTRAINED = "this run has not learned enough to keep a plant safe: resume it until its warm-up is over"


@dataclass(eq=False)
class Parts:
    config: Config
    observation_space: Space
    actions: Actions
    agent: Agent
    model: Ensemble | None  # None with known dynamics
    value: ActorCritic | None
    backend: Backend
    intervals: Intervals | None
    ranges: Ranges
    violations: Violations
    functions: dict[str, Any]  # those that were given as objects, and not named in the config
    cost: CostModel | None
    sample_time: float | None = None  # in seconds, if a table gave one
    refusal: str | None = None  # why it must not act

    @property
    def encoder(self) -> Encoder | None:
        return self.model.encoder if self.model else None

    def tensors(self) -> dict[str, Tensor]:
        learned = {"model": self.model, "value": self.value, "intervals": self.intervals, "cost": self.cost}
        masked = {"masked": self.agent.search.masked}
        return nest(**{name: part.tensors() for name, part in learned.items() if part}) | masked

    def restore(self, contents: dict[str, Any]) -> None:
        """From a checkpoint's."""
        restore(self.tensors(), contents["weights"], NEWER)
        self.sample_time = contents.get("sample_time")
        if self.intervals and "intervals.range" not in contents["weights"]:
            self.intervals.guess_range()
        untrained = self.config.is_guarded and self.model is not None and not self.model.inputs.count.any()
        self.refusal = contents.get("refusal") or (UNTRAINED if untrained else None)
        self.refresh()

    def need_costs(self) -> None:
        if self.config.limits.cost is not None and not (self.cost and self.cost.rows):
            raise UserError(
                'limits.cost needs costs to learn from, and no step has had one: give info["cost"] at every step, '
                "an array named costs in a dataset, or cost= to record"
            )

    def refresh(self) -> None:
        """Works out what follows from the weights. Call it when they have changed."""
        config, agent, model, intervals = self.config, self.agent, self.model, self.intervals
        assert model is not None and intervals is not None
        if not model.encoder:  # a code's range says nothing of the readings
            refit(model, intervals, self.ranges, agent.problem.signals, config.from_table, config.is_guarded)
        if agent.problem.on_states and not model.nominal and model.inputs.count.any() and not intervals.spreads.any():
            guess_spreads(model, intervals, agent.imagination)
        if agent.search.knots and agent.search.knots.solver:
            agent.search.knots.solver.refresh()

    def contents(self, offline: bool) -> dict[str, Any]:
        """The part of a checkpoint that a controller needs."""
        unused = () if self.cost and self.cost.rows else ("cost.",)
        return {
            "config": self.config.plain(),
            "spaces": [describe(self.observation_space), describe(self.actions.space)],
            "weights": snapshot({name: x for name, x in self.tensors().items() if not name.startswith(unused)}),
            "offline": offline,
            "sample_time": self.sample_time,
            "refusal": self.refusal,
        }

    def usual_reading(self) -> np.ndarray:
        """[O]"""
        if (model := self.model) is None:
            return np.ones(self.agent.problem.signals.observed, np.float32)
        return model.decode(model.output(model.inputs.mean)).cpu().numpy()

    def dry_run(self, obs: np.ndarray, optimism: float = 0.0, wholly: bool = False) -> None:
        """One throwaway decision on obs[B,O]: it compiles, and tries the user's code. `wholly` adds a forecast."""
        now = Situation(obs, np.ones(len(obs), bool), self.agent.start(len(obs)))
        decision = self.agent.act(now, 0, optimism)
        if wholly:
            self.agent.forecast(now, decision)
