"""Finding hidden state, and the agent that then takes over."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import TINY, call, learn, make_parts, training_state

import rlloop
from experiments.envs import Columns
from experiments.heater import Heater
from rlloop import ReplayBuffer, train
from rlloop.data.sampler import Uniform
from rlloop.identification import order_selection

COASTING = [*TINY, "env.id=toys:Coasting-v0", "steps=140"]


@pytest.mark.parametrize(
    ("make", "history", "linear", "held"),
    [
        (lambda: gym.make("Pendulum-v1"), 1, False, []),
        (lambda: gym.make("Hopper-v5"), 1, False, []),
        (lambda: Heater(full_state=True), 1, False, []),
        (lambda: Columns(gym.make("Pendulum-v1"), [0, 1]), 2, False, []),
        (lambda: Columns(gym.make("CartPole-v1"), [0, 2]), 2, False, []),
        (Heater, 16, True, [1]),
        (lambda: Heater(noise=1.5), 16, True, [1]),
        (lambda: Heater(noise=0), 16, True, [1]),
    ],
)
def test_the_warm_up_shows_how_much_memory_is_needed(make, history, linear, held):
    config = learn(make, "run", "explore.warmup=200", "steps=200", "learn.every=100").config
    found = config["model"]["history"], config["model"]["linear"], config["signals"]["disturbances"]
    assert found == (history, linear, held) and config == rlloop.load("run").config


def damping(obs):
    return -0.8 * obs[1:2]


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(
    ("make", "policy", "history"),
    [
        (Heater, "experiments.heater.PI", 16),
        (lambda: Heater(noise=0.5, delay=12), "experiments.heater.PI", 16),
        (lambda: gym.make("Pendulum-v1"), f"{__name__}.damping", 1),
        (lambda: Columns(gym.make("Pendulum-v1"), [0, 1]), f"{__name__}.damping", 2),
    ],
)
def test_a_controllers_gentle_warm_up_shows_it_too(make, policy, history, seed):
    settings = ("explore.warmup=200", "steps=200", "learn.every=200", "limits.high=[85]", f"seed={seed}")
    assert learn(make, "run", *settings, f"explore.policy={policy}").config["model"]["history"] == history


def test_a_mass_in_full_view_is_no_plant_for_bouncing_off_walls():
    for seed in range(12):
        rng, buffer, state, push = np.random.default_rng(seed), ReplayBuffer(200, 2, 1), np.zeros(2), np.zeros(1)
        for _ in range(200):
            push = 0.8 * push + 0.6 * rng.normal(size=1)
            speed = state[1] + 0.02 * push.clip(-1, 1)[0] - 0.5 * (state[0] - state[0].clip(-1, 1))
            buffer.add(state, push.clip(-1, 1), 0, state := np.array([state[0] + speed, speed]), False)
        steps = next(Uniform(buffer, history=order_selection.LONGEST).pieces(200))
        assert not order_selection.assess(steps, steps.actions, steps.past[..., 2:]).slow


@pytest.mark.parametrize(("given", "horizon"), [("seed=0", 10), ("value=none", 20), ("planner.horizon=15", 15)])
def test_a_history_that_is_found_shortens_a_search_that_ends_in_a_value(given, horizon):
    settings = ("steps=200", "learn.every=100", "planner.horizon=auto", given)
    config = learn(lambda: Columns(gym.make("Pendulum-v1"), [0, 1]), "run", *settings).config
    assert (config["model"]["history"], config["planner"]["horizon"]) == (2, horizon)


def test_a_users_own_history_stands():
    assert learn("toys:Coasting-v0", "run", "steps=140", "model.history=1").config["model"]["history"] == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stop", [55, 100, 113])
def test_a_run_resumes_exactly_before_at_and_after_the_finding(stop):
    call(train, *COASTING, "hydra.run.dir=whole")
    call(train, *COASTING, f"steps={stop}", "hydra.run.dir=parts")
    call(train, "resume=parts", "steps=125")
    call(train, *COASTING, "hydra.run.dir=parts")
    assert training_state("parts") == training_state("whole")
    assert "history: 2" in Path("parts/config.yaml").read_text()


def near_origin(obs, action, next_obs):
    return -next_obs[:, 0].abs()


def test_with_memory_it_stops_a_mass_whose_speed_is_hidden():
    settings = {"steps": 400, "value": "none", "planner.horizon": 10, "eval.episodes": 0, "reward": near_origin}
    controller, env = rlloop.learn("toys:Coasting-v0", settings), gym.make("toys:Coasting-v0")
    obs = env.reset(seed=4)[0]
    for _ in range(25):
        obs = env.step(controller.act(obs))[0]
    assert np.abs(env.unwrapped.state).max() < 0.15


@pytest.mark.parametrize("space", [gym.spaces.Box(-3, 3, (2,)), gym.spaces.Discrete(3)], ids=str)
def test_acting_and_learning_see_the_same_stacked_states(space):
    model = make_parts("model.history=3", "model.linear=false", action_space=space).model
    space.seed(0)
    obs, actions = torch.randn(6, 3), torch.tensor(np.float32([np.ravel(space.sample()) for _ in range(6)]))
    buffer, carry, seen = ReplayBuffer(5, 3, actions.shape[1]), model.initial(1) + 9, []
    buffer.add(obs[:-1], actions[:-1], np.zeros(5), obs[1:], False)
    for t in range(5):
        carry, z = model.observe(carry, obs[[t]], actions[[t - 1]], torch.tensor([t == 0]))
        seen.append(z)
    rows = next(Uniform(buffer, history=3).pieces(5))
    torch.testing.assert_close(model.from_past(rows.states, rows.past), torch.cat(seen))
