"""Finds named columns in a CSV, TSV or Parquet file. DuckDB decodes and splits it."""

import difflib
import glob
from collections.abc import Sequence
from pathlib import Path

from rlloop.data.cells import Cells
from rlloop.support.errors import UserError, require

SUFFIXES = (".csv", ".tsv", ".txt", ".parquet")
MAX_ROWS, MAX_BYTES = 2_000_000, 10**9
_TITLE_ROWS = 50  # that may stand above the header
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}


def read_columns(path: Path, names: Sequence[str]) -> dict[str, Cells]:
    """Each column's cells under the header, as text. Rows that are wholly empty are left out."""
    if not 0 < path.stat().st_size <= MAX_BYTES:
        raise UserError(f"{path.name} is empty, or over the limit of {MAX_BYTES / 1e9:g} GB")
    duckdb, parquet = require("duckdb", "datasets"), path.suffix.lower() == ".parquet"
    try:
        with duckdb.connect(config=_OFFLINE) as database:
            file = glob.escape(str(path))
            options = {"all_varchar": True, "header": False, "null_padding": True, "parallel": False, "comment": ""}
            table = database.read_parquet(file) if parquet else database.read_csv(file, **options)
            top = [table.columns] if parquet else table.limit(_TITLE_ROWS).fetchall()
            header, places = _find(top, names, path)
            cells = [f"#{i + 1}::VARCHAR" for i in range(len(table.columns))]
            wanted = ", ".join([*(cells[i] for i in places), f"trim(concat({', '.join(cells)}))!=''"])
            rows = table.project(wanted).limit(MAX_ROWS + 1, 0 if parquet else header + 1).fetchall()
    except duckdb.Error as error:
        said = str(error)
        cause = "it is not UTF-8: save it with that encoding" if "unicode" in said.lower() else said.splitlines()[0]
        if "sniffing" in cause:
            cause = "its separators, quotes or line ends are not of one kind: save it again"
        raise UserError(f"{path.name} cannot be read: {cause}") from error
    if len(rows) > MAX_ROWS:
        raise UserError(f"{path.name} has over {MAX_ROWS:,} rows, which is the limit")
    return {name: [row[i] for row in rows if row[-1]] for i, name in enumerate(names)}


def _find(top: Sequence[Sequence[str | None]], names: Sequence[str], path: Path) -> tuple[int, list[int]]:
    """The header's row, and each name's place in it. Case and outer spaces matter only between two matches."""
    if any("\0" in (cell or "") for row in top for cell in row):
        raise UserError(f"{path.name} is not UTF-8: save it with that encoding")
    rows = [[(cell or "").strip() for cell in row] for row in top] or [[]]
    keys = {name.strip().casefold() for name in names}

    def likeness(row: list[str]) -> tuple[int, int]:
        return len(keys & {cell.casefold() for cell in row}), sum(any(map(str.isalpha, cell)) for cell in row)

    header, places = max(rows, key=likeness), []
    for name in map(str.strip, names):
        alike = [i for i, cell in enumerate(header) if cell.casefold() == name.casefold()]
        found = [i for i in alike if header[i] == name] or alike
        if len(found) > 1:
            raise UserError(f"{path.name} has {len(found)} columns named {name}")
        if not found:
            near = difflib.get_close_matches(name, header, 5, 0.4) or [cell[:200] for cell in header[:20] if cell]
            raise UserError(f"{path.name} has no column {name}; it has {', '.join(near)}")
        places += found
    return rows.index(header), places
