"""What Hydra runs for each job. Importable, so that launchers can send it to other processes."""

import json
import sys
import traceback
from contextlib import chdir, suppress
from pathlib import Path
from shlex import quote
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from rlloop.config.composition import resolve, to_plain
from rlloop.config.schema import parse_config
from rlloop.run import folder
from rlloop.run.files import write_text
from rlloop.runner.training import train
from rlloop.support.errors import UserError

_LUCK = 0.05  # a gain of up to this share of the warm-up's return is none


class JobFailed(BaseException):
    """Carries a fault, its cause, past Hydra's handlers and those for config errors."""


def job(composed: DictConfig) -> float | None:
    """Gives the final evaluation return, for sweepers that optimise."""
    hydra = HydraConfig.get()
    made = Path(hydra.runtime.output_dir)
    try:
        tree, path = resolve(to_plain(composed), hydra.overrides.task, made)
        with chdir(Path.cwd()):  # an env may leave it, and a sweep's next job has relative paths
            _, summary = train(parse_config(tree), path)
    except Exception as error:
        if hydra.mode != RunMode.MULTIRUN:
            raise JobFailed from error
        reason = f"{error}\n" if isinstance(error, UserError) else traceback.format_exc()
        print(f"error in {made.name}: {reason}", end="", file=sys.stderr, flush=True)
        if not (made / folder.CONFIG).exists():  # so that a report lists it; a run that began shows as unfinished
            with suppress(UserError):
                write_text(made / folder.FAILURE, reason)
        # An exception that cannot be pickled would take joblib's other jobs down with it.
        raise UserError("some jobs failed; the others are kept. Launch the sweep again to retry them") from None
    finally:
        with suppress(OSError):  # Hydra makes a folder even for a job that is refused, or resumed elsewhere
            if [file.name for file in made.iterdir()] == [folder.LOCK]:
                (made / folder.LOCK).unlink()
            made.rmdir()
    _say_what_next(summary, path)
    return summary["eval_return"]


def _say_what_next(summary: dict[str, Any], path: Path) -> None:
    where = quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
    score = "not evaluated" if summary["eval_return"] is None else f"return {summary['eval_return']:.1f}"
    score += "" if summary["eval_success"] is None else f", {summary['eval_success']:.0%} success,"
    print(
        f"{summary['env']}: {score} after {summary['steps']:,} steps and {summary['train_seconds']:.1f} s of training "
        f"({summary['device']}, {summary['backend']})\n"
        f"The run is in {where}\n"
        f"  curves    tensorboard --logdir {where}\n"
        f"  evaluate  python -m rlloop.evaluate run={where} video=true\n"
        f"  continue  python -m rlloop.train resume={where} steps={2 * summary['steps'] or 1000}",
        flush=True,
    )
    if (path / "report.html").exists():
        ratio = json.loads((path / "fit.json").read_text()).get("predicted_cost_ratio")
        expected = (
            ": about {1:.2f} of the logged controller's cost ({0:.2f} to {2:.2f})".format(*ratio) if ratio else ""
        )
        print(f"  verdict   see report.html there{expected}", flush=True)
    final, first = summary["eval_return"], summary["warmup_return"]
    if final is not None and first is not None and final <= first + _LUCK * abs(first):
        success = "" if summary["eval_success"] is None else f", and {summary['eval_success']:.0%} of episodes succeed"
        print(f"It is no better than its warm-up: a return of {final:.1f} against {first:.1f}{success}", flush=True)
