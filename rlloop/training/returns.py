"""The critics' targets: the returns of real windows, and a share of imagined ones."""

import torch
from torch import Tensor


def window_targets(
    rewards: Tensor, next_values: Tensor, dones: Tensor, mask: Tensor, discount: float | Tensor
) -> Tensor:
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


def mixed(real: list[Tensor], imagined: list[Tensor], share: float | Tensor) -> list[Tensor]:
    """Real z, actions, targets, weights and cloning weights, each [G,*,*], with the imagined rows' first three.

    Those get `share` of the weight.
    """
    (*columns, weights, cloning), (z, normalised, returns) = real, imagined
    finite = returns.isfinite()  # any other return teaches nothing
    own = finite.float() * (share * weights.shape[1] / z.shape[1])
    imagined = [z, normalised.nan_to_num(), returns.where(finite, columns[2].mean()), own, torch.zeros_like(own)]
    return [torch.cat(pair, 1) for pair in zip([*columns, (1 - share) * weights, cloning], imagined, strict=True)]
