"""The reference decision as one function of float32 arrays, with its random numbers taken from a table."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlloop.controller import Controller
from rlloop.envs.actions import DiscreteActions
from rlloop.envs.columns import Columns
from rlloop.models.plant import Plant
from rlloop.support.errors import UserError

DRAWS = 2039  # a prime, so that every stride visits the whole table
CYCLE = DRAWS - 1  # decisions after which the draws repeat
TABLE = torch.randn(DRAWS, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


class _Luck(TorchFunctionMode):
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
    """A state is the count of decisions, the last action, the planner's warm start and the model's memory."""

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        controller._need_reward()
        self.parts, self.optimism, self.sample_time = controller._parts, controller._optimism, controller.sample_time
        actions, model, self._start = self.parts.actions, self.parts.model, self.parts.agent.start(1)
        if self.parts.config.planner.deadline_ms is not None:
            raise UserError("an export does a fixed amount of work: set planner.deadline_ms=null")
        if self.parts.agent.search.needs_gradients:
            raise UserError(f"planner={self.parts.config.planner.name} needs gradients: export with planner=cem")
        if isinstance(actions, DiscreteActions) and actions._hidden.any():
            raise UserError(f"the choices of {actions.space} do not fit in float32")
        if isinstance(model, Plant):  # the weights are final, and a trace cannot read them
            consulted = model.consults_network()
            model.consults_network = lambda: consulted  # type: ignore[method-assign]
        self.columns = Columns(self.parts.observation_space)
        self.observed = self.columns.full
        self.sizes = [1, actions.width, self._start.plan.numel(), self._start.carry.numel()]
        # Where nothing is known and the reading is bad, the action is the middle of the range, or the first choice.
        self.neutral = actions.decode(torch.zeros(actions.size, dtype=torch.float32)).float()

    def forward(self, obs: Tensor, previous_action: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """obs[O], previous_action[V], state[S] -> action[V], next_state[S]. A reading that is not finite holds both."""
        count, last, plan, carry = state.split(self.sizes)
        previous = torch.where(previous_action.isfinite().all() | (count == 0), previous_action, last)
        previous = previous.where(previous.isfinite().all(), torch.nan)
        flat = self.columns.shrunk(obs.nan_to_num(0, 0, 0)[None])[0]
        inputs = torch.cat([flat, previous, (count == 0).float()])[None]
        memory = plan.view(self._start.plan.shape).to(self._start.plan.dtype), carry[None]
        with _Luck(count.long()):
            outputs, plan, carry = self.parts.agent.decide(inputs, *memory, torch.default_generator, self.optimism)
        action, sound = outputs[0, : self.sizes[1]], obs.isfinite().all()
        after = torch.cat([count.where(count < CYCLE, 0) + 1, action, plan.flatten().float(), carry[0]])
        return action.where(sound, previous.where(previous.isfinite(), self.neutral)), after.where(sound, state)
