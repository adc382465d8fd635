"""Learning from a dataset, and with a researcher's own losses."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import learn

import rlloop
from rlloop import ReplayBuffer
from rlloop.data.sampler import Uniform
from rlloop.data.storage import episode_returns
from rlloop.learners import ActorCriticLearner
from rlloop.run import logs


def demonstrate(name, policy, episodes):
    """Writes demos.npz, and gives its mean return."""
    env, rows = gym.make(name), []
    for seed in range(episodes):
        obs, over = env.reset(seed=seed)[0], False
        while not over:
            after, reward, ended, cut, _ = env.step(action := policy(obs))
            rows.append((obs, action, reward, after, ended, cut))
            obs, over = after, ended or cut
    keys = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    np.savez("demos.npz", **dict(zip(keys, zip(*rows, strict=True), strict=True)))
    return sum(row[2] for row in rows) / episodes


@pytest.mark.parametrize(
    ("name", "policy", "episodes"),
    [
        ("toys:Point-v0", lambda obs: np.clip(-3 * obs, -1, 1), 20),
        ("CartPole-v1", lambda obs: int(obs @ [0.1, 0.3, 3, 1] > 0), 4),
    ],
    ids=["box", "discrete"],
)
def test_demonstrations_give_their_own_return_and_the_summary_says_so(name, policy, episodes):
    shown = demonstrate(name, policy, episodes)
    settings = [
        "device=cpu",
        "dataset=demos.npz",
        "steps=0",
        "offline.updates=1250",
        "eval.seed=0",
        "planner.horizon=5",
    ]
    rlloop.learn(name, [*settings, f"eval.episodes={episodes}", "hydra.run.dir=run"])
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["dataset_return"] == pytest.approx(shown)
    assert summary["eval_return"] > shown - 0.1 * abs(shown)
    assert summary["expected_return"] == pytest.approx(summary["eval_return"], rel=0.5)


def test_fragments_are_no_episodes():
    buffer = ReplayBuffer(100, 1, 1)
    for length, ends in ((30, False), (1, False), (2, True), (30, False), (20, False)):
        last = np.arange(length) == length - 1
        buffer.add(np.arange(length), 0 * last, np.ones(length), np.arange(length) + 1, last & ends, last)
    assert episode_returns(buffer)[2].tolist() == [30, 2, 30]


def test_a_small_dataset_keeps_a_quarter_of_the_critics_rows():
    buffer = ReplayBuffer(1000, 1, 1)
    buffer.add(np.arange(1000), np.zeros(1000), np.zeros(1000), np.arange(1, 1001), False)
    source = Uniform(buffer)
    source.logged = 10
    steps = source.replay(4000, 1, torch.Generator().manual_seed(0))
    assert steps.logged.equal(steps.states < 10) and steps.logged.float().mean() == pytest.approx(0.25, abs=0.03)


def towards_three(mean, std, target):
    return (mean - 3).square()


def summed(mean, std, target):
    return (mean - target).square().sum()


class Constant(ActorCriticLearner):
    def targets(self, real, rng):
        return torch.full_like(real.rewards[:, 0], -70.0)


def test_a_users_loss_and_learner_are_what_trains_on_the_reference_backend():
    given = {"model.loss": towards_three, "value.learner": Constant, "value.imagined": 0, "value.updates": 4}
    given |= {"steps": 100, "model.hidden": [16], "explore.warmup": 100, "eval.episodes": 0, "hydra.run.dir": "run"}
    parts = rlloop.learn("toys:Point-v0", given | {"device": "cpu", "model.learning_rate": 0.03})._parts
    assert parts.backend.name == "torch" and logs.read(Path("run"))[-1]["model/loss"] < 0.1
    assert parts.model.net(torch.zeros(4, 1))[:, :3].flatten().tolist() == pytest.approx([3] * 9, abs=0.5)
    assert parts.value(torch.zeros(1, 2)).item() == pytest.approx(-70, abs=3)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        (f"model.loss={__name__}.summed", "its arguments' shape"),
        (f"value.learner={__name__}.summed", "must be a subclass"),
        (f"model.loss={__name__}.towards_three backend=fused", "model.loss has no fast path"),
        (f"value.learner={__name__}.Constant value=none", "does not go with value=none"),
    ],
)
def test_one_that_does_not_fit_is_refused(setting, cause):
    with pytest.raises(rlloop.UserError, match=cause):
        learn("toys:Point-v0", "run", *setting.split())


@pytest.mark.parametrize("noise", [0, 0.01])
def test_gentle_demonstrations_are_taken_for_a_plants_log_only_if_they_are_noisy(noise):
    """A hand follows a slow path, and a block sticks to it in some places and not in others."""
    rng, actions = np.random.default_rng(0), np.sin(np.arange(400) / 9) * np.cos(np.arange(400) / 31)
    hand = np.cumsum([0, *0.1 * actions])
    block = np.cumsum([0, *0.1 * actions * (rng.random(20) < 0.5).repeat(20)])
    obs = np.stack([hand, block], 1) + rng.normal(0, noise, (401, 2))
    rows = {"observations": obs[:-1], "next_observations": obs[1:], "actions": actions, "rewards": -(block[1:] ** 2)}
    np.savez("demos.npz", **rows, terminals=np.zeros(400))
    given = ["dataset=demos.npz", "steps=0", "env.action_low=-1", "env.action_high=1"]
    assert learn(None, "run", *given).config["model"]["linear"] == bool(noise)
