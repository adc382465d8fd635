"""The dynamics model: a nominal part, plus a probabilistic ensemble as in PETS (Chua et al., 2018)."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlloop.envs.actions import Actions
from rlloop.models.encoder import Encoder
from rlloop.models.gate import Gate
from rlloop.models.history import EDGE, Differences, Regressors
from rlloop.models.mlp import MLP
from rlloop.models.modules import Modules
from rlloop.models.moments import Moments
from rlloop.models.nominal import ARX, NARX, Physics
from rlloop.models.observer import Observer
from rlloop.protocols import Model, Prediction
from rlloop.support.state import nest

CALIBRATED = 128  # steps ahead for which a nominal model's errors are kept
# Soft bounds on a normalised target's log standard deviation: LOW + SPAN * sigmoid(output).
LOG_STD_LOW, LOG_STD_SPAN = -5.0, 6.0


class Heads:
    """Where each prediction lies among a member's outputs: T means, the termination logit, and T spreads.

    The T = O + 2 targets are the observation's change, the reward and the end reward. That last is what a terminating
    step pays: kept apart from the usual reward, a goal's bonus does not smear over the states near it.
    """

    def __init__(self, observed: int) -> None:
        self.targets, self.outputs = observed + 2, 2 * observed + 5
        self.change, self.reward, self.end_reward = slice(observed), observed, observed + 1
        self.means, self.end, self.spreads = slice(self.targets), self.targets, slice(self.targets + 1, None)
        self.change_spreads = slice(self.targets + 1, self.targets + 1 + observed)

    @classmethod
    def of(cls, outputs: int) -> "Heads":
        return cls((outputs - 5) // 2)


class Ensemble(Model):
    """A step's change is the nominal model's, if there is one, plus `trust` times a member's Gaussian residual.

    `net` maps what `stack` shows of a standardised state, and a normalised action, to the heads. `Regressors` come with
    an ARX model, which is the nominal one unless there is `physics`, and is then its linear approximation.
    """

    def __init__(
        self,
        stack: Differences | Regressors,
        actions: Actions,
        net: MLP | Modules,
        learns_reward: bool = True,
        physics: Physics | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        self.stack, self.net, self.physics, self.encoder = stack, net, physics, encoder
        self.device, self.members, self.history, self.state_size = (
            actions.device,
            net.members,
            stack.history,
            stack.size,
        )
        self.heads, self._learns_reward, zeros = Heads(stack.predicted), learns_reward, net.params.new_zeros
        self.errors = zeros(CALIBRATED, stack.observed)  # root mean square, on rows that had not been trained on
        self.arx: ARX | None = None
        self.observer: Observer | None = None
        if isinstance(stack, Regressors):
            layout = stack.layout
            self.arx = NARX(layout, stack.kept[: layout.observed]) if layout.coloured else ARX(layout, self.device)
            self.observer = Observer(stack, self.arx, actions, self._mean_step, self.errors[0])
        self._estimator: Observer | Differences = self.observer or stack  # type: ignore[assignment]
        self.nominal = physics or self.arx
        start = zeros(self.heads.outputs, 1)
        start[self.heads.end], start[self.heads.spreads] = -4.0, 1.0  # ends are rare, and all else is unsure
        net.shift(start)
        self.inputs, self.targets = Moments(stack.size, self.device), Moments(self.heads.targets, self.device)
        self.can_end = zeros(1)  # off until the data holds a termination, or the planner would hunt for false ones
        # A state[Z] below the first row or above the second is an end too, whatever the termination head says.
        self.terminal_bounds = self.can_end.new_tensor([[-torch.inf], [torch.inf]]).repeat(1, stack.size)
        self.reward_scale, self.trust = zeros(()) + 1, zeros(()) + (self.nominal is None)

    @property
    def gate(self) -> Gate | None:
        return self.observer.gate if self.observer else None

    def tensors(self) -> dict[str, Tensor]:
        own = self.net.tensors() | self.stack.tensors() | {"can_end": self.can_end, "reward_scale": self.reward_scale}
        own |= (
            {"trust": self.trust, "errors": self.errors} if self.nominal else {"terminal_bounds": self.terminal_bounds}
        )
        parts = {name: getattr(self, name) for name in ("encoder", "arx", "physics", "inputs", "targets")}
        return own | nest(**{name: part.tensors() for name, part in parts.items() if part})

    def encode(self, obs: Tensor) -> Tensor:
        return self.encoder.encode(obs) if self.encoder else obs

    def decode(self, encoded: Tensor) -> Tensor:
        return self.encoder.decode(encoded) if self.encoder else encoded

    def initial(self, batch: int) -> Tensor:
        return self.can_end.new_zeros(batch, self._estimator.carried)

    def observe(self, carry: Tensor, obs: Tensor, previous_action: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        return self._estimator.observe(carry, obs, previous_action, first)

    def from_past(self, obs: Tensor, past: Tensor | None) -> Tensor:
        return self._estimator.from_past(obs, past)

    @property
    def lookback(self) -> int:
        return self.history - 1 + (self.observer.settling if self.observer else 0)

    def nearest(self, obs: Tensor, other: Tensor) -> Tensor:
        return self.stack.nearest(obs, other)

    def output(self, z: Tensor) -> Tensor:
        return z[..., : self.stack.observed]

    def normalise(self, z: Tensor) -> Tensor:
        return self.stack.bounded((z - self.inputs.mean) * self.inputs.inverse)

    def views(self, z: Tensor) -> list[Tensor]:
        """What the network sees of z[*,Z]: for the dynamics, and then for the rewards if that differs."""
        return self.stack.views(self.normalise(z))

    def unexplained(self, z: Tensor, action: Tensor, next_z: Tensor) -> Tensor:
        """-> the change[*,O] that the network is to predict."""
        change = self.stack.change(z, next_z)
        return (change - self.nominal(z, action)) * self.stack.moving if self.nominal else change

    def step(self, z: Tensor, action: Tensor, noise: Tensor | None = None) -> Prediction:
        """z[E,M,Z], action[E,M,A], noise[E,M,Z]"""
        if not z.is_cpu or noise is not None or self.consults_network():
            learned = self._residual(z, action, noise)
        else:
            nothing = z.new_zeros(z.shape[:2])
            learned = Prediction(nothing[..., None], nothing, nothing, nothing)
        change = self.nominal(z, action) + learned.state if self.nominal else learned.state
        state = self.stack.advance(z, change, action)
        ended = learned.terminated if self.nominal else learned.terminated.maximum(self.out_of_bounds(state))
        return learned._replace(state=state, terminated=ended)

    def out_of_bounds(self, z: Tensor) -> Tensor:
        """z[*,Z] -> [*], 0 or 1"""
        low, high = self.terminal_bounds
        return ((z < low) | (z > high)).any(-1) * self.can_end

    def consults_network(self) -> bool:
        """The network is most of the cost, and beside a nominal model it often has no weight."""
        return self.nominal is None or self._learns_reward or bool(self.trust) or bool(self.can_end)

    def is_linear(self) -> bool:
        hidden = isinstance(self.arx, NARX) and self.arx.nonlinear()
        return self.arx is not None and not (hidden or self.physics or self.trust)

    def noise(self, z: Tensor, action: Tensor) -> Tensor:
        """z[E,M,Z], action[E,M,A] -> the predicted deviation of each change, [E,M,*]"""
        out = self.net(torch.cat([self.views(z)[0], action], -1).mT).mT
        return log_std(out[..., self.heads.change_spreads]).exp() * self.targets.std[self.heads.change]

    def undisturbed(self, z: Tensor) -> Tensor:
        """z[*,Z] less the disturbance estimate."""
        return pad(z[..., : -self.stack.observed], (0, self.stack.observed)) if self.observer else z

    def relevant(self) -> Tensor:
        """[Z], 0 or 1: the columns that anything learned depends on."""
        return self.observer.stack.relevant if self.observer else self.stack.moving

    def _mean_step(self, z: Tensor, action: Tensor) -> Tensor:
        return self.step(*(x.expand(self.members, -1, -1) for x in (z, action))).state.mean(0)

    def _residual(self, z: Tensor, action: Tensor, noise: Tensor | None) -> Prediction:
        """The network's part of a step, with its change[E,M,*] in place of a state."""
        heads, scale, views = self.heads, self.targets.std, self.views(z)
        outs = [self.net(torch.cat([view, action], -1).mT).mT for view in views]
        means = [out[..., heads.means] * scale + self.targets.mean for out in outs]
        change = self.trust * means[0][..., heads.change] if self.nominal else means[0][..., heads.change]
        if self.physics:  # equations hold beyond the data, and a residual does not
            change = change * (2 * (EDGE - views[0].abs().amax(-1, keepdim=True))).clamp(0, 1)
        if noise is not None:
            spread = log_std(outs[0][..., heads.change_spreads]).exp() * scale[heads.change]
            change = change + spread * noise[..., heads.change]
        ended = (outs[-1][..., heads.end] > 0) * self.can_end
        return Prediction(change, means[-1][..., heads.reward], means[-1][..., heads.end_reward], ended)

    def forfeit(self, end_rewards: Tensor) -> Tensor:
        """-> what each step after such an end is taken to pay: the usual cost, if the end is plainly a penalty.

        Otherwise, wherever steps cost, an agent that has not yet done well would crash on purpose.
        """
        threshold, cost = self.penalty()
        return (end_rewards < threshold) * cost

    def penalty(self) -> tuple[Tensor, Tensor]:
        """The reward below which an end is plainly a penalty, and the usual step's reward if that is a cost."""
        mean, std = (x[self.heads.reward] for x in (self.targets.mean, self.targets.std))
        return mean - 3 * std - 0.1 * mean.abs(), mean.clamp_max(0)

    def disagreement(self, states: Tensor) -> Tensor:
        """states[H+1,E,*,Z] -> [H,E,*]: how far each member's step is from the mean one, in reward units."""
        change = states[..., self.heads.change].diff(dim=0) * self.targets.inverse[self.heads.change]
        gap = (change - change.mean(1, keepdim=True)).abs_().mean(-1)
        return gap.nan_to_num_(1.0).clamp_max_(1.0) * self.reward_scale


def log_std(output: Tensor) -> Tensor:
    return output.sigmoid() * LOG_STD_SPAN + LOG_STD_LOW
