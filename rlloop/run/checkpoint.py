"""checkpoint.pt: tensors and plain data only, so that loading one never runs code."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch

from rlloop.run.files import replacing
from rlloop.support.errors import UserError

NAME = "checkpoint.pt"
VERSION = 2


def write(folder: Path, contents: dict[str, Any]) -> None:
    with replacing(folder / NAME) as file:
        torch.save({"format": "rlloop", "version": VERSION, **contents}, file)


def read(path: Path, lazy: bool = False) -> dict[str, Any]:
    """`path` is the file or its folder. With `lazy`, tensors are read from disk only when they are used."""
    path = path / NAME if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"there is no checkpoint at {path}: give the folder of a run or of a saved controller")
    try:
        with warnings.catch_warnings(action="ignore"):
            contents = torch.load(path, map_location="cpu", weights_only=True, mmap=lazy)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError, ValueError, LookupError) as error:
        raise UserError(f"{path} is cut short, damaged or not an rlloop checkpoint") from error
    if not isinstance(contents, dict) or contents.get("format") != "rlloop":
        raise UserError(f"{path} is not an rlloop checkpoint")
    if contents["version"] > VERSION:
        raise UserError(f"{path} has format {contents['version']}, and this rlloop reads up to {VERSION}: upgrade it")
    return contents | {"config": upgrade(contents["config"])} if "config" in contents else contents


def upgrade(config: dict[str, Any]) -> dict[str, Any]:
    """A saved config, with the keys that format 2 added set so that a run of format 1 goes on as it began."""
    added = {"value": {"kind": "state"}, "model": {"taper": 0}, "explore": {"noise": 0.0}}
    return config | {section: keys | config.get(section, {}) for section, keys in added.items()}
