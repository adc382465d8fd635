"""Successive linearisation, on a plant whose gain varies widely."""

import pytest
import torch
from gymnasium import spaces
from helpers import make_parts

from rlloop import UserError
from rlloop.agent.nonlinear_mpc import _inverse
from rlloop.protocols import Context

PLANT = ["signals.setpoints=[1]", "signals.weights=1", "model.history=1", "planner.horizon=8", "move_cost=0.001"]


class Valve(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.size = torch.nn.Parameter(torch.ones(()))

    def forward(self, obs, action):
        return 0.5 * obs[:, 0] + 0.5 * self.size * (2 * action[:, 0]).exp()


@pytest.mark.parametrize("target", [0.3, 2, 6])
def test_it_finds_the_plan_that_one_linear_model_misses(target):
    errors = []
    for rounds in (0, 4):
        settings = [*PLANT, "model.physics=test_nonlinear_mpc.Valve", f"planner.linearisations={rounds}"]
        parts = make_parts(*settings, "value=none", states=2, action_space=spaces.Box(-1, 1, (1,)))
        parts.model.inputs.update(torch.randn(50, 4, generator=torch.Generator().manual_seed(0)))
        parts.model.arx.coefficients[[0, -1], 0] = torch.tensor([-0.5, 1.0])
        parts.refresh()
        z = torch.tensor([[1, target, 0, 0.0]])
        plan = parts.agent.search.reference(z, Context(torch.zeros(1, 1))).sum(1, keepdim=True)
        errors.append((parts.agent.imagination.unroll(z, plan, None).states[4:, 0, 0, 0, 0, 0] - target).abs().max())
    assert errors[1] < 0.03 * target and errors[0] > 0.1 * target


def test_the_inverse_is_exact():
    roots = torch.randn(3, 12, 20, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(_inverse(roots @ roots.mT), torch.linalg.inv(roots @ roots.mT))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("planner.linearisations=1 env.action_levels=[[0,1]]", "env.action_levels"),
        ("planner.setpoint_rate=[[1]]", "fall, rise"),
        ("planner.setpoint_rate=[[1,1]] signals.periods={0:4,1:4}", "signals.periods"),
    ],
)
def test_what_it_does_not_go_with_is_named(settings, words):
    with pytest.raises(UserError, match=words):
        make_parts(*PLANT, *settings.split())
