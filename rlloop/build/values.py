"""The kinds of value: all that depends on `value.kind`."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlloop.agent.actor_critic import ActorCritic
from rlloop.build.parts import Parts
from rlloop.config.recipes import TINY, Sizes, leading_recipe, picture_recipe, plant_recipe
from rlloop.config.schema import MAY_CHANGE, Config, fixed_differences
from rlloop.protocols import Learner
from rlloop.support.errors import UserError
from rlloop.support.keys import dotted, under
from rlloop.training.actor_critic import ActorCriticLearner
from rlloop.training.experience import Experience
from rlloop.training.one_step_expansion import OneStepExpansion
from rlloop.training.value_expansion import ValueExpansion


def _learner(value: ActorCritic, experience: Experience, parts: Parts) -> Learner:
    v, agent = parts.config.value, parts.agent
    settings = (parts.config.discount, v.batch_size, v.horizon, v.learning_rate, (v.imitation, v.restraint))
    imagining, expansion, one_step = (agent.imagination, agent.objective, v.imagined), None, None
    if v.imagined and v.nudge:
        one_step = OneStepExpansion(*imagining, v.nudge, None if v.restraint else value.can_end)
    elif v.imagined:
        expansion = ValueExpansion(value, *imagining, v.horizon, v.candidates)
    return ActorCriticLearner(value, experience, parts.backend, *settings, expansion, one_step)


@dataclass(frozen=True)
class Kind:
    learner: Callable[[ActorCritic, Experience, Parts], Learner] = _learner
    recipe: Callable[[Sizes, int], dict[str, Any]] = lambda sizes, action_repeat: {}
    leads: bool = False  # whether the value does most of the work, and the search only corrects it


KINDS = {"state": Kind(), "action": Kind(recipe=leading_recipe, leads=True)}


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
    forced, found = "value.kind" not in config.auto and kind_of(config).leads, found or {}
    plant = plant_recipe(sizes) if config.is_plant or found.get("model.linear") else {}
    found = found | (picture_recipe(sizes) if sizes.pictures else {})
    config = copy.copy(config)
    config.auto |= found.keys() & {"signals.disturbances", "signals.max_missing", "buffer.capacity"}
    if "value.kind" not in config.auto:  # whoever chooses a kind wants a value
        plant.pop("value.learned", None)
    choices = {"value.kind": _best_kind(config, sizes), "planner.force_offsets": forced}
    choices |= {"model.linear": config.model.history > 1 or config.limits.on_state}
    config = config.following({key: begun.get(key, choice) for key, choice in choices.items()} | plant | found)
    if config.value.learned:
        recipe = {"value.imagined": 1 - config.value.real_weight}
        recipe |= kind_of(config).recipe(sizes, config.env.action_repeat)
        if not recipe.get("planner.horizon", 1) and config.needs_search:
            del recipe["planner.horizon"], recipe["value.horizon"]
        if "value.imagined" not in config.auto:  # whoever sets a share alone asks for rollouts
            recipe.pop("value.nudge", None)
        elif recipe.get("value.nudge") if "value.nudge" in config.auto else config.value.nudge:
            recipe["value.imagined"] = 0.5
        # A user's own warm-up is not drawn out.
        config = config.following(recipe | found | ({} if "explore.warmup" in config.auto else {"explore.episodes": 0}))
        if config.discount == 1:
            raise UserError("discount must be below 1 with value=learned: lower it, or set value=none")
    elif plant:
        config = config.following({"discount": 1.0})
    if plant and not config.model.linear:
        raise UserError("signals.* and tables need model.linear=true")
    today, kept = dotted(config.plain()), config.following(begun)
    changes = [f"{key}={value}" for key, value in dotted(kept.plain()).items() if value != today.get(key)]
    if changes and earlier and not fixed_differences(earlier, kept.plain(), bool(config.resume)):
        warnings.warn(f"this run goes on as it began, with {', '.join(changes)}; a new one would not", stacklevel=1)
    return kept


def _best_kind(config: Config, sizes: Sizes) -> str:
    """Real steps alone give the critics no guard against leaving a dataset."""
    suits = config.value.learned and config.dataset is None
    return "action" if suits and (sizes.total > TINY or sizes.categorical) else "state"
