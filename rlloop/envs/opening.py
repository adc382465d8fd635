"""Opening several copies of an env, which not every env allows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from rlloop.envs.flat import FlatEnv


def open_more(make: Callable[[], FlatEnv], envs: list[FlatEnv], count: int, stack: ExitStack) -> str | None:
    """Adds to `envs` until they are `count`, each a plant of its own. If they stay fewer, it says why."""
    while len(envs) < count:
        try:
            env = make()
        except Exception as error:  # a port or a licence is refused in any of its library's ways
            if not envs:
                raise
            return f"opening it again raised {type(error).__name__}: {error}"
        for other in envs:
            if env.unwrapped is other.unwrapped:
                other.borrowed = True
                return "making it again gives the same object"
        envs.append(stack.enter_context(env))
    return None


@contextmanager
def opened(make: Callable[[], FlatEnv], count: int, ready: Sequence[FlatEnv] = ()) -> Iterator[list[FlatEnv]]:
    """From one to `count` envs, of which `ready` are the first, and stay open."""
    with ExitStack() as stack:
        envs = list(ready)
        open_more(make, envs, count, stack)
        yield envs
