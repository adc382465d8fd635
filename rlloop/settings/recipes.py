"""The defaults that go with a value of actions, scaled by the env's spaces."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from gymnasium import Space, spaces

from rlloop.envs.spaces import observation_size

# Counts of observations and actions together.
TINY = 5  # up to here, the recipe for a value of states is the default
_SMALL = 10  # up to here, a narrow model is accurate enough to look further ahead


@dataclass
class Unset:
    """A setting that the user has left to the recipe."""

    default: Any


class Sizes(NamedTuple):
    observations: int
    actions: int  # 0 if they are discrete

    @classmethod
    def of(cls, observation_space: Space, action_space: Space) -> "Sizes":
        actions = action_space.low.size if isinstance(action_space, spaces.Box) else 0
        return cls(observation_size(observation_space), actions)


def action_recipe(sizes: Sizes, action_repeat: int) -> dict[str, Any]:
    """With a value of states, a long search does most of the work. Here a short one corrects the prior."""
    small = sum(sizes) <= _SMALL
    return {
        "discount": round(0.99**action_repeat, 4),
        "planner.horizon": 10 if small else 3,
        "planner.elite_fraction": 0.25,
        "planner.rank_decay": 0.75,
        "planner.init_std": 1.0,
        "planner.std_ratio": 10.0,
        "model.members": 2,
        "model.hidden": [64, 64] if small else [128, 128, 128],
        "model.sample_noise": False,
        "model.taper": 2500,
        "model.learning_rate": 3e-3,
        "value.hidden": [64, 64] if small else [128, 128],
        "value.horizon": 5 if action_repeat == 1 else 3,
        "value.updates": float(min(action_repeat, 4)),
        "explore.warmup": 500,
        "explore.correlation": 0.6,
        "explore.bonus": 1.0 if small else 0.0,
        "explore.noise": 0.2,
        "eval.every": 10_000,
    }


def fill(tree: dict[str, Any], recipe: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`tree` with each `Unset` replaced by the recipe's setting, or else by its default."""

    def settle(key: str, value: Any) -> Any:
        if isinstance(value, Unset):
            return recipe.get(key, value.default)
        return fill(value, recipe, f"{key}.") if isinstance(value, dict) else value

    return {name: settle(f"{prefix}{name}", value) for name, value in tree.items()}
