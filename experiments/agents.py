"""Untrained agents of a given size, for timing: their speed does not depend on their weights."""

from collections.abc import Callable

import numpy as np
import torch
from gymnasium import spaces

from rlloop.agent.agent import Situation
from rlloop.build.agent import build
from rlloop.build.backends import build_fastest
from rlloop.build.parts import Parts
from rlloop.config.composition import compose
from rlloop.config.recipes import Sizes
from rlloop.config.schema import parse_config
from rlloop.config.settling import settle
from rlloop.protocols import Backend

BUDGET = "planner.horizon=20 planner.population=256 planner.iterations=4"
SMALL = f"env=gym value=none device=cpu model.members=1 model.hidden=[64,64] model.sample_noise=true {BUDGET}"
LARGE = f"env=gym value=none device=cpu model.members=5 model.hidden=[200,200,200,200] model.sample_noise=true {BUDGET}"


def untrained(overrides: str, states: int = 3, backend: Backend | None = None, actions: int = 1) -> Parts:
    both = spaces.Box(-9, 9, (states,)), spaces.Box(-1, 1, (actions,))
    config = settle(parse_config(compose(overrides.split())[0]), Sizes.of(*both))
    parts = build(config, *both, [backend]) if backend else build_fastest(config, *both)
    rng, device = torch.Generator().manual_seed(0), parts.agent.device
    parts.model.inputs.update(torch.randn(100, states, generator=rng).to(device))
    parts.model.targets.update(0.1 * torch.randn(100, states + 2, generator=rng).to(device))
    return parts


def deciding(parts: Parts, envs: int = 1) -> Callable[[], object]:
    """One whole decision: NumPy observations in, NumPy actions out."""
    obs, last = np.ones((envs, parts.model.state_size), np.float32), parts.agent.start(envs)
    return lambda: parts.agent.act(Situation(obs, np.zeros(envs, bool), last), 0)
