"""Fills in the settings that were left at `auto`."""

import copy
import warnings
from typing import Any

from rlloop.config.recipes import Sizes, budgets, categorical_recipe, picture_recipe, plant_recipe
from rlloop.config.schema import MAY_CHANGE, Config, fixed_differences
from rlloop.support.errors import UserError
from rlloop.support.keys import dotted, under

# The data may set these too, though they never show as `auto`.
_FROM_DATA = {"signals.disturbances", "signals.max_missing", "signals.weights", "env.action_levels", "buffer.capacity"}
HORIZON_ALONE = 20  # with no value to stand for the later steps


def settle(
    config: Config, sizes: Sizes, earlier: dict[str, Any] | None = None, found: dict[str, Any] | None = None
) -> Config:
    """Fills in what was left at `auto`, where `found` is what the data suggests.

    A run under way, whose config is `earlier`, keeps what it began with.
    """
    begun = {key: value for key, value in dotted(earlier or {}).items() if not under(key, MAY_CHANGE)}
    found = found or {}
    plant = plant_recipe(sizes) if config.is_plant or found.get("model.linear") else {}
    levels = found.get("env.action_levels") if config.env.action_levels is None else config.env.action_levels
    if plant and not (config.learns_reward or config.reward):  # the search then only refines a solver's plan
        plant["planner.iterations"] = 2
    elif plant and any(levels or ()):  # a few knots cannot hold a cycle of switches
        plant["planner.knots"] = 0
    found = found | (picture_recipe(sizes) if sizes.pictures else {})
    config = copy.copy(config)
    config.auto |= found.keys() & _FROM_DATA
    if config.env.action_levels is not None:
        config.auto -= {"env.action_levels"}
    if weights := filled_weights(config, earlier["signals"]["weights"] if earlier else found.get("signals.weights")):
        config.auto |= {"signals.weights"}
        found = found | {"signals.weights": weights}
        begun.pop("signals.weights", None)
    linear = config.model.history > 1 or config.limits.on_state or config.model.physics is not None
    recipe = budgets(sizes, config.env.action_repeat, found.get("model.history", 1)) | {"model.linear": linear}
    valued = config.following(plant).value.learned
    recipe |= {} if valued else {"planner.horizon": HORIZON_ALONE}
    recipe |= categorical_recipe(config.needs_search) if sizes.categorical else {}
    config = config.following(recipe | plant | found)
    if valued:
        if config.discount == 1:
            raise UserError("discount must be below 1 with value=learned: lower it, or set value=none")
    elif plant:
        config = config.following({"discount": 1.0})
    if (plant or config.model.physics) and not config.model.linear:
        raise UserError("model.physics, signals.* and tables need model.linear=true")
    if config.model.method == "prediction_error" and not config.from_table:
        raise UserError("model.method=prediction_error needs a table as dataset=")
    today, kept = dotted(config.plain()), config.following(begun)
    changes = [f"{key}={value}" for key, value in dotted(kept.plain()).items() if value != today.get(key)]
    if changes and earlier and not fixed_differences(earlier, kept.plain(), bool(config.resume)):
        warnings.warn(f"this run goes on as it began, with {', '.join(changes)}; a new one would not", stacklevel=1)
    return kept


def filled_weights(config: Config, defaults: list | None) -> list | None:
    """`signals.weights`, with one for each set-point."""
    given, count = config.signals.weights or [None], len(defaults or config.signals.setpoints)
    if not config.tracks:
        return defaults
    if defaults is None and None in given and count > 1 and not config.from_table:
        raise UserError("with an env, no log shows the outputs' sizes: give signals.weights, one for each set-point")
    if defaults is None:
        return [1.0 if weight is None else weight for weight in given]
    if len(given) not in (1, count):
        return [weight or 0.0 for weight in given]  # for whatever builds the cost to judge
    if len(given) > 1 and given[0]:  # the others' defaults are relative to the first
        defaults = [weight * given[0] / (defaults[0] or 1) for weight in defaults]
    return [default if own is None else own for own, default in zip(given * count, defaults, strict=False)]
