"""Gymnasium-Robotics' goal convention: `achieved_goal`, `desired_goal` and `compute_reward`."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from gymnasium import Env, Space, spaces
from torch import Tensor

from rlloop.envs.columns import Columns

_KEYS = ("achieved_goal", "desired_goal")


@dataclass(frozen=True)
class Goals:
    achieved: slice  # of an observation's vector parts
    desired: slice
    space: spaces.Box
    compute_reward: Callable[..., Any]
    batched: bool = False  # whether `compute_reward` takes rows

    def reward(self, achieved: Tensor, desired: Tensor) -> Tensor:
        """Both [*,G] -> [*,1]"""
        rows = [x.cpu().numpy().astype(self.space.dtype).reshape(-1, *self.space.shape) for x in (achieved, desired)]
        if self.batched:
            paid = self.compute_reward(*rows, np.full(len(rows[0]), {}))
        else:
            paid = [self.compute_reward(*pair, {}) for pair in zip(*rows, strict=True)]
        return torch.from_numpy(np.array(paid, np.float32).reshape(*achieved.shape[:-1], 1)).to(achieved.device)


def goals_of(env: Env, space: Space) -> Goals | None:
    """None, unless the env follows the convention."""
    if not (isinstance(space, spaces.Dict) and set(_KEYS) <= space.keys() and env.has_wrapper_attr("compute_reward")):
        return None
    achieved, desired = (space[key] for key in _KEYS)
    alike = isinstance(achieved, spaces.Box | spaces.MultiBinary) and achieved.shape == desired.shape
    if not alike or Columns(achieved).pictures:
        warn_unrelabelled("they are not arrays of one shape, or are pictures")
        return None
    ends = np.cumsum([0, *(Columns(part).vectors if part.shape != (0,) else 0 for part in space.values())]).tolist()
    places = [slice(*ends[list(space).index(key) :][:2]) for key in _KEYS]
    goals = Goals(places[0], places[1], achieved, env.get_wrapper_attr("compute_reward"))  # type: ignore[arg-type]
    made_up = torch.rand(2, 7, places[0].stop - places[0].start, generator=torch.Generator().manual_seed(0)).round()
    made_up[1, 0] = made_up[0, 0]
    try:
        singly = goals.reward(*made_up)
    except Exception as error:  # the user's code, called as their env does not call it
        warn_unrelabelled(f"compute_reward fails with an empty info ({error!r})")
        return None
    try:
        return replace(goals, batched=torch.allclose(singly, replace(goals, batched=True).reward(*made_up)))
    except Exception:
        return goals


def warn_unrelabelled(reason: str) -> None:
    warnings.warn(f"this env's goals are not relabelled, since {reason}", stacklevel=1)
