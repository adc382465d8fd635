"""Devices, threads and memory."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlloop.support.errors import UserError


def find_device(name: str, key: str = "device") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise UserError(f"{key} must be auto, cpu, cuda or cuda:N, not {name}")
    device = torch.device(name)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            why = "no GPU or driver was found" if torch.version.cuda else "this build of torch has no CUDA support"
            raise UserError(f"{key}={name}, but {why}: use {key}=cpu")
        if (device.index or 0) >= torch.cuda.device_count():
            raise UserError(f"{key}={name}, but there are {torch.cuda.device_count()} GPU(s), counted from cuda:0")
    return device


@contextmanager
def using_threads(threads: int) -> Iterator[None]:
    """No more than this process's share of the cores, which joblib announces in NUMBA_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    before, wanted = (torch.get_num_threads(), min(threads, cores, int(os.environ.get("NUMBA_NUM_THREADS", cores))))
    if wanted != before:
        torch.set_num_threads(wanted)
    try:
        yield
    finally:
        if wanted != before:
            torch.set_num_threads(before)


def check_memory(needed: float, device: torch.device, what: str, fix: str) -> None:
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if needed > total:
        raise UserError(f"{what} needs about {needed / 1e9:,.0f} GB, and {device} has {total / 1e9:,.0f} GB: {fix}")
