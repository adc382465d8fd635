"""Logs with a long dead time, a slow analyser or a curve, from the file to the controller and its exports."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from helpers import call, refusal, slow, untuned
from test_deploy import in_c

import rlloop
from experiments.process import SUITE, Analyser, Heater, LongPipe, operate, write_log
from rlloop.deploy import __main__ as deploy


class Lab(Analyser):
    """Measured at uneven times."""

    def read(self):
        return Heater.read(self) + np.array([np.nan if self.t and self.rng.random() > 0.1 else 0, 0])


PLANTS = SUITE | {"Lab": Lab(rows=4000), "LongPipe": LongPipe(rows=3600)}


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    @cache
    def fitted(name):
        root = tmp_path_factory.mktemp(name)
        write_log(PLANTS[name], root / "log.csv", 3)
        settings = [f"dataset={root}/log.csv", "steps=0", f"hydra.run.dir={root}/run", *PLANTS[name].settings()]
        settings += {"LongPipe": untuned(82), "Neutraliser": untuned(13, 1)}.get(name, untuned())
        return rlloop.learn(None, settings + ["signals.max_missing=12"] * (name == "Lab")).run_dir

    return fitted


def played(plant, controller, seeds=range(1)):
    return operate(plant, lambda: controller.reset() or controller.act, seeds)


def compare(name, run, most, seeds=range(2)):
    plant = PLANTS[name]
    cost, violations = played(plant, rlloop.load(run), seeds)
    baseline = operate(plant, lambda: plant.baseline(plant.gains), seeds)
    assert cost < most * baseline[0] and violations <= baseline[1]
    return json.loads((run / "fit.json").read_text())


@pytest.mark.slow
def test_a_long_dead_time_is_found_and_controlled(run_of):
    fit = compare("LongPipe", run_of("LongPipe"), 1, range(1))
    own = fit["step_responses"]["PV"]["OP"]
    assert own["gain"] == pytest.approx([1] * 3, abs=0.08) and own["dead_time"] == pytest.approx([700] * 3, abs=21)
    assert own["time_constant"][0] < own["time_constant"][1] < own["time_constant"][2] < 170
    assert fit["hidden_units"] == 0


@pytest.mark.parametrize("name", ["Analyser", slow("Lab")])
def test_an_output_that_is_seldom_measured_is_controlled(name, run_of):
    assert compare(name, run_of(name), 1)["rows_dropped"] < 20


def test_the_exports_predict_between_readings_too(run_of):
    check_backends("Analyser", run_of("Analyser"))
    check_cost_in_c(PLANTS["Analyser"], run_of("Analyser"))


def test_a_titration_curve_gets_a_hidden_layer(run_of):
    assert compare("Neutraliser", run_of("Neutraliser"), 1.0)["hidden_units"] > 0  # a linear model costs about 10
    check_backends("Neutraliser", run_of("Neutraliser"))


def test_missing_readings_are_counted_in_measuring_intervals(run_of):
    controller = rlloop.load(run_of("Analyser"))
    controller.act([60, 60], [40])
    whys = [controller.decide([np.nan, 60]) for _ in range(20)]
    assert [why.rejected for why in whys] == [()] * 19 + [("PV",)] and np.isfinite(whys[-1].surprise)
    assert controller.decide([-9999, 60]).rejected == ("PV",) and controller.decide([60.1, 60]).rejected == ()
    assert all(abs(controller.act([np.nan, 60])[0] - 40) < 3 for _ in range(119))
    with pytest.raises(rlloop.UserError, match="max_missing=5"):
        controller.act([np.nan, 60])


def test_a_forecast_filters_its_past(run_of):
    plant, controller = PLANTS["Analyser"], rlloop.load(run_of("Analyser"))
    actions = [[40]] * 20 + [[60]] * 39
    readings = [plant.reset(seed=0)[0], *(plant.step(action)[0] for action in actions)]
    future = controller.imagine(readings[-1], [[60]] * 10, (readings[:-1], actions)).observations[0, :, 0]
    real = [plant.step([60]) and plant.y[0] for _ in range(10)]
    assert np.isnan(readings[-1][0]) and real[0] > readings[40][0] + 3 and future == pytest.approx(real, abs=1.5)


def check_backends(name, run):
    """The kernel and C agree with the reference."""
    plant = PLANTS[name]
    obs, moves = plant.reset(seed=0)[0], np.linspace(0.9, 1.1, 30)[:, None] * plant.u
    fused, plain = (
        rlloop.load(run, overrides={"backend": backend}).imagine(obs, moves, ([obs] * 3, moves[:3])).observations
        for backend in ("fused", "torch")
    )
    np.testing.assert_allclose(fused, plain, atol=2e-3)
    call(deploy, f"run={run}", "out=out", "format=c")  # which compares its decisions with Python's


def check_cost_in_c(plant, run, seeds=range(1)):
    act, size = in_c("out"), json.loads(Path("out/controller.json").read_text())["state_size"]

    def start():
        state = [np.zeros(size)]

        def control(obs, last):
            action, state[0] = act(obs, last, state[0])
            return action

        return control

    assert operate(plant, start, seeds)[0] == pytest.approx(played(plant, rlloop.load(run), seeds)[0], rel=0.05)


@pytest.mark.parametrize(
    ("setting", "named"), [("model.history=4", "model.history"), ("signals.periods={PV:360}", "periods")]
)
def test_a_slow_output_names_what_it_does_not_work_with(setting, named):
    write_log(Analyser(), "log.csv")
    message = refusal("dataset=log.csv", "steps=0", setting, *Analyser().settings())
    assert "as PV is" in message and named in message


def test_a_loop_says_when_the_plant_has_changed_and_follows_it_and_a_restart_keeps_that():
    write_log(Heater(rows=1000), "log.csv")
    plant, settings = Heater(length=10**6), ["dataset=log.csv", "hydra.run.dir=run", *Heater().settings(), *untuned()]

    def gain(agent):
        ends = (
            agent.imagine([60, 60], [[u]] * 150, ([[60, 60]] * 9, [[30]] * 9)).observations[0, -1, 0] for u in (30, 40)
        )
        return -(next(ends) - next(ends)) / 10

    with rlloop.online(plant.observation_space, plant.action_space, settings) as agent:
        before, obs, alarms = gain(agent), plant.reset(seed=0)[0], []
        for step in range(400):
            plant.gain, why = 1.6 if step >= 70 else 1, agent.decide(obs, plant.u)
            agent.record(obs, why.action, None, obs := plant.step(why.action)[0])
            agent.update()
            alarms.append(why.mismatched)
        after, errors = gain(agent), agent._parts.model.errors[9, 0]
    assert not any(alarms[:70]) and ("PV",) in alarms[70:130] and not any(alarms[-50:])
    assert before == pytest.approx(1, abs=0.1) and after == pytest.approx(1.6, abs=0.2) and errors < 1
    with rlloop.online(plant.observation_space, plant.action_space, settings) as agent:
        assert gain(agent) == pytest.approx(after, abs=1e-3)


def test_a_run_that_stopped_before_its_first_save_is_identified_again():
    write_log(Heater(rows=160, hold=40), "log.csv", 1)
    settings = ["dataset=log.csv", "steps=0", "hydra.run.dir=run", *Heater().settings(), *untuned()[1:]]
    first = rlloop.learn(None, settings)
    Path("run").rename("whole")
    Path("run").mkdir()
    Path("whole/config.yaml").rename("run/config.yaml")
    with pytest.warns(UserWarning, match="starts again"):
        again = rlloop.learn(None, settings)
    assert again.config == first.config and again.act([60, 70]) == first.act([60, 70])
    given = ["model.method=prediction_error", "model.history=1"]
    assert "needs a model.history" in refusal("dataset=log.csv", "steps=0", *given, *Heater().settings())


@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
def test_a_short_log_gives_a_stable_filter_and_margins_near_its_noise(seed):
    write_log(Heater(rows=160, hold=40), "log.csv", seed)
    controller = rlloop.learn(None, ["dataset=log.csv", "steps=0", f"seed={seed}", *Heater().settings(), *untuned()])
    assert controller._parts.model.errors[0, 0] < 0.5


def test_a_pole_that_a_zero_nearly_cancels_does_not_widen_the_intervals(tmp_path):
    write_log(SUITE["Heater"], tmp_path / "log.csv", 302)  # this log of two lags is fitted with three
    settings = [f"dataset={tmp_path}/log.csv", "steps=0", "seed=302", f"hydra.run.dir={tmp_path}/run"]
    run = rlloop.learn(None, settings + SUITE["Heater"].settings() + untuned()).run_dir
    own = json.loads((run / "fit.json").read_text())["step_responses"]["PV"]["OP"]
    assert 0.95 < own["gain"][0] < 1 < own["gain"][2] < 1.05
    assert own["time_constant"][::2] == pytest.approx([own["time_constant"][1]] * 2, rel=0.1)
