import signal
import sys

import absl.logging
import pytest
import torch

torch.set_num_threads(1)
torch.manual_seed(0)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and nohup ignores this one
# Hydra closes the logging handlers that it finds, and this one would take pytest's captured stream with it.
absl.logging.get_absl_handler().python_handler.stream = sys.__stderr__


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
