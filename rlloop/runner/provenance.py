"""What a run learns from, beyond what its config says: an env that Python made, and a dataset's contents."""

import os
import warnings
from functools import cached_property
from pathlib import Path

from rlloop.data.datasets import Dataset
from rlloop.envs.identity import identify
from rlloop.runner.task import EnvSource, Task
from rlloop.support.errors import UserError


class Provenance:
    def __init__(self, source: EnvSource, task: Task, dataset: Dataset | None) -> None:
        self.dataset, self._env = dataset, None if source is None else identify(task.envs[0].env, source)
        self._online = task.online

    @cached_property
    def record(self) -> dict[str, str | None]:
        if self.dataset is None:
            return {"env": self._env, "dataset": None, "path": None}
        return {
            "env": self._env,
            "dataset": self.dataset.digest(),
            "path": os.pathsep.join(map(str, self.dataset.paths)),
        }

    def continue_from(self, earlier: dict[str, str | None] | None, checkpoint: Path, resumed: bool) -> None:
        """A change is refused unless the run was `resumed` by name. In formats 1 and 2, the files' ages tell."""
        if earlier is None:
            file = self.dataset.path if self.dataset else checkpoint
            changed = file.is_file() and file.stat().st_mtime > checkpoint.stat().st_mtime
            self.record = self.record | ({"dataset": "unknown"} if changed else {})
        else:
            moved = self.dataset.at(earlier["path"].split(os.pathsep)) if self.dataset and earlier["path"] else None
            now = self.record["dataset"] or (moved and moved.digest())
            changed, self.record = bool(now) and now != earlier["dataset"], earlier
            if earlier["env"] != self._env and not self._online:
                problem = f"this run began on {earlier['env']}, and goes on with {self._env}"
                if not resumed:
                    raise UserError(f"{problem}: use another hydra.run.dir, or give resume= if it is the same env")
                warnings.warn(problem, stacklevel=1)
        if changed and self.dataset:
            problem = (
                f"dataset={self.dataset.name} has changed since this run read it, and the run keeps the old rows: "
                "to learn from the new ones, start a run in another hydra.run.dir"
            )
            if not resumed:  # the same command again means the file as it is now
                raise UserError(f"{problem}; or give resume= to go on without them")
            warnings.warn(problem, stacklevel=1)
