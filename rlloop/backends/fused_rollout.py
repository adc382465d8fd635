"""The fused CPU rollout's torch face."""

import threading
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from rlloop.agent.actor_critic import ActorCritic
from rlloop.backends.kernels.arx import unroll_arx
from rlloop.backends.kernels.rollout import unroll, unroll_threaded
from rlloop.backends.kernels.simd import TILE
from rlloop.backends.kernels.tables import Learned, Linear, Nonlinear, Plant
from rlloop.envs.actions import Actions, BoxActions
from rlloop.models.ensemble import LOG_STD_LOW, LOG_STD_SPAN, Ensemble
from rlloop.models.history import EDGE
from rlloop.models.mlp import MLP
from rlloop.models.nominal import NARX
from rlloop.protocols import Trajectories

_NO_NOISE = np.zeros((0, 1, 1, 1, 1), np.float32)
_NO_PREVIEW = np.zeros((0, 1, 1), np.float32)
_POOL = threading.Lock()  # Numba's workqueue layer aborts the process if two threads enter it


class FusedRollout:
    """Reads the live weights through NumPy views, so it is never stale. Uses as many threads as torch does."""

    def __init__(self, model: Ensemble, actions: Actions, value: ActorCritic | None = None) -> None:
        assert isinstance(model.net, MLP)
        self._members, self._features = model.members, model.state_size + actions.size
        self._written = model.state_size  # columns of each state
        self.model = Learned(
            model.net.params.numpy(),
            np.array(model.net.sizes, np.int64),
            model.inputs.tensors()["table"].numpy(),
            model.targets.tensors()["table"].numpy(),
            model.can_end.numpy(),
            model.terminal_bounds.numpy(),
            np.array(actions.groups, np.int64),
            _grid(actions),
            LOG_STD_LOW,
            LOG_STD_SPAN,
        )
        self.actor = self._no_actor = (np.zeros(0, np.float32), np.zeros(1, np.int64))
        if value is not None:
            self.actor = (value.actor.params.numpy(), np.array(value.actor.sizes, np.int64))

    def __call__(
        self,
        z: Tensor,
        actions: Tensor,
        noise: Tensor | None,
        follow_actor: bool,
        preview: Tensor | None = None,
        first_only: bool = False,
    ) -> Trajectories:
        """With `first_only`, of one member, on one thread."""
        batch, count, horizon, n_action = actions.shape
        n_state, particles = self._written, 1 if noise is None else noise.shape[3]
        # The kernel checks no bounds, and a user's planner chooses these shapes.
        if batch != z.shape[0] or z.shape[1] + n_action != self._features:
            raise ValueError(f"actions {tuple(actions.shape)} do not fit states {tuple(z.shape)} and this model")
        rows = batch * particles * count
        out = torch.empty(
            self._distinct(noise), horizon + 1, n_state + n_action + 3, -(-rows // TILE) * TILE, dtype=torch.float32
        ).numpy()
        arguments = (
            self.actor if follow_actor else self._no_actor,
            array(z),
            array(actions),
            _NO_NOISE if noise is None else array(noise),
            out,
        )
        if first_only:
            unroll(self.model, *arguments, 0, self._members)
            out = out[:1]
        else:
            self._run(_NO_PREVIEW if preview is None else array(preview), *arguments)
        view = out[..., :rows].reshape(*out.shape[:3], batch, particles, count).transpose(1, 0, 3, 4, 5, 2)
        steps = view[:-1]
        columns = (view[..., :n_state], steps[..., n_state:-3], steps[..., -3], steps[..., -2], steps[..., -1])
        members = 1 if first_only else self._members
        return Trajectories(*(torch.from_numpy(x).expand(-1, members, *x.shape[2:]) for x in columns))

    def _distinct(self, noise: Tensor | None) -> int:
        """The members that can differ."""
        return self._members

    def _run(self, preview: np.ndarray, *arguments: Any) -> None:
        assert not len(preview)  # only signals have one, and they need a nominal model
        threads = torch.get_num_threads()
        if threads == 1 or not _POOL.acquire(blocking=False):
            unroll(self.model, *arguments, 0, 1)
            return
        try:
            shares = min(threads, getattr(numba.config, "NUMBA_NUM_THREADS", 1))
            before = numba.get_num_threads()
            numba.set_num_threads(shares)
            unroll_threaded(self.model, *arguments, shares)
            numba.set_num_threads(before)
        finally:
            _POOL.release()
        torch.set_num_threads(threads)  # Numba's OpenMP pool may be torch's too


class FusedARXRollout(FusedRollout):
    """On one thread."""

    def __init__(self, model: Ensemble, actions: Actions, value: ActorCritic | None = None, whole: bool = True) -> None:
        """Unless `whole`, it gives only the observation of each state. A long history is most of the work."""
        super().__init__(model, actions, value)
        self._written = model.state_size if whole else model.stack.observed
        assert model.observer is not None
        arx, stack, self._consulted = model.observer.arx, model.observer.stack, model.consults_network
        tensors = (
            arx.centre,
            arx.coefficients,
            arx.drift,
            model.trust.view(1),
            stack.moving,
            stack.kept,
            *stack.spans(),
        )
        self._arx = Linear._make([*(x.numpy() for x in tensors), EDGE, model.history])
        none = torch.zeros(len(arx.centre), 0), torch.zeros(0, 1), torch.zeros(4, 0)
        self._narx = Nonlinear._make(
            x.float().numpy() for x in ((arx.hidden, arx.readout, arx.units) if isinstance(arx, NARX) else none)
        )

    def plant(self, noisy: bool = False) -> Plant:
        consulted = self._consulted() or noisy
        return Plant(self.model, self._arx, self._narx, consulted, self._members, self._members if consulted else 1)

    def _distinct(self, noise: Tensor | None) -> int:
        return self.plant(noise is not None).distinct

    def _run(self, preview: np.ndarray, *arguments: Any) -> None:
        unroll_arx(self.plant(len(arguments[3]) > 0), preview, *arguments, True)


def _grid(actions: Actions) -> np.ndarray:
    if not (isinstance(actions, BoxActions) and actions.coarse):
        return np.zeros((3, 0), np.float32)
    return np.array([actions.centre.numpy(), actions.half.numpy(), [actions.whole] * actions.size], np.float32)


def array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(), np.float32)
