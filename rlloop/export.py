"""python -m rlloop.export RUN FILE.npz"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from rlloop.commands.cli import command
from rlloop.data.storage import logged_arrays, stored_buffer
from rlloop.run import checkpoint
from rlloop.run.files import replacing
from rlloop.support.errors import UserError


def _export(run: Path, target: Path) -> int:
    if target.suffix != ".npz" or target.exists():
        raise UserError(f"{target} must be a new file whose name ends in .npz")
    contents = checkpoint.read(run)
    if "training" not in contents:
        raise UserError(f"{run} holds a saved controller, which has no buffer")
    arrays: dict[str, Any] = logged_arrays(stored_buffer(run if run.is_dir() else run.parent, contents))
    with replacing(target) as file:
        np.savez(file, **arrays)
    return len(arrays["rewards"])


def main() -> None:
    parser = argparse.ArgumentParser("python -m rlloop.export", description="Write a run's buffer with D4RL's keys.")
    parser.add_argument("run", type=Path)
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    with command():
        print(f"Wrote {_export(args.run, args.file):,} transitions to {args.file}")


if __name__ == "__main__":
    main()
