import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import make_parts, scramble

import rlloop
from rlloop.agent.objective import ExpectedReturn
from rlloop.data.roles import Roles
from rlloop.problem.costs import Transition
from rlloop.problem.problem import Problem
from rlloop.protocols import Steps, Trajectories


@pytest.mark.parametrize("backend", ["torch", "fused", "cuda_trimmed"])
def test_nothing_after_a_termination_is_paid(backend):
    """A linear model with x' = x + 1, reward 3 + 2x, an end at x = 1, and then garbage."""
    parts = make_parts(
        "model.hidden=[]", "value=none", "discount=1", "model.sample_noise=false", backend=backend, states=1
    )
    model, imagination, objective = parts.model, parts.agent.imagination, parts.agent.objective
    weight, bias = model.net.layers[0]
    weight.zero_()
    weight[:, 1:4, 0] = torch.tensor([2.0, 2.0, 1.0])
    bias[:, :4, 0] = torch.tensor([1.0, 3.0, 3.0, -0.5])
    model.targets.std.fill_(1)
    actions = torch.zeros(1, 1, 4, 2)
    assert objective(imagination.unroll(torch.zeros(1, 1), actions, None)) == 3 + 5 + 7 + 9  # the head is off
    model.can_end.fill_(1)
    actions[:, :, 3] = torch.nan
    paths = imagination.unroll(torch.zeros(1, 1), actions, None)
    assert paths.rewards[3].isnan().all() and objective(paths) == 8


@pytest.mark.parametrize(
    ("ends", "expected"),
    [([0, 0, 0], 3 + 2.5 + 225 + 125), ([0, 0, 1], 3 + 2.5 - 25), ([0, 1, 1], 3 - 50), ([1, 0, 0], -100)],
)
def test_discount_terminal_value_and_terminal_reward(ends, expected):
    objective = make_parts("discount=0.5", "terminal_reward=-107").agent.objective
    objective.value = lambda z: torch.full(z.shape[:-1], torch.nan if any(ends) else 1000.0)
    columns = ([3, 5, 900], [7, 7, 7], ends)
    steps = (torch.tensor(column, dtype=torch.float32).view(3, 1, 1, 1, 1) for column in columns)
    assert objective(Trajectories(torch.zeros(4, 1, 1, 1, 1, 3), None, *steps)) == expected


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_every_member_and_particle_scores_every_candidate(backend):
    parts = scramble(make_parts("model.members=5", "model.particles=3", "model.sample_noise=true", backend=backend))
    imagination, objective, actions = parts.agent.imagination, parts.agent.objective, torch.rand(1, 37, 2, 2)

    def unroll():
        return imagination.unroll(torch.zeros(1, 3), actions, torch.Generator().manual_seed(0))

    assert unroll().states[1, :, 0, :, 0, 0].unique().numel() == 15
    for member in range(5):
        before = objective(unroll())
        parts.model.net.layers[-1][1][member, 3:5] += 1
        assert (objective(unroll()) > before).all()


@pytest.mark.parametrize(
    ("setting", "before", "after"),
    [
        ("model.sample_noise=null", False, True),
        ("model.sample_noise=false", False, False),
        ("model.sample_noise=true", True, True),
        ("model.history=2 model.linear=false", False, False),
        ("model.linear=true", False, False),
        ("discrete", False, False),
        ("discrete value=none", False, True),
        ("discrete model.sample_noise=true", True, True),
    ],
)
def test_plans_sample_noise_once_an_episode_has_terminated(setting, before, after):
    space = spaces.Discrete(2) if "discrete" in setting else None
    parts = scramble(make_parts(*setting.removeprefix("discrete").split(), action_space=space))
    z, actions = torch.zeros(1, parts.model.state_size), torch.rand(1, 4, 2, 2)

    def varies():
        unroll = parts.agent.imagination.unroll
        return not torch.equal(*(unroll(z, actions, torch.Generator().manual_seed(seed)).states for seed in (0, 1)))

    assert varies() == after
    parts.model.can_end.zero_()
    assert varies() == before


def test_a_flag_that_cannot_be_read_scales_the_noise(monkeypatch):
    parts, z = make_parts(), torch.zeros(1, 3)
    monkeypatch.setattr("rlloop.agent.imagination.readable", lambda tensor: False)
    assert not parts.agent.imagination.noise(z, 2, torch.Generator()).any()
    parts.model.can_end.fill_(1)
    assert parts.agent.imagination.noise(z, 2, torch.Generator()).all()


def test_disagreement_moves_returns_only_when_asked():
    agent = scramble(make_parts()).agent
    imagination, objective = agent.imagination, agent.objective
    paths = imagination.unroll(torch.zeros(1, 3), torch.rand(1, 5, 3, 2), None)
    plain = objective(paths)
    assert (objective(paths, 1.0) > plain).all() and (objective(paths, -1.0) < plain).all()
    assert torch.equal(objective(paths), plain)


def paths_of(rewards, end_rewards, ends):
    columns = (
        torch.tensor(column, dtype=torch.float32).view(-1, 1, 1, 1, 1) for column in (rewards, end_rewards, ends)
    )
    states = torch.arange(len(ends) + 1.0).view(-1, 1, 1, 1, 1, 1)
    return Trajectories(states, states[1:], *columns)


@pytest.mark.parametrize(
    ("learned_ends", "edge", "expected"),
    [([0, 0, 0], 2, -1 - 1 - 7), ([0, 1, 1], 2, -1 + 100 - 7), ([1, 1, 1], 9, 100 - 1 - 1)],
    ids=["an unsafe region", "the goal itself", "the goal pays once"],
)
def test_the_goals_bonus_is_paid_only_at_the_goal(learned_ends, edge, expected):
    problem = Problem(Roles(1), terminal_reward=-7, termination=lambda obs, action, after: after[:, 0] >= edge)
    paths = paths_of([-1] * 3, [100] * 3, learned_ends)
    step = Transition(paths.states[:-1], paths.actions, paths.states[1:], paths.actions)
    assert ExpectedReturn(problem)(problem.imagined(paths, step)) == expected


def test_a_logged_end_with_no_next_observation_stays_an_end():
    obs, flags = torch.zeros(2, 1), torch.ones(2, 1)
    steps = Steps(obs, obs, flags, obs, flags, torch.tensor([[False], [True]]), flags > 0)
    real = Problem(
        Roles(1), discount=0.9, terminal_reward=-5, termination=lambda obs, action, after: after[:, 0] > 1
    ).real(steps)
    assert real.dones.flatten().tolist() == [1, 0] and real.rewards.flatten().tolist() == [-4, 1]


@pytest.mark.parametrize("planner", ["cem", "mppi", "random", "gradient"])
@pytest.mark.parametrize(("start", "terminal_reward"), [(92, -100), (92, 0), (86, 0), (140, -100), (141, 0)])
def test_from_inside_an_unsafe_region_it_steers_back(planner, start, terminal_reward):
    """Hotter pays more, and at 140 the way out is longer than the horizon."""
    controller = rlloop.mpc(
        lambda heat, valve: heat + 4 * valve - 2,
        lambda heat, valve, after: after[:, 0] / 100,
        spaces.Box(0, 200, (1,)),
        spaces.Box(0, 1, (1,)),
        {"planner": planner, "planner.horizon": 6 if start != 141 else 20, "terminal_reward": terminal_reward},
        lambda heat, valve, after: after[:, 0] > 85,
    )
    heat = np.float32([start])
    for _ in range((start - 85) * 3 // 4 + 2):
        heat = heat + 4 * controller.act(heat) - 2
    assert 78 < heat[0] <= 85.3


@pytest.mark.parametrize("backend", ["torch", "fused", "cuda_trimmed"])
def test_an_integer_box_is_imagined_as_it_is_applied(backend):
    parts = make_parts(backend=backend, action_space=spaces.Box(0, 4, (1,), np.int64))
    normalised = torch.tensor([-0.9, -0.3, 0.2, 0.3, 2.0]).view(1, 5, 1, 1)
    seen = parts.agent.imagination.unroll(torch.zeros(1, 3), normalised, None).actions
    assert seen[0, 0].flatten().tolist() == [-1, -0.5, 0, 0.5, 1]


@pytest.mark.parametrize("overrides", [[], ["value=none"], ["value=learned"], ["reward=toys.near_corner"]])
def test_the_objectives_slope_is_that_of_the_fast_paths_scores(overrides):
    parts = scramble(make_parts(*overrides, backend="fused"))
    parts.model.can_end.zero_()
    agent, normalised, push = parts.agent, torch.rand(1, 1, 3, 2) * 0.2, 0.01 * torch.randn(1, 1, 3, 2)

    def score(normalised):
        return agent.objective(agent.imagination.unroll(torch.ones(1, 3), normalised, torch.Generator()), 0.5)

    (gradient,) = torch.autograd.grad(score(normalised.requires_grad_()).sum(), normalised)
    change = score(normalised.detach() + push) - score(normalised.detach() - push)
    assert (
        change.item() == pytest.approx(2 * (gradient * push).sum().item(), rel=0.05, abs=1e-5)
        and gradient.abs().max() > 0.01
    )
