"""The error that the commands show as one message, with no traceback."""

import importlib
from types import ModuleType


class UserError(ValueError):
    """Bad input. The message names the cause and the fix."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{module} is not installed: run `pip install '.[{extra}]'` in the rlloop checkout") from error
