"""Fits the parameters of the user's equations by the prediction-error method (Ljung, 1999).

The predictor is the equations, corrected by a fitted share of each innovation. A one-step fit would be biased by sensor
noise, and a simulation by feedback. This lies between the two, wherever the data puts it.
"""

import copy
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from rlloop.identification.least_squares import levenberg_marquardt
from rlloop.models.history import Regressors
from rlloop.models.nominal import Physics
from rlloop.protocols import Sampler
from rlloop.support.errors import UserError

ROWS, MAX_PARAMETERS = 100_000, 200
_WINDOWS, _LENGTH = 256, 64
_ITERATIONS, _STEP = 40, 1e-6  # the step is of finite differences, which need no gradient of the user's code


def fit(physics: Physics, source: Sampler, stack: Regressors) -> None:
    module, outputs = copy.deepcopy(physics.module).double(), physics.outputs
    weights, steps = [module.get_parameter(name) for name in physics.fitted], source.stretches(_WINDOWS, _LENGTH)
    if not weights:
        return
    device, counted = weights[0].device, (steps.mask & steps.known).to(weights[0].device)
    obs, actions, after = (x.to(device).double() for x in (steps.states, steps.actions, steps.next_states))
    start = torch.cat([*(weight.flatten() for weight in weights), obs.new_zeros(len(outputs))])

    def innovations(parameters: Tensor, length: int) -> Tensor:
        """[M,L,Y]. The last parameters are the logits of each output's gain."""
        torch.nn.utils.vector_to_parameters(parameters[: -len(outputs)], weights)
        gain, state, found = parameters[-len(outputs) :].sigmoid(), obs[:, 0].clone(), []
        for t in range(length):
            predicted = physics.next_outputs(module, state, actions[:, t])
            state[:, outputs] = predicted.where(predicted.isfinite(), state[:, outputs])
            found.append((stack.nearest(after[:, t], state) - state)[:, outputs])
            # As a Kalman filter's does, the gain starts high, where the state is one noisy reading.
            corrected, state = state[:, outputs] + gain.clamp_min(1 / (t + 2)) * found[-1], after[:, t].clone()
            state[:, outputs] = corrected
        return torch.stack(found, 1).where(counted[:, :length], 0)

    def residuals(length: int, scale: Tensor, parameters: Tensor) -> Tensor:
        return (innovations(parameters, length) / scale).flatten()

    def cost(function: partial, parameters: Tensor) -> float:
        return float(function(parameters).square().sum())

    def linearised(function: partial, parameters: Tensor) -> tuple[Tensor, Tensor]:
        sizes, errors = _STEP * parameters.abs().where(parameters != 0, 1), function(parameters)
        jacobian = torch.stack([function(parameters + step) - errors for step in sizes.diag()], 1) / sizes
        return jacobian.T @ jacobian, jacobian.T @ errors

    if not physics.next_outputs(module, obs[:, 0], actions[:, 0]).isfinite().any(0).all():
        raise UserError("model.physics gives NaN or infinity on all of the data: check its parameters' first values")
    # One step first, which converges from further away. Each stage weighs the outputs by the last one's errors.
    for length in (1, _LENGTH, _LENGTH):
        scale = innovations(start, length).square().mean((0, 1)).sqrt() + 1e-9 * obs[..., outputs].abs().max() + 1e-30
        function = partial(residuals, length, scale)
        steps_down = levenberg_marquardt(partial(cost, function), partial(linearised, function), start)
        *_, start = start, *islice(steps_down, _ITERATIONS)
    for name, fitted in zip(physics.fitted, start[: -len(outputs)].split([w.numel() for w in weights]), strict=True):
        physics.module.get_parameter(name).view(-1).copy_(fitted)
