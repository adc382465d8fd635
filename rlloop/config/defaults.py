"""The keys that stay open until a run starts, unless the user sets them, and their values until then."""

import copy
from pathlib import Path
from typing import Any

import yaml

from rlloop.support.keys import dotted

_PACKAGE = Path(__file__).resolve().parent.parent
CONFIG_DIR = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

# The files give these a value. Plants and pictures have their own, and a run under way keeps what it began with.
OVERRIDABLE = [
    f"{section}.{name}"
    for section, names in {
        "planner": "population iterations offsets knots solver_iterations moves linearisations setpoint_rate "
        "elite_fraction rank_decay init_std std_ratio",
        "model": "method observer_speed code sample_noise learning_rate",
        "value": "layer_norm horizon imagined imitation pessimism least_discount learning_rate",
        "explore": "bonus noise",
        "offline": "updates holdout penalty cloning",
        "eval": "every",
    }.items()
    for name in names.split()
] + ["discount"]
# The files show these as `auto`.
_UNTIL_SETTLED = {
    "planner.horizon": 20,
    "model.history": 1,
    "model.linear": False,
    "model.resolution": 0,
    "model.members": 3,
    "model.hidden": [64, 64],
    "model.taper": 5000,
    "value.learned": True,
    "value.hidden": [64, 64],
    "value.updates": 2.0,
    "explore.warmup": 200,
    "explore.correlation": 0.8,
}


def _written() -> dict[str, Any]:
    main, planner = (yaml.safe_load((CONFIG_DIR / name).read_bytes()) for name in ("config.yaml", "planner/cem.yaml"))
    return dotted(main) | dotted({"planner": planner})


PLAIN: dict[str, Any] = {key: value for key, value in _written().items() if key in OVERRIDABLE} | _UNTIL_SETTLED


def left_open(tree: dict[str, Any]) -> list[str]:
    return [key for key, value in dotted(tree).items() if key in PLAIN and isinstance(value, str) and value == "auto"]


def with_settings(tree: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    tree = copy.deepcopy(tree)
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (tree[section] if section else tree)[name] = copy.deepcopy(value)
    return tree
