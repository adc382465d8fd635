"""Whole searches and whole gradient steps, against the reference."""

import time

import numpy as np
import pytest
import torch
from helpers import make_parts, noting_ties, scramble
from test_rollouts import ACTION_SPACES

from rlloop import ReplayBuffer
from rlloop.agent.agent import Situation
from rlloop.backends import fused_search
from rlloop.build.training import build_learners
from rlloop.data.sampler import Uniform

VARIANTS = [
    "value=none",
    "planner.offsets=false",
    "value=learned",
    "value.pessimism=0.3 model.sample_noise=true model.particles=3",
    "planner.offsets=false value.proposals=0 planner.momentum=0.3 terminal_reward=-2 model.members=1",
    "model.history=2 model.linear=false planner.iterations=1 planner.population=3",
    "planner.population=45 planner.iterations=3 planner.horizon=1 model.members=3 forfeit=false",
]


@pytest.mark.parametrize("seed", range(28))
def test_the_fused_search_equals_the_reference(seed, monkeypatch):
    """Where different candidates tie to within rounding, either may win. In the last iteration, their score agrees."""
    tied = noting_ties(monkeypatch)
    overrides, space, batch = VARIANTS[seed % 7].split(), ACTION_SPACES[seed % 4], 1 + seed % 3
    fast, plain = (scramble(make_parts(*overrides, backend=name, action_space=space)) for name in ("fused", "torch"))
    assert fast.agent.search.kernel is not None
    for parts in (fast, plain):
        parts.model.can_end.fill_(seed % 5 > 0)
        parts.model.targets.mean[parts.model.heads.reward :] = torch.tensor([-0.3, -1.2])  # some ends are penalties
    obs, last = np.random.default_rng(seed).standard_normal((2, batch, 3), np.float32), plain.agent.start(batch)
    for step in range(2):
        now = Situation(obs[step], np.full(batch, step == 0), last)
        got, last = (parts.agent.act(now, seed, [0.0, 3.0, -1.0][seed // 10], True) for parts in (fast, plain))
        alike = ~torch.stack([torch.zeros(batch, dtype=torch.bool), *tied[:-1]]).any(0).numpy()
        torch.testing.assert_close(*(d.stats["best_return"][alike] for d in (got, last)), rtol=1e-3, atol=1e-3)
        clear = ~torch.stack(tied).any(0).numpy()
        compared = ([x[clear] for x in (d.action, d.plan, d.carry, d.stats["std"])] for d in (got, last))
        torch.testing.assert_close(*compared, rtol=1e-3, atol=1e-3)
        tied.clear()


@pytest.mark.parametrize("space", ACTION_SPACES[:4], ids=str)
@pytest.mark.parametrize(
    ("variant", "deadline", "work"),
    [(0, 4, (1, 4)), (1, 4, (1, 3)), (3, 4, (1, 3)), (1, 0.1, (1, 1)), (1, 11, (2, 4)), (3, 900, (3, 4))],
)
def test_the_fused_search_does_what_fits_in_its_deadline(space, variant, deadline, work, monkeypatch):
    """By a clock that moves a second for each step of each round. With no value, the horizon stays whole."""
    done, kernel = [], fused_search.cem

    def counted(model, actor, value, goal, planner, start, randomness, optimism):
        done.append((randomness[0].shape[1] // 16, planner[5]))
        return kernel(model, actor, value, goal, planner, start, randomness, optimism)

    overrides = [*VARIANTS[variant].split(), "planner.iterations=3", f"planner.deadline_ms={1000 * deadline}"]
    agent = scramble(make_parts(*overrides, backend="fused", action_space=space)).agent
    monkeypatch.setattr(fused_search, "cem", counted)
    monkeypatch.setattr(time, "perf_counter", lambda: sum(rounds * steps for rounds, steps in done))
    last = agent.start(1)
    for step in range(3):
        last = agent.act(now := Situation(np.ones((1, 3), np.float32), np.array([step == 0]), last), step)
    assert done == [(1, 4), work, work] and last.plan.shape == agent.start(1).plan.shape
    assert agent.forecast(now, last)[0].actions.isfinite().all()


def test_the_fused_search_ranks_a_return_that_is_not_finite_last():
    parts = scramble(make_parts("value=none", backend="fused"))
    parts.model.net.params.fill_(torch.nan)
    decision = parts.agent.act(now := Situation(np.zeros((1, 3)), np.ones(1, bool), parts.agent.start(1)), 0)
    with pytest.warns(UserWarning, match="no candidate had a finite"):
        parts.agent.verify(now, decision, strict=False)
    assert np.isfinite(decision.action).all() and decision.plan.isfinite().all()


@pytest.mark.parametrize("kind", ["value.layer_norm=false", "value.imagined=0", "value.imitation=2"])
@pytest.mark.parametrize("space", ACTION_SPACES[:4], ids=str)
def test_whole_steps_equal_the_reference(space, kind):
    rng, results = np.random.default_rng(0), []
    obs, normalised, rewards, ends = (
        rng.normal(size=(201, 3)),
        rng.uniform(-1, 1, (200, 6)),
        rng.normal(size=200),
        rng.random(200),
    )
    for backend in ("fused", "torch"):
        sizes = ["model.batch_size=45", "value.batch_size=37", "value.hidden=[19,33]", "model.hidden=[21,40]"]
        parts = make_parts(*kind.split(), *sizes, backend=backend, action_space=space)
        buffer, actions = (
            ReplayBuffer(200, 3, parts.actions.width),
            torch.tensor(normalised[:, : parts.actions.size]).float(),
        )
        buffer.add(obs[:-1], parts.actions.decode(actions), rewards, obs[1:], ends < 0.1)
        learners, generator = build_learners(parts), torch.Generator().manual_seed(0)
        assert all((learner.kernel is None) == (backend == "torch") for learner in learners)
        learners[0].observe(Uniform(buffer))
        learners[0].predictability.loss_weights[[0, 6]] = 0.03
        source = Uniform(buffer)
        source.logged = 60
        figures = [learner.update(source, generator, 7) for learner in learners]
        results.append([figures, parts.tensors(), *(learner.tensors() for learner in learners)])
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-3)
