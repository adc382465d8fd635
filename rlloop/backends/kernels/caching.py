"""Numba's cache, made safe for kernels that span files."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:12]


def kernel(*signature: str, **options: Any) -> Callable[[Callable], Any]:
    """`njit`, cached where a folder can be written."""

    def compiled(function: Callable) -> Any:
        # Numba watches only a function's own file, and names its cache after the function.
        function.__qualname__ += f"_{_DIGEST}"
        try:
            return njit(*signature, cache=True, **options)(function)
        except RuntimeError:  # it found no such folder
            return njit(*signature, **options)(function)

    return compiled
