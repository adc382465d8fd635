"""The arrays of an .npz or HDF5 file, read a slice at a time so that a large log is never in memory twice."""

import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rlloop.support.errors import UserError, require

# D4RL's names, and others that mean the same, each less any last "s". `dones` is not one: it may count time limits.
_NAMES = {
    "observations": ("ob", "state"),
    "actions": (),
    "rewards": (),
    "terminals": ("terminated", "termination"),
    "timeouts": ("truncated", "truncation"),
    "next_observations": ("next_ob", "next_state"),
    "next_missing": (),
    "costs": (),
    "next_action_masks": (),
}
_NOTES = ("info", "metadata")  # D4RL's own extras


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
def open_arrays(path: Path) -> Iterator[tuple[Mapping[str, Any], list[str]]]:
    """The file's arrays under D4RL's names, each with `shape` and `dtype` and fit to slice; and its other names."""
    try:
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                known, unread = _recognise(member.removesuffix(".npy") for member in archive.namelist())
                yield {key: _Streamed(archive, f"{name}.npy") for key, name in known.items()}, unread
        else:
            h5py = require("h5py", "datasets")
            with h5py.File(path, "r") as file:
                known, unread = _recognise(file)
                for name in known.values():
                    if not isinstance(file[name], h5py.Dataset):
                        raise UserError(f"{name} is a group, and must be one array: put its parts side by side")
                yield {key: file[name] for key, name in known.items()}, unread
    except UserError:
        raise
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"it is cut short, damaged or not a {path.suffix} file ({error})") from error


def _recognise(names: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    known: dict[str, str] = {}
    unread = []
    for name in names:
        word = name.lower().removesuffix("s")
        if key := next((key for key, others in _NAMES.items() if word in (key.removesuffix("s"), *others)), None):
            if key in known and key not in (name, known[key]):
                raise UserError(f"it has both {known[key]} and {name}: keep one")
            if key in known:  # D4RL's name wins
                unread.append(known[key] if name == key else name)
            known[key] = key if key in known else name
        elif word not in _NOTES:
            unread.append(name)
    return known, unread
