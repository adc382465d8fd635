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

from rlloop._started import STARTED
from rlloop.acting.collector import Collector
from rlloop.acting.episodes import AT_ONCE, play, summarise
from rlloop.acting.explorer import Explorer
from rlloop.assembly.backends import build_fastest
from rlloop.assembly.build import Parts
from rlloop.assembly.task import EnvFunction, Task, open_task
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.datasets import import_dataset
from rlloop.envs.spaces import describe, observation_size, rebuild
from rlloop.learners.schedule import Learning
from rlloop.loop import Loop, Progress
from rlloop.protocols import Metrics
from rlloop.run import checkpoint, folder
from rlloop.run.logs import Logs
from rlloop.run.signals import Signals
from rlloop.settings.config import MAY_CHANGE, Config, fixed_differences, parse_config
from rlloop.settings.recipes import Sizes
from rlloop.settings.schema import dotted
from rlloop.support.errors import UserError
from rlloop.support.machine import check_memory, find_device, using_threads
from rlloop.support.state import restore


def train(tree: dict[str, Any], path: Path, env_function: EnvFunction | None = None) -> tuple[Parts, dict[str, Any]]:
    """From composed settings to the trained agent and the run's summary."""
    config = parse_config(tree)
    find_device(config.device)
    if not config.steps and not config.dataset:
        raise UserError("steps=0 leaves nothing to learn from: raise steps, or give a dataset")
    with using_threads(config.threads), folder.locked(path), ExitStack() as stack:
        earlier = folder.saved_config(path)
        saved = checkpoint.read(path) if (path / checkpoint.NAME).exists() else None
        task = open_task(config, env_function, [rebuild(space) for space in saved["spaces"]] if saved else None)
        sizes = Sizes.of(task.observation_space, task.action_space)
        config = parse_config(tree, sizes, earlier["value"]["kind"] if earlier else None)
        if earlier is not None and (differences := fixed_differences(earlier, config.plain())):
            raise UserError(
                f"{path} holds a different run: {'; '.join(differences[:3])}. Only {', '.join(MAY_CHANGE[:-1])} "
                "may change; start a new run in another hydra.run.dir"
            )
        run = _Run(config, path, task, saved, stack)
        with run.loop.signals:
            run.loop.run(config.steps)
        return run.parts, run.summary()


class _Run:
    def __init__(self, config: Config, path: Path, task: Task, saved: dict[str, Any] | None, stack: ExitStack) -> None:
        self._config, self._path, self._task = config, path, task
        began = time.perf_counter()
        batch = max(config.num_envs, min(config.eval.episodes, AT_ONCE))
        self.parts = parts = build_fastest(config, task.observation_space, task.action_space, batch)
        buffer = _make_buffer(config, parts)
        collector = None
        if task.make is not None:
            collector = stack.enter_context(closing(Collector(task.make, config.num_envs, buffer, config.seed)))
        explore = config.explore
        explorer = Explorer(
            parts.agent, config.num_envs, config.seed, explore.correlation, explore.bonus, explore.noise
        )
        parts.rehearse(np.tile(task.first_obs, (config.num_envs, 1)), explorer.bonus)
        compile_seconds = time.perf_counter() - began
        learning = Learning(
            buffer,
            *parts.learners(),
            parts.agent.device,
            config.seed,
            every=config.learn.every,
            taper=config.model.taper,
            model_updates=config.model.updates,
            value_updates=config.value.updates,
            offline_updates=config.offline.updates if config.dataset else 0,
            holdout=config.offline.holdout,
            penalty=config.offline.penalty,
        )
        self.loop = Loop(
            buffer,
            collector,
            explorer,
            learning,
            self._evaluate if config.eval.episodes and task.make else None,
            lambda step, metrics: self._logs.write(step, metrics),
            self._save,
            Signals(self._announce_stop),
            Progress(),
            warmup=config.explore.warmup,
            eval_every=config.eval.every,
            save_every=config.checkpoint.every,
        )
        if saved is not None:
            self._restore(saved)
        elif config.dataset is not None:
            import_dataset(config.dataset, buffer, task.observation_space, task.action_space)
        if (
            config.dataset
            and buffer.size + (config.steps - self.loop.step) / config.env.action_repeat > buffer.capacity
        ):
            warnings.warn(
                "new steps will overwrite the dataset's oldest rows: raise buffer.capacity to keep them", stacklevel=1
            )
        self.loop.progress.compile_seconds += compile_seconds
        folder.write_config(path, config.plain())
        kept = saved["training"]["log_bytes"] if saved else 0
        self._logs: Logs = stack.enter_context(closing(Logs(path, kept, dotted(config.plain()))))

    @property
    def _offline(self) -> bool:
        """Whether the agent has had no step of its own yet, and so should keep to what the data shows."""
        return self.loop.step == 0 and self._config.dataset is not None

    def _evaluate(self, pause: Callable[[], None]) -> Metrics:
        assert self._task.make is not None
        settings, agent = self._config.eval, self.parts.agent
        seeds = range(settings.seed, settings.seed + settings.episodes)
        curiosity = -self._config.offline.penalty if self._offline else 0.0
        played = play(agent, self._task.make, seeds, settings.max_steps, curiosity, on_step=lambda env: pause())
        return summarise(agent, played)

    def _save(self) -> None:
        loop = self.loop
        training = {
            "buffer": loop.buffer._state(),
            "collector": loop.collector.state_dict() if loop.collector else None,
            "explorer": loop.explorer.state_dict(),
            "learning": loop.learning.state_dict(),
            "progress": asdict(loop.progress),
            "log_bytes": self._logs.sync(),
        }
        checkpoint.write(self._path, self.parts.contents(self._offline) | {"training": training})
        folder.write_summary(self._path, self.summary())

    def _restore(self, saved: dict[str, Any]) -> None:
        loop, training = self.loop, saved["training"]
        if saved["spaces"] != [describe(self._task.observation_space), describe(self._task.action_space)]:
            raise UserError(
                f"the spaces of {self._task.name} have changed since {self._path} was saved: start a new run"
            )
        restore(self.parts.tensors(), saved["weights"])
        loop.buffer._restore(training["buffer"])
        if loop.collector:
            loop.collector.load_state_dict(training["collector"])
        loop.explorer.load_state_dict(training["explorer"])
        loop.learning.load_state_dict(training["learning"])
        loop.progress = Progress(**training["progress"])

    def _announce_stop(self) -> None:
        command = f"python -m rlloop.train resume={quote(str(self._path))}"
        print(f"\nSaved at step {self.loop.step}. To continue: {command}", file=sys.stderr, flush=True)

    def summary(self) -> dict[str, Any]:
        config, loop, progress = self._config, self.loop, self.loop.progress
        trained = loop.step >= config.steps and loop.learning.rounds >= loop.learning.offline_rounds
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
            "backend": self.parts.backend,
            "versions": _VERSIONS,
        }


def _make_buffer(config: Config, parts: Parts) -> ReplayBuffer:
    state_size, action_size = observation_size(parts.observation_space), parts.actions.value_size
    capacity, device = config.buffer.capacity, find_device(config.buffer.device, "buffer.device")
    fix = "lower buffer.capacity" + (", or set buffer.device=cpu" if device.type == "cuda" else "")
    check_memory(capacity * (8 * state_size + 4 * action_size + 18), device, f"buffer.capacity={capacity}", fix)
    return ReplayBuffer(capacity, state_size, action_size, device)


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # rlloop itself, when run from a plain checkout
        return None


_VERSIONS = {name: _version(name) for name in ("rlloop", "torch", "gymnasium", "hydra-core", "numpy", "numba")}
IMPORT_SECONDS = time.perf_counter() - STARTED
