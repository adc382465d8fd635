"""The manual's pictures: plots of the committed results, and what `rlloop.evaluate` draws of two short runs."""

import shutil
import subprocess
import sys

import numpy as np
from matplotlib.figure import Figure

from experiments.common import HERE, read, scratch, train
from experiments.learning import finished
from rlloop.results.published import read_published

IMAGES = HERE.parent / "docs/images"
PUBLISHED = HERE / "published.csv"


def beside_sac() -> None:
    """Every seed, until it first reaches the threshold."""
    rows = read("solve_pendulum")
    page = Figure((7.5, 2.8), layout="constrained")
    for column, axes in enumerate(page.subplots(1, 2, sharey=True)):
        for row in rows:
            curve, colour = np.array(row["curve"]), "C0" if row["agent"] == "rlloop" else "C1"
            label = row["agent"] if row["seed"] == 0 else None
            axes.semilogx(curve[:, column], curve[:, 2], ".-", color=colour, alpha=0.7, linewidth=1, label=label)
        axes.axhline(rows[0]["threshold"], color="grey", linestyle=":")
        axes.set_xlabel(("env steps", "seconds of training")[column])
    page.axes[0].set_ylabel("return on Pendulum-v1")
    page.axes[0].legend(loc="lower right")
    page.savefig(IMAGES / "pendulum.png", dpi=100)


def ablation() -> None:
    rows = read("ablation")
    page = Figure((6.5, 3), layout="constrained")
    axes = page.subplots()
    for name in dict.fromkeys(row["name"] for row in rows):
        curves = np.array([row["curve"] for row in rows if row["name"] == name])
        steps, returns = curves[0, :, 0], curves[..., 2]
        (line,) = axes.plot(steps, np.median(returns, 0), ".-", label=name)
        axes.fill_between(steps, returns.min(0), returns.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set(xlabel="env steps", ylabel="return on CartPole-v1")
    page.legend(loc="outside right upper")
    page.savefig(IMAGES / "ablation.png", dpi=100)


def control() -> None:
    names = ("half_cheetah", "untuned_hopper", "walker", "ant", "humanoid")
    suites = [rows for name in names if (rows := finished(name))]
    published = read_published(PUBLISHED, [rows[0]["name"] for rows in suites])
    page = Figure((2.4 * len(suites), 2.8), layout="constrained")
    for axes, rows in zip(page.subplots(1, len(suites)), suites, strict=True):
        for row in rows:
            steps, _, returns = np.array(row["curve"]).T
            axes.plot(steps / 1000, returns, ".-", color="C0", alpha=0.7, linewidth=1)
        for (agent, score), marker in zip(published[rows[0]["name"]], "ds", strict=True):
            axes.plot(100, score, marker, color="C1", label=agent.split()[0])
        axes.set(title=rows[0]["name"], xlim=(0, 105), xticks=range(0, 101, 25))
        axes.set_ylim(0, 1.25 * axes.get_ylim()[1])
        axes.legend(loc="upper left", fontsize=8, frameon=False, ncols=2, columnspacing=0.5, handletextpad=0)
    page.supxlabel("thousands of env steps")
    page.savefig(IMAGES / "control.png", dpi=100)


def whole_suite() -> None:
    """Each DeepMind Control task's mean final return, beside published scores."""
    groups = {"never tuned on": finished("held_out"), "tuned on": finished("tuning") + finished("seen")}
    tasks = max(len({row["name"] for row in rows}) for rows in groups.values())
    page = Figure((11, 1.3 + 0.22 * tasks), layout="constrained")
    for axes, (title, rows) in zip(page.subplots(1, 2), groups.items(), strict=True):
        means = {row["name"]: np.mean([r["curve"][-1][2] for r in rows if r["name"] == row["name"]]) for row in rows}
        finals = dict(sorted(means.items(), key=lambda pair: pair[1]))
        scores = [dict(own) for own in read_published(PUBLISHED, finals).values()]
        axes.barh(list(finals), list(finals.values()), 0.6, color="C0", alpha=0.6, label="rlloop")
        axes.plot([max(own.values()) for own in scores], list(finals), "d", color="C1", label="best published")
        for method, marker in (("TD-MPC2", "x"), ("SAC", ".")):
            axes.plot([own[method] for own in scores], list(finals), marker, color="black", label=method)
        axes.set(title=title, xlim=(-15, 1020), xlabel="return after 100,000 steps")
    page.legend(*page.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    page.savefig(IMAGES / "suite.png", dpi=100)


def evaluated(settings: str, pictures: dict[str, str], *overrides: str) -> None:
    """Trains, evaluates, and keeps the evaluation's `pictures` under their new names."""
    with scratch() as path:
        train(f"{settings} eval.episodes=0", path)
        subprocess.run([sys.executable, "-m", "rlloop.evaluate", f"run={path}", "seed=1004", *overrides], check=True)
        for name, kept in pictures.items():
            shutil.copy(path / "evaluation" / name, IMAGES / kept)


def default_run() -> None:
    evaluated(
        "env=pendulum steps=600", {"video.gif": "swing_up.gif", "diagnostics.png": "diagnostics.png"}, "video=true"
    )


def imagined() -> None:
    evaluated("env=gym env.id=Pendulum-v1 env.pixels=32 steps=3000", {"imagined.png": "imagined.png"}, "episodes=1")


if __name__ == "__main__":
    IMAGES.mkdir(exist_ok=True)
    default_run()
    imagined()
    beside_sac()
    ablation()
    control()
    whole_suite()
