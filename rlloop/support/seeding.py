"""Every random stream of a run, as a function of its seed and a counter.

Generators are reseeded at each decision and each round of learning. So a checkpoint needs only the
counters, and it means the same on any device.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(seed: int, stream: str, *counters: int) -> int:
    digest = hashlib.blake2b(repr((seed, stream, counters)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")


@contextmanager
def seeded_globally(seed: int, device: torch.device) -> Iterator[None]:
    """For a user's code that draws from torch's global generator, which is then put back as it was."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
