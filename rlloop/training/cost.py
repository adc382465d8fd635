"""Fits the cost model by least squares, with rare costs drawn more often and weighted down to match."""

import torch
from torch import Generator, Tensor

from rlloop.models.cost import CostModel
from rlloop.protocols import Backend, Metrics, Sampler
from rlloop.training.losses import critic_loss
from rlloop.training.optimiser import falling_rates

_BATCH, _COSTLY = 256, 64  # rows in a gradient step, and those of them that had a cost
_RATE, _AT_ONCE = 5e-3, 16


class CostLearner:
    def __init__(self, cost: CostModel, backend: Backend) -> None:
        self._cost, self._optimiser = cost, backend.optimiser(cost.net, 1e-2)

    def tensors(self) -> dict[str, Tensor]:
        return self._optimiser.tensors()

    def update(self, source: Sampler, rng: Generator, steps: int, optimism: float = 0.0) -> Metrics:
        if (known := source.costs()) is None or not len(known[0]):
            return {}
        (rows, costs), cost, figures = known, self._cost, []
        cost.rows.fill_(len(rows))
        if not len(costly := costs.nonzero()[:, 0]):
            return {}
        cost.scale.copy_(costs[costly].abs().mean())
        weight = 1 / (1 + _COSTLY / (_BATCH - _COSTLY) * len(rows) / len(costly))
        for rates in falling_rates(_RATE, steps, cost.scale.device).split(_AT_ONCE):
            drawn, extra = (
                torch.randint(len(pool), (len(rates), count), generator=rng, device=rng.device).to(rows.device)
                for pool, count in ((rows, _BATCH - _COSTLY), (costly, _COSTLY))
            )
            drawn = torch.cat([drawn, costly[extra]], 1)
            real = source.rows(rows[drawn].flatten()).map(lambda column: column.to(cost.scale.device))
            inputs = cost.inputs(real.states, real.actions, real.next_states).unflatten(0, drawn.shape).mT.contiguous()
            targets = costs[drawn].to(rates.device) / cost.scale
            weights = torch.where(targets == 0, 1, weight) * real.known.view_as(targets)
            for *given, rate in zip(inputs, targets, weights, rates, strict=True):
                figures.append(self._optimiser.step(critic_loss, *given, rate=rate))
        return {"model/cost_loss": float(torch.stack(figures).mean())}
