"""summary.json"""

import time
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from rlloop._started import STARTED
from rlloop.build.parts import Parts
from rlloop.runner.task import Task
from rlloop.training.trainer import Trainer


def summarise(parts: Parts, task: Task, trainer: Trainer) -> dict[str, Any]:
    config, step, progress, schedule = parts.config, trainer.recorder.steps, trainer.progress, trainer.learning.schedule
    trained = step >= config.steps and schedule.rounds >= schedule.offline_rounds
    evaluated, awaited = progress.eval_step == step, config.eval.episodes and task.envs and trainer.may_act
    return {
        "env": task.name,
        "planner": config.planner.name,
        "seed": config.seed,
        "steps": step,
        "finished": trained and (evaluated or not awaited),
        "eval_return": progress.eval_return if evaluated else None,
        "eval_success": progress.eval_success if evaluated else None,
        "warmup_return": progress.warmup_return,
        "dataset_return": progress.dataset_return,
        "expected_return": progress.expected_return,
        "train_seconds": progress.train_seconds,
        "eval_seconds": progress.eval_seconds,
        "compile_seconds": progress.compile_seconds,
        "import_seconds": IMPORT_SECONDS,
        "device": str(parts.agent.device),
        "backend": parts.backend.name,
        "precision": parts.backend.precision,
        "versions": {name: _version(name) for name in _PACKAGES},
    }


@cache
def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # rlloop itself, when run from a plain checkout
        return None


_PACKAGES = ("rlloop", "torch", "gymnasium", "hydra-core", "numpy", "numba")
IMPORT_SECONDS = time.perf_counter() - STARTED
