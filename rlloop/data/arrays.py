"""The arrays of an .npz or HDF5 file, read a slice at a time so that a large log is never in memory twice."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rlloop.support.errors import UserError, require


class _Streamed:
    """One array of an .npz. Slices must move forward, and may overlap."""

    def __init__(self, archive: zipfile.ZipFile, member: str) -> None:
        self._file = archive.open(member)
        old = np.lib.format.read_magic(self._file) == (1, 0)
        header = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(self._file)
        self.shape, self._by_column, self.dtype = header
        self._held: np.ndarray = np.empty((0, *self.shape[1:]), self.dtype)
        self._end = 0  # the number of the row after the held ones

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        held = self._held[len(self._held) - (self._end - start) :]
        if stop > self._end:
            shape = self.shape if self._by_column else (stop - self._end, *self.shape[1:])
            data = np.frombuffer(self._file.read(math.prod(shape) * self.dtype.itemsize), self.dtype)
            held = np.concatenate([held, data.reshape(shape, order="F" if self._by_column else "C")])
            self._end += shape[0]
        self._held = held
        return held[: stop - start]


@contextmanager
def open_arrays(path: Path, names: tuple[str, ...]) -> Iterator[Mapping[str, Any]]:
    """Those of `names` that the file has. Each has `shape` and `dtype`, and can be sliced."""
    try:
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                yield {name: _Streamed(archive, f"{name}.npy") for name in names if f"{name}.npy" in archive.namelist()}
        else:
            h5py = require("h5py", "datasets")
            with h5py.File(path, "r") as file:
                yield {name: file[name] for name in names if isinstance(file.get(name), h5py.Dataset)}
    except UserError:
        raise
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"it is cut short, damaged or not a {path.suffix} file ({error})") from error
