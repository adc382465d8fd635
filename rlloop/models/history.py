"""How the latest readings and actions make a state. In both forms, a state begins with the observation."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlloop.data.roles import Roles, whole_periods
from rlloop.envs.actions import Actions

MAX_STATE = 2048  # numbers, over the whole history
EDGE = 3.0  # standard deviations from the data's mean, past which a residual network sees nothing new


class Differences:
    """The observation, its last changes and the last actions, newest first, with zeros before the first.

    Changes, since a network would hardly see a small difference between two readings. With no nominal model, the
    network predicts this whole state, as if the env showed it. With a history of 1, it is the observation.
    """

    def __init__(self, observed: int, history: int, actions: Actions) -> None:
        self.observed, self.history, self._actions = observed, history, actions
        self._sizes = [observed, (history - 1) * observed, (history - 1) * actions.size]
        self.size = self.predicted = self.features = sum(self._sizes)
        self.carried = self.size * (history > 1)
        self.moving = torch.ones(self.size, dtype=torch.float32, device=actions.device)

    def tensors(self) -> dict[str, Tensor]:
        return {}

    def observe(self, carry: Tensor, obs: Tensor, previous_action: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        if self.history == 1:
            return carry, obs
        before, *older = carry.split(self._sizes, 1)
        newest = (obs - before, self._actions.encode(previous_action.nan_to_num()))
        lags = torch.cat([torch.cat(pair, 1)[:, : pair[1].shape[1]] for pair in zip(newest, older, strict=True)], 1)
        z = torch.cat([obs, lags.masked_fill(first[:, None], 0)], 1)
        return z, z

    def from_past(self, obs: Tensor, past: Tensor | None) -> Tensor:
        size = self.observed
        if past is None:
            return torch.cat([obs, obs.new_zeros(len(obs), self.size - size)], 1) if self.carried else obs
        lags = (-torch.cat([obs[:, None], past[..., :size]], 1).diff(dim=1), self._actions.encode(past[..., size:]))
        return torch.cat([obs, *(x.masked_fill(past[..., :1].isnan(), 0).flatten(1) for x in lags)], 1)

    def nearest(self, obs: Tensor, other: Tensor) -> Tensor:
        return obs

    def bounded(self, standardised: Tensor) -> Tensor:
        return standardised

    def views(self, standardised: Tensor) -> list[Tensor]:
        return [standardised]

    def change(self, z: Tensor, next_z: Tensor) -> Tensor:
        return next_z - z

    def advance(self, z: Tensor, change: Tensor, action: Tensor) -> Tensor:
        return z + change


class Layout(NamedTuple):
    """The observation; earlier readings and earlier actions, newest first; and each column's disturbance estimate.

    With `coloured`, the state of each column's coloured noise comes just before those estimates.
    """

    signals: Roles
    action_size: int
    history: int
    coloured: bool = False

    @property
    def observed(self) -> int:
        return self.signals.observed

    @property
    def sizes(self) -> list[int]:
        lags = self.history - 1
        return [self.observed, lags * self.observed, lags * self.action_size, self.observed * (1 + self.coloured)]

    def summary(self) -> Tensor:
        """[Z,S]: averages over spans of the past that double in length. A network would overfit on every step."""

        def spans(lags: range) -> Tensor:
            table = torch.tensor(
                [[lag.bit_length() == n for n in sorted({*map(int.bit_length, lags)})] for lag in lags]
            )
            return (table.float() / table.sum(0)).view(len(lags), table.shape[-1])

        eyes = [torch.eye(n, dtype=torch.float32) for n in (self.observed, self.action_size)]
        blocks = map(torch.kron, (spans(range(self.history)), spans(range(1, self.history))), eyes)
        return torch.block_diag(*blocks, eyes[0].new_zeros(self.sizes[3], 0))

    def causes(self) -> Tensor:
        """[Z+A], 0 or 1: what the dynamics may see. Under feedback, a set-point would seem to move the plant."""
        reading = [float(i not in (*self.signals.setpoints, *self.signals.prices)) for i in range(self.observed)]
        state = reading * self.history + [1.0] * self.sizes[2] + [0.0] * self.sizes[3]
        return torch.tensor(state + [1.0] * self.action_size, dtype=torch.float32)


class Regressors:
    """The state of a model with a nominal part, laid out as `Layout` says. Only the outputs' changes are predicted."""

    def __init__(self, layout: Layout, actions: Actions, learns_reward: bool) -> None:
        self.layout, self.observed, self.history, self._actions = layout, layout.observed, layout.history, actions
        self.size, self.predicted, signals = sum(layout.sizes), layout.observed, layout.signals
        self.summary, self.causes = layout.summary().to(actions.device), layout.causes().to(actions.device)
        self.features, zeros = self.summary.shape[1], self.causes.new_zeros
        self.moving, self.measured = zeros(layout.observed), zeros(self.size)
        self.moving[signals.outputs], self.measured[: -layout.sizes[3]] = 1, 1
        self.two_views = learns_reward and bool(signals.setpoints or signals.prices)
        self.relevant = self.measured if learns_reward else self.causes[: self.size]
        self.periods = self.causes.new_tensor(signals.periods) if signals.periods else None
        self.kept = (
            zeros(layout.sizes[3]) + 1
        )  # the share of the coloured noise, and of the estimates, that lasts a step
        self.middle = zeros(layout.observed)  # a state holds a reading that wraps within half a period of this

    def tensors(self) -> dict[str, Tensor]:
        return {} if self.periods is None else {"middle": self.middle}

    def resting(self, obs: Tensor, normalised: Tensor) -> Tensor:
        """The state after obs[M,O] and the normalised action[M,A] have stood for ever."""
        lags = [obs.repeat(1, self.history), normalised.repeat(1, self.history - 1)]
        return torch.cat([*lags, obs.new_zeros(len(obs), len(self.kept))], 1)

    def from_past(self, obs: Tensor, past: Tensor) -> Tensor:
        """Before the earliest reading and action, the plant is taken to have rested there."""
        size, known = self.observed, past[..., 0].isfinite().sum(1, keepdim=True)
        index = torch.arange(self.history - 1, device=obs.device).minimum(known - 1).clamp_min(0)
        past = past.gather(1, index[..., None].expand_as(past))
        readings = past[..., :size]
        if self.periods is not None:
            readings = readings - whole_periods(readings.diff(dim=1, prepend=obs[:, None]), self.periods).cumsum(1)
        lags = [readings.flatten(1), self._actions.encode(past[..., size:]).flatten(1)]
        return torch.cat([obs, *lags, obs.new_zeros(len(obs), len(self.kept))], 1)

    def nearest(self, obs: Tensor, other: Tensor) -> Tensor:
        return obs if self.periods is None else obs - whole_periods(obs - other, self.periods)

    def centre_on(self, obs: Tensor) -> None:
        """Puts the cut of each column that wraps opposite the circular mean of obs[M,O]."""
        if self.periods is not None:
            angles = obs * (2 * torch.pi / self.periods.clamp_min(1e-30)) * (self.periods > 0)
            self.middle.copy_(angles.sin().sum(0).atan2(angles.cos().sum(0)).nan_to_num() / 2 / torch.pi * self.periods)

    def bounded(self, standardised: Tensor) -> Tensor:
        return (standardised * self.measured).clamp(-EDGE, EDGE)

    def views(self, standardised: Tensor) -> list[Tensor]:
        """What the network sees: for the dynamics, and then for the rewards if that differs."""
        whole = [standardised] * self.two_views
        return [view @ self.summary for view in (standardised * self.causes[: self.size], *whole)]

    def spans(self) -> tuple[Tensor, Tensor]:
        """`views`, column by column of a state: its span[Z], and its weight there in each view, [V,Z]."""
        weights, spans = self.summary.max(1)
        return spans, torch.stack([weights * self.causes[: self.size], *[weights] * self.two_views])

    def change(self, z: Tensor, next_z: Tensor) -> Tensor:
        """-> [*,O], the shorter way round."""
        obs = z[..., : self.observed]
        return self.nearest(next_z[..., : self.observed], obs) - obs

    def advance(self, z: Tensor, change: Tensor, action: Tensor) -> Tensor:
        obs, readings, actions, disturbance = z.split(self.layout.sizes, -1)
        older = [torch.cat(pair, -1)[..., : pair[1].shape[-1]] for pair in ((obs, readings), (action, actions))]
        after = obs + (change + disturbance[..., -self.observed :]) * self.moving
        return torch.cat([after, *older, disturbance * self.kept], -1)
