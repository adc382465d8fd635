"""One run's folder, buffer and agent, new or continued. The training command and a user's own loop both drive it."""

import math
import warnings
import weakref
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlloop.build.backends import build_fastest, rebuilt
from rlloop.build.parts import UNTRAINED, Parts
from rlloop.build.resources import make_buffer, room_for
from rlloop.build.training import make_learning
from rlloop.config.defaults import PLAIN, with_settings
from rlloop.config.recipes import Sizes
from rlloop.config.schema import MAY_CHANGE, ON_REQUEST, Config, check_tracking, fixed_differences, parse_config
from rlloop.config.settling import settle
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.datasets import Dataset
from rlloop.data.replay_store import ReplayStore
from rlloop.data.storage import restore_buffer
from rlloop.data.tables import Table
from rlloop.envs.columns import Columns
from rlloop.envs.spaces import observation_size, rebuild, same_space
from rlloop.identification.learner import NominalLearner
from rlloop.identification.predictor_learner import PredictorLearner
from rlloop.results.fit import publish
from rlloop.run import checkpoint, folder
from rlloop.run.formats import NEWER, VERSION
from rlloop.run.logs import Logs
from rlloop.runner import verdict
from rlloop.runner.expectation import returns_of
from rlloop.runner.identification import Identification
from rlloop.runner.log_review import LogReview
from rlloop.runner.memory import awaits_rows, enough_rows, select_history
from rlloop.runner.provenance import Provenance
from rlloop.runner.summary import summarise
from rlloop.runner.table import FOUND, identify
from rlloop.runner.task import Task
from rlloop.runner.transfer import Earlier, Transfer
from rlloop.support.errors import UserError
from rlloop.support.keys import dotted, under
from rlloop.support.state import nest
from rlloop.training.collector import Collector
from rlloop.training.evaluation import AT_ONCE
from rlloop.training.quitting import QuittingWatch
from rlloop.training.recorder import Recorder, Step
from rlloop.training.trainer import Progress, Trainer

Saved = dict[str, Any] | None  # a checkpoint's contents


def dataset_of(config: Config) -> Dataset | None:
    if config.from_table:
        return Table(config.sources, config.signals)
    return Dataset(config.sources[0]) if config.sources else None


class Run:
    def __init__(
        self, config: Config, path: Path, task: Task, provenance: Provenance, saved: Saved, stack: ExitStack
    ) -> None:
        """The folder is locked. `stack` gets the files that are opened."""
        self.path, self.task, self._provenance, training = path, task, provenance, saved["training"] if saved else {}
        self._sizes, opening = Sizes.of(task.observation_space, task.action_space), Progress()
        self._found: dict[str, Any] = training.get("found", {})
        self._log_review = LogReview(training)
        self._written: Config | None = None
        self._identification: Identification | None = None  # of a new run's log
        self._transfer = Transfer(**training["transfer"]) if training.get("transfer") else None
        earlier = Earlier(config, task, provenance.record["env"]) if config.start_from and saved is None else None
        self._found |= earlier.shapes if earlier else {}
        with opening.timed("train_seconds"):
            config = self._settled(config, saved)
        if earlier:
            earlier.check(config)
        # The keys that were left at `auto`, until the first rows have shown whether the agent needs memory.
        self._open: list[str] = training.get("open", []) if saved else self._left_open(config)
        step = (training.get("collector") or {}).get("steps", 0)
        with opening.timed("compile_seconds"):
            self.parts = self._build(config)
            recorder = Recorder(
                self._make_buffer(training, config.steps - step + (earlier.rows if earlier else 0)), config.num_envs
            )
            self._transfer = earlier.hand_over(self.parts, recorder.buffer) if earlier else self._transfer
            learning = make_learning(self.parts, recorder.buffer, None, task.goals)
        if earlier and self._transfer:
            earlier.carry_on(learning, self._transfer)
            if not self._transfer.offline_updates(config):
                learning.schedule.skip_to_online()
        choices = training["buffer"].get("choices") if saved else sum(self.parts.actions.groups)
        self.replay_store = stack.enter_context(closing(ReplayStore(path, recorder.buffer, choices)))
        self.collector = Collector(task.training, recorder, config.seed) if task.training else None
        watch = None if config.terminal_reward else QuittingWatch()
        # Bound methods would make a reference cycle, which would keep the buffer alive after the run.
        log, reconsider, review = (partial(f, weakref.proxy(self)) for f in (Run._log, Run._reconsider, Run._review))
        self.trainer = Trainer(recorder, learning, log, reconsider, review, config.buffer.capacity, watch)

        if saved is not None:
            self._restore(saved)
        self.trainer.progress.train_seconds += opening.train_seconds
        self.trainer.progress.compile_seconds += opening.compile_seconds
        self._dry_run()
        if provenance.dataset is not None:
            self._take_in(provenance.dataset, saved is None, config.steps - step)
        self._assess()

        folder.keep_edits(path, saved["config"] if saved else None, self.summary().keys())
        marks, settings = (training.get("log_bytes", 0), training.get("log_mark")), checkpoint.plain(config.plain())
        if saved is None:  # so that logs are known for this run's, however soon it is killed
            folder.write_config(path, settings)
        self._logs = stack.enter_context(closing(Logs(path, step, *marks, dotted(settings))))
        self.replay_store.cut()

    @property
    def config(self) -> Config:
        return self.parts.config

    @property
    def offline(self) -> bool:
        """Whether the agent has had no step of its own yet, and so should keep to what the data shows."""
        return self.trainer.recorder.steps == 0 and bool(self.config.dataset or self.config.start_from)

    def save(self) -> None:
        trainer, learning = self.trainer, self.trainer.learning
        self.parts.refusal = self.refusal()
        training = {
            "buffer": self.replay_store.save(),
            "collector": (self.collector or trainer.recorder).state_dict(),
            "explorer": learning.explorer.state_dict(),
            "learning": learning.schedule.state_dict(),
            "progress": asdict(trainer.progress),
            **dict(zip(("log_bytes", "log_mark"), self._logs.sync(), strict=True)),
            "origin": self._provenance.record,
            **self._log_review.state_dict(),
            "found": self._found,
            "open": self._open,
            "transfer": self._transfer and self._transfer.state_dict(),
            "online": self.task.online,
        }
        checkpoint.write(self.path, self.parts.contents(self.offline) | {"training": training})
        self.replay_store.prune(training["buffer"])  # type: ignore[arg-type]
        folder.write_summary(self.path, self.summary())
        if self._written is not self.config:
            folder.write_config(self.path, checkpoint.plain(self.config.plain()))
            self._written = self.config

    def reconfigure(self, config: Config) -> None:
        """Goes on with another control problem. If that is refused, nothing has changed."""
        self._rebuild(config)
        self._assess()
        self.save()

    def refusal(self) -> str | None:
        """Why the agent must not act without exploring, if it must not."""
        if self.trainer.may_act:
            return None
        if (
            not self._log_review.reason
            and self.trainer.lacks_excitation
            and self.trainer.recorder.buffer.size >= self.trainer.learning.warmup
        ):
            return "the recorded steps do not show what the actions do: change the set-points, or let the agent explore"
        return (
            f"dataset={','.join(self.config.sources)}: {self._log_review.reason}"
            if self._log_review.reason
            else UNTRAINED
        )

    def take(self, step: Step, continues: bool) -> None:
        """A row of the user's own loop, which the replay store already has."""
        if not continues:
            self.trainer.recorder.abandon(0)
        self.trainer.conclude(self.trainer.recorder.add(0, step, self.config.env.action_repeat))

    def report_fit(self) -> None:
        parts, learner = self.parts, self.trainer.learning.schedule.model
        if self._log_review.facts and isinstance(learner, NominalLearner):
            publish(self.path, self._log_review.fit(parts, learner))

    def summary(self) -> dict[str, Any]:
        return summarise(self.parts, self.task, self.trainer)

    def _settled(self, config: Config, saved: Saved) -> Config:
        earlier, found, dataset = folder.saved_config(self.path, saved), self._found, self._provenance.dataset
        check_tracking(config, ("signals.weights", "signals.bands"), earlier)
        if isinstance(dataset, Table):
            spaces = (self.task.observation_space, self.task.action_space)
            if saved is None:
                self._log_review.reason = verdict.before_fitting(config, dataset)
                begun = config.following({"model.method": earlier["model"]["method"]}) if earlier else config
                begun.auto -= {"model.method"} if earlier else set()
                found, self._identification = identify(begun, dataset, *spaces, not self._log_review.objection(config))
            if earlier:
                found = {key: dotted(earlier)[key] for key in FOUND}
            elif self._log_review.objection(config) and not self._identification:
                del found["model.history"], found["planner.horizon"]  # so new steps get an env's recipe
        found = found | (room_for(dataset, config, earlier) if dataset else {})
        config = settle(config, self._sizes, earlier, found)
        if earlier is not None and (differences := fixed_differences(earlier, config.plain(), bool(config.resume))):
            raise UserError(
                f"{self.path} holds a different run: {'; '.join(differences[:3])}. Only {', '.join(MAY_CHANGE[:-1])} "
                f"may change, and with resume=, {', '.join(ON_REQUEST)}; start a new run in another hydra.run.dir"
            )
        if earlier is not None and saved is None:
            message = f"{self.path} has no checkpoint, so its run starts again; any logs are copied first"
            warnings.warn(message, stacklevel=1)
        return config

    def _left_open(self, config: Config) -> list[str]:
        keys = sorted(key for key in config.auto if key in PLAIN and not under(key, MAY_CHANGE))
        return keys * (awaits_rows(config, self._sizes) and not config.start_from)

    def _build(self, config: Config, device: torch.device | None = None) -> Parts:
        batch = max(config.num_envs, min(config.eval.episodes, AT_ONCE))
        return build_fastest(config, self.task.observation_space, self.task.action_space, batch, device)

    def _make_buffer(self, training: dict[str, Any], coming: int) -> ReplayBuffer:
        config, dataset = self.config, self._provenance.dataset
        held = training["buffer"]["added"] if training else dataset.count() if dataset else 0
        rows = config.buffer.capacity if self.task.online or training.get("online") else held + max(coming, 0)
        return make_buffer(
            config, Columns(self.task.observation_space), self.parts.actions.width, rows + config.num_envs
        )

    def _dry_run(self) -> None:
        obs = self.collector.observe()[0] if self.collector else np.ones((1, self._sizes.observations), np.float32)
        with self.trainer.progress.timed("compile_seconds"):
            self.parts.dry_run(obs, self.config.explore.bonus, wholly=True)

    def _reconsider(self) -> None:
        """Before a round of learning. Once there are enough rows, an agent that needs memory is built anew."""
        trainer, buffer, learner = self.trainer, self.trainer.recorder.buffer, self.trainer.learning.schedule.model
        if (
            self._log_review.reason
            and trainer.recorder.steps
            and isinstance(learner, NominalLearner)
            and trainer.phase().warming_up
        ):
            learner.forget_errors()  # a poor log's model starts out wild, and would leave wild margins
        if not self._open or buffer.size < enough_rows(self.config):
            return
        with trainer.progress.timed("train_seconds"):
            config = parse_config(with_settings(self.config.plain(), dict.fromkeys(self._open, "auto")))
            self._found, self._open = select_history(config, buffer, self.parts.actions), []
        if self._found:
            with trainer.progress.timed("compile_seconds"):
                self.parts = self._build(settle(config, self._sizes, found=self._found), self.parts.agent.device)
                earlier, trainer.learning = (
                    trainer.learning,
                    make_learning(self.parts, buffer, trainer.learning.explorer.exploration.policy, self.task.goals),
                )
                trainer.learning.explorer.succeed(earlier.explorer)
                self.parts.dry_run(np.ones((config.num_envs, self._sizes.observations), np.float32))

    def _rebuild(self, config: Config) -> Parts:
        """With all that has been learned."""
        parts, earlier = rebuilt(self.parts, config), self.trainer.learning
        if earlier.schedule.rounds:
            parts.need_costs()
        learning = make_learning(
            parts, self.trainer.recorder.buffer, earlier.explorer.exploration.policy, self.task.goals
        )
        state, learner = earlier.schedule.state_dict(), learning.schedule.model
        if isinstance(learner, NominalLearner):
            state["optimisers"] |= nest(model=learner.resized(earlier.schedule.model.tensors()))
        learning.schedule.load_state_dict(state)
        learning.explorer.load_state_dict(earlier.explorer.state_dict())
        self.parts, self.trainer.learning = parts, learning
        return parts

    def _review(self) -> None:
        """After a round of learning."""
        schedule = self.trainer.learning.schedule
        if (
            self._log_review.facts
            and schedule.rounds == schedule.offline_rounds
            and isinstance(schedule.model, NominalLearner)
        ):
            self._log_review.judge(self.path, self.parts, schedule.model, self._rebuild)
        model, buffer = self.parts.model, self.trainer.recorder.buffer
        if self.trainer.lacks_excitation and model and verdict.shows_effects(buffer, self.parts.agent.problem.signals):
            self.trainer.progress.excited = math.inf
        if self._transfer:
            self._transfer.review(self.parts, self.trainer.learning, self.trainer.progress.pending)
        if schedule.rounds == schedule.offline_rounds and self.config.dataset and not self.config.from_table:
            progress = self.trainer.progress
            progress.dataset_return, progress.expected_return = returns_of(self.parts, schedule.source, buffer)
        if schedule.source.has_masks:
            self.parts.agent.search.masked.fill_(1)
        self.parts.refresh()
        self._assess()
        self.parts.need_costs()

    def _assess(self) -> None:
        config, learning = self.config, self.trainer.learning
        learning.relative_error, learning.doubted = (
            verdict.relative_error(self.parts),
            self._log_review.rows if self._log_review.reason else 0,
        )
        # A short dataset is followed by a warm-up only where that can do no harm.
        may_harm = config.is_guarded or self.task.online
        learning.proven = bool(config.dataset) and may_harm and not self._log_review.reason
        learning.schedule.source.logged = self._log_review.rows
        learning.wary = config.has_signals and not learning.proven
        if self._transfer:
            self._transfer.apply(config, learning)

    def _take_in(self, dataset: Dataset, new: bool, coming: int) -> None:
        config, buffer, agent = self.config, self.trainer.recorder.buffer, self.parts.agent
        if new and isinstance(dataset, Table):
            self.parts.sample_time = dataset.log.sample_time
            self._log_review.begin(self.parts, dataset)
        if new:
            reward = agent.reward if config.reward else None
            dataset.fill(buffer, self.task.observation_space, self.task.action_space, reward)
            self._log_review.rows = buffer.size
        if (fit := self._identification) and isinstance(
            learner := self.trainer.learning.schedule.model, PredictorLearner
        ):
            learner.begin(fit.identified, fit.record, fit.held_out, buffer.size)
            self._log_review.facts, self._identification = self._log_review.facts | fit.facts, None
        if buffer.size + coming / config.env.action_repeat > config.buffer.capacity:
            message = "new steps will overwrite the dataset's oldest rows: raise buffer.capacity to keep them"
            warnings.warn(message, stacklevel=1)

    def _restore(self, saved: dict[str, Any]) -> None:
        trainer, task, training = self.trainer, self.task, saved["training"]
        spaces = [task.observation_space, task.action_space]
        if task.online and observation_size(rebuild(saved["spaces"][0])) == self._sizes.observations:
            spaces[0] = rebuild(saved["spaces"][0])  # a table's has no bounds, and the user's may
        if not all(map(same_space, map(rebuild, saved["spaces"]), spaces)):
            raise UserError(f"the spaces of {task.name} have changed since {self.path} was saved: start a new run")
        self._provenance.continue_from(training.get("origin"), self.path / checkpoint.NAME, bool(self.config.resume))
        self.parts.restore(saved)
        restore_buffer(trainer.recorder.buffer, training["buffer"], self.replay_store)
        trainer.learning.explorer.load_state_dict(training["explorer"])
        trainer.learning.schedule.load_state_dict(training["learning"], NEWER if saved["version"] < VERSION else ())
        trainer.progress = Progress(**{"excited": math.inf} | training["progress"])  # formats before 5 did not count
        if training["collector"]:
            trainer.recorder.load_state_dict(training["collector"])
        for step, continues in self.replay_store.later() if training.get("online") else ():
            self.take(Step(*step), continues)
            trainer.learning.explorer.moved(np.array(step[1])[None])
        if self.collector and training["collector"]:
            self.collector.replay(training["collector"], self.config.checkpoint.replay)
        elif task.online:
            trainer.recorder.abandon(0)
            if not training.get("online"):  # an env's last action says nothing of where this actuator stands
                trainer.learning.explorer.last = trainer.learning.explorer.last.forgetting(np.ones(1, bool))

    def _log(self, step: int, metrics: dict[str, float]) -> None:
        self._logs.write(step, metrics)
