"""From a buffer to batches."""

import copy
import math
from collections.abc import Callable, Iterator

import torch
from torch import Generator, Tensor

from rlloop.data.buffer import ReplayBuffer
from rlloop.protocols import Steps

_BLOCKS = 4  # a share that is held out of one long episode comes in about this many blocks
_KEPT = 0.25  # the least share of the critics' rows that a dataset gets


def held_out(episodes: list[int], share: float, rng: Generator) -> Tensor:
    """[N] bool: about `share` of the rows of episodes of these lengths, as whole ones or as blocks of long ones."""
    wanted, lengths = math.ceil(share * sum(episodes)), []
    for length in episodes:
        block = math.ceil(wanted / _BLOCKS) if length > wanted > 0 else length
        lengths += [min(block, length - start) for start in range(0, length, block)]
    count = min(max(round(share * len(lengths)), share > 0), len(lengths) - 1)
    return (torch.randperm(len(lengths), generator=rng) < count).repeat_interleave(torch.tensor(lengths))


class Uniform:
    """Draws evenly from the rows in `pool`, or from all that the buffer holds at the time."""

    def __init__(
        self,
        buffer: ReplayBuffer,
        pool: Tensor | None = None,
        history: int = 1,
        read: Callable[[Tensor], Tensor] = lambda stored: stored,
    ) -> None:
        """`read` turns stored observations[*,*] into those that the model takes."""
        self._buffer, self._pool, self._history, self._read = buffer, pool, history, read
        self.logged = 0  # the first rows ever added came from a dataset
        self._before: dict[int, Tensor] = {}  # each row's predecessor, by the count of rows added; shared with parts
        self._episodes: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # likewise: the rows in order, and their ends

    def __len__(self) -> int:
        return self._buffer.size if self._pool is None else len(self._pool)

    @property
    def added(self) -> int:
        return self._buffer._added

    @property
    def has_masks(self) -> bool:
        return self._buffer._blocked is not None

    def costs(self) -> tuple[Tensor, Tensor] | None:
        if self._buffer._costs is None:
            return None
        rows = self._all()
        costs, known = self._buffer._costs[rows].T
        return rows[known > 0], costs[known > 0]

    def draw(self, shape: tuple[int, ...], rng: Generator) -> Tensor:
        if self._pool is None:
            return self._buffer._draw(math.prod(shape), rng).view(shape)
        return self._pool[torch.randint(len(self), shape, generator=rng, device=rng.device).to(self._pool.device)]

    @property
    def dataset_share(self) -> float:
        return self._logged_left / max(self._buffer.size, 1)

    def replay(self, count: int, length: int, rng: Generator) -> Steps:
        starts, left, first = self.draw((count,), rng), self._logged_left, self.added - self._buffer.size
        if 0 < (share := self.dataset_share) < _KEPT:
            chances = torch.rand(count, generator=rng, device=rng.device).to(starts.device)
            logged = first + torch.randint(left, (count,), generator=rng, device=rng.device).to(starts.device)
            starts = logged.where(chances < (_KEPT - share) / (1 - share), starts)
        steps = self.windows(starts, length)
        return steps._replace(
            logged=((starts >= first) & (starts < first + left))[:, None, None], rows=starts[:, None, None]
        )

    def every(self) -> Tensor:
        return torch.arange(self._buffer.size, device=self._buffer.states.device)

    def rows(self, rows: Tensor) -> Steps:
        known = ~self._buffer._next_missing.index_select(0, rows)
        states, actions, rewards, next_states, dones = self._buffer._gather(rows)
        columns = (self._read(states), actions, rewards, self._read(next_states), dones)
        blocked = None if self._buffer._blocked is None else self._buffer._blocked[rows]
        return Steps(*columns, known, torch.ones_like(known), self._past(rows), blocked=blocked)

    def later(self, rows: Tensor, rng: Generator) -> Tensor:
        if self.added not in self._episodes:
            order, lengths = self._buffer._by_episode()
            counts = torch.tensor(lengths, device=order.device)
            self._episodes.clear()
            self._episodes[self.added] = order, order.argsort(), counts.cumsum(0).repeat_interleave(counts)
        order, places, ends = self._episodes[self.added]
        left = ends[places[rows]] - places[rows]
        ahead = torch.randint(2**31, rows.shape, generator=rng, device=rng.device).to(rows.device) % left
        return order[places[rows] + ahead]

    def windows(self, starts: Tensor, length: int) -> Steps:
        rows, mask = self._buffer._window_rows(starts, length)
        return (
            self.rows(rows.flatten()).map(lambda column: column.unflatten(0, rows.shape))._replace(mask=mask[..., None])
        )

    def stretches(self, count: int, length: int) -> Steps:
        own = self._all()
        starts = own[:: math.ceil(len(own) / count)]
        inside = torch.isin(self._buffer._window_rows(starts, length)[0], own).cumprod(1).bool()
        steps = self.windows(starts, length)
        return steps._replace(mask=steps.mask & inside[..., None])

    def pieces(self, size: int) -> Iterator[Steps]:
        return map(self.rows, self._all().split(size))

    def newest(self, count: int) -> "Uniform":
        return self.subset(self._buffer._newest(count))

    def in_order(self, count: int) -> tuple[Steps, Tensor]:
        rows, order = self._buffer._newest(count), self._buffer._by_episode()[0]
        places = torch.full_like(order, -1).index_put((rows,), torch.arange(len(rows), device=rows.device))[order]
        return Uniform(self._buffer, read=self._read).rows(order[places >= 0]), places[places >= 0]

    def near_ends(self) -> "Uniform":
        return self.subset(self._buffer._near_ends(self._pool))

    def subset(self, rows: Tensor) -> "Uniform":
        part = copy.copy(self)
        part._pool = rows
        return part

    def favouring(self, count: int) -> "Uniform":
        """About three in four of its rows are among the newest `count`, until those are as many as the rest."""
        rows = self._buffer._newest(self._buffer.size)
        old, new = rows[:-count], rows[-count:]
        return self.subset(torch.cat([old[::3], new.repeat(max(len(old) // len(new), 1))]))

    def hold_out(self, share: float, rng: Generator) -> tuple["Uniform", "Uniform"]:
        """The rows to train on, and those that are `held_out`."""
        order, episodes = self._buffer._by_episode()
        held = held_out(episodes, share, rng).to(order.device)
        return self.subset(order[~held]), self.subset(order[held])

    @property
    def _logged_left(self) -> int:
        return max(self.logged - (self.added - self._buffer.size), 0)

    def _all(self) -> Tensor:
        return self._buffer._newest(len(self)) if self._pool is None else self._pool

    def _past(self, rows: Tensor) -> Tensor | None:
        """rows[M] -> [M,history-1,O+V]"""
        if self._history == 1:
            return None
        buffer = self._buffer
        if (before := self._before.get(self.added)) is None:
            everything = buffer._newest(buffer.size)
            after, joined = buffer._follow(everything)
            before = everything.new_full((buffer.size + 1,), -1)  # the spare last entry keeps -1 at -1
            before[after[joined]] = everything[joined]
            self._before.clear()
            self._before[self.added] = before
        chain = [rows]
        for _ in range(self._history - 1):
            chain.append(before[chain[-1]])
        earlier = torch.stack(chain[1:], 1)
        stored = earlier.where(earlier >= 0, rows[:, None])
        past = torch.cat([self._read(buffer.states[stored]), buffer.actions[stored]], 2)
        return past.where(earlier[..., None] >= 0, torch.nan)
