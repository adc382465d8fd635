"""What the kernels need of Numba's cache and threads."""

import shutil
from pathlib import Path

import pytest
from helpers import ROOT, TINY, spawn

USER = """
from caching import kernel
from helper import constant

@kernel("i8()")
def answer():
    return constant()

print(answer(), sum(answer.stats.cache_hits.values()))
"""


def answer_with(constant, **variables):
    shutil.copy(ROOT / "rlloop/backends/kernels/caching.py", ".")
    Path("helper.py").write_text(f"from numba import njit\nconstant = njit(lambda: {constant})\n")
    if not Path("user.py").exists():
        Path("user.py").write_text(USER)
    return spawn("user.py", **variables).stdout.split()


def test_an_edit_of_another_kernels_file_is_compiled():
    assert [answer_with(constant) for constant in (1, 1, 22)] == [["1", "0"], ["1", "1"], ["22", "0"]]


def test_it_runs_where_no_cache_can_be_written():
    Path("__pycache__").touch()
    assert answer_with(3, HOME="/dev/null", XDG_CACHE_HOME="/dev/null", NUMBA_CACHE_DIR="") == ["3", "0"]


@pytest.mark.slow
def test_two_threads_plan_at_once_on_the_workqueue_layer():
    script = f"""
import concurrent.futures, numpy as np, rlloop
run = rlloop.learn("toys:Point-v0", {TINY!r}).run_dir
controllers = [rlloop.load(run, overrides=["threads=2", "planner.population=512"]) for _ in range(2)]
with concurrent.futures.ThreadPoolExecutor(2) as pool:
    list(pool.map(lambda one: [one.predict(np.zeros((16, 2))) for _ in range(30)], controllers))
"""
    result = spawn("-c", script, NUMBA_THREADING_LAYER="workqueue", NUMBA_NUM_THREADS="2")
    assert result.returncode == 0, result.stderr
