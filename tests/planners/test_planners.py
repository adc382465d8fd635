"""One contract for every planner."""

import inspect

import pytest
import torch
from omegaconf import OmegaConf

from rlloop import UserError
from rlloop.config.defaults import CONFIG_DIR, PLAIN
from rlloop.planners import CEM, ICEM, MPPI, Gradient, RandomShooting
from rlloop.planners._search import Noise

BUDGET = {"horizon": 3, "population": 200, "iterations": 5}
NAMES = {CEM: "cem", ICEM: "icem", MPPI: "mppi", RandomShooting: "random", Gradient: "gradient"}
every_planner = pytest.mark.parametrize("kind", NAMES)


def decide(kind, objective, batch=1, seed=0, proposals=None, **settings):
    planner = kind(action_dim=2, **BUDGET | settings)
    return planner(objective, planner.init(batch), torch.Generator().manual_seed(seed), proposals)


def towards(goal):
    """Only the first action counts, so that even random shooting can find it."""
    return lambda actions: -(actions[:, :, 0] - goal.view(-1, 1, 2)).square().sum(-1)


GOAL = torch.tensor([0.5, -0.3])


@every_planner
def test_each_state_meets_its_own_goal(kind):
    goals = torch.linspace(-0.9, 0.9, 16).view(8, 2)
    action, plan, stats = decide(kind, towards(goals), batch=8)
    assert torch.allclose(action, goals, atol=0.12)
    assert len(plan) == 8 and all(value.shape == (8,) for value in stats.values())


@every_planner
def test_it_stays_in_bounds_and_leaves_its_input_alone(kind):
    def objective(actions):
        assert actions.abs().max() <= 1
        return actions[:, :, 0].sum(-1)

    planner = kind(action_dim=2, **BUDGET)
    plan = planner.init(1)
    action, after, _ = planner(objective, plan, torch.Generator().manual_seed(0), None)
    assert 0.9 < action.min() <= action.max() <= 1 and after.shape == plan.shape and not plan.any()


@every_planner
@pytest.mark.parametrize("budget", [{"population": 37, "horizon": 1}, {"population": 1}, {"population": 2}])
def test_odd_budgets(kind, budget):
    assert (
        decide(kind, towards(GOAL), proposals=torch.zeros(1, 8, budget.get("horizon", 3), 2), **budget)[0]
        .isfinite()
        .all()
    )


@every_planner
def test_a_proposal_that_search_cannot_find_is_taken(kind):
    needle = torch.full((1, 1, 3, 2), 0.321)

    def objective(actions):
        return ((actions - needle).abs().amax((2, 3)) < 1e-3) * 100.0 - actions.square().sum((2, 3))

    one_elite = {"elite_fraction": 0.0} if kind in (CEM, ICEM, Gradient) else {}
    assert torch.allclose(decide(kind, objective, proposals=needle, **one_elite)[0], needle[0, 0, 0], atol=0.01)


@every_planner
def test_every_setting_matters_and_the_yaml_lists_it(kind):
    defaults = {
        k: p.default for k, p in inspect.signature(kind).parameters.items() if isinstance(p.default, int | float)
    }
    listed = OmegaConf.to_container(OmegaConf.load(CONFIG_DIR / "planner" / f"{NAMES[kind]}.yaml"), resolve=True)
    listed = {key: PLAIN[f"planner.{key}"] if value == "auto" else value for key, value in listed.items()}
    assert listed == defaults | {"_target_": f"rlloop.planners.{kind.__name__}"}

    def output(**settings):
        few = (
            {"iterations": 2, "elite_fraction": 0.1, "rank_decay": 0.5} if kind is Gradient else {}
        )  # or the search would leave nothing to refine
        return decide(kind, lambda a: -(a - GOAL).square().sum((2, 3)), **few | settings)[0]

    assert torch.equal(output(), output())
    changes = {"horizon": 4, "population": 150, "iterations": 1} | {
        k: v + (-1 if k == "steps" else 0.25) for k, v in defaults.items()
    }
    for name, value in changes.items():
        assert not torch.equal(output(), output(**{name: value})), name
    for name in defaults:
        with pytest.raises(UserError, match=f"planner.{name}"):
            output(**{name: -1})


@every_planner
@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e6, 0), (1e3, 1e6)])
def test_reward_units_do_not_matter(kind, scale, offset):
    action = decide(kind, lambda a: towards(GOAL)(a) * scale + offset)[0]
    assert torch.allclose(action, GOAL, atol=0.12)


@every_planner
def test_a_constant_reward_does_not_drift_to_a_bound(kind):
    planner, rng = kind(action_dim=2, **BUDGET), torch.Generator().manual_seed(0)
    plan = planner.init(64)
    for _ in range(10):
        action, plan, _ = planner(lambda a: torch.ones(a.shape[:2]), plan, rng, None)
    assert action.mean().abs() < 0.2 and action.abs().mean() < 0.7


@every_planner
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("edge", [0.0, 0.95])
def test_non_finite_returns_lose_even_to_negative_ones(kind, bad, edge):
    def objective(actions):
        return torch.where(actions[:, :, 0, 0] > edge, actions[:, :, 0, 0] - 100, bad)

    assert decide(kind, objective)[0][0, 0] > edge
    assert decide(kind, lambda a: torch.full(a.shape[:2], bad))[0].isfinite().all()


@pytest.mark.parametrize(
    ("decay", "momentum", "mean", "std"), [(1.0, 0.0, 0.6, 0.2), (1.0, 0.5, 0.3, 0.6), (1 / 3, 0.0, 0.7, 0.05**0.5)]
)
def test_one_cem_iteration_by_hand(decay, momentum, mean, std):
    planner = CEM(
        action_dim=1,
        horizon=1,
        population=4,
        iterations=1,
        elite_fraction=0.5,
        init_std=1.0,
        std_ratio=1.0,
        rank_decay=decay,
        momentum=momentum,
    )
    planner._noise.draw = lambda *_: torch.tensor([0.0, -0.5, 0.4, 0.8]).view(1, 4, 1, 1)
    action, _, stats = planner(lambda a: a[..., 0, 0], planner.init(1), None, None)
    assert (action.item(), stats["std"].item()) == pytest.approx((mean, std))


def test_icem_shrinks_its_population_and_carries_shifted_elites():
    seen = []

    def objective(actions):
        seen.append(actions.clone())
        return actions.sum((2, 3))

    _, plan, _ = decide(ICEM, objective, population=100, iterations=3, decay=2.0, elite_fraction=0.1)
    assert [len(actions[0]) for actions in seen] == [100, 50, 25]
    winners = [actions[0, actions[0].sum((1, 2)).argmax()] for actions in seen]
    assert torch.equal(seen[1][0, 1], winners[0]) and torch.equal(plan[0, 1, :-1], winners[2][1:])


@pytest.mark.parametrize(("beta", "low", "high"), [(0, -0.05, 0.05), (2, 0.8, 1)])
def test_coloured_noise_has_unit_variance(beta, low, high):
    noise = Noise(20, 1, beta, "cpu").draw(1, 5000, torch.Generator().manual_seed(0))[0, ..., 0]
    assert torch.allclose(noise.std(0), torch.ones(20), atol=0.05)
    assert low < (noise[:, 1:] * noise[:, :-1]).mean() < high


@pytest.mark.parametrize("kind", [CEM, ICEM, MPPI])
@pytest.mark.parametrize("proposals", [0, 8, 40])
def test_the_ladder_keeps_its_range_beside_proposals(kind, proposals):
    seen, planner = [], kind(action_dim=1, horizon=1, population=32, iterations=1)
    planner._noise.draw = lambda batch, count, rng: torch.full((batch, count, 1, 1), 0.1)
    given = torch.zeros(1, proposals, 1, 1) if proposals else None
    planner(lambda a: seen.append(a.flatten()) or a[..., 0, 0], planner.init(1), None, given)
    deviations = 10 * seen[0][seen[0] != 0]
    assert len(deviations) >= 16 and (deviations.min(), deviations.max()) == pytest.approx((2 / 40, 2))


def test_the_slope_finds_what_sampling_cannot_in_many_dimensions():
    goal = torch.linspace(-1.5, 1.5, 60).view(3, 20)

    def miss(kind):
        planner = kind(action_dim=20, horizon=3, population=32, iterations=2)
        found = planner(lambda a: -(a - goal).square().sum((2, 3)), planner.init(1), torch.Generator(), None)
        return (found[0] - goal[0].clamp(-1, 1)).abs().mean()

    assert miss(Gradient) < 0.1 and miss(CEM) > 0.4
