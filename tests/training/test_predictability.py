import numpy as np
import pytest
import torch
from helpers import make_parts

from rlloop.training.predictability import Predictability


def weighed(erratic, unit=1.0, continuous=True):
    """One column that the model predicts, and then some that it does not. Gives each one's normalised deviation."""
    model, rng = make_parts(states=1 + erratic).model, torch.Generator().manual_seed(0)
    predictability = Predictability(model, torch.tensor([True] + [continuous] * erratic))
    for _ in range(300):
        real = unit * (torch.randn(50, 1 + erratic, generator=rng) + 3)
        model.inputs.update(real)
        predicted = torch.cat([real[:, :1], torch.full_like(real[:, 1:], 3 * unit)], 1)
        predictability.measure(predicted, real, torch.ones(50, 1, dtype=torch.bool))
        predictability.reweigh()
    return predictability, model.inputs.std * model.inputs.inverse


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
def test_many_erratic_columns_count_for_little_in_any_units(unit):
    predictability, spread = weighed(40, unit)
    assert spread[0] == pytest.approx(1, abs=0.01) and spread[1:].max() < 0.06
    # The outputs are the changes, two rewards, the end, and then the deviations.
    assert (predictability.loss_weights[:, 0] < 0.5).nonzero()[:, 0].tolist() == [*range(1, 41), *range(45, 85)]
    assert predictability.error < 0.35


@pytest.mark.parametrize(("erratic", "continuous"), [(2, True), (40, False)], ids=["noisy readings", "one-hots"])
def test_other_columns_keep_their_weight_and_count_as_error(erratic, continuous):
    predictability, spread = weighed(erratic, continuous=continuous)
    np.testing.assert_allclose(spread, 1, atol=0.01)
    assert predictability.error > 0.8


def measured(unexplained, constants=0):
    """After rounds in which the model misses these shares of the columns' variances."""
    model, rng = make_parts(states=len(unexplained) + constants).model, torch.Generator().manual_seed(0)
    predictability = Predictability(model, torch.ones(model.state_size, dtype=torch.bool))
    for _ in range(200):
        real = torch.randn(200, len(unexplained), generator=rng)
        predicted = real + torch.tensor(unexplained).sqrt() * torch.randn(real.shape, generator=rng)
        real, predicted = (torch.nn.functional.pad(x, (0, constants), value=0.3) for x in (real, predicted))
        model.inputs.update(real)
        predictability.measure(predicted, real, torch.ones(200, 1, dtype=torch.bool))
        predictability.reweigh()
    return predictability.error, model.inputs.std * model.inputs.inverse


def test_columns_of_noise_do_not_hide_those_that_are_only_hard_to_predict():
    _, spread = measured([0.01, 0.3, 0.6, 0.6] + [2.0] * 50)
    np.testing.assert_allclose(spread[:4], 1, atol=0.01)
    assert spread[4:].max() < 0.01


@pytest.mark.parametrize("constants", [0, 24])
def test_constant_columns_do_not_make_a_model_look_better(constants):
    assert measured([0.09] * 4, constants)[0] == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize(("erratic", "recovers"), [(6, True), (40, False)])
def test_a_column_that_becomes_predictable_is_not_scaled_up_a_hundredfold(erratic, recovers):
    """A fallen robot's contact forces are steady."""
    predictability, spread = weighed(erratic)
    assert spread[1] < 0.3
    for _ in range(200):
        real = torch.randn(50, 1 + erratic) + 3
        predictability.measure(real, real, torch.ones(50, 1, dtype=torch.bool))
        predictability.reweigh()
    assert predictability.loss_weights[1, 0] == pytest.approx(1 if recovers else float(spread[1]), rel=0.05)


def test_one_wild_prediction_is_soon_forgotten():
    predictability, real, known = weighed(0)[0], torch.randn(50, 1), torch.ones(50, 1, dtype=torch.bool)
    for error in [1e15] + [0] * 150:
        predictability.measure(real + error, real, known)
    assert predictability.error < 0.1
