"""Builds an agent on the fastest path that applies."""

from gymnasium import Space

from rlloop.build import Parts, build
from rlloop.config import Config
from rlloop.machine import find_device


def build_fastest(config: Config, observation_space: Space, action_space: Space, batch: int = 1) -> Parts:
    fused = config.backend != "torch" and find_device(config.device).type == "cpu"
    return build(config, observation_space, action_space, "fused" if fused else "torch", batch=batch)
