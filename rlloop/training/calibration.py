"""Sizes the intervals by the errors of forecasts on rows that the model has not trained on."""

import numpy as np
import torch
from torch import Tensor

from rlloop.agent.imagination import Imagination
from rlloop.models.ensemble import Ensemble
from rlloop.models.intervals import AHEAD, COVERAGE, STARTLING, Intervals
from rlloop.protocols import Metrics, Sampler
from rlloop.training.experience import Experience

_KEPT, _FLOATS = 384, 2**18  # forecasts whose errors are kept, and the most numbers that they may come to
_FEWEST = 80
_APART = 3  # rows between two starts: neighbours err alike


class Calibration:
    def __init__(
        self, intervals: Intervals, imagination: Imagination, experience: Experience, scores: bool = True
    ) -> None:
        """Unless it `scores`, it keeps only the range of the data."""
        self._scores = scores
        self._intervals, self._imagination, self._experience = intervals, imagination, experience
        kept = max(16, min(_KEPT, _FLOATS // intervals.widths.numel()))
        self._ratios = intervals.widths.new_full((kept, *intervals.widths.shape), torch.nan)  # newest first

    def tensors(self) -> dict[str, Tensor]:
        return {"ratios": self._ratios}

    def observe(self, source: Sampler) -> None:
        for stored in source.pieces(self._experience.chunk):
            steps = self._experience.encoded(stored)
            self._intervals.include(torch.cat([steps.states, steps.next_states]))

    def score(self, source: Sampler) -> Metrics:
        if not self._scores:
            return {}
        intervals, model, ratios = self._intervals, self._experience.model, self._ratios
        real = self._experience.encoded(source.stretches(min(len(ratios), -(-len(source) // _APART)), AHEAD))
        forecast = intervals.forecast(self._imagination.unroll(real.states[:, 0], real.actions[:, None], None))
        counted = real.mask & real.known
        seen, start = model.nearest(model.output(real.next_states), forecast.centre), model.output(real.states[:, :1])
        miss = (seen - forecast.centre).abs().nan_to_num(torch.inf).where(counted, torch.nan)
        if counted.sum() >= _FEWEST:
            relative = miss.nansum((0, 1)) / (model.nearest(seen, start) - start).abs().where(counted, 0).sum((0, 1))
            intervals.relative_error.clamp_(max=relative.nan_to_num(1.0, 1.0))
        covered = (miss <= intervals.half_widths(forecast)).float().where(counted, torch.nan)

        # A young model improves fast, so its record grows by only three quarters of what is new.
        held = int(ratios[:, 0, 0].isfinite().sum())
        ratios[max(held - len(miss) // 4, min(held, _FEWEST)) :] = torch.nan
        ratios.copy_(torch.cat([(miss / forecast.spread).clamp_max(1e30), ratios])[: len(ratios)])
        widths = _quantile(ratios)
        measured = int(widths[:, 0].isfinite().cumprod(0).sum())
        if not measured:
            return {}
        intervals.widths.copy_(widths[torch.arange(AHEAD).clamp_max(measured - 1)])
        intervals.spreads.lerp_(
            forecast.spread.median(0).values.nan_to_num(0, 0), 0.5 if intervals.spreads.any() else 1.0
        )
        usual = (ratios[:, 0] / widths[0]).clamp_max(STARTLING).nanmean(0)
        intervals.usual.copy_(usual.where(widths[0] > 0, 0))  # a column that is nearly always exact holds no surprise

        units = 1 / ((intervals.range[1] - intervals.range[0])[: intervals.observed] + 1e-30)
        figures = {"multistep_error": miss * units, "coverage": covered, "disagreement": forecast.disagreement * units}
        return {
            f"model/{name}": float(x.clamp_max(1).where(counted, torch.nan).nanmean()) for name, x in figures.items()
        }


@torch.no_grad()
def guess_spreads(model: Ensemble, intervals: Intervals, imagination: Imagination) -> None:
    """Where none were measured, those of states like the data's must do."""
    spread = torch.randn(32, model.state_size, generator=torch.Generator().manual_seed(0)).to(model.device)
    still = spread.new_zeros(len(spread), 1, len(intervals.spreads), imagination.actions.size)
    paths = imagination.unroll(model.inputs.mean + spread * model.inputs.std, still, None)
    intervals.spreads.copy_(intervals.forecast(paths).spread.median(0).values.nan_to_num(0, 0))


def _quantile(ratios: Tensor) -> Tensor:
    """[N,*] -> [*], without the NaNs. NumPy sorts ten times as fast as torch."""
    ordered = np.sort(ratios.cpu().numpy(), 0)
    place = np.ceil(COVERAGE * (np.count_nonzero(~np.isnan(ordered), 0) - 1)).astype(int)
    return torch.from_numpy(np.take_along_axis(ordered, place[None], 0)[0]).to(ratios.device)
