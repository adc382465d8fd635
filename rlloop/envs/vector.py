"""The training envs, stepped together: in this process, or each in its own."""

import multiprocessing
import pickle
import signal
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rlloop.envs.flat import FlatEnv
from rlloop.envs.info import Info
from rlloop.support.errors import UserError

# A terminal or a scheduler sends these to every process. The run saves, and then closes its workers itself.
_PARENTS = ("SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_GONE = (EOFError, ConnectionError)


class Outcome(NamedTuple):
    obs: np.ndarray  # [O]
    reward: float
    terminated: bool
    truncated: bool
    episode_steps: int
    info: Info


class _Member(gym.Wrapper):
    """Gymnasium calls a method on all envs alike, so each picks out its own share of the argument."""

    env: FlatEnv

    def __init__(self, env: FlatEnv, index: int) -> None:
        super().__init__(env)
        self._index = index

    def begin(self, seeds: dict[int, int]) -> tuple[np.ndarray, Info] | None:
        return (self.env.reset(seed=seeds[self._index])[0], self.env.info) if self._index in seeds else None

    def play(self, actions: dict[int, np.ndarray]) -> Outcome | None:
        if self._index not in actions:
            return None
        return Outcome(*self.env.step(actions[self._index])[:4], self.env.episode_steps, self.env.info)

    def safely(self, method: str, shares: dict[int, Any]) -> Any:
        """In a worker. Gymnasium sends an exception by pickle, and waits for ever if that fails."""
        try:
            return getattr(self, method)(shares)
        except Exception as error:
            raise _portable(error) from None


class Envs:
    """They are reset by hand. Autoreset would either invent a step from the final observation or hide that one."""

    def __init__(self, makers: Sequence[Callable[[], FlatEnv]], name: str, borrowed: bool, parallel: bool) -> None:
        self.name, self.borrowed, self._parallel = name, borrowed, parallel
        members = [partial(_member, make, i, parallel) for i, make in enumerate(makers)]
        kind: Any = partial(AsyncVectorEnv, shared_memory=False, daemon=False) if parallel else SyncVectorEnv
        self._vector: Any = None
        with self._naming_the_dead():
            self._vector = kind(members, autoreset_mode=AutoresetMode.DISABLED)
        self.observed: int = self._vector.single_observation_space.shape[0]

    def __len__(self) -> int:
        return int(self._vector.num_envs)

    def begin(self, seeds: dict[int, int]) -> dict[int, tuple[np.ndarray, Info]]:
        """Resets the envs that have a seed; gives their observations and infos."""
        return self._call("begin", seeds)

    def play(self, actions: dict[int, np.ndarray]) -> dict[int, Outcome]:
        """Steps the envs that have an action[V]."""
        return self._call("play", actions)

    def close(self) -> None:
        if not self._parallel:
            return
        with suppress(Exception):  # a worker may be dead, or stuck in a step
            self._vector.close(timeout=5)
        for process in self._vector.processes:
            process.kill()
            process.join()
        self._vector.closed = True

    def _call(self, method: str, shares: dict[int, Any]) -> dict[int, Any]:
        with self._naming_the_dead():
            answers = self._vector.call(*["safely"] * self._parallel, method, shares)
        return {i: answers[i] for i in shares}

    @contextmanager
    def _naming_the_dead(self) -> Iterator[None]:
        try:
            yield
        except _GONE as error:
            if not self._parallel:
                raise
            for process in (processes := getattr(self._vector, "processes", [])):
                process.join(0.2 / len(processes))
            dead = [f"env {i} (exit code {p.exitcode})" for i, p in enumerate(processes) if p.exitcode is not None]
            raise UserError(f"{self.name}: the process of {' and '.join(dead) or 'an env'} has died") from error


def _member(make: Callable[[], FlatEnv], index: int, parallel: bool) -> _Member:
    if parallel and multiprocessing.current_process().name.startswith("Worker<AsyncVectorEnv>"):
        for name in _PARENTS:
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), signal.SIG_IGN)
        torch.set_num_threads(1)  # a fork has none of the parent's threads, and would wait for them
    return _Member(make(), index)


def _portable(error: Exception) -> Exception:
    """It, if it survives a pickle and Gymnasium's way of raising it again; or else its name and its traceback."""
    with suppress(Exception):
        type(error)(pickle.loads(pickle.dumps(error)))
        return error
    return RuntimeError("".join(traceback.format_exception(error)).strip())
