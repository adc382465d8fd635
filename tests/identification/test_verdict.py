"""From a log to its verdict: the replay, the tuning, the step test and the report."""

import csv
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import call, training_state, untuned

import rlloop
from experiments.process import Batch, Heater, HeatPump, Level, Plant, Unstable, operate, write_log
from rlloop import train
from rlloop.data.roles import Roles
from rlloop.data.signals import Signals
from rlloop.data.tables import Table
from rlloop.identification import step_test
from rlloop.identification.logged_controller import fit_controller
from rlloop.models.ensemble import Ensemble
from rlloop.runner import appraisal, log_review


class Drum(Plant):
    """An integrator whose level first goes the wrong way, so that a short plan sees no use in moving."""

    targets, gains = (40, 60), (2.5, 0.001)

    def start(self):
        self.u, self.y, self.mass, self.swell, self.load = np.array([50.0]), np.array([50.0]), 50.0, 0.0, 0.0

    def advance(self, u):
        self.mass += 0.03 * (u[0] - 50 + self.drift(0.99, 0.4))
        self.swell -= 0.25 * (0.25 * (u[0] - 50) + self.swell)
        self.y = np.array([self.mass + self.swell])


def learn(plant, *more, offsets=None, folder="run"):
    write_log(plant, "log.csv", 3, offsets)
    settings = ["dataset=log.csv", "steps=0", "offline.updates=1", f"hydra.run.dir={folder}", *plant.settings()]
    return rlloop.learn(None, [*settings, *more])


def fit_of(folder="run"):
    return json.loads(Path(folder, "fit.json").read_text())


def ratio(plant, controller, seeds=range(2)):
    own = operate(plant, lambda: controller.reset() or controller.act, seeds)
    return own[0] / operate(plant, lambda: plant.baseline(plant.gains), seeds)[0]


def log_of(plant, offsets=None):
    write_log(plant, "log.csv", 3, offsets)
    return Table(
        ["log.csv"], Signals(list(plant.outputs), ["SP"], [], list(plant.actions), "time", None, None, None)
    ).log


class Page(HTMLParser):
    def __init__(self, folder="run"):
        super().__init__()
        self.tags, self.text, self.source = set(), "", Path(folder, "report.html").read_text("utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data + "\n"


def test_tuning_finds_the_horizon_that_a_plant_needs_and_the_prediction_holds():
    plant = Drum(rows=1000)
    controller = learn(plant)
    (low, _, high), tuned = fit_of()["predicted_cost_ratio"], fit_of()["tuned"]
    assert tuned["planner.horizon"] == controller.config["planner"]["horizon"] == fit_of()["horizon"] > 20
    assert low < ratio(plant, controller) < min(high, 1) and high < 2 * low
    assert ratio(plant, rlloop.load("run", overrides=["planner.horizon=8"]), range(1)) > 2
    before = training_state("run")
    learn(plant)  # the same command goes on with the tuned settings
    assert training_state("run") == before


@pytest.mark.slow
def test_a_run_that_is_killed_while_it_tunes_goes_on_without_its_file(monkeypatch):
    plant, settings = Heater(rows=160, hold=40), untuned()[1:]
    learn(plant, *settings, folder="whole")
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(log_review, "appraise", lambda *_: (_ for _ in ()).throw(MemoryError))
        learn(plant, *settings)
    Path("log.csv").unlink()
    call(train, "resume=run")
    assert fit_of() == fit_of("whole") and fit_of()["predicted_cost_ratio"] and Page().text == Page("whole").text


def test_a_controller_that_would_cost_more_is_refused_unless_it_keeps_the_limits_better():
    plant = Heater(rows=600)
    with pytest.raises(rlloop.UserError, match=r"of PV costs [\d.]+ times as much .* OP"):
        learn(plant, *untuned(), "limits.move=0.05")
    assert fit_of()["predicted_cost_ratio"][1] > 1.1 and Path("run/step_test.csv").exists()
    with pytest.raises(rlloop.UserError, match="times as much"):
        rlloop.load("run").act([60, 60])
    learn(plant, *untuned(), "limits.high=[60]", folder="limited")
    fit = fit_of("limited")
    assert fit["predicted_cost_ratio"][1] > 1.1 and not Path("limited/step_test.csv").exists()
    assert fit["violation_share"]["predicted"] < 0.1 < fit["violation_share"]["logged"]


def test_a_poor_log_taken_again_with_its_step_test_is_ready():
    plant = Level(targets=(50, 50), historian=1.0, rows=1000)
    with pytest.raises(rlloop.UserError, match="does not show what OP does to PV"):
        learn(plant, folder="poor")
    header, *rows = csv.reader(Path("poor/step_test.csv").read_text().splitlines())
    times, offsets = np.array(rows, float).T
    assert header == ["time", "OP"] and np.array_equal(times, 10 * np.arange(len(rows))) and len(rows) <= 8640
    assert abs(offsets).max() <= 5 and fit_of("poor")["predicted_cost_ratio"] is None
    assert "What to log next" in Page("poor").text
    controller = learn(plant, *untuned(), offsets=offsets[:, None])
    low, _, high = fit_of()["predicted_cost_ratio"]  # over the logged controller's cost without the test
    assert low < ratio(plant, controller) < min(high, 1)


@pytest.mark.parametrize("room", [2.5, 4, 20])
def test_a_step_test_is_sized_to_keep_the_limits(room):
    plant = Level(targets=(50, 50))
    limits, rng = np.array([[50 - room], [50 + room]]), np.random.default_rng(0)
    offsets = step_test.design(log_of(plant), limits, np.array([100.0]), np.zeros(1), 0, rng)
    past = (abs(log_of(plant, offsets).obs[:, 0] - 50) > room).sum()
    assert 0.5 < abs(offsets).max() <= 5 and past <= 3 * (room < 3)  # with no test, it already comes to 2.4


def test_a_switch_is_tested_by_pulses_that_keep_its_dwell_time():
    log, free = log_of(HeatPump()), np.array([[-np.inf], [np.inf]])
    offsets = step_test.design(log, free, np.ones(1), np.ones(1), 4, np.random.default_rng(0))[:, 0]
    assert set(offsets) == {-1, 0, 1} and np.diff(np.flatnonzero(np.diff(offsets))).min() >= 4
    assert (offsets == 0).mean() > 0.7 and len(offsets) <= len(log.obs)


@pytest.mark.parametrize(
    ("plant", "previewed", "dither"),
    [(Heater(), [], 0), (HeatPump(), [], 0), (Batch(), [1], 2), (Level(dither=0.04), [], 4)],
)
def test_the_logged_controllers_preview_and_test_signal_are_found(plant, previewed, dither):
    found = fit_controller(log_of(plant), Roles(2, (1,)))
    assert found.previewed == previewed and abs(found.test_signal).max() == pytest.approx(dither, rel=0.05)


@pytest.mark.parametrize(("plant", "ramps"), [(Unstable(rows=600), True), (Level(rows=600), False)])
def test_a_nonlinear_plant_that_can_run_away_is_kept_to_the_logs_speeds(plant, ramps, monkeypatch):
    monkeypatch.setattr(Ensemble, "is_linear", lambda self: False)
    replays = []
    monkeypatch.setattr(
        appraisal.Replay, "logged", lambda self, own=appraisal.Replay.logged: replays.append(self) or own(self)
    )
    rates = learn(plant, *untuned()).config["planner"]["setpoint_rate"]
    assert bool(rates) == ramps and (not ramps or all(1 < rate < 3.5 for rate in rates[0]))
    torch.testing.assert_close(replays[0].logged().obs, replays[0].states[..., :2], atol=0.02, rtol=0)  # the log itself
    controller, obs = rlloop.load("run", overrides=["planner.setpoint_rate=[[0.2,0.4]]"]), plant.reset(seed=0)[0]
    for _ in range(15):
        obs = plant.step(controller.act([obs[0], 65], plant.u))[0]
    assert 53 < obs[0] < 59


def test_the_report_is_one_file_in_which_names_stay_text():
    names = ['<b id="x">T & é</b>', "{0} $SP$", "</svg><script>"]
    write_log(Heater(rows=600), "plain.csv")
    rows = list(csv.reader(Path("plain.csv").read_text().splitlines()[1:]))
    rows[200][1] = "bad"
    with open("log.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["t", *names], *rows])
    signals = {"time": "t", "outputs": names[:1], "setpoints": names[1:2], "actions": names[2:]}
    settings = {"dataset": "log.csv", "steps": 0, "signals": signals, "limits.high": [83], "hydra.run.dir": "run"}
    with pytest.warns(UserWarning, match="left out"):
        rlloop.learn(None, settings | {"planner.horizon": 14, "planner.moves": 12, "model.observer_speed": 1})
    page = Page()
    assert "script" not in page.tags and not re.search(r"https?:|src=|url\(|@import|\b(nan|inf)\b", page.source)
    wanted = (
        "Ready",
        f"{names[2]} to {names[0]}",
        f"{names[0]} is no number",
        "201",
        "Held-out",
        "at most 83",
        "travels",
    )
    assert (
        all(words in page.text for words in wanted) and f"{fit_of()['predicted_cost_ratio'][1]:.2f} times" in page.text
    )


@pytest.mark.parametrize("more", [["signals.setpoints=[]"], ["signals.setpoints=[]", "signals.reward=SP"]])
def test_a_model_alone_and_a_learned_reward_have_a_report_and_no_ratio(more):
    learn(Heater(rows=300), "model.method=least_squares", "planner.population=8", *untuned(), *more)
    assert (
        fit_of()["verdict"] == "ready" and fit_of()["predicted_cost_ratio"] is None and "Step responses" in Page().text
    )


def bonus(obs, action, next_obs):
    return 20 - (next_obs[:, 0] - obs[:, 1]).abs()


def test_costs_that_are_not_positive_are_judged_with_no_ratio():
    with pytest.raises(rlloop.UserError, match="a step more than the logged one"):
        learn(
            Heater(rows=300), "model.method=least_squares", *untuned(), "reward=test_verdict.bonus", "limits.move=0.01"
        )
    assert fit_of()["predicted_cost_ratio"] is None
