"""python -m rlloop.evaluate run=RUN [episodes=20] [seed=1000] [video=true] [--config-dir DIR] [KEY=VALUE ...]"""

import os
import sys

from rlloop.commands.assessment import Request, assess
from rlloop.commands.cli import command
from rlloop.support.errors import UserError
from rlloop.support.parsing import parse

_DEFAULTS = {"run": "", "episodes": "20", "seed": "1000", "video": "false", "device": "auto"}


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__)
        return
    with command():
        pairs = [argument.partition("=")[::2] for argument in sys.argv[1:]]
        own = _DEFAULTS | {key: value.strip("'\"") for key, value in pairs if key in _DEFAULTS}
        if not own["run"]:
            raise UserError(f"name the run: {__doc__}")
        video = {"true": True, "false": False}.get(own["video"].lower(), own["video"])
        request = parse(Request, own | {"video": video})
        if request.video and sys.platform == "linux" and "DISPLAY" not in os.environ:
            os.environ.setdefault("MUJOCO_GL", "egl")
        result = assess(request, [argument for argument in sys.argv[1:] if argument.partition("=")[0] not in _DEFAULTS])
    interval = " (95% interval {:.1f} to {:.1f})".format(*result["interval"]) if result["interval"] else ""
    print(f"{result['env']}, {result['planner']}, {request.episodes} episode(s) from seed {request.seed}")
    print(f"mean return {result['mean_return']:.1f}{interval}")
    success = "" if result["success"] is None else f", and {result['success']:.0%} succeeded"
    print(f"{result['terminated']:.0%} of the episodes terminated{success}")
    held = (f"{share:.0%} at {steps} step(s)" for steps, share in result["coverage"].items())
    print("the 90% intervals held", " and ".join(held))
    print("decision latency: median {median:.2f} ms, 99th percentile {p99:.2f} ms".format(**result["latency_ms"]))
    print("wrote", *result["files"], sep="\n  ")


if __name__ == "__main__":
    main()
