"""Builds an agent on the fastest path that applies.

torch         the reference, on any device
fused         the Numba kernel, on a CPU
cuda_graph    the trimmed rollout; a decision and a gradient step are one graph launch each
cuda_trimmed  the trimmed rollout with no graphs: a user's planner or function may do what a graph cannot hold
"""

import warnings

import numpy as np
import torch
from gymnasium import Space

from rlloop.assembly.build import Parts, build
from rlloop.data.buffer import ReplayBuffer
from rlloop.settings.config import PLANNERS, Config
from rlloop.support.errors import UserError
from rlloop.support.machine import find_device
from rlloop.support.state import restore


def build_fastest(config: Config, observation_space: Space, action_space: Space, batch: int = 1) -> Parts:
    backend = _choose(config)
    if backend == "cuda_graph":
        try:
            verify_captured(config, observation_space, action_space)
        except UserError:
            raise
        except Exception as error:  # a capture can fail in any of CUDA's ways
            problem = f"the captured CUDA path failed its check ({str(error).strip().partition(chr(10))[0]})"
            if config.backend == "fused":
                raise UserError(f"backend=fused, but {problem}: use backend=torch") from error
            warnings.warn(f"{problem}, so plain torch is used", stacklevel=2)
            backend = "torch"
    return build(config, observation_space, action_space, backend, batch=batch)


def _choose(config: Config) -> str:
    if config.backend == "torch":
        return "torch"
    if find_device(config.device).type == "cpu":
        return "fused"
    built_in = config.planner._target_ in PLANNERS and config.reward is None and config.termination is None
    return "cuda_graph" if built_in else "cuda_trimmed"


def verify_captured(config: Config, observation_space: Space, action_space: Space) -> None:
    """Trains and runs two throwaway agents on made-up data; raises if the captured one differs."""
    fast, plain = (build(config, observation_space, action_space, name) for name in ("cuda_graph", "torch"))
    assert fast.model is not None
    device, size, rng = fast.agent.device, fast.model.state_size, np.random.default_rng(0)
    obs = rng.standard_normal((65, size), np.float32)
    points = torch.tensor(rng.uniform(-1, 1, (1, 16, 4, fast.actions.size)), dtype=torch.float32, device=device)
    buffer = ReplayBuffer(64, size, fast.actions.value_size, device)
    buffer.add(obs[:-1], fast.actions.decode(points.flatten(0, 2)), rng.standard_normal(64), obs[1:], False)

    fast.rehearse(obs[:1])  # recorded before the weights change, so that a stale replay shows
    losses = []
    for parts in (fast, plain):
        model, value = parts.learners()
        generator = torch.Generator(device).manual_seed(0)
        model.observe(buffer, buffer._newest(64))
        losses.append(model.update(buffer, generator, 3) | (value.update(buffer, generator, 3) if value else {}))
    captured, reference = (torch.tensor(list(loss.values())) for loss in losses)
    _agree("a gradient step", captured, reference, 0.05)

    restore(plain.tensors(), fast.tensors())
    z = torch.tensor(obs[:1], device=device)
    returns = [
        imagination.score(imagination.unroll(z, points, torch.Generator(device).manual_seed(0)))
        for imagination in (fast.agent.imagination, plain.agent.imagination)
    ]
    _agree("the rollout", returns[0], returns[1], 0.02)

    # Against the same rollout uncaptured: between two rollouts, rounding alone can change the elites.
    plan = fast.agent.planner.init(1)
    for seed in (1, 2):
        inputs = torch.from_numpy(np.append(obs[seed], np.float32(0))[None])
        expected = fast.agent.decide(inputs, plan, torch.Generator(device).manual_seed(seed), 0.0)[1]
        plan = fast.agent.act(obs[seed : seed + 1], np.zeros(1, bool), plan, seed).plan
        _agree("a decision", plan, expected, 1e-3)


def _agree(what: str, got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    if not (got - expected).abs().max() <= tolerance * expected.abs().max().clamp_min(1):
        raise ArithmeticError(f"{what} disagrees with the reference")
