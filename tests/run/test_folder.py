"""A run's files, after a person, a tool or a failing disk has been at them."""

import errno
import os
import re
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toys
from helpers import POINT, TINY, call, learn, refusal, spawn
from torch.utils.tensorboard import SummaryWriter

import rlloop
from rlloop import evaluate, export, train
from rlloop.run import files, logs


def contents(run="run"):
    return {file.name: file.read_bytes() for file in Path(run).rglob("*") if file.is_file()}


def test_a_run_whose_checkpoint_is_gone_is_refused_and_keeps_its_logs():
    call(train, *POINT, "hydra.run.dir=run")
    Path("run/checkpoint.pt").unlink()
    before = contents()
    for command in (["resume=run"], [*POINT, "hydra.run.dir=run"]):
        assert "checkpoint.pt is gone" in refusal(*command)
    assert contents() == before


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("metrics.jsonl", lambda data: data.replace(b"\n", b"\r\n")),
        ("metrics.jsonl", lambda data: data.replace(b", ", b",")),
        ("metrics.jsonl", lambda data: b"\xef\xbb\xbf" + data),
        ("metrics.jsonl", lambda data: b"# seed 0\n" + data),
        ("metrics.jsonl", lambda data: data + b"this one looks good\n"),
        ("metrics.jsonl", lambda data: data[:-1]),
        ("config.yaml", lambda data: data + b"# why this discount\n"),
        ("config.yaml", lambda data: data.replace(b"seed: 0", b"seed: 5")),
        ("summary.json", lambda data: data.replace(b"{\n", b'{\n  "note": 1,\n', 1)),
    ],
)
def test_a_touched_file_is_kept_whole_and_the_run_goes_on(name, edit):
    call(train, *POINT, "hydra.run.dir=run")
    lines, edited = logs.read(Path("run")), edit(Path("run", name).read_bytes())
    Path("run", name).write_bytes(edited)
    with pytest.warns(UserWarning, match=f"{name} was"):
        call(train, "resume=run", "steps=80")
    assert contents().get(f"{name}.1.bak", contents()[name][: len(edited)]) == edited  # copied, or only added to
    assert logs.read(Path("run"))[: len(lines)] == lines and logs.read(Path("run"))[-1]["step"] == 80


def test_an_older_checkpoint_and_a_users_own_events_cost_nothing():
    call(train, *POINT, "steps=30", "hydra.run.dir=run")
    older = {name: contents()[name] for name in ("checkpoint.pt", "config.yaml")}
    call(train, "resume=run", "steps=60")
    with SummaryWriter("run", filename_suffix=".mine") as writer:
        writer.add_scalar("mine/score", 1.0)
    before = contents()
    for name, data in older.items():
        Path("run", name).write_bytes(data)
    call(train, "resume=run", "steps=40")
    (mine,) = (name for name in before if name.endswith(".mine"))
    assert contents()[mine] == before[mine] and contents()["metrics.jsonl.1.bak"] == before["metrics.jsonl"]
    assert contents()["000000000000.bin.1.bak"] == before["000000000000.bin"]
    assert len(list(Path("run").glob("events*"))) == 2


def test_any_zeroed_stretch_of_a_checkpoint_is_noticed():
    call(train, *POINT, "model.hidden=[64,64]", "hydra.run.dir=run")
    whole = Path("run/checkpoint.pt").read_bytes()
    for start in range(0, len(whole) - 4096, 6000):
        if not any(whole[start : start + 4096]):  # zeros already
            continue
        Path("run/checkpoint.pt").write_bytes(whole[:start] + bytes(4096) + whole[start + 4096 :])
        with pytest.raises(rlloop.UserError, match="damaged"):
            rlloop.load("run")


def write_log(path, rows):
    obs = np.random.default_rng(0).uniform(-1, 1, (rows, 2))
    np.savez(path, observations=obs, next_observations=obs, actions=obs, rewards=obs[:, 0], terminals=np.zeros(rows))


@pytest.mark.filterwarnings("error")
def test_a_dataset_that_has_changed_is_told_from_any_directory(monkeypatch):
    command = [*POINT, "dataset=log.npz", "steps=0", "hydra.run.dir=run"]
    for _ in range(2):
        write_log("log.npz", 30)
        call(train, *command)
    write_log("log.npz", 40)
    assert "log.npz has changed" in refusal(*command)
    monkeypatch.chdir("run")
    with pytest.warns(UserWarning, match="log.npz has changed"):
        call(train, "resume=.")


def test_another_env_in_the_same_folder_is_told():
    learn(lambda: gym.make("Pendulum-v1"), "run", "steps=5")
    with pytest.raises(ValueError, match=r"began on .*g=10.0.* goes on with .*g=2"):
        learn(lambda: gym.make("Pendulum-v1", g=2), "run", "steps=6")
    with pytest.warns(UserWarning, match=r"began on .*g=10.0.* goes on with .*g=2"):
        learn(lambda: gym.make("Pendulum-v1", g=2), "run", "resume=run", "steps=6")


class Wandering(toys.Point):
    def __init__(self):
        super().__init__()
        Path("deeper").mkdir(exist_ok=True)
        os.chdir("deeper")


gym.register("Wandering-v0", Wandering, max_episode_steps=9)


def test_an_env_that_changes_the_directory_moves_no_path(tmp_path):
    write_log("log.npz", 30)
    assert learn("Wandering-v0", "run", "dataset=log.npz", "eval.episodes=1").run_dir == tmp_path / "run"
    for module, *arguments in [
        (train, "resume=run", "steps=70"),
        (evaluate, "run=run", "episodes=1"),
        (export, "run", "o.npz"),
    ]:
        os.chdir(tmp_path)
        call(module, *arguments)
    call(train, "-m", *TINY, "env.id=Wandering-v0", "dataset=log.npz", "seed=0,1", "steps=5", "hydra.sweep.dir=sweep")
    assert len(list(tmp_path.glob("sweep/*/checkpoint.pt"))) == 2
    assert len(np.load(tmp_path / "o.npz")["rewards"]) == 100 and (tmp_path / "run/evaluation/result.json").exists()
    assert not [file for file in (tmp_path / "deeper").rglob("*") if file.is_file()]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
def test_a_disk_that_fills_at_any_point_gives_one_message():
    script = f"""
import resource, signal, rlloop
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
for size in (0, 500, 3000, 8000, 200000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    try:
        rlloop.learn(None, [*{POINT}, "backend=torch", "steps=1000", "learn.every=1", "checkpoint.every=0",
                            "terminal_reward=1"])
    except rlloop.UserError as error:
        print(error)
"""
    result = spawn("-B", "-c", script)
    named = re.findall(r"^could not write .*/(\w+).*File too large", result.stdout, re.M)
    assert len(named) == 5 and {"events", "checkpoint", "metrics"} <= set(named) and not result.stderr, result.stderr


def test_a_read_only_folder_gives_one_message(monkeypatch):
    call(train, *POINT, "hydra.run.dir=run")
    controller, opening = rlloop.load("run"), Path.open

    def refuse(*arguments, **more):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(Path, "mkdir", refuse)
    monkeypatch.setattr(
        Path, "open", lambda self, mode="r", *a, **k: (opening if "r" in mode else refuse)(self, mode, *a, **k)
    )
    assert "Read-only" in refusal(*TINY) and "Read-only" in refusal(*TINY, "-m", "seed=0,1")
    assert "Read-only" in refusal("run=run", "episodes=1", module=evaluate)
    assert "Read-only" in refusal("run", "out.npz", module=export)
    with pytest.raises(rlloop.UserError, match="Read-only"):
        controller.save("kept")


def test_a_file_that_another_process_holds_for_a_moment_is_replaced(monkeypatch):
    replace, refusals = Path.replace, [PermissionError()] * 2

    def held(self, target):
        if refusals:
            raise refusals.pop()
        return replace(self, target)

    monkeypatch.setattr(files, "_WAITS", [0, 0, 0])
    monkeypatch.setattr(Path, "replace", held)
    files.write_text(Path("a"), "new")
    assert Path("a").read_text() == "new"
