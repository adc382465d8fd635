"""The ONNX export: a trace of the reference, so that there is no second implementation."""

import logging
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlloop.deploy.portable import Portable
from rlloop.deploy.vectors import NEEDED, make_vectors
from rlloop.support.errors import UserError, first_cause, require

RUNTIME = Path(__file__).parent / "runtime"
OPSET = 20  # the exporter's default changes with torch


def export(portable: Portable, folder: Path, prefix: str) -> tuple[str, str]:
    """-> the verdict of its check, and what memory it needs."""
    for package in ("onnx", "onnxscript", "onnxruntime"):
        require(package, "deploy")
    vectors = make_vectors(portable)  # which also fills the tables that a trace must not fill
    names = ["obs", "previous_action", "state", *["preview"] * portable.previews]
    settings: dict[str, Any] = {"input_names": names, "opset_version": OPSET}
    settings["output_names"] = ["action", "next_state"]
    logger = logging.getLogger("torch.onnx")
    level, logger.level = logger.level, logging.ERROR
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            example = tuple(torch.tensor(getattr(vectors, name)[1]) for name in names)
            program = torch.onnx.export(
                portable.eval(), example, dynamo=True, verbose=False, optimize=False, **settings
            )
    except torch.onnx.OnnxExporterError as error:
        advice = "your planner, network and functions must not branch on a tensor's value, or leave torch"
        raise UserError(f"the decision could not be traced ({first_cause(error)}): {advice}") from error
    finally:
        logger.setLevel(level)
    assert program is not None
    # The exporter's own optimiser takes time as the square of the nodes, and a runtime does that work on loading.
    optimizer = require("onnxscript.optimizer", "deploy")
    optimizer.fold_constants(program.model, onnx_shape_inference=False)
    optimizer.remove_unused_nodes(program.model)
    for node in program.model.graph.all_nodes():  # they name this machine's files, and are most of the size
        node.metadata_props.clear()
    program.save(folder / "controller.onnx", external_data=False)

    (examples := folder / "examples").mkdir()
    np.savez_compressed(examples / "vectors.npz", **vectors._asdict(), needed=NEEDED)
    for name in ("selftest", "example"):
        shutil.copy(RUNTIME / f"{name}.py.txt", examples / f"{name}.py")
    result = subprocess.run([sys.executable, examples / "selftest.py"], capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"the export failed its check: {(result.stdout + result.stderr).strip().splitlines()[-1]}")
    return result.stdout.strip(), f"The file is {(folder / 'controller.onnx').stat().st_size:,} bytes."
