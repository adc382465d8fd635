"""Limits of size are refused at once, and memory that a run cannot come to is not asked for."""

import sys

import h5py
import pytest
import torch
from helpers import spawn

from rlloop import ReplayBuffer, UserError
from rlloop.support import machine

UNDER_ULIMIT = """
import resource, sys, gymnasium as gym, numpy as np, rlloop, rlloop.backends.cpu, h5py, toys
from experiments.common import peak_mb
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2 * 10**9,) * 2)
idle = peak_mb()
for overrides in sys.argv[1:]:
    try:
        rlloop.learn(None, ["env=pendulum", "device=cpu", *overrides.split()])
    except rlloop.UserError as error:
        print(error)
print(peak_mb() - idle)
box = gym.spaces.Box(-1, 1, (4096,))
wide = lambda: gym.wrappers.TransformObservation(toys.Point(), lambda x: np.zeros(4096, np.float32), box)
print(rlloop.learn(wide, ["steps=5", "eval.episodes=0", "device=cpu"]).run_dir.exists())
"""
TOO_MUCH = {
    "buffer.capacity=2e8": "lower buffer.capacity",
    "model.updates=1e12": "model.updates must be",
    "value=learned discount=0.9 value.updates=1e12": "value.updates must be",
    "model.updates=1e4 learn.every=1e6": "lower learn.every",
    "planner.iterations=1e12": "planner.iterations must be",
    "planner.iterations=1e4 planner.population=1e4": "lower planner.iterations",
    "planner.population=1e7": "lower planner.population",
    "model.batch_size=1e8": "model.batch_size",
    "model.members=1e9": "model.members must be",
    "model.particles=1e7": "model.particles",
    "value=learned discount=0.9 value.proposals=1e8": "lower value.proposals",
    "offline.updates=1e12": "offline.updates must be",
    "dataset=long.h5": "100000000000 rows do not fit",
    "dataset=wide.h5": "over every limit",
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_limits_under_ulimit():
    for name, rows, width in (("long.h5", 10**11, 3), ("wide.h5", 10, 10**10)):
        with h5py.File(name, "w") as file:
            for key in ("observations", "actions", "rewards", "terminals", "timeouts"):
                file.create_dataset(key, (rows, width if key == "observations" else 1), "f4", chunks=True)
    result = spawn("-c", UNDER_ULIMIT, *TOO_MUCH)
    assert result.returncode == 0, result.stderr
    *messages, megabytes, ran = result.stdout.splitlines()
    for message, words in zip(messages, TOO_MUCH.values(), strict=True):
        assert words in message
    assert float(megabytes) < 300 and ran == "True"


@pytest.mark.parametrize("file", ["jobs/memory.max", "memory/jobs/7/memory.limit_in_bytes"])
def test_a_containers_limit_counts(file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("1000000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text("0::/jobs/7\n")
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    with pytest.raises(UserError, match=r"allows 1\.0 GB"):
        machine.check_memory(1.1e9, torch.device("cpu"), "this", "lower it")


def test_a_buffer_on_its_own_that_cannot_fit():
    with pytest.raises(UserError, match="lower the capacity"):
        ReplayBuffer(10**15, 4, 1)
