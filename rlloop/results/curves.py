"""The report's learning curves."""

import io
import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rlloop.results.published import Published
from rlloop.results.runs import Group
from rlloop.results.statistics import across_seeds
from rlloop.support.errors import require

_POINTS, _OVERLAID, _LETTERS = 200, 5, 44  # on a curve; published scores on a panel; on a legend's line
_ROWS, _ACROSS = 4, 5  # the most envs that get a row each; panels across the grid that more envs get
_AXES = ("env steps", "seconds of training")


def pictures(groups: Sequence[Group], metric: str, published: Published) -> dict[str, bytes]:
    """As PNG and as PDF."""
    page, files = figure(groups, metric, published), {name: io.BytesIO() for name in ("png", "pdf")}
    for name, file in files.items():
        page.savefig(file, format=name, dpi=100)
    return {f"curves.{name}": file.getvalue() for name, file in files.items()}


def figure(groups: Sequence[Group], metric: str, published: Published) -> Any:
    """Each group's interquartile mean over its seeds, with a band."""
    envs = {group.env: [other for other in groups if other.env == group.env] for group in groups}
    page = require("matplotlib.figure", "plots").Figure(layout="constrained")
    (_rows if len(envs) <= _ROWS else _grid)(page, envs, metric, published)
    for text in page.findobj(require("matplotlib.text", "plots").Text):
        text.set_parse_math(not text.get_text())  # a $ in a name is text; the ticks are still empty
    return page


def _rows(page: Any, envs: dict[str, list[Group]], metric: str, published: Published) -> None:
    """Each env has a row: against steps, against seconds, and a legend."""
    scores = {env: published.get(env, [])[:_OVERLAID] for env in envs}
    labels = {env: [*map(_label, mine), *(_score(*pair) for pair in scores[env])] for env, mine in envs.items()}
    heights = [max(3.2, _inches(own)) for own in labels.values()]
    page.set_size_inches(13, sum(heights))
    grid = page.subplots(len(envs), 3, squeeze=False, height_ratios=heights, width_ratios=(3, 3, 2.4))
    for (env, mine), (*panels, key) in zip(envs.items(), grid, strict=True):
        for column, axes in enumerate(panels):
            handles = [_draw(axes, group, column, i) for i, group in enumerate(mine)]
            for i, (_, score) in enumerate(scores[env]):
                handles.append(axes.axhline(score, color="grey", linewidth=1, dashes=(12 / (1 + i) ** 1.5, 2)))
            axes.set(xlabel=_AXES[column], ylabel=metric, title=env)
        key.set_axis_off()
        key.legend(handles, labels[env], loc="upper left", fontsize="small", frameon=False)


def _grid(page: Any, envs: dict[str, list[Group]], metric: str, published: Published) -> None:
    """Each env has a panel against steps, with its best published score. All share one legend."""
    names = list(dict.fromkeys(group.label for mine in envs.values() for group in mine))
    rows = math.ceil(len(envs) / _ACROSS)
    handles: dict[str, Any] = {}
    for place, (env, mine) in enumerate(envs.items(), 1):
        axes = page.add_subplot(rows, _ACROSS, place)
        handles |= {_label(group): _draw(axes, group, 0, names.index(group.label)) for group in mine}
        if scores := published.get(env):
            best = axes.axhline(scores[0][1], color="grey", linewidth=1, linestyle="--")
            axes.legend([best], [_score(*scores[0], letters=32)], fontsize="x-small")
        axes.set_title("/\n".join(env.rsplit("/", 1)), fontsize="small")
        axes.tick_params(labelsize="x-small")
    page.set_size_inches(2.6 * _ACROSS + 3.5, max(2.2 * rows + 0.4, _inches(handles)))
    page.supxlabel(_AXES[0])
    page.supylabel(metric)
    page.legend(handles.values(), handles, loc="outside right upper", fontsize="small", frameon=False)


def _inches(labels: Iterable[str]) -> float:
    """A legend's height."""
    return 0.6 + sum(0.17 * (label.count("\n") + 1.5) for label in labels)


def _draw(axes: Any, group: Group, column: int, look: int) -> tuple[Any, ...]:
    count = min(len(run.curve) for run in group.runs)
    grid = np.mean([run.curve[-count:, column] for run in group.runs], 0)[:: -max(1, count // _POINTS)][::-1]
    found = across_seeds(np.array([np.interp(grid, run.curve[:, column], run.curve[:, 2]) for run in group.runs]))
    dashes = ("-", "--", ":", "-.")[look // 10 % 4]  # there are ten colours
    (line,) = axes.plot(grid, found.centre, color=f"C{look}", linestyle=dashes, marker="." if len(grid) < 50 else "")
    band = axes.fill_between(grid, found.low, found.high, alpha=0.2, color=line.get_color(), linewidth=0)
    axes.locator_params(axis="x", nbins=4)
    return (band, line) if found.band else (line,)


def _label(group: Group) -> str:
    band = across_seeds(np.zeros(len(group.runs))).band
    return textwrap.fill(
        f"{group.label} ({f'IQM of {len(group.runs)}; shaded: {band}' if band else 'one run'})", _LETTERS
    )


def _score(method: str, score: float, letters: int = _LETTERS) -> str:
    return textwrap.fill(f"{method}, published: {score:g}", letters)
