"""A buffer as plain data: for a checkpoint, and with D4RL's keys."""

from typing import Any

import numpy as np
import torch

from rlloop.data.buffer import COLUMNS, ReplayBuffer


def buffer_state(buffer: ReplayBuffer) -> dict[str, Any]:
    """The filled rows and the counters."""
    # A tensor made from a NumPy slice owns only that slice; a torch slice would save the whole ring.
    columns = {
        name: torch.from_numpy(view[: buffer.size]) if isinstance(view, np.ndarray) else view[: buffer.size].cpu()
        for name, view in zip(COLUMNS, buffer._views, strict=True)
    }
    return {"columns": columns, "added": buffer._added, "tails": dict(buffer._tails)}


def restore_buffer(buffer: ReplayBuffer, state: dict[str, Any]) -> None:
    """Takes the columns out of `state` as it goes, so that the data is never in memory twice."""
    buffer._added, buffer._tails = state["added"], dict(state["tails"])
    buffer.size, buffer.pointer = min(buffer._added, buffer.capacity), buffer._added % buffer.capacity
    for name in COLUMNS:
        getattr(buffer, name)[: buffer.size] = state["columns"].pop(name)


def logged_arrays(state: dict[str, Any]) -> dict[str, np.ndarray]:
    """A saved buffer's rows, episode by episode."""
    (count, observed), width = state["columns"]["states"].shape, state["columns"]["actions"].shape[1]
    buffer = ReplayBuffer(max(count, 1), observed, width)
    restore_buffer(buffer, state)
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
