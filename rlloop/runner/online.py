"""Learning for a user's own loop: between its decisions, or beside them."""

import queue
import shutil
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gymnasium import Space
from torch import Tensor

from rlloop.agent.explorer import Explorer, Phase
from rlloop.build.backends import build_fastest
from rlloop.build.parts import Parts
from rlloop.config.schema import Config
from rlloop.envs.spaces import observation_size
from rlloop.run import folder
from rlloop.runner.provenance import Provenance
from rlloop.runner.run import Run, dataset_of
from rlloop.runner.task import Task, as_saved, viewed
from rlloop.support.errors import UserError
from rlloop.support.machine import computing, find_device, sharing_device
from rlloop.support.state import restore, snapshot
from rlloop.training.recorder import Step
from rlloop.training.trainer import crossed

_LEAST_NOISE = 0.05  # the share of explore.noise that stays, however good the model
_ATTEMPTS = 5  # failed rounds of learning in a row, after which a warm-up is given up


def open_run(config: Config, path: Path, spaces: tuple[Space, Space], stack: ExitStack) -> Run:
    """It has learned from any dataset, and is saved. `stack` holds its lock and its files."""
    find_device(config.device)
    if config.num_envs > 1:
        raise UserError("online follows one plant: use num_envs=1")
    stack.enter_context(folder.locked(path))
    saved = folder.saved_run(path)
    task = Task("online", viewed(as_saved(config, saved), spaces[0]), spaces[1], online=True)
    run = Run(config, path, task, Provenance(None, task, dataset_of(config)), saved, stack)
    run.save()
    stack.enter_context(run.replay_store.syncing())
    if list(run.trainer.learn_offline()):
        run.trainer.flush()
        run.save()
        run.report_fit()
    return run


def copy_run(source: Path, target: Path) -> None:
    """Whole or not at all."""
    partial = target.with_name(target.name + ".partial")
    with folder.locked(source):
        try:
            shutil.copytree(source, partial, ignore=shutil.ignore_patterns(folder.LOCK), dirs_exist_ok=True)
            partial.replace(target)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise UserError(f"could not copy {source} to {target}, which must be new or empty ({error})") from error


class Behaviour(NamedTuple):
    parts: Parts
    explorer: Explorer
    phase: Phase
    refusal: str | None = None  # why it must not act without exploring
    failure: str | None = None  # why it must not go on exploring either


class Inline:
    """Learns when it is told to, in the caller's thread."""

    def __init__(self, run: Run) -> None:
        self.run, self._saved = run, run.trainer.recorder.steps

    def behaviour(self) -> Behaviour:
        run, learning = self.run, self.run.trainer.learning
        phase, refusal = run.trainer.phase()._replace(noise=max(learning.relative_error, _LEAST_NOISE)), run.refusal()
        failure = f"{refusal}. The steps since have not shown it either" if learning.overdue else None
        return Behaviour(run.parts, learning.explorer, phase, refusal, failure)

    def take(self, step: Step, continues: bool) -> None:
        self.run.take(step, continues)

    def update(self) -> None:
        run, steps = self.run, self.run.trainer.recorder.steps
        run.trainer.learn()
        run.trainer.flush()
        if crossed(self._saved, steps, run.config.checkpoint.every):
            run.save()
            self._saved = steps

    def check(self) -> None:
        """Raises what has gone wrong since the last call."""

    def close(self) -> None:
        self.run.trainer.flush()
        self.run.save()


class _Snapshot(NamedTuple):
    parts: Parts  # the acting copy, which is new if the agent has been replaced
    weights: dict[str, Tensor]
    behaviour: Behaviour  # the learner's own


class Background(Inline):
    """A thread owns the run, and learns from the rows that it is sent. Decisions come from a copy of the agent."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._rows: queue.SimpleQueue[tuple[Step, bool] | None] = queue.SimpleQueue()
        self._copied: tuple[Parts, Parts] | None = None
        self._failure: BaseException | None = None
        self._failures = self._retry_at = 0  # in a row; the count of rows at which to try again
        self._snapshot = self._taken = self._publish()
        self._explorer = self._explorer_for(self._snapshot.parts, run.trainer.learning.explorer)
        self._thread = threading.Thread(target=self._work, name="rlloop learning", daemon=True)
        self._sharing = ExitStack()
        self._sharing.enter_context(sharing_device())
        self._thread.start()

    def behaviour(self) -> Behaviour:
        published = self._snapshot
        if published.parts is not self._taken.parts:
            self._explorer = self._explorer_for(published.parts, self._explorer)
        if published.weights is not self._taken.weights:
            restore(published.parts.tensors(), published.weights)
            published.parts.refresh()
        self._taken, behaviour = published, published.behaviour._replace(parts=published.parts, explorer=self._explorer)
        if self._failures >= _ATTEMPTS and behaviour.phase.warming_up:
            return behaviour._replace(failure="learning keeps failing, so the warm-up has stopped")
        return behaviour

    def take(self, step: Step, continues: bool) -> None:
        if self._thread.is_alive():
            self._rows.put((step, continues))

    def update(self) -> None:
        pass

    def check(self) -> None:
        if (failure := self._failure) is not None:
            self._failure = None
            failure.add_note("Learning failed, and will be tried again. Acting and recording go on.")
            raise failure

    def close(self) -> None:
        self._rows.put(None)
        self._thread.join()

    def _work(self) -> None:
        try:
            with self._sharing, computing(self.run.config.threads):
                while self._drain():
                    if self.run.trainer.recorder.steps >= self._retry_at:
                        self._learn()
                self.run.trainer.learning.explorer.succeed(self._explorer)
                super().close()
        except BaseException as error:  # the user's loop must hear of anything at all
            self._failure, self._failures = error, _ATTEMPTS

    def _learn(self) -> None:
        run = self.run
        rounds, parts = run.trainer.learning.schedule.rounds, run.parts
        run.trainer.learning.explorer.succeed(
            self._explorer
        )  # so that a restart has the last action, and draws new noise
        try:
            super().update()
            if (rounds, parts) != (run.trainer.learning.schedule.rounds, run.parts):
                self._snapshot, self._failures = self._publish(), 0
            elif not self._failures:  # a round that failed halfway has left the learner ahead of the acting copy
                self._snapshot = self._snapshot._replace(behaviour=super().behaviour())
        except Exception as error:  # such as a full disk, or too little memory for a moment
            self._failure = self._failure if self._failures else error
            self._retry_at = run.trainer.recorder.steps + min(2**self._failures, run.config.learn.every)
            self._failures += 1

    def _drain(self) -> bool:
        """Waits for a row, and takes all that have come. False once the loop has closed."""
        while (row := self._rows.get()) is not None:
            self.run.take(*row)
            if self._rows.empty():
                return True
        return False

    def _publish(self) -> _Snapshot:
        parts = self.run.parts
        weights = snapshot(parts.tensors())
        if self._copied is None or self._copied[0] is not parts:
            copy = build_fastest(parts.config, parts.observation_space, parts.actions.space)
            copy.sample_time, self._copied = parts.sample_time, (parts, copy)
            restore(copy.tensors(), weights)
            copy.refresh()
            obs = np.ones((1, observation_size(parts.observation_space)), np.float32)
            copy.dry_run(obs, parts.config.explore.bonus)
        return _Snapshot(self._copied[1], weights, super().behaviour())

    def _explorer_for(self, parts: Parts, earlier: Explorer) -> Explorer:
        explorer = Explorer(parts.agent, 1, parts.config.seed, self.run.trainer.learning.explorer.exploration)
        explorer.succeed(earlier)
        return explorer
