"""What `auto` means in the config: the settings of one of two recipes, scaled by the env's spaces."""

import copy
from contextlib import suppress
from typing import Any, NamedTuple

from gymnasium import Space, spaces

from rlloop.envs.spaces import observation_size

AUTO = "auto"
# Counts of observations and actions together.
TINY = 5  # up to here, the recipe for a value of states is the default
_SMALL = 10  # up to here, a narrow model is accurate enough to look further ahead


class Sizes(NamedTuple):
    observations: int
    actions: int  # 0 if they are discrete

    @classmethod
    def of(cls, observation_space: Space, action_space: Space) -> "Sizes":
        actions = action_space.low.size if isinstance(action_space, spaces.Box) else 0
        return cls(observation_size(observation_space), actions)


def fill(tree: dict[str, Any], kind: str, sizes: Sizes | None = None, action_repeat: int = 1) -> dict[str, Any]:
    """`tree` with each `auto` replaced by the setting that goes with this `kind` of value."""
    small = sizes is None or sum(sizes) <= _SMALL
    # With a value of states, a long search does most of the work. With one of actions, a short one corrects the prior.
    table: dict[str, tuple[Any, Any]] = {
        "value.kind": ("state", "action"),
        "discount": (0.99, round(0.99**action_repeat, 4)),
        "planner.horizon": (20, 10 if small else 3),
        "model.members": (3, 2),
        "model.hidden": ([64, 64], [64, 64] if small else [128, 128, 128]),
        "model.sample_noise": (True, False),
        "model.taper": (0, 2500),
        "model.learning_rate": (5e-3, 3e-3),
        "value.hidden": ([64, 64], [64, 64] if small else [128, 128]),
        "value.horizon": (5, 3),
        "value.updates": (0.5, 1.0),
        "explore.warmup": (200, 500),
        "explore.correlation": (0.8, 0.6),
        "explore.bonus": (1.0, 1.0 if small else 0.0),
        "explore.noise": (0.0, 0.2),
        "eval.every": (2000, 10_000),
    }
    tree = copy.deepcopy(tree)
    with suppress(KeyError, TypeError):  # the schema names what is missing or misshapen
        if str(tree["planner"]["_target_"]).startswith("rlloop."):
            table["planner.elite_fraction"], table["planner.rank_decay"] = (0.1, 0.25), (0.5, 0.75)
            table["planner.init_std"], table["planner.std_ratio"] = (2.0, 1.0), (40.0, 10.0)
    for key, settings in table.items():
        section, _, name = key.rpartition(".")
        with suppress(KeyError, TypeError):
            node = tree[section] if section else tree
            if node[name] == AUTO:
                node[name] = settings[kind == "action"]
    return tree
