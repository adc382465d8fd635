"""Discrete actions, ends that are penalties, and tasks in which idling pays."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import first_decision, learn, make_parts

import rlloop
from rlloop import ReplayBuffer
from rlloop.agent.visit_counts import VisitCounts
from rlloop.build.training import build_learners, experience_of
from rlloop.data.sampler import Uniform
from rlloop.run import logs
from rlloop.training.idling import Idling


def test_a_grid_is_solved_by_the_value_alone():
    controller = rlloop.learn("Corridor-v0", ["steps=1500", "eval.episodes=0", "value.hidden=[32,32]"])
    assert controller.config["planner"]["horizon"] == 0
    assert [controller.act(cell) for cell in range(5)] == [2] * 5
    assert controller._parts.value(torch.eye(6)[:5]).tolist() == pytest.approx([-4.9, -3.94, -2.97, -2, -1], abs=0.3)
    assert rlloop.load(controller.run_dir, overrides=["move_cost=0.1"]).config["planner"]["horizon"] == 20


def test_a_rare_disaster_counts_in_full_and_each_group_has_its_own_best():
    """The first group's choice 1 pays 1, but one time in ten it costs 20."""
    rng, buffer = np.random.default_rng(0), ReplayBuffer(2000, 1, 2)
    choices = rng.integers(0, [2, 3], (2000, 2))
    rewards = choices[:, 0] * np.where(rng.random(2000) < 0.1, -20, 1) + (choices[:, 1] == 2)
    buffer.add(np.zeros(2000), choices, rewards, np.zeros(2000), True)
    settings = ["value=learned", "planner.horizon=0", "value.batch_size=256", "forfeit=false"]
    parts = make_parts(*settings, states=1, action_space=spaces.MultiDiscrete([2, 3]), backend="fused")
    build_learners(parts)[1].update(Uniform(buffer), torch.Generator().manual_seed(0), 1500)
    assert first_decision(parts.agent, [0]).action.tolist() == [[0, 2]]
    assert parts.actions.decode(parts.value.act(torch.zeros(1, 1))).tolist() == [[0, 2]]
    assert parts.value(torch.zeros(1, 1)).item() == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(
    ("end_reward", "overrides", "quits"),
    [(-3, [], False), (-3, ["forfeit=false"], True), (-1, [], True), (0, [], True)],
)
def test_it_does_not_take_a_penalty_to_save_the_cost_of_steps(end_reward, overrides, quits):
    class Paying(gym.Wrapper):
        def step(self, action):
            obs, reward, terminated, truncated, info = self.env.step(action)
            return obs, end_reward if terminated else reward, terminated, truncated, info

    settings = ["steps=200", "explore.warmup=200", "value=none", "model.updates=4", "planner.horizon=12"]
    controller = learn(lambda: Paying(gym.make("Cliff-v0")), "run", *settings, "eval.episodes=4", *overrides)
    assert logs.read(controller.run_dir)[-1]["eval/terminated"] == quits


@pytest.mark.parametrize(
    ("reward", "ends", "pays"),
    [
        (lambda obs, action: 3 - 0.1 * action**2, False, True),
        (lambda obs, action: -np.abs(action), False, True),
        (lambda obs, action: -(action**2), True, False),
        (lambda obs, action: 0.1 * obs - action**2, False, False),
        (lambda obs, action: 0 * action - 1, False, False),
    ],
)
def test_idling_pays_while_only_the_actions_change_the_reward(reward, ends, pays):
    (obs, actions), buffer = np.random.default_rng(0).uniform(-1, 1, (2, 100)), ReplayBuffer(100, 1, 1)
    buffer.add(obs, actions, reward(obs, actions), obs, ends & (np.arange(100) == 50))
    idling = Idling(experience_of(make_parts(states=1, action_space=spaces.Box(-1, 1, (1,)))), 1)
    idling.observe(Uniform(buffer))
    assert idling.pays == pays


def test_meanwhile_the_agent_wanders():
    learn("MountainCarContinuous-v0", "run", "steps=60")
    assert not any("planner/latency_ms" in line for line in logs.read(Path("run")))


def test_the_tally_asks_for_untried_choices_in_states_that_recur_and_in_no_others():
    visit_counts, rng, first = VisitCounts(1024, 1), np.random.default_rng(0), torch.eye(1024)[:1]
    for obs in rng.integers(0, 2, (300, 1, 40)):  # five times as many states as rows
        assert not visit_counts.neglected(obs).any()
        visit_counts.add(obs, first)
    assert visit_counts.neglected(obs)[0].tolist() == [False] + [True] * 1023
