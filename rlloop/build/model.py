"""From settings to the dynamics model."""

import numpy as np
from gymnasium import Space
from torch import Generator

from rlloop.build.user_code import make_network, make_physics
from rlloop.config.schema import Config
from rlloop.data.roles import Roles
from rlloop.envs.actions import Actions
from rlloop.envs.columns import Columns
from rlloop.envs.spaces import discrete_columns
from rlloop.models.cost import HIDDEN, CostModel
from rlloop.models.encoder import Encoder
from rlloop.models.ensemble import Ensemble, Heads
from rlloop.models.gate import Gate
from rlloop.models.history import MAX_STATE, Differences, Layout, Regressors
from rlloop.models.mlp import MLP
from rlloop.models.modules import Modules
from rlloop.models.nominal import ARX, NARX
from rlloop.models.ranges import Ranges
from rlloop.protocols import Backend
from rlloop.support.errors import UserError
from rlloop.support.seeding import derive_seed


def make_stack(config: Config, signals: Roles, actions: Actions) -> Differences | Regressors:
    model, layout = (
        config.model,
        Layout(signals, actions.size, config.model.history, config.model.method == "prediction_error"),
    )
    size = sum(layout.sizes if model.linear else layout.sizes[:-1])
    if size > MAX_STATE and (model.linear or model.history > 1):
        raise UserError(f"with model.history, the state has {size:,} numbers; the limit is {MAX_STATE:,}")
    if model.linear:
        return Regressors(layout, actions, config.learns_reward)
    return Differences(signals.observed, model.history, actions)


def make_model(
    config: Config, stack: Differences | Regressors, actions: Actions, encoder: Encoder | None, rng: Generator
) -> Ensemble:
    model, n_in, n_out = config.model, stack.features + actions.size, Heads(stack.predicted).outputs
    net: MLP | Modules
    if model.network is not None:
        net = make_network(model, n_in, n_out, actions.device, rng.initial_seed())
    else:
        net = MLP.random(model.members, [n_in, *model.hidden, n_out], actions.device, rng)
    physics = None
    if model.physics and isinstance(stack, Regressors):
        physics = make_physics(model.physics, stack.layout, actions, rng.initial_seed())
    return Ensemble(stack, actions, net, config.learns_reward and not config.model_only, physics, encoder)


def make_cost(config: Config, model: Ensemble, actions: Actions, backend: Backend) -> CostModel:
    rng, sizes = Generator().manual_seed(derive_seed(config.seed, "cost")), [2 * model.stack.observed + actions.size]
    return CostModel(model, actions, backend.network(MLP.random(1, [*sizes, *HIDDEN, 1], actions.device, rng)))


def make_gate(config: Config, space: Space, signals: Roles, ranges: Ranges, arx: ARX) -> Gate | None:
    if not config.has_signals or config.signals.max_missing is None:
        return None
    flags = discrete_columns(space)
    judged = np.isin(np.arange(len(flags)), signals.outputs) & ~flags
    return Gate(ranges, judged, config.signals.max_missing, arx.intervals if isinstance(arx, NARX) else None)


def make_encoder(config: Config, space: Space, actions: Actions) -> Encoder | None:
    columns, limits = Columns(space), config.limits
    if not columns.pictures:
        return None
    if config.is_plant or config.model.linear:
        raise UserError("signals.*, tables, model.physics and model.linear do not work with pictures: leave them out")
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
