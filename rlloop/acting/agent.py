"""From observations to actions."""

import threading
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from rlloop.acting.search import Search
from rlloop.protocols import Accelerator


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

    def __init__(self, search: Search, accelerator: Accelerator) -> None:
        self._search, self._gradients = search, search.needs_gradients
        self.imagination, self.objective, self.value = search.imagination, search.objective, search.value
        self.model, self.actions = self.imagination.model, self.imagination.actions
        self.device = self.actions.device
        self.planner, self.rate = search.planner, search.rate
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
        paths = self.imagination.unroll(z, points[:, None, None].expand(-1, 1, self._search.horizon, -1), None)
        return (self.objective(paths) < self.objective.returns(paths))[:, 0].cpu().numpy()

    def decide(
        self, inputs: Tensor, plan: Tensor, carry: Tensor, rng: Generator, optimism: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """inputs[B,O+V+1] -> [B,V+stats], the next plan and the next carry. Packed, so that one copy goes each way.

        Nothing here reads a tensor on the host, so a CUDA graph can hold all of it.
        """
        carry, z, previous, first = self._observe(inputs, carry)
        plan = torch.where(first.view(-1, *[1] * (plan.ndim - 1)), self.planner.init(len(z)), plan)
        point, plan, stats = self._search(z, previous, plan.detach() if self._gradients else plan, rng, optimism)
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


class _Turn:
    """Threads share the generator and any static buffers, so they decide in turn. A copy gets its own lock."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple]:
        return _Turn, ()


def _packed(obs: np.ndarray, first: np.ndarray, last: Decision) -> Tensor:
    return torch.from_numpy(np.concatenate([obs, last.action, first[:, None]], 1, dtype=np.float32))
