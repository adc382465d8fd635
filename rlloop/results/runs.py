"""Finds runs, and groups those that differ only in their seed."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlloop.planners._names import NAMES
from rlloop.run import checkpoint, folder, logs
from rlloop.support.errors import UserError
from rlloop.support.keys import dotted, under

RETURN = "eval/return"
_IGNORED = ("seed", "resume", "checkpoint")


@dataclass
class Run:
    path: Path
    env: str
    seed: int
    settings: dict[str, Any]
    curve: np.ndarray  # [evaluations,3] step, seconds of training, the metric


@dataclass
class Group:
    env: str
    label: str
    runs: list[Run]

    @property
    def finals(self) -> np.ndarray:
        return np.array([run.curve[-1, 2] for run in self.runs])


def find_runs(roots: Sequence[Path], metric: str = RETURN) -> tuple[list[Run], dict[Path, str]]:
    """The finished runs under `roots`, and why each other one is left out."""
    paths: dict[Path, Path] = {}
    for root in roots:
        if not root.is_dir():
            raise UserError(f"{root} is not a folder")
        for name in (folder.CONFIG, folder.SUMMARY, logs.NAME, folder.FAILURE):
            paths |= {file.parent.resolve(): file.parent for file in root.rglob(name)}
    if not paths:
        raise UserError(f"there are no runs in {', '.join(map(str, roots))}")
    runs, left_out = [], {}
    for path in sorted(paths.values()):
        try:
            runs.append(_read(path, metric))
        except UserError as error:
            left_out[path] = str(error)
        except (OSError, ValueError, KeyError, TypeError) as error:
            left_out[path] = f"damaged ({type(error).__name__}: {error})"
    return runs, left_out


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Each label names the settings that tell its group from the others on its env."""
    groups = []
    for env in sorted({run.env for run in runs}):
        alike: dict[str, list[Run]] = {}
        for run in runs:
            if run.env == env:
                alike.setdefault(json.dumps(run.settings, sort_keys=True, default=str), []).append(run)
        keys = _telling_keys([members[0].settings for members in alike.values()])
        for members in alike.values():
            settings = members[0].settings
            groups.append(Group(env, " ".join(f"{key}={settings[key]}" for key in keys if key in settings), members))
    return groups


def _telling_keys(configs: list[dict[str, Any]]) -> list[str]:
    """The planner, and each key whose values differ. A setting that only one planner has adds nothing to its name."""
    keys = dict.fromkeys(key for config in configs for key in config)

    def differs(key: str, among: list[dict[str, Any]]) -> bool:
        return len({repr(config.get(key)) for config in among}) > 1

    def tells(key: str) -> bool:
        if not key.startswith("planner.") or key in ("planner.horizon", "planner.population", "planner.iterations"):
            return differs(key, configs)
        return any(differs(key, [c for c in configs if c["planner"] == config["planner"]]) for config in configs)

    return [key for key in keys if key == "planner" or tells(key)]


def _read(path: Path, metric: str) -> Run:
    if (path / folder.FAILURE).exists():
        reason = (path / folder.FAILURE).read_text(encoding="utf-8", errors="replace").strip()
        raise UserError(f"failed: {reason.splitlines()[-1] if reason else 'no reason was saved'}")
    config = folder.read_config(path)
    if not (path / folder.SUMMARY).exists():
        raise UserError("unfinished: it has no summary yet")
    summary = json.loads((path / folder.SUMMARY).read_bytes())
    if not summary["finished"] or summary["steps"] < config["steps"]:
        raise UserError(f"unfinished: saved at step {summary['steps']} of {config['steps']}")
    saved = checkpoint.read(path, lazy=True) if (path / checkpoint.NAME).exists() else {}
    lines, evaluated = logs.read(path), metric.startswith("eval/")
    curve = [[line["step"], line["train/seconds"], line[metric]] for line in lines if line.get(metric) is not None]
    if evaluated and summary["eval_return"] is None:
        raise UserError("it was not evaluated at its last step")
    if evaluated and not any(line["step"] == summary["steps"] and RETURN in line for line in lines):
        raise UserError(f"damaged: {logs.NAME} ends before the last evaluation")
    if not curve:
        raise UserError(
            f"it logs no {metric}, but {', '.join(sorted({k for line in lines for k in line if '/' in k}))}"
        )
    settings = {key: value for key, value in dotted(config).items() if not under(key, _IGNORED)}
    target = settings.pop("planner._target_")
    settings = {"planner": NAMES.get(target, target)} | settings
    settings |= _provenance(path, saved, str(summary["env"]))
    return Run(path, str(summary["env"]), config["seed"], settings, np.array(curve, float))


def _provenance(path: Path, saved: dict[str, Any], env: str) -> dict[str, str]:
    """What tells apart runs whose configs are alike: an env that Python made, or a dataset's contents."""
    origin = saved.get("training", {}).get("origin")
    if origin is None:  # nothing says which env a function made, so such a run stands alone
        return {"run": str(path)} if env == "<lambda>" else {}
    told = {"env.made_as": origin["env"], "dataset.digest": (origin["dataset"] or "")[:8]}
    return {key: text for key, text in told.items() if text}
