"""Finding the user's code by its import path."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from rlloop.support.errors import UserError, missing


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
        if module == "shimmy":
            raise UserError(f"{key}: {missing(module, 'dmc')}") from error
        raise UserError(f"{key}: there is no module {module}; install it, or run from its folder") from error


def path_of(thing: Any, key: str) -> str:
    """The import path of a class or a function, which is how a run remembers it."""
    module, name = getattr(thing, "__module__", None), getattr(thing, "__qualname__", "<>")
    if module is None or "<" in name or locate(f"{module}:{name}", key) is not thing:
        raise UserError(f"{key}: {thing!r} has no import path; define it by name at the top level of a module")
    return f"{module}:{name}" if "." in name else f"{module}.{name}"


def check_arguments(function: Callable[..., Any], key: str, whole: bool, /, *args: Any, **kwargs: Any) -> None:
    """Refuses arguments that it does not take; and if these are the `whole` lot, the lack of any that it needs."""
    signature = inspect.signature(function)
    try:
        (signature.bind if whole else signature.bind_partial)(*args, **kwargs)
    except TypeError as error:
        known = ", ".join(signature.parameters) or "no arguments"
        raise UserError(f"{key}: {error}; it takes {known}") from error
