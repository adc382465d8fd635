"""The report's tables, as Markdown and as CSV."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlloop.results.published import Published
from rlloop.results.runs import Group
from rlloop.results.statistics import Estimate, across_seeds, across_tasks, first_reaching

Row = dict[str, Any]  # text, numbers, or None


def rows_by_env(groups: Sequence[Group], thresholds: Mapping[str, float | None], published: Published) -> list[Row]:
    rows = []
    for group in groups:
        row: Row = {"env": group.env, "settings": group.label, "seeds": len({run.seed for run in group.runs})}
        row |= {"runs": len(group.runs), "statistic": "IQM"} | _cells(across_seeds(group.finals))
        if (threshold := thresholds[group.env]) is not None:
            arrivals = np.array([first_reaching(run.curve, threshold) for run in group.runs])
            row |= {"threshold": threshold, "reached": int(np.isfinite(arrivals[:, 0]).sum())}
            medians = zip(("steps", "seconds"), np.median(arrivals, axis=0), strict=True)
            row |= {name: float(median) for name, median in medians if np.isfinite(median)}
        for method, score in published.get(group.env, [])[:1]:
            row |= {"published_method": method, "published_score": score}
        rows.append(row)
    return rows


def rows_across_envs(groups: Sequence[Group]) -> list[Row]:
    """For the settings that were run on several envs."""
    rows = []
    for label in dict.fromkeys(group.label for group in groups):
        if len(scores := [group.finals for group in groups if group.label == label]) > 1:
            counts = {"env": f"{len(scores)} envs", "settings": label, "runs": sum(map(len, scores))}
            rows += [counts | {"statistic": name} | _cells(found) for name, found in across_tasks(scores).items()]
    return rows


def as_markdown(by_env: list[Row], across: list[Row], metric: str, left_out: Mapping[Path, str]) -> str:
    headings = ["Env", "Settings", "Seeds", f"Final {_plain(metric)} (IQM)", "Spread", "Threshold", "Reached", "Steps"]
    cited = any("published_score" in row for row in by_env)
    lines = _table(
        [*headings, "Seconds", *["Best published"] * cited], [_env_cells(row)[: 9 + cited] for row in by_env]
    )
    lines += ["", "Steps and seconds are medians over all seeds, at the first evaluation that reaches the threshold."]
    if across:
        cells = [[r["env"], _plain(r["settings"]), r["statistic"], f"{r['value']:.5g}", _spread(r)] for r in across]
        lines += ["", *_table(["Across", "Settings", "Statistic", "Value", "Spread"], cells)]
        lines += ["", "Each env weighs the same, and scores are not rescaled: compare only envs that share a scale."]
    if left_out:
        lines += ["", "Left out:", "", *(f"- {_plain(str(path))}: {_plain(why)}" for path, why in left_out.items())]
    return "\n".join(lines) + "\n"


def as_csv(rows: list[Row], metric: str) -> bytes:
    """With a byte order mark, without which a spreadsheet misreads all but ASCII."""
    rows, text = [{"metric": metric} | row for row in rows], io.StringIO()
    names = dict.fromkeys(name for row in rows for name in row)
    writer = csv.DictWriter(text, list(names), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({name: _kept_as_text(x) if isinstance(x, str) else x for name, x in row.items()} for row in rows)
    return text.getvalue().encode("utf-8-sig")


def _cells(found: Estimate) -> Row:
    spread = {"low": float(found.low), "high": float(found.high), "band": found.band} if found.band else {}
    return {"value": float(found.centre)} | spread


def _env_cells(row: Row) -> list[str]:
    seeds = str(row["seeds"]) + (f" ({row['runs']} runs)" if row["runs"] > row["seeds"] else "")
    cells = [_plain(row["env"]), _plain(row["settings"]), seeds, f"{row['value']:.5g}", _spread(row)]
    cells += [f"{row['threshold']:g}", f"{row['reached']} of {row['runs']}"] if "threshold" in row else ["-", "-"]
    cells += [f"{row['steps']:,.0f}", f"{row['seconds']:,.1f}"] if "steps" in row else ["-", "-"]
    return [
        *cells,
        f"{_plain(row['published_method'])} {row['published_score']:g}" if "published_score" in row else "-",
    ]


def _spread(row: Row) -> str:
    return f"{row['low']:.5g} to {row['high']:.5g} ({row['band']})" if "band" in row else "-"


def _table(headings: list[str], rows: list[list[str]]) -> list[str]:
    return ["| " + " | ".join(row) + " |" for row in (headings, ["---"] * len(headings), *rows)]


def _plain(text: str) -> str:
    """Escapes whatever Markdown would interpret. An underscore inside a word is safe as it is."""
    return re.sub(r"([\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.splitlines()))


def _kept_as_text(text: str) -> str:
    """A spreadsheet would run a name that starts like a formula, and convert one that reads as a number or a date."""
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\d\s.,:/eE%-]+$", text) else text
