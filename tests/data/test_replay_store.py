from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import columns
from hypothesis import given, settings
from hypothesis import strategies as st

from rlloop import ReplayBuffer, UserError
from rlloop.data import append_log
from rlloop.data.replay_store import ReplayStore

EVENTS = st.tuples(st.sampled_from(["step"] * 6 + ["end", "cut", "abandon", "save", "reopen"]), st.integers(0, 2))


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(append_log, "_FILE_BYTES", 7 * 36)
    monkeypatch.setattr(append_log, "_CHUNK_BYTES", 3 * 36)


def filled(count, capacity=100):
    buffer, states = ReplayBuffer(capacity, 2, 1), np.arange(2 * count + 2).reshape(-1, 2)
    buffer.add(states[:-1], np.ones(count), np.ones(count), states[1:], False)
    return buffer


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(EVENTS, max_size=60), st.integers(1, 25))
def test_any_history_of_rows_and_saves_reads_back_the_same(tmp_path_factory, events, capacity):
    folder = tmp_path_factory.mktemp("run")
    log = ReplayStore(folder, buffer := ReplayBuffer(capacity, 2, 1))
    for n, (event, stream) in enumerate([*events, ("reopen", 0)]):
        if event in ("step", "end", "cut"):
            buffer.add([n, stream], [n], n, [n + 1, stream], event == "end", event == "cut", stream=stream)
        elif event == "abandon":
            buffer.end_episode(stream)
        else:
            log.prune(state := log.save())
        if event == "reopen":
            log.close()
            log = ReplayStore(folder, again := ReplayBuffer(capacity, 2, 1))
            log.load(state)
            torch.testing.assert_close(columns(again), columns(buffer), rtol=0, atol=0)
            assert (again.pointer, again._tails) == (buffer.pointer, buffer._tails)
            buffer = again
    assert len(list(folder.glob("rows/*"))) <= capacity // 7 + 2


def test_a_save_leaves_old_rows_alone():
    log = ReplayStore(Path(), buffer := filled(20))
    log.save()
    Path("rows/000000000000.bin").write_bytes(b"untouched")
    buffer.add([0, 0], [0], 0, [0, 0], False)
    log.save()
    assert Path("rows/000000000000.bin").read_bytes() == b"untouched"


@pytest.mark.parametrize("harm", [lambda b: b[:-1], lambda b: b"\0" * len(b), lambda b: b[:9] + b"\1" + b[10:]])
def test_a_damaged_file_is_named(harm):
    state, file = ReplayStore(Path(), filled(20)).save(), Path("rows/000000000007.bin")
    file.write_bytes(harm(file.read_bytes()))
    with pytest.raises(UserError, match=r"000000000007\.bin is missing, cut short or damaged"):
        ReplayStore(Path(), ReplayBuffer(100, 2, 1)).load(state)


def test_rows_after_the_checkpoint_are_found_up_to_one_that_was_cut_short():
    log = ReplayStore(Path(), filled(5))
    state = log.save()
    for n in range(4):
        log.append(([n, n], [n], n, [n, n], False, n == 1), n != 2)
    file = Path("rows/000000000007.bin")
    file.write_bytes(file.read_bytes()[:-5])
    log = ReplayStore(Path(), ReplayBuffer(100, 2, 1))
    log.load(state)
    assert [(step[2], step[5], on) for step, on in log.later()] == [
        (0, False, True),
        (1, True, True),
        (2, False, False),
    ]
    log.cut()
    assert file.stat().st_size == 36
