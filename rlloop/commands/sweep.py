"""Names a sweep's job folders, so that launching the sweep again finds the same ones."""

import hashlib
import re
import sys
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from rlloop.config.schema import MAY_CHANGE
from rlloop.support.keys import under

_MAX_BYTES = 200  # file systems allow 255
_ON_WINDOWS = re.compile(r'[/:*?"<>|]|[. ]$')
_FORBIDDEN = _ON_WINDOWS if sys.platform == "win32" else re.compile("/")


def naming_override(arguments: Sequence[str]) -> str:
    """Leaves out of the names whatever may change within a run, unless the sweep is over it."""
    overrides = OverridesParser.create().parse_overrides(
        [argument for argument in arguments if "=" in argument[1:] and argument[0] != "-"]
    )
    keys = [o.key_or_group for o in overrides if under(o.key_or_group, MAY_CHANGE) and not o.is_sweep_override()]
    return f"hydra.job.config.override_dirname.exclude_keys=[{','.join(keys)}]"


def _folder_name(overrides: str) -> str:
    """One folder, however long the overrides are and whatever paths they hold."""
    name = _FORBIDDEN.sub("_", overrides.replace("\\", ""))
    if len(name.encode()) <= _MAX_BYTES and not _FORBIDDEN.search(overrides):
        return name or "defaults"
    digest = hashlib.blake2b(overrides.encode(), digest_size=4).hexdigest()
    return f"{name.encode()[-_MAX_BYTES:].decode(errors='ignore')},{digest}"


OmegaConf.register_new_resolver("rlloop_folder", _folder_name, replace=True)
