"""Model-based value expansion (Feinberg et al., 2018), along the actor's rollout and a few perturbed ones."""

import math

import torch
from torch import Generator, Tensor

from rlloop.agent.actor_critic import ActorCritic, DiscreteActorCritic, perturbations
from rlloop.agent.imagination import Imagination
from rlloop.agent.objective import ExpectedReturn
from rlloop.training.returns import mixed

_FADE = 0.7  # of a perturbation, at each imagined step
_FAR = 10  # standard deviations from the data, past which an imagined state is not trained on
_KEPT = 1024  # ends of earlier rollouts


class ValueExpansion:
    def __init__(
        self,
        value: ActorCritic,
        imagination: Imagination,
        objective: ExpectedReturn,
        share: float,
        horizon: int,
        candidates: int,
    ) -> None:
        """`share` is the imagined rows' part of the critics' loss."""
        self._value, self._imagination, self._objective = value, imagination, objective
        self.share, self._pairs, zeros = share, candidates // 2, value.centre.new_zeros
        # A choice must be large enough to overturn the actor's, and the best later choices are the actor's own.
        size, fade = (4.0, 0.0) if isinstance(value, DiscreteActorCritic) else (1.0, _FADE)
        self._fade = size * (fade ** torch.arange(horizon, dtype=torch.float32, device=value.centre.device))[:, None]
        self._onward, self._usable = zeros(_KEPT, value.actor.sizes[0]), zeros(_KEPT, 1)

    def tensors(self) -> dict[str, Tensor]:
        return {"onward": self._onward, "usable": self._usable}

    def join(self, real: list[Tensor], rng: Generator, optimism: float) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        """Real z[G,B,Z], actions[G,B,A], targets[G,B,1] -> those with imagined rows, weights, and the best actions."""
        z = real[0]
        count, batch = z.shape[:2]
        summit, top = self._value.summit, self._value(z[0]).topk(1 + batch // 20).values.mean()
        summit.copy_(summit.lerp(top, 0.2).where(summit < math.inf, top))
        starts = z[:, : batch // 2].transpose(0, 1).flatten(0, 1).clone()
        # Half the rollouts go on from where earlier ones ended: the planner asks about such states, not only real ones.
        kept = min(len(starts) // 2, _KEPT)
        starts[:kept] = torch.where(self._usable[:kept] > 0, self._onward[:kept], starts[:kept])
        tried, returns = self._try(starts, kept, rng, optimism)

        def by_step(x: Tensor) -> Tensor:
            """[S*G,K,*] -> [G,S*K,*]"""
            return x.unflatten(0, (-1, count)).transpose(0, 1).flatten(1, 2)

        imagined = [starts[:, None].expand(-1, returns.shape[1], -1), tried, returns[..., None]]
        best = tried.gather(1, returns.argmax(1)[:, None, None].expand(-1, 1, tried.shape[2]))
        return *mixed(real, [by_step(x) for x in imagined], self.share), [by_step(starts[:, None]), by_step(best)]

    def _try(self, z: Tensor, kept: int, rng: Generator, optimism: float) -> tuple[Tensor, Tensor]:
        """z[S,Z] -> first actions[S,K,A] and returns[S,K]. The last `kept` ends are next time's starts."""
        perturbation = perturbations((len(z), self._pairs, 1, self._value.actor.sizes[-1]), rng, z.device)
        offsets = torch.cat([torch.zeros_like(perturbation[:, :1]), perturbation, -perturbation], 1) * self._fade
        paths = self._imagination.unroll(z, offsets, rng, follow_actor=True)
        returns = self._objective.returns(paths, optimism).nan_to_num(-math.inf, -math.inf, -math.inf)

        if not isinstance(self._value, DiscreteActorCritic):
            # The actor's own return is lower than the planner's, and the best of several noisy ones is too high.
            own, top = returns[:, 0], returns.amax(1)
            returns[:, 0] = own.lerp(top, 0.5).where(own > -math.inf, own)
        last = slice(len(z) - kept, None)
        ends, alive = paths.states[-1, 0, last, 0, -1], paths.terminated[:, 0, last, 0, -1].sum(0) == 0
        self._onward[:kept] = ends.nan_to_num()
        self._usable[:kept] = (alive & (self._value.normalise(ends).abs().amax(1) < _FAR))[:, None]
        return paths.actions[0, 0, :, 0].nan_to_num(), returns
