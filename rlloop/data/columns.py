"""Finds named columns in a text table, a workbook or a Parquet file."""

import csv
import difflib
import glob
import io
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from warnings import catch_warnings

from rlloop.support.errors import UserError, require

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".parquet")
MAX_ROWS, MAX_BYTES = 2_000_000, 10**9
_TOP = 2000  # rows in which the header is looked for, and under it, the table's width
_SEPARATORS = ",;\t| "
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}

Row = list[str]


class Text(NamedTuple):
    """The rows under the header, less those that are wholly empty."""

    cells: dict[str, list[str]]
    sample: list[str]  # the first rows' cells in all columns, which show the file's decimal mark
    separator: str = ""


def read_columns(path: Path, names: Sequence[str]) -> Text:
    if not 0 < path.stat().st_size <= MAX_BYTES:
        raise UserError(f"{path.name} is empty, or over the limit of {MAX_BYTES / 1e9:g} GB")
    readers = {".parquet": _parquet, ".xlsx": _workbook, ".xlsm": _workbook}
    try:
        return readers.get(path.suffix.lower(), _delimited)(path, names)
    except OSError as error:
        raise UserError(f"{path.name} cannot be read: {error}") from error


def _delimited(path: Path, names: Sequence[str]) -> Text:
    """Quoting is RFC 4180's. The separator is the one under which the header shows."""
    decoded = require("charset_normalizer", "datasets").from_path(path).best()
    if decoded is None:
        raise UserError(f"{path.name} is not text: save it as CSV, or give a workbook the ending .xlsx")
    text = io.StringIO(str(decoded), newline="")

    def rows(separator: str, strict: bool) -> Iterator[Row]:
        text.seek(0)
        reader, line = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict), 1
        try:
            for row in reader:
                yield row
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise UserError(f"line {line} of {path.name} has a stray or unclosed quote ({error})") from error

    tops = {separator: _header(list(islice(rows(separator, False), _TOP)), names) for separator in _SEPARATORS}
    # Where no name is found, spaces would make the most cells of any line.
    separator = max(tops, key=lambda one: (tops[one].likeness[0], one != " ", tops[one].likeness[1]))
    return _under(tops[separator], rows(separator, True), names, path, True)._replace(separator=separator)


def _workbook(path: Path, names: Sequence[str]) -> Text:
    openpyxl = require("openpyxl", "datasets")

    def rows(sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # some programs state them wrongly, and rows would be lost
        return ([_shown(cell) for cell in row] for row in sheet.iter_rows())

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise UserError(f"{path.name} unpacks to over the limit of {MAX_BYTES / 1e9:g} GB")
        with path.open("rb") as file, catch_warnings(action="ignore"):  # of styles and charts that it does not read
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            headers = {sheet: _header(list(islice(rows(sheet), _TOP)), names) for sheet in sheets}
            whole = [sheet.title for sheet in sheets if headers[sheet].likeness[0] == len(set(map(_key, names)))]
            if len(whole) > 1:
                raise UserError(f"the sheets {', '.join(whole)} of {path.name} all have those columns: keep one a file")
            sheet = max(sheets, key=lambda one: headers[one].likeness)
            return _under(headers[sheet], rows(sheet), names, path, False)
    except UserError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise UserError(f"{path.name} cannot be read: it is damaged, has a password or is no workbook") from error


def _shown(cell: Any) -> str:
    """In full precision, and in the units that the sheet shows. No number is left open to a second reading."""
    value = cell.value
    if isinstance(value, timedelta):
        return f"{value.total_seconds():.15e}"
    if isinstance(value, int | float) and not isinstance(value, bool):
        percent = "%" in cell.number_format and not any(f"{mark}%" in cell.number_format for mark in ('"', "\\", " "))
        value = round(100 * value, 12) if percent else value
        return str(value) if isinstance(value, int) else f"{value:.16e}"
    return "" if value is None else str(value)


def _parquet(path: Path, names: Sequence[str]) -> Text:
    duckdb = require("duckdb", "datasets")
    try:
        with duckdb.connect(config=_OFFLINE) as database:
            table = database.read_parquet(glob.escape(str(path)), hive_partitioning=False)
            wanted = ", ".join(f"coalesce(#{i + 1}::VARCHAR, '')" for i in _places(table.columns, names, path))
            rows = table.project(wanted).limit(MAX_ROWS + 1).fetchall()
    except duckdb.Error as error:
        raise UserError(f"{path.name} cannot be read: {str(error).splitlines()[0]}") from error
    _check_count(len(rows), path)
    return Text({name: [row[i] for row in rows] for i, name in enumerate(names)}, ["0.5"])


class _Header(NamedTuple):
    likeness: tuple[int, int]  # the names that it holds, and its cells with a letter
    line: int
    cells: Row
    width: int  # of most rows under it


def _header(top: list[Row], names: Sequence[str]) -> _Header:
    keys = set(map(_key, names))
    likeness = [(len(keys & set(map(_key, row))), sum(any(map(str.isalpha, c)) for c in row)) for row in top]
    line = max(range(len(top)), key=likeness.__getitem__, default=None)
    if line is None:
        return _Header((0, 0), 0, [], 0)
    widths = Counter(len(row) for row in top[line + 1 :] if "".join(row).strip())
    return _Header(likeness[line], line, top[line], max(widths, key=widths.__getitem__, default=0))


def _under(header: _Header, rows: Iterable[Row], names: Sequence[str], path: Path, ragged: bool) -> Text:
    """If `ragged`, a separator too many or too few shifts cells into their neighbours' columns."""
    places, width = _places(header.cells, names, path), len(header.cells)
    columns: list[list[str]] = [[] for _ in names]
    sample: list[str] = []
    keys, count = set(map(_key, names)), 0
    for row in islice(rows, header.line + 1, None):
        if not "".join(row).strip():
            continue
        _check_count(count := count + 1, path)
        if ragged and len(row) > width and (len(row) > header.width or "".join(row[width:]).strip()):
            raise UserError(
                f"row {count} under the header of {path.name} has {len(row)} cells, and the header has {width}: "
                "name every column, and quote any cell that holds the separator"
            )
        if len(row) <= max(places):
            row = [""] * width if ragged and len(row) < header.width else [*row, *[""] * width]
        elif _key(row[places[0]]) in keys and keys <= set(map(_key, row)):  # joined exports repeat the header
            places, width = _places(row, names, path), len(row)
        for column, place in zip(columns, places, strict=True):
            column.append(row[place])
        if count <= _TOP:
            sample += row
    return Text(dict(zip(names, columns, strict=True)), sample)


def _places(header: Sequence[str], names: Sequence[str], path: Path) -> list[int]:
    """Case and spacing matter only between two matches. Of columns with no name, the first counts."""
    header, places = [cell.strip() for cell in header], []
    for name in map(str.strip, names):
        alike = [i for i, cell in enumerate(header) if _key(cell) == _key(name)]
        found = [i for i in alike if header[i] == name] or alike
        if len(found) > 1 and name:
            raise UserError(f"{path.name} has {len(found)} columns named {name}")
        if not found:
            near = difflib.get_close_matches(name, header, 5, 0.4) or [cell[:200] for cell in header[:20] if cell]
            among = f"it has {', '.join(near) or 'none'} (the header is looked for in the first {_TOP:,} rows)"
            raise UserError(f"{path.name} has no column {name or 'without a name'}; {among}")
        places.append(found[0])
    return places


def _key(cell: str) -> str:
    return " ".join(cell.split()).casefold()


def _check_count(rows: int, path: Path) -> None:
    if rows > MAX_ROWS:
        raise UserError(f"{path.name} has over {MAX_ROWS:,} rows, which is the limit")
