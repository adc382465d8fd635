"""Imported first, so that a run can say how long its imports took."""

import time

STARTED = time.perf_counter()
