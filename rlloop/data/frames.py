"""A buffer for observations with pictures. Each frame is stored once, as bytes, and the rows hold its tag."""

import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlloop.data.buffer import ReplayBuffer
from rlloop.envs.columns import Columns
from rlloop.envs.pictures import WORD

TAGS = 2**24  # a tag is a frame's serial number modulo this, which float32 holds exactly
MAX_ROWS = TAGS // 4


class Frames:
    """A frame is the pixels of one observation. A user's loop files them while another thread learns."""

    def __init__(self, columns: Columns, streams: int) -> None:
        self.columns, self.recent = columns, 2 * streams  # a step's first frame is among this many last ones
        self.oldest = self.count = 0
        self._bytes: dict[int, bytes] = {}
        self.lock = threading.Lock()

    def filed(self, obs: np.ndarray) -> np.ndarray:
        """obs[K,O] -> its vector parts and its frame's tag, [K,*]. Rows that are filed already stay as they are."""
        if obs.shape[1] != self.columns.size:
            return obs
        vectors, pixels = self.columns.split(torch.tensor(obs, dtype=torch.float32))
        stored = pixels.byte().numpy() if self.columns.depth == 1 else (pixels * WORD).round().numpy().astype("<u2")
        tags = [self._serial_of(frame.tobytes()) % TAGS for frame in stored]
        return np.column_stack([vectors.numpy(), tags]).astype(np.float32)

    def unfiled(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """rows[K,*] -> their vector parts, and their pixels."""
        return rows[:, :-1], self.pixels(self.serials(rows[:, -1]).tolist()).to(rows.device)

    def serials(self, tags: Tensor) -> Tensor:
        return self.oldest + (tags.long() - self.oldest) % TAGS

    def pixels(self, serials: Iterable[int]) -> Tensor:
        """-> [K,*], from 0 to 255"""
        data = self.stored(serials)
        return torch.from_numpy(data if self.columns.depth == 1 else data.view("<u2") / np.float32(WORD))

    def stored(self, serials: Iterable[int]) -> np.ndarray:
        """-> bytes[K,*]"""
        data = bytearray().join(map(self._bytes.__getitem__, serials))
        return np.frombuffer(data, np.uint8).reshape(-1, self.columns.pixels * self.columns.depth)

    def append(self, frame: bytes) -> None:
        self._bytes[self.count] = frame
        self.count += 1

    def forget(self, before: int) -> None:
        with self.lock:
            for serial in range(self.oldest, before):
                del self._bytes[serial]
            self.oldest = max(self.oldest, before)

    def _serial_of(self, frame: bytes) -> int:
        with self.lock:
            for serial in reversed(range(max(self.oldest, self.count - self.recent), self.count)):
                if self._bytes[serial] == frame:
                    return serial
            self.append(frame)
            return self.count - 1


class FrameBuffer(ReplayBuffer):
    def __init__(self, capacity: int, frames: Frames, action_dim: int, device: str | torch.device = "cpu") -> None:
        super().__init__(capacity, frames.columns.vectors + 1, action_dim, device)
        self.frames = frames

    def add(self, state: Any, action: Any, reward: Any, next_state: Any, *flags: Any, **stream: Any) -> None:  # type: ignore[override]
        """One transition."""
        before, after = self.frames.filed(np.stack([state, next_state]))
        super().add(before, action, reward, after, *flags, **stream)
        if self._added > self.capacity:  # no later row names a frame much older than this row does
            self.frames.forget(int(self.frames.serials(self.states[self.pointer, -1])) - self.frames.recent)

    def _extend(self, *columns: np.ndarray, stream: int = 0, next_missing: np.ndarray | None = None) -> None:
        states, actions, rewards, next_states, *flags = columns
        pairs = np.stack([np.atleast_2d(states), np.atleast_2d(next_states)], 1)
        filed = self.frames.filed(pairs.reshape(-1, pairs.shape[2]))
        super()._extend(filed[::2], actions, rewards, filed[1::2], *flags, stream=stream, next_missing=next_missing)
