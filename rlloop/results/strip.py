"""What the model imagines beside what happened, as a strip of frames."""

import io

import numpy as np
import torch
from torch import Tensor

from rlloop.agent.agent import Agent
from rlloop.envs.columns import Columns
from rlloop.support.errors import require
from rlloop.training.evaluation import Played

_AHEAD = (0, 1, 2, 3, 5, 7, 10, 15)


def figure(agent: Agent, columns: Columns, episode: Played) -> bytes:
    """A PNG. The forecast starts a little way into the episode, so that motion is known, and follows its actions."""
    start = min(len(episode.actions) // 4, 10)
    ahead = [steps for steps in _AHEAD if start + steps <= len(episode.actions)]
    actions = torch.tensor(np.array(episode.actions[start : start + ahead[-1]]), device=agent.device)
    encoded = agent.imagination.forecast(episode.states(agent)[start : start + 1], actions[None])[0]
    real = torch.tensor(np.array([episode.observations[start + steps] for steps in ahead]))
    sides = [
        columns.planes(columns.split(obs)[1]) for obs in (real, agent.model.decode(encoded[:, 0, ahead].mean(0)).cpu())
    ]
    rows = [row for pair in zip(*sides, strict=True) for row in zip(("happened", "imagined"), pair, strict=True)]
    page = require("matplotlib.figure", "plots").Figure((1.5 * len(ahead), 1.6 * len(rows)), layout="constrained")
    for cells, (name, frames) in zip(page.subplots(len(rows), len(ahead), squeeze=False), rows, strict=True):
        for axes, steps, frame in zip(cells, ahead, _coloured(frames / max(sides[0][0].max(), 1)), strict=True):
            axes.imshow(frame, interpolation="nearest")
            axes.set(xticks=[], yticks=[], title=f"{steps} ahead" if name == "happened" else "")
        cells[0].set_ylabel(name)
    data = io.BytesIO()
    page.savefig(data, format="png", dpi=90)
    return data.getvalue()


def _coloured(frames: Tensor) -> np.ndarray:
    """[T,channels,height,width] -> [T,height,width,3]. Any count of channels but 1 and 3 gets a hue for each."""
    count = frames.shape[1]
    turns = torch.arange(count)[:, None] / count - torch.arange(3) / 3
    hues = torch.ones(1, 3) if count == 1 else (2 * torch.pi * turns).cos().clamp_min(0)
    return (frames.movedim(1, 3) @ hues).clamp(0, 1).numpy()
