"""Nominal models, to which the network adds a residual: ARX (Ljung, 1999), or the user's grey-box equations."""

import torch
from torch import Tensor, nn

from rlloop.envs.actions import Actions
from rlloop.models.history import Layout
from rlloop.support.errors import UserError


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


def step_responses(coefficients: Tensor, layout: Layout, steps: int) -> Tensor:
    """[steps,A,O]: from rest, after each normalised action in turn rises by 1."""
    action = torch.eye(layout.action_size).to(coefficients)
    readings, actions = (action.new_zeros(len(action), n * layout.history) for n in (layout.observed, len(action)))
    responses = []
    for _ in range(steps):
        obs = readings[:, : layout.observed]
        actions = torch.cat([action, actions[:, : -len(action)]], 1)
        responses.append(obs + torch.cat([readings, actions[:, len(action) :], 0 * obs, action], 1) @ coefficients)
        readings = torch.cat([responses[-1], readings[:, : -layout.observed]], 1)
    return torch.stack(responses)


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
