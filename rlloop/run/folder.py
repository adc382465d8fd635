"""A run's folder: one process at a time, and never another run's files."""

import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rlloop.run import checkpoint, logs
from rlloop.run.events import PATTERN
from rlloop.run.files import keep_copy, write_text
from rlloop.run.formats import REMOVED, upgrade_config
from rlloop.support.errors import UserError
from rlloop.support.keys import dotted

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


def saved_run(folder: Path) -> dict[str, Any] | None:
    """The checkpoint of the run that lives here, if it has one. A folder that holds anything else is refused."""
    contents = checkpoint.read(folder) if (folder / checkpoint.NAME).exists() else None
    saved_config(folder, contents)
    return contents


def saved_config(folder: Path, contents: dict[str, Any] | None = None) -> dict[str, Any] | None:
    """The config of the run that lives here, if one does. `contents` are its checkpoint's, if they have been read."""
    if (folder / checkpoint.NAME).exists():
        contents = contents or checkpoint.read(folder, lazy=True)
        if "training" not in contents:
            raise UserError(f"{folder} holds a saved controller, which has no buffer to train on")
        return contents["config"]
    if (folder / CONFIG).exists():
        if (folder / SUMMARY).exists():
            raise UserError(
                f"{folder} held a run, but its {checkpoint.NAME} is gone: put it back, or change hydra.run.dir"
            )
        return read_config(folder)  # stopped before its first save
    if (folder / logs.NAME).exists() or (folder / SUMMARY).exists() or any(folder.glob(PATTERN)):
        raise UserError(f"{folder} already holds logs of something else: change hydra.run.dir")
    return None


def keep_edits(folder: Path, config: dict[str, Any] | None, summary_keys: Iterable[str]) -> None:
    """Copies the config and the summary before they are rewritten, unless they are as a run leaves them."""

    def own_config(text: str) -> bool:
        written = yaml.safe_load(text)
        # What an older format's file lacks may have been filled in from its checkpoint.
        upgraded = dotted(upgrade_config(written))
        whole = dotted(config or {}) | {key: upgraded[key] for key in dotted(written) if key not in REMOVED}
        same = whole == dotted(config or {}) and whole.keys() == upgraded.keys()
        return _as_yaml(written) == text and (same or config is None)

    def own_summary(text: str) -> bool:
        return _as_json(json.loads(text)) == text and json.loads(text).keys() <= set(summary_keys)

    for file, is_own in ((folder / CONFIG, own_config), (folder / SUMMARY, own_summary)):
        with suppress(yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError, OSError):
            if not file.exists() or is_own(file.read_bytes().decode()):
                continue
        message = f"{file} was edited, and is kept as {keep_copy(file).name}. Edits have no effect: use overrides"
        warnings.warn(message, stacklevel=2)


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load((folder / CONFIG).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"{folder / CONFIG} is missing or damaged") from error
    if not isinstance(config, dict) or not {"env.id", "planner._target_", "seed", "steps"} <= dotted(config).keys():
        raise UserError(f"{folder / CONFIG} is not the config of an rlloop run")
    return upgrade_config(config)


def write_config(folder: Path, config: dict[str, Any]) -> None:
    write_text(folder / CONFIG, _as_yaml(config))
    (folder / FAILURE).unlink(missing_ok=True)


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    write_text(folder / SUMMARY, _as_json(summary))


def _as_yaml(config: dict[str, Any]) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def _as_json(summary: dict[str, Any]) -> str:
    return json.dumps(summary, indent=2) + "\n"
