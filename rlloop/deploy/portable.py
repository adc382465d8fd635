"""The reference decision as one function of float32 arrays, with its random numbers taken from a table."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from rlloop.controller import Controller
from rlloop.envs.actions import BoxActions, DiscreteActions
from rlloop.envs.columns import Columns
from rlloop.models.nominal import NARX
from rlloop.models.ranges import in_range
from rlloop.support.errors import UserError

DRAWS = 2039  # a prime, so that every stride visits the whole table
CYCLE = DRAWS - 1  # decisions after which the draws repeat
TABLE = torch.randn(DRAWS, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


class _TabulatedNoise(TorchFunctionMode):
    """Inside it, each draw is the next few of this decision's walk through the table."""

    def __init__(self, count: Tensor) -> None:
        super().__init__()
        self._start, self._stride, self._used = count * 577 % DRAWS, count * 389 % CYCLE + 1, 0

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (torch.randn, torch.rand, torch.Tensor.normal_):
            return function(*args, **kwargs or {})
        own = function is torch.Tensor.normal_
        shape = args[0].shape if own else torch.Size(args if isinstance(args[0], int) else args[0])
        places = torch.arange(self._used, self._used + shape.numel()) % DRAWS
        self._used += shape.numel()
        draws = TABLE[(self._start + places * self._stride) % DRAWS].view(shape)
        if function is torch.rand:
            return 64 * draws - (64 * draws).floor()
        return args[0].copy_(draws) if own else draws


class Portable(torch.nn.Module):
    """A state is the count of decisions, the last action and reading, the planner's warm start and the carry."""

    def __init__(self, controller: Controller, preview: bool = True) -> None:
        super().__init__()
        controller._need_model()
        self.parts, self.optimism, self.sample_time = controller._parts, controller._optimism, controller.sample_time
        actions, model, self._start = self.parts.actions, self.parts.model, self.parts.agent.start(1)
        if self.parts.config.planner.deadline_ms is not None:
            raise UserError("an export does a fixed amount of work: set planner.deadline_ms=null")
        if self.parts.agent.search.needs_gradients:
            raise UserError(f"planner={self.parts.config.planner.name} needs gradients: export with planner=cem")
        if self.parts.agent.search.masked and self.parts.agent.search.horizon:
            remedy = "planner.horizon=0 exports its critics, which have learned to avoid masked choices"
            raise UserError(f"this run learned under action masks, and an export takes none: {remedy}")
        if isinstance(actions, DiscreteActions) and actions._hidden.any():
            raise UserError(f"the choices of {actions.space} do not fit in float32")
        if model is not None:  # the weights are final, and a trace cannot read them
            imagination, consulted = self.parts.agent.imagination, model.consults_network()
            imagination.sample_noise = imagination.noisy
            model.consults_network = lambda: consulted  # type: ignore[method-assign]
            if isinstance(model.arx, NARX):
                nonlinear = model.arx.nonlinear()
                model.arx.nonlinear = lambda: nonlinear  # type: ignore[method-assign]
        exogenous, self.horizon = self.parts.agent.problem.signals.exogenous, self.parts.agent.search.horizon
        self.previews, self.preview_shape = preview and bool(exogenous), (max(self.horizon, 1), len(exogenous))
        # Each column's place in a preview; an output's is that of a further column of NaN.
        self._places = [[*exogenous, i].index(i) for i in range(self.parts.agent.problem.signals.observed)]
        self.columns = Columns(self.parts.observation_space)
        self.observed, self.table = self.columns.full, self.parts.ranges.table
        self.sizes = [1, actions.width, 0 if self.columns.pictures else self.observed]
        self.sizes += [self._start.plan.numel(), self._start.carry.numel()]
        # Where nothing is known and the reading is bad, the action is the middle of the range, or the first choice.
        self.neutral = self._allowed(actions.decode(torch.zeros(actions.size, dtype=torch.float32)).float())

    def forward(
        self, obs: Tensor, previous_action: Tensor, state: Tensor, preview: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """obs[O], previous_action[V], state[S], preview[H,*] -> action[V], next_state[S].

        Where Python refuses, it holds.
        """
        agent, actions, gate = self.parts.agent, self.parts.actions, self.parts.agent.gate
        count, last, reading, plan, carry = state.split(self.sizes)
        first, last = count == 0, last.where(count > 0, torch.nan)
        previous = previous_action.where(actions.plausible(previous_action, last), last)
        sound = (~previous.isnan() | ~previous_action.isfinite()).all()
        previous = previous.where(previous.isfinite().all(), torch.nan)

        flat = obs if gate else self.columns.shrunk(obs.nan_to_num(0, 0, 0)[None])[0]
        valid = in_range(flat, reading.where(~first, torch.nan) if len(reading) else flat + torch.nan, self.table)
        readable = valid.all() & obs.isfinite().all()
        sound = sound & (readable | ~first if gate and gate.max_missing else readable)

        inputs = torch.cat([flat, previous, first.float()])[None]
        memory = plan.view(self._start.plan.shape).to(self._start.plan.dtype), carry[None]
        ahead = None if preview is None else pad(preview, (0, 1), value=torch.nan)[None, :, self._places]
        with _TabulatedNoise(count.long()):
            outputs, next_plan, carry = agent.decide(inputs, *memory, torch.default_generator, self.optimism, ahead)
        action, stats = outputs[0, : actions.width], outputs[0, actions.width :]
        usable = sound & (gate.missed(carry) < gate.max_missing + 1).all() if gate else sound
        if "best_return" in agent.stat_names:
            usable = usable & stats[agent.stat_names.index("best_return")].isfinite()
        held = self._allowed(previous.clamp(actions.low, actions.high)) if isinstance(actions, BoxActions) else previous
        action = action.where(usable, held.where(previous.isfinite(), self.neutral))
        reading = flat.where(valid, reading) if len(reading) else reading
        plan = next_plan.flatten().float().where(usable, plan)
        after = torch.cat([count.where(count < CYCLE, 0) + 1, action, reading, plan, carry[0]])
        return action, after.where(sound, state)

    def _allowed(self, action: Tensor) -> Tensor:
        levels = self.parts.agent.problem.levels
        return levels.nearest(action) if levels else action
