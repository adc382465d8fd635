"""What `auto` stands for."""

import copy
from typing import Any, NamedTuple

from gymnasium import Space, spaces

from rlloop.envs.columns import Columns
from rlloop.envs.pictures import Picture
from rlloop.envs.spaces import is_discrete, observation_size
from rlloop.support.keys import dotted

# Counts of observations and actions together.
TINY = 5  # up to here, the recipe for a value of states is the default
SMALL = 10  # up to here, the model is accurate enough to look further ahead, and to explore by
_FEW_ACTIONS = 7  # with more, the actor finds the critics' overestimates faster than data corrects them
RESOLUTIONS = {"cpu": 48, "cuda": 96}

# Where no recipe says otherwise. They suit a value of states, or none.
PLAIN: dict[str, Any] = {
    "discount": 0.99,
    "planner.horizon": 20,
    "planner.population": 32,
    "planner.iterations": 2,
    "planner.knots": 0,
    "planner.solver_iterations": 0,
    "planner.moves": 12,
    "planner.linearisations": 0,
    "planner.setpoint_rate": None,
    "planner.elite_fraction": 0.1,
    "planner.rank_decay": 0.5,
    "planner.init_std": 2.0,
    "planner.std_ratio": 40.0,
    "model.history": 1,
    "model.method": "least_squares",
    "model.linear": False,
    "model.observer_speed": 1.0,
    "model.resolution": 0,
    "model.code": 16,
    "model.members": 3,
    "model.hidden": [64, 64],
    "model.sample_noise": True,
    "model.taper": 0,
    "model.learning_rate": 5e-3,
    "value.learned": True,
    "value.kind": "state",
    "value.hidden": [64, 64],
    "value.horizon": 5,
    "value.imagined": 0.9,
    "value.nudge": 0.0,
    "value.imitation": 30.0,
    "value.learning_rate": 2e-3,
    "value.restraint": 0.0,
    "value.updates": 0.5,
    "value.pessimism": 1.0,
    "explore.warmup": 200,
    "explore.episodes": 0,
    "explore.correlation": 0.8,
    "explore.reach": 1.0,
    "explore.bonus": 1.0,
    "explore.noise": 0.0,
    "offline.updates": 5000,
    "offline.holdout": 0.1,
    "offline.penalty": 1.0,
    "eval.every": 2000,
}


class Sizes(NamedTuple):
    observations: int
    actions: int  # 0 if they are discrete
    categorical: bool = False  # whether the observations and the actions are all discrete
    pictures: tuple[Picture, ...] = ()

    @property
    def total(self) -> int:
        return self.observations + self.actions

    @classmethod
    def of(cls, observation_space: Space, action_space: Space) -> "Sizes":
        actions = action_space.low.size if isinstance(action_space, spaces.Box) else 0
        size, pictures = observation_size(observation_space), tuple(Columns(observation_space).pictures)
        return cls(size, actions, not (actions or pictures) and is_discrete(observation_space), pictures)


def leading_recipe(sizes: Sizes, action_repeat: int) -> dict[str, Any]:
    """With a value of states, a long search does most of the work. Here a short one corrects the actor."""
    small = sizes.total <= SMALL
    recipe = {
        "discount": round(0.99**action_repeat, 4),
        "planner.horizon": 20 if small else 5,
        "planner.elite_fraction": 0.25,
        "planner.rank_decay": 0.75,
        "planner.init_std": 1.0,
        "planner.std_ratio": 10.0,
        "model.members": 2,
        "model.hidden": [128, 128, 128],
        "model.sample_noise": False,
        "model.taper": 10_000,
        "model.learning_rate": 3e-3,
        "value.hidden": [128, 128],
        "value.horizon": 5 if action_repeat == 1 else 3,
        "value.imagined": 0.0,
        "value.imitation": 0.5,
        "value.updates": float(min(action_repeat, 4)),
        "value.pessimism": float(sizes.actions > _FEW_ACTIONS),
        "explore.warmup": 500,
        "explore.episodes": 0 if small else 5,
        "explore.correlation": 0.6 if small else 0.3,
        "explore.bonus": 0.2 if small else 0.0,
        "explore.noise": 0.2,
        "eval.every": 10_000,
    }
    if sizes.actions and not small and action_repeat == 1:  # wild noise topples a body, and it learns to move so
        recipe |= {"explore.reach": 0.5, "explore.correlation": 0.0}
        if not sizes.pictures:  # a fine step does little, beside the critics' errors
            recipe["value.nudge"] = 0.3
    if sizes.actions > _FEW_ACTIONS and action_repeat == 1:  # a wide search would mostly find those errors
        recipe |= {"value.imitation": 1.0, "value.restraint": 1.5, "value.learning_rate": 1e-3, "discount": 0.995}
        recipe |= {"value.nudge": 0.25, "planner.horizon": 3, "planner.init_std": 0.07}
        recipe |= {"explore.noise": 0.1, "explore.reach": 0.4}
    if not sizes.actions:  # a choice has no near neighbours, so the search must be wide and the noise large
        recipe |= {"planner.init_std": 2.0, "explore.noise": 0.8, "explore.episodes": 0, "value.horizon": 3}
        recipe["planner.horizon"] = 5  # so few candidates cannot search a longer sequence of choices
    if sizes.categorical:  # a Gaussian's mean lies between states, where no value was learned
        recipe |= {"planner.horizon": 0, "model.taper": 200, "model.hidden": [64, 64], "value.horizon": 1}
        recipe |= {"explore.bonus": 1.0, "explore.correlation": 0.3}
    return recipe


def picture_recipe(sizes: Sizes) -> dict[str, Any]:
    """A frame shows no motion, so the model needs memory."""
    recipe = {
        "planner.horizon": 3,
        "model.resolution": sizes.pictures[0].resolution,
        "model.code": 32,
        "model.history": 2,
        "model.linear": False,
        "model.hidden": [128, 128],
        "model.sample_noise": False,
        "model.taper": 1000,
    }
    if 0 < sizes.actions <= 2:
        recipe |= {"model.code": 16, "explore.reach": 1.0, "explore.correlation": 0.6}
    if not sizes.actions:  # in a game, one stray choice can lose
        recipe["explore.noise"] = 0.55
    return recipe


def plant_recipe(sizes: Sizes) -> dict[str, Any]:
    """For a table, or an env whose signals have roles: a long, smooth search on the model's mean, with no value."""
    return {
        "planner.horizon": 20,
        "planner.population": 64,
        "planner.iterations": 4,
        "planner.knots": 3 if sizes.actions else 0,
        "planner.solver_iterations": 40,
        "planner.init_std": 1.0,
        "planner.std_ratio": 5.0,
        "planner.rank_decay": 0.6,
        "model.history": 16 if sizes.total <= 64 else 1,
        "model.linear": True,
        "model.members": 4,
        "model.hidden": [32, 32],
        "model.sample_noise": False,
        "model.taper": 500,
        "value.learned": False,
        "value.kind": "state",
        "explore.correlation": 0.9,
        "explore.bonus": 0.0,
        "offline.holdout": 0.2,
        "offline.penalty": 0.0,
    }


def left_open(tree: dict[str, Any]) -> list[str]:
    return [key for key, value in dotted(tree).items() if key in PLAIN and isinstance(value, str) and value == "auto"]


def with_settings(tree: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    tree = copy.deepcopy(tree)
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (tree[section] if section else tree)[name] = copy.deepcopy(value)
    return tree
