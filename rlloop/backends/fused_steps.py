"""Fast versions of the learners' inner loops, on the CPU kernels. Importing this compiles them."""

import numpy as np
import torch
from torch import Tensor

from rlloop.backends.fused_mlp import FusedOptimiser
from rlloop.backends.kernels.learn import fit_dynamics, fit_value
from rlloop.models.ensemble import LOG_STD_LOW, LOG_STD_SPAN
from rlloop.training.losses import HUBER


def dynamics_steps(optimiser: FusedOptimiser, tables: Tensor, rates: Tensor, loss_weights: Tensor | None) -> Tensor:
    say = np.ones(optimiser.net.sizes[-1], np.float32) if loss_weights is None else loss_weights.numpy().ravel()
    return torch.tensor(fit_dynamics(*optimiser.arrays, tables.numpy(), rates.numpy(), say, LOG_STD_LOW, LOG_STD_SPAN))


def value_steps(
    critics: FusedOptimiser,
    actor: FusedOptimiser,
    tables: Tensor,
    actor_batches: Tensor,
    rates: Tensor,
    groups: list[int],
    *pulls: float,
) -> Tensor:
    arrays = (tables.numpy(), actor_batches.numpy(), rates.numpy(), np.array(groups, np.int64))
    return torch.from_numpy(fit_value(*critics.arrays, *actor.arrays, *arrays, HUBER, *pulls))
