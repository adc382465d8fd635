"""Twins of the learners' inner loops, on the CPU kernels. Importing this compiles them."""

import numpy as np
import torch
from torch import Tensor

from rlloop.fast.fused_mlp import FusedTrainer
from rlloop.fast.kernels.learn import fit_dynamics, fit_value
from rlloop.learners.losses import HUBER
from rlloop.models.ensemble import LOG_STD_LOW, LOG_STD_SPAN


def dynamics_steps(trainer: FusedTrainer, tables: Tensor, rates: Tensor, loudness: Tensor | None) -> Tensor:
    say = np.ones(trainer.net.sizes[-1], np.float32) if loudness is None else loudness.numpy().ravel()
    return torch.tensor(fit_dynamics(*trainer.arrays, tables.numpy(), rates.numpy(), say, LOG_STD_LOW, LOG_STD_SPAN))


def value_steps(
    critics: FusedTrainer,
    prior: FusedTrainer,
    tables: Tensor,
    lessons: Tensor,
    rates: Tensor,
    groups: list[int],
    *pulls: float,
) -> Tensor:
    arrays = (tables.numpy(), lessons.numpy(), rates.numpy(), np.array(groups, np.int64))
    return torch.from_numpy(fit_value(*critics.arrays, *prior.arrays, *arrays, HUBER, *pulls))
