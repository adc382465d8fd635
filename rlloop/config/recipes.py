"""What `auto` stands for: budgets that grow with the spaces' sizes, and the defaults of pictures and of plants."""

import math
from typing import Any, NamedTuple

from gymnasium import Space, spaces

from rlloop.envs.columns import Columns
from rlloop.envs.pictures import Picture
from rlloop.envs.spaces import is_discrete, observation_size

RESOLUTIONS = {"cpu": 48, "cuda": 96}


class Sizes(NamedTuple):
    observations: int
    actions: int  # 0 if they are discrete
    categorical: bool = False  # whether the observations and the actions are all discrete
    pictures: tuple[Picture, ...] = ()

    @property
    def total(self) -> int:
        """Discrete actions count as one."""
        return self.observations + max(self.actions, 1)

    @classmethod
    def of(cls, observation_space: Space, action_space: Space) -> "Sizes":
        actions = action_space.low.size if isinstance(action_space, spaces.Box) else 0
        size, pictures = observation_size(observation_space), tuple(Columns(observation_space).pictures)
        return cls(size, actions, not (actions or pictures) and is_discrete(observation_space), pictures)


def budgets(sizes: Sizes, action_repeat: int, history: int) -> dict[str, Any]:
    """A larger task gets wider networks and a longer warm-up, and pays for them with members and with its horizon.

    Critics of a state with a history are less accurate, and a long search would mostly find their errors.
    """
    size = sizes.total
    width = 32 * _between(2, math.sqrt(1.2 * size), 4)
    return {
        "planner.horizon": max(_between(3, 100 / size, 20) // history, 3),
        "model.members": _between(2, 20 / size, 3),
        "model.hidden": [width] * _between(2, width / 40, 3),
        "value.hidden": [width, width],
        "value.updates": float(min(2 * action_repeat, 8)),
        "explore.warmup": 50 * _between(4, size**2 / 5, 30),
        "explore.correlation": _correlation(0.8, sizes),
    }


def categorical_recipe(searches: bool) -> dict[str, Any]:
    """A Gaussian's mean lies between states, where no value was learned. So the critics act alone, if they may."""
    return {
        "planner.horizon": 20 * searches,
        "model.hidden": [64, 64],
        "model.taper": 200,
        "value.horizon": 1,  # with no imagined steps, nothing offsets the cost of exploring in a longer target
    }


def picture_recipe(sizes: Sizes) -> dict[str, Any]:
    """A frame shows no motion, so the model needs memory."""
    return {
        "planner.horizon": 3,
        "model.resolution": sizes.pictures[0].resolution,
        "model.code": min(8 + 8 * sizes.actions, 32) if sizes.actions else 32,
        "model.history": 2,
        "model.linear": False,
        "model.hidden": [128, 128],
        "model.taper": 1000,
        "value.least_discount": 1.0,  # or a poor code's errors would shorten the horizon past what the task needs
        "explore.warmup": 1000,
        "explore.correlation": _correlation(0.6, sizes),
    }


def plant_recipe(sizes: Sizes) -> dict[str, Any]:
    """For a table, or an env whose signals have roles: a long, smooth search on the model's mean, with no value."""
    return {
        "planner.horizon": 20,
        "planner.population": 64,
        "planner.iterations": 4,
        "planner.offsets": False,
        "planner.knots": 3 if sizes.actions else 0,
        "planner.solver_iterations": 40,
        "planner.elite_fraction": 0.1,
        "planner.init_std": 1.0,
        "planner.std_ratio": 5.0,
        "planner.rank_decay": 0.6,
        "model.history": 16 if sizes.total <= 64 else 1,
        "model.linear": True,
        "model.members": 4,
        "model.hidden": [32, 32],
        "model.taper": 500,
        "model.learning_rate": 5e-3,
        "value.learned": False,
        "value.hidden": [64, 64],
        "explore.warmup": 200,
        "explore.correlation": 0.9,
        "explore.bonus": 0.0,
        "explore.noise": 0.0,
        "offline.holdout": 0.2,
        "offline.penalty": 0.0,
        "eval.every": 2000,
    }


def _correlation(single: float, sizes: Sizes) -> float:
    """Low enough that no body is thrown over. A discrete choice that is held acts at full strength."""
    return round(single**sizes.actions, 2) if sizes.actions else 0.3


def _between(low: int, wanted: float, high: int) -> int:
    return min(max(round(wanted), low), high)
