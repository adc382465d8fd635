"""The returns of real windows."""

from torch import Tensor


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
