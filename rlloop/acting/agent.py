"""From observations to actions."""

import threading
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from rlloop.acting.moves import Knots, RateLimit
from rlloop.imagine.imagination import Imagination
from rlloop.models.value import Value, pushes
from rlloop.protocols import Accelerator, Objective, Planner, Score
from rlloop.support.errors import UserError

_TIE = 1e-3  # in standard deviations of the value
Found = tuple[Tensor, Tensor, dict[str, Tensor]]  # what a planner gives


class Decision(NamedTuple):
    """What to do, and all that the next decision needs of the past."""

    action: np.ndarray  # [B,V] in the env's units; NaN before the first
    plan: Tensor  # [B,...] the planner's warm start
    carry: Tensor  # [B,C] the model's memory
    stats: dict[str, np.ndarray]  # each [B]

    def forgetting(self, first: np.ndarray) -> "Decision":
        """No action is known to come before an episode's first."""
        return self._replace(action=np.where(first[:, None], np.float32("nan"), self.action)) if first.any() else self


class Agent:
    """Receding-horizon control. It keeps no state between decisions."""

    def __init__(
        self,
        imagination: Imagination,
        objective: Objective,
        value: Value | None,
        planner: Planner,
        accelerator: Accelerator,
        horizon: int,
        proposals: int = 0,
        offsets: bool = False,
        knots: Knots | None = None,
        rate: RateLimit | None = None,
    ) -> None:
        """With `offsets`, the planner's points are added to the prior's. With `knots`, they are moves."""
        self._knots, self.rate = knots, rate
        self.imagination, self.objective, self.value, self.planner = imagination, objective, value, planner
        self.model, self.actions, self.device = imagination.model, imagination.actions, imagination.actions.device
        self._horizon, self._proposals, self._offsets = horizon, proposals, offsets
        self._gradients = bool(getattr(planner, "needs_gradients", False))
        self._rng, self.turn = Generator(self.device if self.device.type == "cuda" else "cpu"), _Turn()
        self._stat_names: list[str] = []
        self._decide, self._fixed_batch = accelerator.compile(self.decide, []), accelerator.fixed_batch

    def start(self, batch: int) -> Decision:
        """What stands for the last decision before there has been one."""
        unknown = np.full((batch, self.actions.width), np.nan, np.float32)
        return Decision(unknown, self.planner.init(batch).detach(), self.model.initial(batch), {})

    def act(
        self, obs: np.ndarray, first: np.ndarray, last: Decision, seed: int, optimism: float = 0.0, quiet: bool = False
    ) -> Decision:
        """obs[B,O]; first[B] is true where an episode starts, and there only `last.action` is remembered."""
        inputs, width = _packed(obs, first, last), self.actions.width
        # Leaving inference mode also turns gradients on.
        with self.turn.lock, torch.inference_mode(not self._gradients):
            outputs, plan, carry = self._decide(inputs, last.plan, last.carry, self._rng.manual_seed(seed), optimism)
            table = outputs.to("cpu", copy=True).numpy()
            if self._fixed_batch:  # the next replay overwrites them
                plan, carry = plan.clone(), carry.clone()
        stats = dict(zip(self._stat_names, table[:, width:].T, strict=True))
        if not (quiet or np.isfinite(stats.get("best_return", 0.0)).all()):
            warnings.warn("no candidate had a finite imagined return, so the action is arbitrary", stacklevel=2)
        return Decision(table[:, :width], plan, carry, stats)

    def act_where(
        self, due: np.ndarray, obs: np.ndarray, first: np.ndarray, last: Decision, seed: int, optimism: float = 0.0
    ) -> Decision:
        """As `act` where due[B]; the other rows keep `last`."""
        rows = np.arange(len(due)) if self._fixed_batch else due.nonzero()[0]
        some = Decision(last.action[rows], last.plan[rows], last.carry[rows], {}).forgetting(first[rows])
        made, kept = self.act(obs[rows], first[rows], some, seed, optimism), due[rows]
        action, plan, carry = last.action.copy(), last.plan.clone(), last.carry.clone()
        action[due], plan[due], carry[due] = made.action[kept], made.plan[kept], made.carry[kept]
        return Decision(action, plan, carry, {})

    def watch(self, obs: np.ndarray, first: np.ndarray, last: Decision) -> Tensor:
        """The next carry, for a step whose action something else chooses."""
        return self._observe(_packed(obs, first, last), last.carry)[0]

    def breaches(self, obs: np.ndarray, first: np.ndarray, last: Decision, action: np.ndarray) -> np.ndarray:
        """[B]: whether holding action[B,V] for the horizon is expected to break a limit."""
        z = self._observe(_packed(obs, first, last), last.carry)[1]
        points = self.actions.encode(torch.tensor(action, device=self.device))
        paths = self.imagination.unroll(z, points[:, None, None].expand(-1, 1, self._horizon, -1), None)
        return (self.objective(paths) < self.objective.returns(paths))[:, 0].cpu().numpy()

    def decide(
        self, inputs: Tensor, plan: Tensor, carry: Tensor, rng: Generator, optimism: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """inputs[B,O+V+1] -> [B,V+stats], the next plan and the next carry. Packed, so that one copy goes each way.

        Nothing here reads a tensor on the host, so a CUDA graph can hold all of it.
        """
        carry, z, previous, first = self._observe(inputs, carry)
        plan = torch.where(first.view(-1, *[1] * (plan.ndim - 1)), self.planner.init(len(z)), plan)
        search = self._search_offsets if self._offsets else self._search_moves if self._knots else self._search_actions
        point, plan, stats = search(z, previous, plan.detach() if self._gradients else plan, rng, optimism)
        action = self.actions.decode(self.actions.break_ties(point.float().nan_to_num(0.0).clamp(-1, 1), rng))
        action = self.rate.applied(action, previous) if self.rate else action
        self._stat_names = list(stats)
        outputs = torch.column_stack([action, *stats.values()]).float()
        return (outputs.detach(), plan.detach(), carry) if self._gradients else (outputs, plan, carry)

    def _observe(self, inputs: Tensor, carry: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        width = self.actions.width
        obs, previous, flag = inputs.to(self.device).split_with_sizes([inputs.shape[1] - width - 1, width, 1], 1)
        first = flag.view(-1) > 0
        return *self.model.observe(carry, obs, previous, first), previous, first

    def _search_actions(self, z: Tensor, previous: Tensor, plan: Tensor, rng: Generator, optimism: float) -> Found:
        value, proposals = self.value, self._propose(z, rng)

        def objective(candidates: Tensor) -> Tensor:
            returns = self._score(z, previous, candidates, rng, optimism)
            if proposals is None or value is None:
                return returns
            # Ties go to the prior. Where every safe plan scores the same, a free search drifts to the edge.
            return returns.addcmul((candidates - proposals[:, :1]).square().mean((2, 3)), value.scale, value=-_TIE)

        return self._search(objective, plan, rng, proposals)

    def _search_offsets(self, z: Tensor, previous: Tensor, plan: Tensor, rng: Generator, optimism: float) -> Found:
        """The planner's actions are added to the prior's, which steers each rollout back from a bad step."""
        value = self.value
        assert value is not None

        def objective(offsets: Tensor) -> Tensor:
            returns = self.objective(self.imagination.unroll(z, offsets, rng, True, previous), optimism)
            return returns.addcmul(offsets.square().mean((2, 3)), value.scale, value=-_TIE)

        prior_alone = z.new_zeros(len(z), 1, self._horizon, self.actions.size)
        offset, plan, stats = self._search(objective, plan, rng, prior_alone)
        return value.act(z) + offset, plan, stats

    def _search_moves(self, z: Tensor, previous: Tensor, plan: Tensor, rng: Generator, optimism: float) -> Found:
        """Each search starts from holding still, since the last one's knots have passed."""
        knots, start = self._knots, self.actions.encode(previous).nan_to_num(0.0).clamp(-1, 1)
        assert knots is not None

        def objective(moves: Tensor) -> Tensor:
            return self._score(z, previous, knots.spread(moves, start), rng, optimism)

        still = z.new_zeros(len(z), 1, knots.count, self.actions.size)
        move, plan, stats = self._search(objective, self.planner.init(len(z)), rng, still)
        return knots.spread(torch.cat([move[:, None, None], still[:, :, 1:]], 2), start)[:, 0, 0], plan, stats

    def _score(self, z: Tensor, previous: Tensor, points: Tensor, rng: Generator, optimism: float) -> Tensor:
        points = self.rate.planned(points, previous) if self.rate else points
        return self.objective(self.imagination.unroll(z, points, rng, previous=previous), optimism, capped=True)

    def _search(self, objective: Score, plan: Tensor, rng: Generator, proposals: Tensor | None) -> Found:
        """Holds the planner to its side of the seam, where a wrong shape could broadcast into nonsense."""
        batch, size, name = len(plan), self.actions.size, type(self.planner).__name__

        def checked(points: Tensor) -> Tensor:
            if points.ndim != 4 or len(points) != batch or points.shape[3] != size:
                raise UserError(f"{name} scored shape {tuple(points.shape)}: it must be ({batch}, N, H, {size})")
            if points.requires_grad and not self._gradients:
                raise UserError(f"{name} asks the objective for gradients: give its class `needs_gradients = True`")
            returns = objective(points.float())
            if points.requires_grad and torch.is_grad_enabled() and not returns.requires_grad:
                raise UserError(f"{name} needs gradients, but these actions, reward and dynamics give none")
            return returns

        found = self.planner(checked, plan, rng, proposals)
        if found[0].shape != (batch, size):
            raise UserError(f"{name} gave an action of shape {tuple(found[0].shape)}: it must be {(batch, size)}")
        return found

    def _propose(self, z: Tensor, rng: Generator) -> Tensor | None:
        """[B,K,H,A]: the prior's own rollout, then ones that it steers back after a random first push."""
        if not self._proposals:
            return None
        offsets = z.new_zeros(len(z), self._proposals, self._horizon, self.actions.size)
        offsets[:, 1:, 0] = pushes(offsets[:, 1:, 0].shape, rng, z.device)
        paths = self.imagination.unroll(z, offsets, rng, follow_prior=True)
        return paths.actions[:, 0, :, 0].permute(1, 2, 0, 3).nan_to_num(0.0)


class _Turn:
    """Threads share the generator and any static buffers, so they decide in turn. A copy gets its own lock."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple]:
        return _Turn, ()


def _packed(obs: np.ndarray, first: np.ndarray, last: Decision) -> Tensor:
    return torch.from_numpy(np.concatenate([obs, last.action, first[:, None]], 1, dtype=np.float32))
