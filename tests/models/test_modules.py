"""A user's network, as `model.network`."""

import numpy as np
import pytest
import torch
import toys
from helpers import POINT, call, learn, refusal, training_state

import rlloop
from rlloop import evaluate, train
from rlloop.run import logs

NETWORK = "model.network=toys.Network"


@pytest.mark.parametrize("value", ["value=none", "planner.offsets=false", "value=learned"])
def test_it_resumes_exactly_and_leaves_the_global_generator_alone(value):
    settings, before = [*POINT, NETWORK, "model.kwargs.width=8", value], torch.get_rng_state()
    call(train, *settings, "hydra.run.dir=whole")
    call(train, *settings, "steps=33", "hydra.run.dir=parts")
    assert torch.get_rng_state().equal(before)
    torch.rand(5)
    call(train, "resume=parts", "steps=60")
    assert training_state("whole") == training_state("parts")


def test_it_learns_saves_and_loads_only_on_trust(tmp_path):
    settings = {"model": {"network": toys.Network, "kwargs": {"width": 32, "dropout": 0.0}, "updates": 4}}
    trained = rlloop.learn("Point-v0", settings | {"steps": 250, "eval.episodes": 0, "value": "none", "device": "cpu"})
    assert logs.read(trained.run_dir)[-1]["model/holdout_error"] < 0.1
    first, second, _ = trained._parts.model.net._modules
    assert first.layers[0].weight.shape == (32, 4) and not first.layers[0].weight.equal(second.layers[0].weight)
    assert (first.gain == 1).all() and first.layers[1].running_mean.any()
    trained.save("kept")
    with pytest.raises(rlloop.UserError, match=r"model.network toys.Network.*trust=True"):
        rlloop.load("kept")
    action = trained.act([0.5, 0.5])
    assert np.array_equal(rlloop.load("kept", trust=True).act([0.5, 0.5]), action)
    assert rlloop.load("kept", overrides=[NETWORK, "planner=gradient"]).act([0.5, 0.5]).shape == (2,)
    call(evaluate, f"run={trained.run_dir}", "episodes=1")
    with pytest.raises(rlloop.UserError, match="weights do not fit"):
        rlloop.load("kept", overrides=["model.network=test_modules.Other"])


class Other(torch.nn.Linear):
    def __init__(self, n_in, n_out, **ignored):
        super().__init__(n_in, n_out)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (f"{NETWORK} model.kwargs.extra=1", "gave shape (1, 10) for inputs of shape (1, 4)"),
        (f"{NETWORK} +model.kwargs.depth=1", "unexpected keyword argument 'depth'"),
        (f"{NETWORK} backend=fused", "model.network has no fast path"),
        ("model.network=toys.Constant", "must be a torch.nn.Module"),
        ("model.network=toys.Absent", "has no Absent"),
        ("model.kwargs.width=3", "model.network, which is not set"),
    ],
)
def test_it_is_refused_before_the_first_step(arguments, words, monkeypatch):
    monkeypatch.setenv("TOY_STOP", "raise:1")
    assert words in refusal(*POINT, *arguments.split())


def test_a_class_with_no_import_path(tmp_path):
    class Local(Other):
        pass

    with pytest.raises(rlloop.UserError, match="top level"):
        rlloop.learn("Point-v0", {"model.network": Local})
    assert learn("Point-v0", tmp_path, "model.network=torch.nn.Linear").config["model"]["network"] == "torch.nn.Linear"
