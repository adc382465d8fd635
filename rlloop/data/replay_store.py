"""A buffer's rows and frames on disk. They are only ever appended, so a save costs as much as is new."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlloop.data.append_log import AppendLog
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.frames import FrameBuffer, Frames
from rlloop.support.errors import UserError

_FIELDS = ("states", "actions", "rewards", "next_states")
_FLAGS = ("dones", "truncated", "_next_missing")
_SYNC_SECONDS = 1.0


class ReplayStore:
    def __init__(self, run: Path, buffer: ReplayBuffer, choices: int | None = None) -> None:
        """`choices` is the length of an action mask. With None, as before format 7, a row has no mask and no cost."""
        observed, width = buffer.states.shape[1], buffer.action_dim
        self._buffer, self._sizes = buffer, {"observed": observed, "width": width, "choices": choices}
        numbers = [(name, "<f4", (n,)) for name, n in zip(_FIELDS, (observed, width, 1, observed), strict=True)]
        self._choices = choices
        numbers += [] if choices is None else [("cost", "<f4", (1,)), ("blocked", "u1", (choices + -choices % 4,))]
        # `back` is the count of rows since the one before in the same episode, or 0.
        self._rows = AppendLog(run / "rows", [*numbers, ("back", "<u4"), ("flags", "u1", (4,))])
        self._album = _Album(run, buffer.frames) if isinstance(buffer, FrameBuffer) else None
        self._ledgers = [self._rows, *([self._album.append_log] if self._album else [])]
        self._tails: list[int] = []  # the rows that were open ends when the buffer was last copied
        self._failure: UserError | None = None

    def append(self, step: tuple, continues: bool) -> tuple:
        """Takes a row as `add_row` does, and gives it as stored. The death of the process cannot lose it."""
        if failure := self._failure:
            self._failure = None
            raise failure
        if self._album:
            before, after = self._album.frames.filed(np.stack([step[0], step[3]]))
            step = (before, *step[1:3], after, *step[4:])
            self._album.write()
        row = np.zeros(1, self._rows.record)
        for name, value in zip(_FIELDS, step, strict=False):
            row[name] = value
        row["flags"][0, :2], row["back"] = step[4:6], continues
        self._annotate(row, *step[6:])
        self._rows.write(row)
        return step

    def save(self) -> dict[str, Any]:
        """Puts all of the buffer's rows on the disk itself; gives what a checkpoint holds of it."""
        buffer, rows, frames = self._buffer, self._rows, self._album.save() if self._album else {}
        added, oldest, capacity = buffer._added, buffer._added - buffer.size, buffer.capacity
        if (start := max(rows.written, oldest)) < added:
            earlier = np.array([*(tail for tail in self._tails if tail >= oldest), *range(start, added)])
            after = buffer._successor[earlier % capacity].cpu().numpy() - 1
            gaps, back = (after - earlier) % capacity, np.zeros(added - start, np.uint32)
            linked = (after >= 0) & (earlier + gaps >= start)
            back[(earlier + gaps - start)[linked]] = gaps[linked]
            rows.written = start
            for first in range(start, added, rows.chunk):
                serials = np.arange(first, min(first + rows.chunk, added))
                rows.write(self._records(serials % capacity, back[serials - start]))
        self._tails = list(buffer._tails.values())
        rows.sync(added)
        return {"added": added, "size": buffer.size, "tails": dict(buffer._tails)} | self._sizes | frames

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """Inside it, a thread puts appended rows on the disk itself, so that the user's loop never waits for one."""
        stop = threading.Event()

        def work() -> None:
            while not stop.wait(_SYNC_SECONDS):
                try:
                    for append_log, end in reversed([(append_log, append_log.written) for append_log in self._ledgers]):
                        append_log.sync(end)  # frames before the rows that name them
                except UserError as error:
                    self._failure = error

        thread = threading.Thread(target=work, name="rlloop syncing", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def prune(self, state: dict[str, Any]) -> None:
        """Deletes the files whose rows had all been overwritten when the checkpoint with this `state` was saved."""
        self._rows.prune(state["added"] - state["size"])
        if self._album:
            self._album.append_log.prune(state["frames"][0])

    def load(self, state: dict[str, Any]) -> None:
        """Fills the empty buffer as it was at the checkpoint with this `state`."""
        buffer, added = self._buffer, state["added"]
        serial = oldest = added - state["size"]
        capacity = buffer.capacity
        for rows in self._rows.load(oldest, added):
            serials = np.arange(serial, serial + len(rows))
            columns = [*(rows[name] for name in _FIELDS), *np.split(rows["flags"][:, :3], 3, 1)]
            for name, column in zip((*_FIELDS, *_FLAGS), columns, strict=True):
                stored = getattr(buffer, name)
                stored[serials % capacity] = torch.tensor(np.ascontiguousarray(column)).to(stored)
            buffer._annotate(serials % capacity, *self._annotations(rows))
            linked = (rows["back"] > 0) & (serials - rows["back"] >= oldest)
            successors = torch.from_numpy(serials[linked] % capacity + 1).to(buffer.device)
            buffer._successor[(serials - rows["back"])[linked] % capacity] = successors
            serial += len(rows)
        buffer._added, buffer._tails = added, dict(state["tails"])
        buffer.size, buffer.pointer = state["size"], added % capacity
        # An episode may have been cut off after its last row was written.
        cut = (buffer._successor[: buffer.size] == 0) & (buffer.dones[: buffer.size, 0] == 0)
        cut[[tail % capacity for tail in buffer._tails.values() if tail >= oldest]] = False
        buffer.truncated[: buffer.size, 0] |= cut
        self._tails = list(buffer._tails.values())
        if self._album:
            self._album.load(*state["frames"])

    def later(self) -> Iterator[tuple[tuple, bool]]:
        """What each `append` since the checkpoint gave, and whether it continues an episode."""
        if self._album:
            self._album.load_later()
        for row in self._rows.later():
            if self._album and not self._album.holds(row["states"], row["next_states"]):  # a power cut took them
                self._rows.written -= 1
                return
            cost, blocked = self._annotations(row)
            cost = None if cost is None or np.isnan(cost) else float(cost)
            numbers = (row["states"], row["actions"], float(row["rewards"][0]), row["next_states"])
            yield (*numbers, *map(bool, row["flags"][:2]), cost, blocked), bool(row["back"])

    def cut(self) -> None:
        for append_log in self._ledgers:
            append_log.cut()

    def close(self) -> None:
        for append_log in self._ledgers:
            append_log.close()

    def _records(self, places: np.ndarray, back: np.ndarray) -> np.ndarray:
        buffer, rows = self._buffer, np.zeros(len(places), self._rows.record)
        for name in _FIELDS:
            rows[name] = getattr(buffer, name)[places].cpu().numpy()
        rows["flags"][:, :3] = np.hstack([getattr(buffer, name)[places].cpu().numpy() for name in _FLAGS])
        rows["back"] = back
        self._annotate(rows, *buffer._annotations(places))
        return rows

    def _annotate(self, rows: np.ndarray, costs: Any = None, blocked: Any = None) -> None:
        if self._choices is not None:
            rows["cost"][:, 0] = np.nan if costs is None else costs
            rows["blocked"][:, : self._choices] = 0 if blocked is None else blocked

    def _annotations(self, rows: Any) -> tuple[Any, Any]:
        return (None, None) if self._choices is None else (rows["cost"][..., 0], rows["blocked"][..., : self._choices])


class _Album:
    def __init__(self, run: Path, frames: Frames) -> None:
        self.frames, self._size = frames, frames.columns.pixels * frames.columns.depth
        self.append_log = AppendLog(run / "frames", [("pixels", "u1", (self._size + -self._size % 4,))])

    def write(self) -> None:
        append_log, frames = self.append_log, self.frames
        with frames.lock:
            append_log.written = max(append_log.written, frames.oldest)
            while serials := range(append_log.written, frames.count)[: append_log.chunk]:
                records = np.zeros(len(serials), append_log.record)
                records["pixels"][:, : self._size] = frames.stored(serials)
                append_log.write(records)

    def save(self) -> dict[str, list[int]]:
        self.write()
        self.append_log.sync(count := self.append_log.written)
        return {"frames": [self.frames.oldest, count]}

    def load(self, oldest: int, count: int) -> None:
        self.frames.oldest = self.frames.count = oldest
        for records in self.append_log.load(oldest, count):
            for pixels in records["pixels"]:
                self.frames.append(pixels[: self._size].tobytes())

    def load_later(self) -> None:
        for record in self.append_log.later():
            self.frames.append(record["pixels"][: self._size].tobytes())

    def holds(self, *rows: np.ndarray) -> bool:
        return int(self.frames.serials(torch.tensor([row[-1] for row in rows])).max()) < self.frames.count
