"""Policy iteration in imagination: trains the value and the prior on short rollouts from real states."""

import math

import torch
from torch import Generator, Tensor

from rlloop.learners.experience import Experience
from rlloop.learners.losses import squared_loss
from rlloop.learners.returns import mean_losses, window_targets
from rlloop.learners.trainer import falling_rates
from rlloop.models.value import Value, pushes
from rlloop.protocols import Accelerator, Imagines, Metrics, Objective, Sampler, Steps
from rlloop.support.state import nest

_FADE = 0.7  # of a push, at each imagined step
_FAR = 10  # standard deviations from the data, past which an imagined state is not trained on


class StateValueLearner:
    def __init__(
        self,
        value: Value,
        experience: Experience,
        accelerator: Accelerator,
        imagination: Imagines,
        objective: Objective,
        discount: float,
        batch_size: int,
        horizon: int,
        candidates: int,
        real_weight: float,
        learning_rate: float,
    ) -> None:
        self._value, self._experience, self._imagination, self._objective = value, experience, imagination, objective
        self._batch_size, self._horizon, self._candidates = batch_size, horizon, candidates
        self._discount, self._real_weight, self._learning_rate = discount, real_weight, learning_rate
        self._critics, self._prior = (accelerator.trainer(net, 1e-2) for net in (value.critics, value.prior))
        self._fade = (_FADE ** torch.arange(horizon, dtype=torch.float32, device=value.centre.device))[:, None]
        self._onward = value.centre.new_zeros(batch_size // 2, value.critics.sizes[0])  # where rollouts last ended
        self._usable = value.centre.new_zeros(batch_size // 2, 1)
        self.step = accelerator.compile(self._step, [*value.tensors().values(), *self.tensors().values()])

    def tensors(self) -> dict[str, Tensor]:
        own = {"onward": self._onward, "usable": self._usable}
        return own | nest(critics=self._critics.tensors(), prior=self._prior.tensors())

    def update(self, source: Sampler, rng: Generator, steps: int, optimism: float = 0.0) -> Metrics:
        rates = falling_rates(self._learning_rate, steps, self._fade.device)
        batches = self._experience.windows(source, rates, self._batch_size, self._horizon, rng)
        return mean_losses(self.step(rate[0], rng, optimism, *windows)[0] for windows, rate in batches)

    def _step(self, rate: Tensor, rng: Generator, optimism: float, *columns: Tensor) -> tuple[Tensor]:
        """One update from the columns of B windows."""
        value, real, half = self._value, Steps(*columns), len(self._onward)
        value.widen_range(real.rewards, real.dones, self._discount)
        seen = window_targets(real.rewards, value(real.next_states)[..., None], real.dones, real.mask, self._discount)

        # Half the rollouts go on from where earlier ones ended: the planner asks about such states, not only real ones.
        z = torch.cat([torch.where(self._usable > 0, self._onward, real.states[:half, 0]), real.states[half:, 0]])
        imagined_start = self._usable[:, 0] > 0
        imagined, better = self._improve(z, rng, optimism)
        # A start with no finite imagined return teaches nothing, and its real one stands in for the statistics.
        finite = imagined > -math.inf  # NaN fails too
        imagined, weights = imagined.where(finite, seen[:, 0]), finite.float()
        targets = imagined.lerp(seen[:, 0], self._real_weight)
        targets[:half] = torch.where(imagined_start, imagined[:half], targets[:half])
        targets = targets.clamp(value.low, value.high)

        value.rescale(targets)
        inputs = value.normalise(z).T
        losses = [
            self._critics.step(squared_loss, inputs, (targets - value.centre) / value.scale, weights, rate=rate),
            self._prior.step(squared_loss, inputs, better.T.nan_to_num(), weights, rate=rate),
        ]
        return (torch.stack(losses),)

    def _improve(self, z: Tensor, rng: Generator, optimism: float) -> tuple[Tensor, Tensor]:
        """z[B,Z] -> value targets[B] and better actions[B,A], from the prior's rollout and pushed ones."""
        value, half = self._value, len(self._onward)
        push = pushes((len(z), self._candidates // 2, 1, value.prior.sizes[-1]), rng, z.device)
        offsets = torch.cat([torch.zeros_like(push[:, :1]), push, -push], 1) * self._fade
        paths = self._imagination.unroll(z, offsets, rng, follow_prior=True)
        returns = self._objective.returns(paths, optimism).nan_to_num(-math.inf, -math.inf, -math.inf)
        top, index = returns.max(1)
        better = paths.actions[0, 0, :, 0].gather(1, index[:, None, None].expand(-1, 1, push.shape[-1]))[:, 0]

        ends, alive = paths.states[-1, 0, -half:, 0, -1], paths.terminated[:, 0, -half:, 0, -1].sum(0) == 0
        self._onward.copy_(ends.nan_to_num())
        self._usable.copy_((alive & (value.normalise(ends).abs().amax(1) < _FAR))[:, None])
        # The best of several noisy returns is too high, and the prior's own is lower than the planner's.
        return returns[:, 0].where(returns[:, 0] > -math.inf, top).lerp(top, 0.5), better
