"""Decisions of the Python controller, for an export to repeat."""

from typing import NamedTuple

import numpy as np
import torch

from rlloop.deploy.portable import Portable
from rlloop.envs.actions import BoxActions

_EPISODES, _STEPS = 5, 4
# A search ranks its candidates, so other rounding now and then picks another of two that are equally good.
NEEDED = 16


class Vectors(NamedTuple):
    obs: np.ndarray  # [T,O]
    previous_action: np.ndarray  # [T,V]
    state: np.ndarray  # [T,S]
    action: np.ndarray  # [T,V]
    next_state: np.ndarray  # [T,S]
    preview: np.ndarray  # [T,H,*], NaN in some episodes
    tolerance: np.ndarray  # [V]: a hundredth of an action's range


@torch.no_grad()
def make_vectors(portable: Portable) -> Vectors:
    """Short episodes on the model itself, from states within its data."""
    parts, rng, rows = portable.parts, torch.Generator().manual_seed(0), []
    model, actions, unknown = parts.model, parts.actions, torch.full_like(portable.neutral, torch.nan)
    assert model is not None
    for episode in range(_EPISODES):
        spread = torch.rand(model.state_size, generator=rng) * 2 - 1
        encoded, state = model.output(model.inputs.mean + spread * model.inputs.std), torch.zeros(sum(portable.sizes))
        for _ in range(_STEPS):
            previous = portable.neutral if episode % 2 else unknown
            obs = portable.columns.enlarged(model.decode(encoded))
            preview = torch.full(portable.preview_shape, torch.nan)
            if portable.previews and episode > 1:
                preview[episode:] = model.inputs.mean[parts.agent.problem.signals.exogenous]
            action, after = portable(obs, previous, state, preview if portable.previews else None)
            rows.append((obs, previous, state, action, after, preview))
            future = parts.agent.imagination.forecast(model.from_past(encoded[None], None), action[None, None])[0]
            encoded, state = future[:, 0, 1].mean(0).nan_to_num(0, 0, 0), after
    reach = 2 * actions.half if isinstance(actions, BoxActions) else torch.ones(actions.width)
    return Vectors._make([*(torch.stack(column).numpy() for column in zip(*rows, strict=True)), 0.01 * reach.numpy()])
