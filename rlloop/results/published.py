"""Other agents' scores, to draw beside the curves."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from rlloop.data import cells
from rlloop.data.columns import read_columns
from rlloop.support.errors import UserError

Published = dict[str, list[tuple[str, float]]]  # env -> methods and their scores, best first


def read_published(path: Path, envs: Iterable[str]) -> Published:
    """A table with the columns task, method and score."""
    if not path.is_file():
        raise UserError(f"--published {path} is not a file")
    source = read_columns(path, ("task", "method", "score"))
    text = source.cells
    scores = cells.numbers("score", text["score"], source)
    for row in np.flatnonzero(~np.isfinite(scores)).tolist():
        cell = repr(text["score"][row]) if text["score"][row] else "an empty cell"
        raise UserError(f"{path.name} has {cell} as the score in row {row + 1} under the header")
    tasks, methods = ([cell.strip() for cell in text[name]] for name in ("task", "method"))
    rows = sorted(zip(tasks, methods, scores.tolist(), strict=True), key=lambda row: -row[2])
    found = {env: [(method, score) for task, method, score in rows if _key(task) == _key(env)] for env in envs}
    if missing := sorted(env for env, own in found.items() if not own):
        warnings.warn(f"{path.name} has no task for {', '.join(missing)}", stacklevel=1)
    return found


def _key(name: str) -> str:
    """Without an id's module, namespace and version."""
    return re.sub(r"^.*[:/]|-v\d+$", "", name.casefold()).replace("_", "-")
