"""From observations to actions."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from rlloop.fast.capture import Compiler, eager
from rlloop.imagine.imagination import Imagination
from rlloop.models.value import pushes
from rlloop.protocols import Model, Planner

_TIE = 1e-3  # in standard deviations of the value
Found = tuple[Tensor, Tensor, dict[str, Tensor]]  # what a planner gives


class Decision(NamedTuple):
    values: np.ndarray  # [B,V] the action, in the env's units
    plan: Tensor  # [B,...] the next decision's warm start
    stats: dict[str, np.ndarray]  # each [B]


class Agent:
    """Receding-horizon control. It keeps no state between decisions."""

    def __init__(
        self,
        model: Model,
        imagination: Imagination,
        planner: Planner,
        device: torch.device,
        horizon: int,
        proposals: int = 0,
        compiler: Compiler = eager,
    ) -> None:
        self.model, self.imagination, self.planner, self.device = model, imagination, planner, device
        self._horizon, self._proposals = horizon, proposals
        self._rng = Generator(device if device.type == "cuda" else "cpu")
        self._stat_names: list[str] = []
        self._decide = compiler(self.decide, [])
        self.fixed_batch = compiler is not eager  # each new batch size costs a recording

    def act(self, obs: np.ndarray, first: np.ndarray, plan: Tensor, seed: int, curiosity: float = 0.0) -> Decision:
        """obs[B,O]; first[B] is true where an episode starts, which resets that row's plan."""
        inputs = torch.from_numpy(np.concatenate([obs, first[:, None]], 1, dtype=np.float32))
        with torch.inference_mode():
            outputs, plan = self._decide(inputs, plan, self._rng.manual_seed(seed), curiosity)
        table = outputs.to("cpu", copy=True).numpy()
        size = self.imagination.actions.value_size
        stats = dict(zip(self._stat_names, table[:, size:].T, strict=True))
        if not np.isfinite(stats.get("best_return", 0.0)).all():
            warnings.warn("no candidate had a finite imagined return, so the action is arbitrary", stacklevel=2)
        return Decision(table[:, :size], plan.clone(), stats)

    def decide(self, inputs: Tensor, plan: Tensor, rng: Generator, curiosity: float) -> tuple[Tensor, Tensor]:
        """inputs[B,O+1] -> [B,V+stats] and the next plan. Packed, so that one copy goes each way.

        Nothing here reads a tensor on the host, so a CUDA graph can hold all of it.
        """
        imagination, actions = self.imagination, self.imagination.actions
        inputs = inputs.to(self.device)
        z, first = self.model.encode(inputs[:, :-1]), inputs[:, -1] > 0
        plan = torch.where(first.view(-1, *[1] * (plan.ndim - 1)), self.planner.init(len(z)), plan)

        value = imagination.value
        search = self._search_offsets if value is not None and value.of_actions else self._search_actions
        point, plan, stats = search(z, plan, rng, curiosity)
        values = actions.decode(actions.break_ties(point.nan_to_num(0.0).clamp(-1, 1), rng))
        self._stat_names = list(stats)
        return torch.column_stack([values, *stats.values()]), plan

    def _search_actions(self, z: Tensor, plan: Tensor, rng: Generator, curiosity: float) -> Found:
        imagination, proposals = self.imagination, self._propose(z, rng)
        ceiling = imagination.value.ceiling() if imagination.value else None

        def objective(candidates: Tensor) -> Tensor:
            returns = imagination.score(imagination.unroll(z, candidates, rng), curiosity, ceiling)
            if proposals is None or imagination.value is None:
                return returns
            # Ties go to the prior. Where every safe plan scores the same, a free search drifts to the edge.
            distance = (candidates - proposals[:, :1]).square_().mean((2, 3))
            return returns.addcmul_(distance, imagination.value.scale, value=-_TIE)

        return self.planner(objective, plan, rng, proposals)

    def _search_offsets(self, z: Tensor, plan: Tensor, rng: Generator, curiosity: float) -> Found:
        """The planner's actions are added to the prior's, which steers each rollout back from a bad step."""
        imagination, value = self.imagination, self.imagination.value
        assert value is not None

        def objective(offsets: Tensor) -> Tensor:
            returns = imagination.score(imagination.unroll(z, offsets, rng, follow_prior=True), curiosity)
            return returns.addcmul_(offsets.square().mean((2, 3)), value.scale, value=-_TIE)

        prior_alone = z.new_zeros(len(z), 1, self._horizon, imagination.actions.size)
        offset, plan, stats = self.planner(objective, plan, rng, prior_alone)
        return value.act(z) + offset, plan, stats

    def _propose(self, z: Tensor, rng: Generator) -> Tensor | None:
        """[B,K,H,A]: the prior's own rollout, then ones that it steers back after a random first push."""
        if not self._proposals:
            return None
        offsets = z.new_zeros(len(z), self._proposals, self._horizon, self.imagination.actions.size)
        offsets[:, 1:, 0] = pushes(offsets[:, 1:, 0].shape, rng, z.device)
        paths = self.imagination.unroll(z, offsets, rng, follow_prior=True)
        return paths.actions[:, 0, :, 0].permute(1, 2, 0, 3).nan_to_num(0.0)
