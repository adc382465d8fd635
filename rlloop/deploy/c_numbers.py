"""All that the C runtime needs to know of a controller, under the names that it uses."""

from typing import Any

import torch

from rlloop.agent.objective import TIE, ExpectedReturn
from rlloop.build.problem import Tracking
from rlloop.deploy.portable import DRAWS, TABLE, Portable
from rlloop.envs.actions import OVERTRAVEL, BoxActions
from rlloop.models import gate
from rlloop.models.ensemble import LOG_STD_LOW, LOG_STD_SPAN
from rlloop.models.mlp import MLP
from rlloop.models.plant import EDGE, OBSERVER, Plant
from rlloop.models.ranges import LARGEST
from rlloop.planners import CEM
from rlloop.problem.constraints import Limits
from rlloop.support.errors import UserError

Numbers = dict[str, Any]  # whole numbers and floats become macros; tensors and lists, arrays
_NOTHING = torch.zeros(0)  # for a part that the controller does not have
_MOST_LANES, _TILE_FLOATS = 32, 2**13


def numbers_of(portable: Portable) -> Numbers:
    config, planner = portable.parts.config, portable.parts.agent.planner
    if portable.columns.pictures:
        raise UserError("format=c cannot hold pictures: use format=onnx")
    own = {"reward": config.reward, "termination": config.termination, "limits.function": config.limits.function}
    own |= {"model.network": config.model.network, "planner": None if type(planner) is CEM else config.planner.name}
    for key, given in own.items():
        if given is not None:
            raise UserError(f"format=c cannot hold {key}={given}: use format=onnx")
    numbers = _model(portable) | _actions(portable) | _value(portable) | _goal(portable) | _search(portable)
    numbers |= _checks(portable)
    numbers["WIDEST"] = max(*numbers["MODEL_SIZES"][1:], *numbers["ACTOR_SIZES"][1:], *numbers["CRITIC_SIZES"][1:])
    lanes = min(_MOST_LANES, numbers["POPULATION"] if numbers["HORIZON"] else 1, _TILE_FLOATS // numbers["SIZE"])
    return numbers | {"LANES": 2 ** (lanes.bit_length() - 1), "DRAWS": DRAWS, "TABLE": TABLE}


def _model(portable: Portable) -> Numbers:
    model, imagination = portable.parts.model, portable.parts.agent.imagination
    assert model is not None and isinstance(model.net, MLP)
    plant, noisy = model if isinstance(model, Plant) else None, imagination.sample_noise
    runs = plant is not None or portable.parts.config.planner.horizon > 0
    consulted = runs and (plant is None or noisy or plant.consults_network())
    numbers = {
        "OBSERVED": portable.observed,
        "SIZE": model.state_size,
        "MEMORY": portable.sizes[4],
        "HISTORY": model.history,
        "PREDICTED": model.heads.reward,
        "SEEN": model.net.sizes[0] - portable.parts.actions.size,
        "MEMBERS": model.members if consulted else 1,
        "PARTICLES": imagination.particles if noisy else 1,
        "NOISY": noisy,
        "VIEWS": consulted * (1 + bool(plant and plant.two_views)),
        "CAN_END": consulted and bool(model.can_end),
        "MODEL_LAYERS": len(model.net.layers),
        "MODEL_SIZES": model.net.sizes,
        "MODEL_PARAMS": model.net.params if consulted else _NOTHING,
        "MEAN": model.inputs.mean,
        "INVERSE": model.inputs.inverse,
        **{f"TARGET_{name.upper()}": getattr(model.targets, name) for name in ("mean", "std", "inverse")},
        **{"LOG_STD_LOW": LOG_STD_LOW, "LOG_STD_SPAN": LOG_STD_SPAN, "EDGE": EDGE, "OBSERVER": OBSERVER},
        "PLANT": plant is not None,
        "TRUST": float(plant.trust) if plant else 1.0,
    }
    names = {
        "LINEAR_CENTRE": "centre",
        "COEFFICIENTS": "coefficients",
        "DRIFT": "drift",
        "TO_REST": "to_rest",
        "MOVING": "moving",
    }
    spans, weights = plant.spans() if plant else (_NOTHING.long(), _NOTHING)
    linear = {name: getattr(plant, attribute, _NOTHING) for name, attribute in names.items()}
    return numbers | linear | {"SPANS": spans, "SPAN_WEIGHTS": weights}


def _checks(portable: Portable) -> Numbers:
    own, model = portable.parts.agent.gate, portable.parts.model
    wraps = isinstance(model, Plant) and model.periods is not None
    return {
        **{name: getattr(gate, name) for name in ("SIGMAS", "AHEAD", "CONFIRMED", "RATE", "LIVE", "FROZEN", "FLOOR")},
        **{f"GATE_{name.upper()}": getattr(own, name, _NOTHING) for name in ("widths", "bounds", "spans")},
        **{name.upper(): getattr(model, name) if wraps else _NOTHING for name in ("periods", "middle")},
        **{"GATED": own is not None, "MAX_MISSING": own.max_missing if own else 0, "WRAPS": wraps},
        **{"RANGES": portable.table, "LARGEST": LARGEST, "OVERTRAVEL": OVERTRAVEL},
    }


def _actions(portable: Portable) -> Numbers:
    actions, rate = portable.parts.actions, portable.parts.agent.rate
    box = actions if isinstance(actions, BoxActions) else None
    return {
        **{"ACTIONS": actions.width, "INPUTS": actions.size, "DISCRETE": box is None, "GROUPS": actions.groups},
        **{"WHOLE": bool(box and box.whole), "COARSE": bool(box and box.coarse), "NEUTRAL": portable.neutral},
        **{name.upper(): getattr(box, name, _NOTHING) for name in ("high", "centre", "half")},
        **{"LOW": box.low if box else portable.neutral, "LIMITS_MOVE": rate is not None},
        "MOST": rate.most.expand(actions.width) if rate else _NOTHING,
    }


def _value(portable: Portable) -> Numbers:
    value, model = portable.parts.value, portable.parts.model
    assert model is not None
    known = value is not None and bool(value.low <= value.high)
    centre, scale, low, high = value.tensors()["units"].tolist() if value and known else [0.0] * 4
    if value and not portable.parts.agent.search.offsets:
        high = float(value.ceiling())
    return {
        "VALUED": value is not None,
        "VALUE_LAYERS": len(value.actor.layers) if value else 1,
        "CRITIC_NORM": bool(value and value.critics.norm),
        "CRITIC_SIZES": value.critics.sizes if value else [1, 1],
        "ACTOR_SIZES": value.actor.sizes if value else [1, 1],
        "CRITIC_PARAMS": value.critics.params if value else _NOTHING,
        "ACTOR_PARAMS": value.actor.params if value else _NOTHING,
        **{"VALUE_CENTRE": centre, "VALUE_SCALE": scale, "VALUE_LOW": low, "VALUE_HIGH": high, "TIE": TIE},
        "DOUBT": max(float(model.can_end), value.pessimism if value else 0.0),
    }


def _goal(portable: Portable) -> Numbers:
    agent, model = portable.parts.agent, portable.parts.model
    assert model is not None and isinstance(agent.objective, ExpectedReturn)
    goal, limits = agent.imagination.goal, next((x for x in agent.objective.violations if isinstance(x, Limits)), None)
    setpoints, (penalty, usual) = goal.reward.setpoints if isinstance(goal.reward, Tracking) else [], model.penalty()
    return {
        "DISCOUNT": float(goal.discount),
        "TERMINAL_REWARD": float(goal.terminal_reward),
        "PENALTY": float(penalty),
        "FORFEIT": float(usual) * goal.steps_forfeited if goal.forfeit else 0.0,
        "DOUBTS": bool(portable.optimism and agent.objective.disagreement),
        "BONUS": portable.optimism * float(model.reward_scale),
        **{"TRACKED": len(setpoints), "SETPOINTS": setpoints, "CHARGES_MOVES": goal.move_cost is not None},
        "MOVE_COST": _NOTHING if goal.move_cost is None else goal.move_cost.expand(agent.actions.width),
        "LIMITS_STATE": limits is not None,
        "LIMIT_LOW": limits.low if limits else _NOTHING,
        "LIMIT_HIGH": limits.high if limits else _NOTHING,
        "MARGINS": limits.margins(agent.search.horizon) if limits else _NOTHING,
        "UNITS": limits.units() if limits else _NOTHING,
    }


def _search(portable: Portable) -> Numbers:
    search, planner = portable.parts.agent.search, portable.parts.agent.planner
    assert isinstance(planner, CEM)
    plan, free = planner.init(1), not (search.offsets or search.knots)
    known = search.proposals if free else 1
    scales = planner._scales.beside(plan, plan.expand(-1, known, -1, -1))
    return {
        **{"HORIZON": search.horizon, "STEPS": plan.shape[2], "COLUMNS": plan.shape[3], "OFFSETS": search.offsets},
        **{"KNOWN": known, "PROPOSALS": known * free, "SHAPES": search.knots.shapes if search.knots else 0},
        "SHAPE_TABLE": search.knots.table if search.knots else _NOTHING,
        **{"POPULATION": planner._population, "ITERATIONS": planner._iterations, "ELITES": planner._elites},
        **{"MOMENTUM": float(planner._momentum), "MIN_STD": float(planner._min_std), "RANK_WEIGHTS": planner._weights},
        **{"SCALES": scales, "SCALES_MEAN": float(scales.mean()), "COLOUR": planner._noise._colour},
    }
