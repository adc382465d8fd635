"""Fits a model with a nominal part: that first, the network on its residuals, and then how far to trust the network."""

import copy
from typing import Any

import torch
from torch import Generator, Tensor

from rlloop.agent.imagination import Imagination
from rlloop.identification import arx, grey_box
from rlloop.models.ensemble import CALIBRATED, Ensemble
from rlloop.models.intervals import extrapolated
from rlloop.models.nominal import ARX, step_responses
from rlloop.protocols import Metrics, Sampler
from rlloop.training.dynamics import DynamicsLearner

_TRUSTS = (0.0, 0.5, 1.0)
_STARTS = 600  # forecasts in one validation
_FEWEST = 20  # forecasts whose mean error is worth reporting
FULL = len(_TRUSTS) - 1  # the place of the whole model among the errors
KEPT = 0.95  # of earlier validations' errors, at each new one
_SETTLED = 5  # rows for each weight, below which a fit is too wild for its errors to be kept
_MARGIN = 0.1  # full trust must take this share off the linear model's error, and half trust half as much
_CHANCE = 0.5  # and this much more, over the root of the count of separate forecasts
_GROWTH = 1.1  # of the rows, between two fits of the physics
_STEPS, _WILD = 200, 3.0  # of a drawn step response; its distance from the fitted one, over the median distance
_FLOATS = 2**20  # of those responses at once
_GUESSED = 0.01  # the weight of a row whose past is partly made up


class NominalLearner(DynamicsLearner):
    def __init__(self, model: Ensemble, imagination: Imagination, horizon: int, *arguments: Any) -> None:
        """`arguments` are those of `DynamicsLearner`, after its model."""
        self._model, self._imagination, self._horizon = model, imagination, min(max(horizon, 40), CALIBRATED)
        assert model.observer is not None
        self._arx, self._stack = model.observer.arx, model.observer.stack
        (inputs, observed), zeros = self._arx.coefficients.shape, self._arx.coefficients.double().new_zeros
        self._fitted = zeros(())  # the count of rows at the last fit of the physics
        self._sums = zeros(1 + inputs, 1 + inputs + observed)
        self._squares = zeros(len(_TRUSTS) + 1, self._horizon, observed)  # the last is of predicting no change
        self._counts = zeros(self._horizon, 1)
        self._example = zeros(2, self._horizon, observed)
        super().__init__(model, *arguments)

    def tensors(self) -> dict[str, Tensor]:
        own = {"sums": self._sums, "squares": self._squares, "counts": self._counts, "example": self._example}
        return super().tensors() | own | ({"fitted": self._fitted} if self._model.physics else {})

    def resized(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Those of another learner's `tensors` that follow the horizon, cut or padded to this one's."""
        more = (0, 0, 0, self._horizon - len(tensors["counts"]))
        padding = {"squares": 0.0, "counts": 0.0, "example": torch.nan}
        return {name: torch.nn.functional.pad(tensors[name], more, value=value) for name, value in padding.items()}

    def observe(self, source: Sampler) -> None:
        model, linear = self._model, self._arx
        self._fit_nominal(source)
        super().observe(source)
        # Each output counts by how well it is predicted, and not by its units.
        units = 1 / (model.targets.std[model.heads.change] + 1e-3 / model.output(model.inputs.inverse))
        linear.to_rest.copy_(
            units[:, None] * torch.linalg.pinv(arx.steady_gain(linear.coefficients, linear.layout) * units)
        )
        self._calibrate()

    def _fit_nominal(self, source: Sampler) -> None:
        model, linear = self._model, self._arx
        if self._stack.periods is not None and not self._sums[0, 0]:
            self._stack.centre_on(source.stretches(_STARTS, 1).states[:, 0].to(model.device))
        for stored in source.pieces(self._chunk):
            steps = self._experience.encoded(stored)
            whole = steps.known if stored.past is None else stored.past[:, -1, :1].isfinite().to(model.device)
            weights = steps.known * torch.where(whole, 1.0, _GUESSED).double()
            changes = self._stack.change(steps.states, steps.next_states)
            self._sums += arx.products(torch.cat([steps.states, steps.actions], 1), changes, weights)
        if self._sums[0, 0] > 0:
            fit = arx.solve(self._sums, linear.layout)
            for tensor, fitted in zip((linear.centre, linear.coefficients, linear.drift), fit, strict=True):
                tensor.copy_(fitted)
        if model.physics and self._sums[0, 0] > _GROWTH * self._fitted:
            # The first rows of a dataset leave out those that are held out.
            grey_box.fit(model.physics, source.newest(grey_box.ROWS) if self._fitted else source, self._stack)
            self._fitted.copy_(self._sums[0, 0])

    def score(self, source: Sampler) -> Metrics:
        """Also forecasts these rows, which sets `trust` and the errors that limits allow for."""
        model, stored = self._model, source.stretches(_STARTS, self._horizon)
        start = self._experience.encoded(stored.map(lambda column: column[:, :1])).states[:, 0]
        real = stored._replace(past=None).map(lambda column: column.to(model.device))
        if stored.past is not None and (whole := stored.past[:, :1, -1, :1].isfinite()).any():
            real = real._replace(mask=real.mask & whole.to(model.device))  # a made-up past would count as model error
        path = model.output(start)[:, None] + self._stack.change(real.states, real.next_states).cumsum(1)
        seen, normalised = model.nearest(real.next_states, path), self._experience.actions.encode(real.actions)
        forecasts = []
        for trust in _TRUSTS:
            model.trust.fill_(trust)
            paths = self._imagination.output_rollout(start, normalised[:, None], None, False, None)
            forecasts.append(model.output(paths.states[1:, :, :, 0, 0]).mean(1).transpose(0, 1))
        forecasts.append(model.output(start)[:, None].expand_as(seen))
        counted = real.mask & real.known
        kept = KEPT if self._sums[0, 0] > _SETTLED * len(self._sums) else 0.0
        self._squares.mul_(kept).add_((torch.stack(forecasts) - seen).double().where(counted, 0).square().sum(1))
        self._counts.mul_(kept).add_(counted.sum(0))
        choice = self._calibrate()
        longest = counted.sum((1, 2)) + 0.5 * (seen - forecasts[-1]).abs().amax((1, 2)).tanh()
        shown = int(longest.argmax())
        self._example.copy_(torch.stack([seen[shown], forecasts[choice][shown]]).where(counted[shown], torch.nan))
        return super().score(source) | {"model/trust": _TRUSTS[choice]}

    def plausible(self, count: int, rng: Generator) -> ARX:
        """The linear or NARX model on the CPU, with `count` sets of weights[D,*,O] that fit about as well.

        The posterior is taken to be Gaussian. That fails where a pole nearly cancels a zero, so wild draws go.
        """
        varied, layout = self._draw(2 * count + 1, rng), self._arx.layout
        vars(varied).update({name: x.cpu() for name, x in vars(varied).items() if isinstance(x, Tensor)})
        steps, units = layout.history + _STEPS, self._model.output(self._model.inputs.inverse).cpu()
        fitted = step_responses(self._arx.linear().cpu(), layout, steps)[:, None]
        drawn = (
            step_responses(some, layout, steps) for some in varied.linear().split(max(_FLOATS // fitted.numel(), 1))
        )
        apart = torch.cat([((own - fitted) * units).abs().nan_to_num(torch.inf).amax((0, 2, 3)) for own in drawn])
        kept = (apart <= _WILD * apart.median()).nonzero()[:count, 0]
        vars(varied).update({name: x[kept] for name, x in vars(varied).items() if getattr(x, "ndim", 0) == 3})
        return varied

    def _draw(self, count: int, rng: Generator) -> ARX:
        varied, errors = copy.copy(self._arx), arx.coefficient_errors(self._sums.cpu(), self._arx.layout, count, rng)
        varied.coefficients = (
            varied.coefficients + errors.to(varied.centre) * self._model.errors[0] * self._stack.moving
        )
        return varied

    def forget_errors(self) -> None:
        """The next validation alone will then set the margins."""
        self._squares.zero_()
        self._counts.zero_()

    def held_out(self) -> dict[str, Tensor]:
        """Root mean square errors[H,O] as far ahead as enough forecasts reached, and one beside the truth."""
        counts = self._counts[:, 0]
        errors = self._errors()[:, : int((counts >= max(_FEWEST, float(counts[0]) / 4)).cumprod(0).sum())]
        compared = {"model": errors[self._choice()], "linear": errors[0], "no_change": errors[-1]}
        return compared | {"real": self._example[0], "forecast": self._example[1]}

    def _errors(self) -> Tensor:
        return (self._squares / self._counts)[:, self._counts[:, 0] > 0].sqrt()

    def _choice(self) -> int:
        errors = self._errors()[:-1, :, self._arx.layout.signals.outputs].mean(1) + 1e-30
        ratios = (errors / errors[0]).mean(1).nan_to_num(torch.inf)
        margin = _MARGIN + _CHANCE * (self._horizon / self._counts[0].clamp_min(1)).sqrt()
        return int((ratios + margin * ratios.new_tensor(_TRUSTS)).argmin())

    def _calibrate(self) -> int:
        model, choice = self._model, self._choice()
        model.trust.fill_(_TRUSTS[choice] * (not self._stack.layout.coloured))
        measured = self._errors()[choice]
        measured = measured if len(measured) else model.targets.std[None, model.heads.change]
        model.errors.copy_(extrapolated(measured, CALIBRATED))
        return choice
