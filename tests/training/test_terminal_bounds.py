import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import make_parts

from rlloop import ReplayBuffer
from rlloop.build.training import build_learners
from rlloop.data.sampler import Uniform


def walks(ends, seed, rows=3000):
    """Random walks. The last column echoes the first, as a velocity does a fall."""
    rng, buffer, state = np.random.default_rng(seed), ReplayBuffer(rows, 3, 1), np.zeros(3)
    for _ in range(rows):
        after = state + rng.normal(0, 0.2, 3)
        after[2] = after[0] + rng.normal(0, 0.05)
        buffer.add(state, [0], 1, after, ended := bool(ends(after, rng)))
        state = np.zeros(3) if ended else after
    return buffer


def fitted(buffer, observed=True):
    parts = make_parts(states=3, action_space=spaces.Box(-1, 1, (1,)))
    learner, _ = build_learners(parts)
    learner.observe(Uniform(buffer) if observed else Uniform(buffer).newest(60))
    learner.update(Uniform(buffer), torch.Generator().manual_seed(0), 1)
    return parts.model, learner


def box(state, rng):
    return abs(state[0]) > 1 or state[1] < -0.7


@pytest.mark.parametrize("observed", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_thresholds_are_found_in_their_own_columns_alone(seed, observed):
    buffer = walks(box, seed)
    model, _ = fitted(buffer, observed)
    assert model.terminal_bounds.tolist() == [
        pytest.approx([-1, -0.7, -np.inf], abs=0.02),
        pytest.approx([1, np.inf, np.inf], abs=0.02),
    ]
    assert not model.out_of_bounds(buffer.next_states[buffer.dones[:, 0] == 0]).any()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ends", [lambda _, rng: rng.random() < 0.05, lambda x, _: abs(x[0] + x[1]) > 1])
def test_ends_by_chance_or_by_another_rule_give_none(ends, seed):
    assert fitted(walks(ends, seed))[0].terminal_bounds.isinf().all()


def test_a_threshold_gives_way_to_a_step_that_went_on_past_it():
    model, learner = fitted(buffer := walks(box, 0))
    buffer.add([0, 0, 0], [0], 1, [0, -5, 0], False)
    learner.observe(Uniform(buffer).newest(1))
    learner.update(Uniform(buffer), torch.Generator().manual_seed(0), 1)
    assert model.terminal_bounds[0, 1] == -np.inf


def test_a_step_past_a_threshold_ends_before_the_head_has_learned_anything():
    model, _ = fitted(walks(box, 0))
    z = torch.tensor([[0.0, 0, 0], [3, 0, 0], [0, -3, 0], [0, 3, 0]]).expand(model.members, -1, -1)
    assert model.step(z, torch.zeros(model.members, 4, 1)).terminated[0].tolist() == [0, 1, 1, 0]


def test_an_inherited_threshold_gives_way_before_any_episode_has_ended():
    buffer = ReplayBuffer(10, 3, 1)
    buffer.add([0, 0, 0], [0], 1, [2, -2, 0], False)
    model, learner = fitted(buffer)
    model.terminal_bounds.copy_(torch.tensor([[-1.0] * 3, [1.0] * 3]))
    learner.update(Uniform(buffer), torch.Generator().manual_seed(0), 1)
    assert model.terminal_bounds.tolist() == [[-1, -np.inf, -1], [np.inf, 1, 1]]
