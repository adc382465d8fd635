"""Writing files so that nothing is lost, and so that a failure is one message."""

import itertools
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rlloop.support.errors import UserError

# Windows cannot replace a file that another process has open, as a virus scanner or an editor may for a moment.
_WAITS = [0.05 * 2**n for n in range(8)] if sys.platform == "win32" else []


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise UserError(f"could not write {path} ({cause}); what was saved before is intact") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A crash leaves either the old file or the new one."""
    partial = path.with_name(path.name + ".partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace(partial, path)
        sync_folder(path.parent)
    finally:
        with suppress(OSError):
            partial.unlink()


def sync_folder(folder: Path) -> None:
    """Puts its list of names on the disk itself. Windows, and some network drives, have no way to."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def keep_copy(path: Path) -> Path:
    """Copies a file that is about to change to the first free NAME.N.bak."""
    copy = next(p for n in itertools.count(1) if not (p := path.with_name(f"{path.name}.{n}.bak")).exists())
    with replacing(copy) as file:
        file.write(path.read_bytes())
    return copy


def _replace(partial: Path, path: Path) -> None:
    for wait in _WAITS:
        with suppress(PermissionError):
            partial.replace(path)
            return
        time.sleep(wait)
    partial.replace(path)
