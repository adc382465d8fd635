"""The rollout for GPUs, where the cost is the number of launches: two a layer, and no others but the noise."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.nn.functional import silu

from rlloop.agent.actor_critic import ActorCritic
from rlloop.envs.actions import Actions
from rlloop.models.ensemble import LOG_STD_LOW, LOG_STD_SPAN, Ensemble
from rlloop.models.mlp import MLP
from rlloop.protocols import Trajectories
from rlloop.support.machine import device_is_shared

# Every layer carries a constant unit, whose weights are the next layer's biases. SiLU leaves 32 unchanged.
_CONSTANT = 32.0
_SWITCH = threading.Lock()


class TrimmedRollout:
    """States stay normalised throughout, and the targets' units are folded into the last layer.

    Means are not folded into the first layer, since TF32 would lose a small signal on a large offset.
    """

    def __init__(self, model: Ensemble, actions: Actions, value: ActorCritic | None = None, tf32: bool = True) -> None:
        assert isinstance(model.net, MLP)
        self._model, self._layers, self._actions, self._value = model, model.net.layers, actions, value
        self._precision = _tensor_cores if tf32 else nullcontext
        self._weights = []  # each [E,in+1,out+1], padded to whole tensor-core tiles
        for weight, _ in self._layers:
            members, n_out, n_in = weight.shape
            self._weights.append(weight.new_zeros(members, n_in // 8 * 8 + 8, n_out // 8 * 8 + 8))
            self._weights[-1][:, n_in, n_out] = 1
        self._span = model.net.params.new_tensor([math.exp(LOG_STD_SPAN)])

    def __call__(
        self, z: Tensor, actions: Tensor, noise: Tensor | None, follow_actor: bool, preview: Tensor | None = None
    ) -> Trajectories:
        assert preview is None  # only signals have one, and they need a nominal model
        model, size, heads = self._model, self._model.state_size, self._model.heads
        batch, count, horizon, n_action = actions.shape
        rows = (model.members, batch, 1 if noise is None else noise.shape[3], count)
        gain = self._fold()
        actor = self._value.actor if follow_actor and self._value else None

        x = z.new_zeros(horizon + 1, *rows, self._weights[0].shape[1])
        out = z.new_empty(horizon, *rows, self._weights[-1].shape[2])
        states, chosen = x[..., :size], x[:-1, ..., size : size + n_action]
        states[0] = model.normalise(z)[:, None, None]
        chosen.copy_((actions if actor else self._actions.snap(actions)).permute(2, 0, 1, 3)[:, None, :, None])
        x[..., size + n_action] = _CONSTANT
        if noise is not None:
            noise = (noise * (gain * math.exp(LOG_STD_LOW)))[..., None, :]

        with self._precision():
            for h in range(horizon):
                if actor:
                    own = actor(states[h].flatten(0, 3).T)[0, :n_action]
                    chosen[h] = self._actions.snap(chosen[h] + own.T.unflatten(0, rows))
                hidden = x[h].flatten(1, 3)
                for weight in self._weights[:-1]:
                    hidden = silu(torch.bmm(hidden, weight), inplace=True)
                torch.bmm(hidden, self._weights[-1], out=out[h].flatten(1, 3))
                change = out[h, ..., heads.change]
                if noise is not None:
                    change = change.addcmul(self._span.pow(out[h, ..., heads.change_spreads].sigmoid()), noise[h])
                torch.add(states[h], change, out=states[h + 1])

        both = slice(heads.reward, heads.end_reward + 1)
        rewards = torch.addcmul(model.targets.mean[both], out[..., both], model.targets.std[both])
        states = torch.addcdiv(model.inputs.mean, states, model.inputs.inverse)
        ended = ((out[..., heads.end] > 0) * model.can_end).maximum(model.out_of_bounds(states[1:]))
        return Trajectories(states, chosen, rewards[..., 0], rewards[..., 1], ended)

    def _fold(self) -> Tensor:
        """Done in every rollout, and so inside a graph, which then never sees stale weights. Gives the gain[Z]."""
        model, size = self._model, self._model.state_size
        for folded, (weight, bias) in zip(self._weights, self._layers, strict=True):
            _, n_out, n_in = weight.shape
            folded[:, :n_in, :n_out] = weight.mT
            torch.div(bias[..., 0], _CONSTANT, out=folded[:, n_in, :n_out])
        gain = model.targets.std[:size] * model.inputs.inverse
        folded[..., :size].mul_(gain)
        folded[:, n_in, :size].addcmul_(model.targets.mean[:size], model.inputs.inverse, value=1 / _CONSTANT)
        return gain


@contextmanager
def _tensor_cores() -> Iterator[None]:
    """TF32 for the model's layers alone: sums of rewards and gradient steps stay in float32."""
    if device_is_shared() or not _SWITCH.acquire(blocking=False):
        yield
        return
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before
        _SWITCH.release()
