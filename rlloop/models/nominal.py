"""Nominal models: ARX and NARX (Ljung, 1999), or the user's grey-box equations."""

import torch
from torch import Tensor, nn

from rlloop.envs.actions import Actions
from rlloop.models.history import Layout
from rlloop.support.errors import UserError

UNITS = 48  # the most in a NARX model's hidden layer


class ARX:
    """Each output's change is affine in the last readings and actions."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, inputs = layout, sum(layout.sizes) + layout.action_size
        self.centre = torch.zeros(inputs, dtype=torch.float32, device=device)
        zeros = self.centre.new_zeros
        self.coefficients, self.drift = zeros(inputs, layout.observed), zeros(layout.observed)
        self.to_rest = zeros(layout.observed, layout.action_size)  # a change -> the steady action that would cause it

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in ("centre", "coefficients", "drift", "to_rest")}

    def __call__(self, z: Tensor, action: Tensor) -> Tensor:
        """z[*,Z], the normalised action[*,A] -> the change[*,O]"""
        return (torch.cat([z, action], -1) - self.centre) @ self.coefficients + self.drift

    def linear(self) -> Tensor:
        """[Z+A,O], in float64: the coefficients of the best linear approximation."""
        return self.coefficients.double()


class NARX(ARX):
    """ARX plus a layer of tanh units, each less its mean slope, with coloured noise and a Kalman gain.

    It sees each earlier reading as its difference from the newest, since float32 would lose a slow pole otherwise.
    """

    def __init__(self, layout: Layout, kept: Tensor) -> None:
        """kept[O] is the state's own tensor: the share of the coloured noise that lasts a step."""
        super().__init__(layout, kept.device)
        zeros, observed, inputs = kept.new_zeros, layout.observed, len(self.centre)
        self.hidden, self.readout, self.kept = zeros(inputs, UNITS), zeros(UNITS, observed), kept
        self.units = zeros(4, UNITS)  # each one's bias and mean slope, and the bounds on its input
        self.gain = zeros(observed, sum(layout.sizes))  # what an innovation adds to a state that holds the reading
        self.intervals = zeros(observed) + 1  # the usual rows between two measurements
        places = torch.arange(inputs, device=kept.device)
        self.earlier = ((places >= observed) & (places < observed * layout.history)).float()
        self.anchors = places % observed

    def tensors(self) -> dict[str, Tensor]:
        own = ("hidden", "readout", "units", "gain", "kept", "intervals")
        return super().tensors() | {name: getattr(self, name) for name in own}

    def __call__(self, z: Tensor, action: Tensor) -> Tensor:
        seen = torch.cat([z, action], -1) - (self.centre + z[..., self.anchors] * self.earlier)
        change = seen @ self.coefficients + self.drift
        if not self.nonlinear():
            return change
        bias, slope, low, high = self.units
        inner = (seen @ self.hidden + bias).clamp(low, high)
        return change + (inner.tanh() - slope * inner) @ self.readout

    def nonlinear(self) -> bool:
        return not self.readout.is_cpu or bool(self.readout.any())

    def linear(self) -> Tensor:
        plain = self.coefficients.double()
        return plain.index_add(-2, self.anchors, plain * self.earlier[:, None], alpha=-1)


def step_responses(coefficients: Tensor, layout: Layout, steps: int) -> Tensor:
    """coefficients[*,Z+A,O] -> [steps,*,A,O]: from rest, after each normalised action in turn rises by 1."""
    size, lags = layout.action_size, layout.observed * layout.history
    past, earlier, _, now = coefficients.split([lags, *layout.sizes[2:], size], -2)
    drives = torch.cat([now, earlier], -2).unflatten(-2, (layout.history, size)).cumsum(-3)
    past, width = past.contiguous(), layout.observed
    readings = now.new_zeros(*now.shape[:-1], steps * width + lags)  # newest first, so it fills from its end
    for step in range(steps):
        at, drive = (steps - step) * width, drives[..., min(step, layout.history - 1), :, :]
        readings[..., at - width : at] = readings[..., at : at + width] + readings[..., at : at + lags] @ past + drive
    return readings[..., : steps * width].unflatten(-1, (steps, width)).movedim(-2, 0).flip(0)


class Physics:
    """The user's module, from an observation and an action to the next outputs, all in the env's units."""

    def __init__(self, module: nn.Module, layout: Layout, actions: Actions) -> None:
        self.module, self.actions = module.to(actions.device).float().eval(), actions
        self.fitted = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
        self.observed, self.outputs = layout.observed, layout.signals.outputs
        self._places = torch.eye(self.observed, dtype=torch.float32, device=actions.device)[self.outputs]
        module.requires_grad_(False)

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.module.state_dict().items() if isinstance(x, Tensor)}

    def __call__(self, z: Tensor, action: Tensor) -> Tensor:
        """As `ARX`. Where the equations have no value, as at the root of a noisy zero, nothing changes."""
        obs = z[..., : self.observed].flatten(0, -2)
        after = self.next_outputs(self.module, obs, self.actions.decode(action).flatten(0, -2))
        return ((after - obs[:, self.outputs]).nan_to_num(0, 0, 0) @ self._places).unflatten(0, z.shape[:-1])

    def next_outputs(self, module: nn.Module, obs: Tensor, action: Tensor) -> Tensor:
        """obs[M,O], action[M,V] -> [M,Y]"""
        after, wanted = module(obs.clone(), action.clone()), (len(obs), len(self.outputs))  # it may work in place
        if not isinstance(after, Tensor) or after.shape not in (wanted, wanted[: 1 + (wanted[1] > 1)]):
            got = f"shape {tuple(after.shape)}" if isinstance(after, Tensor) else f"a {type(after).__name__}"
            raise UserError(
                f"model.physics: {type(module).__name__} gave {got}; it must give [rows, outputs], {wanted}"
            )
        return after.reshape(wanted).to(obs.dtype)
