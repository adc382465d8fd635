"""python -m rlloop.train env=pendulum"""

import argparse
import os
import sys
from pathlib import Path

import hydra

from rlloop.commands.cli import command
from rlloop.commands.job import JobFailed, job
from rlloop.commands.sweep import naming_override
from rlloop.settings.composition import CONFIG_DIR, plain_errors, prepare, refuse_shadowed


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir")
    flags, rest = parser.parse_known_args()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors come here, instead of being printed by Hydra
    with command():
        # Hydra takes flags only before the overrides.
        sys.argv[1:] = ["--multirun"] * flags.multirun + prepare(rest, flags.multirun)
        if flags.config_dir:
            refuse_shadowed(Path(flags.config_dir))
            sys.argv.insert(1, f"--config-dir={flags.config_dir}")
        try:
            with plain_errors():
                if flags.multirun:
                    sys.argv.append(naming_override(sys.argv[1:]))
                hydra.main(str(CONFIG_DIR), "config", version_base="1.3")(job)()
        except JobFailed as failure:
            fault = failure.__cause__ or failure
        else:
            return
        raise fault


if __name__ == "__main__":
    main()
