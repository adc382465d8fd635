"""From overrides to a checked config, through Hydra."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlloop.run.folder import saved_config
from rlloop.settings.recipes import Unset
from rlloop.settings.schema import dotted, unknown_key
from rlloop.support.errors import UserError

_PACKAGE = Path(__file__).resolve().parent.parent
CONFIG_DIR = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_PATH_KEYS = ("resume", "dataset", "hydra.run.dir", "hydra.sweep.dir")
_AUTO = "${oc.select:auto,"
_BUDGET = ("horizon", "population", "iterations")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def prepare(arguments: Sequence[str], sweep: bool = False) -> list[str]:
    """Overrides as people type them -> as Hydra's grammar wants them."""
    keys = {key_of(argument) for argument in arguments}
    own_env = "env" not in keys and keys & {"env.id", "env.action_low"}
    return [*(_quoted(argument, sweep) for argument in arguments), *(["env=gym"] if own_env else [])]


def compose(overrides: Sequence[str]) -> tuple[dict[str, Any], Path]:
    """The composed settings and the run's folder. Works inside another Hydra app too."""
    state = GlobalHydra.instance()
    outer, state.hydra = state.hydra, None
    try:
        with plain_errors(), hydra.initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
            composed = hydra.compose("config", prepare(overrides), return_hydra_config=True)
            folder = Path(str(composed.hydra.run.dir))
            return to_plain(OmegaConf.masked_copy(composed, [str(k) for k in composed if k != "hydra"])), folder
    finally:
        GlobalHydra.instance().hydra = outer


def to_plain(composed: DictConfig) -> dict[str, Any]:
    """Marks the settings that are left to the recipe. One that another refers to is fixed, so that both agree."""
    with plain_errors():
        tree = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    written = dotted(cast(dict[str, Any], OmegaConf.to_container(composed)))
    for key, value in written.items():
        if str(value).startswith(_AUTO) and f"${{{key}}}" not in str(written):
            *path, name = key.split(".")
            section = reduce(getitem, path, tree)
            section[name] = Unset(section[name])
    return tree


def resolve(tree: dict[str, Any], overrides: Sequence[str], folder: Path) -> tuple[dict[str, Any], Path]:
    """The settings to train with, and where. `resume=` starts from that run's config, not from the defaults."""
    if tree.get("resume") is None:
        return tree, folder
    folder = Path(str(tree["resume"])).expanduser()
    folder = folder.parent if folder.is_file() else folder
    saved = saved_config(folder)
    if saved is None:
        raise UserError(f"resume={folder}: there is no run in that folder")
    return overlay(saved, tree, overrides), folder


def overlay(saved: dict[str, Any], composed: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """`saved`, with only those settings of `composed` that the overrides name."""
    tree = copy.deepcopy(saved)
    keys = [key_of(override) for override in overrides]
    if "planner" in keys and composed["planner"].get("_target_") != tree["planner"]["_target_"]:
        tree["planner"] = composed["planner"] | {name: tree["planner"][name] for name in _BUDGET}
    if "device" in keys and tree["buffer"]["device"] == tree["device"]:
        keys.append("buffer.device")
    stand_ins = {"env": "env.id", "value": "value.learned"}
    for key in (stand_ins.get(key, key) for key in keys if key != "planner" and not key.startswith("hydra")):
        *path, name = key.split(".")
        source, target = composed, tree
        for part in path:
            source, target = source[part], target.setdefault(part, {})
        target[name] = source.get(name)
    return tree


def refuse_shadowed(config_dir: Path) -> None:
    """Hydra would silently prefer the built-in file."""
    for file in config_dir.glob("*/*.yaml"):
        if (CONFIG_DIR / file.relative_to(config_dir)).exists() and config_dir.resolve() != CONFIG_DIR:
            raise UserError(f"{file} has the name of a built-in option, which would hide it: rename the file")


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turns the errors of composing a config into one message each."""
    read_header = ConfigSource._get_header_dict
    # Hydra misses a `# @package` line that follows a byte order mark, and misplaces the whole file.
    without_mark = staticmethod(lambda text: read_header(text.removeprefix("\ufeff")))
    try:
        with patch.object(ConfigSource, "_get_header_dict", without_mark):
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
                return UserError(f"{name} is not installed: run `pip install '.[{extra}]'` in the rlloop checkout")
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
            return UserError(f"unknown key {key}: `--cfg job` lists the chosen planner's settings")
        return unknown_key(key, ["env", "planner", "value", *dotted(compose([])[0])])
    lines = text.splitlines() + (str(error.__cause__).splitlines()[:1] if error.__cause__ else [])
    return UserError("bad config: " + " ".join(line.strip() for line in lines[:5] if line.strip()))


def _quoted(argument: str, sweep: bool) -> str:
    key, _, value = argument.partition("=")
    if argument.startswith("-") or not value or value[0] in "'\"[{" or value == "null":
        return argument
    if key_of(key) not in _PATH_KEYS and value.isascii():
        return argument
    several = sweep and not key.startswith("hydra.") and not Path(value).exists()
    parts = value.split(",") if several else [value]
    return f"{key}=" + ",".join("'" + part.replace("'", "\\'") + "'" for part in parts)
