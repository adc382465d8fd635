"""Logged transitions into a buffer: D4RL-style files and Minari datasets."""

import hashlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlloop.data.arrays import open_arrays
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.checks import Checks, count_rows
from rlloop.data.columns import SUFFIXES
from rlloop.data.screening import screen
from rlloop.envs.pictures import picture_of, pictured
from rlloop.envs.spaces import MAX_OBSERVATION_SIZE
from rlloop.support.errors import UserError, require

Reward = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # obs[M,O], actions[M,V], next_obs[M,O] -> [M]

_SUFFIXES = (".npz", ".h5", ".hdf5")
_CHUNK_FLOATS = 2**16


class Dataset:
    def __init__(self, name: str) -> None:
        """`name` is a path, which is resolved now, or a Minari id."""
        self.name, self.path = name, Path(name).expanduser().absolute()
        self.paths = [self.path]

    def at(self, sources: list[str]) -> "Dataset":
        """The same kind of data, from other `paths`."""
        return Dataset(sources[0])

    def spaces(self) -> tuple[Space, Space | None, int]:
        """The observation space that the data implies, its action space if it declares one, and an action's size."""
        with self._naming():
            if not self._is_file():
                dataset = self._minari()
                return dataset.observation_space, dataset.action_space, math.prod(dataset.action_space.shape or ())
            with open_arrays(self.path) as (arrays, _):
                count_rows(arrays)
                shape, width = arrays["observations"].shape[1:] or (1,), math.prod(arrays["actions"].shape[1:])
                dtype = arrays["observations"].dtype
                frames = (
                    spaces.Box(0, 1 if dtype.kind == "b" else 255, shape, dtype) if dtype in (bool, np.uint8) else None
                )
                if frames and width <= MAX_OBSERVATION_SIZE and picture_of(pictured(frames, 1)):
                    return frames, None, width
                if (widest := max(math.prod(shape), width)) > MAX_OBSERVATION_SIZE:
                    limit = f"the limit is {MAX_OBSERVATION_SIZE:,}, except for frames of uint8 or bool"
                    raise UserError(f"a row holds {widest:,} numbers, and {limit}")
                return spaces.Box(-np.inf, np.inf, shape), None, width

    def count(self) -> int:
        """The most rows that it can give."""
        with self._naming():
            if not self._is_file():
                return int(self._minari().total_steps)
            with open_arrays(self.path) as (arrays, _):
                return count_rows(arrays)

    def digest(self) -> str | None:
        """Of its contents, or None if it is not there."""
        try:
            root = self.path if self._is_file() else Path(self._minari().storage.data_path)
        except UserError:
            return None
        return digest_of([root] if root.is_file() else sorted(p for p in root.rglob("*") if p.is_file()))

    def fill(
        self, buffer: ReplayBuffer, observation_space: Space, action_space: Space, reward: Reward | None = None
    ) -> None:
        """Add every usable row to an empty buffer, or refuse. `reward` stands in for a file's missing rewards."""
        checks = Checks(observation_space, action_space)
        with self._naming():
            if self._is_file():
                with open_arrays(self.path) as (arrays, unread):
                    doubts = _import_arrays(arrays, buffer, checks, reward)
                if unread:
                    doubts.append(f"it also holds {', '.join(unread)}, which rlloop does not read")
            else:
                doubts = _import_minari(self._minari(), buffer, checks)
            if not buffer.size:
                raise UserError("it holds no usable transition")
        buffer._tails.clear()  # an episode that the log leaves open does not go on in the env
        for doubt in doubts:
            warnings.warn(f"dataset={self.name}: {doubt}", stacklevel=2)

    def _is_file(self) -> bool:
        if self.path.is_file() != (self.path.suffix.lower() in _SUFFIXES):
            ending = f"a file's name must end in {', '.join((*_SUFFIXES, *SUFFIXES))}"
            raise UserError(ending if self.path.is_file() else f"there is no such file as {self.path}")
        return self.path.is_file()

    def _minari(self) -> Any:
        minari = require("minari", "datasets")
        try:
            if self.path.is_dir():
                return minari.MinariDataset(self.path / "data" if (self.path / "data").is_dir() else self.path)
            return minari.load_dataset(self.name)
        except (OSError, ValueError, KeyError, AssertionError) as error:
            raise UserError(f"it is neither a file nor a Minari dataset on this machine ({error})") from error

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"dataset={self.name}: {error}") from error


def digest_of(files: list[Path]) -> str:
    total = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def _import_arrays(arrays: Mapping[str, Any], buffer: ReplayBuffer, checks: Checks, reward: Reward | None) -> list[str]:
    """Gives what the user should hear about it."""
    count, has_next = count_rows(arrays), "next_observations" in arrays
    if "rewards" not in arrays and reward is None:
        raise UserError("it has no array named rewards: add one, or give a function as reward=")
    if count > (1 if has_next else 2) * buffer.capacity + 1:  # before any is read; timeouts may drop every second
        check_room(count, buffer)
    terminals, timeouts, missing = (
        checks.flags(name, arrays[name][:]) if name in arrays else np.zeros(count, bool)
        for name in ("terminals", "timeouts", "next_missing")
    )
    if (missing & ~terminals).any():
        raise UserError(f"row {int((missing & ~terminals).argmax())} of next_missing is set, but only an end's can be")
    keep = np.ones(count, bool)
    if not has_next:
        # The row after an episode's last is a reset. A termination still teaches the reward and the end;
        # a timeout teaches nothing, so the episode is cut one row sooner.
        missing, keep = terminals, terminals | ~timeouts
        keep[-1] = terminals[-1]
        timeouts = timeouts | (np.append(~keep[1:], False) & ~terminals)
    check_room(int(keep.sum()), buffer)

    step = max(1, _CHUNK_FLOATS // checks.columns.full)
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        n = rows.stop - start
        obs = checks.observations("observations", arrays["observations"][start : rows.stop + 1], start)
        if has_next:
            after = checks.observations("next_observations", arrays["next_observations"][rows], start)
        else:
            after = np.where(missing[rows, None], obs[:n], np.concatenate([obs[1:], obs[-1:]])[:n])
        actions = checks.actions("actions", arrays["actions"][rows], start)
        paid = arrays["rewards"][rows] if "rewards" in arrays or reward is None else reward(obs[:n], actions, after)
        columns = (obs[:n], actions, checks.numbers("rewards", paid, start), after, terminals[rows], timeouts[rows])
        kept, first = keep[rows], buffer.size
        buffer._extend(*(column[kept] for column in columns), next_missing=missing[rows][kept])
        costs = checks.costs(arrays["costs"][rows], start)[kept] if "costs" in arrays else None
        masks = (
            checks.blocked(arrays["next_action_masks"][rows], start)[kept] if "next_action_masks" in arrays else None
        )
        buffer._annotate(slice(first, buffer.size), costs, masks)
    exported = "next_missing" in arrays  # by rlloop, so each row is a true step
    return [] if exported else _screened(buffer, checks, keep.nonzero()[0])


def _import_minari(dataset: Any, buffer: ReplayBuffer, checks: Checks) -> list[str]:
    check_room(dataset.total_steps, buffer)
    for episode in dataset.iterate_episodes():
        try:
            obs = checks.structured(dataset.observation_space, episode.observations)
            actions = checks.actions("actions", episode.actions)
            if len(obs) != len(actions) + 1:
                raise UserError(f"it has {len(obs)} observations for {len(actions)} actions, and needs one more")
            rewards = checks.numbers("rewards", episode.rewards)
            flags = [checks.flags(name, getattr(episode, name)) for name in ("terminations", "truncations")]
            buffer._extend(obs[:-1], actions, rewards, obs[1:], *flags)
            costs, masks = ((episode.infos or {}).get(key) for key in ("cost", "action_mask"))
            steps = slice(-len(actions), None)  # the first info is the reset's
            costs = None if costs is None else checks.costs(costs[steps])
            masks = checks.blocked(masks[steps]) if isinstance(masks, np.ndarray) else None
            buffer._annotate(slice(buffer.size - len(actions), buffer.size), costs, masks)
        except UserError as error:
            raise UserError(f"episode {episode.id}: {error}") from error
        buffer.end_episode()
    return _screened(buffer, checks, np.arange(buffer.size))


def _screened(buffer: ReplayBuffer, checks: Checks, numbers: np.ndarray) -> list[str]:
    return [] if checks.columns.pictures else screen(buffer, checks.bounds, numbers)


def check_room(rows: int, buffer: ReplayBuffer) -> None:
    if rows > buffer.capacity:
        raise UserError(f"its {rows} rows do not fit in buffer.capacity={buffer.capacity}: raise that")
