"""What the benchmarks share: result files, training runs, interleaved timing, and the peers' process."""

import argparse
import json
import platform
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

import rlloop
from rlloop.run import folder, logs
from rlloop.run.files import write_text

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results"
Timer = Callable[[], float]
"""Does some work and gives the seconds that it took."""


def save(name: str, rows: Sequence[Mapping[str, Any]], where: Path = RESULTS) -> None:
    """One JSON object a line, after one that describes the machine."""
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    cpu = names[0].partition(": ")[2] if names else platform.processor()
    machine = {"cpu": cpu, "simd": torch.backends.cpu.get_cpu_capability(), "torch": torch.__version__}
    lines = [json.dumps(_short(row)) + "\n" for row in ({"machine": machine}, *rows)]
    write_text(where / f"{name}.jsonl", "".join(lines))
    print(f"Wrote {where / name}.jsonl", flush=True)


def read(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (RESULTS / f"{name}.jsonl").read_text().splitlines()[1:]]


def shown(row: dict[str, Any]) -> dict[str, Any]:
    print(json.dumps(_short(row)), flush=True)
    return row


def _short(node: Any) -> Any:
    if isinstance(node, Mapping):
        return {key: _short(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_short(value) for value in node]
    return float(f"{node:.5g}") if isinstance(node, float) else node


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as path:
        yield Path(path)


def run_cases(name: str, description: str | None, *cases: Callable[[Path], Iterator[dict[str, Any]]]) -> None:
    """Runs those that the command line names, each in a scratch folder, and saves their rows."""
    parser, known = argparse.ArgumentParser(description=description), {case.__name__: case for case in cases}
    parser.add_argument("cases", nargs="+", choices=known)
    for case in parser.parse_args().cases:
        with scratch() as root:
            save(f"{name}_{case}", [shown(row) for row in known[case](root)])


def train(overrides: str, path: Path, device: str = "cpu") -> dict[str, Any]:
    """Trains in `path`, or continues there. The curve's rows are step, seconds of training and return."""
    rlloop.learn(None, [f"device={device}", *overrides.split(), f"hydra.run.dir={path}"])
    return outcome(path)


def outcome(path: Path) -> dict[str, Any]:
    summary = json.loads((path / folder.SUMMARY).read_text())
    curve = [[r["step"], r["train/seconds"], r["eval/return"]] for r in logs.read(path) if "eval/return" in r]
    return {key: summary[key] for key in ("backend", "train_seconds", "eval_seconds")} | {"curve": curve}


def timer(work: Callable[[], object], calls: int = 1) -> Timer:
    def seconds() -> float:
        began = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - began) / calls

    return seconds


def interleave(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    """Each one's median milliseconds. They take turns, so that a busy machine slows all alike."""
    times = np.array([[seconds() for seconds in timers.values()] for _ in range(rounds + 1)])
    return dict(zip(timers, (1e3 * np.median(times[1:], 0)).tolist(), strict=True))


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function of an experiment's module where peak memory is its own."""
    module = f"experiments.{Path(function.__code__.co_filename).stem}"
    code = f"import json, {module} as m; print(json.dumps(m.{function.__name__}(*{args!r})))"
    output = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, cwd=HERE.parent)
    return json.loads(output.stdout.splitlines()[-1])


def peak_mb() -> float:
    """This process's peak resident memory, on Linux."""
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 / 1e6


@contextmanager
def peers(script: str = "peers") -> Iterator[Callable[..., Any]]:
    """Gives `call(name, **arguments)`, which runs a function of that script in an environment of its own."""
    home = HERE.parent / ".peers" / script
    python, wanted = home / "bin/python", (HERE / f"{script}.txt").read_text()
    if not (home / "installed").exists() or (home / "installed").read_text() != wanted:
        venv.create(home, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", HERE / f"{script}.txt"], check=True)
        (home / "installed").write_text(wanted)
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-P", HERE / f"{script}.py"], **pipes) as process:

        def call(name: str, **arguments: Any) -> Any:
            print(json.dumps([name, arguments]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call
