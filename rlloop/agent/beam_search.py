"""Beam search over the levels of actions, on a linear model: the integer part of a mixed-integer plan."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlloop.envs.actions import BoxActions
from rlloop.models.ranges import LARGEST
from rlloop.problem.constraints import Levels

WIDTH = 24
_NOTICED = 0.05  # the share of its largest response at which an action's dead time ends


class BeamSearch:
    def __init__(self, levels: Levels, actions: BoxActions, responses: Tensor, move_cost: Tensor) -> None:
        """responses[H,R,A] and move_cost[A] are for normalised actions."""
        self.table, self.dwell = actions.encode(levels.table.T).T, levels.dwell
        self.most = (levels.most / actions.half).nan_to_num(0, LARGEST) + 1e-5
        self.responses, self.move_cost = responses, move_cost
        self.stepped: list[int] = levels.stepped.nonzero()[:, 0].tolist()
        self.counts = [len(row.unique()) for row in levels.table]
        sizes = responses[:, :, self.stepped].abs()
        noticed = (sizes > _NOTICED * sizes.amax(0)).flatten(1).any(1)
        self.delay = min(int(noticed.int().argmax()), len(responses) // 2)

    def __call__(
        self, outputs: Tensor, start: Tensor, ages: Tensor, stage_cost: Callable[[Tensor, int], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """-> the best plan[B,H,A] from start[B,A], and outputs[B,H,R] with its effect added.

        stage_cost maps step h's outputs[B,W,R] to [B,W]. A choice is judged at the first step that shows it.
        """
        (batch, horizon, _), steps = outputs.shape, torch.arange(outputs.shape[1], device=start.device)
        outputs, ages = outputs[:, None].expand(-1, WIDTH, -1, -1), ages[:, None].expand(-1, WIDTH, -1)
        plans = start[:, None, None].expand(-1, WIDTH, horizon, -1)
        costs = (torch.arange(WIDTH, device=start.device) > 0).float().expand(batch, -1) * LARGEST
        for h in range(horizon - self.delay):
            for a in self.stepped:
                count, own = self.counts[a], torch.arange(start.shape[1], device=start.device) == a
                moves = self.table[a, :count] - plans[:, :, h, a, None]
                size, free = moves.abs(), ages[:, :, a, None] >= self.dwell[a]
                allowed = (size < 1e-5) | (free & (size <= self.most[a]))
                totals = (costs[..., None] + self.move_cost[a] * size).where(allowed, LARGEST).flatten(1)
                shown = outputs[:, :, h + self.delay, None] + moves[..., None] * self.responses[self.delay, :, a]
                judged = totals + stage_cost(shown.flatten(1, 2), h + self.delay)
                index = judged.topk(WIDTH, largest=False).indices
                costs = (judged if a == self.stepped[-1] else totals).gather(1, index)
                move, parent = moves.flatten(1).gather(1, index)[..., None, None], (index // count)[..., None, None]
                effect = self.responses[(steps - h).clamp_min(0), :, a] * (steps >= h)[:, None]
                outputs = outputs.gather(1, parent.expand_as(outputs)) + move * effect
                plans = plans.gather(1, parent.expand_as(plans)) + move * ((steps >= h)[:, None] & own)
                ages = ages.gather(1, parent[..., 0].expand_as(ages))
                ages = (ages + own).where(~own | (move[..., 0].abs() < 1e-5), 1.0)
        return plans[:, 0], outputs[:, 0]
