import csv
import json
import re
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import POINT, call, learn, refusal, slow, spawn, training_state
from scipy.stats import trim_mean

from rlloop import report, train
from rlloop.commands import sweep
from rlloop.results.runs import find_runs, group_runs
from rlloop.results.statistics import across_seeds, across_tasks, first_reaching
from rlloop.run import logs

SWEEP = ["-m", *POINT, "steps=40", "eval.episodes=2", "eval.every=20", "hydra.sweep.dir=sweep"]


def runs():
    return sorted(file.parent for file in Path("sweep").rglob("summary.json"))


def summary(run):
    return json.loads((run / "summary.json").read_text())


@pytest.mark.parametrize("launcher", ["basic", slow("joblib"), slow("submitit_local")])
def test_a_failed_job_loses_no_others_and_a_second_launch_adds_only_what_is_missing(launcher):
    command = ["-m", "rlloop.train", *SWEEP, "backend=torch", f"hydra/launcher={launcher}"]
    first = spawn(*command, "seed=-1,0")
    assert first.returncode == 1 and "some jobs failed" in first.stderr, first.stderr
    (done,) = runs()
    logged = logs.read(done)
    assert "seed=0" in done.name and summary(done)["finished"]
    call(train, *SWEEP, "backend=torch", "seed=0,1")
    assert [summary(run)["seed"] for run in runs()] == [0, 1] and logs.read(done) == logged


def test_a_sweep_launched_again_with_more_steps_or_threads_continues_its_runs():
    call(train, *SWEEP, "seed=0,1")
    call(train, *SWEEP, "seed=0,1", "steps=60", "threads=1", "hydra/launcher=basic")
    assert [(summary(run)["seed"], summary(run)["steps"]) for run in runs()] == [(0, 60), (1, 60)]


@pytest.mark.slow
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


def test_a_report_across_envs_with_published_scores_another_metric_and_names_as_text():
    call(train, *SWEEP, "env.id=toys:Point-v0,toys:Cliff-v0", "seed=0,1")
    Path("peers.csv").write_text("Peers\nTask;Method;Score\npoint; =1+1 ;-2,5\nPOINT-v3;slow;-9\n")
    with pytest.warns(UserWarning, match="no task for toys:Cliff-v0"):
        call(report, "sweep", "--metric=eval/length", "--published=peers.csv")
    cliff, point, mean, _ = csv.DictReader(Path("sweep/report.csv").read_text("utf-8-sig").splitlines())
    lengths = [logs.read(run)[-1]["eval/length"] for run in runs()]
    assert float(mean["value"]) == pytest.approx(np.mean(lengths)) and mean["env"] == "2 envs"
    assert (point["published_method"], point["published_score"], cliff["band"]) == ("'=1+1", "-2.5", "range of seeds")
    assert "95%" not in Path("sweep/report.md").read_text() and Path("sweep/curves.pdf").read_bytes()[:4] == b"%PDF"
    assert "no run is finished with eval/typo" in refusal("sweep", "--metric=eval/typo", module=report)


def test_a_report_of_nothing():
    assert "no runs" in refusal(".", module=report) and "not a folder" in refusal("nowhere", module=report)


def test_statistics_by_hand():
    centre, low, high, band = across_seeds(np.array([-900.0, 1, 2, 3, 4, 5, 6, 900]))
    assert low < centre == 3.5 < high and band == "95% interval"
    assert across_seeds(np.array([1.0, 3.0])) == (2, 1, 3, "range of seeds")
    for count in range(1, 12):
        values = np.random.default_rng(count).normal(size=(count, 3))
        assert across_seeds(values).centre == pytest.approx(trim_mean(values, 0.25))
    found = across_tasks([np.zeros(10), np.ones(5), np.full(5, 2), np.arange(98.0, 103)])
    assert [found["mean"].centre, *found["IQM"][:3]] == pytest.approx([25.75, 1.5, 1.5, 1.5])
    assert 25.3 < found["mean"].low < 25.75 < found["mean"].high < 26.2  # no draw mixes the tasks
    assert across_tasks([np.arange(2.0)] * 3)["mean"].band == ""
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


@pytest.mark.slow
def test_a_byte_order_mark_is_read_in_a_launchers_workers():
    Path("conf/env").mkdir(parents=True)
    Path("conf/env/mine.yaml").write_text("# @package _global_\nenv: {id: 'toys:Point-v0'}\nsteps: 5\n", "utf-8-sig")
    launch = ["-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=sweep", "--config-dir=conf"]
    result = spawn("-m", "rlloop.train", *launch, "env=mine", "seed=0,1", "eval.episodes=0", "backend=torch")
    assert [summary(run)["steps"] for run in runs()] == [5, 5], result.stderr


def test_folder_names_keep_to_what_windows_allows(monkeypatch):
    assert sweep._folder_name("env.id=toys:Point-v0") == "env.id=toys:Point-v0"  # as released, so that sweeps go on
    monkeypatch.setattr(sweep, "_FORBIDDEN", sweep._ON_WINDOWS)
    names = {sweep._folder_name(f"env.id=toys{mark}Point") for mark in ':*?"<>|_'}
    assert len(names) == 8 and all(re.fullmatch(r"[\w.,=]+", name) for name in names)


def test_the_report_tells_apart_envs_that_functions_made():
    def pendulum(gravity):
        return lambda: gym.make("Pendulum-v1", g=gravity, max_episode_steps=5)

    for gravity, seed in [(5.0, 0), (5.0, 1), (10.0, 0), (10.0, 1)]:
        learn(pendulum(gravity), f"sweep/{gravity}_{seed}", f"seed={seed}", "steps=10", "eval.episodes=1")
    learn(lambda: gym.make("toys:Point-v0"), "sweep/point", "steps=10", "eval.episodes=1")
    groups = group_runs(find_runs([Path("sweep")])[0])
    assert [(group.env, len(group.runs)) for group in groups] == [("Pendulum-v1", 2)] * 2 + [("Point-v0", 1)]
    assert "g=10.0" in groups[0].label
