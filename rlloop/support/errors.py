"""The error that the commands show as one message, with no traceback."""

import importlib
import sys
from types import ModuleType


class UserError(ValueError):
    """Bad input. The message names the cause and the fix."""


def missing(name: str, extra: str) -> str:
    """The line holds however rlloop was installed: pip keeps this copy, and adds the extra's packages."""
    return f'{name} is not installed: run `{sys.executable} -m pip install "rlloop[{extra}]"`'


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(missing(module, extra)) from error


def first_cause(error: BaseException) -> str:
    """A fault inside a capture is followed by a vaguer one when the capture ends."""
    while (earlier := error.__cause__ or error.__context__) is not None:
        error = earlier
    return str(error).strip().partition("\n")[0]
