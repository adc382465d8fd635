"""Logs of the manual's oven, and loops around it."""

import numpy as np
from helpers import untuned

import rlloop
from experiments.oven import Oven

ROLES = ["signals.time=time", "signals.outputs=[PV]", "signals.setpoints=[SP]", "signals.actions=[OP]"]
ASKED = ["env.action_low=0", "env.action_high=100", "move_cost=0.1", "limits.high=[85]"]
SPACES = (Oven.observation_space, Oven.action_space)


def fit(rows, folder, *overrides):
    np.savetxt(f"{folder}.csv", rows, "%.2f", ",", header="time,PV,SP,OP", comments="")
    settings = [f"dataset={folder}.csv", "steps=0", "device=cpu", "offline.updates=250", f"hydra.run.dir={folder}"]
    return rlloop.learn(None, [*ROLES, *ASKED, *settings, *untuned(), *overrides])


def control(controller, targets, readings=None, upsets=None):
    """-> the temperatures, the steps with a rejected reading, and those that were refused, where the power is held."""
    oven, heats, rejected, refused = Oven(), [], [], []
    obs = oven.reset(seed=1)[0]
    for step, target in enumerate(targets):
        reading, power = (readings or {}).get(step, obs[0]), oven.pipe[-1:]
        try:
            why = controller.decide([reading(obs[0]) if callable(reading) else reading, target], power)
            power, rejected = why.action, rejected + [step] * bool(why.rejected)
        except rlloop.UserError:
            refused.append(step)
        oven.heat += (upsets or {}).get(step + 1, 0) / 0.9
        obs = oven.step(power)[0]
        heats.append(oven.heat)
    return np.array(heats), rejected, refused


def live(agent, oven, steps, readings=None, tell=True):
    """-> the temperatures and the actions. With `tell`, the first call says where the actuator stands."""
    obs, rows = oven._read(), []
    for step in range(steps):
        action = agent.act(obs, oven.pipe[-1:] if tell and not step else None)
        after = oven.step(action)[0]
        after[0] = (readings or {}).get(step + 1, after[0])
        agent.record(obs, action, -abs(after[0] - obs[1]), after)
        agent.update()
        rows.append((oven.heat, action[0]))
        obs = after
    return np.array(rows).T


def resting(target=70, **more):
    oven = Oven((target, target), **more)
    oven.reset(seed=1)
    return oven
