import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import POINT, call, refusal, spawn, training_state

from rlloop import report, train
from rlloop.results.statistics import first_reaching, interquartile_mean
from rlloop.run import logs

SWEEP = ["-m", *POINT, "steps=40", "eval.episodes=2", "eval.every=20", "hydra.sweep.dir=sweep"]


def runs():
    return sorted(file.parent for file in Path("sweep").rglob("summary.json"))


def summary(run):
    return json.loads((run / "summary.json").read_text())


@pytest.mark.parametrize("launcher", ["basic", "joblib", "submitit_local"])
def test_a_failed_job_loses_no_others_and_a_second_launch_adds_only_what_is_missing(launcher):
    command = ["-m", "rlloop.train", *SWEEP, "backend=torch", f"hydra/launcher={launcher}"]
    first = spawn(*command, "seed=-1,0")
    assert first.returncode == 1 and "some jobs failed" in first.stderr, first.stderr
    (done,) = runs()
    logged = logs.read(done)
    assert "seed=0" in done.name and summary(done)["finished"]
    second = spawn(*command, "seed=0,1")
    assert second.returncode == 0, second.stderr
    assert [summary(run)["seed"] for run in runs()] == [0, 1] and logs.read(done) == logged


def test_a_sweep_launched_again_with_more_steps_or_threads_continues_its_runs():
    call(train, *SWEEP, "seed=0,1")
    call(train, *SWEEP, "seed=0,1", "steps=60", "threads=1", "hydra/launcher=basic")
    assert [(summary(run)["seed"], summary(run)["steps"]) for run in runs()] == [(0, 60), (1, 60)]


def test_a_preempted_job_saves_and_a_second_launch_continues_it():
    command = ["-m", "rlloop.train", *SWEEP, "backend=torch", "seed=0"]
    result = spawn(*command, "hydra/launcher=submitit_local", TOY_STOP="SIGUSR2:30")
    text = "".join(file.read_text() for file in Path("sweep/.submitit").rglob("*_log.*"))
    assert "Saved at step 30" in text and "requeue" in text.lower(), result.stderr + text
    assert spawn(*command, "hydra/launcher=submitit_local").returncode == 0
    call(train, *SWEEP[1:-1], "backend=torch", "hydra.run.dir=unbroken")
    assert training_state(*runs()) == training_state("unbroken")


def test_the_slurm_config_composes():
    result = spawn("-m", "rlloop.train", "--cfg", "hydra", "-p", "hydra.launcher", "hydra/launcher=slurm")
    assert "SlurmLauncher" in result.stdout and "max_num_timeout: 100" in result.stdout, result.stderr


def test_the_report_groups_by_what_differs_and_lists_the_rest(capsys):
    call(train, *SWEEP, "planner=cem,mppi", "seed=0,1,2")
    cem = [run for run in runs() if "cem" in run.name]
    for name, damaged in (("cut $a|b*", "summary.json"), ("torn", "checkpoint.pt")):
        shutil.copytree(cem[0], Path("sweep", name))
        Path("sweep", name, damaged).write_text("{")
    shutil.copytree(cem[0], "sweep/early", ignore=shutil.ignore_patterns("summary.json"))
    call(report, "sweep", "--threshold=-1000")
    text = Path("sweep/report.md").read_text()
    mean = np.mean([summary(run)["eval_return"] for run in cem])
    assert f"| planner=cem | 3 | {mean:.5g} |" in text and "| planner=mppi | 3 |" in text
    assert text.count("| 3 of 3 | 20 |") == 2
    assert r"cut \$a\|b\*: damaged" in text and "early: unfinished" in text and "torn: " in text
    assert "planner=cem" in capsys.readouterr().out and Path("sweep/curves.png").stat().st_size


def test_a_report_of_nothing():
    assert "no runs" in refusal(".", module=report) and "not a folder" in refusal("nowhere", module=report)


def test_statistics_by_hand():
    centre, low, high = interquartile_mean(np.array([-900.0, 1, 2, 3, 4, 5, 6, 900]))
    assert low < centre == 3.5 < high
    curve = np.array([[10, 1.0, -5], [20, 2.5, 7], [30, 4.0, 9]])
    assert first_reaching(curve, 7).tolist() == [20, 2.5] and np.isinf(first_reaching(curve, 10)).all()


def test_job_folders_are_named_by_the_overrides_that_tell_runs_apart():
    for path in ("a/log.npz", "a_log.npz"):
        Path(path).parent.mkdir(exist_ok=True)
        np.savez(
            path, observations=np.eye(3), actions=[0, 1, 0], rewards=[0, 1, 0], terminals=[0] * 3, timeouts=[0] * 3
        )
    short = ["-m", "eval.episodes=0", "hydra.sweep.dir=sweep"]
    call(train, *short, "seed=3", "steps=1,2")
    assert [run.name for run in runs()] == ["seed=3,steps=1", "seed=3,steps=2"]
    call(train, *short, "steps=0", "offline.updates=1", "dataset=a/log.npz,a_log.npz")
    assert len(runs()) == 4 and {run.parent.name for run in runs()} == {"sweep"}
