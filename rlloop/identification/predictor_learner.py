"""Keeps a model that was identified from a log up to date, as new rows come in."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Generator, Tensor

from rlloop.data.regression import ages_of
from rlloop.identification.identified import Forecasts, Identified
from rlloop.identification.learner import FULL, KEPT, NominalLearner
from rlloop.identification.predictor import Record
from rlloop.identification.recursive import Posterior
from rlloop.models.intervals import AHEAD, GAUSSIAN, Intervals
from rlloop.models.nominal import ARX, NARX
from rlloop.protocols import Metrics, Sampler

_ROWS = 8000  # the newest, which show the range of the data
_SETTLING, _ADAPTING = 64, 3  # rows for the filter before the new ones; rounds that a change may take to follow


class PredictorLearner(NominalLearner):
    """The NARX model's own hidden layer is the residual, so the ensemble learns only rewards and ends."""

    def __init__(self, intervals: Intervals, noisy: bool, *arguments: Any) -> None:
        """`noisy` is whether rollouts draw the ensemble's noise. `arguments` are those of `NominalLearner`."""
        super().__init__(*arguments)
        self._intervals, self._noisy, self._outputs = intervals, noisy, self._arx.layout.signals.outputs
        self._identified: Identified
        self._posterior: Posterior | None = None
        self._known = 0  # the rows added at the last fit

    def begin(self, identified: Identified, record: Record, held_out: Forecasts, rows: int) -> None:
        """With the model of a log of this many `rows`."""
        assert isinstance(self._arx, NARX)
        self._identified, self._known, self._posterior = identified, rows, Posterior.of(identified.predictor, record)
        identified.install(self._arx, record)
        self._tally(held_out)

    def state_dict(self) -> dict[str, Any]:
        posterior = self._posterior and asdict(self._posterior)
        return {"identified": self._identified.state_dict(), "known": self._known, "posterior": posterior}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._identified, self._known = Identified.of(state["identified"]), state["known"]
        self._posterior = Posterior(**state["posterior"]) if state.get("posterior") else None

    def _draw(self, count: int, rng: Generator) -> ARX:
        assert isinstance(self._arx, NARX) and self._posterior is not None
        return self._identified.variants(self._arx, self._posterior.draw(self._identified.predictor, count, rng))

    def score(self, source: Sampler) -> Metrics:
        """The log's held-out errors are measured already. Newer rows add to them, and then update the model."""
        if source.added > self._known:
            self._follow(source)
        errors = self._errors()[FULL, :1, self._outputs] * self._model.targets.inverse[self._outputs]
        return {"model/holdout_error": float(errors.square().mean())} if len(errors) else {}

    def update(self, source: Sampler, rng: Generator, steps: int, optimism: float = 0.0) -> Metrics:
        return super().update(source, rng, steps) if self._noisy or self._model.consults_network() else {}

    def _fit_nominal(self, source: Sampler) -> None:
        """`score` has done that."""

    def _follow(self, source: Sampler) -> None:
        identified, count, self._known = self._identified, source.added - self._known, source.added
        if not (recent := self._record(source, count + 4 * self._model.history + _SETTLING)):
            return
        (record, places), (longer, _) = recent, self._record(source, _ROWS) or recent
        predictor, new = identified.predictor, places >= len(places) - count
        posterior = self._posterior = self._posterior or Posterior.of(predictor, longer)
        windows = predictor.continued(record, new)
        self._identified = replace(identified, predictor=posterior.update(predictor, windows))
        # The errors of a model that is being replaced would widen the margins.
        if not 0 < posterior.changes <= _ADAPTING:
            self._tally(identified.forecasts(predictor, record, new, self._horizon))
        assert isinstance(self._arx, NARX)
        self._identified.install(self._arx, longer, refitted=True)

    def _record(self, source: Sampler, count: int) -> tuple[Record, Tensor] | None:
        """The newest rows by episode, and the place[N] of each in time, if enough of them were measured."""
        (steps, places), signals = source.in_order(count), self._arx.layout.signals
        actions = self._experience.actions.encode(steps.actions.to(self._model.device)).cpu()
        columns = torch.cat([steps.states[:, [*signals.outputs, *signals.disturbances]].cpu(), actions], 1)
        joined, known = (steps.next_states[:-1] == steps.states[1:]).all(1).cpu(), steps.known.cpu()
        if (joined & known[:-1, 0]).sum() < len(columns) / 2:
            return None
        measured = (known | known.roll(1, 0)).expand(-1, len(signals.outputs))
        return self._identified.record(columns, measured, torch.tensor(ages_of(joined.numpy()))), places.cpu()

    def _tally(self, forecasts: Forecasts) -> None:
        model, linear, no_change, real = (x[: self._horizon].to(self._squares) for x in forecasts)
        if not model.isfinite().any():
            return
        counts = model.isfinite().sum(1).amin(1, keepdim=True)
        means = torch.stack([linear, linear, model, no_change]).square().nanmean(2).nan_to_num()
        self._counts.mul_(KEPT).add_(counts)
        self._squares.mul_(KEPT)[..., self._outputs] += means * counts
        shown = int((model.isfinite().sum((0, 2)) + 0.5 * no_change.nan_to_num().abs().amax((0, 2)).tanh()).argmax())
        self._example[..., self._outputs] = torch.stack([real, real - model])[:, :, shown]
        self._calibrate()
        errors, intervals = self._errors()[:, :AHEAD].sum(1), self._intervals
        intervals.relative_error.clamp_(max=(errors[FULL] / errors[-1]).nan_to_num(1.0, 1.0).float())
        intervals.usual[self._outputs] = (2 / torch.pi) ** 0.5 / GAUSSIAN

    def _choice(self) -> int:
        return FULL
