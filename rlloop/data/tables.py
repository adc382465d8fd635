"""A table of signals as transitions. A row holds a reading, and the action applied from then until the next row."""

import glob
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rlloop.data import cells
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.checks import Checks
from rlloop.data.columns import SUFFIXES, read_columns
from rlloop.data.datasets import Dataset, Reward, check_room, digest_of
from rlloop.support.errors import UserError

_UNEVEN = 0.5  # a step that differs from the usual one by more than this share of it is a gap
_FEWEST = 20  # steps that make a log


@dataclass
class Signals:
    """With a table these are column names. With an env, the lists hold positions or keys of the observation."""

    outputs: list[int | str]
    setpoints: list[int | str]
    disturbances: list[int | str]
    actions: list[int | str]
    time: str | None
    reward: str | None
    episode: str | None
    terminated: str | None

    @property
    def observed(self) -> list[str]:
        return [str(name) for name in (*self.outputs, *self.setpoints, *self.disturbances)]


class Log(NamedTuple):
    """The readable rows of all files."""

    obs: np.ndarray  # [N,O]
    actions: np.ndarray  # [N,V]
    rewards: np.ndarray  # [N]
    ends: np.ndarray  # [N] bool
    ages: np.ndarray  # [N] earlier rows in the same segment
    numbers: np.ndarray  # [N] of the rows under the header, from 1
    total: int  # rows read, the others included
    sample_time: float | None


def is_table(sources: Sequence[str]) -> bool:
    return any(Path(source).suffix.lower() in SUFFIXES for source in sources)


class Table(Dataset):
    def __init__(self, sources: Sequence[str], signals: Signals) -> None:
        """Each source is a file or a glob."""
        super().__init__(sources[0])
        self.name, self.signals = ",".join(sources), signals
        self.paths = [Path(source).expanduser().absolute() for source in sources]

    def at(self, sources: list[str]) -> "Table":
        return Table(sources, self.signals)

    @cached_property
    def log(self) -> Log:
        signals = self.signals
        with self._naming():
            if not (signals.outputs and signals.actions):
                raise UserError("a table needs its columns named: signals.outputs=[...] signals.actions=[...]")
            observed, moved = signals.observed, list(map(str, signals.actions))
            numeric = [*observed, *moved, *filter(None, (signals.reward, signals.terminated))]
            if len({name.strip() for name in numeric}) < len(numeric):
                raise UserError("a column has two roles in signals.*")
            files = [self._read(path, numeric) for path in self._files()]
            table, times, episodes, numbers = (np.concatenate(part) for part in zip(*files, strict=True))
            readable = np.isfinite(table).all(1) & np.isfinite(times)
            ends = table[:, -1] > 0 if signals.terminated else np.zeros(len(table), bool)
            joined = readable[:-1] & readable[1:] & ~ends[:-1] & (episodes[:-1] == episodes[1:])
            joined &= np.abs(np.diff(numbers)) == 1
            steps = np.diff(times)
            usual = float(np.median(steps[joined])) if joined.any() else 1.0
            if usual <= 0:
                raise UserError(
                    f"most rows repeat the {signals.time} of the one before: save it to the second or finer"
                )
            joined &= np.abs(steps - usual) <= _UNEVEN * usual
            if joined.sum() < _FEWEST:
                raise UserError(f"only {joined.sum()} of its rows follow a readable one, and it needs {_FEWEST}")
            places = np.arange(len(table))
            ages = places - np.maximum.accumulate(np.where(np.append(False, joined), 0, places))
            obs, actions, rest = np.split(table[readable], [len(observed), len(observed) + len(moved)], 1)
            if (still := np.ptp(actions, axis=0) == 0).any():
                raise UserError(f"{moved[still.argmax()]} never moves, so the log cannot show what it does")
        rewards = rest[:, 0] if signals.reward else np.zeros(len(obs))
        kept = (ends[readable], ages[readable], numbers[readable])
        return Log(obs, actions, rewards, *kept, len(table), usual if signals.time else None)

    def spaces(self) -> tuple[Space, Space | None, int]:
        obs, actions = self.log.obs, self.log.actions.astype(np.float32)
        return spaces.Box(-np.inf, np.inf, obs.shape[1:]), spaces.Box(actions.min(0), actions.max(0)), actions.shape[1]

    def count(self) -> int:
        return len(self.log.obs)

    def digest(self) -> str | None:
        try:
            return digest_of(self._files())
        except UserError:
            return None

    def counts(self) -> dict[str, int]:
        log = self.log
        used = self._stepping() | (log.ages > 0)
        segments = int((used & (log.ages == 0)).sum())
        return {"rows_used": int(used.sum()), "rows_dropped": log.total - int(used.sum()), "segments": segments}

    def fill(
        self, buffer: ReplayBuffer, observation_space: Space, action_space: Space, reward: Reward | None = None
    ) -> None:
        log, checks, kept = self.log, Checks(observation_space, action_space), self._stepping()
        with self._naming():
            check_room(int(kept.sum()), buffer)
            obs = checks.observations("the signals", log.obs)
            if (row := checks.first_outside(log.actions)) is not None:
                where = f"{log.actions[row].tolist()} in row {log.numbers[row]} under the header"
                raise UserError(f"the action {where} lies outside {action_space}")
            after = np.where(log.ends[:, None], obs, np.roll(obs, -1, 0))
            cut = ~log.ends & ~np.append(kept[1:], False)
            columns = (obs, checks.actions("the actions", log.actions), log.rewards, after, log.ends, cut)
            buffer._extend(*(column[kept] for column in columns), next_missing=log.ends[kept])
        counts = self.counts()
        told = f"{counts['rows_dropped']:,} row(s) are left out, and the rest fall in {counts['segments']:,} segment(s)"
        expected = len(self._files()) if not (self.signals.episode or self.signals.terminated) else counts["segments"]
        for doubt in [*checks.doubts, *[told] * (counts["rows_dropped"] > 0 or counts["segments"] > expected)]:
            warnings.warn(f"dataset={self.name}: {doubt}", stacklevel=2)

    def _stepping(self) -> np.ndarray:
        """Which rows make a transition."""
        return np.append(self.log.ages[1:] > 0, False) | self.log.ends

    def _files(self) -> list[Path]:
        files: list[Path] = []
        for source in self.paths:
            found = [source] if source.is_file() else sorted(map(Path, glob.glob(str(source), recursive=True)))
            if not found or any(path.suffix.lower() not in SUFFIXES for path in found):
                raise UserError(f"there is no table at {source}: its name must end in {', '.join(SUFFIXES)}")
            files += found
        return list(dict.fromkeys(files))

    def _read(self, path: Path, numeric: list[str]) -> tuple[np.ndarray, ...]:
        """One file's numbers[N,C], times, episodes and row numbers, oldest first."""
        time, episode = self.signals.time, self.signals.episode
        text = read_columns(path, [*numeric, *filter(None, (time, episode))])
        columns = cells.numbers({name: text[name] for name in numeric})
        for name, column in columns.items():
            if np.isnan(column).all():
                raise UserError(
                    f"{name} holds no number in {path.name}" + "".join(f", but {c!r}" for c in text[name][:1])
                )
        numbers = np.arange(1, len(text[numeric[0]]) + 1)
        times = cells.times(time, text[time]) if time else numbers.astype(float)
        episodes = np.array([f"{path}:{cell}" for cell in text[episode]] if episode else [str(path)])
        codes = np.resize(np.array([hash(label) for label in episodes]), len(numbers))
        order = -1 if (np.diff(times) < 0).sum() > (np.diff(times) > 0).sum() else 1  # newest first
        return tuple(x[::order] for x in (np.column_stack(list(columns.values())), times, codes, numbers))
