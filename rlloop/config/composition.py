"""From overrides to a tree of settings, through Hydra."""

import copy
import inspect
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import version
from hydra.core.utils import setup_globals
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlloop.config.defaults import left_open
from rlloop.config.loader import Loader
from rlloop.config.overrides import added, key_of, prepare
from rlloop.config.schema import PlannerConfig
from rlloop.planners._names import NAMES
from rlloop.run.folder import saved_config
from rlloop.support.errors import UserError, missing
from rlloop.support.imports import locate
from rlloop.support.keys import dotted
from rlloop.support.parsing import unknown_key

Tree = dict[str, Any]

_KEPT = PlannerConfig.__annotations__.keys() - {"_target_", "others"}  # when the planner is swapped
_COMPOSING = threading.RLock()


def compose(overrides: Sequence[str]) -> tuple[Tree, Path]:
    """The composed settings and the run's folder."""
    with using_hydra():
        composed = Loader().load_configuration("config", prepare(overrides), RunMode.RUN, from_shell=False)
        folder = Path(str(composed.hydra.run.dir)).expanduser().absolute()
        return to_plain(OmegaConf.masked_copy(composed, [str(k) for k in composed if k != "hydra"])), folder


def to_plain(composed: DictConfig) -> Tree:
    written = cast(Tree, OmegaConf.to_container(composed))
    for name in re.findall(r"\$\{\.*([\w.]+)\}", str(written)):
        for key in (key for key in left_open(written) if f".{key}".endswith(f".{name}")):
            raise UserError(f"${{{name}}} refers to {key}, which is open until the run starts: give {key} a value")
    with plain_errors():
        return cast(Tree, OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))


def resolve(tree: Tree, overrides: Sequence[str], folder: Path) -> tuple[Tree, Path]:
    """The settings to train with, and where. `resume=` starts from that run's config, not from the defaults."""
    if tree.get("resume") is None:
        return _retargeted(tree, overrides), folder
    folder = Path(str(tree["resume"])).expanduser().absolute()
    folder = folder.parent if folder.is_file() else folder
    saved = saved_config(folder)
    if saved is None:
        raise UserError(f"resume={tree['resume']}: there is no run in that folder")
    return _overlay(saved, tree, overrides) | {"resume": str(folder)}, folder


def amend(saved: Tree, overrides: Sequence[str]) -> Tree:
    """A saved config with overrides on top. Those of the saved planner's own settings need no `+`."""
    if not overrides:
        return saved
    composed, _ = compose([added(o) if key_of(o).startswith("planner.") else o for o in overrides])
    return _overlay(saved, composed, overrides)


def _overlay(saved: Tree, composed: Tree, overrides: Sequence[str]) -> Tree:
    """`saved`, with only those settings of `composed` that the overrides name."""
    tree = copy.deepcopy(saved)
    keys = [key_of(override) for override in overrides]
    target = tree["planner"]["_target_"]
    chosen = [override.partition("=")[2].strip("'\"") for override in overrides if key_of(override) == "planner"]
    if chosen and chosen[-1] != NAMES.get(target):
        tree["planner"] = composed["planner"] | {name: tree["planner"][name] for name in _KEPT}
    if "device" in keys and tree["buffer"]["device"] == tree["device"]:
        keys.append("buffer.device")
    stand_ins = {"env": "env.id", "value": "value.learned"}
    for key in (stand_ins.get(key, key) for key in keys if key != "planner" and not key.startswith("hydra")):
        *path, name = key.split(".")
        source, section = composed, tree
        for part in path:
            source, section = source[part], section.setdefault(part, {})
        section[name] = source.get(name)
    return _retargeted(tree, overrides)


def _retargeted(tree: Tree, overrides: Sequence[str]) -> Tree:
    """`planner._target_=` leaves the old planner's own settings behind, unless the new one takes them all."""
    keys = {key_of(override) for override in overrides}
    if "planner._target_" not in keys:
        return tree
    planner = tree["planner"]
    left = {name for name in planner if name not in _KEPT and f"planner.{name}" not in keys}
    try:
        inspect.signature(locate(str(planner["_target_"]), "planner._target_")).bind_partial(**dict.fromkeys(left))
    except TypeError:
        return tree | {"planner": {name: value for name, value in planner.items() if name not in left}}
    return tree


@contextmanager
def using_hydra() -> Iterator[None]:
    """Hydra keeps its compatibility level in a global, which a host app gets back."""
    with _COMPOSING, plain_errors():
        if not OmegaConf.has_resolver("now"):
            setup_globals()
        before = version.getbase()
        version.setbase("1.3")
        try:
            yield
        finally:
            version.VersionBase.instance().version_base = before


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turns the errors of composing a config into one message each."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise _explain(error) from error


def _explain(error: Exception) -> UserError:
    text = str(error)
    if isinstance(error, UnicodeDecodeError):
        return UserError("a config file is not UTF-8: save it with that encoding")
    if isinstance(error, MissingConfigException):
        name = error.missing_cfg_file or ""
        for launcher, extra in (("joblib", "joblib"), ("submitit", "slurm")):
            if launcher in name:
                return UserError(missing(name, extra))
        group, _, option = name.rpartition("/")
        advice = ", or env=gym env.id=... for any Gymnasium env" if group == "env" else ""
        if error.options:
            return UserError(f"unknown {group}={option}: use one of {', '.join(error.options)}{advice}")
    if isinstance(error, OverrideParseException):
        return UserError(
            f"cannot read {error.override}: write key=value, with quotes inside for odd text: key=\"'text'\""
        )
    if isinstance(error, ConfigCompositionException) and (match := re.match(r"Could not override '(.+?)'", text)):
        key = match[1]
        if key.startswith("env.kwargs."):
            return UserError(f"{key} is a new key: write +{key}=...")
        if key.startswith("planner."):
            return UserError(f"unknown key {key}: `--cfg job` lists the planner's settings; a new one is +{key}=...")
        return unknown_key(key, ["env", "planner", "value", *dotted(compose([])[0])])
    lines = text.splitlines() + (str(error.__cause__).splitlines()[:1] if error.__cause__ else [])
    return UserError("bad config: " + " ".join(line.strip() for line in lines[:5] if line.strip()))
