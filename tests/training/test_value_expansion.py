"""What imagined steps teach the critics."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import make_parts

from rlloop import ReplayBuffer
from rlloop.build.training import build_learners
from rlloop.data.sampler import Uniform
from rlloop.training.returns import mixed

LINE = {"states": 1, "action_space": spaces.Box(-1, 1, (1,))}


def best_at_a_half(obs, action, after):
    return 1 - (action[:, 0] - 0.5) ** 2


def taught(*overrides):
    """The data holds one action alone, so only the known reward can show a better one."""
    buffer, states = ReplayBuffer(64, 1, 1), np.linspace(-1, 1, 64)
    buffer.add(states, np.full(64, -0.5), np.zeros(64), states, False, True)
    settings = ["discount=0.1", "value.imitation=0", "value.hidden=[32]", "value.learning_rate=1e-2", *overrides]
    parts = make_parts(f"reward={__name__}.best_at_a_half", *settings, **LINE, backend="fused")
    (model, value), rng = build_learners(parts), torch.Generator().manual_seed(0)
    model.observe(Uniform(buffer))
    model.update(Uniform(buffer), rng, 100)
    parts.value.widen_range(torch.tensor([-2.0, 1.0]), torch.zeros(2), 0.1)
    value.update(Uniform(buffer), rng, 1000)
    return parts.value


def test_the_actor_finds_an_action_that_was_never_taken():
    assert taught().act(torch.zeros(1, 1)).item() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("ended", [False, True])
def test_a_target_is_the_steps_reward_and_then_the_given_value_unless_it_ends(ended):
    parts = make_parts("discount=0.9", f"reward={__name__}.best_at_a_half", **LINE)
    agent, real, rng = parts.agent, torch.randn(8, 1), torch.Generator()
    agent.imagination.problem = replace(agent.problem, termination=lambda obs, *_: torch.full((len(obs),), ended))
    parts.model.targets.update(torch.randn(9, 3))
    expansion = build_learners(parts)[1]._expansion
    first, (z, normalised, targets) = (expansion.step(real, lambda z: 10 + 0 * z[:, 0], rng, 0.0) for _ in range(2))
    torch.testing.assert_close(targets, 1 - (normalised - 0.5) ** 2 + 9 * (not ended))
    assert first[0].equal(real) and z.equal(real) == ended


def test_the_models_noise_does_not_lower_the_targets_on_average():
    """This value falls with any distance from the members' mean prediction."""
    parts, real = make_parts("model.members=1", "discount=0.9", "value.batch_size=512", **LINE), torch.zeros(2000, 1)
    parts.model.net.params.zero_(), parts.model.targets.std[0].fill_(10)
    expansion, rng = build_learners(parts)[1]._expansion, torch.Generator().manual_seed(0)
    targets = expansion.step(real, lambda z: 5 - z[:, 0].abs(), rng, 0.0)[2]
    assert targets.mean() == pytest.approx(4.5, abs=0.1) and targets.std() > 0.5


@pytest.mark.parametrize(("error", "logged", "share"), [(0, 0, 0.6), (0.25, 0, 0.3), (0.6, 0, 0), (0, 1, 0)])
def test_their_share_falls_with_the_models_error_and_with_a_datasets_share(error, logged, share):
    model, value = build_learners(make_parts(**LINE))
    model.predictability.tensors()["sums"].copy_(torch.tensor([[error**2], [1.0]]))
    assert value._expansion.adapt(logged, 10**6) == pytest.approx(share)


def test_a_return_that_is_not_finite_has_no_weight():
    real, imagined = [torch.ones(1, 4, 1)] * 5, [torch.tensor([[[1.0], [torch.nan]]])] * 3
    _, _, targets, weights, _ = mixed(real, imagined, 0.5)
    assert targets.isfinite().all() and weights.flatten().tolist() == [0.5] * 4 + [1, 0]
