"""From a table's run to the files that report on it."""

import csv
import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlloop.build.parts import Parts
from rlloop.envs.actions import BoxActions
from rlloop.identification.learner import NominalLearner
from rlloop.models.nominal import step_responses
from rlloop.models.ranges import LARGEST
from rlloop.results.approval import Approval, Loop
from rlloop.results.fit import Fit
from rlloop.run.files import write_text
from rlloop.runner.appraisal import Appraisal, limits_of
from rlloop.support.seeding import derive_seed

_WIDEST = 4.0  # of a band, in its output's largest response
_DRAWS, _LONGEST, _SETTLED = 60, 600, 0.03  # models in a band; steps of a response; its distance from its end


def fit_of(parts: Parts, learner: NominalLearner, facts: dict[str, Any]) -> Fit:
    config, model, actions = parts.config, parts.model, parts.actions
    assert model is not None and model.arx is not None
    outputs, names = len(config.signals.outputs), list(map(str, config.signals.actions))
    held_out = {name: x[:, :outputs].cpu().numpy() for name, x in learner.held_out().items()}
    responses = _responses(parts, model.arx.linear(), _LONGEST)
    moving = (np.abs(responses - responses[-1]) > _SETTLED * np.abs(responses).max(0)).any((1, 2)).nonzero()[0]
    settles = len(moving) and moving[-1] < _LONGEST / 1.5 and np.abs(responses).max() < LARGEST / 2
    if not isinstance(actions, BoxActions):
        names = [f"{name}, choice {i}" for name, count in zip(names, actions.groups, strict=True) for i in range(count)]
    facts = facts | {"method": config.model.method, "history": model.history, "horizon": config.planner.horizon}
    facts["trust"] = float(model.trust)
    if model.physics:
        facts["physics"] = {name: model.physics.module.get_parameter(name).tolist() for name in model.physics.fitted}
    steps = max(int(1.2 * moving[-1]) if settles else 2 * config.planner.horizon, 10)
    return Fit(facts, held_out, responses[:steps], config.signals.observed[:outputs], names)


def report_verdict(
    folder: Path, parts: Parts, learner: NominalLearner, fit: Fit, appraisal: Appraisal, offsets: Tensor
) -> None:
    """Writes report.html, and on a refusal, step_test.csv."""
    config, names = parts.config, list(map(str, parts.config.signals.actions))
    test = offsets.numpy() + 0.0 if fit.facts["reason"] else None
    if test is not None:
        times, text = np.arange(len(test)) * (parts.sample_time or 1), io.StringIO()
        csv.writer(text).writerows([["time", *names], *([f"{x:.12g}" for x in row] for row in np.c_[times, test])])
        write_text(folder / "step_test.csv", text.getvalue())
    draws = learner.plausible(_DRAWS, torch.Generator().manual_seed(derive_seed(config.seed, "bands"))).linear()
    bands = np.quantile(_responses(parts, draws, len(fit.responses)), [0.05, 0.95], axis=1)
    most = _WIDEST * np.abs(fit.responses).max((0, 1))  # a poor log's draws run away, and would flatten the picture
    dataset, limits = ", ".join(Path(source).name for source in config.sources), limits_of(parts)[:, : len(fit.outputs)]
    loops, assumptions = _loops(parts, appraisal)
    report = Approval(
        dataset, fit, bands.clip(-most, most), names, limits, loops, assumptions, test, not config.model_only
    )
    write_text(folder / "report.html", report.page())


def _responses(parts: Parts, coefficients: Tensor, steps: int) -> np.ndarray:
    """coefficients[*,Z+A,O] -> [steps,*,A,Y], for one unit of each action."""
    assert parts.model is not None and parts.model.arx is not None
    responses = step_responses(coefficients.cpu(), parts.model.arx.layout, steps)[
        ..., : len(parts.config.signals.outputs)
    ]
    if isinstance(parts.actions, BoxActions):
        responses = responses / parts.actions.half.cpu()[:, None]
    return responses.nan_to_num(LARGEST).clamp(-LARGEST, LARGEST).numpy()


def _loops(parts: Parts, appraisal: Appraisal) -> tuple[list[Loop], list[str]]:
    """The stretch in which the logged controller costs most, and that in which the new one compares worst."""
    if appraisal.comparison is None:
        return [], []
    (stretches, *both, _), signals = appraisal.comparison, parts.config.signals
    logged, simulated = (one.costs / stretches.weights for one in both)
    worst = max(
        range(len(logged)), key=lambda b: (both[1].violations[b] - both[0].violations[b], (simulated - logged)[b])
    )
    titles = {int(logged.argmax()): "Where the logged controller costs most", worst: "Where the new one compares worst"}
    obs, actions = (torch.stack([getattr(one, name) for one in both]).numpy() for name in ("obs", "actions"))
    count, paired = len(signals.outputs), len(signals.setpoints) * parts.config.tracks
    loops = [
        Loop(
            f"{title}, from row {stretches.rows[b]:,}",
            obs[:, :-1, b, :count],
            obs[0, :-1, b, count : count + paired],
            actions[:, :, b],
        )
        for b, title in titles.items()
    ]
    assumptions = []
    if previewed := ", ".join(signals.observed[i] for i in stretches.previewed):
        assumptions.append(f"The new controller is given a preview of {previewed}, and needs one to do as well.")
    if stretches.test_signal.any():
        assumptions.append("A test signal was found in the log, and its effect is taken out of the logged loop.")
    return loops, assumptions
