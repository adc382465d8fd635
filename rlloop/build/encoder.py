"""What only pictures have: an encoder, and a limit on what can be said in real units."""

from dataclasses import dataclass

from gymnasium import Space
from torch import Generator, Tensor

from rlloop.config.schema import Config
from rlloop.envs.actions import Actions
from rlloop.envs.columns import Columns
from rlloop.models.encoder import Encoder
from rlloop.problem.constraints import Limits
from rlloop.problem.problem import Goal
from rlloop.protocols import TransitionFunction
from rlloop.support.errors import UserError
from rlloop.support.seeding import derive_seed


def make_encoder(config: Config, space: Space, actions: Actions) -> Encoder | None:
    columns, limits = Columns(space), config.limits
    if not columns.pictures:
        return None
    if config.is_plant or config.model.linear:
        raise UserError("signals.*, tables and model.linear do not work with pictures: leave them out")
    functions = {"reward": config.reward, "termination": config.termination, "limits.function": limits.function}
    for key, given in (functions | {"limits.low": limits.low, "limits.high": limits.high}).items():
        if given and not columns.vectors:
            raise UserError(f"{key} needs real units, and this observation is only a picture: add a vector in a Dict")
        if isinstance(given, list) and len(given) > columns.vectors:
            raise UserError(f"{key} has {len(given)} numbers, and the vector parts have {columns.vectors}")
    if config.explore.policy and (config.env.pixels or columns.full != columns.size):
        raise UserError("explore.policy would get rendered or shrunk frames: leave it out, or raise model.resolution")
    rng = Generator().manual_seed(derive_seed(config.seed, "encoder"))
    return Encoder(columns, config.model.code, actions.size, actions.device, rng)


def keep_to_vectors(encoder: Encoder, goal: Goal, limits: Limits | None) -> None:
    """A code means nothing to the user's functions."""

    def narrowed(function: TransitionFunction | None) -> TransitionFunction | None:
        return function and _OnVectors(function, encoder.columns.vectors)

    goal.reward, goal.termination = narrowed(goal.reward), narrowed(goal.termination)
    if limits:
        limits.function = narrowed(limits.function)


@dataclass
class _OnVectors:
    function: TransitionFunction
    count: int

    def __call__(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        return self.function(obs[:, : self.count], action, next_obs[:, : self.count])
