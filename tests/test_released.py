"""Stored runs open whole. The manual's examples, in test_docs.py, hold the public names."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, call, stored

import rlloop
from rlloop import train
from rlloop.run import checkpoint, formats, logs

FIXTURES = ROOT / "tests/fixtures"
RUNS = sorted(path.name for path in FIXTURES.glob("format*"))


def test_there_is_a_stored_run_of_each_format():
    assert {checkpoint.read(FIXTURES / run)["version"] for run in RUNS} == set(range(1, formats.VERSION + 1))


@pytest.mark.parametrize("backend", ["fused", "torch"])
@pytest.mark.parametrize("run", [*RUNS, "table3", "table6"])
def test_a_stored_run_forecasts_values_and_acts_as_it_did(run, backend):
    controller = rlloop.load(FIXTURES / run, overrides=[f"backend={backend}"])
    known = dict(np.load(FIXTURES / run / "forecast.npz"))
    for name, got in controller.imagine(known["obs"], known["actions"])._asdict().items():
        if name in known:
            np.testing.assert_allclose(got, known[name], atol=1e-4)
    if "acted" not in known:
        return
    if "values" in known:
        value, z = controller._parts.value, controller._parts.model.from_past(torch.from_numpy(known["states"]), None)
        np.testing.assert_allclose(value(z), known["values"], rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(value.act(z), known["priors"], atol=1e-4)
    acted = np.array([(controller.reset(), controller.act(obs))[1] for obs in known["states"]])
    # The search is random and may improve, so its actions need only be near the stored ones.
    assert np.abs(acted - known["acted"]).mean() < 0.25 * np.abs(known["acted"] - known["acted"].mean(0)).mean()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_resumes_in_mid_episode_with_its_rows_and_logs(run):
    shutil.copytree(FIXTURES / run, "run")
    rows, lines = stored("run"), logs.read(Path("run"))
    count = len(rows["states"])
    call(train, "resume=run", f"steps={count + 50}")
    after = stored("run")
    assert all(after[name][:count].equal(rows[name]) for name in ("states", "actions", "rewards", "truncated"))
    assert len(after["states"]) == count + 50 and logs.read(Path("run"))[: len(lines)] == lines
    assert any("model/loss" in line for line in logs.read(Path("run"))[len(lines) :])


@pytest.mark.parametrize("run", [run for run in RUNS if run < "format3"])
def test_old_optimiser_states_keep_their_meaning(run):
    """Their moments were stored with the bias already corrected."""
    stored, now = (
        read(FIXTURES / run / "checkpoint.pt")["training"]["learning"]["optimisers"]
        for read in (torch.load, checkpoint.read)
    )
    for name, then in (("model.adam",) * 2, ("value.critics",) * 2, ("value.actor", "value.prior")):
        bias = 1 - torch.tensor([[0.9], [0.99]]) ** now[f"{name}.steps"]
        kept, old = (
            (x[:, x[1] > 0]) for x in (now[f"{name}.moments"], stored[f"{then}.moments"])
        )  # critics have grown
        torch.testing.assert_close(kept / bias, old)
