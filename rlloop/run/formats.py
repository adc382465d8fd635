"""Brings what an earlier release saved up to today's format."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

VERSION = 7
# Parts that an older checkpoint may lack. They start afresh, and the rows to come fill them.
NEWER = (
    "intervals",
    "calibration",
    "idling",
    "expansion",
    "regularisation",
    "predictability",
    "cost",
    "masked",
    "terminal_bounds",
)
REMOVED = ["planner.force_offsets", "explore.episodes", "explore.reach"]
REMOVED += [f"value.{name}" for name in ("real_weight", "kind", "candidates", "nudge", "restraint")]
# Before format 7 these keys served other losses, so a run goes on with today's.
_RELEARNED = {"horizon": 3, "imagined": 0.6, "divergence": 1.3, "imitation": 0.25}
_SPREAD = 0.26  # the output that gives a deterministic actor a deviation of 0.2
# Tensors' names before format 6, by how they began.
_RENAMED = {"outlook.": "intervals.", "value.prior": "value.actor"}
_RENAMED |= {"model.slopes": "model.arx.coefficients", "model.spikes.loudness": "model.spikes.loss_weights"}
_RENAMED |= {f"model.{name}": f"model.arx.{name}" for name in ("centre", "drift", "to_rest")}


def upgrade(contents: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's contents. `version` stays that of the file."""
    old = contents["config"]["value"] if "config" in contents else {}
    if "config" in contents:
        contents["config"] = upgrade_config(contents["config"])
    if contents["version"] < 5 and "signals.disturbances" in (found := contents.get("training", {}).get("found", {})):
        # The rows showed a plant, and the user named no signals.
        found["signals.max_missing"] = contents["config"]["signals"]["max_missing"] = None
    if contents["version"] < 3 and "training" in contents:
        # Adam's moments were stored with their bias already corrected.
        state = contents["training"]["learning"]["optimisers"]
        for name in [name for name in state if name.endswith(".moments")]:
            betas = state[name].new_tensor([[0.9], [0.99]])
            state[name] = state[name] * (1 - betas ** state[name.removesuffix("moments") + "steps"])
    if contents["version"] < 4 and "training" in contents:
        buffer = contents["training"]["buffer"]
        (size, observed), width = buffer["columns"]["states"].shape, buffer["columns"]["actions"].shape[1]
        buffer |= {"size": size, "observed": observed, "width": width}
    if contents["version"] < 4 and "value.critics" in contents["weights"] and old.get("kind", "state") == "state":
        _give_critics_actions(contents)
    if contents["version"] < 6:
        _rename(contents)
    if contents["version"] < 7:
        _one_algorithm(contents)
    return contents


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """With the keys that later formats added, set so that the run goes on as it began."""
    value, signals = config.get("value", {}), config.get("signals", {})
    tracks = signals.get("outputs") and signals["setpoints"] and not (config.get("reward") or signals["reward"])
    leads = value.get("kind") == "action"
    if value and "divergence" not in value:
        config = config | {
            "value": value | _RELEARNED | {"updates": max(value["updates"], 4 * value["updates"] * (not leads))}
        }
    added: dict[str, dict[str, Any]] = {
        "value": {"pessimism": 1.0, "least_discount": 1.0, "layer_norm": leads, "learner": None},
        "model": {"taper": 0, "network": None, "kwargs": {}, "history": 1, "linear": False}
        | {
            "resolution": 0,
            "code": 16,
            "physics": None,
            "loss": None,
            "method": "least_squares",
            "observer_speed": 1.0,
        },
        "explore": {"noise": 0.0, "policy": None},
        "offline": {"cloning": 0.0},
        "planner": {"solver_iterations": 0, "knots": 0, "deadline_ms": None, "offsets": leads}
        | {"moves": 12, "linearisations": 0, "setpoint_rate": None},
        "signals": {role: [] for role in ("outputs", "setpoints", "disturbances", "prices", "actions")}
        | dict.fromkeys(("time", "reward", "episode", "terminated", "tag", "value"))
        | {"ranges": {}, "periods": {}, "max_missing": 5, "bands": None}
        | {"weights": [1.0] * len(signals["setpoints"]) if tracks else None},
        "limits": dict.fromkeys(("low", "high", "function", "move", "dwell", "priority", "cost")) | {"risk": 0.05},
        "env": {"parallel": False, "pixels": None, "action_levels": None},
        "checkpoint": {"replay": True},
    }
    sections = {section: keys | config.get(section, {}) for section, keys in added.items()}
    for section, _, name in (key.partition(".") for key in REMOVED):
        sections[section].pop(name, None)
    return {"move_cost": [0.0], "forfeit": False, "start_from": None, "precision": "auto"} | config | sections


def _rename(contents: dict[str, Any]) -> None:
    training = contents.get("training", {})
    for tensors in (contents["weights"], training.get("learning", {}).get("optimisers", {})):
        for name in list(tensors):
            for old in filter(name.startswith, _RENAMED):
                tensors[_RENAMED[old] + name.removeprefix(old)] = tensors.pop(name)
    if "tally" in training.get("explorer", {}):
        training["explorer"]["visit_counts"] = training["explorer"].pop("tally")


def _one_algorithm(contents: dict[str, Any]) -> None:
    """The actor gains a deviation, and the search keeps its ceiling and pays for no offset, so no action changes."""
    weights, training = contents["weights"], contents.get("training", {})
    state = training.get("learning", {}).get("optimisers", {})
    if "open" in training:
        training["open"] = [key for key in training["open"] if key not in REMOVED]
    if "model.spikes.loss_weights" in state:
        state["model.predictability.loss_weights"] = state["model.spikes.loss_weights"]
    for name in [name for name in state if name.startswith(("model.spikes.", "value.expansion.", "value.trials."))]:
        del state[name]
    if "value.actor" not in weights:
        return
    _, scale, low, high = weights["value.units"]
    ceiling = (high.minimum(weights.pop("value.summit", high)) - 0.5 * scale).maximum(low).where(low <= high, 0.0)
    weights["value.for_search"] = torch.cat([pad(ceiling[None], (0, 1)), weights["model.can_end"]])
    if "box" in contents["spaces"][1]:
        actions, inputs = np.size(contents["spaces"][1]["box"][0]), weights["model.inputs.table"].shape[1]
        added = actions * [inputs, *contents["config"]["value"]["hidden"]][-1]

        def widened(flat: Tensor, bias: float) -> Tensor:
            return torch.cat(
                [pad(flat[..., :-actions], (0, added)), pad(flat[..., -actions:], (0, actions), value=bias)], -1
            )

        weights["value.actor"] = widened(weights["value.actor"], _SPREAD)
        if state:
            state["value.actor.moments"] = widened(state["value.actor.moments"], 0.0)


def _give_critics_actions(contents: dict[str, Any]) -> None:
    """With value.kind=state, critics knew no actions. They get weights of 0 for them, so no value changes."""
    weights = contents["weights"]
    sizes = [weights["model.inputs.table"].shape[1], *contents["config"]["value"]["hidden"], 1]
    shapes = [(2, n_out, n) for n_in, n_out in pairwise(sizes) for n in (n_in, 1)]
    shared = sum((n_in + 1) * n_out for n_in, n_out in pairwise(sizes[:-1]))
    actions = (len(weights["value.prior"]) - shared) // (sizes[-2] + 1)

    def widened(flat: Tensor) -> Tensor:
        parts = flat.split([2 * n_out * n for _, n_out, n in shapes])
        layers = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        if "box" in contents["spaces"][1]:
            layers[0] = pad(layers[0], (0, actions))
        else:
            layers[-2:] = [pad(layer, (0, 0, 0, actions)) for layer in layers[-2:]]
        return torch.cat([layer.flatten() for layer in layers])

    weights["value.critics"] = widened(weights["value.critics"])
    if "training" in contents:
        state = contents["training"]["learning"]["optimisers"]
        state["value.critics.moments"] = torch.stack([widened(row) for row in state["value.critics.moments"]])
        state["value.slow"] = weights["value.critics"].clone()
        del state["value.onward"], state["value.usable"]
