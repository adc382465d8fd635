"""Devices, threads and memory."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from rlloop.support.errors import UserError

_PROCESS, _GROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
_SHARERS: list[None] = []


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
def computing(threads: int) -> Iterator[None]:
    """Torch as rlloop needs it in this thread, whatever the host has set; the host's settings then come back.

    It takes no more than this process's share of the cores, which joblib announces in NUMBA_NUM_THREADS.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    before, wanted = (torch.get_num_threads(), min(threads, cores, int(os.environ.get("NUMBA_NUM_THREADS", cores))))
    with ExitStack() as stack:
        if wanted != before:
            torch.set_num_threads(wanted)
            stack.callback(torch.set_num_threads, before)
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if not torch.empty(0).is_cpu:
            stack.enter_context(torch.device("cpu"))
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def sharing_device() -> Iterator[None]:
    """Around the life of a second thread that computes. Graph capture and torch's TF32 switch are process-wide."""
    _SHARERS.append(None)
    try:
        yield
    finally:
        _SHARERS.pop()


def device_is_shared() -> bool:
    return bool(_SHARERS)


def readable(tensor: torch.Tensor) -> bool:
    """Whether code may look at its values to save work: not on a GPU, which would have to wait, nor in a trace."""
    return tensor.is_cpu and not torch.compiler.is_exporting()


def check_memory(needed: float, device: torch.device, what: str, fix: str) -> None:
    total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else _host_memory()
    if needed > total:
        raise UserError(f"{what} needs about {needed / 1e9:,.1f} GB, and {device} allows {total / 1e9:,.1f} GB: {fix}")


def _host_memory() -> float:
    """The least of the machine's memory, its container's, and what `ulimit` leaves this process."""
    if sys.platform == "win32":
        return math.inf
    import resource

    page = os.sysconf("SC_PAGE_SIZE")
    limits = [os.sysconf("SC_PHYS_PAGES") * page, *_container_limits()]
    pages = _read(_PROCESS / "statm").split() or ["0"] * 6
    for kind, used in ((resource.RLIMIT_AS, pages[0]), (resource.RLIMIT_DATA, pages[5])):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(limit - int(used) * page)
    return min(limits)


def _container_limits() -> Iterator[int]:
    """Those of this process's control groups and their ancestors, in either version of their layout."""
    for line in _read(_PROCESS / "cgroup").splitlines():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for folder in (group, *group.parents):
            for file in (_GROUPS / folder / "memory.max", _GROUPS / "memory" / folder / "memory.limit_in_bytes"):
                if (text := _read(file).strip()).isdigit():
                    yield int(text)


def _read(file: Path) -> str:
    return file.read_text() if os.access(file, os.R_OK) else ""
