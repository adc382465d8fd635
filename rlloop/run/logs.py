"""metrics.jsonl, and TensorBoard's copy of it."""

import json
import math
import os
import time
import warnings
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard.summary import hparams

from rlloop.protocols import Metrics
from rlloop.run.events import PATTERN, Events
from rlloop.run.files import keep_copy, replacing, writing
from rlloop.support.errors import UserError

NAME = "metrics.jsonl"
Record = dict[str, Any]


class Logs:
    def __init__(self, folder: Path, step: int, saved_bytes: int, settings: dict[str, Any]) -> None:
        """Goes on from a checkpoint at `step`, when the file held `saved_bytes`."""
        self._path = folder / NAME
        with writing(self._path):
            records = _rewind(self._path, step, saved_bytes)
            self._file = self._path.open("ab", buffering=0)
            # Rewritten from the metrics, so that events lost or left over by a kill cannot make the two differ.
            for events in filter(_is_ours, folder.glob(PATTERN)):
                events.unlink()
        self._board = Events(folder, purge=True)
        plain = {key: v if isinstance(v, int | float | str) else str(v) for key, v in settings.items()}
        for summary in hparams(plain, {"eval/return": 0})[:2]:
            self._board.add(summary)
        for record in records:
            self._show(record)

    def write(self, step: int, metrics: Metrics) -> None:
        record = {"step": step, "time": time.time()} | {k: v if math.isfinite(v) else None for k, v in metrics.items()}
        line = json.dumps(record).encode() + b"\n"
        with writing(self._path):
            while line:
                line = line[self._file.write(line) :]
        self._show(record)

    def sync(self) -> int:
        """Put the metrics on disk; give their length."""
        with writing(self._path):
            os.fsync(self._file.fileno())
            return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()
        self._board.close()

    def _show(self, record: Record) -> None:
        numbers = {name: v for name, v in record.items() if "/" in name and isinstance(v, int | float)}
        values = [Summary.Value(tag=name, simple_value=number) for name, number in numbers.items()]
        self._board.add(Summary(value=values), record["step"], record["time"])


def read(folder: Path) -> list[Record]:
    """Every whole line: a kill may have cut the last one."""
    try:
        return [json.loads(line) for line in (folder / NAME).read_bytes().split(b"\n")[:-1]]
    except (OSError, ValueError) as error:
        raise UserError(f"{folder / NAME} is missing or damaged ({error})") from error


def _rewind(path: Path, step: int, saved_bytes: int) -> list[Record]:
    """Leaves the lines up to the checkpoint, since later ones will happen again. It first copies the file."""
    data = path.read_bytes() if path.exists() else b""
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
    return [record for _, record in kept]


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
