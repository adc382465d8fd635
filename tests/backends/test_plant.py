"""A plant's observer, solver and search, against the reference."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import TINY, noting_ties, scramble, settings

from rlloop.agent.agent import Situation
from rlloop.backends.cpu import Fused
from rlloop.build.agent import build
from rlloop.config.recipes import Sizes

TRACKING = "signals.setpoints=[2] signals.disturbances=[3] signals.weights=2"
PRICED = "signals.setpoints=[2] signals.weights=0.5 signals.prices=[3] limits.low=[0.5] limits.high=[1.5,1]"
PROBLEMS = [
    f"{TRACKING} move_cost=0.1 limits.high=[1]",
    f"{TRACKING} signals.bands=0.3 limits.move=[0.3,2] planner.setpoint_rate=[[0.1,0.2]] model.observer_speed=2",
    f"{PRICED} limits.priority=[1,2] move_cost=[0.1,0.3] signals.max_missing=null",
    f"{PRICED} env.action_levels=[[0,1,2],[-1,3]] limits.dwell=[2,3] move_cost=[0.11,0.07]",
    f"{TRACKING} env.action_levels=[[0,1,2],null] limits.dwell=[2,0] limits.move=[1,0.5] move_cost=0.05",
    f"{TRACKING} +signals.periods.0=4 planner.solver_iterations=0 planner.momentum=0.3",
    "signals.disturbances=[3] limits.low=[0] move_cost=0.2 model.sample_noise=true model.particles=2",
    f"{TRACKING} planner.linearisations=1 move_cost=0.1",
]


def pair(problem, seed, nonlinear):
    space = spaces.Box(np.float32([0, -1]), np.float32([2, 3]))
    sizes = ["model.history=3", "planner.horizon=7", "planner.moves=3", "planner.population=21"]
    sizes += [f"planner.iterations={1 + seed // 8}", "terminal_reward=-1"]
    config, observed = settings(Sizes(4, 2), *TINY, *sizes, *problem.split()), spaces.Box(-9, 9, (4,))
    config.model.method = "prediction_error" if nonlinear else "least_squares"
    both = [build(config, observed, space, backends) for backends in ([Fused(True)], [])]
    for parts in both:
        model, rng = scramble(parts, seed).model, torch.Generator().manual_seed(seed)
        model.can_end.fill_(seed % 3 == 0)
        model.trust.fill_(0.5 * (seed % 2))
        model.errors.copy_(0.05 * torch.rand(model.errors.shape, generator=rng))
        if nonlinear:
            for tensor in (model.arx.hidden[:, :5], model.arx.readout[:5], model.arx.gain, model.arx.units[:2, :5]):
                tensor.copy_(0.1 * torch.randn(tensor.shape, generator=rng))
            model.arx.units[2:, :5], model.arx.kept[:], model.arx.intervals[1] = torch.tensor([[-0.5], [1]]), 0.9, 3
            model.arx.centre.mul_(1 - model.arx.earlier)  # it takes those readings from the newest
        parts.refresh()
    return both


@pytest.mark.parametrize("seed", range(24))
def test_a_decision_equals_the_reference(seed, monkeypatch):
    """Where different candidates tie, either may win. With one iteration, their score is always compared."""
    tied, rng, batch = noting_ties(monkeypatch), np.random.default_rng(seed), 1 + seed % 3
    fast, plain = (parts.agent for parts in pair(PROBLEMS[seed % 8], seed, seed % 16 in (0, 2, 5, 7, 9, 11, 12, 14)))
    assert fast.search.kernel and fast.model.observer.kernel
    last = plain.start(batch)
    for step in range(4):
        preview = np.float32(
            np.where(rng.random((batch, 7, 4)) < [0, 0, 0.5, 0.5], rng.normal(size=(batch, 7, 4)), np.nan)
        )
        obs = rng.normal(1, 0.3, (batch, 4)).astype(np.float32)
        now = Situation(obs, np.full(batch, step == 0), last, preview if step % 2 else None)
        plans = (agent.search.reference(*agent.observe(now)[1:]) for agent in (fast, plain))
        torch.testing.assert_close(*plans, rtol=2e-3, atol=2e-3)
        got, last = (agent.act(now, step, [0.0, 3.0, -1.0][seed // 8], True) for agent in (fast, plain))
        alike = ~torch.stack([torch.zeros(batch, dtype=torch.bool), *tied[:-1]]).any(0).numpy()
        torch.testing.assert_close(*(d.stats["best_return"][alike] for d in (got, last)), rtol=2e-3, atol=2e-3)
        clear = ~torch.stack(tied).any(0).numpy()
        parts = (
            [x[clear] for x in (d.action, d.plan, d.carry, *d.stats.values(), d.monitor.chosen)] for d in (got, last)
        )
        torch.testing.assert_close(*parts, rtol=2e-3, atol=2e-3)
        tied.clear()


@pytest.mark.parametrize("seed", range(12))
def test_the_observer_equals_the_reference_through_bad_readings(seed):
    """Noise, with runs of gaps, spikes, upsets and repeats. Actions are read back past their bounds."""
    rng, (fast, plain) = np.random.default_rng(seed), pair(PROBLEMS[[0, 1, 5][seed % 3]], seed, seed >= 6)
    for parts in (fast, plain):
        parts.model.gate.fit(np.full((8, 4), 0.03), np.array([[-1.0] * 4, [3.0] * 4]), 1000, np.zeros(4, bool))
    last, obs, kinds, rejected = plain.agent.start(20), np.ones((20, 4), np.float32), np.zeros((20, 4), int), 0
    for step in range(60):
        kinds = np.where(rng.random(kinds.shape) < 0.2, rng.choice(7, kinds.shape), kinds) * (step > 0)
        sound = plain.model.output(last.carry).numpy() + rng.normal(step == 0, 0.1, obs.shape)
        obs = np.choose(kinds, [sound, sound, sound, np.nan, 1e9, sound + 2.5, obs]).astype(np.float32)
        now = Situation(obs, np.full(20, step == 0), last._replace(action=np.float32(rng.uniform(-0.2, 2.2, (20, 2)))))
        got, carry = (parts.agent.observe(now)[0] for parts in (fast, plain))
        torch.testing.assert_close(got, carry, rtol=1e-4, atol=1e-4)
        last, rejected = last._replace(carry=carry), rejected + (plain.agent.missed(carry) > 0)[kinds > 4].sum()
    assert rejected
