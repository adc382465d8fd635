"""Holds back the signals that ask a run to stop, until it has saved."""

import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

# Slurm announces a pre-emption or a time limit with SIGUSR2, and submitit's handler then requeues the job.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK", "SIGXCPU", "SIGUSR1", "SIGUSR2")
_NUMBERS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Signals:
    def __init__(self, announce: Callable[[], None]) -> None:
        self.waiting: list[int] = []
        self._announce = announce
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # An ignored signal, as under nohup, stays so; a handler that Python did not install cannot be put back.
            heard = [number for number in _NUMBERS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
            self._previous = {number: signal.signal(number, self._hold) for number in heard}
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        self._release()
        while self.waiting and kind is None:
            signal.raise_signal(self.waiting.pop(0))

    def deliver(self) -> None:
        """Pass the held signals on to their earlier handlers. If those let the process live, so does the run."""
        with suppress(OSError):  # after SIGHUP there is no terminal
            self._announce()
        self.__exit__(None)
        self.__enter__()

    def _hold(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and number in self.waiting:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.waiting.append(number)

    def _release(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
