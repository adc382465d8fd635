"""report.html: the verdict on a log and its evidence, for the engineer who has to approve the controller."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlloop.results.charts import Series, chart
from rlloop.results.fit import LABELS, Fit

_WIDE, _HALF, _THIRD = (1000, 190), (490, 200), (325, 180)
_LISTED, _TEST_ROWS = 100, 600
_FIGURES = {"gain": "Gain", "ramp_rate": "Ramp rate", "dead_time": "Dead time", "time_constant": "Time constant"}


class Loop(NamedTuple):
    """A stretch of the log. The first axis holds the logged controller, and then the new one."""

    title: str
    outputs: np.ndarray  # [2,T,Y]
    setpoints: np.ndarray  # [T,S], paired with the first outputs
    actions: np.ndarray  # [2,T,V]


@dataclass
class Approval:
    dataset: str
    fit: Fit
    bands: np.ndarray  # [2,H,A,Y] around the step responses
    actions: list[str]
    limits: np.ndarray  # [2,Y]
    loops: list[Loop]
    assumptions: list[str]  # of the simulation, as sentences
    offsets: np.ndarray | None  # [rows,V] of any step test
    controls: bool  # whether there is anything to control for

    def page(self) -> str:
        style, title = Path(__file__).with_suffix(".css").read_text(), escape(f"rlloop on {self.dataset}")
        sections = (self._verdict, self._step_test, self._loops, self._responses, self._forecasts, self._rows)
        body = "\n".join(part for section in sections for part in section())
        return (
            '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            f'<link rel="icon" href="data:,"><title>{title}</title><style>{style}</style>\n'
            f"<h1>{title}</h1>\n{body}\n</html>\n"
        )

    def _verdict(self) -> Iterator[str]:
        facts, said = self.fit.facts, []
        if facts["reason"]:
            said.append(facts["reason"][0].upper() + facts["reason"][1:] + ".")
        if ratio := facts["predicted_cost_ratio"]:
            said.append(
                "The controller should cost {1:.2f} times as much as the logged one ({0:.2f} to {2:.2f}).".format(
                    *ratio
                )
            )
        elif not self.controls:
            said.append("The settings give nothing to control for, so this is a model only.")
        elif not facts["reason"]:
            said.append(
                "No cost ratio can be predicted here: compare it with your present controller before you hand over."
            )
        if (shares := facts["violation_share"]) and np.isfinite(self.limits).any():
            said.append(
                "It should be past a limit {predicted:.1%} of the time. The logged one: {logged:.1%}.".format(**shares)
            )
        verdict = facts["verdict"]
        yield f'<div class="verdict {verdict}"><p><strong>{verdict.title()}</strong></p>{_text(*said)}</div>'

    def _step_test(self) -> Iterator[str]:
        if self.offsets is None:
            return
        yield "<h2>What to log next</h2>"
        yield _text(
            f"Add the {len(self.offsets):,} rows of step_test.csv to the present controller's output, one for "
            "each sample, and log the actions with the offsets in them. Leave the loop closed and the interlocks on. "
            "The offsets are sized from this log to keep the limits, "
            "so watch the first few."
        )
        for name, column in zip(self.actions, self.offsets[:_TEST_ROWS].T, strict=True):
            yield self._chart(f"The first offsets for {name}", [Series("", "model", column)], (1000, 130))

    def _loops(self) -> Iterator[str]:
        if not self.loops:
            return
        yield "<h2>The simulated loop beside the logged one</h2>"
        yield _text(
            " ".join(
                [
                    "Both meet the logged set-points and disturbances. Outputs are the filter's estimates.",
                    *self.assumptions,
                ]
            )
        )
        for loop in self.loops:
            yield f"<h3>{escape(loop.title)}</h3>"
            for i, name in enumerate(self.fit.outputs):
                lines = [Series("set-point", "setpoint", x) for x in loop.setpoints.T[i : i + 1]]
                lines += _both(loop.outputs[..., i])
                # A limit that is far away would flatten the picture.
                low, high = loop.outputs[..., i].min(), loop.outputs[..., i].max()
                near = [x for x in self.limits[:, i] if 3 * low - 2 * high <= x <= 3 * high - 2 * low]
                lines += [Series("limit", "limit", np.full(loop.outputs.shape[1], x)) for x in near]
                stated = "".join(
                    f", {side} {x:g}"
                    for side, x in zip(("at least", "at most"), self.limits[:, i], strict=True)
                    if np.isfinite(x)
                )
                yield self._chart(name + stated, lines, _WIDE)
            for name, pair in zip(self.actions, loop.actions.transpose(2, 0, 1), strict=True):
                travel = "{}: it travels {:.3g} as logged, and {:.3g} as simulated".format(
                    name, *np.abs(np.diff(pair)).sum(1)
                )
                yield self._chart(travel, _both(pair), (1000, 150))
        if tuned := self.fit.facts["tuned"]:
            yield _table(["Changed by tuning", "To"], tuned.items())

    def _responses(self) -> Iterator[str]:
        fit, size = self.fit, _HALF if len(self.fit.actions) < 3 else _THIRD
        yield "<h2>Step responses</h2>"
        yield _text(
            "To one unit of each action, by the model's linear part. A band holds 90% of the models of this form "
            "that the log supports, and a wide one is cut off."
            + " This log is refused, so the plant may lie far outside them."
            * bool(fit.facts["reason"])
        )
        for i, output in enumerate(fit.outputs):
            cells = (
                [Series("", "band", self.bands[:, :, a, i]), Series("", "model", fit.responses[:, a, i])]
                for a in range(len(fit.actions))
            )
            titles = (f"{action} to {output}" for action in fit.actions)
            yield _row(self._chart(title, lines, size, 1) for title, lines in zip(titles, cells, strict=True))
        pairs = [(y, u, own) for y, inputs in fit.facts.get("step_responses", {}).items() for u, own in inputs.items()]
        if keys := [key for key in _FIGURES if any(own.get(key) for *_, own in pairs)]:
            rows = [[f"{u} to {y}", *(_interval(own.get(key)) for key in keys)] for y, u, own in pairs]
            yield _table(
                [f"Times in {'seconds' if fit.facts['sample_time'] else 'rows'}", *map(_FIGURES.get, keys)], rows
            )

    def _forecasts(self) -> Iterator[str]:
        held = self.fit.held_out
        yield "<h2>Held-out forecasts</h2>"
        if not len(held["model"]):
            yield _text("Too few rows were held out to test the model.")
            return
        yield _text("On rows that the fit left out, from the logged actions and no later reading.")
        for i, name in enumerate(self.fit.outputs):
            example = [Series("forecast", "model", held["forecast"][:, i]), Series("log", "logged", held["real"][:, i])]
            errors = [
                Series(LABELS[key], style, held[key][:, i])
                for key, style in (("no_change", "other"), ("model", "model"))
            ]
            yield _row([self._chart(name, example, _HALF, 1), self._chart(f"RMS error of {name}", errors, _HALF, 1)])

    def _rows(self) -> Iterator[str]:
        facts, left_out = self.fit.facts, self.fit.facts["left_out"]
        yield "<h2>Rows left out</h2>"
        counts = "{rows_used:,} rows were used, in {segments:,} segment(s), and {rows_dropped:,} were left out.".format(
            **facts
        )
        yield _text(
            counts + f" These are the first {_LISTED} stretches, and fit.json lists more." * (len(left_out) > _LISTED)
        )
        rows = [
            [one["file"], " to ".join(map(str, dict.fromkeys(one["rows"]))), f"{one['column']} {one['cause']}"]
            for one in left_out[:_LISTED]
        ]
        yield _table(["File", "Rows under the header", "Why"], rows) if rows else ""

    def _chart(self, title: str, series: Sequence[Series], size: tuple[int, int], first: int = 0) -> str:
        return chart(title, series, self.fit.facts["sample_time"], size, first)


def _both(pair: np.ndarray) -> list[Series]:
    return [Series("logged", "logged", pair[0]), Series("simulated", "model", pair[1])]


def _interval(figure: list[float] | None) -> str:
    return "{1:.4g} ({0:.4g} to {2:.4g})".format(*figure) if figure else ""


def _text(*paragraphs: str) -> str:
    return "".join(f"<p>{escape(paragraph)}</p>" for paragraph in paragraphs)


def _row(cells: Iterable[str]) -> str:
    return f'<div class="row">{"".join(cells)}</div>'


def _table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    def line(cells: Sequence[Any], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{line(header, 'th')}{''.join(line(row, 'td') for row in rows)}</table>"
