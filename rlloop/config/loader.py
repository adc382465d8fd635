"""Our own instance of Hydra's config loader. It touches no other app's Hydra, and travels to a launcher's workers."""

import copy
from pathlib import Path
from typing import cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository, IConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.default_element import ResultDefault
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from rlloop.config.defaults import CONFIG_DIR, OVERRIDABLE
from rlloop.support.errors import UserError
from rlloop.support.keys import dotted

_PACKAGE = Path(__file__).resolve().parent.parent
_DEFAULTS = {"config": "", "planner/cem": "planner."}  # the files that hold them, and where their keys land
# Built-in files do not change while a process runs, and reading and merging them is most of a call of `configure`.
_PARSED: dict[tuple, ConfigResult | None] = {}
_MERGED: dict[tuple | None, DictConfig] = {}


class Loader(ConfigLoaderImpl):
    def __init__(self, config_dir: str | None = None, config_path: str | None = None, to_show: bool = False) -> None:
        """As the flags of the same names: a folder to search as well, and one to search instead.

        Unless it is `to_show` them, the overridable defaults are left at `auto`, which tells them from a user's values.
        """
        self._to_show = to_show
        search_path = create_config_search_path(str(_PACKAGE / (config_path or CONFIG_DIR)))
        if config_dir is not None:
            if not (folder := Path(config_dir).expanduser().absolute()).is_dir():
                raise UserError(f"--config-dir {config_dir} is not a folder")
            search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
        super().__init__(search_path)
        self.repository = _Repository(search_path)

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: IConfigRepository) -> DictConfig:
        results = [repo.load_config(str(one.config_path)) for one in defaults]
        key = tuple((one.config_path, one.package) for one in defaults) if all(map(_is_built_in, results)) else None
        key = None if self._to_show else key
        if key in _MERGED:
            return copy.deepcopy(_MERGED[key])
        repo = copy.deepcopy(repo)  # merging changes what it has loaded
        for path in () if self._to_show else {str(one.config_path) for one in defaults} & _DEFAULTS.keys():
            _leave_open(repo.load_config(path), _DEFAULTS[path])
        merged = super()._compose_config_from_defaults_list(defaults, repo)
        if key is not None:
            _MERGED[key] = copy.deepcopy(merged)
        return merged


def _leave_open(result: ConfigResult | None, prefix: str) -> None:
    if result is not None and _is_built_in(result):
        for key in dotted(cast(dict, OmegaConf.to_container(result.config))):
            if prefix + key in OVERRIDABLE:
                OmegaConf.update(result.config, key, "auto")


def _is_built_in(result: ConfigResult | None) -> bool:
    return result is not None and (result.provider == "hydra" or result.path == f"file://{CONFIG_DIR}")


class _Repository(ConfigRepository):
    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        self.sources = [_Files(s.provider, s.full_path()) if s.scheme() == "file" else s for s in self.sources]
        folders = [Path(s.path) for s in self.sources if isinstance(s, _Files)]
        for file in (file for folder in folders[1:] for file in folder.glob("*/*.yaml")):
            built_in = folders[0] / file.parent.name / file.name
            if built_in.exists() and not built_in.samefile(file):  # Hydra would silently prefer the built-in file
                raise UserError(f"{file} has the name of a built-in option, which would hide it: rename the file")

    def load_config(self, config_path: str) -> ConfigResult | None:
        key = (config_path, *(source.full_path() for source in self.sources))
        if _is_built_in(result := _PARSED.get(key) or super().load_config(config_path)):
            _PARSED[key] = result
        return result


class _Files(FileConfigSource):
    def load_config(self, config_path: str) -> ConfigResult:
        """Hydra misses a `# @package` line that follows a byte order mark, and misplaces the whole file."""
        result = super().load_config(config_path)
        text = Path(self.path, self._normalize_file_name(config_path)).read_text("utf-8-sig")
        result.header = self._get_header_dict(text)
        return result
