"""How the commands end: bad input is one message, and a fault in code keeps its traceback."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rlloop.support.errors import UserError


@contextmanager
def command() -> Iterator[None]:
    warnings.formatwarning = lambda message, *args, **kwargs: f"warning: {message}\n"
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
