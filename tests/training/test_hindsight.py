import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from helpers import call, learn, training_state

import rlloop
from rlloop import ReplayBuffer, train
from rlloop.data.sampler import Uniform
from rlloop.envs.goals import goals_of
from rlloop.run import logs
from rlloop.training.hindsight import Hindsight


@pytest.mark.parametrize("ends", [False, True])
def test_goals_come_from_later_in_the_episode_with_their_rewards_and_ends(ends):
    """Two envs walk along their own lines. The first reaches its goal at its last step."""
    env, buffer, rng = toys.Reach(), ReplayBuffer(20, 4, 2), torch.Generator().manual_seed(0)
    for t in range(10):
        for line in (0, 1):
            there = t == 9 and not line
            step = ([t, line, 10, 0], [0, 0], there - 1, [t + 1, line, 10, 0], there and ends, t == 9)
            buffer.add(*step, stream=line)
    hindsight, source = Hindsight(goals_of(env, env.observation_space), 1), Uniform(buffer)
    hindsight.observe(source)
    windows = hindsight.replayed(source.replay(500, 3, rng), source, rng)
    start = windows.states[:, 0]
    changed = (start[:, 2:] != torch.tensor([10, 0])).any(1)
    assert 0.55 < changed.float().mean() < 0.8 and (start[:, 2] > start[:, 0]).all()
    assert start[changed, 3].equal(start[changed, 1])
    for steps in (windows, hindsight.scattered(source.rows(torch.arange(20).repeat(20)), rng)):
        reached = (steps.next_states[..., :2] - steps.states[..., 2:]).norm(dim=-1) <= 0.1
        assert steps.rewards[..., 0].equal(reached.float() - 1)
        assert steps.dones[..., 0].equal(reached.float() * ends)


def test_a_sparse_goal_is_reached_with_no_setting():
    settings = ["device=cpu", "steps=1000", "eval.episodes=10", "planner.horizon=10", "hydra.run.dir=run"]
    last = logs.read(rlloop.learn("Reach-v0", settings).run_dir)[-1]
    assert last["eval/success_once"] >= last["eval/success"] >= 0.8


def test_a_resume_is_exact_with_memory_too():
    settings = ["+env.kwargs.ends=true", "model.history=2", "model.linear=false"]
    learn("Reach-v0", "whole", *settings)
    learn("Reach-v0", "parts", *settings, "steps=33")
    call(train, "resume=parts", "steps=60")
    assert training_state("parts") == training_state("whole")


def test_a_reward_function_of_one_goal_at_a_time_gives_the_same():
    env, pairs = toys.Reach(), torch.rand(2, 50, 2) / 4
    batched = goals_of(env, env.observation_space)
    env.compute_reward = lambda achieved, desired, info: -float(np.linalg.norm(achieved - desired) > 0.1)
    singly = goals_of(env, env.observation_space)
    assert batched.batched and not singly.batched and batched.reward(*pairs).equal(singly.reward(*pairs))


def test_where_goals_cannot_be_relabelled_the_user_hears_why():
    with pytest.warns(UserWarning, match="not those of compute_reward"):
        learn(lambda: gym.wrappers.TransformReward(gym.make("Reach-v0"), lambda reward: 10 * reward), "run")
    env = toys.Reach()
    env.compute_reward = lambda achieved, desired, info: info["distance"]
    with pytest.warns(UserWarning, match="empty info"):
        assert goals_of(env, env.observation_space) is None


def test_half_the_rows_come_from_episodes_in_which_the_achieved_goal_moves():
    env, buffer = toys.Reach(), ReplayBuffer(1000, 4, 2)
    for row in range(1000):
        speed, t = row < 20, row % 10
        buffer.add([speed * t, speed, 0, 0], [0, 0], -1, [speed * (t + 1), speed, 0, 0], False, t == 9)
    source = Hindsight(goals_of(env, env.observation_space), 1).focused(Uniform(buffer), torch.Generator())
    assert next(source.pieces(2000)).states[:, 1].mean() == pytest.approx(0.5, abs=0.03)
