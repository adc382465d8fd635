"""The prediction-error method's parts, against finite differences and known plants."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from rlloop.data.roles import Roles
from rlloop.identification import stages
from rlloop.identification.identified import Identified
from rlloop.identification.linear_structure import best_linear, least_squares
from rlloop.identification.prediction_error import Criterion
from rlloop.identification.predictor import Record
from rlloop.identification.step_figures import step_figures
from rlloop.models.history import Layout
from rlloop.models.nominal import NARX


def record_of(y, u):
    y, u = (torch.tensor(x).view(len(x), -1) for x in (y, u))
    return Record(y, u, torch.ones_like(y, dtype=torch.bool), torch.arange(len(y)))


def random_network(cubic):
    rng = np.random.default_rng(0)
    record = record_of(rng.normal(size=(400, 2)), rng.normal(size=(400, 2)))
    spans = {(0, 0): range(2), (0, 1): range(1, 3), (1, 0): range(3, 4), (1, 1): range(1)}
    base = least_squares(record, record.ages >= 0, 3, spans)
    network = stages._with_network(base, record, stages.Shape(3, False, cubic), torch.Generator().manual_seed(0))
    noise = torch.tensor(rng.normal(0, 0.03, len(network.flat())))
    return network.moved(network.flat() + noise), record._replace(measured=torch.tensor(rng.random((400, 2)) < 0.7))


@pytest.mark.parametrize("cubic", [False, True])
@pytest.mark.parametrize("simulates", [False, True])
def test_the_normal_equations_match_finite_differences(cubic, simulates):
    predictor, record = random_network(cubic)
    windows, flat = Criterion(4, 12, simulates).windows(predictor, record, record.ages % 50 > 9), predictor.flat()

    def errors(flat):
        return (predictor.moved(flat).errors(windows) * windows.weights).flatten()

    jacobian = (
        torch.stack([errors(flat + step) - errors(flat - step) for step in 1e-6 * torch.eye(len(flat)).double()], 1)
        / 2e-6
    )
    curvature, gradient = predictor.normal_equations(windows)
    torch.testing.assert_close(curvature, jacobian.T @ jacobian, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(gradient, jacobian.T @ errors(flat), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("length", [1, 2, 33, 150])
def test_the_scan_equals_the_loop(length, monkeypatch):
    rng = np.random.default_rng(length)
    record = record_of(rng.normal(size=(300, 2)), rng.normal(size=(300, 1)))._replace(ages=torch.arange(300) % 170)
    model = least_squares(record, record.ages >= 0, 2, {(0, 0): range(2), (0, 1): range(1, 3)})
    model = model.moved(model.flat() + torch.tensor(rng.normal(0, 0.03, len(model.flat()))))
    windows, found = model.windows(record, torch.tensor([3, 100, 175]), record.ages >= 0, 0, length), []
    for most in (10**6, 0):
        monkeypatch.setattr("rlloop.identification.predictor._SCANNED", most)
        found.append((model.errors(windows) * windows.weights, *model.normal_equations(windows)))
    torch.testing.assert_close(*found)


def test_the_model_that_plans_is_the_one_that_was_fitted():
    """Two outputs around a set-point, a disturbance and an action, each in its own units."""
    predictor, record = random_network(False)
    centre, scale = torch.tensor([[50, -3, 7, 0.2], [10, 0.1, 2, 0.5]]).double()
    layout = Layout(Roles(4, (1,), (3,)), 1, 4, True)
    narx = NARX(layout, torch.zeros(4))
    Identified(predictor, centre, scale, torch.ones(2)).install(narx, record)
    table, rows = torch.cat(record[:2], 1) * scale + centre, torch.arange(5, 300)
    obs = torch.column_stack([table[:, 0], torch.randn(400), table[:, 1:3]])
    lags = rows[:, None] - torch.arange(4)
    z = torch.cat([obs[lags].flatten(1), table[lags[:, 1:], 3], torch.zeros(len(rows), 8)], 1).float()
    errors = predictor.errors(predictor.windows(record, rows, record.ages >= 0, 0, 1))[0]
    expected = (record.outputs[rows + 1] - errors - record.outputs[rows]).float()
    torch.testing.assert_close(
        narx(z, table[rows, 3:].float())[:, [0, 2]] / scale[:2].float(), expected, atol=1e-3, rtol=0
    )
    far = (
        narx(z * 1e3, torch.zeros(len(z), 1))
        - (torch.cat([z * 1e3, 0 * z[:, :1]], 1) - narx.centre) @ narx.linear().float()
    )
    assert far.abs().max() < 100  # the hidden layer's part is bounded


@pytest.mark.parametrize(("pole", "delay"), [(0.9, 0), (0.9, 195), (1.0, 4), (1.04, 1)])
def test_a_closed_loop_gives_the_pole_the_dead_time_and_the_gain(pole, delay):
    rng, level, u, y = np.random.default_rng(1), 0.0, [0.0] * delay, []
    drift = lfilter([1], [1, -0.97], rng.normal(0, 0.003, 3000))
    for goal, load in zip(np.repeat(rng.normal(size=100), 30), drift, strict=True):
        y.append(level + rng.normal(0, 0.02))
        u.append(goal - (0.3 if delay > 9 else 1.2) * y[-1])
        level = pole * level + 0.1 * u[-1 - delay] + load
    record = record_of(np.array(y), np.array(u[delay:]))
    linear = best_linear(record, criterion := stages.one_step(record), 200)
    own = step_figures(linear, criterion.windows(linear.predictor, record, record.ages >= 0), torch.Generator())[0, 0]
    assert own["dead_time"][1] == delay and len(linear.predictor.flat()) < 9
    assert 1 + linear.predictor.linear[0, 0] == pytest.approx(pole, abs=0.004)
    if pole < 1:
        assert own["gain"][1] == pytest.approx(1, abs=0.05) and 0 < own["gain"][2] - own["gain"][0] < 0.12
        assert own["time_constant"][1] == pytest.approx(9.5, abs=0.5)
    else:
        assert own["gain"] is None and ("ramp_rate" in own) == (pole == 1)
    assert pole != 1 or own["ramp_rate"] == pytest.approx([0.1] * 3, rel=0.03)


def test_the_mean_of_networks_gives_their_mean_step():
    one, record = random_network(False)
    other = replace(one, hidden=-2 * one.hidden, linear=one.linear / 2)
    windows = Criterion(0, 1).windows(one, record, record.ages >= 0)
    torch.testing.assert_close(
        stages._mean([one, other]).errors(windows), (one.errors(windows) + other.errors(windows)) / 2
    )
