"""A backend runs only what it lists, so a change to anything else takes effect under backend=auto."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from helpers import learn, make_parts, scramble

import rlloop
from rlloop.agent import linear_mpc
from rlloop.backends.cpu import Fused
from rlloop.build import agent, model, user_code
from rlloop.deploy.c_numbers import numbers_of
from rlloop.deploy.portable import Portable
from rlloop.models.ensemble import Ensemble
from rlloop.run import logs
from rlloop.training import actor_critic, losses


@dataclass(frozen=True)
class Effort:
    usual: float

    def __call__(self, step):
        return 100 * (step.action - self.usual).abs().sum(-1)


@pytest.mark.parametrize("more", [[], ["signals.setpoints=[1]", "signals.weights=1"]])
def test_a_new_cost_term(more, monkeypatch):
    make = agent.make_problem
    monkeypatch.setattr(agent, "make_problem", lambda *x: replace(make(*x), costs=(*make(*x).costs, Effort(0.6))))
    controller = learn(
        "Point-v0", "run", "value=none", "planner.population=256", "planner.iterations=12", "planner.min_std=0.1", *more
    )
    assert controller._parts.backend.name == "fused" and controller.act([0, 0]) == pytest.approx(0.6, abs=0.1)
    with pytest.raises(rlloop.UserError, match="cannot hold this Effort"):
        numbers_of(Portable(controller))


def test_a_subclass_of_the_model(monkeypatch):
    class Rewarding(Ensemble):
        def step(self, z, action, noise=None):
            paid = -100 * (action + 0.4).abs().sum(-1)
            return super().step(z, action, noise)._replace(reward=paid, end_reward=paid)

    monkeypatch.setattr(model, "Ensemble", Rewarding)
    controller = learn("Point-v0", "run", "value=none", "planner.population=256", "planner.iterations=8")
    assert controller._parts.backend.name == "torch" and controller.act([0, 0]) == pytest.approx(-0.4, abs=0.1)
    with pytest.raises(rlloop.UserError, match="cannot hold this Rewarding"):
        numbers_of(Portable(controller))


@pytest.mark.parametrize(
    ("module", "name", "metric"),
    [(user_code, "dynamics_loss", "model/loss"), (actor_critic.ActorCriticLearner, "critic_loss", "value/loss")],
)
def test_a_changed_loss(module, name, metric, monkeypatch, tmp_path):
    def changed(*given):
        return getattr(losses, name)(*given)[0], torch.tensor(1234.0)

    monkeypatch.setattr(module, name, staticmethod(changed))
    assert learn("Point-v0", tmp_path, "value=learned")._parts.backend.name == "fused"
    assert [line[metric] for line in logs.read(tmp_path) if metric in line][-1] == pytest.approx(1234, abs=1)


@pytest.mark.parametrize("seed", range(4))
def test_the_solvers_kernel_and_a_rollout_with_a_preview_equal_the_reference(seed):
    torch.manual_seed(seed)
    matrix, low = torch.randn(3 if seed % 2 else 1, 5, 30), torch.randn(3, 30)
    given = (matrix, torch.linalg.pinv(matrix), torch.randn(3, 5), low, low + torch.rand(3, 30), torch.rand(3, 30), 20)
    torch.testing.assert_close(Fused(True).solver()(*given), linear_mpc.iterate(*given), atol=1e-4, rtol=1e-4)
    roles = ["signals.setpoints=[1]", "signals.disturbances=[2]", "model.history=3"]
    both = [scramble(make_parts(*roles, backend=name)) for name in ("fused", "torch")]
    preview = torch.randn(2, 3 + seed, 3).where(torch.rand(2, 3 + seed, 3) < 0.6, np.nan)
    inputs = (torch.randn(2, both[0].model.state_size), torch.randn(2, 40, 5, 2), None, False, preview)
    torch.testing.assert_close(*(parts.agent.imagination.rollout(*inputs) for parts in both), rtol=2e-4, atol=2e-4)
    fused, plain = (parts.agent.imagination.output_rollout(*inputs) for parts in both)
    torch.testing.assert_close(fused, plain._replace(states=plain.states[..., :3]), rtol=2e-4, atol=2e-4)
