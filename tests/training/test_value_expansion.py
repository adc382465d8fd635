"""What single imagined steps teach the critics."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import ACTIONS, make_parts
from rlloop.training.one_step_expansion import OneStepExpansion

from rlloop import ReplayBuffer
from rlloop.build.training import build_learners
from rlloop.data.sampler import Uniform

LINE = {"states": 1, "action_space": spaces.Box(-1, 1, (1,))}


def best_at_a_half(obs, action, after):
    return 1 - (action[:, 0] - 0.5) ** 2


def taught(*overrides, ends=False):
    """The data holds one action alone, so only the known reward can show a better one."""
    buffer, states = ReplayBuffer(64, 1, 1), np.linspace(-1, 1, 64)
    buffer.add(states, np.full(64, -0.5), np.zeros(64), states, ends & (np.arange(64) == 63), True)
    settings = ["discount=0.1", "value.imitation=0", "value.hidden=[32]", "value.learning_rate=1e-2", *overrides]
    parts = make_parts(ACTIONS, f"reward={__name__}.best_at_a_half", *settings, **LINE, backend="fused")
    (model, value), rng = build_learners(parts), torch.Generator().manual_seed(0)
    model.observe(Uniform(buffer))
    model.update(Uniform(buffer), rng, 100)
    parts.value.widen_range(torch.tensor([-2.0, 1.0]), torch.zeros(2), 0.1)
    value.update(Uniform(buffer), rng, 1000)
    return parts.value


def test_the_prior_finds_an_action_that_was_never_taken():
    assert taught("value.nudge=0.3").act(torch.zeros(1, 1)).item() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("action_penalty", "stops"), [(0, True), (0.1, False)])
def test_an_end_stops_them_unless_the_prior_is_restrained(action_penalty, stops):
    with_them, without = (taught(f"value.nudge={n}", f"value.restraint={action_penalty}", ends=True) for n in (0.3, 0))
    assert with_them.critics.params.equal(without.critics.params) == stops


@pytest.mark.parametrize("ended", [False, True])
def test_a_target_is_the_steps_reward_and_then_the_given_value_unless_it_ends(ended):
    agent = make_parts(ACTIONS, "discount=0.9", f"reward={__name__}.best_at_a_half", **LINE).agent
    agent.imagination.problem = replace(agent.problem, termination=lambda obs, *_: torch.full((len(obs),), ended))
    real = [torch.randn(3, 8, 1) for _ in range(3)]
    one_step = OneStepExpansion(agent.imagination, agent.objective, 0.25, 0.3)
    rows, weights = one_step.join(real, lambda z: torch.full(z.shape[:-1], 10.0), torch.Generator(), 0.0)
    z, normalised, targets = (column[:, 8:] for column in rows)
    assert all(column[:, :8].equal(own) for column, own in zip(rows, real, strict=True)) and z.equal(real[0][:, :4])
    assert 0.15 < (normalised - agent.value.act(z)).std() < 0.5
    torch.testing.assert_close(targets, 1 - (normalised - 0.5) ** 2 + 9 * (not ended))
    assert (weights[:, 8:].sum() / weights.sum()).item() == 0.25


@pytest.mark.parametrize(("can_end", "window"), [(torch.zeros(1), 3), (torch.ones(1), 15), (None, 15)])
def test_real_windows_are_short_while_they_teach_a_free_prior(can_end, window):
    assert OneStepExpansion(None, None, 0.5, 0.3, can_end).window(15) == window


def test_a_return_that_is_not_finite_has_no_weight():
    agent = make_parts(ACTIONS, **LINE).agent
    broken = SimpleNamespace(returns=lambda *given: torch.tensor([[1.0], [torch.nan]]))
    rows, weights = OneStepExpansion(agent.imagination, broken, 0.5, 0.3).join(
        [torch.zeros(1, 4, 1)] * 3, None, torch.Generator(), 0
    )
    assert rows[2].isfinite().all() and weights.flatten().tolist() == [0.5] * 4 + [1, 0]
