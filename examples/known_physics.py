"""Fit the parameters of your own equations to a log. The true tank has an area of 2, and a demand of 4."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import rlloop


class Tank(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.area, self.demand = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(3.0))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return obs[:, :1] + (action - self.demand) / self.area


rng, level, rows = np.random.default_rng(0), 50.0, []
for pump in rng.uniform(3, 5, 100).repeat(5):
    rows.append([level + rng.normal(0, 0.05), pump])
    level += (pump - 4) / 2
Path("outputs").mkdir(exist_ok=True)
np.savetxt("outputs/level.csv", rows, "%.3f", ",", header="level,pump", comments="")

settings = {"dataset": "outputs/level.csv", "steps": 0, "signals": {"outputs": ["level"], "actions": ["pump"]}}
tank = rlloop.learn(None, settings | {"model.physics": Tank, "offline.updates": 250}).physics
print(f"The area is {tank.area.item():.2f}, and the demand {tank.demand.item():.2f}")
