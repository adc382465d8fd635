"""The C export: the runtime as it ships, and the numbers as headers."""

import os
import re
import shlex
import subprocess
import tempfile
import textwrap
from pathlib import Path

import numpy as np

from rlloop.deploy.c_numbers import Numbers, numbers_of
from rlloop.deploy.c_physics import literal, physics_source
from rlloop.deploy.portable import Portable
from rlloop.deploy.vectors import NEEDED, make_vectors
from rlloop.support.errors import UserError

RUNTIME = Path(__file__).parent / "runtime"
_HEADER = """/* A controller that rlloop made. README.md lists the signals, in order. */
#ifndef RLLOOP_CONTROLLER_H
#define RLLOOP_CONTROLLER_H

#define RLLOOP_OBSERVATIONS {}
#define RLLOOP_ACTIONS {}
#define RLLOOP_STATE {}
#define RLLOOP_HORIZON {}
#define RLLOOP_PREVIEW_COLUMNS {}

#ifdef __cplusplus
extern "C" {{
#endif

/* The floats in a state. Zeros are an episode's start. */
int rlloop_state_size(void);

/* One decision: fills `action`, updates `state`, and gives 0.
 * `previous_action` is what was really applied. NULL or NaN stands for the last action given, or at the start, for
 * unknown. If it cannot believe `obs`, and cannot predict through it, it gives 1 and holds the previous action. */
int rlloop_act(const float *obs, const float *previous_action, float *state, float *action);

/* The same with a preview: RLLOOP_HORIZON rows, from the next reading on, of the observation's columns that are no
 * outputs. NaN holds the value before it. */
int rlloop_act_preview(const float *obs, const float *preview, const float *previous_action,
    float *state, float *action);

#ifdef __cplusplus
}}
#endif
#endif
"""


def export(portable: Portable, folder: Path, prefix: str) -> tuple[str, str]:
    """-> the verdict of its check, and what memory it needs."""
    numbers, vectors, examples = numbers_of(portable), make_vectors(portable), folder / "examples"
    functions = "".join(
        f"#define {name.upper()}_FUNCTION {prefix}_{name}\n" for name in ("act", "act_preview", "state_size")
    )
    known = {"VECTORS": len(vectors.obs), "NEEDED": NEEDED, "MEMORY": numbers["MEMORY"]}
    header = _HEADER.format(portable.observed, portable.sizes[1], sum(portable.sizes), *portable.preview_shape)
    source = (RUNTIME / "controller.c").read_text()
    for name in ("linear_mpc.c", "nonlinear_mpc.c"):  # users build one file
        source = source.replace(f'#include "{name}"\n', (RUNTIME / name).read_text())
    physics = physics_source(getattr(portable.parts.model, "physics", None))
    files = {
        folder / "controller.h": _prefixed(header, prefix),
        folder / "controller.c": source,
        folder / "weights.h": "/* For controller.c alone. */\n" + functions + _declared(numbers) + physics,
        examples / "vectors.h": _declared(known | {name.upper(): x for name, x in vectors._asdict().items()}),
        **{examples / name: _prefixed((RUNTIME / name).read_text(), prefix) for name in ("example.c", "selftest.c")},
    }
    examples.mkdir()
    for path, text in files.items():
        path.write_text(text)
    with tempfile.TemporaryDirectory() as build:
        compiler, program = shlex.split(os.environ.get("CC", "cc")), Path(build, "selftest")
        sources = [path.absolute() for path in (folder / "controller.c", examples / "selftest.c")]
        _run([*compiler, "-std=c99", "-O2", "-fstack-usage", *sources, "-lm", "-o", program], build)
        frames = [line.split("\t")[1] for file in Path(build).glob("*controller.su") for line in file.open()]
        verdict = _run([program], build)
    constants = 4 * sum(np.size(_array(x)) for x in numbers.values() if not isinstance(x, int | float))
    sizes = f"{constants:,} bytes of constants, {4 * sum(portable.sizes):,} of state"
    return verdict, f"It needs {sizes}, and at most about {sum(map(int, frames)):,} of stack, beside its code."


def _prefixed(text: str, prefix: str) -> str:
    return re.sub(r"\b(rlloop|RLLOOP)_", lambda found: f"{prefix if found[1].islower() else prefix.upper()}_", text)


def _declared(numbers: Numbers) -> str:
    lines = [
        f"#define {name} ({literal(x)})" if x < 0 else f"#define {name} {literal(x)}"
        for name, x in numbers.items()
        if isinstance(x, int | float)
    ]
    for name, given in numbers.items():
        if not isinstance(given, int | float):
            array = _array(given).ravel()
            kind, items = "float" if array.dtype.kind == "f" else "int", ", ".join(map(literal, array.tolist()))
            # C has no empty arrays, and a compiler that sees a short one warns of code that never runs.
            size = len(array) or ("SIZE + INPUTS + 1" if "SIZE" in numbers else 1)
            lines.append(textwrap.fill(f"static const {kind} {name}[{size}] = {{{items or 0}}};", 120))
    return "\n".join(lines) + "\n"


def _array(given: object) -> np.ndarray:
    return np.array(given, int) if isinstance(given, list) else np.asarray(given)


def _run(command: list, folder: str) -> str:
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    except OSError as error:
        raise UserError(f"the export checks itself with this machine's C compiler ({error}): set CC") from error
    if result.returncode:
        lines = (result.stdout + result.stderr).strip().splitlines() or [f"exit code {result.returncode}"]
        raise UserError(f"the export failed its check: {next((line for line in lines if 'error' in line), lines[-1])}")
    return result.stdout.strip()
