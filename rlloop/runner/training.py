"""A training run on envs or a dataset, from its settings to its end."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from shlex import quote
from typing import Any

from rlloop.build.parts import Parts
from rlloop.config.schema import Config
from rlloop.envs.spaces import rebuild
from rlloop.protocols import Metrics
from rlloop.run import folder
from rlloop.run.signals import Signals
from rlloop.runner.provenance import Provenance
from rlloop.runner.run import Run, dataset_of
from rlloop.runner.task import EnvSource, as_saved, open_task
from rlloop.support.errors import UserError
from rlloop.support.machine import computing, find_device
from rlloop.training.evaluation import play, summarise
from rlloop.training.loop import Callback, Loop


def train(
    config: Config, path: Path, source: EnvSource = None, callback: Callback | None = None
) -> tuple[Parts, dict[str, Any]]:
    """From settings to the trained agent and the run's summary. `path` is absolute."""
    find_device(config.device)
    if not config.steps and not (config.dataset or config.start_from):
        raise UserError("steps=0 leaves nothing to learn from: raise steps, or give a dataset")
    dataset = dataset_of(config)  # before an env can change the directory
    with computing(config.threads), folder.locked(path), ExitStack() as stack:
        saved = folder.saved_run(path)
        spaces = list(map(rebuild, saved["spaces"])) if saved else None
        task = open_task(as_saved(config, saved), source, dataset, spaces, stack)
        run = Run(config, path, task, Provenance(source, task, dataset), saved, stack)
        evaluate = partial(_evaluate, run) if config.eval.episodes and task.envs else None
        every, signals = (run.config.eval.every, config.checkpoint.every), Signals(partial(_announce_stop, run))
        with signals:
            run.save()
            loop = Loop(run.trainer, run.collector, evaluate, run.save, signals, *every, task.spare is None, callback)
            loop.run(config.steps)
        run.report_fit()
        if not (config.steps or config.model_only) and run.parts.refusal:
            advice = ". See report.html, and step_test.csv for what to log next" * (path / "step_test.csv").exists()
            raise UserError(f"{run.parts.refusal}. The model is in {path}, for imagine and for more steps{advice}")
        return run.parts, run.summary()


def _evaluate(run: Run, pause: Callable[[], None]) -> Metrics:
    settings, agent = run.config.eval, run.parts.agent
    seeds = range(settings.seed, settings.seed + settings.episodes)
    optimism = -run.config.offline.penalty if run.offline else 0.0
    return summarise(agent, play(agent, run.task.lend, seeds, settings.max_steps, optimism, pause))


def _announce_stop(run: Run) -> None:
    command = f"python -m rlloop.train resume={quote(str(run.path))}"
    print(f"\nSaved at step {run.trainer.recorder.steps}. To continue: {command}", file=sys.stderr, flush=True)
