"""The kinds of value: all that depends on `value.kind`."""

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
from rlloop.settings.config import Config
from rlloop.settings.recipes import TINY, Sizes, action_recipe
from rlloop.support.errors import UserError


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


def settle(config: Config, sizes: Sizes, earlier: dict[str, Any] | None = None) -> Config:
    """Fills in what was left at `auto`. A run under way, whose config is `earlier`, keeps its kind."""
    chosen = "value.kind" not in config.auto
    recipe = {"value.kind": _best_kind(config, sizes), "planner.force_offsets": chosen and kind_of(config).leads}
    if earlier is not None:
        recipe = {"value.kind": earlier["value"]["kind"], "planner.force_offsets": earlier["planner"]["force_offsets"]}
    config = config.following(recipe)
    kind = kind_of(config)
    if not config.value.learned:
        return config
    if kind.leads and not sizes.actions:
        raise UserError("value.kind=action follows the gradient of Box actions: use value.kind=state here")
    return config.following(kind.recipe(sizes, config.env.action_repeat))


def _best_kind(config: Config, sizes: Sizes) -> str:
    """A value of actions has no guard against leaving a dataset."""
    suits = config.value.learned and config.dataset is None
    return "action" if suits and sizes.actions and sum(sizes) > TINY else "state"
