"""Logged transitions into a buffer: D4RL-style files and Minari datasets."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from rlloop.data.arrays import open_arrays
from rlloop.data.buffer import ReplayBuffer
from rlloop.envs.actions import make_actions
from rlloop.envs.spaces import flatten, observation_size
from rlloop.support.errors import UserError, require

_REQUIRED = ("observations", "actions", "rewards", "terminals", "timeouts")
_KEYS = (*_REQUIRED, "next_observations", "next_missing")
_SUFFIXES = (".npz", ".h5", ".hdf5")
_CHUNK_FLOATS = 2**16


def dataset_spaces(source: str) -> tuple[Space, Space | None]:
    """The observation space that the data implies, and its action space if it declares one."""
    with _naming(source):
        if not _is_file(source):
            dataset = _open_minari(source)
            return dataset.observation_space, dataset.action_space
        with open_arrays(Path(source).expanduser(), _KEYS) as arrays:
            _count_rows(arrays)
            return spaces.Box(-np.inf, np.inf, arrays["observations"].shape[1:] or (1,)), None


def dataset_action_size(source: str) -> int:
    with _naming(source):
        if not _is_file(source):
            return math.prod(_open_minari(source).action_space.shape)
        with open_arrays(Path(source).expanduser(), _KEYS) as arrays:
            return math.prod(arrays["actions"].shape[1:])


def import_dataset(source: str, buffer: ReplayBuffer, observation_space: Space, action_space: Space) -> None:
    """Add every usable row to an empty buffer, or refuse."""
    checks = _Checks(observation_space, action_space)
    with _naming(source):
        if _is_file(source):
            with open_arrays(Path(source).expanduser(), _KEYS) as arrays:
                _import_arrays(arrays, buffer, checks)
        else:
            _import_minari(_open_minari(source), buffer, checks)
        if not buffer.size:
            raise UserError("it holds no usable transition")
    buffer._tails.clear()  # an episode that the log leaves open does not go on in the env


def _import_arrays(arrays: Mapping[str, Any], buffer: ReplayBuffer, checks: "_Checks") -> None:
    count = _count_rows(arrays)
    terminals, timeouts = (checks.flags(name, arrays[name][:]) for name in ("terminals", "timeouts"))
    has_next = "next_observations" in arrays
    keep, missing = np.ones(count, bool), np.zeros(count, bool)
    if "next_missing" in arrays:
        missing = checks.flags("next_missing", arrays["next_missing"][:]) & terminals
    if not has_next:
        # The row after an episode's last is a reset. A termination still teaches the reward and the end;
        # a timeout teaches nothing, so the episode is cut one row sooner.
        missing, keep = terminals, terminals | ~timeouts
        keep[-1] = terminals[-1]
        timeouts = timeouts | (np.append(~keep[1:], False) & ~terminals)
    _check_room(int(keep.sum()), buffer)

    step = max(1, _CHUNK_FLOATS // checks.size)
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        n = rows.stop - start
        obs = checks.observations("observations", arrays["observations"][start : rows.stop + 1], start)
        if has_next:
            after = checks.observations("next_observations", arrays["next_observations"][rows], start)
        else:
            after = np.where(missing[rows, None], obs[:n], np.concatenate([obs[1:], obs[-1:]])[:n])
        actions = checks.actions("actions", arrays["actions"][rows], start)
        rewards = checks.numbers("rewards", arrays["rewards"][rows], start, 1)
        columns = (obs[:n], actions, rewards, after, terminals[rows], timeouts[rows])
        buffer._extend(*(column[keep[rows]] for column in columns), next_missing=missing[rows][keep[rows]])


def _import_minari(dataset: Any, buffer: ReplayBuffer, checks: "_Checks") -> None:
    _check_room(dataset.total_steps, buffer)
    for episode in dataset.iterate_episodes():
        try:
            obs = checks.observations("observations", flatten(dataset.observation_space, episode.observations))
            actions = checks.actions("actions", episode.actions)
            if len(obs) != len(actions) + 1:
                raise UserError(f"it has {len(obs)} observations for {len(actions)} actions, and needs one more")
            rewards = checks.numbers("rewards", episode.rewards, 0, 1)
            flags = [checks.flags(name, getattr(episode, name)) for name in ("terminations", "truncations")]
            buffer._extend(obs[:-1], actions, rewards, obs[1:], *flags)
        except UserError as error:
            raise UserError(f"episode {episode.id}: {error}") from error
        buffer.end_episode()


class _Checks:
    """Each method gives float32 rows, or names the array and the row at fault. `start` is the first row's number."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self._space, self.size = observation_space, observation_size(observation_space)
        self._actions = make_actions(action_space, torch.device("cpu"))

    def numbers(self, name: str, array: np.ndarray, start: int, columns: int) -> np.ndarray:
        if math.prod(array.shape[1:]) != columns:
            raise UserError(f"each row of {name} has shape {array.shape[1:]}, but must hold {columns} number(s)")
        with np.errstate(over="ignore"):
            values = array.reshape(len(array), columns).astype(np.float32)
        _refuse_rows(name, ~np.isfinite(values).all(1), start, "holds NaN or infinity")
        return values

    def flags(self, name: str, array: np.ndarray) -> np.ndarray:
        values = self.numbers(name, array, 0, 1)[:, 0]
        _refuse_rows(name, (values != 0) & (values != 1), 0, "is neither 0 nor 1")
        return values == 1

    def observations(self, name: str, array: np.ndarray, start: int = 0) -> np.ndarray:
        """Flattened already, or as a discrete space gives them."""
        space = self._space
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and math.prod(array.shape[1:]) != self.size:
            values = self.numbers(name, array, start, math.prod(space.shape or ()))
            array = flatten(space, values.reshape(-1, *space.shape or ()))
        return self.numbers(name, array, start, self.size)

    def actions(self, name: str, array: np.ndarray, start: int = 0) -> np.ndarray:
        values = self.numbers(name, array, start, self._actions.value_size)
        outside = ~self._actions.allows(torch.from_numpy(values)).numpy()
        _refuse_rows(name, outside, start, f"lies outside {self._actions.space}: log the action as it was applied")
        return values


def _refuse_rows(name: str, bad: np.ndarray | np.bool_, start: int, problem: str) -> None:
    if bad.any():
        raise UserError(f"row {start + int(bad.argmax())} of {name} {problem}")


def _count_rows(arrays: Mapping[str, Any]) -> int:
    if missing := [name for name in _REQUIRED if name not in arrays]:
        raise UserError(f"it has no array named {' or '.join(missing)}; it needs {', '.join(_REQUIRED)}")
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf" or not array.shape or not array.shape[0]:
            raise UserError(f"{name} must be rows of numbers, not {array.dtype} of shape {array.shape}")
        if array.shape[0] != (count := arrays["observations"].shape[0]):
            raise UserError(f"{name} has {array.shape[0]} rows, and observations has {count}")
    return count


def _check_room(rows: int, buffer: ReplayBuffer) -> None:
    if rows > buffer.capacity:
        raise UserError(f"its {rows} rows do not fit in buffer.capacity={buffer.capacity}: raise that")


def _is_file(source: str) -> bool:
    path = Path(source).expanduser()
    if path.is_file() != (path.suffix.lower() in _SUFFIXES):
        raise UserError(f"a file's name must end in {', '.join(_SUFFIXES)}" if path.is_file() else "no such file")
    return path.is_file()


def _open_minari(source: str) -> Any:
    minari, path = require("minari", "datasets"), Path(source).expanduser()
    try:
        if path.is_dir():
            return minari.MinariDataset(path / "data" if (path / "data").is_dir() else path)
        return minari.load_dataset(source)
    except (OSError, ValueError, KeyError, AssertionError) as error:
        raise UserError(f"it is neither a file nor a Minari dataset on this machine ({error})") from error


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"dataset={source}: {error}") from error
