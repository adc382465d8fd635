"""Swap the planner. This one takes the best of some random plans, each of which holds its actions for five steps."""

import json

import torch
from torch import Tensor

import rlloop


class BestOfDraws:
    def __init__(self, action_dim: int, horizon: int, population: int, device: torch.device) -> None:
        self.shape, self.device = (4 * population, horizon, action_dim), device

    def init(self, batch: int) -> Tensor:
        """It keeps no warm start."""
        return torch.zeros(batch, 0, device=self.device)

    def __call__(self, objective, plan: Tensor, rng: torch.Generator, proposals: Tensor | None) -> tuple:
        candidates = 2 * torch.rand(len(plan), *self.shape, generator=rng, device=self.device) - 1
        candidates = candidates[:, :, torch.arange(self.shape[1]) // 5]
        best = objective(candidates).argmax(1)
        return candidates[torch.arange(len(plan)), best, 0], plan, {}


run = rlloop.learn(None, {"env": "pendulum", "planner._target_": BestOfDraws, "steps": 400, "eval.every": 0}).run_dir
print(f"The return is {json.loads((run / 'summary.json').read_text())['eval_return']:.0f}")
