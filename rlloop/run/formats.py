"""Brings what an earlier release saved up to today's format."""

from typing import Any

VERSION = 3


def upgrade(contents: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's contents. `version` stays that of the file."""
    if "config" in contents:
        contents["config"] = upgrade_config(contents["config"])
    if contents["version"] < 3 and "training" in contents:
        # Adam's moments were stored with their bias already corrected.
        state = contents["training"]["learning"]["optimisers"]
        for name in [name for name in state if name.endswith(".moments")]:
            betas = state[name].new_tensor([[0.9], [0.99]])
            state[name] = state[name] * (1 - betas ** state[name.removesuffix("moments") + "steps"])
    return contents


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """With the keys that later formats added, set so that the run goes on as it began."""
    # Only a user who set value.kind=action got that kind with their own planner, which was then given offsets.
    own = not config["planner"]["_target_"].startswith("rlloop.planners.")
    added: dict[str, dict[str, Any]] = {
        "value": {"kind": "state", "pessimism": 1.0},
        "model": {"taper": 0, "network": None, "kwargs": {}, "history": 1, "linear": False},
        "explore": {"noise": 0.0, "episodes": 0},
        "planner": {"force_offsets": own and config.get("value", {}).get("kind") == "action", "knots": 0},
        "signals": {role: [] for role in ("outputs", "setpoints", "disturbances", "actions")}
        | dict.fromkeys(("time", "reward", "episode", "terminated")),
        "limits": dict.fromkeys(("low", "high", "function", "move")) | {"risk": 0.05},
    }
    return {"move_cost": [0.0]} | config | {section: keys | config.get(section, {}) for section, keys in added.items()}
