"""Policy iteration in imagination: trains the value and the prior on short rollouts from real states."""

import torch
from torch import Generator, Tensor

from rlloop.data.buffer import ReplayBuffer
from rlloop.fast.capture import Compiler, eager
from rlloop.learners.returns import mean_losses, window_batches, window_targets
from rlloop.models.mlp import MLP, Tape, Trainer, falling_rates
from rlloop.models.value import Value, pushes
from rlloop.protocols import Imagines, Metrics
from rlloop.support.state import nest

_FADE = 0.7  # of a push, at each imagined step
_FAR = 10  # standard deviations from the data, past which an imagined state is not trained on


class ValueLearner:
    def __init__(
        self,
        value: Value,
        imagination: Imagines,
        batch_size: int,
        horizon: int,
        candidates: int,
        real_weight: float,
        learning_rate: float,
        compiler: Compiler = eager,
    ) -> None:
        self._value, self._imagination = value, imagination
        self._batch_size, self._horizon, self._candidates = batch_size, horizon, candidates
        self._real_weight = real_weight
        self._critics, self._prior = Trainer(value.critics, 1e-2), Trainer(value.prior, 1e-2)
        self._learning_rate, self._device = learning_rate, value.centre.device
        self._fade = (_FADE ** torch.arange(horizon, device=self._device))[:, None]
        self._onward = value.centre.new_zeros(batch_size // 2, value.critics.sizes[0])  # where rollouts last ended
        self._usable = value.centre.new_zeros(batch_size // 2, 1)
        self.step = compiler(self._step, [*value.tensors().values(), *self.tensors().values()])

    def tensors(self) -> dict[str, Tensor]:
        own = {"onward": self._onward, "usable": self._usable}
        return own | nest(critics=self._critics.tensors(), prior=self._prior.tensors())

    def update(
        self, buffer: ReplayBuffer, rng: Generator, steps: int, pool: Tensor | None = None, curiosity: float = 0.0
    ) -> Metrics:
        rates = falling_rates(self._learning_rate, steps, self._device)
        batches = window_batches(buffer, pool, rates, self._batch_size, self._horizon, rng, group=1)
        return mean_losses(self.step(*batch, rng, curiosity)[0] for batch in batches)

    def _step(
        self,
        states: Tensor,
        actions: Tensor,
        rewards: Tensor,
        next_states: Tensor,
        dones: Tensor,
        mask: Tensor,
        rate: Tensor,
        rng: Generator,
        curiosity: float,
    ) -> tuple[Tensor]:
        """One update from B windows of real steps, each [B,L,*]."""
        value, imagination = self._value, self._imagination
        rewards, dones = imagination.relabel(states, actions, next_states, rewards, dones)
        rewards = rewards + dones * imagination.terminal_reward
        value.widen_range(rewards, dones, imagination.discount)
        real = window_targets(rewards, value(next_states)[..., None], dones, mask, imagination.discount)[:, 0]

        # Half the rollouts go on from where earlier ones ended: the planner asks about such states, not only real ones.
        half = len(self._onward)
        z = torch.cat([torch.where(self._usable > 0, self._onward, states[:half, 0]), states[half:, 0]])
        imagined_start = self._usable[:, 0] > 0
        imagined, better = self._improve(z, rng, curiosity)
        targets = imagined.lerp(real, self._real_weight)
        targets[:half] = torch.where(imagined_start, imagined[:half], targets[:half])
        targets = targets.clamp(value.low, value.high)

        value.rescale(targets)
        inputs = value.normalise(z).T
        losses = [
            self._regress(value.critics, self._critics, inputs, (targets - value.centre) / value.scale, rate),
            self._regress(value.prior, self._prior, inputs, better.T, rate),
        ]
        return (torch.stack(losses),)

    def _improve(self, z: Tensor, rng: Generator, curiosity: float) -> tuple[Tensor, Tensor]:
        """z[B,Z] -> value targets[B] and better actions[B,A], from the prior's rollout and pushed ones."""
        value, half = self._value, len(self._onward)
        push = pushes((len(z), self._candidates // 2, 1, value.prior.sizes[-1]), rng, z.device)
        offsets = torch.cat([torch.zeros_like(push[:, :1]), push, -push], 1) * self._fade
        paths = self._imagination.unroll(z, offsets, rng, follow_prior=True)
        returns = self._imagination.score(paths, curiosity).nan_to_num(0, 0, 0)
        top, index = returns.max(1)
        better = paths.actions[0, 0, :, 0].gather(1, index[:, None, None].expand(-1, 1, push.shape[-1]))[:, 0]

        ends, alive = paths.states[-1, 0, -half:, 0, -1], paths.terminated[:, 0, -half:, 0, -1].sum(0) == 0
        self._onward.copy_(ends.nan_to_num())
        self._usable.copy_((alive & (value.normalise(ends).abs().amax(1) < _FAR))[:, None])
        # The best of several noisy returns is too high, and the prior's own is lower than the planner's.
        return returns[:, 0].lerp(top, 0.5), better

    def _regress(self, net: MLP, trainer: Trainer, inputs: Tensor, targets: Tensor, rate: Tensor) -> Tensor:
        tape: Tape = []
        miss = net(inputs, tape) - targets
        trainer.backward(tape, miss)
        trainer.step(rate)
        return miss.square().mean()
