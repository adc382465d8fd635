"""Our own instance of Hydra's config loader. It touches no other app's Hydra, and travels to a launcher's workers."""

from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.plugins.config_source import ConfigResult

from rlloop.support.errors import UserError

_PACKAGE = Path(__file__).resolve().parent.parent
CONFIG_DIR = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class Loader(ConfigLoaderImpl):
    def __init__(self, config_dir: str | None = None, config_path: str | None = None) -> None:
        """As the flags of the same names: a folder to search as well, and one to search instead."""
        search_path = create_config_search_path(str(_PACKAGE / (config_path or CONFIG_DIR)))
        if config_dir is not None:
            if not (folder := Path(config_dir).expanduser().absolute()).is_dir():
                raise UserError(f"--config-dir {config_dir} is not a folder")
            search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
        super().__init__(search_path)
        self.repository = _Repository(search_path)


class _Repository(ConfigRepository):
    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        self.sources = [_Files(s.provider, s.full_path()) if s.scheme() == "file" else s for s in self.sources]
        folders = [Path(s.path) for s in self.sources if isinstance(s, _Files)]
        for file in (file for folder in folders[1:] for file in folder.glob("*/*.yaml")):
            built_in = folders[0] / file.parent.name / file.name
            if built_in.exists() and not built_in.samefile(file):  # Hydra would silently prefer the built-in file
                raise UserError(f"{file} has the name of a built-in option, which would hide it: rename the file")


class _Files(FileConfigSource):
    def load_config(self, config_path: str) -> ConfigResult:
        """Hydra misses a `# @package` line that follows a byte order mark, and misplaces the whole file."""
        result = super().load_config(config_path)
        text = Path(self.path, self._normalize_file_name(config_path)).read_text("utf-8-sig")
        result.header = self._get_header_dict(text)
        return result
