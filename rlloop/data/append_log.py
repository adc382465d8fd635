"""Records of one size on disk, each with a checksum. They are only ever appended.

A record's serial number is the count of those before it. N.bin holds a fixed number of them, from serial N on.
"""

import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rlloop.run.files import keep_copy, sync_folder, writing
from rlloop.support.errors import UserError

_FILE_BYTES, _CHUNK_BYTES = 2**25, 2**22


class AppendLog:
    def __init__(self, folder: Path, fields: list[tuple]) -> None:
        """`fields` are NumPy's, and come to a whole number of 32-bit words."""
        self._folder, self.record = folder, np.dtype([*fields, ("check", "<u4")])
        self._per_file, self.chunk = (max(1, size // self.record.itemsize) for size in (_FILE_BYTES, _CHUNK_BYTES))
        self._factors = np.arange(self.record.itemsize // 4 - 1, dtype=np.uint32) * np.uint32(0x9E3779B2) + np.uint32(1)
        self.written = self._synced = 0
        self._open: tuple[Path, BinaryIO] | None = None
        self._syncing = threading.Lock()

    def write(self, records: np.ndarray) -> None:
        """Once this returns, the death of the process cannot lose them."""
        records["check"] = self._checks(records, self.written)
        while len(records):
            path, place = self._path(self.written), self.written % self._per_file
            count = min(len(records), self._per_file - place)
            with writing(path):
                if self._open is None or self._open[0] != path:
                    self.close()
                    path.parent.mkdir(exist_ok=True)
                    path.touch()
                    self._open = path, path.open("r+b", buffering=0)
                file, data = self._open[1], memoryview(records[:count].tobytes())
                file.seek(place * self.record.itemsize)
                while data:
                    data = data[file.write(data) :]
            self.written, records = self.written + count, records[count:]

    def sync(self, end: int) -> None:
        """Puts the records before serial `end` on the disk itself."""
        with self._syncing:
            if end <= self._synced:
                return
            paths = {self._path(serial) for serial in (*range(self._synced, end, self._per_file), end - 1)}
            for path in filter(Path.exists, paths):
                with writing(path), path.open("r+b") as file:
                    os.fsync(file.fileno())
            if len(paths) > 1 or not self._synced % self._per_file:  # a new file's name must reach the disk too
                sync_folder(self._folder)
                sync_folder(self._folder.parent)
            self._synced = end

    def load(self, serial: int, end: int) -> Iterator[np.ndarray]:
        """Chunks of the records from `serial` up to `end`, which is where it then goes on."""
        for records in self._read(serial, end):
            yield records
            serial += len(records)
        if serial < end:
            name = self._folder.name
            raise UserError(f"{self._path(serial)} is missing, cut short or damaged: a run needs its {name} folder")
        self.written = self._synced = end

    def later(self) -> Iterator[np.void]:
        """Each whole record after those loaded. One that a kill cut short was never promised."""
        for records in self._read(self.written, 2**62):
            for record in records:
                self.written += 1
                yield record

    def prune(self, oldest: int) -> None:
        """Deletes the files that hold nothing from serial `oldest` on."""
        for first, path in self._files():
            if first + self._per_file <= oldest:
                with writing(path), self._syncing:
                    path.unlink()

    def cut(self) -> None:
        """Sets aside whatever follows what has been loaded. A file that loses a whole record is copied first."""
        for first, path in self._files():
            with writing(path):
                kept = max(self.written - first, 0) * self.record.itemsize
                if (extra := path.stat().st_size - kept) >= self.record.itemsize:
                    lost = f"{path} has {self._folder.name} that this run cannot go on from"
                    warnings.warn(f"{lost}; it is kept as {keep_copy(path).name}", stacklevel=1)
                if extra > 0:
                    os.truncate(path, kept)

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None

    def _read(self, serial: int, end: int) -> Iterator[np.ndarray]:
        """Up to `end`, or up to the first record that is not whole."""
        while serial < end and (path := self._path(serial)).is_file():
            place = serial % self._per_file
            count = min(end - serial, self._per_file - place, self.chunk)
            records = np.fromfile(path, self.record, count, offset=place * self.record.itemsize)
            whole = int((records["check"] == self._checks(records, serial)).cumprod().sum())
            yield records[:whole]
            if whole < count:
                return
            serial += count

    def _checks(self, records: np.ndarray, serial: int) -> np.ndarray:
        """Each factor is odd, so any change to one word changes the sum. Zeros and misplaced records fail too."""
        words = records.view("<u4").reshape(len(records), len(self._factors) + 1)[:, :-1]
        return words @ self._factors + np.arange(serial + 1, serial + 1 + len(records)).astype(np.uint32)

    def _path(self, serial: int) -> Path:
        return self._folder / f"{serial - serial % self._per_file:012d}.bin"

    def _files(self) -> list[tuple[int, Path]]:
        return [(int(path.stem), path) for path in self._folder.glob("[0-9]" * 12 + ".bin")]
