"""checkpoint.pt: tensors and plain data only, so that loading one never runs code."""

import pickle
import zipfile
import zlib
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlloop.run.files import replacing
from rlloop.run.formats import VERSION, upgrade
from rlloop.support.errors import UserError

NAME = "checkpoint.pt"
_DAMAGE = (OSError, EOFError, RuntimeError, ValueError, LookupError, pickle.PickleError, zipfile.BadZipFile, zlib.error)


def write(folder: Path, contents: dict[str, Any]) -> None:
    data, checksums = (
        plain({"format": "rlloop", **contents, "version": VERSION}),
        torch.serialization.get_crc32_options(),
    )
    with replacing(folder / NAME) as file:
        torch.serialization.set_crc32_options(True)  # a host may have turned them off, and `read` checks them
        try:
            torch.save(data, file)
        finally:
            torch.serialization.set_crc32_options(checksums)


def read(path: Path, lazy: bool = False) -> dict[str, Any]:
    """`path` is the file or its folder. With `lazy`, tensors are mapped, not held in memory."""
    path = path / NAME if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"there is no checkpoint at {path}: give the folder of a run or of a saved controller")
    try:
        with zipfile.ZipFile(path) as archive:  # torch reads a zip without checking it
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=lazy)
    except PermissionError as error:
        raise UserError(f"could not read {path} ({error})") from error
    except _DAMAGE as error:
        raise UserError(f"{path} is cut short, damaged or not an rlloop checkpoint") from error
    if not isinstance(contents, dict) or contents.get("format") != "rlloop":
        raise UserError(f"{path} is not an rlloop checkpoint")
    if contents["version"] > VERSION:
        raise UserError(f"{path} has format {contents['version']}, and this rlloop reads up to {VERSION}: upgrade it")
    return upgrade(contents)


def plain(node: Any, where: str = "") -> Any:
    """`node` in the few types that a safe load takes. A subclass of one, such as an enum, would not open."""
    if node is None or type(node) in (str, int, float, bool, bytes, torch.Tensor):
        return node
    if isinstance(node, dict):
        return {plain(key, where): plain(value, f"{where}.{key}") for key, value in node.items()}
    if isinstance(node, list | tuple):
        return (list if isinstance(node, list) else tuple)(plain(item, where) for item in node)
    if isinstance(node, np.generic):
        return node.item()
    if isinstance(node, str | int | float):
        value = node.value if isinstance(node, Enum) else node
        return next(kind for kind in (str, int, float) if isinstance(node, kind))(value)
    if isinstance(node, Path):
        return str(node)
    raise UserError(f"{where.lstrip('.')} holds a {type(node).__name__}, which a run cannot save: use text or numbers")
