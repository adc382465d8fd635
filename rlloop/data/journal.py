"""A buffer's rows on disk. They are only ever appended, so a save costs as much as is new.

A row's serial number is the count of rows before it. rows/N.bin holds a fixed number of them, from serial N on.
"""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from rlloop.data.buffer import ReplayBuffer
from rlloop.run.files import keep_copy, writing
from rlloop.support.errors import UserError

FOLDER = "rows"
_FILE_BYTES, _CHUNK_BYTES = 2**25, 2**22
_FIELDS = ("states", "actions", "rewards", "next_states")
_FLAGS = ("dones", "truncated", "_next_missing")


class Journal:
    def __init__(self, run: Path, observed: int, width: int) -> None:
        self._folder, self._sizes = run / FOLDER, {"observed": observed, "width": width}
        numbers = [(name, "<f4", (n,)) for name, n in zip(_FIELDS, (observed, width, 1, observed), strict=True)]
        # `back` is the count of rows since the one before in the same episode, or 0.
        self._row = np.dtype([*numbers, ("back", "<u4"), ("flags", "u1", (4,)), ("check", "<u4")])
        self._per_file, self._chunk = (max(1, size // self._row.itemsize) for size in (_FILE_BYTES, _CHUNK_BYTES))
        self._factors = np.arange(self._row.itemsize // 4 - 1, dtype=np.uint32) * np.uint32(0x9E3779B2) + np.uint32(1)
        self.written = self._synced = 0
        self._tails: list[int] = []  # the rows that were open ends when the buffer was last copied
        self._open: tuple[Path, BinaryIO] | None = None

    def append(self, step: tuple, continues: bool) -> None:
        """One row, as `ReplayBuffer.add` takes it. Once this returns, the death of the process cannot lose it."""
        row = np.zeros(1, self._row)
        for name, value in zip(_FIELDS, step, strict=False):
            row[name] = value
        row["flags"][0, :2], row["back"] = step[4:], continues
        self._write(row)

    def save(self, buffer: ReplayBuffer) -> dict[str, Any]:
        """Puts all of the buffer's rows on the disk itself; gives what a checkpoint holds of it."""
        added, oldest, capacity = buffer._added, buffer._added - buffer.size, buffer.capacity
        if (start := max(self.written, oldest)) < added:
            earlier = np.array([*(tail for tail in self._tails if tail >= oldest), *range(start, added)])
            after = buffer._successor[earlier % capacity].cpu().numpy() - 1
            gaps, back = (after - earlier) % capacity, np.zeros(added - start, np.uint32)
            linked = (after >= 0) & (earlier + gaps >= start)
            back[(earlier + gaps - start)[linked]] = gaps[linked]
            self.written = start
            for first in range(start, added, self._chunk):
                serials = np.arange(first, min(first + self._chunk, added))
                self._write(self._rows_of(buffer, serials % capacity, back[serials - start]))
        self._tails = list(buffer._tails.values())
        for path in {self._path(serial) for serial in (*range(self._synced, added, self._per_file), added - 1)}:
            if added and path.exists():
                with writing(path), path.open("r+b") as file:
                    os.fsync(file.fileno())
        self._synced = added
        return {"added": added, "size": buffer.size, "tails": dict(buffer._tails)} | self._sizes

    def prune(self, state: dict[str, Any]) -> None:
        """Deletes the files whose rows had all been overwritten when the checkpoint with this `state` was saved."""
        for first, path in self._files():
            if first + self._per_file <= state["added"] - state["size"]:
                with writing(path):
                    path.unlink()

    def load(self, buffer: ReplayBuffer, state: dict[str, Any]) -> None:
        """Fills an empty buffer as it was at the checkpoint with this `state`."""
        added, serial, capacity = state["added"], state["added"] - state["size"], buffer.capacity
        oldest = serial
        for rows in self._read(serial, added):
            serials = np.arange(serial, serial + len(rows))
            columns = [*(rows[name] for name in _FIELDS), *np.split(rows["flags"][:, :3], 3, 1)]
            for name, column in zip((*_FIELDS, *_FLAGS), columns, strict=True):
                stored = getattr(buffer, name)
                stored[serials % capacity] = torch.tensor(np.ascontiguousarray(column)).to(stored)
            linked = (rows["back"] > 0) & (serials - rows["back"] >= oldest)
            successors = torch.from_numpy(serials[linked] % capacity + 1).to(buffer.device)
            buffer._successor[(serials - rows["back"])[linked] % capacity] = successors
            serial += len(rows)
        if serial < added:
            raise UserError(f"{self._path(serial)} is missing, cut short or damaged: a run needs its {FOLDER} folder")
        buffer._added, buffer._tails = added, dict(state["tails"])
        buffer.size, buffer.pointer = state["size"], added % capacity
        # An episode may have been cut off after its last row was written.
        cut = (buffer._successor[: buffer.size] == 0) & (buffer.dones[: buffer.size, 0] == 0)
        cut[[tail % capacity for tail in buffer._tails.values() if tail >= oldest]] = False
        buffer.truncated[: buffer.size, 0] |= cut
        self.written, self._synced, self._tails = added, added, list(buffer._tails.values())

    def later(self) -> Iterator[tuple[tuple, bool]]:
        """The arguments of each `append` since the checkpoint. A row that a kill cut short was never promised."""
        for rows in self._read(self.written, 2**62):
            for row in rows:
                self.written += 1
                numbers = (row["states"], row["actions"], float(row["rewards"][0]), row["next_states"])
                yield (*numbers, *map(bool, row["flags"][:2])), bool(row["back"])

    def cut(self) -> None:
        """Sets aside whatever follows the rows that have been loaded. A file that loses a whole row is copied first."""
        for first, path in self._files():
            with writing(path):
                kept = max(self.written - first, 0) * self._row.itemsize
                if (extra := path.stat().st_size - kept) >= self._row.itemsize:
                    message = f"{path} has rows that this run cannot go on from; it is kept as {keep_copy(path).name}"
                    warnings.warn(message, stacklevel=1)
                if extra > 0:
                    os.truncate(path, kept)

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None

    def _rows_of(self, buffer: ReplayBuffer, places: np.ndarray, back: np.ndarray) -> np.ndarray:
        rows = np.zeros(len(places), self._row)
        for name in _FIELDS:
            rows[name] = getattr(buffer, name)[places].cpu().numpy()
        rows["flags"][:, :3] = np.hstack([getattr(buffer, name)[places].cpu().numpy() for name in _FLAGS])
        rows["back"] = back
        return rows

    def _write(self, rows: np.ndarray) -> None:
        rows["check"] = self._checks(rows, self.written)
        while len(rows):
            path, place = self._path(self.written), self.written % self._per_file
            count = min(len(rows), self._per_file - place)
            with writing(path):
                if self._open is None or self._open[0] != path:
                    self.close()
                    path.parent.mkdir(exist_ok=True)
                    path.touch()
                    self._open = path, path.open("r+b", buffering=0)
                file, data = self._open[1], memoryview(rows[:count].tobytes())
                file.seek(place * self._row.itemsize)
                while data:
                    data = data[file.write(data) :]
            self.written, rows = self.written + count, rows[count:]

    def _read(self, serial: int, end: int) -> Iterator[np.ndarray]:
        """Chunks of the rows from `serial` up to `end`, or up to the first that is not whole."""
        while serial < end and (path := self._path(serial)).is_file():
            place = serial % self._per_file
            count = min(end - serial, self._per_file - place, self._chunk)
            rows = np.fromfile(path, self._row, count, offset=place * self._row.itemsize)
            whole = int((rows["check"] == self._checks(rows, serial)).cumprod().sum())
            yield rows[:whole]
            if whole < count:
                return
            serial += count

    def _checks(self, rows: np.ndarray, serial: int) -> np.ndarray:
        """Each factor is odd, so any change to one word changes the sum. Zeros and misplaced rows fail too."""
        words = rows.view("<u4").reshape(len(rows), len(self._factors) + 1)[:, :-1]
        return words @ self._factors + np.arange(serial + 1, serial + 1 + len(rows)).astype(np.uint32)

    def _path(self, serial: int) -> Path:
        return self._folder / f"{serial - serial % self._per_file:012d}.bin"

    def _files(self) -> list[tuple[int, Path]]:
        return [(int(path.stem), path) for path in self._folder.glob("[0-9]" * 12 + ".bin")]
