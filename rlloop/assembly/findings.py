"""The settings that follow from an env's first rows."""

from typing import Any

from rlloop.data.buffer import ReplayBuffer
from rlloop.data.sampler import Uniform
from rlloop.envs.actions import Actions
from rlloop.learners import memory
from rlloop.settings.config import Config
from rlloop.settings.recipes import SMALL, Sizes

_WIDEST = 64  # numbers in an observation and an action, past which a few hundred rows show nothing
_FEWEST = 100


def awaits_rows(config: Config, sizes: Sizes) -> bool:
    return "model.history" in config.auto and not (config.is_plant or sizes.categorical) and sizes.total <= _WIDEST


def enough_rows(config: Config) -> int:
    """A dataset is judged as it is, before any learning."""
    return 1 if config.dataset else min(max(config.explore.warmup, _FEWEST), memory.ROWS, config.buffer.capacity)


def findings(config: Config, buffer: ReplayBuffer, actions: Actions) -> dict[str, Any]:
    """None at all, if the observation is the whole state."""
    steps = next(Uniform(buffer, history=memory.LONGEST).newest(memory.ROWS).pieces(memory.ROWS))
    assert steps.past is not None
    size = steps.states.shape[1]
    points = (actions.encode(x.to(actions.device)).to(x.device) for x in (steps.actions, steps.past[..., size:]))
    found = memory.assess(steps, *points)
    # A plant's recipe has no value, which only a small task that never ends can do without.
    suits = not (actions.groups or steps.dones.any()) and size + actions.size <= SMALL
    if found.slow and suits and ("model.linear" in config.auto or config.model.linear):
        return {"model.linear": True, "signals.disturbances": list(found.held), "signals.max_missing": None}
    return {"model.history": found.history, "model.sample_noise": False} if found.history > 1 else {}
