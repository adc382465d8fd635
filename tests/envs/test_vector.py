"""Envs in processes of their own."""

import multiprocessing
import os
import threading

import gymnasium as gym
import pytest
import toys
from helpers import POINT, TINY, call, learn, refusal, spawn, stored, training_state

import rlloop
from rlloop import train

SETTINGS = [*POINT, "num_envs=3", "env.action_repeat=2", "eval.episodes=1", "steps=150"]


def test_a_parallel_run_equals_a_serial_one_across_a_resume():
    call(train, *SETTINGS, "hydra.run.dir=serial")
    call(train, *SETTINGS, "env.parallel=true", "steps=50", "hydra.run.dir=parallel")
    call(train, "resume=parallel", "steps=150")
    assert training_state("parallel") == training_state("serial") and not multiprocessing.active_children()


def test_each_env_has_its_own_process():
    def make():
        return gym.wrappers.TransformReward(toys.Point(), lambda _: os.getpid() % 2**20)

    learn(make, "run", "num_envs=2", "env.parallel=true", "steps=10")
    assert len({*stored("run")["rewards"][:, 0].tolist(), os.getpid() % 2**20}) == 3
    with pytest.raises(rlloop.UserError, match="pass a function"):
        learn(toys.Point(), "other", "env.parallel=true")


def test_a_worker_that_dies_is_named_and_the_run_is_saved(monkeypatch):
    monkeypatch.setenv("TOY_STOP", "SIGKILL:12")
    message = refusal(*POINT, "env.parallel=true", "hydra.run.dir=run")
    assert "step 12 of the run" in message and "env 0 (exit code -9) has died" in message
    assert len(stored("run")["states"]) == 11 and not multiprocessing.active_children()


@pytest.mark.filterwarnings("ignore")
def test_a_workers_error_reaches_the_user_and_the_run_is_saved(monkeypatch):
    monkeypatch.setenv("TOY_STOP", "raise:12")
    with pytest.raises(KeyError, match="a fault in the env"):
        call(train, *POINT, "env.parallel=true", "num_envs=2", "hydra.run.dir=run")
    assert len(stored("run")["states"]) == 22 and not multiprocessing.active_children()


class Awkward(Exception):
    def __init__(self, code, text):
        super().__init__(f"{text} ({code})")
        self.lock = threading.Lock()


@pytest.mark.filterwarnings("ignore")
def test_an_error_that_cannot_be_pickled_is_named():
    def fail(reward):
        raise Awkward(7, "the bus is down")

    with pytest.raises(RuntimeError, match=r"Awkward: the bus is down \(7\)"):
        learn(lambda: gym.wrappers.TransformReward(toys.Point(), fail), "run", "env.parallel=true")


def test_an_env_may_use_torch_after_the_parent_has_used_its_threads():
    script = f"""
import gymnasium as gym, rlloop, torch, toys
torch.set_num_threads(2)
work = lambda reward: float(torch.ones(1000, 1000).exp().mean())
work(0)
make = lambda: gym.wrappers.TransformReward(toys.Point(), work)
rlloop.learn(make, {[*TINY, "steps=4", "threads=2", "env.parallel=true"]!r})
"""
    assert spawn("-c", script, timeout=100).returncode == 0
