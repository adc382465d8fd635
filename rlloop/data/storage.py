"""A run's stored rows: back into a buffer, and out with D4RL's keys."""

from pathlib import Path
from typing import Any

import numpy as np

from rlloop.data.buffer import COLUMNS, ReplayBuffer
from rlloop.data.journal import Journal


def restore_buffer(buffer: ReplayBuffer, state: dict[str, Any], journal: Journal) -> None:
    """Formats before 4 hold the rows in `state`. They are taken out of it, so that they are never in memory twice."""
    if "columns" not in state:
        journal.load(buffer, state)
        return
    buffer._added, buffer._tails = state["added"], dict(state["tails"])
    buffer.size, buffer.pointer = state["size"], buffer._added % buffer.capacity
    for name in COLUMNS:
        getattr(buffer, name)[: buffer.size] = state["columns"].pop(name)


def stored_buffer(run: Path, contents: dict[str, Any]) -> ReplayBuffer:
    """All that the run with this checkpoint holds, with what a user's own loop has recorded since."""
    state = contents["training"]["buffer"]
    journal, sizes = Journal(run, state["observed"], state["width"]), (state["observed"], state["width"])
    journal.written = state["added"]
    later = list(journal.later()) if contents["training"].get("online") else []
    buffer = ReplayBuffer(max(1, min(state["added"] + len(later), contents["config"]["buffer"]["capacity"])), *sizes)
    restore_buffer(buffer, state, journal)
    for step, continues in later:
        if not continues:
            buffer.end_episode()
        buffer.add(*step)
    return buffer


def logged_arrays(buffer: ReplayBuffer) -> dict[str, np.ndarray]:
    """Episode by episode."""
    rows, lengths = buffer._by_episode()
    terminals, timeouts = buffer.dones[rows, 0].numpy() > 0, buffer.truncated[rows, 0].numpy()
    # Other envs' episodes in progress end in mid-file, where a reader needs to see a boundary.
    ends = np.cumsum(lengths, dtype=int)[:-1] - 1
    timeouts[ends] |= ~terminals[ends]
    return {
        "observations": buffer.states[rows].numpy(),
        "actions": buffer.actions[rows].numpy(),
        "rewards": buffer.rewards[rows, 0].numpy(),
        "next_observations": buffer.next_states[rows].numpy(),
        "terminals": terminals,
        "timeouts": timeouts,
        "next_missing": buffer._next_missing[rows, 0].numpy(),
    }
