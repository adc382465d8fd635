"""Each example runs as a user would run it, and the first figure of its last line is as it should be."""

import json
import re
from pathlib import Path

import pytest
from helpers import ROOT, spawn

RANGES = {
    "own_env": (45, 55),
    "own_loop": (0, 0.1),
    "own_planner": (-250, 0),
    "own_loss": (-300, 0),
    "demonstrations": (85, 100),
    "preview_prices": (0, 0.6),
    "switch": (0, 0.5),
    "known_physics": (1.95, 2.05),
}


def last_line(name):
    result = spawn(ROOT / f"examples/{name}.py")
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1]


def test_each_is_listed_and_tested():
    names = {path.stem for path in (ROOT / "examples").glob("*.py")}
    assert (
        names == {*RANGES, "log_to_c"} == set(re.findall(r"`(\w+)\.py` \|", (ROOT / "examples/README.md").read_text()))
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", RANGES)
def test_its_figure(name):
    low, high = RANGES[name]
    assert low <= float(re.search(r"-?\d[\d.]*", last_line(name))[0]) <= high


@pytest.mark.slow
def test_a_log_becomes_a_report_and_c():
    assert all(Path(word).is_file() for word in last_line("log_to_c").split()[1::2])


def test_the_notebook_runs_and_holds_its_pictures():
    cells = json.loads((ROOT / "examples/pendulum.ipynb").read_text())["cells"]
    names = {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        exec("".join(cell["source"]), names)
    pictures = [output for cell in cells for output in cell.get("outputs", []) if "image/png" in output["data"]]
    assert len(pictures) == len(names["plt"].get_fignums()) == 3 and names["observations"][-1, 0] > 0.95
    names["plt"].close("all")
