"""Free runs on identification benchmarks, beside ARX and SysIdentPy: python -m experiments.identification PATH

PATH is a CSV file or a folder of them, with the columns record, u and y. Models are fitted to the record `train` alone.
Each other record is run free after its first readings. The peer needs `pip install sysidentpy`.
"""

import argparse
import csv
import importlib.util
import resource
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import rlloop
from experiments.common import save, scratch, shown

GIVEN = {"emps": 20}  # readings at the start of a test record, where the benchmark's rule is not 50
Model = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""All of u[N] and the first y[n] -> the rest of y. As in the benchmarks, u[t] may act on y[t]."""


def ours(u: np.ndarray, y: np.ndarray, seed: int) -> Model:
    with scratch() as root:
        np.savetxt(root / "log.csv", np.c_[y[:-1], u[1:]], delimiter=",", header="y,u", comments="")
        settings = {"dataset": root / "log.csv", "steps": 0, "signals": {"outputs": ["y"], "actions": ["u"]}}
        bounds = {"env.action_low": u.min() - np.ptp(u), "env.action_high": u.max() + np.ptp(u)}
        model = rlloop.learn(None, settings | bounds | {"seed": seed, "device": "cpu", "hydra.run.dir": root / "run"})

    def run(u: np.ndarray, y: np.ndarray) -> np.ndarray:
        past = (y[:-1, None], u[1 : len(y), None])
        return model.imagine(y[-1:], u[len(y) :, None], past).observations.mean(0)[:, 0]

    return run


def arx(u: np.ndarray, y: np.ndarray, lags: int) -> Model:
    def regressors(u: np.ndarray, y: np.ndarray, t: int) -> np.ndarray:
        return np.concatenate([y[t - lags : t], u[t + 1 - lags : t + 1], [1]])

    weights = np.linalg.lstsq([regressors(u, y, t) for t in range(lags, len(y))], y[lags:], rcond=None)[0]

    def run(u: np.ndarray, y: np.ndarray) -> np.ndarray:
        whole = np.concatenate([y, u[len(y) :]])
        for t in range(len(y), len(u)):
            whole[t] = regressors(u, whole, t) @ weights
        return whole[len(y) :]

    return run


def sysidentpy(u: np.ndarray, y: np.ndarray, size: tuple[int, int]) -> Model:
    """A polynomial NARX model of this degree and these lags, with its terms chosen by FROLS and BIC."""
    from sysidentpy.basis_function import Polynomial
    from sysidentpy.model_structure_selection import FROLS
    from sysidentpy.parameter_estimation import LeastSquares

    degree, lags = size
    settings = {"basis_function": Polynomial(degree), "estimator": LeastSquares(), "info_criteria": "bic"}
    model = FROLS(ylag=lags, xlag=lags, n_info_values=min(25, 2 * lags * degree), **settings)
    model.fit(X=u[1:, None][-20_000:], y=y[:-1, None][-20_000:])

    def run(u: np.ndarray, y: np.ndarray) -> np.ndarray:
        start = len(y) - model.max_lag
        return model.predict(X=np.roll(u, -1)[start:, None], y=y[start:, None])[model.max_lag :, 0]

    return run


def error(model: Model, u: np.ndarray, y: np.ndarray, given: int) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.sqrt(np.square(model(u, y[:given]) - y[given:]).mean()), nan=np.inf))


def best_of(fit: Callable, sizes: list, u: np.ndarray, y: np.ndarray, given: int) -> Model:
    """Its size is chosen by a free run over the last quarter of the training record."""
    cut = 3 * len(y) // 4
    return fit(u, y, min(sizes, key=lambda size: error(fit(u[:cut], y[:cut], size), u[cut:], y[cut:], given)))


def measure(path: Path, seeds: list[int], peers: bool) -> list[dict]:
    with path.open(newline="") as file:
        table = list(csv.DictReader(file))
    records = {
        name: np.array([[float(row["u"]), float(row["y"])] for row in table if row["record"] == name]).T
        for name in dict.fromkeys(row["record"] for row in table)
    }
    (u, y), given, rows = records.pop("train"), GIVEN.get(path.stem, 50), []
    fits = [("rlloop", seed, lambda seed=seed: ours(u, y, seed)) for seed in seeds]
    if peers:
        fits.append(("ARX", None, lambda: best_of(arx, [2, 4, 8, 16], u, y, given)))
    if peers and importlib.util.find_spec("sysidentpy"):
        sizes = [(degree, lags) for degree in (2, 3) for lags in (2, 3, 5)]
        fits.append(("SysIdentPy", None, lambda: best_of(sysidentpy, sizes, u, y, given)))
    for name, seed, fit in fits:
        began = time.process_time()
        model = fit()
        row = {"data": path.stem, "model": name, "seed": seed, "seconds": time.process_time() - began}
        row["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024  # of the process so far
        rows.append(shown(row | {record: error(model, *columns, given) for record, columns in records.items()}))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    for path in sorted(args.path.glob("*.csv")) if args.path.is_dir() else [args.path]:
        save(f"identification_{path.stem}", measure(path, args.seeds, not args.no_peers))


if __name__ == "__main__":
    main()
