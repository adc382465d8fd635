import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hatchling.builders.wheel import WheelBuilder
from helpers import POINT, ROOT, TINY, call, refusal, spawn
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlloop
from rlloop import train
from rlloop.run import folder, logs


def test_pendulum_really_learns_and_the_run_shows_it(tmp_path):
    overrides = ["device=cpu", "seed=7", "steps=600", "eval.every=0", "eval.episodes=10", "hydra.run.dir=run"]
    result = spawn("-m", "rlloop.train", *overrides)
    assert (result.returncode, result.stderr) == (0, "")  # in a pipe, the progress bar is quiet
    assert "The run is in run" in result.stdout and "resume=run" in result.stdout
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["precision"] == "float32"
    assert summary["eval_return"] > -220  # random actions get about -1200
    assert (summary["backend"], summary["steps"], summary["planner"], summary["finished"]) == (
        "fused",
        600,
        "cem",
        True,
    )
    wanted = {"train/return", "eval/return", "model/loss", "model/holdout_error", "planner/latency_ms", "buffer/fill"}
    board = EventAccumulator("run").Reload()
    assert wanted <= set(board.Tags()["scalars"]) and wanted <= set(logs.read(tmp_path / "run")[-1])
    assert board.PluginTagToContent("hparams")


def test_the_wheel_trains_outside_the_checkout(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall("site")
    script = "import rlloop.train, rlloop.config.defaults as s; print(s.CONFIG_DIR); rlloop.train.main()"
    result = spawn("-c", script, *TINY, "backend=torch", PYTHONPATH=str(tmp_path / "site"))
    assert result.returncode == 0 and str(tmp_path / "site/rlloop/configs") in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("stpes=10", "did you mean steps?"),
        ("+stpes=10", "did you mean steps?"),
        ("+model.member=2", "did you mean model.members?"),
        ("+planner.horizn=2", "did you mean planner.horizon?"),
        ("planner.temperature=2", "unknown key planner.temperature"),
        ("planner=cme", "use one of cem, gradient, icem, mppi, random"),
        ("env=Pendulum-v1", "env=gym env.id="),
        ("steps=-1", "steps must be at least 0"),
        ("steps=1.5", "steps must be a whole number"),
        ("steps=0", "nothing to learn from"),
        ("steps=1,2", "sweep"),
        ("steps=(", "cannot read"),
        ("discount=2", "discount must be from 0 to 1"),
        ("precision=bfloat16", "use auto or float32"),
        ("discount=nan", "finite number"),
        ("model.hidden=[8,0]", "model.hidden[1]"),
        ("planner.momentum=3", "planner.momentum"),
        ("backend=fast", "one of auto, torch, fused"),
        ("device=gpu", "auto, cpu, cuda or cuda:N"),
        ("env=gym", "env.id is not set"),
        ("env.id=Pendulm-v1", "env.id=Pendulm-v1 is unknown"),
        ("env.id=nowhere:Env-v0", "no module nowhere"),
        ("env.id=toys:Uninstalled-v0", "needs a package"),
        ("env.kwargs.g=3", "write +env.kwargs.g="),
        ("+env.kwargs.gravity=3", "it takes render_mode, g"),
        ("env.wrappers=[{max_episode_steps:3}]", "needs a _target_"),
        ("buffer.capacity=1e13", "lower buffer.capacity"),
        ("planner.population=1e11", "lower planner.population"),
        ("reward=toys.wrong_shape", "wrong_shape returned shape"),
        ("resume=nowhere", "no run in that folder"),
    ],
)
def test_bad_input_is_one_message_and_leaves_no_folder(arguments, words):
    assert words in refusal(*arguments.split())
    assert not list(Path("outputs").glob("*"))


def test_no_cuda_is_one_line():
    result = spawn("-m", "rlloop.train", "env=pendulum", "device=cuda", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "device=cpu" in result.stderr


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    assert '-m pip install "rlloop[datasets]"' in refusal("dataset=some/data-v0")


def test_a_fault_in_the_users_code_keeps_its_traceback():
    with pytest.raises(KeyError, match="a fault in the env") as fault:
        call(train, *TINY, "env.id=toys:Counting-v0", "+env.kwargs.bad=raise")
    assert fault.traceback[-1].path.name == "toys.py"


def test_wrappers_counts_and_odd_folder_names():
    wrappers = "env.wrappers=[{_target_:gymnasium.wrappers.TimeLimit,max_episode_steps:4}]"
    call(train, *POINT, wrappers, "steps=2e1", "buffer.capacity=1_000", "hydra.run.dir=año=1,b (c)")
    call(train, "resume=año=1,b (c)", "steps=24")
    assert [line["step"] for line in logs.read(Path("año=1,b (c)")) if "train/return" in line] == [4, 8, 12, 16, 20, 24]


def test_an_env_with_no_time_limit_is_evaluated_with_a_warning():
    with pytest.warns(UserWarning, match="eval.max_steps=7"):
        call(
            train,
            *TINY,
            "env.id=toys:Counting-v0",
            "+env.kwargs.length=-1",
            "eval.episodes=1",
            "eval.max_steps=7",
            "hydra.run.dir=run",
        )
    assert logs.read(Path("run"))[-1]["eval/return"] == 7


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_users_own_yaml_files(encoding, newline):
    files = {
        "env/péndulo.yaml": "# @package _global_\n# größe\nenv:\n  id: toys:Point-v0\nsteps: 3e1\nseed: 1e1\n",
        "planner/mine.yaml": "_target_: toys.Constant\nlevel: 25e-2\n",
    }
    for name, text in files.items():
        Path("conf", name).parent.mkdir(parents=True)
        Path("conf", name).write_text(text, encoding=encoding, newline=newline)
    call(
        train,
        "env=péndulo",
        "planner=mine",
        "value=none",
        "eval.episodes=1",
        "hydra.run.dir=run",
        "--config-dir",
        "conf",
    )
    assert folder.read_config(Path("run"))["steps"] == 30
    assert np.array_equal(rlloop.load("run", trust=True).act([0, 0]), [0.25, 0.25])


def test_a_preset_without_its_package_line():
    Path("conf/env").mkdir(parents=True)
    Path("conf/env/mine.yaml").write_text("# Mine\n# @package _global_\nenv: {id: CartPole-v1}\n")
    assert "first line `# @package _global_`" in refusal("--config-dir=conf", "env=mine")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [("cem", b"{}", "rename the file"), ("mine", b"a: [", "mine.yaml"), ("mine", "a: 1".encode("utf-16"), "not UTF-8")],
)
def test_yaml_files_that_cannot_work(name, content, words):
    Path("conf/planner").mkdir(parents=True)
    Path(f"conf/planner/{name}.yaml").write_bytes(content)
    assert words in refusal("--config-dir=conf", f"planner={name}")
