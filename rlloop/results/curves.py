"""The report's learning curves."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlloop.results.published import Published
from rlloop.results.runs import Group
from rlloop.results.statistics import across_seeds
from rlloop.support.errors import require

_POINTS, _OVERLAID, _LETTERS = 200, 5, 44  # on a curve; published scores on a panel; on a legend's line


def pictures(groups: Sequence[Group], metric: str, published: Published) -> dict[str, bytes]:
    """As PNG and as PDF. Each env has a row: the interquartile mean against steps and against seconds, and a legend."""
    envs = {group.env: [other for other in groups if other.env == group.env] for group in groups}
    labels = {env: [*map(_label, mine), *_scores(published, env)] for env, mine in envs.items()}
    heights = [max(3.2, 0.6 + sum(0.17 * (label.count("\n") + 1.5) for label in own)) for own in labels.values()]
    page = require("matplotlib.figure", "plots").Figure((13, sum(heights)), layout="constrained")
    grid = page.subplots(len(envs), 3, squeeze=False, height_ratios=heights, width_ratios=(3, 3, 2.4))
    for (env, mine), (*panels, key) in zip(envs.items(), grid, strict=True):
        for column, (axes, name) in enumerate(zip(panels, ("env steps", "seconds of training"), strict=True)):
            handles = [_draw(axes, group, column) for group in mine]
            for i, (_, score) in enumerate(published.get(env, [])[:_OVERLAID]):
                handles.append(axes.axhline(score, color="grey", linewidth=1, dashes=(12 / (1 + i) ** 1.5, 2)))
            axes.set_xlabel(name)
            axes.locator_params(axis="x", nbins=5)
            axes.set_ylabel(metric, parse_math=False)
            axes.set_title(env, parse_math=False)
        key.set_axis_off()
        for text in key.legend(handles, labels[env], loc="upper left", fontsize="small", frameon=False).get_texts():
            text.set_parse_math(False)
    files = {name: io.BytesIO() for name in ("png", "pdf")}
    for name, file in files.items():
        page.savefig(file, format=name, dpi=100)
    return {f"curves.{name}": file.getvalue() for name, file in files.items()}


def _draw(axes: Any, group: Group, column: int) -> tuple[Any, ...]:
    count = min(len(run.curve) for run in group.runs)
    grid = np.mean([run.curve[-count:, column] for run in group.runs], 0)[:: -max(1, count // _POINTS)][::-1]
    found = across_seeds(np.array([np.interp(grid, run.curve[:, column], run.curve[:, 2]) for run in group.runs]))
    (line,) = axes.plot(grid, found.centre, ".-" if len(grid) < 50 else "-")
    band = axes.fill_between(grid, found.low, found.high, alpha=0.2, color=line.get_color(), linewidth=0)
    return (band, line) if found.band else (line,)


def _label(group: Group) -> str:
    band = across_seeds(np.zeros(len(group.runs))).band
    return textwrap.fill(
        f"{group.label} ({f'IQM of {len(group.runs)}; shaded: {band}' if band else 'one run'})", _LETTERS
    )


def _scores(published: Published, env: str) -> list[str]:
    return [
        textwrap.fill(f"{name}, published: {score:g}", _LETTERS) for name, score in published.get(env, [])[:_OVERLAID]
    ]
