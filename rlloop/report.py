"""python -m rlloop.report FOLDER [FOLDER ...]"""

import argparse
from pathlib import Path

import gymnasium as gym

from rlloop.commands.cli import command
from rlloop.results import render
from rlloop.results.runs import find_runs, group_runs
from rlloop.run.files import replacing, write_text
from rlloop.settings.schema import parse
from rlloop.support.errors import UserError


def _thresholds(envs: set[str], options: list[str]) -> dict[str, float | None]:
    thresholds = {env: gym.registry[env].reward_threshold if env in gym.registry else None for env in envs}
    for option in options:
        env, _, number = option.rpartition("=")
        if env and env not in envs:
            raise UserError(f"--threshold names {env}, but the finished runs are on {', '.join(sorted(envs))}")
        thresholds |= dict.fromkeys([env] if env else envs, parse(float, number, "--threshold"))
    return thresholds


def main() -> None:
    parser = argparse.ArgumentParser("python -m rlloop.report", description="Compare runs across their seeds.")
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="searched at any depth")
    parser.add_argument(
        "--threshold", action="append", default=[], metavar="[ENV=]RETURN", help="default: the env's own"
    )
    parser.add_argument("--out", type=Path, help="where report.md and curves.png go; default: the first FOLDER")
    args = parser.parse_args()
    with command():
        runs, left_out = find_runs(args.folders)
        groups, out = group_runs(runs), args.out or args.folders[0]
        text = render.table(groups, _thresholds({run.env for run in runs}, args.threshold), left_out)
        print(text)
        write_text(out / "report.md", text + ("\n![Learning curves](curves.png)\n" if groups else ""))
        if not groups:
            raise UserError("no run is finished and evaluated, so there are no curves")
        picture = render.curves(groups)
        with replacing(out / "curves.png") as file:
            file.write(picture)
        print(f"Wrote {out / 'report.md'} and {out / 'curves.png'}")


if __name__ == "__main__":
    main()
