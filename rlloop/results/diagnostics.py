"""Is the model any good? Its open-loop forecasts, against episodes that it was not trained on."""

import io

import numpy as np
import torch
from torch import Tensor

from rlloop.agent.agent import Agent
from rlloop.models.intervals import AHEAD, Intervals
from rlloop.support.errors import require
from rlloop.training.evaluation import Played

_HORIZON, _STARTS, _PANELS = 40, 200, 6


def forecasts(agent: Agent, played: list[Played]) -> tuple[np.ndarray, np.ndarray]:
    """Real [S,H+1,O+1] and imagined [E,S,H+1,O+1] stretches from S starts; the last column is the reward."""
    z, actions, obs, rewards = _stretches(agent, played, _HORIZON)
    seen, paid, _ = agent.imagination.forecast(z, actions)
    paid = torch.cat([torch.full_like(paid[..., :1], torch.nan), paid], -1)
    return np.concatenate([obs, rewards[..., None]], -1), torch.cat([seen, paid[..., None]], -1).cpu().numpy()


def coverage(agent: Agent, intervals: Intervals | None, played: list[Played]) -> dict[int, float]:
    """The share of readings inside their intervals, one step ahead and as far ahead as is calibrated."""
    assert intervals is not None
    z, actions, obs, _ = _stretches(agent, played, AHEAD)
    forecast = intervals.forecast(agent.imagination.unroll(z, agent.actions.encode(actions)[:, None], None))
    inside = (torch.tensor(obs[:, 1:], device=agent.device) - forecast.centre).abs() <= intervals.half_widths(forecast)
    return {steps: float(inside[:, steps - 1].float().mean()) for steps in (1, inside.shape[1])}


def _stretches(agent: Agent, played: list[Played], horizon: int) -> tuple[Tensor, Tensor, np.ndarray, np.ndarray]:
    """z[S,Z], actions[S,H,V], obs[S,H+1,O] and rewards[S,H+1], from S evenly spread starts."""
    horizon = min(horizon, max(len(episode.actions) for episode in played))
    starts = [(episode, t) for episode in played for t in range(len(episode.actions) - horizon + 1)]
    starts = starts[:: -(-len(starts) // _STARTS)]
    actions = torch.tensor(np.array([episode.actions[t : t + horizon] for episode, t in starts]), device=agent.device)
    rewards = np.array([[np.nan, *episode.rewards[t : t + horizon]] for episode, t in starts])
    states = {id(episode): episode.states(agent) for episode in played}
    z = torch.stack([states[id(episode)][t : t + horizon + 1] for episode, t in starts])
    return z[:, 0], actions, agent.model.output(z).cpu().numpy(), rewards


def errors(real: np.ndarray, imagined: np.ndarray) -> dict[str, np.ndarray]:
    """Root mean square error [H] of the observations, in units of their standard deviation."""
    obs = real[..., :-1]
    std = obs.std((0, 1))
    guesses = {"model": imagined[..., :-1].mean(0), "predict no change": obs[:, :1]}
    misses = {name: (guess - obs) / np.where(std > 0, std, np.inf) for name, guess in guesses.items()}
    return {name: np.sqrt(np.square(miss).mean((0, 2)))[1:] for name, miss in misses.items()}


def figure(real: np.ndarray, imagined: np.ndarray, shown: int | None = None) -> bytes:
    """A PNG: the first stretch, column by column, then error against horizon over all of them."""
    columns = [*range(real.shape[-1] - 1)[:shown][:_PANELS], -1]
    rows = -(-(len(columns) + 1) // 4)
    page = require("matplotlib.figure", "plots").Figure((13, 3 * rows), layout="constrained")
    across = min(4, -(-(len(columns) + 1) // rows))
    steps = np.arange(real.shape[1])
    for i, column in enumerate(columns):
        axes, members = page.add_subplot(rows, across, i + 1), imagined[:, 0, :, column]
        axes.fill_between(steps, members.min(0), members.max(0), alpha=0.3, label="members' range")
        axes.plot(steps, members.mean(0), label="imagined")
        axes.plot(steps, real[0, :, column], "k--", label="real")
        axes.set(title="reward" if column < 0 else f"observation {column}", xlabel="decisions ahead")
    page.axes[0].legend()
    axes = page.add_subplot(rows, across, len(columns) + 1)
    for (name, error), colour in zip(errors(real, imagined).items(), ("C0", "grey"), strict=True):
        axes.semilogy(steps[1:], np.maximum(error, 1e-9), ".-", color=colour, label=name)
    axes.set(title=f"error, from {len(real)} starts", xlabel="decisions ahead", ylabel="RMS error / std")
    axes.legend()
    data = io.BytesIO()
    page.savefig(data, format="png", dpi=90)
    return data.getvalue()
