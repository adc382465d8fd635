"""The kinds of value: all that depends on `value.kind`."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlloop.assembly.parts import Parts
from rlloop.learners.action_value import ActionValueLearner
from rlloop.learners.experience import Experience
from rlloop.learners.state_value import StateValueLearner
from rlloop.models.value import Value
from rlloop.protocols import Learner
from rlloop.settings.config import MAY_CHANGE, Config, fixed_differences
from rlloop.settings.recipes import TINY, Sizes, action_recipe, plant_recipe
from rlloop.support.errors import UserError
from rlloop.support.keys import dotted, under


@dataclass(frozen=True)
class Kind:
    value: Callable[..., Value]  # takes the arguments of `Value`
    learner: Callable[[Value, Experience, Parts], Learner]
    recipe: Callable[[Sizes, int], dict[str, Any]] = lambda sizes, action_repeat: {}
    leads: bool = False  # whether the prior does most of the work, and the search only corrects it


def _state_learner(value: Value, experience: Experience, parts: Parts) -> Learner:
    v, agent = parts.config.value, parts.agent
    settings = (parts.config.discount, v.batch_size, v.horizon, v.candidates, v.real_weight, v.learning_rate)
    return StateValueLearner(value, experience, parts.accelerator, agent.imagination, agent.objective, *settings)


def _action_learner(value: Value, experience: Experience, parts: Parts) -> Learner:
    v = parts.config.value
    settings = (parts.config.discount, v.batch_size, v.horizon, v.learning_rate)
    return ActionValueLearner(value, experience, parts.accelerator, *settings)


KINDS = {
    "state": Kind(Value, _state_learner),
    "action": Kind(partial(Value, of_actions=True), _action_learner, action_recipe, leads=True),
}


def kind_of(config: Config) -> Kind:
    if config.value.kind not in KINDS:
        raise UserError(f"value.kind must be one of {', '.join(KINDS)}, not {config.value.kind}")
    return KINDS[config.value.kind]


def settle(
    config: Config, sizes: Sizes, earlier: dict[str, Any] | None = None, found: dict[str, Any] | None = None
) -> Config:
    """Fills in what was left at `auto`, where `found` is what the data suggests.

    A run under way, whose config is `earlier`, keeps what it began with.
    """
    begun = {key: value for key, value in dotted(earlier or {}).items() if not under(key, MAY_CHANGE)}
    signals, forced = config.signals, "value.kind" not in config.auto and kind_of(config).leads
    plant = plant_recipe(sizes) if config.from_table or signals.setpoints or signals.disturbances else {}
    if "value.kind" not in config.auto:  # whoever chooses a kind wants a value
        plant.pop("value.learned", None)
    choices = {"value.kind": _best_kind(config, sizes), "planner.force_offsets": forced}
    choices |= {"model.linear": config.model.history > 1 or config.limits.on_state}
    config = config.following({key: begun.get(key, choice) for key, choice in choices.items()} | plant | (found or {}))
    if config.value.learned:
        if kind_of(config).leads and not sizes.actions:
            raise UserError("value.kind=action follows the gradient of Box actions: use value.kind=state here")
        recipe = kind_of(config).recipe(sizes, config.env.action_repeat)
        # A user's own warm-up is not drawn out.
        config = config.following(recipe | ({} if "explore.warmup" in config.auto else {"explore.episodes": 0}))
        if config.discount == 1:
            raise UserError("discount must be below 1 with value=learned: lower it, or set value=none")
    elif plant:
        config = config.following({"discount": 1.0})
    if not config.model.linear and (config.model.history > 1 or plant):
        raise UserError("model.history, signals.* and tables need model.linear=true")
    today, kept = dotted(config.plain()), config.following(begun)
    changes = [f"{key}={value}" for key, value in dotted(kept.plain()).items() if value != today.get(key)]
    if changes and earlier and not fixed_differences(earlier, kept.plain()):
        warnings.warn(f"this run goes on as it began, with {', '.join(changes)}; a new one would not", stacklevel=1)
    return kept


def _best_kind(config: Config, sizes: Sizes) -> str:
    """A value of actions has no guard against leaving a dataset."""
    suits = config.value.learned and config.dataset is None
    return "action" if suits and sizes.actions and sum(sizes) > TINY else "state"
