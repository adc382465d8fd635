"""Action masks. Inside rlloop a mask is `blocked`[A]: true for each choice that may not be taken."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlloop.envs.actions import Actions
from rlloop.support.errors import UserError


def blocked_by(mask: Any, actions: Actions, name: str, ended: bool = False) -> np.ndarray:
    """A user's mask -> [A]. Where an episode has `ended`, it need not allow anything."""
    if not actions.groups:
        raise UserError(f"{name} is for discrete actions, and these are {actions.space}")
    try:
        parts = mask if isinstance(mask, tuple | list) else [mask]
        flat = np.concatenate([np.asarray(part, np.float64).ravel() for part in parts])
    except (TypeError, ValueError):
        flat = np.zeros(0)
    if len(flat) != actions.size or not ((flat == 0) | (flat == 1)).all():
        raise UserError(f"{name} must hold a 0 or a 1 for each of the {actions.size} choices of {actions.space}")
    if np.add.reduceat(flat, np.cumsum([0, *actions.groups[:-1]])).all():
        return flat == 0
    if not ended:
        raise UserError(f"{name} allows no action")
    return np.zeros(actions.size, bool)


def stacked(rows: list[np.ndarray | None]) -> np.ndarray | None:
    """Each env's blocked[A], if it has any -> [B,A]"""
    blank = next((np.zeros_like(row) for row in rows if row is not None), None)
    return None if blank is None else np.stack([blank if row is None else row for row in rows])


def forbids(blocked: np.ndarray, action: np.ndarray, actions: Actions) -> np.ndarray:
    """blocked[*,A], action[*,V] -> [*]"""
    return ((actions.encode(torch.tensor(action, device=actions.device)) > 0).cpu().numpy() & blocked).any(-1)


def restricted(normalised: Tensor, blocked: Tensor) -> Tensor:
    """[*,A] in [-1, 1], where no blocked choice wins, even after ties are broken."""
    return normalised.clamp(-0.99, 1).masked_fill(blocked, -1)
