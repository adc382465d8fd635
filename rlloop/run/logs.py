"""metrics.jsonl, and TensorBoard's copy of it."""

import json
import math
import os
import time
import warnings
import zlib
from pathlib import Path
from typing import Any

from rlloop.protocols import Metrics
from rlloop.run.events import PATTERN, Events
from rlloop.run.files import keep_copy, replacing, writing
from rlloop.support.errors import UserError

NAME = "metrics.jsonl"
Record = dict[str, Any]
Mark = dict[str, Any]


class Logs:
    def __init__(self, folder: Path, step: int, saved_bytes: int, mark: Mark | None, settings: dict[str, Any]) -> None:
        """Goes on from a checkpoint at `step`, when the file held `saved_bytes`, and `sync` gave `mark`."""
        from tensorboard.compat.proto.summary_pb2 import Summary  # slow to import, and a controller needs none of it
        from torch.utils.tensorboard.summary import hparams

        self._path, self._summary = folder / NAME, Summary
        records: list[Record] = []
        with writing(self._path):
            data = self._path.read_bytes() if self._path.exists() else b""
            self._earlier = {events.name: events.stat().st_size for events in folder.glob(PATTERN) if _is_ours(events)}
            # As the run left them, they go on. Otherwise the events are rewritten from the metrics, so that events
            # lost or left over by a kill cannot make the two differ.
            whole = len(data) == saved_bytes and mark == {"checksum": zlib.crc32(data), "events": self._earlier}
            if not whole:
                records, data = _rewind(self._path, data, step, saved_bytes)
                while self._earlier:
                    (folder / self._earlier.popitem()[0]).unlink()
            self._file, self._checksum = self._path.open("ab", buffering=0), zlib.crc32(data)
        self._board = Events(folder, purge=not whole)
        plain = {key: v if isinstance(v, int | float | str) else str(v) for key, v in settings.items()}
        for summary in hparams(plain, {"eval/return": 0})[:2]:
            self._board.add(summary)
        for record in records:
            self._show(record)

    def write(self, step: int, metrics: Metrics) -> None:
        record = {"step": step, "time": time.time()} | {k: v if math.isfinite(v) else None for k, v in metrics.items()}
        line = json.dumps(record).encode() + b"\n"
        self._checksum = zlib.crc32(line, self._checksum)
        with writing(self._path):
            while line:
                line = line[self._file.write(line) :]
        self._show(record)

    def sync(self) -> tuple[int, Mark]:
        """Put the metrics on disk; give their length, and what tells whether they or the events change."""
        with writing(self._path):
            os.fsync(self._file.fileno())
            events = self._earlier | {self._board.path.name: self._board.size}
            return os.fstat(self._file.fileno()).st_size, {"checksum": self._checksum, "events": events}

    def close(self) -> None:
        self._file.close()
        self._board.close()

    def _show(self, record: Record) -> None:
        numbers = {name: v for name, v in record.items() if "/" in name and isinstance(v, int | float)}
        values = [self._summary.Value(tag=name, simple_value=number) for name, number in numbers.items()]
        self._board.add(self._summary(value=values), record["step"], record["time"])


def read(folder: Path) -> list[Record]:
    """Every whole line: a kill may have cut the last one."""
    try:
        return [json.loads(line) for line in (folder / NAME).read_bytes().split(b"\n")[:-1]]
    except (OSError, ValueError) as error:
        raise UserError(f"{folder / NAME} is missing or damaged ({error})") from error


def _rewind(path: Path, data: bytes, step: int, saved_bytes: int) -> tuple[list[Record], bytes]:
    """Leaves the lines up to the checkpoint, since later ones will happen again. It first copies the file."""
    before, after = data[:saved_bytes].split(b"\n"), data[saved_bytes:].split(b"\n")[:-1]
    untouched = (
        len(data) >= saved_bytes
        and not before.pop()
        and all((record := _parse(line)) and record["step"] <= step for line in before)
        and all((record := _parse(line)) and record["step"] >= step for line in after)
    )
    lines = before if untouched else data.split(b"\n")
    kept = [(line, record) for line in lines if (record := _parse(line)) and record["step"] <= step]
    text = b"".join(line + b"\n" for line, _ in kept)
    note = ""
    if text != data:
        note = f"; it is kept whole as {keep_copy(path).name}"
        with replacing(path) as file:
            file.write(text)
    if not untouched:
        warnings.warn(f"{path} was changed after it was saved, and goes on from {len(kept)} lines{note}", stacklevel=2)
    return [record for _, record in kept], text


def _parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
        return record if isinstance(record["step"], int) and isinstance(record["time"], int | float) else None
    except (ValueError, TypeError, KeyError):
        return None


def _is_ours(events: Path) -> bool:
    """Ours open with the settings. A user's own writer may share the folder."""
    with events.open("rb") as file:
        head = file.read(2**16)
    return b"_hparams_/experiment" in head and b"explore.correlation" in head
