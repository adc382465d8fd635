"""Model-predictive control: observe, search, and apply the plan's first action."""

import threading
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from rlloop.agent.monitor import SearchMonitor
from rlloop.agent.search import Search
from rlloop.envs.info import Info
from rlloop.envs.masks import restricted, stacked
from rlloop.models.ensemble import Ensemble
from rlloop.models.ranges import Ranges, in_range
from rlloop.problem.costs import Transition
from rlloop.protocols import Backend, Context, Trajectories
from rlloop.support.errors import UserError

_AT_ONCE = 64  # envs in one search of `act_where`, which bounds its memory


class Decision(NamedTuple):
    """What to do, and all that the next decision needs of the past."""

    action: np.ndarray  # [B,V] in the env's units; NaN before the first
    plan: Tensor  # [B,...] the planner's warm start
    carry: Tensor  # [B,C] the level and the age of any actions with levels, and then the model's memory
    stats: dict[str, np.ndarray]  # each [B]
    monitor: SearchMonitor | None = None  # the search, if it was followed

    def forgetting(self, first: np.ndarray) -> "Decision":
        """No action is known to come before an episode's first."""
        return self._replace(action=np.where(first[:, None], np.float32("nan"), self.action)) if first.any() else self


class Situation(NamedTuple):
    obs: np.ndarray  # [B,O]
    first: np.ndarray  # [B] true where an episode starts; there, only `last.action` is remembered
    last: Decision
    preview: np.ndarray | None = None  # [B,H,O], as in `Context`
    blocked: np.ndarray | None = None  # [B,A]

    @property
    def ahead(self) -> Tensor | None:
        return None if self.preview is None else torch.from_numpy(self.preview)

    def packed(self) -> Tensor:
        return torch.from_numpy(np.concatenate([self.obs, self.last.action, self.first[:, None]], 1, dtype=np.float32))


class Agent:
    """Receding-horizon control. It keeps no state between decisions."""

    def __init__(
        self, search: Search, backend: Backend, deadline: float | None = None, ranges: Ranges | None = None
    ) -> None:
        """`deadline` is in seconds, for each env."""
        self.search, self._gradients, self._deadline = search, search.needs_gradients, deadline
        self.imagination, self.objective, self.value = search.imagination, search.objective, search.value
        self.model, self.actions = self.imagination.model, self.imagination.actions
        self.device = self.actions.device
        self.planner, self.problem, self._ranges = search.planner, self.imagination.problem, ranges
        self.dwelling = 2 * self.actions.width * (self.problem.levels is not None)  # columns of the carry
        self._rng, self.turn = Generator(self.device if self.device.type == "cuda" else "cpu"), _Turn()
        self.gate = self.model.gate if isinstance(self.model, Ensemble) else None
        self.guarded = False  # whether it may be driving equipment
        self.names: list[str] = []  # of the observation's columns, if they have any
        self.stat_names: list[str] = []
        self._decide, self._fixed_batch = backend.compile(self.decide, []), backend.fixed_batch

    def start(self, batch: int) -> Decision:
        """What stands for the last decision before there has been one."""
        unknown = np.full((batch, self.actions.width), np.nan, np.float32)
        carry = torch.nn.functional.pad(self.model.initial(batch), (self.dwelling, 0))
        return Decision(unknown, self.planner.init(batch).detach(), carry, {})

    def act(self, now: Situation, seed: int, optimism: float = 0.0, followed: bool = False) -> Decision:
        """If `followed`, the same decision can then be given to `forecast`."""
        seconds = None if self._deadline is None else self._deadline * len(now.obs)
        monitor, width = SearchMonitor(seconds) if followed or seconds is not None else None, self.actions.width
        # Leaving inference mode also turns gradients on.
        with self.turn.lock, torch.inference_mode(not self._gradients):
            given = (now.packed(), now.last.plan, now.last.carry, self._rng.manual_seed(seed), optimism, now.ahead)
            blocked = None if now.blocked is None else torch.tensor(now.blocked, device=self.device)
            plain = monitor is None and blocked is None
            outputs, plan, carry = self._decide(*given) if plain else self.decide(*given, monitor, blocked)
            table = outputs.to("cpu", copy=True).numpy()
            if self._fixed_batch:  # the next replay overwrites them
                plan, carry = plan.clone(), carry.clone()
        stats = dict(zip(self.stat_names, table[:, width:].T, strict=True)) if table.shape[1] > width else {}
        return Decision(table[:, :width], plan, carry, stats, monitor)

    def verify(self, now: Situation, decision: Decision, strict: bool = True) -> None:
        """Raises if the decision must not be applied. Unless `strict`, a simulator may take an arbitrary action."""
        if self.gate is not None and max(self.missed(decision.carry).flat) >= self.gate.max_missing + 1:
            row, column = np.argwhere(self.missed(decision.carry) >= self.gate.max_missing + 1)[0]
            allowed = f"more than signals.max_missing={self.gate.max_missing} readings in a row are missing"
            raise UserError(
                f"the observation has {now.obs[row, column]:g} in {self.name_of(column)}, which is not believed, and "
                f"{'no earlier reading can stand in for it' if now.first[row] else allowed}: check the sensor. "
                "If it is right, give signals.ranges, and call reset()"
            )
        if not np.isfinite(decision.stats.get("best_return", 0.0)).all():
            problem = "no candidate had a finite imagined return"
            if strict or self.guarded:
                raise UserError(f"{problem}, so there is no action to give: check the reward and the readings")
            warnings.warn(f"{problem}, so the action is arbitrary", stacklevel=2)

    def missed(self, carry: Tensor) -> np.ndarray:
        """[B,O]: how many readings in a row have not been believed. Without a gate, [B,0]."""
        return self.gate.missed(carry.numpy(force=True)) if self.gate else np.zeros((len(carry), 0))

    def believes(self, decision: Decision, after: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """[B]: whether the step from `decision` to after[B,O] was measured at both ends. An end may be a jump."""
        if self.gate is None:
            return np.ones(len(after), bool)
        doubted = self.missed(self.observe(Situation(after, np.zeros(len(after), bool), decision))[0]) > 0
        doubted &= ~(ended[:, None] & in_range(after, after + np.nan, self.gate.ranges.array))
        return np.logical_not((doubted | (self.missed(decision.carry) > 0)).any(1))

    def name_of(self, column: int) -> str:
        return self.names[column] if self.names else f"column {column}"

    def act_where(
        self, due: np.ndarray, now: Situation, seed: int, optimism: float = 0.0, strict: bool = True
    ) -> Decision:
        """As `act` and `verify` where due[B]; the other rows keep the last decision."""
        (obs, first, last, *told), chosen = now, np.arange(len(due)) if self._fixed_batch else due.nonzero()[0]
        action, plan, carry = last.action.copy(), last.plan.clone(), last.carry.clone()
        for part, rows in enumerate(np.split(chosen, range(_AT_ONCE, len(chosen), _AT_ONCE))):
            some = Decision(last.action[rows], last.plan[rows], last.carry[rows], {}).forgetting(first[rows])
            ahead, blocked = (None if x is None else x[rows] for x in told)
            made, kept = (
                self.act(Situation(obs[rows], first[rows], some, ahead, blocked), seed + part, optimism),
                due[rows],
            )
            into, stats = rows[kept], {name: column[kept] for name, column in made.stats.items()}
            if len(into):
                own = made._replace(carry=made.carry[kept], stats=stats)
                self.verify(Situation(obs[into], first[into], some), own, strict)
            action[into], plan[into], carry[into] = made.action[kept], made.plan[kept], made.carry[kept]
        return Decision(action, plan, carry, {})

    def told(self, infos: list[Info]) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Each env's -> a preview[B,H,O] and blocked[B,A]. A preview means nothing with no signals to give it for."""
        signals = self.problem.signals
        tables = [signals.preview(info.preview, self.search.horizon) for info in infos] if signals.exogenous else []
        blank = next((table + np.nan for table in tables if table is not None), None)
        preview = None if blank is None else np.stack([blank if table is None else table for table in tables])
        return preview, stacked([info.blocked for info in infos])

    @torch.no_grad()
    def observe(self, now: Situation) -> tuple[Tensor, Tensor, Context]:
        """The next carry, z[B,Z] and the context."""
        return self._observe(now.packed(), now.last.carry, now.ahead)[:3]

    def reward(self, *step: np.ndarray) -> np.ndarray:
        """obs[M,O], action[M,V], next_obs[M,O] -> [M], by the problem's costs, with none for moving."""
        obs, action, after = (torch.tensor(x).to(self.device) for x in step)
        transition = Transition(self.model.encode(obs), action, self.model.encode(after), action)
        return self.problem.reward(transition, obs.new_zeros(len(obs))).detach().cpu().numpy()

    def constrained(self, action: np.ndarray, now: Situation, carry: Tensor) -> np.ndarray:
        """action[B,V] as the constraints on actions allow it. `carry` has taken in `now`."""
        if not self.problem.on_actions:
            return action
        given = (torch.tensor(x, device=self.device) for x in (action, now.last.action))
        return self.problem.project(next(given), next(given), self._ages(carry)).cpu().numpy()

    @torch.no_grad()
    def forecast(self, now: Situation, decision: Decision) -> tuple[Trajectories, np.ndarray]:
        """The mean course of the decision's plan, and whether any plan kept the limits, [B].

        The plan is its action, and then the rest of the best candidate; with no search, that action held.
        """
        _, z, context = self.observe(now)
        context = context._replace(blocked=None if now.blocked is None else torch.tensor(now.blocked, device=z.device))
        chosen, monitor = self.actions.encode(torch.tensor(decision.action, device=self.device)), decision.monitor
        plan, best = chosen[:, None, None].repeat(1, 1, max(self.search.horizon, 1), 1), None
        if monitor is not None and monitor.best is not None and monitor.chosen is not None:
            acted = torch.cat([monitor.chosen[:, None, None], monitor.best[:, :, 1:]], 2)
            both, reference = torch.cat([acted, monitor.best], 1), self.search.reference(z, context)
            best = self.search.unroll(z, context, both, reference, None)
            plan = best.actions[:, 0, :, 0, :1].permute(1, 2, 0, 3).clone()
            plan[:, 0, 0] = chosen
        paths = self.imagination.unroll(z, plan, None, context=context)
        judged = best or paths
        return paths, (self.objective(judged, context=context) >= self.objective.returns(judged)).any(1).cpu().numpy()

    def decide(
        self,
        inputs: Tensor,
        plan: Tensor,
        carry: Tensor,
        rng: Generator,
        optimism: float,
        preview: Tensor | None = None,
        monitor: SearchMonitor | None = None,
        blocked: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """inputs[B,O+V+1] -> [B,V+stats], the next plan and the next carry. Packed, so that one copy goes each way.

        Nothing here reads a tensor on the host, so a CUDA graph can hold all of it.
        """
        carry, z, context, first = self._observe(inputs, carry, preview)
        plan = torch.where(first.view(-1, *[1] * (plan.ndim - 1)), self.planner.init(len(z)), plan)
        chosen, plan, stats = self.search(
            z, context._replace(blocked=blocked), plan.detach() if self._gradients else plan, rng, optimism, monitor
        )
        chosen = chosen.float().nan_to_num(0.0)
        chosen = chosen.clamp(-1, 1) if blocked is None else restricted(chosen, blocked)
        action = self.actions.decode(self.actions.break_ties(chosen, rng))
        assert context.previous is not None
        action = self.problem.project(action, context.previous, context.ages)
        self.stat_names = list(stats)
        outputs = torch.column_stack([action, *stats.values()]).float()
        return (outputs.detach(), plan.detach(), carry) if self._gradients else (outputs, plan, carry)

    def _observe(self, inputs: Tensor, carry: Tensor, preview: Tensor | None) -> tuple[Tensor, Tensor, Context, Tensor]:
        width, model, levels = self.actions.width, self.model, self.problem.levels
        obs, previous, flag = inputs.to(self.device).split_with_sizes([inputs.shape[1] - width - 1, width, 1], 1)
        first, dwelling = flag.view(-1) > 0, carry[:, : self.dwelling] if levels else carry
        carry, z = model.observe(carry[:, self.dwelling :] if levels else carry, model.encode(obs), previous, first)
        if levels:
            carry = torch.cat([levels.remember(dwelling, previous), carry], 1)
        if preview is not None:  # a value that is out of range is missing
            preview, now = preview.to(self.device), model.output(z)[:, None]
            valid = in_range(preview, now, self._ranges.table) if self._ranges else preview.isfinite()
            preview = model.nearest(preview, now).where(valid, torch.nan)
        innovations = self.gate.innovations(carry) if self.gate and self.problem.on_states else None
        return carry, z, Context(previous, self._ages(carry), preview, innovations), first

    def _ages(self, carry: Tensor) -> Tensor | None:
        return carry[:, self.actions.width : self.dwelling] if self.dwelling else None


class _Turn:
    """Threads share the generator and any static buffers, so they decide in turn. A copy gets its own lock."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple]:
        return _Turn, ()
