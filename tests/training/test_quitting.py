import warnings

import gymnasium as gym
import pytest
import toys
from helpers import learn

from rlloop.run import logs
from rlloop.training.quitting import QuittingWatch
from rlloop.training.recorder import Ended


@pytest.mark.parametrize(
    ("later", "told"),
    [
        (Ended(-9, 9, True, None, -1), 1),
        (Ended(-29, 29, True, None, -1), 0),
        (Ended(-9, 9, False, None, -1), 0),
        (Ended(9, 9, True, None, 0), 0),
        (Ended(-9, 9, True, True, -1), 0),
        (Ended(-4, 9, True, None, 5), 0),
    ],
    ids=["quitting", "no sooner", "a time limit", "steps pay", "a success", "a paid goal"],
)
def test_only_ends_that_look_like_quitting_are_told_and_only_once(later, told):
    monitor = QuittingWatch()
    with warnings.catch_warnings(record=True, action="always") as heard:
        for episode in [Ended(-30, 30, False, None, -1)] * 5 + [later] * 20:
            monitor.see(episode)
    assert len(heard) == told


def test_a_run_that_learns_to_walk_off_a_cliff_is_told(tmp_path):
    settings = ["steps=500", "value=none", "model.updates=4", "explore.warmup=150", "planner.horizon=8"]
    with pytest.warns(UserWarning, match="steps cost.*terminal_reward"):
        learn("Cliff-v0", tmp_path, *settings, "explore.correlation=0")


@pytest.mark.parametrize("key", ["is_success", "success", None])
def test_success_and_the_share_of_episodes_that_terminate_are_logged(key, tmp_path):
    class Judged(toys.Counting):
        def reset(self, *, seed=None, options=None):
            self.terminates = self.good = seed in (1000, 1001, 1002)
            return super().reset(seed=seed)

        def step(self, action):
            *outcome, _ = super().step(action)
            return *outcome, {key: self.good and self.obs[1] == 5}

    learn(lambda: gym.wrappers.TimeLimit(Judged(), 9), tmp_path, "steps=10", "eval.episodes=4")
    line = logs.read(tmp_path)[-1]
    assert (line["train/terminated"], line["eval/terminated"]) == (0, 0.75)
    assert (line.get("train/success"), line.get("eval/success")) == ((0, 0.75) if key else (None, None))
