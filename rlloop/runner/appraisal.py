"""What follows a log's fit: tuning, the simulated loop beside the logged one, and the test to run if it is refused."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from rlloop.build.backends import rebuilt
from rlloop.build.parts import Parts
from rlloop.data.tables import Log
from rlloop.envs.actions import BoxActions
from rlloop.identification import step_test
from rlloop.identification.learner import NominalLearner
from rlloop.identification.replay import Outcome, Replay, Stretches, stretches_of
from rlloop.problem.constraints import Bounds
from rlloop.runner.tuning import TUNED, Tuner, changed
from rlloop.support.seeding import derive_seed

_RESAMPLES = 1000
# The logarithm of the error below and above, from what neither the log nor the model holds. A controller that is tuned
# on a model tends to do worse off it.
_UNSEEN = (0.12, 0.24)


class Pending(NamedTuple):
    """All that an appraisal needs of the log, so that a run that is stopped before it can go on without the file."""

    stretches: tuple | None
    offsets: Tensor  # [rows,V] of the step test
    keys: list[str]  # that are to be tuned


class Comparison(NamedTuple):
    stretches: Stretches
    logged: Outcome
    simulated: Outcome
    ratio: list[float] | None  # low, middle and high


class Appraisal(NamedTuple):
    settings: dict[str, Any]
    comparison: Comparison | None = None

    def facts(self) -> dict[str, Any]:
        """For fit.json."""
        ratio, loops = (self.comparison.ratio, self.comparison[1:3]) if self.comparison else (None, ())
        shares = {
            name: round(float(own.violations.sum()), 4)
            for name, own in zip(("logged", "predicted"), loops, strict=False)
        }
        return {"predicted_cost_ratio": ratio, "violation_share": shares or None, "tuned": self.settings}


def prepare(parts: Parts, log: Log) -> Pending:
    config, actions, problem = parts.config, parts.actions, parts.agent.problem
    stretches = stretches_of(log, actions.from_env(log.actions), problem.signals, config.model.history)
    spans, steps, dwell = np.ones(actions.width), np.ones(actions.width), 0
    if isinstance(actions, BoxActions):
        spans, steps = (actions.high - actions.low).cpu().numpy(), steps * actions.whole
    if levels := problem.levels:
        steps, dwell = np.maximum(steps, levels.table.diff().amax(1).cpu().numpy()), int(levels.dwell.max())
    rng = np.random.default_rng(derive_seed(config.seed, "step test"))
    offsets = step_test.design(log, limits_of(parts)[:, : log.read.shape[1]], spans, steps, dwell, rng)
    return Pending(stretches and tuple(stretches), torch.tensor(offsets), [key for key in TUNED if key in config.auto])


def limits_of(parts: Parts) -> np.ndarray:
    """[2,O]: each column's low and high, which may be infinite."""
    limits = np.tile([[-np.inf], [np.inf]], parts.agent.problem.signals.observed)
    for term in parts.agent.problem.on_states:
        if isinstance(term, Bounds):
            limits = np.array([np.maximum(limits[0], term.low.tolist()), np.minimum(limits[1], term.high.tolist())])
    return limits


def appraise(parts: Parts, learner: NominalLearner, pending: Pending, informative: bool) -> Appraisal:
    """A loop is simulated only on a model that the log supports, and a replay cannot follow a value or an end."""
    config, rng = parts.config, Generator().manual_seed(derive_seed(parts.config.seed, "appraisal"))
    ends = config.signals.terminated or config.termination
    if pending.stretches is None or not informative or config.model_only or parts.value or ends:
        return Appraisal({})
    parts = rebuilt(parts, changed(config, {"device": "cpu", "planner.deadline_ms": None}))
    stretches = Stretches(*pending.stretches)
    replay = Replay(
        parts.agent, stretches, None if config.model.physics else learner.plausible(len(stretches.rows), rng)
    )
    logged = replay.logged()
    settings = Tuner(parts, replay, logged).run(pending.keys)
    simulated = replay.under(rebuilt(parts, changed(parts.config, settings)).agent)
    ratio = None if parts.agent.problem.learned_reward else _ratio(simulated.costs, logged.costs, rng)
    return Appraisal(settings, Comparison(stretches, logged, simulated, ratio))


def _ratio(costs: Tensor, logged: Tensor, rng: Generator) -> list[float] | None:
    """With a 90% bootstrap interval over the stretches. Costs that are not positive have no ratio."""
    if not (logged.sum() > 0 and costs.sum() > 0):
        return None
    drawn, middle = torch.randint(len(costs), (_RESAMPLES, len(costs)), generator=rng), costs.sum() / logged.sum()
    ratios = (costs[drawn].sum(1) / logged[drawn].sum(1)).nan_to_num(1.0).clamp(middle / 10, middle * 10)
    below, above = (ratios.quantile(ratios.new_tensor([0.05, 0.95])) / middle).log().hypot(torch.tensor(_UNSEEN))
    return [float(f"{middle * x.exp():.3g}") for x in (-below, 0 * below, above)]
