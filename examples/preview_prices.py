"""Fill a tank when pumping is cheap, given the tariff ahead. The logged controller held the level at any price."""

from pathlib import Path

import numpy as np

import rlloop

rng, level, rows = np.random.default_rng(0), 50.0, []
tariff = np.tile(np.repeat([0.1, 0.3], 12), 40)
for price in tariff[:800]:
    pump = np.clip(4 + 0.2 * (50 - level) + rng.choice([-1, 1]), 0, 10)
    rows.append([level + rng.normal(0, 0.05), price, pump])
    level += 0.5 * (pump - 4) + rng.normal(0, 0.05)
Path("outputs").mkdir(exist_ok=True)
np.savetxt("outputs/pump.csv", rows, "%.2f", ",", header="level,price,pump", comments="")

roles = {"outputs": ["level"], "prices": ["price"], "actions": ["pump"]}
bounds = {"env.action_low": 0, "env.action_high": 10, "limits.low": [40], "limits.high": [70]}
controller = rlloop.learn(None, {"dataset": "outputs/pump.csv", "steps": 0, "signals": roles, **bounds})
level, bill = 50.0, 0.0
for hour in range(72):
    pump = controller.act([level, tariff[hour]], preview={"price": tariff[hour + 1 :]})[0]
    level, bill = level + 0.5 * (pump - 4), bill + pump * tariff[hour]
print(f"The bill is {bill / (4 * tariff[:72].sum()):.2f} of what holding the level costs")
