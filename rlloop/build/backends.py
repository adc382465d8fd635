"""Chooses the fastest path that applies. No other module imports `rlloop.backends`."""

import warnings
from importlib.util import find_spec

import numpy as np
import torch
from gymnasium import Space

from rlloop._started import collector_paused
from rlloop.agent.agent import Situation
from rlloop.build.agent import Reference, build
from rlloop.build.parts import Parts
from rlloop.build.resources import device_of
from rlloop.build.training import build_learners
from rlloop.config.schema import Config
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.sampler import Uniform
from rlloop.envs.columns import Columns
from rlloop.protocols import Backend
from rlloop.support.errors import UserError, first_cause
from rlloop.support.machine import device_is_shared
from rlloop.support.state import restore

_NARROW = 128


def build_fastest(
    config: Config, observation_space: Space, action_space: Space, batch: int = 1, device: torch.device | None = None
) -> Parts:
    """An agent that replaces another gives that one's `device`, so that `auto` does not move a run under way."""
    spaces, strict = (observation_space, action_space), config.backend == "fused"
    device = device or device_of(config, Columns(observation_space).size)
    options = backends(config, device)
    parts = build(config, *spaces, options, batch=batch, device=device)
    if strict and isinstance(parts.backend, Reference):
        model = config.model
        named = {"model.network": model.network, "model.physics": model.physics, "model.loss": model.loss}
        own = next((key for key, path in (named | {"value.learner": config.value.learner}).items() if path), None)
        cause = f"{own or 'this model'} has no fast path" if own or options else "rlloop.backends is not installed"
        raise UserError(f"backend=fused, but {cause}: use backend=auto")
    if parts.backend.fixed_batch and not device_is_shared():  # or else nothing will be captured
        try:
            verify_captured(config, *spaces, device)
        except Exception as error:  # a capture can fail in any of CUDA's ways
            problem = f"the captured CUDA path failed its check ({first_cause(error)})"
            if strict:
                raise UserError(f"backend=fused, but {problem}: use backend=torch") from error
            warnings.warn(f"{problem}, so plain torch is used", stacklevel=2)
            return build(config, *spaces, batch=batch, device=device)
    return parts


def rebuilt(parts: Parts, config: Config) -> Parts:
    """The same learned agent, under another config."""
    spaces = (parts.observation_space, parts.actions.space)
    device = parts.agent.device if config.device == parts.config.device else None
    if parts.model is None:
        new = build(config, *spaces, device=device, **parts.functions)
    else:
        new = build_fastest(config, *spaces, device=device)
        new.restore(parts.contents(False))
    new.dry_run(new.usual_reading()[None])
    return new


def backends(config: Config, device: torch.device) -> list[Backend]:
    """Fastest first."""
    if config.backend == "torch" or config.model.loss or config.value.learner or find_spec("rlloop.backends") is None:
        return []
    if device.type == "cpu":
        with collector_paused():
            from rlloop.backends.cpu import Fused

        # The kernels have one thread each. Only on wide layers do torch's threads make up for its overhead.
        return [Fused(config.threads == 1 or max(config.model.hidden, default=0) <= _NARROW)]
    from rlloop.backends.cuda import Graphed, Trimmed

    tf32 = config.precision == "auto"
    return [Graphed(device, config.backend == "fused", tf32), Trimmed(tf32)]


def verify_captured(config: Config, observation_space: Space, action_space: Space, device: torch.device) -> None:
    """Trains and runs two throwaway agents on made-up data; raises if the captured one differs."""
    from rlloop.backends.cuda import Graphed

    graphed, rng = Graphed(device, True, config.precision == "auto"), np.random.default_rng(0)
    fast, plain = (build(config, observation_space, action_space, one, device=device) for one in ([graphed], []))
    assert fast.model is not None
    encoded = rng.standard_normal((65, len(fast.model.output(fast.model.inputs.mean))), np.float32)
    obs = fast.model.decode(torch.tensor(encoded[:3], device=device)).cpu().numpy()
    normalised = torch.tensor(rng.uniform(-1, 1, (1, 16, 4, fast.actions.size)), dtype=torch.float32, device=device)
    buffer = ReplayBuffer(64, encoded.shape[1], fast.actions.width, device)
    buffer.add(encoded[:-1], fast.actions.decode(normalised.flatten(0, 2)), rng.standard_normal(64), encoded[1:], False)

    fast.dry_run(obs[:1])  # recorded before the weights change, so that a stale replay shows
    losses, source = [], Uniform(buffer, history=fast.model.history)
    for parts in (fast, plain):
        model, value = build_learners(parts)
        generator = torch.Generator(device).manual_seed(0)
        model.observe(source)
        losses.append(model.update(source, generator, 3) | (value.update(source, generator, 3) if value else {}))
    captured, reference = (torch.tensor(list(loss.values())) for loss in losses)
    _agree("a gradient step", captured, reference, 0.05)

    restore(plain.tensors(), fast.tensors())
    z = fast.model.from_past(torch.tensor(encoded[:1], device=device), None)
    returns = [
        agent.objective(agent.imagination.unroll(z, normalised, torch.Generator(device).manual_seed(0)))
        for agent in (fast.agent, plain.agent)
    ]
    _agree("the rollout", returns[0], returns[1], 0.02)

    # Against the same rollout uncaptured: between two rollouts, rounding alone can change the elites.
    last = fast.agent.start(1)
    for seed in (1, 2):
        inputs = torch.from_numpy(np.concatenate([obs[seed], last.action[0], [seed == 1]], dtype=np.float32)[None])
        expected = fast.agent.decide(inputs, last.plan, last.carry, torch.Generator(device).manual_seed(seed), 0.0)[1]
        last = fast.agent.act(Situation(obs[seed : seed + 1], np.array([seed == 1]), last), seed)
        _agree("a decision", last.plan, expected, 1e-3)


def _agree(what: str, got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    if not (got - expected).abs().max() <= tolerance * expected.abs().max().clamp_min(1):
        raise ArithmeticError(f"{what} disagrees with the reference")
