"""python -m rlloop.report FOLDER [FOLDER ...]"""

import argparse
from pathlib import Path

import gymnasium as gym

from rlloop.commands.cli import command
from rlloop.results import curves, tables
from rlloop.results.published import read_published
from rlloop.results.runs import RETURN, find_runs, group_runs
from rlloop.run.files import replacing, write_text
from rlloop.support.errors import UserError
from rlloop.support.parsing import Number, parse


def _thresholds(envs: set[str], options: list[str], metric: str) -> dict[str, float | None]:
    known = gym.registry if metric == RETURN else {}
    thresholds = {env: known[env].reward_threshold if env in known else None for env in envs}
    for option in options:
        env, _, number = option.rpartition("=")
        if env and env not in envs:
            raise UserError(f"--threshold names {env}, but the finished runs are on {', '.join(sorted(envs))}")
        thresholds |= dict.fromkeys([env] if env else envs, parse(Number, number, "--threshold"))
    return thresholds


def main() -> None:
    parser = argparse.ArgumentParser("python -m rlloop.report", description="Compare runs across their seeds.")
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="searched at any depth")
    parser.add_argument(
        "--threshold", action="append", default=[], metavar="[ENV=]RETURN", help="default: the env's own"
    )
    parser.add_argument("--out", type=Path, help="where the files go; default: the first FOLDER")
    parser.add_argument("--metric", default=RETURN, help="any that the runs log; default: %(default)s")
    parser.add_argument("--published", type=Path, metavar="FILE", help="a table with columns task, method and score")
    args = parser.parse_args()
    with command():
        runs, left_out = find_runs(args.folders, args.metric)
        groups, envs, out = group_runs(runs), {run.env for run in runs}, args.out or args.folders[0]
        published = read_published(args.published, envs) if args.published else {}
        by_env = tables.rows_by_env(groups, _thresholds(envs, args.threshold, args.metric), published)
        across = tables.rows_across_envs(groups)
        text = tables.as_markdown(by_env, across, args.metric, left_out)
        print(text)
        write_text(out / "report.md", text + ("\n![Learning curves](curves.png)\n" if groups else ""))
        if not groups:
            raise UserError(f"no run is finished with {args.metric} logged, so there are no curves")
        files = {"report.csv": tables.as_csv(by_env + across, args.metric)}
        for name, data in (files | curves.pictures(groups, args.metric, published)).items():
            with replacing(out / name) as file:
                file.write(data)
        print(f"Wrote report.md, report.csv, curves.png and curves.pdf to {out}")


if __name__ == "__main__":
    main()
