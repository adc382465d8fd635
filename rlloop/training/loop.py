"""The training command's loop: collect, learn, evaluate, save."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from tqdm import tqdm

from rlloop.protocols import Metrics
from rlloop.run.signals import Signals
from rlloop.training.collector import Collector
from rlloop.training.trainer import Trainer, crossed

Callback = Callable[[int, Metrics], object]


@dataclass
class Loop:
    trainer: Trainer
    collector: Collector | None  # None for a dataset with no env
    evaluate: Callable[[Callable[[], None]], Metrics] | None
    save: Callable[[], None]
    signals: Signals
    eval_every: int
    save_every: int
    shares_env: bool = False  # whether evaluation steps the training env
    callback: Callback | None = None
    _stopped: bool = False

    @property
    def step(self) -> int:
        return self.trainer.recorder.steps

    def run(self, steps: int) -> None:
        trainer, progress = self.trainer, self.trainer.progress
        for _ in tqdm(trainer.learn_offline(), "offline", leave=False, disable=None):
            self._obey_signals()
        with tqdm(total=steps, initial=self.step, unit="step", leave=False, disable=None) as bar:
            self._close_step(steps)
            while self.collector and (before := self.step) < steps and not self._stopped:
                self._collect(self.collector)
                trainer.learn()
                progress.eval_due |= bool(self.evaluate) and crossed(before, self.step, self.eval_every)
                self._close_step(steps)
                if crossed(before, self.step, self.save_every) and self.step < steps:
                    self.save()
                self._obey_signals()
                if not bar.disable:
                    bar.set_postfix(eval_return=progress.eval_return, refresh=False)
                    bar.update(self.step - before)
        self.save()

    def _collect(self, collector: Collector) -> None:
        trainer, explorer = self.trainer, self.trainer.learning.explorer
        with trainer.progress.timed("train_seconds"), self._saving_on_error():
            now = explorer.situation(*collector.observe(), *explorer.agent.told(collector.infos))
            decision = trainer.choose(explorer, now, trainer.phase())
            explorer.agent.verify(now, decision, strict=False)
            ended = collector.step(decision.action, partial(explorer.agent.believes, decision))
        explorer.commit(now, decision)
        trainer.progress.excited += len(now.obs)
        trainer.conclude(ended)

    def _close_step(self, steps: int) -> None:
        progress, shared = self.trainer.progress, self.collector if self.shares_env else None
        due = self.step >= steps or (progress.eval_due and (shared is None or shared.between_episodes))
        if self.evaluate and due and progress.eval_step != self.step and self.trainer.may_act:
            with progress.timed("eval_seconds"), self._saving_on_error():
                if shared:
                    shared.release()
                progress.pending |= self.evaluate(self._obey_signals)
            progress.eval_step, progress.eval_return = self.step, progress.pending["eval/return"]
            progress.eval_length, progress.eval_success = map(progress.pending.get, ("eval/length", "eval/success"))
            progress.eval_due = False
        if (metrics := self.trainer.flush()) and self.callback:
            with self._saving_on_error():
                answer = self.callback(self.step, metrics)
            self._stopped = isinstance(answer, bool | np.bool_) and not answer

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
