"""python -m rlloop.deploy run=RUN out=DIR format=onnx|c [prefix=rlloop] [preview=true] [KEY=VALUE ...]"""

import re
import sys
import tempfile
from pathlib import Path

from rlloop.api import load
from rlloop.commands.cli import command
from rlloop.deploy import c_source, onnx_graph
from rlloop.deploy.manual import write_manual
from rlloop.deploy.portable import Portable
from rlloop.run.files import writing
from rlloop.support.errors import UserError
from rlloop.support.machine import computing
from rlloop.support.parsing import parse

_DEFAULTS = {"run": "", "out": "", "format": "", "prefix": "rlloop", "preview": "false"}
_FORMATS = {"onnx": onnx_graph.export, "c": c_source.export}


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__)
        return
    with command():
        pairs = [argument.partition("=")[::2] for argument in sys.argv[1:]]
        own = _DEFAULTS | {key: value.strip("'\"") for key, value in pairs if key in _DEFAULTS}
        if not (own["run"] and own["out"] and own["format"].lower() in _FORMATS):
            raise UserError(f"name the run, the folder and the format: {__doc__}")
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", own["prefix"]):
            raise UserError(f"prefix={own['prefix']} must be a name in C: a letter, and then letters, digits or _")
        overrides = [argument for argument in sys.argv[1:] if argument.partition("=")[0] not in _DEFAULTS]
        out = Path(own["out"]).expanduser().absolute()
        print(
            _deploy(
                own["run"], out, own["format"].lower(), own["prefix"], parse(bool, own["preview"], "preview"), overrides
            )
        )
        print(f"Wrote {out}; start with its README.md")


def _deploy(run: str, out: Path, kind: str, prefix: str, preview: bool, overrides: list[str]) -> str:
    """The folder appears only once it has passed its check."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"out={out} must be a new or empty folder")
    with computing(1):
        portable = Portable(
            load(run, "cpu", [*overrides, "backend=torch", "threads=1"], trust=True), preview or kind == "c"
        )
        if preview and not portable.previews:
            raise UserError("preview=true needs set-points, disturbances or prices in signals.*")
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(".partial", out.name, out.parent)
        with scratch as parent:
            (folder := Path(parent, "export")).mkdir()
            verdict, memory = _FORMATS[kind](portable, folder, prefix)
            write_manual(portable, folder, kind, prefix, memory)
            with writing(out):
                out.mkdir(exist_ok=True)
                for file in folder.iterdir():
                    file.rename(out / file.name)
    return verdict


if __name__ == "__main__":
    main()
