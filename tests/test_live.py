"""The user's own loop."""

import itertools
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from helpers import POINT, ROOT, TINY, call, stored

import rlloop
from rlloop import export, train
from rlloop.data import replay_store
from rlloop.run import checkpoint, logs
from rlloop.support.seeding import derive_seed
from rlloop.training.schedule import Schedule

SPACES = (toys.Point.observation_space, toys.Point.action_space)
SETTINGS = [*(override for override in TINY if not override.startswith("steps")), "hydra.run.dir=rig"]


def drive(agent, steps, env=None, episode=0, applied=None):
    """With the reset seeds that the command would use."""
    env, obs = env or gym.make("Point-v0"), None
    for _ in range(steps):
        if obs is None:
            obs, episode = env.reset(seed=derive_seed(0, "episode", 0, episode) % 2**31)[0], episode + 1
        action = agent.act(obs) if applied is None else applied(obs)
        after, reward, terminated, truncated, _ = env.step(action)
        agent.record(obs, action, reward, after, terminated, truncated)
        agent.update()
        obs = None if terminated or truncated else after
    return obs


def weights(folder):
    return checkpoint.read(Path(folder))["weights"]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(("env", "steps"), [("Point-v0", 60), ("Coasting-v0", 130), ("Corridor-v0", 60)])
def test_it_learns_exactly_as_the_command_does(env, steps):
    call(train, *TINY, f"env.id=toys:{env}", f"steps={steps}", "hydra.run.dir=run")
    plant = gym.make(env)
    with rlloop.online(plant.observation_space, plant.action_space, SETTINGS) as agent:
        drive(agent, steps, plant)
    torch.testing.assert_close([weights("rig"), stored("rig")], [weights("run"), stored("run")], rtol=0, atol=0)
    assert agent.steps == steps and agent.config["model"] == rlloop.load("run").config["model"]


def test_acting_and_recording_never_train(monkeypatch):
    monkeypatch.setattr(Schedule, "online_round", None)
    with rlloop.online(*SPACES, SETTINGS) as agent:
        for _ in range(30):
            agent.record([0, 0], agent.act([0, 0]), 0, [0, 0])
    assert len(stored("rig")["states"]) == 30


@pytest.mark.parametrize("background", [False, True])
def test_a_kill_loses_no_recorded_row(background):
    script = f"""
import rlloop, toys
agent = rlloop.online(toys.Point.observation_space, toys.Point.action_space, {SETTINGS!r}, {background})
while True:
    n = agent.steps
    agent.record([n, 0], agent.act([n, 0]), n % 3, [n + 1, 0])
    print(agent.steps, flush=True)
    agent.update()
"""
    path = {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    with subprocess.Popen([sys.executable, "-c", script], env=path, stdout=subprocess.PIPE) as process:
        while int(process.stdout.readline()) < 45:
            pass
        process.kill()
        promised = int([45, *process.stdout.read().split()][-1])
    call(export, "rig", "rows.npz")
    with rlloop.online(*SPACES, SETTINGS) as agent:
        assert promised <= agent.steps == len(np.load("rows.npz")["rewards"]) <= promised + 1
        agent.record([agent.steps, 0], [0, 0], 0, [0, 0])
    rows = stored("rig")
    assert rows["states"][:, 0].tolist() == list(range(agent.steps))
    assert rows["truncated"][:, 0].nonzero().tolist() == [[agent.steps - 2]]  # the restart is a break


@pytest.mark.parametrize("acts", [True, False])
def test_it_takes_over_from_another_controller_without_a_bump(acts):
    with rlloop.online(*SPACES, [*SETTINGS, "limits.move=0.05", "model.history=2"]) as agent:
        for step in range(40):
            if acts:
                agent.act([step, 0])
            agent.record([step, 0], [0.9, -0.9], -1.0, [step + 1, 0])
            agent.update()
        assert agent.act([40, 0]) == pytest.approx([0.9, -0.9], abs=0.0501)
        assert agent._behaviour.explorer.last.carry[0, :4].tolist() == [40, 0, 39, 0]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (([np.nan], [0], 0, [0]), "observation has nan in column 0"),
        (([0], [0], 0, [850]), "next_obs has 850 in column 0, far outside"),
        (([0], [7], 0, [0]), "outside Box"),
        (([0], [0], np.inf, [0]), "reward is inf"),
        (([0], [0], None, [0]), "settings give none"),
    ],
)
def test_a_bad_row_is_named_and_left_out_and_the_next_is_taken(row, words):
    with rlloop.online(spaces.Box(0, 150, (1,)), spaces.Box(-1, 1, (1,)), SETTINGS) as agent:
        agent.record([0], [0], 0, [0])
        with pytest.raises(rlloop.UserError, match=words):
            agent.record(*row)
        with pytest.raises(rlloop.UserError, match="far outside"):
            agent.act([301])
        agent.record([0], agent.act([299]), 0, [0])
    assert agent.steps == 2 and stored("rig")["truncated"][:, 0].tolist() == [True, False]
    with pytest.raises(rlloop.UserError, match="closed"):
        agent.act([0])


def test_the_settings_may_give_the_reward():
    with rlloop.online(*SPACES, [*SETTINGS, "reward=toys.near_corner"]) as agent:
        agent.record([0, 0], [0, 0], None, [0.7, 0.2])
    assert stored("rig")["rewards"].item() == pytest.approx(-0.5)


def test_it_starts_from_a_copy_of_a_run_and_the_command_can_go_on():
    call(train, *POINT, "hydra.run.dir=run")
    before = Path("run/checkpoint.pt").read_bytes()
    for total in (65, 70):
        with rlloop.online(*SPACES, ["resume=run", "hydra.run.dir=rig"]) as agent:
            drive(agent, 5)
        assert agent.steps == total
    assert Path("run/checkpoint.pt").read_bytes() == before
    call(train, "resume=rig", "steps=90")
    assert len(stored("rig")["states"]) == 90
    with pytest.raises(rlloop.UserError, match=r"different run: seed"):
        rlloop.online(*SPACES, ["hydra.run.dir=rig", "seed=4"])
    with pytest.raises(rlloop.UserError, match="spaces"):
        rlloop.online(SPACES[0], spaces.Box(-2, 2, (2,)), ["hydra.run.dir=rig"])


def test_it_starts_from_a_dataset():
    call(train, *POINT, "value=none", "explore.warmup=300", "steps=300", "hydra.run.dir=run")
    call(export, "run", "log.npz")
    with rlloop.online(*SPACES, [*SETTINGS, "dataset=log.npz", "value=none", "explore.bonus=0"]) as agent:
        assert agent.steps == 0 and (agent.act([0.9, -0.9]) * [-1, 1] > 0.3).all()
        with pytest.raises(rlloop.UserError, match="another process"):
            rlloop.online(*SPACES, SETTINGS)


def test_in_the_background_weights_arrive_whole_between_two_decisions(monkeypatch):
    learn, inside, go_on = Schedule.online_round, threading.Event(), threading.Event()

    def held(schedule):
        metrics = learn(schedule)
        inside.set(), go_on.wait(60)
        return metrics

    monkeypatch.setattr(Schedule, "online_round", held)
    with rlloop.online(*SPACES, SETTINGS, background=True) as agent:
        initial = agent._parts.model.net.params.clone()
        drive(agent, 10)
        assert inside.wait(60)
        drive(agent, 5)
        assert agent._parts.model.net.params.equal(initial)
        go_on.set()
        wait_for(lambda: (agent.update(), not agent._parts.model.net.params.equal(initial))[1])
    torch.testing.assert_close(agent._parts.contents(False)["weights"], weights("rig"), rtol=0, atol=0)
    assert len(stored("rig")["states"]) == 15 and any("model/loss" in line for line in logs.read(Path("rig")))


def test_in_the_background_an_agent_with_memory_takes_over():
    plant = gym.make("Coasting-v0")
    with rlloop.online(plant.observation_space, plant.action_space, SETTINGS, background=True) as agent:
        drive(agent, 110, plant)
        wait_for(lambda: (agent.update(), agent.config["model"]["history"] == 2)[1])
        assert agent.decide([0.5]).forecast.shape == (4, 1)


def test_a_failure_in_the_background_is_raised_once_and_nothing_is_lost(monkeypatch):
    learn, calls = Schedule.online_round, itertools.count()
    monkeypatch.setattr(Schedule, "online_round", lambda schedule: learn(schedule) if next(calls) else 1 / 0)
    with rlloop.online(*SPACES, SETTINGS, background=True) as agent:
        with pytest.raises(ZeroDivisionError):
            wait_for(lambda: drive(agent, 1) is ...)
        wait_for(lambda: (drive(agent, 1), not agent._behaviour.phase.warming_up)[1])
    with rlloop.online(*SPACES, SETTINGS) as again:
        assert again.steps == agent.steps >= 15


def test_it_stops_exploring_when_learning_keeps_failing(monkeypatch):
    monkeypatch.setattr(Schedule, "online_round", lambda schedule: 1 / 0)
    with rlloop.online(*SPACES, SETTINGS, background=True) as agent:
        with pytest.raises(ZeroDivisionError):
            wait_for(lambda: drive(agent, 1) is ...)
        with pytest.raises(rlloop.UserError, match="keeps failing"):
            wait_for(lambda: drive(agent, 1) is ...)


def test_rows_reach_the_disk_between_saves_and_names_before_a_prune(monkeypatch):
    synced, sync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino) or sync(file))
    monkeypatch.setattr(replay_store.ReplayStore, "prune", lambda *_: synced.append("prune"))
    monkeypatch.setattr(replay_store, "_SYNC_SECONDS", 0.01)
    with rlloop.online(*SPACES, SETTINGS) as agent:
        assert synced[synced.index("prune") - 1] == Path("rig").stat().st_ino
        for _ in range(2):
            synced.clear()
            agent.record([0, 0], [0, 0], 0, [0, 0])
            wait_for(lambda: next(Path("rig/rows").iterdir()).stat().st_ino in synced)


def test_exploration_fades_as_the_model_improves_and_can_be_turned_off():
    settings = [*SETTINGS, "value=none", "explore.noise=0.5", "explore.bonus=0", "model.updates=4", "learn.every=30"]
    with rlloop.online(*SPACES, [*settings, "reward=toys.near_corner"]) as agent:
        assert agent.act([0, 0], [0.3, -0.3], explore=False) == pytest.approx([0.3, -0.3])  # it has no model yet
        drive(agent, 240)
        far = [-1, -1]  # where any plan is full speed ahead
        noisy, calm = (np.array([agent.act(far, explore=explore) for _ in range(40)]) for explore in (True, False))
    assert calm.min() > 0.7 and 0 < (1 - noisy).mean() - (1 - calm).mean() < 0.06


def to_the_right(obs):
    return [0.5, 0.0]


class Counting:
    def reset(self):
        self.steps = 0

    def act(self, obs):
        self.steps += 1
        return [-0.05 * self.steps, 0]


def test_the_users_policy_drives_the_warm_up_with_a_small_dither():
    rlloop.learn("Point-v0", [*TINY, "explore.policy=test_live.to_the_right", "steps=20", "hydra.run.dir=a"])
    dither = stored("a")["actions"] - torch.tensor([0.5, 0])
    assert 0.02 < dither.std() < 0.12 and dither.mean().abs() < 0.03
    settings = {"explore.policy": Counting, "explore.correlation": 1, "steps": 40, "eval.episodes": 0}
    rows = stored(rlloop.learn(lambda: toys.Counting(4, action_space=SPACES[1]), settings).run_dir)
    assert rows["actions"][:, 0].tolist() == pytest.approx([-0.05, -0.1, -0.15, -0.2] * 10)
    with pytest.raises(rlloop.UserError, match="no action of"):
        rlloop.learn("Cliff-v0", [*TINY, "explore.policy=test_live.to_the_right"])


def test_the_dither_is_smaller_where_there_are_limits():
    settings = [*TINY, "explore.policy=test_live.to_the_right", "steps=10"]
    free = stored(rlloop.learn("Point-v0", settings).run_dir)["actions"][:, 1]
    limited = stored(rlloop.learn("Point-v0", [*settings, "limits.high=[50]"]).run_dir)["actions"][:, 1]
    assert free.abs().max() > 0.02 and limited.tolist() == pytest.approx((0.3 * free).tolist(), abs=1e-6)


@pytest.mark.parametrize(("replay", "sent"), [("true", 3), ("false", 0)])
def test_a_resume_can_be_kept_from_sending_old_actions(replay, sent, monkeypatch):
    call(train, *POINT, "steps=3", "hydra.run.dir=run")
    steps, step = [], toys.Point.step
    monkeypatch.setattr(toys.Point, "step", lambda self, action: steps.append(action) or step(self, action))
    call(train, "resume=run", "steps=4", f"checkpoint.replay={replay}")
    assert len(steps) == sent + 1 and stored("run")["truncated"][2] == (not sent)


def same_parity(obs):
    return (obs["cell"] + len(obs["flags"])) % 3


def test_a_policy_gets_the_envs_own_kind_of_observation():
    space = spaces.Dict({"cell": spaces.Discrete(3, start=4), "flags": spaces.MultiBinary(2)})
    settings = {"explore.policy": same_parity, "explore.correlation": 1}
    with rlloop.online(space, spaces.Discrete(3), settings) as agent:
        assert [agent.act({"cell": cell, "flags": [0, 1]}) for cell in (4, 5, 6)] == [0, 1, 2]


def test_it_goes_on_from_a_table_with_named_readings_and_the_tables_reward():
    settings = [f"resume={ROOT / 'tests/fixtures/table3'}", "hydra.run.dir=rig"]
    with rlloop.online(spaces.Box(0, 150, (2,)), spaces.Box(0, 100, (1,)), settings) as agent:
        assert agent.act({"PV": 60, "SP": 80}, previous_action=[40]) > 45 and agent.sample_time == 10
        agent.record({"PV": 60, "SP": 80}, [50], None, [61, 80])
        assert agent.decide([850, 80]).rejected == ("PV",)
    assert stored("rig")["rewards"][-1] == -19 and len(stored("rig")["rewards"]) == 600
