from itertools import pairwise

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import ACTIONS, make_parts

from rlloop import ReplayBuffer
from rlloop.build.training import build_learners
from rlloop.data.sampler import Uniform
from rlloop.support.state import restore, snapshot

ROWS = 600


def forces(count):
    rng = np.random.default_rng(0)
    return rng.uniform(-1, 1, (ROWS + 1, count)) * (rng.random((ROWS + 1, count)) < 0.1)


def observe(extra, *overrides):
    """One smooth column, then `extra`. Gives the learner, its buffer, and each normalised column's deviation."""
    states = np.column_stack([np.sin(np.arange(ROWS + 1) / 5), extra]).astype(np.float32)
    buffer = ReplayBuffer(ROWS, states.shape[1], 1)
    for state, after in pairwise(states):
        buffer.add(state, [0.0], 1.0, after, False)
    parts = make_parts(*overrides, states=states.shape[1], action_space=spaces.Box(-1, 1, (1,)))
    learner, _ = build_learners(parts)
    for rows in torch.arange(ROWS).split(200):
        learner.observe(Uniform(buffer, rows))
    return learner, buffer, parts.model.normalise(torch.from_numpy(states[:-1])).std(0)


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
def test_many_spiky_columns_are_quiet_in_any_units(unit):
    *_, spread = observe(unit * (forces(12) + 3), ACTIONS)
    assert spread[0] == pytest.approx(1, abs=0.01)
    assert ((spread[1:] > 0.005) & (spread[1:] < 0.02)).all()


@pytest.mark.parametrize(
    "extra",
    [
        forces(11),
        np.eye(16)[np.random.default_rng(0).integers(16, size=ROWS + 1)] * 2.5,
        np.random.default_rng(0).normal(size=(ROWS + 1, 16)),
        np.random.default_rng(0).normal(size=(13, 16)).repeat(50, 0)[: ROWS + 1],
    ],
    ids=["a few forces", "one-hots", "noisy readings", "goals that are held"],
)
def test_other_columns_keep_their_voice(extra):
    np.testing.assert_allclose(observe(extra, ACTIONS)[2], 1, atol=0.01)


def test_a_value_of_states_hears_every_column():
    np.testing.assert_allclose(observe(forces(12))[2], 1, atol=0.01)


def test_spiky_outputs_teach_less_and_a_restored_learner_knows_which():
    learner, buffer, _ = observe(forces(12), ACTIONS)
    other, *_ = observe(np.zeros((ROWS + 1, 12)), ACTIONS)
    restore(other.tensors(), snapshot(learner.tensors()))
    # The outputs are the changes, two rewards, the end, then the deviations of the first two groups.
    quiet = [*range(1, 13), *range(17, 29)]
    assert (other.tensors()["spikes.loss_weights"][:, 0] < 1).nonzero()[:, 0].tolist() == quiet
    learner.update(Uniform(buffer), torch.Generator().manual_seed(0), 1)
    pull = learner._model.net.split(learner._optimiser.grad)[-1][1].abs().mean(0)[:, 0]
    assert pull[17:29].max() < 0.2 * pull[16]
