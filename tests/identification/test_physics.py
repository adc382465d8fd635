"""The user's equations, with fitted parameters."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import POINT, call, refusal, slow, training_state, untuned
from torch import nn

import rlloop
from rlloop import train
from rlloop.deploy import __main__ as deploy

SETTINGS = ["dataset=log.csv", "steps=0", "signals.outputs=[h]", "signals.actions=[q]", "hydra.run.dir=run"]
SETTINGS += ["env.action_low=0", "env.action_high=4", "offline.updates=500"]


class Tank(nn.Module):
    def __init__(self):
        super().__init__()
        self.inflow, self.outflow = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(0.05))

    def forward(self, obs, action):
        return obs[:, :1] + self.inflow * action - self.outflow * obs[:, :1].sqrt()


class Varied(nn.Module):
    """Much of what people write, around the same tank."""

    def __init__(self):
        super().__init__()
        self.mix, self.log_outflow = nn.Linear(1, 1), nn.Parameter(torch.tensor([-2.0]))
        self.register_buffer("steps", torch.tensor(2.0))

    def forward(self, obs, action):
        level, _ = obs.unbind(1)
        for _ in range(2):
            rate = self.mix(action)[:, 0] - self.log_outflow.exp() * torch.clamp(level, min=1e-6) ** 0.5
            level += torch.where(level > 50, torch.zeros_like(rate), rate / self.steps)
        after = torch.zeros_like(obs)
        after[:, 0] = level
        return torch.stack([after.sum(1), 1 - level], -1)[:, :1]


class Wide(Tank):
    def forward(self, obs, action):
        return obs[:, :1].repeat(1, 3)


class Special(Tank):
    def forward(self, obs, action):
        return super().forward(obs, action) + 1e-6 * torch.lgamma(obs[:, :1])


def stepped(level, inflow):
    return level + 0.3 * inflow - 0.2 * level**0.5


def write_log(seed, closed=False, noise=0.04):
    rng, level, rows = np.random.default_rng(seed), 2.0, []
    for target in np.repeat(rng.uniform(1, 3, 15), 20):
        reading = level + rng.normal(0, noise)
        inflow = np.clip(0.67 * target**0.5 + closed * 0.8 * (target - reading), 0, 4)
        rows.append([reading, target, inflow])
        level = stepped(level, inflow) + closed * rng.normal(0, 0.01)
    np.savetxt("log.csv", rows, delimiter=",", header="h,sp,q", comments="")


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_the_parameters_come_out_and_the_forecast_holds_far_from_the_log(seed, closed):
    write_log(seed, closed)
    rlloop.learn(None, [*SETTINGS, "model.physics=test_physics.Tank"])
    controller, level = rlloop.load("run", trust=True), 2.0
    assert [controller.physics.inflow.item(), controller.physics.outflow.item()] == pytest.approx([0.3, 0.2], rel=0.05)
    assert json.loads(Path("run/fit.json").read_text())["physics"]["inflow"] == controller.physics.inflow.item()
    future = controller.imagine([2], np.full((200, 1), 2), past=([[2]] * 20, [[0.94]] * 20)).observations.mean(0)
    assert future[:, 0] == pytest.approx([level := stepped(level, 2) for _ in future], rel=0.08) and level > 8.9
    with pytest.raises(rlloop.UserError, match=r"model\.physics.*trust=True"):
        rlloop.load("run")


@pytest.mark.parametrize(("name", "kind"), [("Tank", "c"), slow("Varied", "c"), slow("Tank", "onnx")])
def test_it_controls_and_exports(name, kind, capsys):
    write_log(0)
    settings = ["signals.setpoints=[sp]", f"model.physics=test_physics.{name}", "move_cost=0.2", *untuned(6)]
    controller, level = rlloop.learn(None, [*SETTINGS, *settings]), 2.0
    for _ in range(40):
        level = stepped(level, controller.act([level, 6])[0])
    assert level == pytest.approx(6, abs=0.1)
    controller._parts.model.trust.fill_(1)
    controller.save("kept")
    call(
        deploy,
        "run=kept",
        "out=out",
        f"format={kind}",
        "planner.iterations=1",
        "planner.horizon=3",
        "planner.solver_iterations=5",
        "planner.moves=2",
        "planner.linearisations=1",
    )
    assert "of 20 decisions agree" in capsys.readouterr().out


def test_c_names_an_operation_that_it_cannot_hold():
    write_log(0)
    rlloop.learn(None, [*SETTINGS, "signals.setpoints=[sp]", "model.physics=test_physics.Special", *untuned(6)])
    assert "lgamma" in refusal("run=run", "out=out", "format=c", module=deploy)


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(2))

    def forward(self, obs, action):
        return obs + self.gain * action


@pytest.mark.slow
def test_it_is_fitted_from_an_envs_steps_and_resumes_exactly():
    for folder, steps in (("whole", 50), ("parts", 34), ("parts", 50)):
        call(train, *POINT, "model.physics=test_physics.Drifting", f"steps={steps}", f"hydra.run.dir={folder}")
    assert training_state("whole") == training_state("parts")
    assert rlloop.load("whole", trust=True).physics.gain.tolist() == pytest.approx([0.2, 0.2], rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("model.physics=test_physics.Wide", "[rows, outputs]"),
        ("model.physics=toys.Network", "no arguments"),
        ("model.physics=test_physics.Drifting model.linear=false", "need model.linear=true"),
        ("model.physics=test_physics.Drifting backend=fused", "model.physics has no fast path"),
    ],
)
def test_refusals(arguments, words):
    assert words in refusal(*POINT, *arguments.split())
