"""The ensemble for real plants: it remembers, knows each signal's role, and only corrects a linear model."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlloop.envs.actions import Actions
from rlloop.models.ensemble import Ensemble, log_std
from rlloop.models.gate import Gate
from rlloop.models.mlp import MLP
from rlloop.models.modules import Modules
from rlloop.protocols import Prediction
from rlloop.support.machine import readable

CALIBRATED = 128  # steps ahead for which errors are kept
EDGE = 3.0  # standard deviations from the data's mean, past which the network sees nothing new
OBSERVER = 0.02  # the share of each one-step error that joins the estimate of an unmeasured load


class Layout(NamedTuple):
    """A state is the observation, earlier readings and earlier actions, newest first, and the load on each column."""

    observed: int
    action_size: int
    history: int
    setpoints: tuple[int, ...] = ()
    disturbances: tuple[int, ...] = ()
    periods: tuple[float, ...] = ()  # of each column, or 0 where it does not wrap; empty if none does

    @property
    def sizes(self) -> list[int]:
        lags = self.history - 1
        return [self.observed, lags * self.observed, lags * self.action_size, self.observed]

    @property
    def outputs(self) -> list[int]:
        return [i for i in range(self.observed) if i not in (*self.setpoints, *self.disturbances)]

    def summary(self) -> Tensor:
        """[Z,S]: averages over spans of the past that double in length. A network would overfit on every step."""

        def spans(lags: range) -> Tensor:
            table = torch.tensor(
                [[lag.bit_length() == n for n in sorted({*map(int.bit_length, lags)})] for lag in lags]
            )
            return (table.float() / table.sum(0)).view(len(lags), table.shape[-1])

        eyes = [torch.eye(n, dtype=torch.float32) for n in (self.observed, self.action_size)]
        blocks = map(torch.kron, (spans(range(self.history)), spans(range(1, self.history))), eyes)
        return torch.block_diag(*blocks, eyes[0][:, :0])

    def causes(self) -> Tensor:
        """[Z+A], 0 or 1: what the dynamics may see. From a closed loop, a set-point would seem to move the plant."""
        reading = [float(i not in self.setpoints) for i in range(self.observed)]
        state = reading * self.history + [1.0] * self.sizes[2] + [0.0] * self.observed
        return torch.tensor(state + [1.0] * self.action_size, dtype=torch.float32)


class Plant(Ensemble):
    """Each output's change is linear in the state and the action, plus `trust` times the network's correction.

    Set-points and disturbances are held. The network's inputs are clamped, so far from the data the plant is linear.
    """

    def __init__(self, layout: Layout, actions: Actions, net: MLP | Modules, learns_reward: bool) -> None:
        super().__init__(sum(layout.sizes), net, layout.observed)
        self.layout, self.history, self._actions, zeros = layout, layout.history, actions, net.params.new_zeros
        self.causes, self.moving = layout.causes().to(self.device), zeros(layout.observed)
        self.moving[layout.outputs] = 1
        self._not_load = 1 - torch.cat([zeros(sum(layout.sizes[:3])), zeros(layout.observed) + 1])
        self._learns_reward, self.two_views = learns_reward, learns_reward and bool(layout.setpoints)
        self.summary, inputs = layout.summary().to(self.device), len(self.causes)
        self.centre, self.coefficients, self.drift = (
            zeros(inputs),
            zeros(inputs, layout.observed),
            zeros(layout.observed),
        )
        self.to_rest = zeros(layout.observed, layout.action_size)  # a change -> the steady action that would cause it
        self.trust = zeros(())
        self.errors = zeros(CALIBRATED, layout.observed)  # root mean square, on rows that had not been trained on
        self.periods = self.drift.new_tensor(layout.periods) if layout.periods else None
        self.middle = zeros(layout.observed)  # a state holds a reading that wraps within half a period of this
        self.gate: Gate | None = None

    def tensors(self) -> dict[str, Tensor]:
        own = ("centre", "slopes", "drift", "to_rest", "trust", "errors", *["middle"] * bool(self.layout.periods))
        return super().tensors() | {name: getattr(self, name.replace("slopes", "coefficients")) for name in own}

    def initial(self, batch: int) -> Tensor:
        return self.centre.new_zeros(batch, self.state_size + (self.gate.size if self.gate else 0))

    def observe(self, carry: Tensor, obs: Tensor, previous_action: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """The carry is the last state, and then the gate's memory."""
        z, memory = self._corrected(carry[:, : self.state_size], carry[:, self.state_size :], obs, previous_action)
        if not readable(first) or first.any():
            estimate, fresh = self.gate.start(obs) if self.gate else (obs, memory)
            rested = self._at_rest(self.nearest(estimate, self.middle), previous_action)
            z, memory = rested.where(first[:, None], z), fresh.where(first[:, None], memory)
        return torch.cat([z, memory], 1), z

    def recall(self, obs: Tensor, past: Tensor | None) -> Tensor:
        """Before the earliest reading and action, the plant is taken to have rested there."""
        obs = self.nearest(obs, self.middle)
        if past is None or self.history == 1:
            return self._at_rest(obs, obs.new_full((len(obs), self._actions.width), torch.nan))
        size, known = self.layout.observed, past[..., 0].isfinite().sum(1, keepdim=True)
        index = torch.arange(self.history - 1, device=self.device).minimum(known - 1).clamp_min(0)
        past = past.gather(1, index[..., None].expand_as(past))
        readings = past[..., :size]
        if self.periods is not None:
            readings = readings - self._turns(readings.diff(dim=1, prepend=obs[:, None])).cumsum(1)
        lags = [readings.flatten(1), self._actions.encode(past[..., size:]).flatten(1)]
        return torch.where(known > 0, torch.cat([obs, *lags, torch.zeros_like(obs)], 1), self.recall(obs, None))

    def nearest(self, obs: Tensor, other: Tensor) -> Tensor:
        return obs if self.periods is None else obs - self._turns(obs - other)

    def centre_on(self, obs: Tensor) -> None:
        """Puts the cut of each column that wraps opposite the circular mean of obs[M,O]."""
        if self.periods is not None:
            angles = obs * (2 * torch.pi / self.periods.clamp_min(1e-30)) * (self.periods > 0)
            self.middle.copy_(angles.sin().sum(0).atan2(angles.cos().sum(0)).nan_to_num() / 2 / torch.pi * self.periods)

    def output(self, z: Tensor) -> Tensor:
        return z[..., : self.layout.observed]

    def normalise(self, z: Tensor) -> Tensor:
        return (super().normalise(z) * self._not_load).clamp(-EDGE, EDGE)

    def views(self, z: Tensor) -> list[Tensor]:
        whole = self.normalise(z)
        return [view @ self.summary for view in (whole * self.causes[: self.state_size], *[whole] * self.two_views)]

    def linear(self, z: Tensor, action: Tensor) -> Tensor:
        """z[*,Z], action[*,A] -> the change[*,O]"""
        return (torch.cat([z, action], -1) - self.centre) @ self.coefficients + self.drift

    def unexplained(self, z: Tensor, action: Tensor, next_z: Tensor) -> Tensor:
        return (self.change(z, next_z) - self.linear(z, action)) * self.moving

    def change(self, z: Tensor, next_z: Tensor) -> Tensor:
        """-> [*,O], the shorter way round."""
        return self.nearest(self.output(next_z), self.output(z)) - self.output(z)

    def step(self, z: Tensor, action: Tensor, noise: Tensor | None = None) -> Prediction:
        obs, readings, actions, load = z.split(self.layout.sizes, -1)
        change, nothing = self.linear(z, action) + load, z.new_zeros(z.shape[:2])
        learned = Prediction(nothing[..., None], nothing, nothing, nothing)
        if not z.is_cpu or noise is not None or self.consults_network():
            learned = self._learned(z, action, noise)
        older = [torch.cat(pair, -1)[..., : pair[1].shape[-1]] for pair in ((obs, readings), (action, actions))]
        return learned._replace(state=torch.cat([obs + (change + learned.state) * self.moving, *older, load], -1))

    def spans(self) -> tuple[Tensor, Tensor]:
        """`views`, column by column of a normalised state: its span[Z], and its weight there in each view, [V,Z]."""
        weights, spans = self.summary.max(1)
        return spans, torch.stack([weights * self.causes[: self.state_size], *[weights] * self.two_views])

    def consults_network(self) -> bool:
        """The network is most of the cost, and often has no say."""
        return self._learns_reward or bool(self.trust) or bool(self.can_end)

    def as_learned(self, z: Tensor) -> Tensor:
        return z * self._not_load

    def relevant(self) -> Tensor:
        return self._not_load if self._learns_reward else self.causes[: self.state_size]

    def _corrected(self, z: Tensor, memory: Tensor, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Predicts a step, and takes in the reading. Innovations build up the load, which removes any steady offset."""
        normalised = self._actions.encode(action.nan_to_num())
        expected = self.step(*(x.expand(self.members, -1, -1) for x in (z, normalised))).state.mean(0)
        seen, readings, actions, load = expected.split(self.layout.sizes, -1)
        estimate = self.nearest(obs, seen)
        if self.gate:
            estimate, jump, memory = self.gate(memory, obs, estimate, seen, self.output(z))
            if jump is not None:  # an upset moves the level: it is neither a speed nor a load
                seen, readings = seen + jump, readings + jump.repeat(1, self.history - 1)
        readings = torch.cat([estimate, readings], 1)
        if self.periods is not None:
            readings = readings - self._turns(estimate - self.middle).repeat(1, self.history)
        return torch.cat([readings, actions, load + OBSERVER * self.moving * (estimate - seen)], 1), memory

    def _turns(self, change: Tensor) -> Tensor:
        """The whole periods in change[*,O]."""
        assert self.periods is not None
        return (change / self.periods.where(self.periods > 0, torch.inf)).round() * self.periods

    def _learned(self, z: Tensor, action: Tensor, noise: Tensor | None) -> Prediction:
        """The network's part of a step, with its correction[E,M,O] in place of a state."""
        heads, scale = self.heads, self.targets.std
        outs = [self.net(torch.cat([view, action], -1).mT).mT for view in self.views(z)]
        means = [out[..., heads.means] * scale + self.targets.mean for out in outs]
        correction = self.trust * means[0][..., heads.change]
        if noise is not None:
            spread = log_std(outs[0][..., heads.change_spreads]).exp() * scale[heads.change]
            correction = correction + spread * noise[..., heads.change]
        ended = (outs[-1][..., heads.end] > 0) * self.can_end
        return Prediction(correction, means[-1][..., heads.reward], means[-1][..., heads.end_reward], ended)

    def _at_rest(self, obs: Tensor, action: Tensor) -> Tensor:
        """obs[M,O] under action[M,V] for ever. Where that is NaN, under the action that would hold it there."""

        def resting(normalised: Tensor) -> Tensor:
            return torch.cat([obs.repeat(1, self.history), normalised.repeat(1, self.history - 1), 0 * obs], 1)

        usual = self.centre[self.state_size :].expand(len(obs), -1)
        holding = (usual - self.linear(resting(usual), usual) @ self.to_rest).clamp(-1, 1)
        return resting(holding.where(action.isnan().any(1, keepdim=True), self._actions.encode(action)))
