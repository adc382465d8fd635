"""What a run has found out about its dataset, from the first look at it to the verdict and the reports."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlloop.build.parts import Parts
from rlloop.config.schema import Config
from rlloop.data.tables import Table
from rlloop.identification.learner import NominalLearner
from rlloop.results.fit import Fit
from rlloop.runner import verdict
from rlloop.runner.appraisal import Pending, appraise, prepare
from rlloop.runner.reporting import fit_of, report_verdict
from rlloop.runner.tuning import changed


class LogReview:
    def __init__(self, saved: dict[str, Any]) -> None:
        """`saved` is a checkpoint's `training`, or empty."""
        self.facts: dict[str, Any] = saved.get("table", {})  # for fit.json, and empty without a table
        self.reason: str | None = saved.get("reason")  # why its log cannot give a controller
        self.rows: int = saved.get("logged", 0)
        self._pending = Pending(*saved["pending"]) if saved.get("pending") else None

    def state_dict(self) -> dict[str, Any]:
        pending = self._pending and tuple(self._pending)
        return {"table": self.facts, "reason": self.reason, "logged": self.rows, "pending": pending}

    def objection(self, config: Config) -> str | None:
        """A model alone is never refused. Its reason counts once it is given a reward to act for."""
        return None if config.model_only else self.reason

    def begin(self, parts: Parts, table: Table) -> None:
        self.facts, self._pending = table.counts(), prepare(parts, table.log)

    def judge(self, folder: Path, parts: Parts, learner: NominalLearner, rebuild: Callable[[Config], Parts]) -> None:
        """Once the log has been learned: tunes the agent through `rebuild`, gives the verdict, and reports on it."""
        self.reason, pending = self.reason or verdict.after_fitting(parts.config, learner), self._pending
        if pending is not None:
            appraisal = appraise(parts, learner, pending, not self.reason)
            parts = rebuild(changed(parts.config, appraisal.settings)) if appraisal.settings else parts
            if appraisal.comparison:
                self.reason = verdict.after_simulating(parts.config, appraisal.comparison)
            self.facts, self._pending = self.facts | appraisal.facts(), None
            report_verdict(folder, parts, learner, self.fit(parts, learner), appraisal, pending.offsets)
        if self.reason and parts.intervals:  # under feedback, a good forecast may only have learned the controller
            parts.intervals.relative_error.fill_(1)

    def fit(self, parts: Parts, learner: NominalLearner) -> Fit:
        reason = self.objection(parts.config)
        first = {"verdict": "refused" if reason else "ready", "reason": reason, "sample_time": parts.sample_time}
        return fit_of(parts, learner, first | self.facts)
