"""The training command's flags, which are Hydra's, and what each one starts.

`hydra.main` would do this, but it takes no config loader, and its parser fails on Python 3.14.
"""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import hydra
from hydra._internal.hydra import Hydra
from hydra.types import RunMode

from rlloop.commands.job import job
from rlloop.commands.sweep import naming_override
from rlloop.config.composition import using_hydra
from rlloop.config.loader import Loader
from rlloop.config.overrides import prepare
from rlloop.support.errors import UserError

_INFO = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]


def launch(arguments: Sequence[str]) -> None:
    parser = _parser()
    flags = parser.parse_intermixed_args(arguments)
    with _making_folders(), using_hydra():
        loader = Loader(flags.config_dir, flags.config_path, bool(flags.cfg or flags.help or flags.info))
        app, name = Hydra("rlloop", loader), flags.config_name
        if flags.shell_completion:
            return app.shell_completion(name, flags.overrides)
        sweep = flags.multirun or app.get_mode(name, prepare(flags.overrides)) == RunMode.MULTIRUN
        overrides = flags.overrides = prepare(flags.overrides, sweep)
        if flags.help or flags.hydra_help:
            (app.app_help if flags.help else app.hydra_help)(name, parser, flags)
        elif flags.cfg:
            if flags.cfg != "hydra" and flags.package is None:
                print(
                    "# auto: settled when the run starts. Plants and pictures have other defaults: see docs/config.md"
                )
            app.show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
        elif flags.info:
            app.show_info(flags.info, name, overrides)
        elif sweep:
            app.multirun(name, job, [*overrides, naming_override(overrides), "hydra.mode=MULTIRUN"])
        else:
            app.run(name, job, overrides)


@contextmanager
def _making_folders() -> Iterator[None]:
    """Hydra makes a job's folder before the job starts. A job's own faults come as `JobFailed`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot start the run ({error}): change hydra.run.dir or hydra.sweep.dir") from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m rlloop.train", add_help=False)
    add, one_of = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("overrides", nargs="*", help="settings, each as key=value")
    add("--help", "-h", action="store_true", help="list the groups and the settings")
    add("--hydra-help", action="store_true", help="list these flags")
    add("--version", action="version", version=f"Hydra {hydra.__version__}")
    one_of("--run", "-r", action="store_true", help="train once, which is the default")
    one_of("--multirun", "-m", action="store_true", help="train with each combination of comma-separated values")
    one_of("--cfg", "-c", choices=["job", "hydra", "all"], help="print the settings instead of training")
    one_of("--info", "-i", nargs="?", const="all", choices=_INFO, help="print how the settings were composed")
    one_of("--shell-completion", "-sc", action="store_true", help="with install=bash, print a completion script")
    add("--resolve", action="store_true", help="with --cfg, fill in references to other settings")
    add("--package", "-p", help="with --cfg, print this section only")
    add("--config-dir", "-cd", help="a folder of your own presets and planners")
    add("--config-path", "-cp", help="a folder to use instead of the built-in one")
    add("--config-name", "-cn", default="config", help="the main file's name")
    return parser
