"""A bad number is never believed, and a real one is."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import TINY, stored
from ovens import SPACES, control, fit, live, resting

import rlloop
from experiments.oven import Oven, under_pi
from rlloop import UserError


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(under_pi(), tmp_path_factory.mktemp("oven") / "run").run_dir


@pytest.mark.parametrize("count", [1, 3, 5])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -9999, 1e30, 0, 60, 150, lambda true: true - 83])
def test_it_controls_through_bad_readings(run, bad, count):
    steps = list(range(40, 40 + count))
    heats, rejected, refused = control(rlloop.load(run), [83] * 60 + [55] * 30, dict.fromkeys(steps, bad))
    assert (rejected, refused) == (steps, []) and np.abs(heats[25:60] - 83).max() < 1 and abs(heats[-1] - 55) < 1


@pytest.mark.parametrize("bad", [np.nan, 0, lambda true: true - 80])
def test_past_the_limit_it_refuses_and_then_takes_the_sensor_back(run, bad):
    heats, rejected, refused = control(rlloop.load(run), [80] * 90, dict.fromkeys(range(40, 70), bad))
    assert rejected == list(range(40, 45)) and refused == list(range(45, 70)) and np.abs(heats[25:] - 80).max() < 1


def test_with_no_reading_allowed_to_be_missing_a_refusal_changes_nothing(run):
    tried, spared = (rlloop.load(run, overrides=["signals.max_missing=0"]) for _ in range(2))
    assert tried.act([60, 70], [40]) == spared.act([60, 70], [40])
    with pytest.raises(UserError, match="nan in PV"):
        tried.act([np.nan, 70])
    assert tried.act([60.1, 70]) == spared.act([60.1, 70])


def test_the_first_reading_cannot_be_missing_and_a_false_one_is_soon_corrected(run):
    heats, rejected, refused = control(rlloop.load(run), [60] * 30, {0: -9999, 1: np.nan, 2: 0})
    assert (rejected, refused) == ([], [0, 1]) and heats.max() < 70 and abs(heats[-1] - 60) < 1


@pytest.mark.parametrize("upset", [12, -12, -45, 50])
def test_a_real_upset_is_believed_on_its_fourth_reading(run, upset):
    heats, rejected, refused = control(rlloop.load(run), [70] * 80, upsets={40: upset})
    assert (rejected, refused) == ([40, 41, 42], []) and np.abs(heats[65:] - 70).max() < 1


def test_a_frozen_sensor_does_not_wind_the_power_up(run):
    frozen = {}
    readings = dict.fromkeys(range(30, 120), lambda true: frozen.setdefault("at", true))
    heats, _, refused = control(rlloop.load(run), [70] * 40 + [80] * 110, readings)
    assert heats.max() < 85 and refused[0] < 55 and refused[-1] == 119 and abs(heats[-1] - 80) < 1


@pytest.mark.slow
def test_clean_coarse_and_constant_readings_are_all_believed(run):
    targets = np.repeat([70, 55, 80, 50, 84], 40)
    for readings in ({}, dict.fromkeys(range(200), round), dict.fromkeys(range(200), 60.0)):
        assert control(rlloop.load(run), targets, readings)[1:] == ([], [])


def test_a_bad_set_point_or_read_back_gives_way_to_the_last_good_one(run):
    controller = rlloop.load(run, overrides=["limits.move=2"])
    with pytest.raises(UserError, match="no earlier action"):
        controller.act([80, 80], [-9999])
    last = controller.act([80, 80], [60])
    for target, read_back, names in (
        (-9999, last, ("SP",)),
        (80, [-9999], None),
        (80, [np.nan], None),
        (80, [-40], None),
    ):
        why = controller.decide([80, target], read_back)
        assert why.rejected == (names or ("previous_action",)) and abs(why.action - 60) < 2
    assert controller.act([80, 80], [20]) == pytest.approx(22, abs=0.01)  # an operator's move is believed


def test_a_stated_range_holds_exactly(run):
    controller = rlloop.load(run, overrides={"signals.ranges": {"PV": [0, 60.2], "SP": [50, 900]}})
    assert [controller.decide(obs).rejected for obs in ([60, 800], [60.3, 800], [60, 49])] == [(), ("PV",), ("SP",)]
    with pytest.raises(UserError, match=r"signals\.ranges has TC: use one of PV, SP, OP"):
        rlloop.load(run, overrides=["signals.ranges={TC:[0,1]}"])


def test_predict_judges_each_env_by_itself(run):
    controller, state = rlloop.load(run), None
    for reading in (60, 60.1, -9999):
        actions, state = controller.predict([[60, 60], [reading, 60]], state)
    assert actions == pytest.approx(40, abs=3)


def test_in_a_users_loop_no_bad_reading_is_stored(run):
    with rlloop.online(*SPACES, [f"resume={run}", "hydra.run.dir=rig"]) as agent:
        heats, _ = live(agent, resting(80), 60, {30: np.nan, 40: 0, 41: 0})
    states = stored("rig")["states"][999:, 0]
    assert agent.steps == len(states) == 55 and states.min() > 59 and np.abs(heats[25:] - 80).max() < 1


def test_training_and_evaluation_go_through_missing_readings():
    def make():
        def glitch(obs):
            return np.float32([{7: np.nan, 15: -9999}.get(env.unwrapped.steps, obs[0]), obs[1]])

        env = gym.wrappers.TransformObservation(gym.wrappers.TimeLimit(Oven(), 20), glitch, Oven.observation_space)
        return env

    controller = rlloop.learn(make, [*TINY, "signals.setpoints=[1]", "eval.episodes=1", "steps=40"])
    rows = stored(controller.run_dir)
    assert len(rows["states"]) == 32 and rows["states"].min() > 0 and rows["next_states"].min() > 0


def test_without_signals_a_sentinel_in_an_unbounded_column_is_refused():
    controller = rlloop.learn("toys:Point-v0", TINY)
    controller.act([40, 0])
    with pytest.raises(UserError, match="-9999 in column 1, far outside"):
        controller.act([0, -9999])


def heading_log():
    rng, heading, speed, rows = np.random.default_rng(0), 350.0, 0.0, []
    for target in np.repeat(rng.uniform(0, 360, 30), 40):
        reading = (heading + rng.normal(0, 0.1)) % 360
        rudder = np.clip(50 + 0.6 * ((target - reading + 180) % 360 - 180), 0, 100)
        rows.append([len(rows), reading, target, rudder])
        speed += 0.5 * (0.3 * (rudder - 50) - speed)
        heading += speed
    return rows


def test_a_reading_that_wraps_goes_the_short_way_round_or_is_refused_with_advice():
    with pytest.raises(UserError, match=r"signals.periods=\{PV:360\}"):
        fit(heading_log(), "plain", "limits.high=null")
    with pytest.raises(UserError, match=r"do not work on a column of signals\.periods"):
        fit(heading_log(), "limited", "signals.periods={PV:360}")
    controller = fit(heading_log(), "run", "limits.high=null", "signals.periods={PV:360}", "planner.horizon=12")
    for start in range(5, 360, 50):
        heading, speed, rudder, path = start - 15.0, 0.0, [50], []
        controller.reset()
        for _ in range(25):
            why = controller.decide([heading % 360, (start + 5) % 360], rudder)
            rudder, speed = why.action, speed + 0.5 * (0.3 * (why.action[0] - 50) - speed)
            assert not why.rejected and why.forecast[0, 0] == pytest.approx(heading % 360 + speed, abs=1)
            path.append(heading := heading + speed)
        assert start - 16 < min(path) and max(path) < start + 8 and abs(heading - start - 5) < 1
