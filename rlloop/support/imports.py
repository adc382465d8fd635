"""Finding the user's code by its import path."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from rlloop.support.errors import UserError


def locate(path: str, key: str) -> Callable[..., Any]:
    """The callable at `module.name` or `module:name`. An error inside that module keeps its traceback."""
    module, _, name = path.partition(":") if ":" in path else path.rpartition(".")
    if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
        raise UserError(f"{key}={path} is not an import path such as my_module.my_function")
    import_module(module, key)
    try:
        found = pkgutil.resolve_name(f"{module}:{name}")
    except AttributeError as error:
        raise UserError(f"{key}={path}: module {module} has no {name}") from error
    if not callable(found):
        raise UserError(f"{key}={path} is not a function or a class")
    return found


def import_module(module: str, key: str) -> None:
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        remedy = "install rlloop's dmc extra" if module == "shimmy" else "install it, or run from its folder"
        raise UserError(f"{key}: there is no module {module}; {remedy}") from error
