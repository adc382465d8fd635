"""Notices an agent that learns to end its episodes because every step costs."""

import warnings
from collections import deque

import numpy as np

from rlloop.training.recorder import Ended

_FIRST, _LATEST = 5, 8  # episodes that are compared
_QUITS, _SHORTER = 6, 0.7  # how many of the latest must look like quitting, and how short they must be


class QuittingWatch:
    def __init__(self) -> None:
        self._first: list[int] = []
        self._latest: deque[Ended] = deque(maxlen=_LATEST)
        self._warned = False

    def see(self, episode: Ended) -> None:
        if len(self._first) < _FIRST:
            self._first.append(episode.steps)
            return
        self._latest.append(episode)
        if self._warned or sum(map(_may_have_quit, self._latest)) < _QUITS:
            return
        before, now = np.mean(self._first), np.mean([latest.steps for latest in self._latest])
        if now < _SHORTER * before:
            self._warned = True
            warnings.warn(
                f"steps cost, and episodes now end after {now:.0f} steps, down from {before:.0f}. If those ends are "
                "failures, the agent is quitting to save the cost: set terminal_reward, on the scale of your returns",
                stacklevel=1,
            )


def _may_have_quit(episode: Ended) -> bool:
    """An end that pays, or that the env calls a success, is a goal."""
    return episode.terminated and episode.reward < 0 and episode.last_reward <= 0 and not episode.success
