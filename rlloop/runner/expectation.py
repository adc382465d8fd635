"""A dataset's mean return, and what the agent expects in its place."""

import torch
from torch import Generator, Tensor

from rlloop.build.parts import Parts
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.storage import episode_returns
from rlloop.protocols import Context, Sampler

_EPISODES, _LONGEST = 4, 1000  # that are imagined


def returns_of(parts: Parts, source: Sampler, buffer: ReplayBuffer) -> tuple[float, float | None]:
    """Both are of the logged reward. An imagined episode starts where a logged one did, and may last as the longest."""
    starts, lengths, returns = episode_returns(buffer)
    if parts.model is None or (steps := int(lengths.max())) > _LONGEST or not parts.config.learns_reward:
        return float(returns.mean()), None
    obs = source.rows(starts[:: -(-len(starts) // _EPISODES)]).states.to(parts.agent.device)
    rewards = buffer.rewards[: buffer.size]
    imagined = _imagined(parts, parts.model.from_past(obs, None), steps).clamp(
        float(rewards.min()), float(rewards.max())
    )
    return float(returns.mean()), float(imagined.nansum(0).mean())


def _imagined(parts: Parts, z: Tensor, steps: int) -> Tensor:
    """z[B,Z] -> rewards[T,B] in closed loop on the members' mean, with NaN after a termination."""
    agent, model, rng = parts.agent, parts.agent.model, Generator(z.device).manual_seed(0)
    rewards: list[Tensor] = []
    plan, going = agent.planner.init(len(z)), z.new_ones(len(z), dtype=torch.bool)
    action = z.new_full((len(z), agent.actions.width), torch.nan)
    ages = torch.full_like(action, torch.inf) if agent.dwelling else None
    while len(rewards) < steps and going.any():
        with torch.set_grad_enabled(agent.search.needs_gradients):
            chosen, plan, _ = agent.search(z, Context(action, ages), plan.detach(), rng, -parts.config.offline.penalty)
        action = agent.problem.project(agent.actions.decode(chosen.detach().clamp(-1, 1)), action, ages)
        step = model.step(*(x.expand(model.members, -1, -1) for x in (z, agent.actions.encode(action))), noise=None)  # type: ignore[misc]
        ended = step.terminated.mean(0) >= 0.5
        rewards.append(step.end_reward.where(ended, step.reward).mean(0).where(going, torch.nan))
        after = step.state.mean(0)
        going &= ~ended & after.isfinite().all(1)
        z = after.where(going[:, None], z)
    return torch.stack(rewards)
