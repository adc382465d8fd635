"""Swap the model's loss, here for a Laplace likelihood."""

import json

from torch import Tensor

import rlloop


def laplace(mean: Tensor, std: Tensor, target: Tensor) -> Tensor:
    return std.log() + (mean - target).abs() / std


settings = {"env": "pendulum", "model.loss": laplace, "steps": 300, "eval.every": 0, "eval.episodes": 5}
run = rlloop.learn(None, settings).run_dir
print(f"The return is {json.loads((run / 'summary.json').read_text())['eval_return']:.0f}")
