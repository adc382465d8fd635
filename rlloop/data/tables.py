"""A table of signals as transitions. A row holds a reading, and the action applied from then until the next row."""

import glob
import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rlloop.data import cells, times
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.changes import resampled
from rlloop.data.checks import Checks
from rlloop.data.columns import SUFFIXES, read_columns
from rlloop.data.datasets import Dataset, Reward, check_room, digest_of
from rlloop.data.outliers import CAUSES, OUT_OF_RANGE, UNREAD, error_codes, screen
from rlloop.data.regression import actions_are_late, ages_of, runs
from rlloop.data.signals import Signals
from rlloop.support.errors import UserError

_FEWEST = 20  # steps that make a log
_NAMED, _LISTED = 5, 1000  # stretches of rows left out that a warning names, and that the report does


class Log(NamedTuple):
    """The usable rows of all files."""

    obs: np.ndarray  # [N,O]
    actions: np.ndarray  # [N,V]
    rewards: np.ndarray  # [N]
    ends: np.ndarray  # [N] bool
    ages: np.ndarray  # [N] earlier rows in the same segment
    measured: np.ndarray  # [N] false where an output is interpolated, to serve as the past of later rows
    numbers: np.ndarray  # [N] of the rows under the header, from 1
    total: int  # rows read, the others included
    sample_time: float | None
    left_out: list[dict[str, Any]]  # stretches with a bad cell
    read: np.ndarray  # [N,Y] as `measured`, for each output
    intervals: np.ndarray  # [Y] the usual rows between two readings of each

    @property
    def known(self) -> np.ndarray:
        """[N]: whether the step to the next row was measured at both ends."""
        return np.append((self.ages[1:] > 0) & self.measured[1:] & self.measured[:-1], False)

    def at_readings(self) -> "Log":
        """At the pace of the output that is measured least often, with the actions' means between its readings."""
        if self.intervals.max() == 1:
            return self
        rows = np.flatnonzero(self.read[:, self.intervals.argmax()])
        actions = np.add.reduceat(self.actions, rows) / np.diff(rows, append=len(self.obs))[:, None]
        slow = self._replace(
            **{name: getattr(self, name)[rows] for name in ("obs", "rewards", "ends", "numbers", "read")}
        )
        ages = ages_of(np.diff(self.ages[rows]) == np.diff(rows))
        return slow._replace(actions=actions, ages=ages, measured=ages >= 0, intervals=self.intervals * 0 + 1)

    def unwrapped(self, signals: Signals) -> np.ndarray:
        """The observations[N,O], with no jump where a reading wraps."""
        obs = self.obs.copy()
        for i, period in signals.by_column("periods", signals.observed).items():
            obs[:, i] = np.unwrap(obs[:, i], period=period)
        return obs


class _Rows(NamedTuple):
    values: np.ndarray  # [N,C]
    times: np.ndarray  # [N]
    episodes: np.ndarray  # [N] a code for each label
    files: np.ndarray  # [N] places in the list of files
    numbers: np.ndarray  # [N]

    def only(self, rows: np.ndarray) -> "_Rows":
        return _Rows(*(column[rows] for column in self))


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
            numeric = [
                *signals.observed,
                *map(str, signals.actions),
                *filter(None, (signals.reward, signals.terminated)),
            ]
            if len({name.strip() for name in numeric}) < len(numeric):
                raise UserError("a column has two roles in signals.*")
            files = [self._read(path, i, numeric) for i, path in enumerate(self._files())]
            rows = _Rows(*map(np.concatenate, zip(*files, strict=True)))
            return self._screened(_once(rows) if signals.clock else rows, numeric)

    def _screened(self, rows: _Rows, names: list[str]) -> Log:
        signals, table, observed = self.signals, rows.values, len(self.signals.observed)
        width, clock = observed + len(signals.actions), " and ".join(signals.clock)
        ends = table[:, -1] > 0 if signals.terminated else np.zeros(len(table), bool)
        follows = ~ends[:-1] & (np.diff(rows.episodes) == 0) & (np.diff(rows.files) == 0)
        usual, joined = times.sample_time(clock, np.where(follows, np.diff(rows.times), np.nan))
        if 2 * joined.sum() < follows.sum():
            raise UserError(f"most steps of {clock} are not near one length: export it at a fixed sample time")
        causes = np.isnan(table) * np.uint8(UNREAD)
        causes[:, :width] = screen(table[:, :width], joined, signals)
        if signals.reward:
            causes[error_codes(table[:, width]) & ~ends, width] = OUT_OF_RANGE
        measured = ~causes.any(1) & np.isfinite(rows.times)
        read, timed = causes[:, : len(signals.outputs)] == 0, np.isfinite(rows.times)
        intervals = np.array([_interval(column != UNREAD) for column in causes.T[: read.shape[1]]])
        filled = self._interpolate(table, causes, timed, joined, intervals)
        causes[:, : read.shape[1]][filled & (intervals > 1) & (causes[:, : read.shape[1]] == UNREAD)] = (
            0  # none was due
        )
        sound, fewest = ~causes.any(1) & timed, _FEWEST * intervals.max()
        if (count := (joined & sound[:-1] & sound[1:]).sum()) < max(fewest, joined.sum() / 10):
            worst = int((causes > 0).sum(0).argmax())
            bad = causes[causes[:, worst] > 0, worst]
            why = f": {names[worst]} {CAUSES[np.bincount(bad).argmax()]} in {len(bad):,} rows" if len(bad) else ""
            raise UserError(f"only {count} of its rows follow a readable one, and it needs {fewest}, and a tenth{why}")
        usable = (read | filled).all(1) & ~causes[:, read.shape[1] :].any(1) & timed
        joined &= usable[:-1] & usable[1:]
        obs, actions, rest = np.split(table[usable], [observed, width], 1)
        if (still := np.ptp(actions, axis=0) == 0).any():
            raise UserError(f"{signals.actions[still.argmax()]} never moves, so the log cannot show what it does")
        rewards = rest[:, 0] if signals.reward else np.zeros(len(obs))
        kept = (x[usable] for x in (ends, ages_of(joined), measured, rows.numbers))
        left_out = self._stretches(rows, np.column_stack([causes, np.isnan(rows.times) * UNREAD]), [*names, clock])
        log = Log(
            obs,
            actions,
            rewards,
            *kept,
            len(table),
            usual if signals.clock else None,
            left_out,
            read[usable],
            intervals,
        )  # type: ignore[call-arg]
        if actions_are_late(log.unwrapped(signals), actions, log.known):
            raise UserError("its actions are a row late: a row must hold the action that came after its reading")
        return log

    def _interpolate(
        self, table: np.ndarray, causes: np.ndarray, timed: np.ndarray, joined: np.ndarray, intervals: np.ndarray
    ) -> np.ndarray:
        """Fills short gaps in the outputs, so that the rows after them keep their past. Gives the cells[N,Y] filled."""
        signals, count = self.signals, len(intervals)
        filled, inside = np.zeros((len(table), count), bool), np.pad(joined, 1)
        sound, periods = timed & ~causes[:, count:].any(1), signals.by_column("periods", signals.observed)
        for i, interval in enumerate(() if signals.reward else intervals):  # a reward may be made of the bad reading
            longest, good = ((signals.max_missing or 0) + 1) * interval - 1, np.flatnonzero(causes[:, i] == 0)
            for start, end in runs(causes[:, i] > 0):
                filled[start:end, i] = (
                    end - start <= longest and inside[start : end + 1].all() and sound[start:end].all()
                )
            if len(wanted := np.flatnonzero(filled[:, i])):
                values = np.unwrap(table[good, i], period=periods[i]) if i in periods else table[good, i]
                between = np.interp(wanted, good, values)
                table[wanted, i] = between % periods[i] if i in periods else between
        return filled

    def _stretches(self, rows: _Rows, causes: np.ndarray, names: list[str]) -> list[dict[str, Any]]:
        files = self._files()
        found = [
            (start, end - 1, name, CAUSES[cause])
            for column, name in zip(causes.T, names, strict=True)
            for cause in np.unique(column[column > 0])
            for start, end in runs(column == cause)[:_LISTED]
        ]
        return [
            {"file": files[rows.files[first]].name, "rows": sorted(rows.numbers[[first, last]].tolist())}
            | {"column": name, "cause": cause}
            for first, last, name, cause in sorted(found)[:_LISTED]
        ]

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

    def counts(self) -> dict[str, Any]:
        log = self.log
        known = log.known if log.intervals.max() == 1 else np.append(log.ages[1:] > 0, False)
        follows = np.append(False, known[:-1])
        used = known | log.ends | follows
        counts = {"rows_used": used.sum(), "rows_dropped": log.total - used.sum(), "segments": (used & ~follows).sum()}
        return {name: int(count) for name, count in counts.items()} | {"left_out": log.left_out}

    def fill(
        self, buffer: ReplayBuffer, observation_space: Space, action_space: Space, reward: Reward | None = None
    ) -> None:
        log, checks = self.log, Checks(observation_space, action_space)
        kept = np.append(log.ages[1:] > 0, False) | log.ends
        with self._naming():
            check_room(int(kept.sum()), buffer)
            obs = checks.observations("the signals", log.obs)
            if (row := checks.first_outside(log.actions)) is not None:
                where = f"{log.actions[row].tolist()} in row {log.numbers[row]} under the header"
                raise UserError(f"the action {where} lies outside {action_space}")
            after = np.where(log.ends[:, None], obs, np.roll(obs, -1, 0))
            cut = ~log.ends & ~np.append(kept[1:], False)
            columns = (obs, checks.actions("the actions", log.actions), log.rewards, after, log.ends, cut)
            buffer._extend(*(column[kept] for column in columns), next_missing=~log.known[kept])
        counts, files = self.counts(), len(self._files())
        told = f"{counts['rows_dropped']:,} row(s) are left out, and the rest fall in {counts['segments']:,} segment(s)"
        for one in log.left_out[:_NAMED]:
            where = " to ".join(map(str, dict.fromkeys(one["rows"]))) + f" of {one['file']}" * (files > 1)
            told += f"; {one['column']} {one['cause']} in row {where}"
        expected = files if not (self.signals.episode or self.signals.terminated) else counts["segments"]
        if counts["rows_dropped"] or counts["segments"] > expected:
            more = "; fit.json lists more" * (len(log.left_out) > _NAMED)
            warnings.warn(f"dataset={self.name}: {told}{more}", stacklevel=2)

    def _files(self) -> list[Path]:
        files: list[Path] = []
        for source in self.paths:
            found = [source] if source.is_file() else sorted(map(Path, glob.glob(str(source), recursive=True)))
            if not found or any(path.suffix.lower() not in SUFFIXES for path in found):
                raise UserError(f"there is no table at {source}: its name must end in {', '.join(SUFFIXES)}")
            files += found
        return list(dict.fromkeys(files))

    def _read(self, path: Path, place: int, numeric: list[str]) -> _Rows:
        """Oldest first."""
        signals, episode = self.signals, self.signals.episode
        if signals.tag is not None and signals.value is not None:
            if episode:
                raise UserError("signals.episode does not work with signals.tag: give each episode its own file")
            text = read_columns(path, [signals.tag, signals.value, *signals.clock])
            values, clock, numbers = resampled(
                text, times.seconds(signals.clock, text), signals.tag, signals.value, numeric
            )
        else:
            text = read_columns(path, [*numeric, *signals.clock, *filter(None, [episode])])
            values = np.column_stack([cells.numbers(name, text.cells[name], text) for name in numeric])
            numbers = clock = np.arange(1, len(values) + 1)
        for name in np.compress(np.isnan(values).all(0), numeric):
            shown = "".join(f", but {cell!r}" for cell in text.cells.get(name, [])[:1])
            raise UserError(f"{name} holds no number in {path.name}{shown}")
        if signals.clock and signals.tag is None:
            clock = times.seconds(signals.clock, text)
        labels = [hash(cell.strip()) for cell in text.cells[episode]] if episode else np.zeros(len(values), int)
        rows = _Rows(values, clock.astype(float), np.array(labels), np.full(len(values), place), numbers)
        back, forth = (np.diff(clock) < 0).sum(), (np.diff(clock) > 0).sum()
        if min(back, forth) > len(clock) / 10:  # sorted by something else
            return rows.only(np.lexsort((clock, rows.episodes)))
        return rows.only(np.arange(len(clock))[:: -1 if back > forth else 1])


def _interval(read: np.ndarray) -> int:
    """read[N] -> the median rows between two readings."""
    return int(np.median(np.diff(np.flatnonzero(read)))) if read.sum() > 1 else 1


def _once(rows: _Rows) -> _Rows:
    """Less the exact repeats that overlapping exports leave. Rows that only share a stamp stay."""
    stamps = np.column_stack([rows.times, np.unique(rows.episodes, return_inverse=True)[1]])
    if len(np.unique(rows.times)) == len(rows.times):
        return rows
    first = np.unique(np.column_stack([stamps, np.nan_to_num(rows.values, nan=np.inf)]), axis=0, return_index=True)[1]
    repeats, shared = len(stamps) - len(first), len(stamps) - len(np.unique(stamps, axis=0))
    return rows.only(np.sort(first)) if 2 * repeats > shared else rows
