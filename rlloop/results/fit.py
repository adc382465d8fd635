"""fit.json and fit.png: how well a model of a table forecasts the rows that it had not been trained on."""

import io
import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlloop.run.files import replacing, write_text
from rlloop.support.errors import UserError, require

LABELS = {"model": "model", "linear": "linear part alone", "no_change": "predict no change"}
SCARCELY = 0.9  # a held-out error above this share of the baseline's may be chance
_SHOWN = 6  # outputs, and the actions that move each most


class Fit(NamedTuple):
    facts: dict[str, Any]
    held_out: dict[str, np.ndarray]  # errors and an example, each [H,Y]
    responses: np.ndarray  # [H,A,Y] to one unit of each action
    outputs: list[str]
    actions: list[str]


def publish(folder: Path, fit: Fit) -> None:
    facts, held_out, responses, outputs, actions = fit
    errors = {name: held_out[name] for name in LABELS}
    by_horizon = {name: dict(zip(outputs, error.T.tolist(), strict=True)) for name, error in errors.items()}
    horizons = list(range(1, len(errors["model"]) + 1))
    write_text(folder / "fit.json", json.dumps(facts | {"horizons": horizons, "errors": by_horizon}, indent=2) + "\n")
    if not horizons:
        warnings.warn("too few rows were held out to test the model: raise offline.holdout", stacklevel=2)
        return
    ratios = errors["model"] / (errors["no_change"] + 1e-30)
    for name, ratio in zip(outputs, np.median(ratios, 0), strict=True):
        if ratio >= SCARCELY and not (facts["reason"] or facts.get("predicted_cost_ratio")):
            warnings.warn(f"the model of {name} is no better than predicting no change: see fit.png", stacklevel=2)
    try:
        picture = _figure(held_out, responses, outputs[:_SHOWN], actions, facts["sample_time"])
    except UserError as error:
        warnings.warn(f"no fit.png: {error}", stacklevel=2)
        return
    with replacing(folder / "fit.png") as file:
        file.write(picture)


def _figure(
    held_out: dict[str, np.ndarray], responses: np.ndarray, outputs: list[str], actions: list[str], period: float | None
) -> bytes:
    page = require("matplotlib.figure", "plots").Figure((12, 3 * len(outputs)), layout="constrained")

    def draw(axes: Any, title: str, name: str, labels: list[str], curves: list[np.ndarray]) -> None:
        lines = [axes.plot((period or 1) * np.arange(1, len(curve) + 1), curve)[0] for curve in curves]
        axes.set(title=title, xlabel="seconds ahead" if period else "rows ahead")
        axes.set_ylabel(name, parse_math=False)
        for text in axes.legend(lines, [f" {label}" for label in labels]).get_texts():  # "_x" would be hidden
            text.set_parse_math(False)

    for i, (name, row) in enumerate(zip(outputs, page.subplots(len(outputs), 3, squeeze=False), strict=True)):
        draw(row[0], "A held-out stretch", name, ["log", "forecast"], [held_out[k][:, i] for k in ("real", "forecast")])
        draw(row[1], "Held-out RMS error", name, list(LABELS.values()), [held_out[k][:, i] for k in LABELS])
        shown = np.sort(np.argsort(-np.abs(responses[:, :, i]).max(0))[:_SHOWN])
        draw(row[2], "Response to a step of 1", name, [actions[a] for a in shown], list(responses[:, shown, i].T))
    data = io.BytesIO()
    page.savefig(data, format="png", dpi=90)
    return data.getvalue()
