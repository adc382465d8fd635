import copy
from collections import Counter

import numpy as np
import pytest
import torch

from rlloop import ReplayBuffer, TransitionBatch, UserError


def add_step(buffer, episode, step, length, stream=0, terminates=False):
    last = step == length - 1
    flags = (last and terminates, last and not terminates)
    buffer.add([episode, step], [0], step, [episode, step + 1], *flags, stream=stream)


def test_textbook_program():
    buffer = TransitionBatch(capacity=100, state_dim=4, action_dim=2, device="cpu")
    buffer.add([1, 2, 3, 4], [0, 1], 1, [2, 3, 4, 5], False)
    buffer.add(np.ones(4), np.ones(2), np.float64(2), np.ones(4), 1.0)
    buffer.add(torch.ones(4, requires_grad=True), torch.ones(2), torch.tensor([3.0]), torch.ones(4), torch.tensor(0))
    assert (buffer.pointer, buffer.size, len(buffer)) == (3, 3, 3)
    assert buffer.rewards[:3, 0].tolist() == [1, 2, 3] and buffer.dones[:3, 0].tolist() == [0, 1, 0]
    torch.manual_seed(1)
    batch = buffer.sample(32)
    assert [tuple(x.shape) for x in batch] == [(32, 4), (32, 2), (32, 1), (32, 4), (32, 1)]
    assert {x.dtype for x in batch} == {torch.float32}
    torch.manual_seed(1)
    assert torch.equal(buffer.sample(32).rewards, batch.rewards)


def test_overwritten_rows_are_never_sampled():
    buffer = ReplayBuffer(10, 1, 1)
    with pytest.raises(UserError, match="empty"):
        buffer.sample(1)
    for i in range(12):
        buffer.add(i, 0, i, i + 1, False)
    assert set(buffer.sample(1000).states[:, 0].tolist()) == set(range(2, 12))


def test_truncation_never_sets_done():
    buffer = ReplayBuffer(4, 1, 1)
    buffer.add([0], [0], 0, [1], False, truncated=True)
    assert buffer.truncated[0] and not buffer.sample(4).dones.any()


def test_images_are_stored_as_bytes():
    buffer = ReplayBuffer(4, (3, 8, 8), 1, state_dtype=torch.uint8)
    image = np.full((3, 8, 8), 255, np.uint8)
    buffer.add(image, [0], 0, image, False)
    states = buffer.sample(2).states
    assert buffer.states.dtype == torch.uint8 and states.shape == (2, 3, 8, 8) and states.min() == 255.0
    with pytest.raises(UserError, match="whole numbers"):
        buffer.add(image / 300, [0], 0, image, False)


@pytest.mark.parametrize("column", range(5))
def test_a_wrong_shape_is_refused_and_changes_nothing(column):
    buffer = ReplayBuffer(1, 2, 2)
    buffer.add([1, 2], [3, 4], 5, [6, 7], False)
    row = [[0, 0], [0, 0], 0, [0, 0], False]
    row[column] = [0, 0, 0]
    with pytest.raises(UserError, match=("state", "action", "reward", "next_state", "done")[column]):
        buffer.add(*row)
    assert [x.flatten().tolist() for x in buffer.sample(1)] == [[1, 2], [3, 4], [5], [6, 7], [0]]


@pytest.mark.parametrize("seed", range(10))
def test_batched_adds_equal_single_ones(seed):
    rng = np.random.default_rng(seed)
    one, many = ReplayBuffer(7, 2, 1), ReplayBuffer(7, 2, 1)
    for count in rng.integers(1, 20, 6):
        states, flags = rng.normal(size=(count + 1, 2)), rng.random((2, count)) < 0.2
        columns = (states[:-1], rng.normal(size=(count, 1)), rng.normal(size=count), states[1:], *flags)
        many.add(*columns)
        for row in zip(*columns, strict=True):
            one.add(*row)
        assert (one.pointer, one.size) == (many.pointer, many.size)
        assert all(np.array_equal(a, b) for a, b in zip(one._views, many._views, strict=True))


@pytest.mark.parametrize("lengths", [[4], [3, 5]])
def test_windows_cross_neither_an_end_nor_the_write_head(lengths):
    buffer, stored = ReplayBuffer(7, 2, 1), []
    for i in range(30):
        stream = i % len(lengths)
        episode, step = divmod(i // len(lengths), lengths[stream])
        add_step(buffer, 100 * stream + episode, step, lengths[stream], stream)
        stored = [*stored, (100 * stream + episode, step)][-7:]
        windows = buffer.sample_windows(40, 3)
        for states, mask in zip(windows.states.tolist(), windows.mask[..., 0].tolist(), strict=True):
            wanted = [(states[0][0], states[0][1] + k) for k in range(3)]
            assert mask == [row in stored for row in wanted]
            assert [tuple(row) for row in states[: sum(mask)]] == wanted[: sum(mask)]
    starts = Counter(map(tuple, buffer.sample_windows(7000, 3).states[:, 0].tolist()))
    assert set(starts) == set(stored) and min(starts.values()) > 850


@pytest.mark.parametrize("announced", [True, False])
def test_a_reset_in_mid_episode_is_a_boundary_but_no_termination(announced):
    buffer = ReplayBuffer(10, 2, 1)
    for episode in range(2):
        for step in range(3):
            add_step(buffer, episode, step, 99)
        if announced:
            buffer.end_episode()
    windows = buffer.sample_windows(100, 4)
    assert (windows.states[..., 0] == windows.states[:, :1, 0]).all() and not buffer.dones.any()
    assert [(len(e.actions), e.truncated) for e in buffer.episodes()] == [(3, announced)] * 2


def test_whole_episodes_of_interleaved_envs():
    buffer = ReplayBuffer(20, 2, 1)
    for step in range(3):
        add_step(buffer, 0, step, 3, stream=0, terminates=True)
        add_step(buffer, 1, step, 9, stream=1)
    ended, going = buffer.episodes()
    assert ended.states.tolist() == [[0, 0], [0, 1], [0, 2], [0, 3]]
    assert ended.terminated and not (going.terminated or going.truncated)
    assert ended.discounted_return(0.5) == 0 + 0.5 * 1 + 0.25 * 2
    assert list(ReplayBuffer(3, 1, 1).episodes()) == []


def test_a_copy_stores_its_own_rows():
    original = ReplayBuffer(3, 1, 1)
    kernel = copy.deepcopy(original)
    kernel.add([5], [0], 0, [6], False)
    assert kernel.states[0] == 5 and original.states[0] == 0
