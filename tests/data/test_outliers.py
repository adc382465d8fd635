"""What is no measurement is left out of a log, and a log that shows nothing is refused."""

import numpy as np
import pytest
from ovens import control, fit

from experiments.oven import Oven, under_pi
from rlloop import UserError
from rlloop.data import outliers
from rlloop.data.signals import Signals
from rlloop.data.tables import Table
from rlloop.identification.excitation import shortcoming

SIGNALS = Signals(["PV"], ["SP"], [], ["OP"], "time", None, None, None)
FAULTS = {
    "spike": (1, 300, 301, 850),
    "small spike": (1, 310, 312, 20),
    "sentinels": (1, 300, 340, -9999),
    "zeros": (1, 500, 530, 0),
    "action": (3, 300, 301, -9999),
    "set-point": (2, 300, 303, 65535),
    "frozen": (1, 301, 500, None),
}


def read(rows):
    np.savetxt("log.csv", rows, "%.2f", ",", header="time,PV,SP,OP", comments="")
    return Table(["log.csv"], SIGNALS).log


def with_fault(name, seed=0):
    rows, (column, start, end, value) = under_pi(seed=seed), FAULTS[name]
    rows[start:end, column] = rows[start - 1, column] if value is None else value
    return rows


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_left_out_and_its_rows_are_named(fault, seed):
    (column, start, end, _), log = FAULTS[fault], read(with_fault(fault, seed))
    assert [(one["column"], one["rows"]) for one in log.left_out] == [
        (("PV", "SP", "OP")[column - 1], [start + 1, end])
    ]
    assert log.measured.sum() == 1000 - (end - start) and 0 <= log.actions.min() < log.actions.max() <= 100


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:dataset=")
def test_a_log_with_faults_controls_as_a_clean_one_does():
    rows, targets = with_fault("frozen"), np.repeat([70, 55, 80], 40)
    rows[700, 1], rows[800, 3] = 850, -9999
    clean, faulty = (
        np.abs(control(fit(x, name), targets)[0] - targets).mean() for x, name in ((under_pi(), "a"), (rows, "b"))
    )
    assert faulty < 1.05 * clean < 2.1


@pytest.mark.parametrize("seed", range(3))
def test_coarse_compressed_and_upset_readings_are_all_kept(seed):
    rows = under_pi(seed=seed)
    coarse, compressed, upset = rows.copy(), rows.copy(), rows.copy()
    coarse[:, 1] = 2 * np.round(rows[:, 1] / 2)
    for i in range(1, len(rows)):
        compressed[i, 1] = rows[i, 1] if abs(rows[i, 1] - compressed[i - 1, 1]) > 1 else compressed[i - 1, 1]
    upset[400:, 1] += 12 * 0.9 ** np.arange(600)
    assert [read(x).left_out for x in (rows, coarse, compressed, upset)] == [[]] * 4


def test_a_table_whose_actions_are_a_row_late_is_refused():
    push, level = np.random.default_rng(0).uniform(0, 100, 400), [50.0]
    for action in push[:-1]:
        level.append(0.9 * level[-1] + 0.1 * action)
    with pytest.raises(UserError, match="a row late"):
        read(np.c_[range(400), level, np.full(400, 50), np.roll(push, 1)])


def tank(seed, targets=(50, 50), dither=0.0, historian=0.0):
    """An integrator with a wandering inflow, under PI. A historian adds noise that the controller never saw."""
    rng, level, inflow, integral, pipe, rows = np.random.default_rng(seed), 50.0, 0.0, 50.0, [50.0] * 2, []
    for target, offset in zip(
        np.repeat(rng.uniform(*targets, 40), 50), np.repeat(rng.choice([-1, 1], 400), 5), strict=True
    ):
        reading, inflow = level + rng.normal(0, 0.2), 0.99 * inflow + rng.normal()
        integral += 0.2 * (reading - target)
        pipe.append(np.clip(integral + 4 * (reading - target) + dither * offset, 0, 100))
        rows.append([len(rows), reading + rng.normal(0, historian), target, pipe[-1]])
        level += 0.04 * (50 + inflow - pipe.pop(0))
    return rows


@pytest.mark.parametrize("seed", range(3))
def test_a_log_must_show_what_the_actions_do(seed):
    poor = (tank(seed), tank(seed, historian=0.2), under_pi(1000, Oven((60, 60)), seed))
    ample = (tank(seed, (40, 60)), tank(seed, (40, 60), historian=0.2), tank(seed, dither=5), under_pi(160, seed=seed))
    assert all("does not show what OP does to PV" in shortcoming(read(rows), SIGNALS, 1) for rows in poor)
    assert [shortcoming(read(rows), SIGNALS, 1) for rows in ample] == [None] * 4


@pytest.mark.parametrize("seed", range(6))
def test_a_multisine_in_open_loop_is_no_feedback_and_an_overflow_is_no_frozen_sensor(seed):
    rng, time, level = np.random.default_rng(seed), np.arange(900), [50.0]
    valve = 50 + 6 * np.sin(np.linspace(0.01, 0.12, 20) * time[:, None] + rng.uniform(0, 7, 20)).sum(1)
    for opening in valve[:-1]:
        level.append(level[-1] + 0.1 * (opening - level[-1]))
    reading = np.minimum(level + rng.normal(0, 0.02, 900), np.quantile(level, 0.9))
    log = read(np.c_[10 * time, reading, np.full(900, 50), valve])
    assert not log.left_out and shortcoming(log, SIGNALS, 1) is None


@pytest.mark.parametrize("seed", range(8))
def test_a_loop_that_crosses_its_range_in_a_step_does_not_wrap(seed):
    rng, flow, rows = np.random.default_rng(seed), 50.0, []
    for target in np.repeat(rng.uniform(20, 80, 100), 30):
        rows.append([flow + rng.normal(), target, target + rng.normal()])
        flow += 0.75 * (rows[-1][2] - flow)
    assert not outliers.screen(np.array(rows), np.ones(len(rows) - 1, bool), SIGNALS).any()
