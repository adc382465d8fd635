"""start_from"""

import math
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import call, learn, stored, training_state

import rlloop
from rlloop import train
from rlloop.data.sampler import Uniform
from rlloop.run import checkpoint, logs


def right(obs, action, next_obs):
    return 3 - (next_obs[:, 0] - 0.8).abs() - next_obs[:, 1].abs()


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    settings = ["steps=400", "explore.warmup=300", "model.updates=3", "model.hidden=[32,32]", "value.updates=1"]
    return learn("toys:Point-v0", tmp_path_factory.mktemp("old"), *settings).run_dir


def begin(old, folder, *overrides, env="toys:Point-v0"):
    settings = ["device=cpu", f"start_from={old}", "eval.episodes=0", "offline.updates=250", f"hydra.run.dir={folder}"]
    return rlloop.learn(env, [*settings, "learn.every=10", "value.batch_size=16", "planner.horizon=4", *overrides])


def test_a_new_reward_acts_well_with_no_step(old):
    controller, env = (
        begin(
            old,
            "new",
            f"reward={__name__}.right",
            "steps=0",
            "offline.updates=1500",
            "value.batch_size=128",
            "value.hidden=[64,64]",
        ),
        gym.make("Point-v0"),
    )
    obs = env.reset(seed=0)[0]
    for _ in range(12):
        obs = env.step(controller.act(obs))[0]
    np.testing.assert_allclose(obs, [0.8, 0], atol=0.15)
    assert stored("new")["states"].equal(stored(old)["states"])


@pytest.mark.parametrize("sign", [1, -1])
def test_another_env_gets_no_old_rows_and_keeps_the_value_only_if_it_pays_alike(old, sign):
    def make():
        return gym.wrappers.TransformReward(gym.make("Point-v0"), lambda reward: sign * reward)

    controller = begin(old, "new", "steps=20", env=make)
    assert len(stored("new")["states"]) == 20 and "planner/latency_ms" in logs.read(Path("new"))[0]
    assert checkpoint.read(Path("new"))["training"]["transfer"]["value"] == (sign == 1)
    future = controller.imagine([0.2, 0.2], [[1, -1]]).observations.mean(0)[0]
    np.testing.assert_allclose(future, [0.4, 0], atol=0.03)
    assert np.sign(controller._parts.value.centre.item()) == -sign


@pytest.mark.parametrize("change", [f"reward={__name__}.right", "seed=1", "+env.kwargs.max_episode_steps=9"])
def test_a_resume_is_exact_and_needs_no_old_run(old, change):
    begin(old, "whole", change, "steps=40")
    begin(old, "parts", change, "steps=23")
    moved = old.rename(old.with_name("moved"))
    try:
        call(train, "resume=parts", "steps=40")
    finally:
        moved.rename(old)
    assert training_state("parts") == training_state("whole")


@pytest.mark.parametrize(
    ("env", "change", "cause"),
    [
        ("Pendulum-v1", "seed=0", "other spaces"),
        ("Point-v0", "model.hidden=[8]", r"model.hidden=\[32, 32\]"),
        ("Point-v0", "env.action_repeat=2", "env.action_repeat=1"),
        ("Point-v0", "signals.setpoints=[1]", "does not go with plants"),
        ("Point-v0", "start_from=nowhere", "no checkpoint"),
    ],
)
def test_what_does_not_fit_is_refused(old, env, change, cause):
    with pytest.raises(rlloop.UserError, match=cause):
        begin(old, "new", change, env=env)


def test_it_keeps_the_inputs_weights_and_the_actors_temperature(old):
    shutil.copytree(old, "old")
    contents = torch.load("old/checkpoint.pt")
    contents["weights"]["model.inputs.table"][2, 0] *= 0.1
    contents["training"]["learning"]["optimisers"]["value.regularisation.state"][0] = -9
    torch.save(contents, "old/checkpoint.pt")
    inputs = begin("old", "new", "steps=10")._parts.model.inputs
    assert (inputs.std * inputs.inverse).tolist() == pytest.approx([0.1, 1], abs=0.03)
    assert logs.read(Path("new"))[-1]["value/temperature"] < 1e-3


def test_the_critics_go_on_at_the_discount_that_they_had_learned_at():
    learn("Pendulum-v1", "old", "steps=100", "value=learned")
    contents = torch.load("old/checkpoint.pt")
    state = contents["training"]["learning"]["optimisers"]["value.adaptive_discount.state"]
    state[:2] = torch.tensor([0.96, math.log(0.25)])
    torch.save(contents, "old/checkpoint.pt")
    begin("old", "new", "steps=30", env="Pendulum-v1")
    assert logs.read(Path("new"))[-1]["value/discount"] == pytest.approx(0.96, abs=0.003)


def test_a_runs_own_rows_are_drawn_three_times_in_four():
    buffer = rlloop.ReplayBuffer(1000, 1, 1)
    buffer.add(np.arange(910), np.zeros(910), np.zeros(910), np.arange(910), False)
    assert (next(Uniform(buffer).favouring(10).pieces(2000)).states >= 900).float().mean() == 0.75
