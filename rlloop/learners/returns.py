"""What the value's learners share: batches of consecutive real steps, and their returns."""

from collections.abc import Iterable, Iterator

import torch
from torch import Generator, Tensor

from rlloop.data.buffer import ReplayBuffer
from rlloop.learners.dynamics import draw
from rlloop.protocols import Metrics

_CHUNK = 32  # steps whose windows are gathered at once


def window_batches(
    buffer: ReplayBuffer, pool: Tensor | None, rates: Tensor, batch_size: int, length: int, rng: Generator, group: int
) -> Iterator[tuple[Tensor, ...]]:
    """For each G = `group` steps: G*B windows that start in `pool`, as columns [G*B,L,*], and the steps' rates[G]."""
    for some in rates.split(_CHUNK // group * group):
        starts = draw(buffer if pool is None else pool, (len(some) * batch_size,), rng)
        columns = [x.to(rates.device).split(group * batch_size) for x in buffer._windows(starts, length)]
        yield from zip(*columns, some.split(group), strict=True)


def mean_losses(steps: Iterable[Tensor]) -> Metrics:
    """Each step gives [2], the critics' loss and the prior's, which the next step may overwrite."""
    value_loss, prior_loss = torch.stack([losses.clone() for losses in steps]).mean(0).tolist()
    return {"value/loss": value_loss, "value/prior_loss": prior_loss}


def window_targets(rewards: Tensor, next_values: Tensor, dones: Tensor, mask: Tensor, discount: float) -> Tensor:
    """All [B,L,1] -> [B,1]: the return of each window, bootstrapped at its last real step unless it terminated.

    So a truncation, which ends a window without setting `dones`, keeps its bootstrap.
    """
    if not rewards.shape == next_values.shape == dones.shape == mask.shape:
        shapes = [tuple(x.shape) for x in (rewards, next_values, dones, mask)]
        raise ValueError(f"rewards, next_values, dones and mask must have one shape, not {shapes}")
    target = rewards[:, -1] + discount * next_values[:, -1].where(dones[:, -1] == 0, 0.0)
    for t in reversed(range(rewards.shape[1] - 1)):
        later = target.where(mask[:, t + 1], next_values[:, t])
        target = rewards[:, t] + discount * later.where(dones[:, t] == 0, 0.0)
    return target
