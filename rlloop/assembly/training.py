"""One training run in one folder, new or continued."""

import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from shlex import quote
from typing import Any

import numpy as np
import torch

from rlloop._started import STARTED
from rlloop.acting.collector import Collector
from rlloop.acting.episodes import AT_ONCE, play, summarise
from rlloop.acting.explorer import Explorer
from rlloop.acting.quitting import QuittingWatch
from rlloop.assembly.backends import build_fastest
from rlloop.assembly.build import build_learners
from rlloop.assembly.origin import Origin
from rlloop.assembly.parts import Parts
from rlloop.assembly.plants import FOUND, identify, report_fit
from rlloop.assembly.sizes import make_buffer, round_size
from rlloop.assembly.task import EnvSource, Task, open_task
from rlloop.assembly.values import kind_of, settle
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.datasets import Dataset
from rlloop.data.sampler import Uniform
from rlloop.data.storage import buffer_state, restore_buffer
from rlloop.data.tables import Table
from rlloop.envs.spaces import observation_size, rebuild, same_space
from rlloop.learners.plant import PlantLearner
from rlloop.learners.schedule import Schedule
from rlloop.loop import Callback, Loop, Progress
from rlloop.models.plant import Plant
from rlloop.protocols import Metrics
from rlloop.run import checkpoint, folder
from rlloop.run.logs import Logs
from rlloop.run.signals import Signals
from rlloop.settings.config import MAY_CHANGE, Config, fixed_differences
from rlloop.settings.recipes import Sizes
from rlloop.support.errors import UserError
from rlloop.support.keys import dotted
from rlloop.support.machine import computing, find_device
from rlloop.support.state import restore


def train(
    config: Config, path: Path, source: EnvSource = None, callback: Callback | None = None
) -> tuple[Parts, dict[str, Any]]:
    """From settings to the trained agent and the run's summary. `path` is absolute."""
    find_device(config.device)
    if not config.steps and not config.dataset:
        raise UserError("steps=0 leaves nothing to learn from: raise steps, or give a dataset")
    dataset = _dataset(config)  # before an env can change the directory
    with computing(config.threads), folder.locked(path), ExitStack() as stack:
        saved = checkpoint.read(path) if (path / checkpoint.NAME).exists() else None
        earlier = folder.saved_config(path, saved)
        task = open_task(config, source, dataset, list(map(rebuild, saved["spaces"])) if saved else None, stack)
        spaces, found, began = (task.observation_space, task.action_space), None, time.perf_counter()
        if isinstance(dataset, Table):
            found = {key: dotted(earlier)[key] for key in FOUND} if earlier else identify(config, dataset, *spaces)
        identifying = time.perf_counter() - began
        config = settle(config, Sizes.of(*spaces), earlier, found)
        if earlier is not None and (differences := fixed_differences(earlier, config.plain())):
            raise UserError(
                f"{path} holds a different run: {'; '.join(differences[:3])}. Only {', '.join(MAY_CHANGE[:-1])} "
                "may change; start a new run in another hydra.run.dir"
            )
        if earlier is not None and saved is None:
            warnings.warn(f"{path} has no checkpoint, so its run starts again; any logs are copied first", stacklevel=1)
        run = _Run(config, path, task, Origin(source, task, dataset), saved)
        run.loop.callback = callback
        run.loop.progress.train_seconds += identifying
        stack.enter_context(closing(run.open_folder(saved)))
        with run.loop.signals:
            run.save()  # so that logs never stand without a checkpoint
            folder.write_config(path, checkpoint.plain(config.plain()))
            run.loop.run(config.steps)
        run.report_fit()
        return run.parts, run.summary()


def _dataset(config: Config) -> Dataset | None:
    if config.from_table:
        return Table(config.sources, config.signals)
    return Dataset(config.sources[0]) if config.sources else None


class _Run:
    def __init__(self, config: Config, path: Path, task: Task, origin: Origin, saved: dict[str, Any] | None) -> None:
        self._config, self._path, self._task, self._origin = config, path, task, origin
        began = time.perf_counter()
        batch = max(config.num_envs, min(config.eval.episodes, AT_ONCE))
        self.parts = parts = build_fastest(config, task.observation_space, task.action_space, batch)
        compile_seconds = time.perf_counter() - began

        observed = observation_size(task.observation_space)
        held = saved["training"]["buffer"]["added"] if saved else origin.dataset.count() if origin.dataset else 0
        coming = config.steps - ((saved["training"]["collector"] or {}).get("steps", 0) if saved else 0)
        self._buffer = make_buffer(config, observed, parts.actions.width, held + max(coming, 0) + config.num_envs)
        self.loop = loop = self._make_loop(self._buffer)
        self._counts: dict[str, int] = saved["training"].get("table", {}) if saved else {}
        if saved is not None:
            self._restore(saved)
            parts.sample_time = saved.get("sample_time")
        elif isinstance(origin.dataset, Table):
            self._counts, parts.sample_time = origin.dataset.counts(), origin.dataset.log.sample_time

        obs = loop.collector.observe()[0] if loop.collector else np.ones((1, observed), np.float32)
        began = time.perf_counter()
        parts.rehearse(obs, loop.explorer.bonus)
        loop.progress.compile_seconds += compile_seconds + time.perf_counter() - began
        if origin.dataset is not None:
            if saved is None:
                reward = self._reward if config.reward else None
                origin.dataset.fill(self._buffer, task.observation_space, task.action_space, reward)
            if self._buffer.size + coming / config.env.action_repeat > config.buffer.capacity:
                message = "new steps will overwrite the dataset's oldest rows: raise buffer.capacity to keep them"
                warnings.warn(message, stacklevel=1)

    def open_folder(self, saved: dict[str, Any] | None) -> Logs:
        settings = checkpoint.plain(self._config.plain())
        folder.keep_edits(self._path, saved["config"] if saved else None, self.summary().keys())
        self._logs = Logs(self._path, self.loop.step, saved["training"]["log_bytes"] if saved else 0, dotted(settings))
        return self._logs

    def save(self) -> None:
        loop = self.loop
        training = {
            "buffer": buffer_state(self._buffer),
            "collector": loop.collector.state_dict() if loop.collector else None,
            "explorer": loop.explorer.state_dict(),
            "learning": loop.schedule.state_dict(),
            "progress": asdict(loop.progress),
            "log_bytes": self._logs.sync(),
            "origin": self._origin.record,
            "table": self._counts,
        }
        checkpoint.write(self._path, self.parts.contents(self._offline) | {"training": training})
        folder.write_summary(self._path, self.summary())

    def report_fit(self) -> None:
        parts, learner = self.parts, self.loop.schedule.model
        if self._counts and isinstance(parts.model, Plant) and isinstance(learner, PlantLearner):
            facts = self._counts | {"sample_time": parts.sample_time}
            report_fit(self._path, self._config, parts.model, learner, parts.actions, facts)

    def summary(self) -> dict[str, Any]:
        config, loop, progress = self._config, self.loop, self.loop.progress
        trained = loop.step >= config.steps and loop.schedule.rounds >= loop.schedule.offline_rounds
        evaluated = progress.eval_step == loop.step
        return {
            "env": self._task.name,
            "planner": config.planner.name,
            "seed": config.seed,
            "steps": loop.step,
            "finished": trained and (evaluated or loop.evaluate is None),
            "eval_return": progress.eval_return if evaluated else None,
            "train_seconds": progress.train_seconds,
            "eval_seconds": progress.eval_seconds,
            "compile_seconds": progress.compile_seconds,
            "import_seconds": IMPORT_SECONDS,
            "device": str(self.parts.agent.device),
            "backend": self.parts.accelerator.name,
            "versions": _VERSIONS,
        }

    def _make_loop(self, buffer: ReplayBuffer) -> Loop:
        config, task, agent = self._config, self._task, self.parts.agent
        explore = (config.explore.correlation, config.explore.bonus, config.explore.noise, kind_of(config).leads)
        schedule = Schedule(
            Uniform(buffer, history=agent.model.history),
            *build_learners(self.parts),
            torch.Generator(agent.device),
            config.seed,
            every=round_size(config),
            model_updates=config.model.updates,
            value_updates=config.value.updates,
            taper=config.model.taper,
            offline_updates=config.offline.updates if config.dataset else 0,
            holdout=config.offline.holdout,
            penalty=config.offline.penalty,
        )
        return Loop(
            Collector(task.envs, buffer, config.seed) if task.envs else None,
            Explorer(agent, config.num_envs, config.seed, *explore),
            schedule,
            self._evaluate if config.eval.episodes and task.envs else None,
            lambda step, metrics: self._logs.write(step, metrics),
            self.save,
            Signals(self._announce_stop),
            Progress(),
            warmup=config.explore.warmup,
            warmup_episodes=config.explore.episodes,
            capacity=config.buffer.capacity,
            eval_every=config.eval.every,
            save_every=config.checkpoint.every,
            shares_env=task.spare is None,
            has_limits=config.limits.on_state,
            quitting=None if config.terminal_reward else QuittingWatch(),
        )

    @property
    def _offline(self) -> bool:
        """Whether the agent has had no step of its own yet, and so should keep to what the data shows."""
        return self.loop.step == 0 and self._config.dataset is not None

    def _reward(self, *rows: np.ndarray) -> np.ndarray:
        function, device = self.parts.agent.imagination.goal.reward, self.parts.agent.device
        assert function is not None
        return function(*(torch.tensor(x, device=device) for x in rows)).detach().cpu().numpy()

    def _evaluate(self, pause: Callable[[], None]) -> Metrics:
        settings, agent = self._config.eval, self.parts.agent
        seeds = range(settings.seed, settings.seed + settings.episodes)
        optimism = -self._config.offline.penalty if self._offline else 0.0
        return summarise(agent, play(agent, self._task.lend, seeds, settings.max_steps, optimism, pause))

    def _restore(self, saved: dict[str, Any]) -> None:
        loop, task, training = self.loop, self._task, saved["training"]
        if not all(map(same_space, map(rebuild, saved["spaces"]), (task.observation_space, task.action_space))):
            raise UserError(f"the spaces of {task.name} have changed since {self._path} was saved: start a new run")
        self._origin.continue_from(training.get("origin"), self._path / checkpoint.NAME)
        restore(self.parts.tensors(), saved["weights"])
        restore_buffer(self._buffer, training["buffer"])
        if loop.collector and training["collector"]:
            loop.collector.load_state_dict(training["collector"])
        loop.explorer.load_state_dict(training["explorer"])
        loop.schedule.load_state_dict(training["learning"])
        loop.progress = Progress(**training["progress"])

    def _announce_stop(self) -> None:
        command = f"python -m rlloop.train resume={quote(str(self._path))}"
        print(f"\nSaved at step {self.loop.step}. To continue: {command}", file=sys.stderr, flush=True)


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # rlloop itself, when run from a plain checkout
        return None


_VERSIONS = {name: _version(name) for name in ("rlloop", "torch", "gymnasium", "hydra-core", "numpy", "numba")}
IMPORT_SECONDS = time.perf_counter() - STARTED
