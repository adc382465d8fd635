"""Fast versions of the learners' inner loops, on the CPU kernels. Importing this compiles them."""

import numpy as np
import torch
from torch import Tensor

from rlloop.agent.actor_critic import PRIOR_STD
from rlloop.backends.fused_mlp import FusedOptimiser
from rlloop.backends.kernels.learn import fit_dynamics, fit_value
from rlloop.models.ensemble import LOG_STD_LOW, LOG_STD_SPAN
from rlloop.training.losses import SOFTNESS

_CONSTANTS = np.array([LOG_STD_LOW, LOG_STD_SPAN, PRIOR_STD, SOFTNESS], np.float32)


def dynamics_steps(
    optimiser: FusedOptimiser, tables: Tensor, rates: Tensor, loss_weights: Tensor, floors: Tensor
) -> Tensor:
    arrays = (tables.numpy(), rates.numpy(), loss_weights.numpy().ravel(), floors.numpy().ravel())
    return torch.tensor(fit_dynamics(*optimiser.arrays, *arrays, LOG_STD_LOW, LOG_STD_SPAN))


def value_steps(
    critics: FusedOptimiser,
    actor: FusedOptimiser,
    tables: Tensor,
    noise: Tensor,
    rates: Tensor,
    weights: Tensor,
    groups: list[int],
    delay: int,
) -> Tensor:
    arrays = (tables.numpy(), noise.numpy(), rates.numpy(), weights.numpy(), np.array(groups, np.int64))
    return torch.from_numpy(fit_value(*critics.arrays, *actor.arrays, *arrays, delay, _CONSTANTS))
