import json
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import POINT, TINY, call, columns, refusal, training_state
from minari.data_collector import EpisodeBuffer
from toys import Point

import rlloop
from rlloop import ReplayBuffer, UserError, export, train
from rlloop.data import datasets
from rlloop.data.sampler import Uniform
from rlloop.data.storage import stored_buffer
from rlloop.run import logs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
NO_ENV = [*TINY, "steps=0", "env.action_low=-1", "env.action_high=[1,1]"]


def small_log():
    """Three episodes: one that times out, one that terminates, and one that the log leaves open."""
    obs = np.array([[e, t] for e in range(3) for t in range(3)], np.float64)
    return {
        "observations": obs,
        "actions": np.full((9, 2), 0.5),
        "rewards": np.arange(9.0),
        "next_observations": obs + np.array([0, 1]),
        "terminals": np.arange(9) == 5,
        "timeouts": np.arange(9) == 2,
    }


def imported(source, capacity=20, observation_space=Point.observation_space, action_space=Point.action_space):
    buffer = ReplayBuffer(capacity, spaces.flatdim(observation_space), int(np.prod(action_space.shape)))
    datasets.Dataset(str(source)).fill(buffer, observation_space, action_space)
    return buffer


def contents(buffer):
    return {name: column.tolist() for name, column in columns(buffer).items()}


def random_episodes(count):
    env = gym.make("Point-v0")
    env.action_space.seed(0)
    for seed in range(count):
        obs, steps = [env.reset(seed=seed)[0]], []
        while not steps or not any(steps[-1][2:]):
            action = env.action_space.sample()
            after, *outcome, _ = env.step(action)
            obs.append(after)
            steps.append((action, *outcome))
        yield np.array(obs), *map(np.array, zip(*steps, strict=True))


def write_point_log(path, count=30):
    rows = [(obs[:-1], obs[1:], *rest) for obs, *rest in random_episodes(count)]
    names = ("observations", "next_observations", "actions", "rewards", "terminals", "timeouts")
    np.savez(path, **{name: np.concatenate(parts) for name, parts in zip(names, zip(*rows, strict=True), strict=True)})


@pytest.mark.parametrize("with_next", [True, False])
@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize(
    "change",
    [
        lambda a: a.astype(np.float16),
        lambda a: a.astype(">f8"),
        lambda a: a.astype(np.uint8) if a.dtype == bool else a,
        lambda a: a.reshape(9, -1),
        np.asfortranarray,
    ],
)
def test_every_way_of_saving_gives_the_same_rows(change, suffix, with_next, monkeypatch):
    log = {name: array for name, array in small_log().items() if with_next or name != "next_observations"}
    np.savez("clean.npz", **log)
    expected = contents(imported("clean.npz"))
    changed = {name: change(array) for name, array in log.items()}
    if suffix == ".npz":
        np.savez_compressed("other.npz", infos=np.array([{}]), **changed)
    else:
        with h5py.File("other.h5", "w") as file:
            file.update(changed)
    monkeypatch.setattr(datasets, "_CHUNK_FLOATS", 4)
    assert contents(imported(f"other{suffix}")) == expected


def test_a_log_with_no_next_observations():
    log = small_log()
    del log["next_observations"]
    np.savez("log.npz", **log)
    buffer = imported("log.npz", capacity=7)
    assert buffer.rewards[:, 0].tolist() == [0, 1, 3, 4, 5, 6, 7]  # the timeout and the last row are dropped
    assert [(len(e.actions), e.terminated, e.truncated) for e in buffer.episodes()] == [
        (2, False, True),
        (3, True, False),
        (2, False, True),
    ]
    parts = rlloop.learn(None, [*NO_ENV, "dataset=log.npz"])._parts
    assert parts.model.targets.mean.tolist() == [0, 1, 3.5, 5]  # the end taught its reward, and no change of state
    assert parts.model.can_end == 1


@pytest.mark.parametrize(
    ("name", "row", "value", "words"),
    [
        ("observations", 4, np.nan, "row 4 of observations holds NaN"),
        ("next_observations", 8, 1e300, "row 8 of next_observations holds NaN or infinity"),
        ("actions", 3, 1.5, "row 3 of actions lies outside"),
        ("terminals", 7, 0.5, "row 7 of terminals is neither"),
        ("rewards", None, None, "no array named rewards"),
        ("rewards", None, np.zeros(8), "rewards has 8 rows, and observations has 9"),
        ("actions", None, np.zeros((9, 3)), r"row of actions has shape \(3,\), but must hold 2"),
        ("rewards", None, np.array(["1"] * 9), "rewards must be rows of numbers"),
        ("rewards", None, np.array([{}] * 9), "rewards must be rows of numbers"),
    ],
)
def test_a_fault_names_the_array_and_the_row(name, row, value, words, monkeypatch):
    monkeypatch.setattr(datasets, "_CHUNK_FLOATS", 4)
    log = {key: array.astype(float) for key, array in small_log().items()}
    if row is None:
        log[name] = value
    else:
        log[name][row] = value
    np.savez("log.npz", **{key: array for key, array in log.items() if array is not None})
    with pytest.raises(UserError, match=f"dataset=log.npz: .*{words}"):
        imported("log.npz")


def test_files_that_cannot_be_used():
    np.savez("log.npz", **small_log())
    for name in ("cut.npz", "cut.hdf5", "log.mat"):
        Path(name).write_bytes(Path("log.npz").read_bytes()[:500])
    for source, words in {
        "cut.npz": "cut short",
        "cut.hdf5": "cut short",
        "log.mat": "must end in",
        "no.npz": "no such file",
        "no/id-v0": "neither",
    }.items():
        assert words in refusal(*NO_ENV, f"dataset={source}")
    assert "9 rows do not fit in buffer.capacity=8" in refusal(*NO_ENV, "dataset=log.npz", "buffer.capacity=8")
    assert "env.action_low" in refusal("env=gym", "dataset=log.npz", "steps=0")
    assert "needs an env" in refusal(*NO_ENV, "dataset=log.npz", "steps=5")
    with pytest.warns(UserWarning, match="overwrite the dataset"):
        call(train, *POINT, "dataset=log.npz", "buffer.capacity=9")


def test_discrete_observations_and_actions_as_integers():
    np.savez(
        "log.npz",
        **small_log()
        | {"observations": np.arange(9), "next_observations": np.arange(1, 10), "actions": -np.ones(9, int)},
    )
    buffer = imported("log.npz", 9, spaces.Discrete(10), spaces.Discrete(2, start=-1))
    assert buffer.states.argmax(1).tolist() == list(range(9)) and (buffer.actions == -1).all()
    with pytest.raises(UserError, match="row 0 of actions"):
        imported("log.npz", 9, spaces.Discrete(10), spaces.Discrete(2))


def test_a_dataset_written_by_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    for name, cut in (("whole-v0", None), ("short-v0", -1)):
        episodes = [
            EpisodeBuffer(observations=obs[:cut], actions=actions, rewards=rewards, terminations=ends, truncations=cuts)
            for obs, actions, rewards, ends, cuts in random_episodes(3)
        ]
        minari.create_dataset_from_buffers(
            name, episodes, observation_space=Point.observation_space, action_space=Point.action_space
        )
    write_point_log("log.npz", 3)
    for source in ("whole-v0", tmp_path / "whole-v0", tmp_path / "whole-v0/data"):
        assert contents(imported(source, 60)) == contents(imported("log.npz", 60))
    with pytest.raises(UserError, match=r"short-v0: episode 0: it has (\d+) observations for \1 actions"):
        imported("short-v0", 60)
    assert rlloop.learn(None, [*TINY, "dataset=whole-v0", "steps=0"]).action_space == Point.action_space


def test_a_controller_from_logs_alone():
    write_point_log("log.npz")
    call(
        train,
        *NO_ENV,
        "dataset=log.npz",
        "offline.updates=750",
        "planner.population=64",
        "value=none",
        "hydra.run.dir=run",
    )
    controller = rlloop.load("run")
    assert controller._optimism < 0 and (controller.act([0.8, -0.8]) * [-1, 1] > 0.5).all()
    (record,) = logs.read(Path("run"))
    assert record["step"] == 0 and record["model/holdout_error"] < 0.01
    assert json.loads(Path("run/summary.json").read_text())["finished"]


def test_the_holdout_is_whole_episodes():
    write_point_log("log.npz")
    buffer = imported("log.npz", 600)
    train_rows, held = (part._pool for part in Uniform(buffer).hold_out(0.1, torch.Generator().manual_seed(0)))
    assert sorted([*train_rows.tolist(), *held.tolist()]) == list(range(buffer.size))
    assert (buffer.dones[held].bool() | buffer.truncated[held]).sum() == 3
    assert torch.isin(buffer._follow(held)[0], held).all() and not torch.isin(buffer._follow(train_rows)[0], held).any()


def test_offline_then_online_equals_one_run_and_needs_the_file_once():
    write_point_log("log.npz")
    call(train, *POINT, "dataset=log.npz", "hydra.run.dir=whole")
    call(train, *POINT, "dataset=log.npz", "hydra.run.dir=parts", "steps=0")
    Path("log.npz").unlink()
    call(train, "resume=parts", "steps=60")
    assert training_state("whole") == training_state("parts") and rlloop.load("parts")._optimism == 0


def test_an_exported_buffer_reads_back_the_same():
    call(train, *POINT, "num_envs=2", "buffer.capacity=50", "hydra.run.dir=run")
    call(export, "run", "out.npz")
    original = stored_buffer(Path("run"), rlloop.run.checkpoint.read(Path("run")))
    for a, b in zip(original.episodes(), imported("out.npz", 50).episodes(), strict=True):
        assert all(map(torch.equal, a[:3], b[:3])) and a.terminated == b.terminated and a.truncated <= b.truncated
    assert "must be a new file" in refusal("run", "out.npz", module=export)
