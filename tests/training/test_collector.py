from functools import partial

import numpy as np
import pytest
import torch
from toys import Counting

from rlloop import ReplayBuffer, UserError
from rlloop.envs.flat import FlatEnv
from rlloop.envs.vector import Envs
from rlloop.training.collector import Collector
from rlloop.training.recorder import Recorder


def together(*envs, repeat=1):
    return Envs([partial(FlatEnv, env, "Counting", repeat) for env in envs], "Counting", False, False)


def collector_on(*envs, repeat=1):
    buffer = ReplayBuffer(500, 2, 1)
    return Collector(together(*envs, repeat=repeat), Recorder(buffer, len(envs)), 0), buffer


def collect(collector, decisions):
    ended = []
    for _ in range(decisions):
        obs, _ = collector.observe()
        ended += collector.step(np.zeros((len(obs), 1), np.float32))
    return ended


def test_the_final_observation_is_stored_and_stays_as_it_was():
    collector, buffer = collector_on(Counting(5))
    assert collect(collector, 7) == [(5, 5, False, None, 1, False, None)]
    assert buffer.states[:7, 1].tolist() == [0, 1, 2, 3, 4, 0, 1]
    assert buffer.next_states[4].tolist() == [0, 5]
    assert buffer.truncated[:7, 0].nonzero().tolist() == [[4]] and not buffer.dones.any()


def test_two_envs_in_chunks():
    collector, buffer = collector_on(Counting(3, terminates=True), Counting(5))
    for _ in range(3):
        collect(collector, 7)
    assert torch.equal(buffer.next_states[:42], buffer.states[:42] + torch.tensor([0, 1]))
    assert buffer.dones[:42:2, 0].tolist() == [0, 0, 1] * 7 and not buffer.dones[1::2].any()
    assert buffer.truncated[1:42:2, 0].tolist() == [t % 5 == 4 for t in range(21)]
    assert collector.observe()[1].tolist() == [True, False]


@pytest.mark.parametrize(("length", "steps", "rewards"), [(10, 200, [2, 2, 2]), (3, 150, [2, 1, 2])])
def test_action_repeat_counts_steps_and_stops_at_the_end(length, steps, rewards):
    collector, buffer = collector_on(Counting(length), repeat=2)
    collect(collector, 100)
    assert (collector._recorder.steps, buffer.size, buffer.rewards[:3, 0].tolist()) == (steps, 100, rewards)


@pytest.mark.parametrize("bad", ["observation", "reward"])
def test_a_non_finite_number_never_enters_the_buffer(bad):
    collector, buffer = collector_on(Counting(bad=bad))
    with pytest.raises(UserError, match=f"step 3 of the run: Counting: the {bad} is"):
        collect(collector, 5)
    assert buffer.size == 2


def test_an_env_that_does_not_replay_starts_a_marked_episode():
    collector, buffer = collector_on(Counting(5))
    collect(collector, 7)  # its episode count is state that no seed restores
    again = Collector(together(Counting(5)), collector._recorder, 0)
    with pytest.warns(UserWarning, match="did not replay"):
        again.replay(collector.state_dict())
    assert buffer.truncated[6] and not buffer.dones.any()
    assert again._recorder.steps == 7 and again.observe()[1].all()
