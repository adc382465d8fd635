import errno
import itertools
import os
import pickle
import signal
import time
from pathlib import Path

import pytest
import torch
from helpers import POINT, TINY, call, learn, refusal, slow, spawn, training_state
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlloop
from rlloop import train
from rlloop.run import checkpoint, folder, logs
from rlloop.run.events import Events


def logged(run, name="model/loss"):
    """(step, value) pairs, after checking that TensorBoard shows the same steps."""
    pairs = [(line["step"], line[name]) for line in logs.read(Path(run)) if name in line]
    events = EventAccumulator(str(run), purge_orphaned_data=False).Reload().Scalars(name)
    assert [event.step for event in events] == [step for step, _ in pairs]
    return pairs


@pytest.mark.parametrize(
    "overrides",
    [
        "env.id=toys:Point-v0 planner=icem",
        "env.id=toys:Point-v0 num_envs=3 env.action_repeat=2 backend=torch",
        "env.id=toys:Point-v0 explore.warmup=60 threads=2",
        "env.id=CartPole-v1 num_envs=2 planner=mppi",
        "env.id=Hopper-v5 num_envs=2",
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(overrides):
    settings = [*TINY, "buffer.capacity=19", *overrides.split()]
    call(train, *settings, "steps=94", "hydra.run.dir=whole")
    call(train, *settings, "steps=47", "hydra.run.dir=parts", "eval.episodes=2", "eval.every=20", "eval.max_steps=5")
    call(train, "resume=parts", "steps=94", "checkpoint.every=7")
    assert training_state("whole") == training_state("parts")
    assert logged("whole") == logged("parts") and logged("whole", "train/return") == logged("parts", "train/return")


@pytest.mark.parametrize(
    ("stop", "code", "saved"),
    [
        ("SIGINT", 130, 35),
        ("SIGTERM", -signal.SIGTERM, 35),
        slow("SIGHUP", -signal.SIGHUP, 35),
        slow("exit", 3, 34),
        ("SIGKILL", -signal.SIGKILL, 15),
        ("raise", 1, 34),
    ],
)
def test_nothing_is_lost_however_it_stops(stop, code, saved):
    settings = [*POINT, "backend=torch", "checkpoint.every=15", "learn.every=5"]
    at = 29 if stop == "SIGKILL" else 35
    result = spawn("-m", "rlloop.train", *settings, "hydra.run.dir=parts", TOY_STOP=f"{stop}:{at}")
    assert result.returncode == code and ("Traceback" in result.stderr) == (stop == "raise")
    assert training_state("parts")["/training/collector/steps"] == saved
    call(train, "resume=parts")
    call(train, *settings, "hydra.run.dir=whole")
    assert training_state("whole") == training_state("parts") and logged("whole") == logged("parts")


def test_tensorboard_reads_a_resume_last_whatever_its_process_number(monkeypatch):
    monkeypatch.setattr(time, "time_ns", itertools.count(17 * 10**17).__next__)
    names = []
    for process in (9999, 10_000, 7):
        monkeypatch.setattr(os, "getpid", lambda process=process: process)
        (events := Events(Path())).close()
        names.append(events.path.name)
    assert names == sorted(names)


def test_an_evaluation_that_was_interrupted_is_made_again(monkeypatch):
    settings = [*POINT, "steps=10", "eval.every=5", "eval.episodes=1"]
    call(train, *settings, "hydra.run.dir=whole")
    monkeypatch.setenv("TOY_STOP", "SIGINT:6")  # only the evaluation's env gets that far
    with pytest.raises(SystemExit):
        call(train, *settings, "hydra.run.dir=parts")
    monkeypatch.delenv("TOY_STOP")
    call(train, "resume=parts")
    assert logged("parts", "eval/return") == logged("whole", "eval/return")


def test_a_full_disk_leaves_the_last_checkpoint(monkeypatch):
    call(train, *POINT, "hydra.run.dir=run")
    before = training_state("run")

    def save_half(contents, file):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_half)
        assert "No space left" in refusal("resume=run", "steps=80")
    assert training_state("run") == before and not list(Path("run").glob("*.partial"))
    call(train, "resume=run", "steps=80")
    assert [step for step, _ in logged("run")] == list(range(10, 81, 10))


def test_a_folder_is_continued_but_never_overwritten():
    call(train, *POINT, "hydra.run.dir=run")
    files = {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
    assert "seed is 0 there and 1 here" in refusal(*POINT, "seed=1", "hydra.run.dir=run")
    for change in ("planner=mppi", "env=pendulum", "value=none", "model.members=5", "buffer.capacity=9"):
        assert "holds a different run" in refusal("resume=run", change)
    with folder.locked(Path("run")):
        assert "another process" in refusal("resume=run")
    assert files == {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
    call(train, *POINT, "steps=70", "hydra.run.dir=run")
    assert logs.read(Path("run"))[-1]["step"] == 70
    assert Path("run/metrics.jsonl").read_bytes().startswith(files[Path("run/metrics.jsonl")])


@pytest.mark.parametrize(("history", "again"), [("auto", [*POINT, "hydra.run.dir=run"]), (1, ["resume=run"])])
def test_a_run_that_stopped_before_its_first_save_starts_again(history, again):
    call(train, *POINT, f"model.history={history}", "hydra.run.dir=run")
    before = training_state("run"), logged("run")
    written = Path("run/metrics.jsonl").read_bytes()
    Path("run/checkpoint.pt").unlink()
    Path("run/summary.json").unlink()
    with pytest.warns(UserWarning, match="starts again"):
        call(train, *again)
    assert Path("run/metrics.jsonl.1.bak").read_bytes() == written
    assert (training_state("run"), logged("run")) == before


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_files_that_are_not_our_checkpoints(tmp_path):
    file = learn("Point-v0", tmp_path / "run").run_dir / checkpoint.NAME
    whole = file.read_bytes()
    for content in (b"", b"hello", whole[:100], whole[: len(whole) // 2], whole[:-1], pickle.dumps(Payload())):
        file.write_bytes(content)
        assert "cut short, damaged or not" in refusal("resume=run")
    for contents, words in [
        (Payload(), "not an rlloop"),
        ({"w": 1}, "not an rlloop"),
        ({"format": "rlloop", "version": 99}, "upgrade"),
    ]:
        torch.save(contents, file)
        with pytest.raises(rlloop.UserError, match=words):
            rlloop.load("run")
    assert not Path("ran").exists()


def test_a_checkpoint_holds_only_the_filled_rows(tmp_path):
    assert (learn("Point-v0", tmp_path, "buffer.capacity=1e7").run_dir / checkpoint.NAME).stat().st_size < 100_000


def test_a_checkpoint_that_names_cuda_trains_on_a_cpu(tmp_path):
    contents = checkpoint.read(learn("Point-v0", tmp_path / "run").run_dir)
    contents["config"]["device"] = contents["config"]["buffer"]["device"] = "cuda:1"
    checkpoint.write(tmp_path / "run", contents)
    assert rlloop.load("run").act([0, 0]).shape == (2,)
    call(train, "resume=run", "device=cpu", "steps=80")
    assert logged("run")[-1][0] == 80


def test_a_clean_resume_leaves_the_old_events_alone(monkeypatch):
    call(train, *POINT, "steps=30", "hydra.run.dir=run")
    (events,) = Path("run").glob("events.*")
    before = events.read_bytes()
    monkeypatch.setattr(logs, "_parse", None)
    call(train, "resume=run", "steps=45")
    call(train, "resume=run", "steps=60")
    board = EventAccumulator("run").Reload()
    assert events.read_bytes() == before and [e.step for e in board.Scalars("model/loss")] == [10, 20, 30, 40, 50, 60]


def test_with_two_threads_a_resume_is_exact_too():
    settings = [*POINT, "value.imagined=0", "threads=2"]
    call(train, *settings, "hydra.run.dir=whole")
    call(train, *settings, "steps=33", "hydra.run.dir=parts")
    call(train, "resume=parts", "steps=60")
    assert training_state("parts") == training_state("whole")
