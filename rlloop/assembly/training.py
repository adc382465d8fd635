"""A training run on envs or a dataset, from its settings to its end."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from shlex import quote
from typing import Any

from rlloop.acting.episodes import play, summarise
from rlloop.assembly.origin import Origin
from rlloop.assembly.parts import Parts
from rlloop.assembly.run import Run, dataset_of
from rlloop.assembly.task import EnvSource, as_saved, open_task
from rlloop.envs.spaces import rebuild
from rlloop.loop import Callback, Loop
from rlloop.protocols import Metrics
from rlloop.run import folder
from rlloop.run.signals import Signals
from rlloop.settings.config import Config
from rlloop.support.errors import UserError
from rlloop.support.machine import computing, find_device


def train(
    config: Config, path: Path, source: EnvSource = None, callback: Callback | None = None
) -> tuple[Parts, dict[str, Any]]:
    """From settings to the trained agent and the run's summary. `path` is absolute."""
    find_device(config.device)
    if not config.steps and not config.dataset:
        raise UserError("steps=0 leaves nothing to learn from: raise steps, or give a dataset")
    dataset = dataset_of(config)  # before an env can change the directory
    with computing(config.threads), folder.locked(path), ExitStack() as stack:
        saved = folder.saved_run(path)
        spaces = list(map(rebuild, saved["spaces"])) if saved else None
        task = open_task(as_saved(config, saved), source, dataset, spaces, stack)
        run = Run(config, path, task, Origin(source, task, dataset), saved, stack)
        evaluate = partial(_evaluate, run) if config.eval.episodes and task.envs else None
        every, signals = (run.config.eval.every, config.checkpoint.every), Signals(partial(_announce_stop, run))
        with signals:
            run.save()
            loop = Loop(run.core, run.collector, evaluate, run.save, signals, *every, task.spare is None, callback)
            loop.run(config.steps)
        run.report_fit()
        if not (config.steps or config.model_only) and run.parts.refusal:
            raise UserError(f"{run.parts.refusal}. The model is in {path}, for imagine and for more steps")
        return run.parts, run.summary()


def _evaluate(run: Run, pause: Callable[[], None]) -> Metrics:
    settings, agent = run.config.eval, run.parts.agent
    seeds = range(settings.seed, settings.seed + settings.episodes)
    optimism = -run.config.offline.penalty if run.offline else 0.0
    return summarise(agent, play(agent, run.task.lend, seeds, settings.max_steps, optimism, pause))


def _announce_stop(run: Run) -> None:
    command = f"python -m rlloop.train resume={quote(str(run.path))}"
    print(f"\nSaved at step {run.core.recorder.steps}. To continue: {command}", file=sys.stderr, flush=True)
