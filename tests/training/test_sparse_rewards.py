"""The model learns a reward that is zero nearly everywhere."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import make_parts

from rlloop import ReplayBuffer
from rlloop.build.training import build_learners
from rlloop.data.sampler import Uniform


def pays(obs):
    return (np.abs(obs[:, :2] - 0.3) < 0.2).all(1)


def trained(seed, reward, *phases):
    """The model, and its learner, after each phase's states[M,3] have come in turn."""
    sizes = ["model.hidden=[64,64]", "model.batch_size=128"]
    parts = make_parts(*sizes, f"seed={seed}", backend="fused", action_space=spaces.Box(-1, 1, (1,)))
    buffer, learner = ReplayBuffer(10_000, 3, 1), build_learners(parts)[0]
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    for obs in phases:
        actions = rng.uniform(-1, 1, (len(obs), 1))
        buffer.add(obs, actions, reward(obs), obs + 0.1 * np.sin(2 * obs[:, ::-1] + actions), False)
        learner.observe(Uniform(buffer).newest(len(obs)))
        for _ in range(60):
            learner.update(Uniform(buffer), generator, 100)
    return parts.model, learner


def predicted(model, obs):
    states = torch.tensor(obs, dtype=torch.float32).expand(model.members, -1, -1)
    return model.step(states, torch.zeros(model.members, len(obs), 1)).reward.mean(0).numpy()


@pytest.mark.parametrize("seed", range(2))
def test_a_reward_that_is_first_found_late_is_learned(seed):
    early, late, unseen = np.random.default_rng(seed).uniform(-1, 1, (3, 4000, 3))
    model, _ = trained(seed, pays, early[~pays(early)], late)
    rewards = predicted(model, unseen)
    assert rewards[pays(unseen)].mean() > 0.5
    assert np.abs(rewards[~pays(unseen)]).mean() < 0.02


def test_a_smooth_reward_stays_precise_and_states_have_no_floor():
    seen, unseen = np.random.default_rng(0).uniform(-1, 1, (2, 4000, 3))
    model, learner = trained(0, lambda obs: -np.square(obs).sum(1), seen, seen)
    assert np.abs(predicted(model, unseen) + np.square(unseen).sum(1)).mean() < 0.01
    assert learner.tensors()["floors"].nonzero()[:, 0].tolist() == [model.heads.reward]
