"""A reported figure means what it says."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from helpers import POINT, ROOT, call, learn
from ovens import fit

import rlloop
from experiments.oven import under_pi
from rlloop import evaluate, report, train
from rlloop.protocols import Context


class Stubborn(toys.Point):
    """It ignores reset's seed, and pays its start."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        self.x = self.rng.uniform(size=2).astype(np.float32)
        return self.x, {}

    def step(self, action):
        return self.x, float(self.x[0]), True, False, {"success": self.x[0] < 0.6}


gym.register("Stubborn-v0", Stubborn)


@pytest.mark.filterwarnings("error")
def test_an_env_that_ignores_its_seed_plays_different_episodes_and_its_wrappers_are_not_blamed():
    learn(lambda: gym.wrappers.RecordEpisodeStatistics(Stubborn()), "wrapped", "eval.episodes=3")
    learn("Stubborn-v0", "run")
    call(evaluate, "run=run", "episodes=30")
    result = json.loads(Path("run/evaluation/result.json").read_text())
    assert len(set(result["returns"])) == 30 and result["success"] == np.mean(np.array(result["returns"]) < 0.6)


def test_a_wrapper_with_a_generator_of_its_own_keeps_no_statistics():
    def make():
        rng = np.random.default_rng(0)
        return gym.wrappers.TransformReward(gym.make("Point-v0"), lambda reward: reward + rng.normal())

    assert learn(make, "run", "steps=5", "eval.episodes=1").run_dir


def test_the_last_line_says_when_a_run_is_no_better_than_its_warm_up(capsys):
    call(train, *POINT, "env.id=Stubborn-v0", "eval.episodes=20", "hydra.run.dir=run")
    summary, last = json.loads(Path("run/summary.json").read_text()), capsys.readouterr().out.splitlines()[-1]
    assert summary["warmup_return"] == pytest.approx(np.random.default_rng(0).uniform(size=(20, 2))[:, 0].mean())
    assert "no better than its warm-up" in last and "% of episodes succeed" in last
    call(train, *POINT, "value=none", "model.updates=4", "steps=150", "eval.episodes=3")
    assert "warm-up" not in capsys.readouterr().out


@pytest.mark.filterwarnings("error", "ignore:this model's errors are not measured")
@pytest.mark.parametrize("stored_run", ["format3", None])
def test_limits_at_load_time_get_the_margins_of_the_runs_intervals(stored_run):
    run = ROOT / "tests/fixtures" / stored_run if stored_run else learn("Pendulum-v1", "run", "steps=150").run_dir
    loose, tight = (rlloop.load(run, overrides=["limits.high=[0.9]", f"limits.risk={p}"]) for p in (0.05, 0.001))
    why, margins = (
        loose.decide([-1, 0, 0][: loose.observation_space.shape[0]]),
        loose._parts.violations.margins(30, Context())[:, 0],
    )
    assert 0.3 < margins[0, 0] / (why.high - why.forecast)[0, 0] < 3 and (margins.diff(dim=0) >= 0).all()
    torch.testing.assert_close(
        tight._parts.violations.margins(30, Context())[:, 0], margins * 3.0902 / 1.6449, rtol=1e-3, atol=0
    )


@pytest.mark.slow
def test_the_fit_reports_only_horizons_with_enough_forecasts():
    fit(under_pi(), "run", "planner.horizon=100")
    found = json.loads(Path("run/fit.json").read_text())
    errors = np.array(found["errors"]["no_change"]["PV"])
    assert found["verdict"] == "ready" and 30 < len(found["horizons"]) == len(errors) < 100
    assert np.abs(np.diff(np.log(errors[5:]))).max() < 0.2


def test_a_run_with_an_empty_failure_file_is_left_out_of_a_report(capsys):
    for seed in (0, 1):
        call(train, *POINT, "steps=5", "eval.episodes=1", f"seed={seed}", f"hydra.run.dir=all/{seed}")
    Path("all/1/failure.txt").touch()
    call(report, "all")
    assert "no reason was saved" in capsys.readouterr().out
