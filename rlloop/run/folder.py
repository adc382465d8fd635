"""A run's folder: one process at a time, and never another run's files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rlloop.run import checkpoint, logs
from rlloop.run.files import write_text
from rlloop.support.errors import UserError

CONFIG, SUMMARY, FAILURE, LOCK = "config.yaml", "summary.json", "failure.txt", ".lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system drops the lock however the process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout as error:
        raise UserError(f"another process is running in {folder}: wait for it, or change hydra.run.dir") from error
    except OSError as error:
        raise UserError(f"cannot use {folder} as a run folder ({error}): change hydra.run.dir") from error
    with lock:
        yield


def saved_config(folder: Path) -> dict[str, Any] | None:
    """The config of the run that lives here, if one does."""
    if (folder / checkpoint.NAME).exists():
        contents = checkpoint.read(folder, lazy=True)
        if "training" not in contents:
            raise UserError(f"{folder} holds a saved controller, which has no buffer to train on")
        return contents["config"]
    if (folder / CONFIG).exists():  # stopped before its first save
        return read_config(folder)
    if (folder / logs.NAME).exists() or (folder / SUMMARY).exists() or any(folder.glob("events.out.tfevents.*")):
        raise UserError(f"{folder} already holds logs of something else: change hydra.run.dir")
    return None


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load((folder / CONFIG).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"{folder / CONFIG} is missing or damaged") from error
    if not isinstance(config, dict) or not {"env", "planner", "seed", "steps"} <= config.keys():
        raise UserError(f"{folder / CONFIG} is not the config of an rlloop run")
    return checkpoint.upgrade(config)


def write_config(folder: Path, config: dict[str, Any]) -> None:
    write_text(folder / CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    (folder / FAILURE).unlink(missing_ok=True)


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    write_text(folder / SUMMARY, json.dumps(summary, indent=2) + "\n")
