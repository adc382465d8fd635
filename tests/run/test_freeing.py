"""A run's buffer is freed when the run is over, with no help from the garbage collector."""

import gc
import weakref
from contextlib import suppress

import numpy as np
import ovens
import pytest
import toys
from helpers import TINY, learn

import rlloop
from experiments.oven import under_pi
from rlloop.data.buffer import ReplayBuffer


def buffers_left(run):
    """Whether each buffer of `run(folder)` is alive, while what that returns is still held."""
    run("first")  # a first import or compilation leaves cycles of other libraries' frames
    made, init = [], ReplayBuffer.__init__

    def noted(self, *args, **kwargs):
        made.append(weakref.ref(self))
        init(self, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ReplayBuffer, "__init__", noted)
        gc.disable()
        try:
            _held = run("second")
            return {buffer() is not None for buffer in made}
        finally:
            gc.enable()


@pytest.mark.parametrize(
    "given", ["toys:Point-v0", "toys:Corridor-v0", "toys:Coasting-v0 steps=130", "Pendulum-v1 env.pixels=16 steps=30"]
)
def test_a_controller_does_not_hold_its_runs_buffer(given):
    env, *overrides = given.split()
    assert buffers_left(lambda folder: learn(env, folder, *overrides)) == {False}


def test_after_a_log():
    assert buffers_left(lambda folder: ovens.fit(under_pi(400), folder)) == {False}


def test_after_a_run_that_raises():
    def run(folder):
        with suppress(ZeroDivisionError):
            learn("toys:Point-v0", folder, callback=lambda step, metrics: 1 / 0)

    assert buffers_left(run) == {False}


@pytest.mark.parametrize("background", [False, True])
def test_after_a_users_own_loop(background):
    def run(folder):
        settings = [*(override for override in TINY if not override.startswith("steps")), f"hydra.run.dir={folder}"]
        with rlloop.online(toys.Point.observation_space, toys.Point.action_space, settings, background) as agent:
            for obs in np.random.default_rng(0).uniform(-1, 1, (30, 2)):
                agent.record(obs, agent.act(obs), obs[0], obs / 2)
                agent.update()

    assert buffers_left(run) == {False}
