import json
from pathlib import Path

import numpy as np
import pytest
from helpers import POINT, TINY, call, refusal, training_state
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlloop import evaluate, train
from rlloop.results import diagnostics
from rlloop.run import logs


def result():
    return json.loads(Path("run/evaluation/result.json").read_text())


def test_it_repeats_the_runs_own_evaluation_and_changes_nothing(capsys):
    call(train, *POINT, "eval.episodes=6", "hydra.run.dir=run")
    before = training_state("run")
    call(evaluate, "run=run", "episodes=6", "device=cpu")
    first = result()
    assert first["mean_return"] == pytest.approx(logs.read(Path("run"))[-1]["eval/return"])
    assert first["interval"][0] < first["mean_return"] < first["interval"][1]
    assert 0 < first["latency_ms"]["median"] <= first["latency_ms"]["p99"]
    assert "95% interval" in capsys.readouterr().out
    call(evaluate, "run=run", "episodes=6", "planner=mppi")
    assert result()["planner"] == "mppi" and result()["returns"] != first["returns"]
    assert training_state("run") == before


def test_the_pictures_reach_the_folder_and_tensorboard():
    call(train, *TINY, "hydra.run.dir=run")
    call(evaluate, "run=run", "episodes=1", "video=true", "+env.kwargs.max_episode_steps=12")
    assert Image.open("run/evaluation/video.gif").n_frames == 13
    assert set(EventAccumulator("run/evaluation").Reload().Tags()["images"]) == {"eval/video", "eval/diagnostics"}
    assert result()["interval"] is None


def test_the_errors_of_a_perfect_model_and_of_predicting_no_change():
    real = np.tile(np.arange(3.0)[None, :, None], (2, 1, 2))
    errors = diagnostics.errors(real, np.stack([real + 1, real - 1]))
    assert not errors["model"].any()
    np.testing.assert_allclose(errors["predict no change"], np.array([1, 2]) / np.std([0, 1, 2]))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("episodes=3", "name the run"),
        ("run=nowhere", "no checkpoint"),
        ("run=run episodes=0", "episodes must be at least 1"),
        ("run=run episdes=3", "episdes"),
        ("run=run video=true", "rgb_array"),
        ("run=run model.members=9", "cannot change"),
        ("run=run env.id=Pendulum-v1", "spaces"),
    ],
)
def test_bad_requests(arguments, words):
    call(train, *POINT, "steps=20", "hydra.run.dir=run")
    assert words in refusal(*arguments.split(), module=evaluate)
