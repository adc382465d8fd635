"""python -m rlloop.export RUN FILE.npz"""

import argparse
from pathlib import Path

import numpy as np

from rlloop.commands.cli import command
from rlloop.data.buffer import ReplayBuffer
from rlloop.run import checkpoint
from rlloop.run.files import replacing
from rlloop.support.errors import UserError


def _export(run: Path, target: Path) -> int:
    if target.suffix != ".npz" or target.exists():
        raise UserError(f"{target} must be a new file whose name ends in .npz")
    contents = checkpoint.read(run)
    if "training" not in contents:
        raise UserError(f"{run} holds a saved controller, which has no buffer")
    state = contents["training"]["buffer"]
    sizes = [state["columns"][name].shape[1] for name in ("states", "actions")]
    buffer = ReplayBuffer(contents["config"]["buffer"]["capacity"], *sizes)
    buffer._restore(state)
    rows, lengths = buffer._by_episode()
    terminals, timeouts = buffer.dones[rows, 0].numpy() > 0, buffer.truncated[rows, 0].numpy()
    # Other envs' episodes in progress end in mid-file, where a reader needs to see a boundary.
    ends = np.cumsum(lengths, dtype=int)[:-1] - 1
    timeouts[ends] |= ~terminals[ends]
    with replacing(target) as file:
        np.savez(
            file,
            observations=buffer.states[rows].numpy(),
            actions=buffer.actions[rows].numpy(),
            rewards=buffer.rewards[rows, 0].numpy(),
            next_observations=buffer.next_states[rows].numpy(),
            terminals=terminals,
            timeouts=timeouts,
            next_missing=buffer._next_missing[rows, 0].numpy(),
        )
    return buffer.size


def main() -> None:
    parser = argparse.ArgumentParser("python -m rlloop.export", description="Write a run's buffer with D4RL's keys.")
    parser.add_argument("run", type=Path)
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    with command():
        print(f"Wrote {_export(args.run, args.file):,} transitions to {args.file}")


if __name__ == "__main__":
    main()
