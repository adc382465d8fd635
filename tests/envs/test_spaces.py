from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import learn
from toys import Counting

import rlloop
from rlloop.envs.spaces import describe, flatten, observation_size, rebuild

OBSERVATION_SPACES = [
    spaces.Box(-1, 1, (2, 3), np.float64),
    spaces.Box(0, 9, (), np.int64),
    spaces.Box(0, 255, (4,), np.uint8),
    spaces.Discrete(4, start=2),
    spaces.MultiDiscrete([2, 3], start=[1, -1]),
    spaces.Dict(
        [("z", spaces.MultiBinary(2)), ("a", spaces.Tuple([spaces.Discrete(2), spaces.Box(-np.inf, 1, (2,))]))]
    ),
]
ACTION_SPACES = [
    spaces.Box(np.array([2.0, -10.0]), np.array([3.0, -9.0]), dtype=np.float64),
    spaces.Box(0.1, 0.3, (2, 2), np.float64),
    spaces.Box(-3, 3, (1,), np.int32),
    spaces.Box(1, 1, ()),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([2, 3], start=[5, -1]),
    spaces.MultiBinary([2, 2]),
]
LINE = spaces.Box(-9, 9, (1,))


@pytest.mark.parametrize("space", OBSERVATION_SPACES, ids=str)
def test_observations_flatten_as_in_gymnasium_and_survive_a_checkpoint(space, tmp_path):
    class Noise(Counting):
        observation_space = space

        def reset(self, *, seed=None, options=None):
            return space.sample(), {}

        def step(self, action):
            return space.sample(), 0.0, False, False, {}

    space.seed(0)
    obs = space.sample()
    np.testing.assert_allclose(flatten(space, obs)[0], spaces.flatten(space, obs), rtol=1e-6)
    assert np.array_equal(flatten(rebuild(describe(space)), obs), flatten(space, obs))
    trained, loaded = learn(Noise, tmp_path, "steps=30"), rlloop.load(tmp_path)
    assert loaded.observation_space == space
    assert trained.act(obs) == loaded.act(obs) == loaded.predict(obs)[0]


@pytest.mark.parametrize("space", ACTION_SPACES, ids=str)
def test_the_env_gets_only_its_own_actions(space, tmp_path):
    learn(lambda: Counting(action_space=space), tmp_path)  # the env checks each one
    controller = rlloop.load(tmp_path)
    assert space.contains(controller.act([0, 0]))
    assert controller.predict(np.zeros((3, 2)))[0].shape == (3, *space.shape)
    assert controller.imagine([0, 0], [space.sample() for _ in range(5)]).observations.shape == (2, 5, 2)


def test_an_optimum_inside_odd_bounds():
    def dynamics(obs, action):
        assert (action >= torch.tensor([2, -10])).all() and (action <= torch.tensor([3, -9])).all()
        return obs

    def reward(obs, action, next_obs):
        return -(action - torch.tensor([2.2, -9.1])).square().sum(-1)

    controller = rlloop.mpc(dynamics, reward, LINE, ACTION_SPACES[0], ["planner.horizon=2"])
    np.testing.assert_allclose(controller.act([0]), [2.2, -9.1], atol=0.03)


@pytest.mark.parametrize("planner", ["cem", "icem", "mppi", "random"])
def test_discrete_choices_find_the_best_and_ties_favour_none(planner):
    def choices(reward):
        overrides = [f"planner={planner}", "planner.horizon=1", "planner.population=16"]
        controller = rlloop.mpc(lambda obs, action: obs, reward, LINE, spaces.Discrete(3, start=-1), overrides)
        return Counter(controller.predict(np.zeros((3000, 1)))[0].tolist())

    assert choices(lambda obs, action, next_obs: -action.abs())[0] > 2950
    tied = choices(lambda obs, action, next_obs: obs * 0)
    assert set(tied) == {-1, 0, 1} and all(900 < count < 1100 for count in tied.values())


@pytest.mark.parametrize(
    ("space", "words"),
    [
        (spaces.Box(0, 255, (84, 84, 3), np.uint8), "image"),
        (spaces.Dict(camera=spaces.Box(0, 1, (3, 64, 64))), "image"),
        (spaces.Text(4), "not supported"),
        (spaces.Discrete(10**9), "limit"),
    ],
)
def test_observations_that_the_model_cannot_take(space, words):
    with pytest.raises(rlloop.UserError, match=words):
        observation_size(space)


def test_unbounded_actions_and_things_that_are_no_env_are_refused(tmp_path):
    with pytest.raises(rlloop.UserError, match=r"unbounded.*finite bounds"):
        learn(lambda: Counting(action_space=spaces.Box(-np.inf, 1, (1,))), tmp_path)
    with pytest.raises(rlloop.UserError, match="function that makes one"):
        learn(gym.make_vec("CartPole-v1"), tmp_path)
