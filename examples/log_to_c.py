"""From a PI loop's CSV to a report and a controller in C. It needs the `datasets` and `plots` extras, and `cc`."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import rlloop

rng, heat, integral, pipe, rows = np.random.default_rng(0), 60.0, 40.0, [40.0] * 3, []
for target in rng.uniform(50, 80, 20).repeat(50):
    reading = heat + rng.normal(0, 0.1)
    integral += 0.08 * (target - reading)
    pipe.append(np.clip(integral + 0.8 * (target - reading), 0, 100))
    rows.append([reading, target, pipe[-1]])
    heat += 0.1 * (20 + pipe.pop(0) - heat)
Path("outputs").mkdir(exist_ok=True)
np.savetxt("outputs/oven.csv", rows, "%.2f", ",", header="PV,SP,OP", comments="")

roles = {"outputs": ["PV"], "setpoints": ["SP"], "actions": ["OP"]}
bounds = {"env.action_low": 0, "env.action_high": 100, "limits.high": [85]}
run = rlloop.learn(None, {"dataset": "outputs/oven.csv", "steps": 0, "signals": roles, **bounds}).run_dir
subprocess.run([sys.executable, "-m", "rlloop.deploy", f"run={run}", f"out={run}/c", "format=c"], check=True)
print(f"See {run}/report.html and {run}/c/README.md")
