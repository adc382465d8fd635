"""What `auto` comes to, and what the actor and the critics learn."""

import contextlib
import functools
import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from helpers import POINT, TINY, call, first_decision, make_parts, refusal, settings, training_state

import rlloop
from rlloop import ReplayBuffer, train
from rlloop.agent.agent import Situation
from rlloop.agent.explorer import Exploration, Explorer, Phase
from rlloop.build.training import build_learners
from rlloop.config import loader
from rlloop.config.composition import compose
from rlloop.config.recipes import Sizes
from rlloop.config.schema import parse_config
from rlloop.config.settling import settle
from rlloop.data.sampler import Uniform
from rlloop.run import logs
from rlloop.support.keys import dotted
from rlloop.training.dynamics import DynamicsLearner
from rlloop.training.regularisation import Regularisation

LEGS = Sizes(17, 6)


def fit(buffer, steps, *overrides):
    small = ["value.hidden=[32,32]", "value.batch_size=64", "value.learning_rate=5e-3", "value.horizon=3"]
    parts = make_parts(*small, *overrides, states=1, action_space=spaces.Box(-1, 1, (1,)), backend="fused")
    (model, value), rng = build_learners(parts), torch.Generator().manual_seed(0)
    model.observe(Uniform(buffer))
    model.update(Uniform(buffer), rng, 300)
    value.update(Uniform(buffer), rng, steps)
    return parts


def decide(agent, state):
    return first_decision(agent, [state]).action[0, 0]


@pytest.mark.parametrize("repeat", [1, 2])
def test_one_more_observation_or_action_changes_at_most_five_settings(repeat):
    config = parse_config(compose(["env=gym", f"env.action_repeat={repeat}"])[0])

    @functools.cache
    def settled(observations, actions):
        return dotted(settle(config, Sizes(observations, actions)).plain()).items()

    for observations, actions in [*itertools.product(range(1, 24), (1, 7)), (105, 8), (348, 17)]:
        for more in ((observations + 1, actions), (observations, actions + 1)):
            assert sum(a != b for a, b in zip(settled(observations, actions), settled(*more), strict=True)) <= 5


def test_at_most_15_keys_show_as_auto(capsys):
    with contextlib.suppress(SystemExit):
        call(train, "env=gym", "--cfg", "job")
    shown = dotted(yaml.safe_load(capsys.readouterr().out))
    assert 0 < sum(value == "auto" for value in shown.values()) <= 15


def test_a_users_setting_wins_even_where_it_equals_the_plain_default():
    assert settings(LEGS).planner.horizon != 20
    assert settings(LEGS, "planner.horizon=20").planner.horizon == 20


def test_a_reference_needs_a_key_that_has_its_value():
    assert settings(LEGS, "discount=0.9", "+env.kwargs.gamma=${discount}").env.kwargs["gamma"] == 0.9
    assert "give discount a value" in refusal(*POINT, "+env.kwargs.gamma=${discount}")


@pytest.mark.parametrize("repeat", [1, 4])
def test_the_discount_is_for_each_decision(repeat):
    assert settings(LEGS, f"env.action_repeat={repeat}").discount == 0.99


def test_the_value_learning_rate_falls_with_the_root_of_its_steps_to_a_floor(monkeypatch):
    buffer = ReplayBuffer(20, 1, 1)
    buffer.add(np.arange(10.0), np.zeros(10), np.ones(10), np.arange(1.0, 11), False)
    model, learner = build_learners(make_parts(states=1, action_space=spaces.Box(-1, 1, (1,))))
    model.observe(Uniform(buffer))
    first = []
    monkeypatch.setattr(learner, "step", lambda rates, *_: first.append(float(rates[0])) or (torch.zeros(2),))
    for steps in (0, 15_000, 60_000, 10**7):
        learner.tensors()["critics.steps"].fill_(steps)
        learner.update(Uniform(buffer), torch.Generator().manual_seed(0), 2)
    assert np.array(first) / learner.settings.learning_rate == pytest.approx([1, 1, 0.5, 0.2])


def test_only_a_task_that_asks_nothing_more_goes_without_a_search():
    grid = Sizes(16, 0, categorical=True)
    more = ([], ["move_cost=0.1"], ["planner._target_=toys.Constant"], ["value=none"])
    assert [settings(grid, *given).planner.horizon for given in more] == [0, 20, 20, 20]
    assert "acts on the value alone" in refusal(*POINT, "planner.horizon=0", "limits.high=[1]")


def test_the_same_command_continues_a_run_with_the_keys_of_format_1():
    command = ["env=inverted_pendulum", "env.id=InvertedDoublePendulum-v5", *TINY, "steps=30", "hydra.run.dir=run"]
    call(train, *command, "planner.offsets=false", "value.layer_norm=false")
    contents = torch.load("run/checkpoint.pt")
    for section, key in (("planner", "offsets"), ("value", "layer_norm"), ("model", "taper"), ("explore", "noise")):
        del contents["config"][section][key]
    torch.save(contents, "run/checkpoint.pt")
    Path("run/config.yaml").write_text(yaml.safe_dump(contents["config"], sort_keys=False))
    call(train, *command, "steps=40")
    assert training_state("run")["/training/collector/steps"] == 40
    assert rlloop.load("run")._parts.config.planner.offsets is False


def test_a_continued_run_equals_an_unbroken_one():
    call(train, *POINT, "value.updates=0.7", "hydra.run.dir=whole")
    call(train, *POINT, "value.updates=0.7", "steps=33", "hydra.run.dir=parts")
    call(train, "resume=parts", "steps=60")
    assert training_state("parts") == training_state("whole")


def test_without_its_value_a_loaded_agent_looks_further_ahead():
    call(train, *POINT, "steps=30", "hydra.run.dir=run")
    horizons = [rlloop.load("run", overrides=given)._parts.config.planner.horizon for given in ([], ["value=none"])]
    assert horizons == [4, 20]
    with pytest.raises(rlloop.UserError, match="cannot change"):
        rlloop.load("run", overrides=["value.layer_norm=false"])


@pytest.mark.parametrize("terminates", [True, False])
def test_the_critics_bootstrap_through_a_time_limit_only(terminates):
    """Ten steps, of which the last five pay 1. After the time limit, the state is that of the start again."""
    buffer, rng = ReplayBuffer(400, 1, 1), np.random.default_rng(0)
    for t in list(range(10)) * 40:
        ends = (t == 9 and terminates, t == 9 and not terminates)
        buffer.add([t], rng.uniform(-1, 1, 1), t >= 5, [(t + 1) % 10], *ends)
    steps = range(10 if terminates else 200)
    expected = [sum(0.8 ** (u - t) * (u % 10 >= 5) for u in steps[t:]) for t in range(10)]
    values = fit(buffer, 1500, "discount=0.8", "value.imagined=0").value(torch.arange(10.0)[:, None])
    assert values.tolist() == pytest.approx(expected, abs=0.2)


def test_the_prior_climbs_the_critics_and_the_search_corrects_it():
    """One step, whose best action is the state's negative."""
    buffer, (states, actions) = ReplayBuffer(1000, 1, 1), np.random.default_rng(0).uniform(-1, 1, (2, 1000))
    buffer.add(states, actions, -((states + actions) ** 2), states, True)
    parts = fit(buffer, 600, "model.hidden=[32,32]", "planner.horizon=1", "planner.iterations=4")
    assert parts.value.act(torch.tensor([[-0.7], [0.7]]))[:, 0].mul(torch.tensor([1, -1])).min() > 0.25
    parts.value.actor.params.zero_()
    parts.value.actor.layers[-1][1].fill_(0.3)
    assert [decide(parts.agent, state) for state in (-0.5, 0.3)] == pytest.approx([0.5, -0.3], abs=0.15)


def test_exploration_noise_is_on_the_scale_of_the_bounds_and_stays_inside():
    agent = make_parts(action_space=spaces.Box(100, 300, (2,))).agent
    now = Situation(np.zeros((200, 3)), np.ones(200, bool), agent.start(200))
    calm, shaken, wild = (
        Explorer(agent, 200, 0, Exploration(noise=n)).choose(now, Phase()).action for n in (0, 0.05, 9)
    )
    assert (shaken - calm).std() == pytest.approx(5, rel=0.15)
    assert (wild.min(), wild.max()) == (100, 300)


def test_the_models_updates_taper(monkeypatch):
    counts = []
    monkeypatch.setattr(DynamicsLearner, "update", lambda self, source, rng, steps: counts.append(steps) or {})
    call(train, *POINT, "value=none", "model.updates=6", "model.taper=20", "steps=80")
    assert counts == [60, 60, 49, 42, 38, 35, 32, 30]


@pytest.mark.parametrize(("bonus", "first_plan"), [(0, range(60, 81)), (1, [30])])
def test_with_no_bonus_the_warm_up_lasts_until_a_reward_differs(bonus, first_plan):
    steps = itertools.count(1)

    def late():
        return TransformReward(gym.make("toys:Point-v0"), lambda reward: float(next(steps) > 40))

    rlloop.learn(late, [*TINY, f"explore.bonus={bonus}", "steps=80", "hydra.run.dir=run"])
    assert next(row["step"] for row in logs.read(Path("run")) if "planner/latency_ms" in row) in first_plan


@pytest.mark.parametrize(
    ("pessimism", "can_end", "dataset_share", "error", "expected"),
    [
        (0, 0, 1, 1, 2),
        (0.5, 1, 0, 0.05, 1.5),
        (1, 0, 0, 0, 1),
        (0, 1, 0.75, 0, 1.25),
        (0, 1, 0, 0.1, 1.5),
        (0, 1, 0, 1, 1),
    ],
)
def test_pessimism_runs_from_the_critics_mean_to_the_lower_one(pessimism, can_end, dataset_share, error, expected):
    parts = make_parts(f"value.pessimism={pessimism}")
    parts.model.can_end.fill_(can_end)
    Regularisation(parts.value, 1, 0, 0).begin(dataset_share, error, 0)
    parts.value.tensors()["units"].copy_(torch.tensor([0.0, 1.0, -9.0, 9.0]))
    assert parts.value.read(torch.tensor([3.0, 1.0]).view(2, 1, 1)) == expected


def test_a_run_goes_on_as_it_began_when_the_recipe_has_changed(monkeypatch):
    command = [*POINT, "hydra.run.dir=run"]
    call(train, *command, "steps=30")
    call(train, *command, "hydra.run.dir=whole")
    monkeypatch.setattr("rlloop.config.settling.budgets", lambda *_: {"explore.correlation": 0.5})
    with pytest.warns(UserWarning, match=r"as it began, with .*explore.correlation=0.64"):
        call(train, *command)
    assert training_state("run") == training_state("whole")


def test_one_composition_leaves_nothing_behind_for_the_next(monkeypatch):
    def composed(*overrides):
        return compose(list(overrides))[0]

    lines = [["env=hopper", "planner=icem", "seed=4"], ["env=gym", "planner=mppi", "value=none"], [], ["env=gym"]]
    kept = [composed(*line) for line in lines * 2]
    fresh = []
    for line in lines:
        monkeypatch.setattr(loader, "_MERGED", {})
        monkeypatch.setattr(loader, "_PARSED", {})
        fresh.append(composed(*line))
    assert kept == fresh * 2
