"""metrics.jsonl, and TensorBoard's copy of it."""

import json
import math
import os
import time
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from rlloop.protocols import Metrics
from rlloop.support.errors import UserError

NAME = "metrics.jsonl"


class Logs:
    def __init__(self, folder: Path, keep_bytes: int, settings: dict[str, Any]) -> None:
        """Drops what was logged after the checkpoint, which had `keep_bytes` of metrics: it will happen again."""
        self._path = folder / NAME
        self._path.touch()
        os.truncate(self._path, min(keep_bytes, self._path.stat().st_size))
        self._file = self._path.open("ab", buffering=0)
        # Rewritten from the metrics, so that events lost or left over by a kill cannot make the two differ.
        for events in folder.glob("events.out.tfevents.*"):
            events.unlink()
        self._board = SummaryWriter(str(folder), purge_step=0, flush_secs=5)
        plain = {key: v if isinstance(v, int | float | str) else str(v) for key, v in settings.items()}
        for summary in hparams(plain, {"eval/return": 0})[:2]:
            self._board._get_file_writer().add_summary(summary)
        for record in read(folder):
            self._show(record)

    def write(self, step: int, metrics: Metrics) -> None:
        record = {"step": step, "time": time.time()} | {k: v if math.isfinite(v) else None for k, v in metrics.items()}
        try:
            line = json.dumps(record).encode() + b"\n"
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise UserError(f"could not write {self._path} ({error}); the last checkpoint is intact") from error
        self._show(record)

    def sync(self) -> int:
        """Put everything on disk; give the length of the metrics."""
        self._board.flush()
        os.fsync(self._file.fileno())
        return self._path.stat().st_size

    def close(self) -> None:
        self._file.close()
        self._board.close()

    def _show(self, record: dict[str, Any]) -> None:
        for name, number in record.items():
            if "/" in name and number is not None:
                self._board.add_scalar(name, number, record["step"], record["time"])


def read(folder: Path) -> list[dict[str, Any]]:
    """Every whole line: a kill may have cut the last one."""
    try:
        return [json.loads(line) for line in (folder / NAME).read_bytes().split(b"\n")[:-1]]
    except (OSError, ValueError) as error:
        raise UserError(f"{folder / NAME} is missing or damaged ({error})") from error
