"""Adds the pages at the repository's root to the site, and points their links at it."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "CONTRIBUTING.md", "CHANGELOG.md": "CHANGELOG.md"}


def on_files(files: Files, config: Any) -> Files:
    for source, page in _PAGES.items():
        text = (Path(config.config_file_path).parent / source).read_text("utf-8")
        files.append(File.generated(config, page, content=text.replace("](docs/", "](").replace('src="docs/', 'src="')))
    return files
