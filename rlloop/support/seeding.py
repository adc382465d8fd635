"""Every random stream of a run, as a function of its seed and a counter.

Generators are reseeded at each decision and each round of learning. So a checkpoint needs only the
counters, and it means the same on any device.
"""

import hashlib


def derive_seed(seed: int, stream: str, *counters: int) -> int:
    digest = hashlib.blake2b(repr((seed, stream, counters)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")
