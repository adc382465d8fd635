"""Imported first, so that a run can say how long its imports took."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager

STARTED = time.perf_counter()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Python's, which takes a fifth of the time of a large import and frees nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
