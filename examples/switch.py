"""An on-off heater that must stay on, or off, for three samples. The log is of a thermostat."""

from pathlib import Path

import numpy as np

import rlloop


def warmed(room: float, heater: float) -> float:
    return room + 0.03 * (10 + 22 * heater - room)


rng, room, heater, rows = np.random.default_rng(0), 20.0, 0, []
for target in rng.uniform(17, 24, 16).repeat(60):
    reading = room + rng.normal(0, 0.03)
    heater = int(reading < target + (1.5 if heater else -1.5))
    rows.append([reading, target, heater])
    room = warmed(room, heater)
Path("outputs").mkdir(exist_ok=True)
np.savetxt("outputs/room.csv", rows, "%.2f", ",", header="room,target,heater", comments="")

roles = {"outputs": ["room"], "setpoints": ["target"], "actions": ["heater"]}  # a column of 0 and 1 is a switch
controller = rlloop.learn(None, {"dataset": "outputs/room.csv", "steps": 0, "signals": roles, "limits.dwell": 3})
room, errors = 20.0, []
for _ in range(100):
    room = warmed(room, controller.act([room, 21])[0])
    errors.append(abs(room - 21))
print(f"The mean error is {np.mean(errors):.2f} degrees")
