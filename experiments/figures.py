"""The manual's pictures: plots of the committed results, and what `rlloop.evaluate` draws of two short runs."""

import shutil
import subprocess
import sys

import numpy as np
from matplotlib.figure import Figure

from experiments.common import HERE, read, scratch, train

IMAGES = HERE.parent / "docs/images"
# At 100,000 steps. docs/benchmarks.md names the sources.
PUBLISHED = {
    "dmc_cheetah_run": {"XQC": 722, "TD-MPC2": 519, "SAC": 310},
    "half_cheetah": {"FlashSAC": 9815, "SAC": 6156},
    "untuned_hopper": {"SimbaV2": 3386, "SAC": 1103},
    "walker": {"SimbaV2": 4488, "SAC": 690},
    "ant": {"SimbaV2": 3942, "SAC": 747},
}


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
    page = Figure((12, 2.8), layout="constrained")
    for axes, (suite, published) in zip(page.subplots(1, len(PUBLISHED)), PUBLISHED.items(), strict=True):
        for row in (rows := read(suite)):
            steps, _, returns = np.array(row["curve"]).T
            axes.plot(steps / 1000, returns, ".-", color="C0", alpha=0.7, linewidth=1)
        for (agent, score), marker in zip(published.items(), "ds^", strict=False):
            axes.plot(100, score, marker, color="C1", label=agent)
        axes.set(title=rows[0]["name"], xlim=(0, 105), xticks=range(0, 101, 25))
        axes.set_ylim(0, 1.25 * axes.get_ylim()[1])
        axes.legend(loc="upper left", fontsize=8, frameon=False, ncols=2, columnspacing=0.5, handletextpad=0)
    page.supxlabel("thousands of env steps")
    page.savefig(IMAGES / "control.png", dpi=100)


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
