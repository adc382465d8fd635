"""A run's stored rows: back into a buffer, and out with D4RL's keys."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlloop.data.buffer import COLUMNS, ReplayBuffer
from rlloop.data.frames import FrameBuffer, Frames
from rlloop.data.replay_store import ReplayStore
from rlloop.envs.columns import Columns
from rlloop.envs.spaces import rebuild


def restore_buffer(buffer: ReplayBuffer, state: dict[str, Any], replay_store: ReplayStore) -> None:
    """Formats before 4 hold the rows in `state`. They are taken out of it, so that they are never in memory twice."""
    if "columns" not in state:
        replay_store.load(state)
        return
    buffer._added, buffer._tails = state["added"], dict(state["tails"])
    buffer.size, buffer.pointer = state["size"], buffer._added % buffer.capacity
    for name in COLUMNS:
        getattr(buffer, name)[: buffer.size] = state["columns"].pop(name)


def stored_buffer(run: Path, contents: dict[str, Any]) -> ReplayBuffer:
    """All that the run with this checkpoint holds, with what a user's own loop has recorded since."""
    config, state, online = contents["config"], contents["training"]["buffer"], contents["training"].get("online")
    columns, rows = Columns(rebuild(contents["spaces"][0])), config["buffer"]["capacity"]
    rows = rows if online else max(1, min(state["added"], rows))
    if columns.pictures:
        buffer: ReplayBuffer = FrameBuffer(rows, Frames(columns, config["num_envs"]), state["width"])
    else:
        buffer = ReplayBuffer(rows, state["observed"], state["width"])
    restore_buffer(buffer, state, replay_store := ReplayStore(run, buffer, state.get("choices")))
    for step, continues in replay_store.later() if online else ():
        if not continues:
            buffer.end_episode()
        add_row(buffer, step)
    return buffer


def add_row(buffer: ReplayBuffer, step: tuple, stream: int = 0) -> None:
    """`step` is what `ReplayBuffer.add` takes, and then a cost and blocked[A], each or None."""
    row, (cost, blocked) = buffer.pointer, step[6:]
    buffer.add(*step[:6], stream=stream)
    if any(x is not None for x in (cost, blocked, buffer._costs, buffer._blocked)):
        buffer._annotate(row, cost, blocked)


def copy_rows(source: ReplayBuffer, target: ReplayBuffer) -> None:
    """Into an empty buffer, episode by episode. If not all fit, the oldest episodes are left out."""
    rows = source._by_episode()[0][-target.capacity :]
    columns = [getattr(source, name)[rows].numpy() for name in COLUMNS[:-1]]
    dones, truncated, missing = (column > 0 for column in columns[4:])
    truncated |= ~dones & ~source._follow(rows)[1].numpy()[:, None]
    target._extend(*columns[:4], dones, truncated, next_missing=missing[:, 0])
    target._annotate(slice(len(rows)), *source._annotations(rows))


def open_episode(buffer: ReplayBuffer, stream: int, steps: int) -> np.ndarray:
    """[steps+1,O]: the observations of a stream's episode in progress; or [0,O], if they are not all stored."""
    order, tail = buffer._by_episode()[0], buffer._tails.get(stream, -1)
    end = int((order == tail % buffer.capacity).int().argmax()) + 1 if tail >= buffer._added - buffer.size else 0
    rows = order[end - steps : end] if end >= steps else order[:0]
    states = torch.cat([buffer.states[rows], buffer.next_states[rows[-1:]]]).cpu()
    return (
        buffer.frames.columns.joined(*buffer.frames.unfiled(states)) if isinstance(buffer, FrameBuffer) else states
    ).numpy()


def episode_returns(buffer: ReplayBuffer) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """Each episode's first row, length and return. Fragments are left out, and so is a last one that is cut off."""
    rows, lengths = buffer._by_episode()
    starts = np.cumsum([0, *lengths[:-1]])
    returns = np.add.reduceat(buffer.rewards[rows, 0].cpu().double().numpy(), starts)
    counts, ended = np.array(lengths), buffer.dones[rows[starts + lengths - 1], 0].cpu().numpy() > 0
    whole = ended | (10 * counts > counts.max())
    whole[-1] = ended[-1] or counts[-1] == counts.max()
    return rows[starts[whole]], counts[whole], returns[whole]


def logged_arrays(buffer: ReplayBuffer) -> dict[str, np.ndarray]:
    """Episode by episode."""
    rows, lengths = buffer._by_episode()
    terminals, timeouts = buffer.dones[rows, 0].numpy() > 0, buffer.truncated[rows, 0].numpy()
    # Other envs' episodes in progress end in mid-file, where a reader needs to see a boundary.
    ends = np.cumsum(lengths, dtype=int)[:-1] - 1
    timeouts[ends] |= ~terminals[ends]
    real = terminals | ~buffer._next_missing[rows, 0].numpy()  # the others bridge a table's missing readings
    timeouts[:-1] |= ~real[1:] & ~terminals[:-1]
    rows, terminals, timeouts = rows[real], terminals[real], timeouts[real]
    costs, blocked = buffer._annotations(rows)
    infos = {"costs": costs, "next_action_masks": None if blocked is None else ~blocked}
    return {name: column for name, column in infos.items() if column is not None} | {
        "observations": _observations(buffer, buffer.states[rows]),
        "actions": buffer.actions[rows].numpy(),
        "rewards": buffer.rewards[rows, 0].numpy(),
        "next_observations": _observations(buffer, buffer.next_states[rows]),
        "terminals": terminals,
        "timeouts": timeouts,
        "next_missing": buffer._next_missing[rows, 0].numpy(),
    }


def _observations(buffer: ReplayBuffer, states: Tensor) -> np.ndarray:
    """Flat. But a lone picture keeps its shape, and where that loses nothing, is bytes."""
    if not isinstance(buffer, FrameBuffer):
        return states.numpy()
    columns, (first, *others) = buffer.frames.columns, buffer.frames.columns.pictures
    alone, exact = not (others or columns.vectors), first.levels == 1 or first.kept == first.shape
    as_bytes = alone and first.whole and exact and first.low >= 0 and first.high <= 255
    out = np.empty((len(states), columns.size), np.uint8 if as_bytes else np.float32)
    whole = torch.from_numpy(columns.is_whole)
    for start in range(0, len(states), 1024):
        flat = columns.joined(*buffer.frames.unfiled(states[start : start + 1024]))
        out[start : start + 1024] = flat.round() if as_bytes else flat.where(~whole, flat.round())
    return out.reshape(-1, *first.kept) if alone else out
