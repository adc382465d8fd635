"""The ring buffer. Its private members are for the modules of this folder."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from rlloop.support.errors import UserError

COLUMNS = ("states", "actions", "rewards", "next_states", "dones", "truncated", "_next_missing", "_successor")
_NUMBERS = (float, int, np.floating, np.bool_)
_NONE = 0  # successors are stored as row + 1, so that untouched memory means "none"


class Batch(NamedTuple):
    states: Tensor  # [B,*state]
    actions: Tensor  # [B,A]
    rewards: Tensor  # [B,1]
    next_states: Tensor  # [B,*state]
    dones: Tensor  # [B,1]


class Windows(NamedTuple):
    """Runs of L consecutive steps. Where `mask` is false, the window's last real step is repeated."""

    states: Tensor  # [B,L,*state]
    actions: Tensor  # [B,L,A]
    rewards: Tensor  # [B,L,1]
    next_states: Tensor  # [B,L,*state]
    dones: Tensor  # [B,L,1]
    mask: Tensor  # [B,L,1] bool


class Episode(NamedTuple):
    """What the buffer holds of one episode. Neither flag is set while it is still going."""

    states: Tensor  # [T+1,*state]
    actions: Tensor  # [T,A]
    rewards: Tensor  # [T,1]
    terminated: bool
    truncated: bool

    def discounted_return(self, discount: float = 1.0) -> float:
        rewards = self.rewards[:, 0].cpu().double()
        return float(rewards @ discount ** torch.arange(len(rewards), dtype=torch.float64))


class ReplayBuffer:
    """Preallocated transitions; the oldest is overwritten first. `done` means terminated, never truncated."""

    def __init__(
        self,
        capacity: int,
        state_dim: int | Sequence[int],
        action_dim: int,
        device: str | torch.device = "cpu",
        state_dtype: torch.dtype = torch.float32,
    ) -> None:
        if capacity < 1 or capacity != int(capacity):
            raise UserError(f"capacity must be a whole number of at least 1, not {capacity}")
        if state_dtype not in (torch.float32, torch.uint8):
            raise UserError(f"state_dtype must be torch.float32 or torch.uint8, not {state_dtype}")
        self.capacity = int(capacity)
        self.state_dim, self.action_dim = state_dim, action_dim
        self.device = torch.device(device)
        self.pointer = self.size = 0
        self._added = 0
        self._tails: dict[int, int] = {}  # stream -> serial number of its open episode's last row
        self._shape = tuple(int(n) for n in np.atleast_1d(np.asarray(state_dim)))
        self._bytes = state_dtype == torch.uint8

        self.states = self._zeros(self._shape, state_dtype)
        self.actions = self._zeros((action_dim,), torch.float32)
        self.rewards = self._zeros((1,), torch.float32)
        self.next_states = self._zeros(self._shape, state_dtype)
        self.dones = self._zeros((1,), torch.float32)
        self.truncated = self._zeros((1,), torch.bool)
        self._next_missing = self._zeros((1,), torch.bool)  # a logged end whose final state was not kept
        self._successor = self._zeros((), torch.int64)
        # These exist once a row has had one. Rows that had none hold zeros.
        self._costs: Tensor | None = None  # [N,2] the cost, and 1 where it is known
        self._blocked: Tensor | None = None  # [N,A] the choices that the next state's mask forbids
        self._make_views()

    def __len__(self) -> int:
        return self.size

    def add(
        self,
        state: Any,
        action: Any,
        reward: Any,
        next_state: Any,
        done: Any,
        truncated: Any = False,
        *,
        stream: int = 0,
    ) -> None:
        """Store one transition, or K consecutive ones with K first. Give each parallel env its own `stream`."""
        state, next_state = self._as_state(state), self._as_state(next_state)
        action, gain = _as_array(action, np.float32), _as_number(reward)
        ended, cut = _as_number(done), _as_number(truncated)
        single = state.shape == self._shape == next_state.shape and action.shape == (self.action_dim,)
        if not (single and self._cells) or gain is None or ended is None or cut is None:
            flags = _as_array(done, np.bool_), _as_array(truncated, np.bool_)
            self._extend(state, action, _as_array(reward, np.float32), next_state, *flags, stream=stream)
            return
        row, ended, cut = self.pointer, bool(ended), bool(cut)
        states, actions, rewards, next_states, dones, cuts, missing, successors = self._cells
        states[row], actions[row], next_states[row] = state, action, next_state
        rewards[row], dones[row], cuts[row], missing[row], successors[row] = gain, ended, cut, False, _NONE
        self._advance(1, stream, ended or cut)

    def end_episode(self, stream: int = 0) -> None:
        """Mark a reset in mid-episode: the stream's last row becomes truncated."""
        tail = self._tails.pop(stream, -1)
        if tail >= self._added - self.size:
            self.truncated[tail % self.capacity] = True

    def sample(self, batch_size: int, generator: Generator | None = None) -> Batch:
        """Uniformly, with replacement, as float32."""
        return self._gather(self._draw(batch_size, generator))

    def sample_windows(self, batch_size: int, length: int, generator: Generator | None = None) -> Windows:
        """Windows that start at uniform rows, masked past an episode's end and the write head."""
        rows, mask = self._window_rows(self._draw(batch_size, generator), length)
        states, actions, rewards, next_states, dones = (
            c.unflatten(0, rows.shape) for c in self._gather(rows.flatten())
        )
        return Windows(states, actions, rewards, next_states, dones, mask[..., None])

    def episodes(self) -> Iterator[Episode]:
        """Every stored episode, oldest first."""
        order, lengths = self._by_episode()
        for rows in order.split(lengths):
            states, actions, rewards, next_states, dones = self._gather(rows)
            states = torch.cat([states, next_states[-1:]])
            yield Episode(states, actions, rewards, bool(dones[-1]), bool(self.truncated[rows[-1]]))

    def _extend(self, *columns: np.ndarray, stream: int = 0, next_missing: np.ndarray | None = None) -> None:
        count = len(columns[0]) if columns[0].ndim > len(self._shape) else 1
        if self._shape == (1,):
            count = columns[0].size
        names = ("state", "action", "reward", "next_state", "done", "truncated")
        values = []
        for name, value, stored in zip(names, columns, self._views, strict=False):
            shape = (count, *stored.shape[1:])
            if value.ndim == 0 and name in ("done", "truncated"):
                value = np.full(shape, value)
            if value.squeeze().shape != tuple(n for n in shape if n != 1):
                raise UserError(f"{name} has shape {value.shape}, but {count} row(s) need {shape}")
            values.append(value.reshape(shape))
        ends = (values[4] | values[5])[:, 0]
        values.append(np.zeros((count, 1), bool) if next_missing is None else next_missing[:, None])
        start = 0
        while start < count:  # one piece each time round the ring
            n = min(count - start, self.capacity - self.pointer)
            piece, rows = slice(start, start + n), slice(self.pointer, self.pointer + n)
            successors = np.where(ends[piece], _NONE, np.arange(rows.start, rows.stop) + 2)
            successors[-1] = _NONE
            for view, value in zip(self._views, (*(value[piece] for value in values), successors), strict=True):
                view[rows] = value if self._cells else torch.tensor(np.array(value))
            self._advance(n, stream, ends[piece][-1])
            start += n

    def _annotate(self, rows: Any, costs: Any, blocked: Any) -> None:
        """For one row or K: their costs[K], NaN if unknown, and blocked[K,A]. Either may be None."""
        costs = np.asarray(np.nan if costs is None else costs, np.float32)
        if self._costs is None and not np.isnan(costs).all():
            self._costs = self._zeros((2,), torch.float32)
        if self._blocked is None and blocked is not None and blocked.any():
            self._blocked = self._zeros(blocked.shape[-1:], torch.bool)
        if self._costs is not None:
            known = ~np.isnan(costs)
            self._costs[rows] = torch.from_numpy(np.stack([np.where(known, costs, 0), known], -1)).to(self._costs)
        if self._blocked is not None:
            self._blocked[rows] = False if blocked is None else torch.tensor(blocked != 0, device=self.device)

    def _annotations(self, rows: Any) -> tuple[np.ndarray | None, np.ndarray | None]:
        """As `_annotate` takes them."""
        pairs, blocked = (None if x is None else x[rows].cpu().numpy() for x in (self._costs, self._blocked))
        return None if pairs is None else np.where(pairs[:, 1] > 0, pairs[:, 0], np.float32("nan")), blocked

    def _keep(self, kept: Tensor) -> None:
        """Closes up the rows of one stream that has not wrapped, less those where kept[N] is false."""
        rows = kept.nonzero()[:, 0].to(self.device)
        gap = rows.diff(append=rows.new_tensor([self.size])) > 1
        for column in (getattr(self, name) for name in (*COLUMNS, "_costs", "_blocked")):
            if column is not None:
                column[: len(rows)] = column[rows]
        self.size = self._added = len(rows)
        self.pointer, linked = self.size % self.capacity, (self._successor[: self.size] != _NONE) & ~gap
        self.truncated[: self.size, 0] |= gap & (self.dones[: self.size, 0] == 0)
        self._successor[: self.size] = (torch.arange(self.size, device=self.device) + 2) * linked
        self._tails.clear()

    def _advance(self, count: int, stream: int, ended: bool) -> None:
        self._added += count
        self.size = min(self.size + count, self.capacity)
        tail = self._tails.pop(stream, -1)
        if tail >= self._added - self.size:
            self._views[-1][tail % self.capacity] = self.pointer + 1
        if not ended:
            self._tails[stream] = self._added - 1
        self.pointer = (self.pointer + count) % self.capacity

    def _draw(self, count: int, generator: Generator | None) -> Tensor:
        if self.size == 0:
            raise UserError("the buffer is empty: add a transition before sampling")
        device = self.device if generator is None else generator.device
        return torch.randint(self.size, (count,), generator=generator, device=device).to(self.device)

    def _gather(self, rows: Tensor) -> Batch:
        """rows[B] -> their transitions."""
        columns = (self.states, self.actions, self.rewards, self.next_states, self.dones)
        return Batch(*[column.index_select(0, rows).float() for column in columns])

    def _newest(self, count: int) -> Tensor:
        """The last `count` rows that are still stored, oldest first."""
        return torch.arange(self.pointer - min(count, self.size), self.pointer, device=self.device) % self.capacity

    def _near_ends(self, rows: Tensor | None) -> Tensor:
        """Those of `rows` (all by default) that terminate, or whose next row does: both sides of the boundary."""
        index = slice(self.size) if rows is None else rows
        ended, after = self.dones[index, 0] > 0, self._successor[index]
        if ended.any():
            ended |= (self.dones[after - 1, 0] > 0) & (after != _NONE)
        return ended.nonzero()[:, 0] if rows is None else rows[ended]

    def _follow(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """rows[B] -> the next row of each one's episode (itself at the end), and whether there is one."""
        after = self._successor[rows] - 1
        # Comparing states also finds the resets that nobody announced.
        joined = (after >= 0) & (self.next_states[rows] == self.states[after]).flatten(1).all(1)
        return torch.where(joined, after, rows), joined

    def _window_rows(self, starts: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """starts[B] -> rows[B,L], and which of them are new steps."""
        rows, mask = [starts], [torch.ones_like(starts, dtype=torch.bool)]
        for _ in range(length - 1):
            after, joined = self._follow(rows[-1])
            rows.append(after)
            mask.append(joined)
        return torch.stack(rows, 1), torch.stack(mask, 1)

    def _by_episode(self) -> tuple[Tensor, list[int]]:
        """All rows, each episode's together and in order, and the episodes' lengths."""
        rows = self._newest(self.size)
        parent = torch.arange(self.size, device=self.device)
        for piece in rows.split(max(1, 2**18 // math.prod(self._shape))):
            after, joined = self._follow(piece)
            parent[after[joined]] = piece[joined]
        while not torch.equal(ancestor := parent[parent], parent):  # pointer jumping, to each first row
            parent = ancestor
        age, order = ((parent[rows] - self.pointer) % max(self.size, 1)).sort(stable=True)
        return rows[order], age.unique_consecutive(return_counts=True)[1].tolist()

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        shape = (self.capacity, *shape)
        try:
            if self.device.type == "cpu":  # NumPy's zeros take no memory until they are written
                return torch.from_numpy(np.zeros(shape, str(dtype).removeprefix("torch.")))
            return torch.zeros(shape, dtype=dtype, device=self.device)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise UserError(f"{self.capacity:,} rows do not fit on {self.device}: lower the capacity") from error

    def _make_views(self) -> None:
        self._views: list[Any] = [getattr(self, name) for name in COLUMNS]
        self._cells: list[Any] = []  # on a CPU only
        if self.device.type == "cpu":
            # A row is written about ten times faster through NumPy, and a single number faster still without it.
            self._views = [column.numpy() for column in self._views]
            self._cells = [v if i in (0, 1, 3) else v.reshape(-1).data for i, v in enumerate(self._views)]

    def _as_state(self, value: Any) -> np.ndarray:
        if not self._bytes:
            return _as_array(value, np.float32)
        array = _as_array(value, None)
        if array.dtype != np.uint8 and not np.array_equal(array, array.clip(0, 255).round()):
            raise UserError("uint8 states must be whole numbers from 0 to 255")
        return array

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_views", "_cells")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_costs": None, "_blocked": None} | state)
        self._make_views()


def _as_array(value: Any, dtype: type | None) -> np.ndarray:
    if type(value) is not np.ndarray and isinstance(value, Tensor):
        value = value.detach().cpu().numpy()
    return np.asarray(value, dtype)


def _as_number(value: Any) -> float | None:
    """None unless `value` holds exactly one."""
    if isinstance(value, _NUMBERS):
        return float(value)
    array = _as_array(value, np.float32)
    return array.item() if array.size == 1 else None
