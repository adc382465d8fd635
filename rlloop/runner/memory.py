"""The settings that follow from an env's first rows."""

from typing import Any

from rlloop.config.recipes import Sizes
from rlloop.config.schema import Config
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.sampler import Uniform
from rlloop.envs.actions import Actions
from rlloop.identification import order_selection

_WIDEST = 64  # numbers in an observation and an action, past which a few hundred rows show nothing
_FEWEST = 100
_PLANT = 10  # such numbers, past which a body's contacts are too easily taken for noise or dead time


def awaits_rows(config: Config, sizes: Sizes) -> bool:
    return "model.history" in config.auto and not (config.is_plant or sizes.categorical) and sizes.total <= _WIDEST


def enough_rows(config: Config) -> int:
    """A dataset is judged as it is, before any learning."""
    return (
        1 if config.dataset else min(max(config.explore.warmup, _FEWEST), order_selection.ROWS, config.buffer.capacity)
    )


def select_history(config: Config, buffer: ReplayBuffer, actions: Actions) -> dict[str, Any]:
    """None at all, if the observation is the whole state."""
    steps = next(
        Uniform(buffer, history=order_selection.LONGEST).newest(order_selection.ROWS).pieces(order_selection.ROWS)
    )
    assert steps.past is not None
    size = steps.states.shape[1]
    normalised = (actions.encode(x.to(actions.device)).to(x.device) for x in (steps.actions, steps.past[..., size:]))
    found = order_selection.assess(steps, *normalised)
    # A plant's recipe has no value, which only a small task that never ends can do without. Nor has it an actor to
    # copy demonstrations, whose actions are as gentle as a controller's.
    small = size + actions.size <= _PLANT
    suits = small and not (actions.groups or steps.dones.any()) and (found.noisy or not config.dataset)
    if found.slow and suits and ("model.linear" in config.auto or config.model.linear):
        return {"model.linear": True, "signals.disturbances": list(found.held), "signals.max_missing": None}
    return {"model.history": found.history} if found.history > 1 else {}
