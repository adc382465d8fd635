"""The critics' discount falls while they overestimate, and only then."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import make_parts

import rlloop
from rlloop import ReplayBuffer
from rlloop.build.training import build_learners
from rlloop.data.sampler import Uniform
from rlloop.run import logs
from rlloop.training.adaptive_discount import AdaptiveDiscount


def made():
    return AdaptiveDiscount(0.99, 0.95, torch.device("cpu"))


def after(adaptive, residual, rounds, scale=1.0):
    for _ in range(rounds):
        adaptive.measure(torch.full((50,), residual * scale), torch.tensor(scale))
    return float(adaptive.discount)


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_it_falls_to_its_least_and_comes_back_in_any_units(scale):
    adaptive = made()
    assert after(adaptive, 0.001, 100, scale) == pytest.approx(0.99)
    assert after(adaptive, 0.05, 100, scale) == pytest.approx(0.95)
    assert after(adaptive, 0.0, 1000, scale) == pytest.approx(0.99)


def test_it_settles_where_the_overestimate_is_tolerated():
    assert after(made(), 0.005, 2000) == pytest.approx(0.98, abs=1e-3)


@pytest.mark.parametrize("noise", [0.1, 0.5, 2.0])
def test_noisy_rewards_are_not_taken_for_an_overestimate(noise):
    adaptive, rng = made(), torch.Generator().manual_seed(0)
    rounds = noise * torch.randn(1000, 50, generator=rng)
    assert np.mean([adaptive.measure(some, torch.tensor(1.0))["value/discount"] for some in rounds]) > 0.989


def test_a_lower_discount_of_the_users_stands():
    assert not AdaptiveDiscount(0.9, 0.95, torch.device("cpu")).adapts


def inflated(ends, terminates=False):
    """A learner whose critics say 150, after new steps in which it stood still for a reward of 1."""
    parts = make_parts(states=1, action_space=gym.spaces.Box(-1, 1, (1,)))
    buffer, (model, learner), rng = ReplayBuffer(100, 1, 1), build_learners(parts), torch.Generator().manual_seed(0)
    buffer.add(np.zeros(100), np.zeros(100), np.ones(100), np.zeros(100), False, False)
    model.observe(Uniform(buffer))
    learner.update(Uniform(buffer), rng, 800)
    for net in (parts.value.critics, learner.target_critics):
        net.params.zero_()
    parts.value.tensors()["units"].copy_(torch.tensor([150.0, 1, 0, 1000]))
    for _ in range(30):
        figures = learner.score(Uniform(buffer), rng)
    if terminates:
        parts.model.can_end.fill_(1)
        figures = learner.score(Uniform(buffer), rng)
    window = next(learner._experience.windows(Uniform(buffer), torch.ones(1), 1, 1, rng))[0]
    return figures, float(learner.targets(window._replace(dones=window.dones + ends), rng))


def test_the_future_that_is_left_out_is_paid_the_average_reward_unless_the_episode_ends():
    figures, target = inflated(ends=False)
    assert figures["value/discount"] == pytest.approx(0.95)
    assert target == pytest.approx(1 + 0.95 * 150 + 0.04 * 100, abs=0.01)
    assert inflated(ends=True)[1] == 1


def test_the_whole_horizon_counts_once_an_episode_has_terminated():
    assert inflated(ends=False, terminates=True) == ({}, pytest.approx(1 + 0.99 * 150, abs=0.01))


class Battery(gym.Env):
    """Charging at night pays 48 steps later. With a discount of 0.95, it would be left empty."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (4,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.charge, self.noise = 0, 0.0, 0.0
        return self.observe(), {}

    def observe(self):
        angle = 2 * np.pi * self.time / 96
        self.price = 2 - 1.5 * np.cos(angle) + self.noise
        return np.float32([self.charge, np.sin(angle), np.cos(angle), self.price])

    def step(self, action):
        bought = float(np.clip(action[0] / 8, -self.charge, 1 - self.charge))
        reward = -bought * self.price - 0.5 * abs(bought)
        self.time, self.charge = self.time + 1, self.charge + bought
        self.noise = 0.7 * self.noise + self.np_random.normal(0, 0.1)
        return self.observe(), reward, False, False, {}


@pytest.mark.slow
def test_a_short_episode_that_pays_late_keeps_its_horizon(tmp_path):
    given = ["device=cpu", "steps=2500", "eval.episodes=5", f"hydra.run.dir={tmp_path}"]
    rlloop.learn(lambda: gym.wrappers.TimeLimit(Battery(), 96), given)
    records = logs.read(tmp_path)
    assert min(record.get("value/discount", 1) for record in records) == pytest.approx(0.99, abs=0.002)
    assert records[-1]["eval/return"] > 1
