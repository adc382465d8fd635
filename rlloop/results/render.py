"""The report's table and curves."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from rlloop.results.runs import Group
from rlloop.results.statistics import first_reaching, interquartile_mean
from rlloop.support.errors import require

_HEADINGS = (
    "Env",
    "Settings",
    "Seeds",
    "Final return (IQM)",
    "95% interval",
    "Threshold",
    "Reached",
    "Steps",
    "Seconds",
)


def table(groups: Sequence[Group], thresholds: Mapping[str, float | None], left_out: Mapping[Path, str]) -> str:
    rows = [_HEADINGS, ["---"] * len(_HEADINGS), *(_row(group, thresholds[group.env]) for group in groups)]
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    lines += [
        "",
        "Steps and seconds of training are medians over all seeds, at the first evaluation that reaches the threshold.",
    ]
    if left_out:
        lines += ["", "Left out:", "", *(f"- {_plain(str(path))}: {_plain(why)}" for path, why in left_out.items())]
    return "\n".join(lines) + "\n"


def curves(groups: Sequence[Group]) -> bytes:
    """A PNG with a row for each env: the interquartile mean against steps and against seconds."""
    envs = list(dict.fromkeys(group.env for group in groups))
    page = require("matplotlib.figure", "plots").Figure((11, 3.6 * len(envs)), layout="constrained")
    for env, pair in zip(envs, page.subplots(len(envs), 2, squeeze=False), strict=True):
        mine = [group for group in groups if group.env == env]
        for column, (axes, name) in enumerate(zip(pair, ("env steps", "seconds of training"), strict=True)):
            lines = []
            for group in mine:
                count = min(len(run.curve) for run in group.runs)
                grid = np.mean([run.curve[-count:, column] for run in group.runs], 0)
                returns = np.array([np.interp(grid, run.curve[:, column], run.curve[:, 2]) for run in group.runs])
                centre, low, high = interquartile_mean(returns)
                lines += axes.plot(grid, centre, ".-")
                axes.fill_between(grid, low, high, alpha=0.2, color=lines[-1].get_color(), linewidth=0)
            axes.set(xlabel=name, ylabel="evaluation return")
            axes.set_title(env, parse_math=False)
        for text in pair[0].legend(lines, [group.label for group in mine], fontsize="small").get_texts():
            text.set_parse_math(False)
    data = io.BytesIO()
    page.savefig(data, format="png", dpi=100)
    return data.getvalue()


def _row(group: Group, threshold: float | None) -> list[str]:
    centre, low, high = interquartile_mean(np.array([run.curve[-1, 2] for run in group.runs]))
    count, seeds = len(group.runs), len({run.seed for run in group.runs})
    cells = [_plain(group.env), _plain(group.label), str(seeds) if seeds == count else f"{seeds} ({count} runs)"]
    cells += [f"{centre:.5g}", f"{low:.5g} to {high:.5g}" if seeds > 1 else "-"]
    if threshold is None:
        return [*cells, "-", "-", "-", "-"]
    arrivals = np.array([first_reaching(run.curve, threshold) for run in group.runs])
    steps, seconds = np.median(arrivals, axis=0)
    medians = [f"{steps:,.0f}", f"{seconds:,.1f}"] if np.isfinite(steps) else ["-", "-"]
    return [*cells, f"{threshold:g}", f"{np.isfinite(arrivals[:, 0]).sum()} of {count}", *medians]


def _plain(text: str) -> str:
    """Escapes whatever Markdown would interpret. An underscore inside a word is safe as it is."""
    return re.sub(r"([\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.splitlines()))
