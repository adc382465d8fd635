"""Stretches of a log, run again under another controller with the same set-points and the same disturbances.

The disturbances are whatever the model leaves unexplained, so the logged actions give the log back exactly. Each
stretch has its own plant: a draw from the models that the log supports about as well as the fitted one.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rlloop.agent.agent import Agent, Situation
from rlloop.data.roles import Roles
from rlloop.data.tables import Log
from rlloop.identification.logged_controller import fit_controller
from rlloop.identification.step_test import time_scale
from rlloop.models.ensemble import Ensemble
from rlloop.models.nominal import ARX
from rlloop.problem.costs import Transition

_ROWS, _STEPS, _LONGEST, _FEWEST = 3000, 120, 600, 10  # in all; of a stretch: its usual least, its most, its least
_SETTLING, _BURN_IN = 40, 0.2  # rows that only the filter sees; the share of the rest that still shows the logged state
_PULSE = 0.1  # of an action's deviation
_DIVERGED = 100.0  # deviations from the log, at which a simulation stops growing


class Stretches(NamedTuple):
    """B of them, each of `lead` rows and then T steps."""

    readings: Tensor  # [lead+T+1,B,O], NaN where nothing was measured
    actions: Tensor  # [lead+T+1,B,V]
    test_signal: Tensor  # [lead+T+1,B,V]
    rows: Tensor  # [B] in the file, of each one's first step
    weights: Tensor  # [B]: busy stretches are likelier to be chosen, and count that much less
    lead: int
    feedback: Tensor  # as in `LoggedController`
    previewed: list[int]


class Outcome(NamedTuple):
    obs: Tensor  # [T+1,B,O] as the filter estimates them, and so with less noise than the readings
    actions: Tensor  # [T,B,V]
    costs: Tensor  # [B] of a step, times the stretch's weight
    violations: Tensor  # [B] the share of the steps with any, times the same


Policy = Callable[[int, Tensor, Tensor], Tensor]  # the row, its reading[B,O] and the last action[B,V] -> [B,V]


def stretches_of(log: Log, actions: np.ndarray, roles: Roles, history: int) -> Stretches | None:
    """actions[N,V] are the log's. None if its segments are too short."""
    interval, usual = int(log.intervals.max()), int(np.quantile(log.ages, 0.75))
    lead = max(min(history + _SETTLING + 3 * interval, usual // 4), 1)
    steps = min(max(_STEPS, 4 * time_scale(log), 6 * history, 10 * interval), _LONGEST, usual - lead)
    if steps < _FEWEST:
        return None
    starts = np.flatnonzero(log.ages >= lead + steps) - steps
    moves = (np.abs(np.diff(actions, axis=0, prepend=actions[:1])) / actions.std(0)).sum(1)
    errors = (
        np.abs(log.obs[:, list(roles.setpoints)] - log.obs[:, : len(roles.setpoints)])
        if _paired(roles)
        else moves[:, None]
    )
    totals = np.cumsum(moves / moves.mean() + (errors / (errors.mean(0) + 1e-30)).mean(1))
    busy = totals[starts + steps] - totals[starts + int(_BURN_IN * steps)]
    busy += 0.3 * busy.mean() + 1e-30
    count = max(min(int(_ROWS / steps / actions.shape[1] ** 0.25), 2 * len(log.obs) // steps), 6)
    chosen = np.searchsorted(busy.cumsum(), (np.arange(count) + 0.5) / count * busy.sum())
    rows, logged = starts[chosen] + np.arange(-lead, steps + 1)[:, None], fit_controller(log, roles)
    readings, outputs = log.obs[rows], log.read.shape[1]
    readings[1:, :, :outputs][~log.read[rows[1:]]] = np.nan
    tensor = partial(torch.tensor, dtype=torch.float32)
    tables = tensor(readings), tensor(actions[rows]), tensor(logged.test_signal[rows])
    numbers, weights = torch.tensor(log.numbers[starts[chosen]].tolist()), 1 / busy[chosen]
    return Stretches(*tables, numbers, tensor(weights / weights.sum()), lead, tensor(logged.feedback), logged.previewed)


def _paired(roles: Roles) -> bool:
    return 0 < len(roles.setpoints) <= len(roles.outputs)


class Replay:
    @torch.no_grad()
    def __init__(self, agent: Agent, stretches: Stretches, plants: ARX | None) -> None:
        """The agent, which is on the CPU, brings the model, the filter and the problem.

        `plants` is its linear or NARX model with a set of weights for each stretch. With none, all have the model.
        """
        assert isinstance(agent.model, Ensemble) and agent.model.observer is not None
        self.stretches, self._agent, self._model, self._plants = stretches, agent, agent.model, plants
        self._arx, self._moving = agent.model.observer.arx, agent.model.observer.stack.moving
        (readings, actions), lead = stretches[:2], stretches.lead
        last, states, carries = agent.start(readings.shape[1]), list[Tensor](), list[Tensor]()
        for row, reading in enumerate(readings.numpy()):
            last = last._replace(action=actions[max(row - 1, 0)].numpy())
            carry, z, _ = agent.observe(Situation(reading, np.full(len(reading), row == 0), last))
            last, states = last._replace(carry=carry), [*states, z]
            carries += [carry] * (row < lead)
        self._carry = carries[-1]
        self.states, self._normalised = torch.stack(states[lead:]), agent.actions.encode(actions[lead:-1])
        self._expected = torch.stack(
            [self._step(*pair)[0] for pair in zip(self.states, self._normalised, strict=False)]
        )
        self.predicted = self._model.output(self._expected).clone()  # [T,B,O]
        self.burn_in = int(_BURN_IN * len(self.predicted))
        self.innovations = (self._model.nearest(readings[lead + 1 :], self.predicted) - self.predicted) * self._moving
        self._expected += torch.stack([self._error(*pair) for pair in zip(self.states, self._normalised, strict=False)])

    @torch.no_grad()
    def logged(self) -> Outcome:
        """The logged controller, less any test signal."""
        own = self.stretches
        seen, change = own.readings.new_zeros(len(own.rows), len(own.feedback)), 0 * own.actions[0]
        count, (low, high) = len(self._agent.problem.signals.outputs), own.actions.flatten(0, 1).aminmax(dim=0)

        def policy(row: int, reading: Tensor, last: Tensor) -> Tensor:
            apart = (reading - own.readings[row])[:, :count]
            seen.copy_(torch.cat([apart.where(~apart.isnan(), seen[:, :count]), seen[:, :-count]], 1))
            wanted = own.actions[row] - own.test_signal[row]
            action = (wanted + change + seen @ own.feedback).clamp(low, high)
            change.copy_(action - wanted)
            return action

        return self._run(policy)

    @torch.no_grad()
    def under(self, agent: Agent) -> Outcome:
        """An agent with the same model and problem. It takes over from the logged controller."""
        own, horizon = self.stretches, max(agent.search.horizon, 1)
        known = torch.full_like(own.readings, torch.nan)
        known[..., own.previewed] = own.readings[..., own.previewed]
        known, going = pad(known.transpose(0, 1), (0, 0, 0, horizon), value=torch.nan), np.zeros(len(own.rows), bool)
        decision = agent.start(len(own.rows))._replace(carry=self._carry)

        def policy(row: int, reading: Tensor, last: Tensor) -> Tensor:
            nonlocal decision
            preview = known[:, row + 1 : row + 1 + horizon].numpy() if own.previewed else None
            decision = agent.act(
                Situation(reading.numpy(), going, decision._replace(action=last.numpy()), preview), row
            )
            return torch.from_numpy(decision.action)

        return self._run(policy)

    @torch.no_grad()
    def runs_away(self) -> bool:
        """Whether, with the loop open, one slightly different action leads any stretch far from the log."""
        own, outputs = self.stretches, self._agent.problem.signals.outputs
        pulse, logged = _PULSE * own.actions.std((0, 1)), self.states[..., outputs]
        opened = self._run(lambda row, *_: own.actions[row] + pulse * (row == own.lead)).obs[..., outputs]
        return bool(((opened - logged).abs() > logged.std((0, 1))).any())

    def _run(self, policy: Policy) -> Outcome:
        own, model, agent = self.stretches, self._model, self._agent
        most = _DIVERGED * model.inputs.std.where(model.inputs.std > 0, 1.0)
        apart, actions, states, paid = 0 * self.states[0], [own.actions[own.lead - 1]], [self.states[0]], []
        for t, expected in enumerate(self._expected):
            reading = own.readings[own.lead + t] + model.output(apart) * self._moving
            actions.append(policy(own.lead + t, reading, actions[-1]))
            normalised = agent.actions.encode(actions[-1])
            after, reward = self._step(states[-1], normalised)
            apart = (after + self._error(states[-1], normalised) - expected).nan_to_num(torch.inf).clamp(-most, most)
            states.append(self.states[t + 1] + apart)
            paid.append(reward)
        obs, applied = model.output(torch.stack(states)), torch.stack(actions)
        step, none = Transition(obs[:-1], applied[1:], obs[1:], applied[:-1]), 0 * self._moving
        costs = -agent.problem.reward(step, torch.stack(paid))
        excess = [term.excess(step, none, none + 1).amax(-1) for term in agent.problem.on_states]
        violated = (torch.stack([torch.zeros_like(costs), *excess]).amax(0) > 0).float()
        return Outcome(obs, applied[1:], *(x[self.burn_in :].mean(0) * own.weights for x in (costs, violated)))

    def _step(self, z: Tensor, normalised: Tensor) -> tuple[Tensor, Tensor]:
        """The members' mean next state[B,Z] and reward[B]."""
        step = self._model.step(*(x.expand(self._model.members, -1, -1) for x in (z, normalised)))
        return step.state.mean(0), step.reward.mean(0)

    def _error(self, z: Tensor, normalised: Tensor) -> Tensor:
        """-> what each stretch's own plant adds to the model's next state, [B,Z]."""
        if self._plants is None:
            return torch.zeros_like(z)
        error = self._plants(z[:, None], normalised[:, None])[:, 0] - self._arx(z, normalised)
        return pad(error, (0, z.shape[1] - error.shape[1]))
