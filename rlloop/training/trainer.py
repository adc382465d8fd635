"""What the training command and a user's own loop share: when to explore, when to learn, and what to log."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from rlloop.agent.agent import Decision, Situation
from rlloop.agent.explorer import Explorer, Phase
from rlloop.protocols import Metrics
from rlloop.training.quitting import QuittingWatch
from rlloop.training.recorder import Ended, Recorder, episode_metrics
from rlloop.training.schedule import Schedule

_LONGEST_WARMUP = 10  # times the usual one, after a poor log
_TRUSTED = 0.5  # a relative error. On pure noise, predicting the mean gives 0.7.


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
    excited: float = 0.0  # steps that explored; infinite once another controller's have shown as much
    eval_length: float | None = None
    eval_success: float | None = None
    dataset_return: float | None = None
    expected_return: float | None = None  # of the agent that the dataset alone gave, by its model
    warmup_returns: list[float] = field(default_factory=list)  # of the episodes that ended in the warm-up
    warmup_reward: float | None = None  # the mean of a step, in those that had not

    @property
    def warmup_return(self) -> float | None:
        if self.warmup_returns:
            return float(np.mean(self.warmup_returns))
        return None if self.warmup_reward is None or not self.eval_length else self.warmup_reward * self.eval_length

    @contextmanager
    def timed(self, clock: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        setattr(self, clock, getattr(self, clock) + time.perf_counter() - began)


@dataclass
class Learning:
    """An agent in training. One that needs memory takes the place of the first."""

    explorer: Explorer
    schedule: Schedule
    warmup: int
    patient: bool  # whether the warm-up lasts until there is something to plan for
    proven: bool = False  # whether a dataset has shown what the actions do, so that there is no warm-up
    doubted: int = 0  # rows of a log that did not; they count for nothing, and the model must earn trust after them
    wary: bool = False  # whether steps under feedback alone may not end the warm-up
    relative_error: float = 1.0  # the model's held-out error, over that of predicting no change

    @property
    def trusted(self) -> bool:
        return self.relative_error < _TRUSTED

    @property
    def overdue(self) -> bool:
        """Whether the longest warm-up has not made up for a poor log."""
        gathered = self.schedule.source.added - self.doubted
        return bool(self.doubted) and not self.trusted and gathered >= _LONGEST_WARMUP * max(self.warmup, 100)


@dataclass
class Trainer:
    recorder: Recorder
    learning: Learning
    log: Callable[[int, Metrics], None]
    reconsider: Callable[[], None]  # called before each round of learning; it may replace `learning`
    review: Callable[[], None]  # and after it
    capacity: int
    quitting: QuittingWatch | None = None
    progress: Progress = field(default_factory=Progress)
    _planning: list[Metrics] = field(default_factory=list)
    _warming_up: bool = False

    @property
    def lacks_excitation(self) -> bool:
        return self.learning.wary and self.progress.excited < self.learning.warmup / 2

    @property
    def may_act(self) -> bool:
        """Whether the agent may act without exploring, as it does in an evaluation."""
        return not self.learning.explorer.agent.guarded or self.phase().ready

    def phase(self) -> Phase:
        learning, schedule = self.learning, self.learning.schedule
        value, idle = learning.explorer.agent.value, schedule.idling is not None and schedule.idling.pays
        # With every step so far worth the same, a search around the actor would only idle.
        aimless = learning.patient and value is not None and bool(value.low == value.high)
        short = schedule.source.added - learning.doubted < learning.warmup or (
            learning.doubted and not learning.trusted
        )
        short = short or self.lacks_excitation
        warming_up = bool(short and not learning.proven) or not schedule.rounds or aimless or idle
        ready = schedule.rounds >= max(schedule.offline_rounds, 1)
        if learning.doubted or learning.explorer.agent.guarded:
            ready &= not warming_up or (learning.trusted and not (learning.doubted or self.lacks_excitation))
        guarded = learning.explorer.exploration.has_limits and schedule.rounds > 0
        return Phase(warming_up, guarded, idle, learning.trusted, ready, learning.proven)

    def choose(
        self, explorer: Explorer, now: Situation, phase: Phase, followed: bool = False, explore: bool = True
    ) -> Decision:
        """The first plan of each round is also valued without the bonus, which a planner's own figure includes."""
        valued, self._warming_up = not (self._planning or phase.warming_up), phase.warming_up
        decision = explorer.choose(now, phase, followed or valued, explore)
        if not phase.warming_up:
            stats = {name: float(values.mean()) for name, values in decision.stats.items() if name != "best_return"}
            if valued:
                stats["best_return"] = float(
                    explorer.agent.objective.returns(explorer.agent.forecast(now, decision)[0]).mean()
                )
            self._planning.append(stats)
        return decision

    def conclude(self, ended: Sequence[Ended]) -> None:
        progress, open_episodes = self.progress, self.recorder.episodes
        if ended:
            progress.pending |= episode_metrics("train", ended)
        if self._warming_up and len(progress.warmup_returns) < 1000:
            progress.warmup_returns += [float(episode.reward) for episode in ended]
            if steps := sum(episode.steps for episode in open_episodes):
                progress.warmup_reward = sum(episode.reward for episode in open_episodes) / steps
        if self.quitting:
            for episode in ended:
                self.quitting.see(episode)

    def learn_offline(self) -> Iterator[None]:
        """Pauses after each round."""
        self.reconsider()
        while (schedule := self.learning.schedule).rounds < schedule.offline_rounds:
            with self.progress.timed("train_seconds"):
                self.progress.pending |= schedule.offline_round()
                self.review()
            yield

    def learn(self) -> bool:
        """One round, if it is due."""
        if not self.learning.schedule.due:
            return False
        self.reconsider()
        with self.progress.timed("train_seconds"):
            self.progress.pending |= self.learning.schedule.online_round() | self._gauges()
            self.review()
        return True

    def flush(self) -> Metrics:
        """Logs what is pending, and gives it."""
        metrics, self.progress.pending = self.progress.pending, {}
        if metrics:
            metrics["train/seconds"] = self.progress.train_seconds
            self.log(self.recorder.steps, metrics)
        return metrics

    def _gauges(self) -> Metrics:
        decisions, self._planning = self._planning, []
        names = {name: None for stats in decisions for name in stats}
        means = {f"planner/{name}": float(np.mean([d[name] for d in decisions if name in d])) for name in names}
        return means | {"buffer/fill": len(self.learning.schedule.source) / self.capacity}


def crossed(before: int, after: int, every: int) -> bool:
    return every > 0 and after // every > before // every
