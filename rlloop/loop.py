"""Collect, learn, evaluate, save."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from rlloop.acting.collector import Collector, episode_metrics
from rlloop.acting.explorer import Explorer
from rlloop.acting.quitting import QuittingWatch
from rlloop.learners.schedule import Schedule
from rlloop.protocols import Metrics
from rlloop.run.signals import Signals

Callback = Callable[[int, Metrics], object]
_LONGEST_WARMUP = 10  # times the usual one, while it waits for episodes to end


@dataclass
class Progress:
    """The loop's own part of a checkpoint."""

    pending: Metrics = field(default_factory=dict)  # this step's metrics, not yet logged
    eval_due: bool = False
    eval_step: int = -1
    eval_return: float | None = None
    train_seconds: float = 0.0
    eval_seconds: float = 0.0
    compile_seconds: float = 0.0


@dataclass
class Loop:
    collector: Collector | None  # None for a dataset with no env
    explorer: Explorer
    schedule: Schedule
    evaluate: Callable[[Callable[[], None]], Metrics] | None
    log: Callable[[int, Metrics], None]
    save: Callable[[], None]
    signals: Signals
    progress: Progress
    warmup: int
    warmup_episodes: int
    capacity: int
    eval_every: int
    save_every: int
    shares_env: bool = False  # whether evaluation steps the training env
    has_limits: bool = False
    quitting: QuittingWatch | None = None
    callback: Callback | None = None
    _stopped: bool = False
    _planning: list[Metrics] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.collector.steps if self.collector else 0

    def run(self, steps: int) -> None:
        schedule, progress = self.schedule, self.progress
        for _ in tqdm(range(schedule.rounds, schedule.offline_rounds), "offline", leave=False, disable=None):
            with self._timed("train_seconds"):
                progress.pending |= schedule.offline_round()
            self._obey_signals()
        with tqdm(total=steps, initial=self.step, unit="step", leave=False, disable=None) as bar:
            self._close_step(steps)
            while self.collector and (before := self.step) < steps and not self._stopped:
                with self._timed("train_seconds"):
                    self._collect(self.collector)
                    if schedule.due:
                        progress.pending |= schedule.online_round() | self._gauges()
                progress.eval_due |= bool(self.evaluate) and _crossed(before, self.step, self.eval_every)
                self._close_step(steps)
                if _crossed(before, self.step, self.save_every) and self.step < steps:
                    self.save()
                self._obey_signals()
                bar.set_postfix(eval_return=progress.eval_return, refresh=False)
                bar.update(self.step - before)
        self.save()

    def _collect(self, collector: Collector) -> None:
        with self._saving_on_error():
            obs, first = collector.observe()
            warming_up = self._warming_up(collector)
            began = time.perf_counter()
            decision = self.explorer.choose(obs, first, warming_up, self.has_limits and self.schedule.rounds > 0)
            latency = time.perf_counter() - began
            ended = collector.step(decision.action)
        self.explorer.commit(decision)
        if not warming_up:
            stats = {name: float(values.mean()) for name, values in decision.stats.items()}
            self._planning.append(stats | {"latency_ms": 1e3 * latency})
        if ended:
            self.progress.pending |= episode_metrics("train", ended)
        if self.quitting:
            for episode in ended:
                self.quitting.see(episode)

    def _warming_up(self, collector: Collector) -> bool:
        wanted = self.warmup * (
            _LONGEST_WARMUP if self.warmup_episodes and collector.episodes < self.warmup_episodes else 1
        )
        return self.schedule.source.added < wanted or not self.schedule.rounds or self.explorer.aimless

    def _close_step(self, steps: int) -> None:
        progress, shared = self.progress, self.collector if self.shares_env else None
        due = self.step >= steps or (progress.eval_due and (shared is None or shared.between_episodes))
        if self.evaluate and due and progress.eval_step != self.step:
            with self._timed("eval_seconds"), self._saving_on_error():
                if shared:
                    shared.release()
                progress.pending |= self.evaluate(self._obey_signals)
            progress.eval_step, progress.eval_return = self.step, progress.pending["eval/return"]
            progress.eval_due = False
        if progress.pending:
            metrics = progress.pending | {"train/seconds": progress.train_seconds}
            self.log(self.step, metrics)
            progress.pending = {}
            if self.callback:
                with self._saving_on_error():
                    answer = self.callback(self.step, metrics)
                self._stopped = isinstance(answer, bool | np.bool_) and not answer

    def _gauges(self) -> Metrics:
        decisions, self._planning = self._planning, []
        means = {
            f"planner/{name}": sum(d[name] for d in decisions) / len(decisions) for d in decisions[:1] for name in d
        }
        return means | {"buffer/fill": len(self.schedule.source) / self.capacity}

    def _obey_signals(self) -> None:
        if self.signals.waiting:
            self.save()
            self.signals.deliver()

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """Only for code that leaves the run at a step boundary when it fails."""
        try:
            yield
        except (Exception, SystemExit):
            self.save()
            raise

    @contextmanager
    def _timed(self, clock: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        setattr(self.progress, clock, getattr(self.progress, clock) + time.perf_counter() - began)


def _crossed(before: int, after: int, every: int) -> bool:
    return every > 0 and after // every > before // every
