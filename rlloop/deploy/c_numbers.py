"""All that the C runtime needs to know of a controller, under the names that it uses."""

from typing import Any

import torch

from rlloop.agent import beam_search, linear_mpc, nonlinear_mpc
from rlloop.agent.actor_critic import ActorCritic, DiscreteActorCritic
from rlloop.agent.objective import TIE, ExpectedReturn
from rlloop.agent.violations import INNOVATION, PRIORITY
from rlloop.deploy.portable import DRAWS, TABLE, Portable
from rlloop.envs.actions import OVERTRAVEL, BoxActions
from rlloop.models import gate
from rlloop.models.ensemble import LOG_STD_LOW, LOG_STD_SPAN, Ensemble
from rlloop.models.history import EDGE
from rlloop.models.mlp import MLP
from rlloop.models.nominal import ARX, NARX, Physics
from rlloop.models.observer import GAIN, UNUSUAL
from rlloop.models.ranges import LARGEST
from rlloop.planners import CEM
from rlloop.problem.constraints import LONG, RateLimit
from rlloop.problem.costs import EconomicCost, MoveCost, TrackingCost
from rlloop.problem.problem import Problem
from rlloop.support.errors import UserError

Numbers = dict[str, Any]  # whole numbers and floats become macros; tensors and lists, arrays
_NOTHING = torch.zeros(0)  # for a part that the controller does not have
# What the runtime has written out, by exact type.
_PARTS = (Ensemble, ARX, NARX, Physics, ActorCritic, DiscreteActorCritic, Problem, ExpectedReturn, type(None))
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
    agent = portable.parts.agent
    parts = (agent.model, getattr(agent.model, "nominal", None), agent.value, agent.problem, agent.objective)
    for kind in (*agent.problem.other_terms, *(type(part) for part in parts if type(part) not in _PARTS)):
        raise UserError(f"format=c cannot hold this {kind.__name__}: use format=onnx")
    numbers: Numbers = {}
    for section in (_model, _nominal, _actions, _value, _costs, _limits, _search, _solver, _checks):
        numbers |= section(portable)
    numbers["WIDEST"] = max(*numbers["MODEL_SIZES"][1:], *numbers["ACTOR_SIZES"][1:], *numbers["CRITIC_SIZES"][1:])
    lanes = min(_MOST_LANES, numbers["POPULATION"] if numbers["HORIZON"] else 1, _TILE_FLOATS // numbers["SIZE"])
    return numbers | {"LANES": 2 ** (lanes.bit_length() - 1), "DRAWS": DRAWS, "TABLE": TABLE}


def _model(portable: Portable) -> Numbers:
    model, imagination = portable.parts.model, portable.parts.agent.imagination
    assert model is not None and isinstance(model.net, MLP)
    stack, noisy = model.observer.stack if model.observer else None, imagination.noisy
    runs = stack is not None or portable.parts.config.planner.horizon > 0
    consulted = runs and (noisy or model.consults_network())
    ending = model.terminal_bounds.isfinite().any(0).nonzero()[:, 0]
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
        "VIEWS": consulted * (1 + bool(stack and stack.two_views)),
        "CAN_END": consulted and bool(model.can_end),
        **{"ENDING": len(ending), "ENDING_PLACES": ending, "TERMINAL_BOUNDS": model.terminal_bounds[:, ending].T},
        "MODEL_LAYERS": len(model.net.layers),
        "MODEL_SIZES": model.net.sizes,
        "MODEL_PARAMS": model.net.params if consulted else _NOTHING,
        "MEAN": model.inputs.mean,
        "INVERSE": model.inputs.inverse,
        **{f"TARGET_{name.upper()}": getattr(model.targets, name) for name in ("mean", "std", "inverse")},
        **{"LOG_STD_LOW": LOG_STD_LOW, "LOG_STD_SPAN": LOG_STD_SPAN, "EDGE": EDGE},
        **{"NOMINAL": stack is not None, "PHYSICS": model.physics is not None, "TRUST": float(model.trust)},
    }
    spans, weights = stack.spans() if stack else (_NOTHING.long(), _NOTHING)
    return numbers | {"SPANS": spans, "SPAN_WEIGHTS": weights, "MOVING": stack.moving if stack else _NOTHING}


def _nominal(portable: Portable) -> Numbers:
    """Only the rows and the units that are in use, since a dead time leaves most without."""
    observer, empty = getattr(portable.parts.model, "observer", None), torch.zeros(0, 0)
    arx = observer.arx if observer else None
    narx = arx if isinstance(arx, NARX) else None
    coefficients, gain = (arx.coefficients, observer.gain) if observer and arx else (empty, empty)
    units = int(narx.units[1].count_nonzero()) if narx else 0
    hidden = narx.hidden[:, :units] if narx else coefficients[:, :0]
    rows, corrected = (coefficients.any(1) | hidden.any(1)).nonzero()[:, 0], gain.any(0).nonzero()[:, 0]
    return {
        **_arrays(arx, LINEAR_CENTRE="centre", DRIFT="drift", TO_REST="to_rest"),
        **{"REGRESSORS": len(rows), "REGRESSOR_PLACES": rows, "COEFFICIENTS": coefficients[rows]},
        **{"CORRECTED": len(corrected), "CORRECTED_PLACES": corrected, "KALMAN_GAIN": gain[:, corrected]},
        **{"INTEGRAL_GAIN": GAIN, "OBSERVER_SPEED": float(observer.speed) if observer else 1.0},
        "UNUSUAL_ERRORS": UNUSUAL * observer.errors if observer else _NOTHING,
        **{"COLOURED": narx is not None, "ESTIMATES": len(observer.stack.kept) if observer else 0},
        **{"HIDDEN_UNITS": units, "HIDDEN": hidden[rows], "UNIT_TABLE": narx.units[:, :units] if narx else empty},
        **_arrays(narx, READOUT="readout", NOISE_KEPT="kept"),
    }


def _checks(portable: Portable) -> Numbers:
    own, model = portable.parts.agent.gate, portable.parts.model
    wraps = model is not None and getattr(model.stack, "periods", None) is not None
    return {
        **{name: getattr(gate, name) for name in ("SIGMAS", "AHEAD", "CONFIRMED", "RATE", "LIVE", "FROZEN", "FLOOR")},
        **{f"GATE_{name.upper()}": getattr(own, name, _NOTHING) for name in ("widths", "bounds", "spans")},
        "INTERVALS": own.intervals if own else _NOTHING,
        **{name.upper(): getattr(model.stack, name) if model and wraps else _NOTHING for name in ("periods", "middle")},
        **{"GATED": own is not None, "MAX_MISSING": own.max_missing if own else 0, "WRAPS": wraps},
        **{"RANGES": portable.table, "LARGEST": LARGEST, "OVERTRAVEL": OVERTRAVEL},
    }


def _actions(portable: Portable) -> Numbers:
    actions, problem = portable.parts.actions, portable.parts.agent.problem
    rate, levels = problem.find(RateLimit), problem.levels
    box = actions if isinstance(actions, BoxActions) else None
    return {
        **{"ACTIONS": actions.width, "INPUTS": actions.size, "DISCRETE": box is None, "GROUPS": actions.groups},
        **{"WHOLE": bool(box and box.whole), "COARSE": bool(box and box.coarse), "NEUTRAL": portable.neutral},
        **{name.upper(): getattr(box, name, _NOTHING) for name in ("high", "centre", "half")},
        **{"LOW": box.low if box else portable.neutral, "LIMITS_MOVE": rate is not None},
        **{"MOST": rate.most if rate else _NOTHING, "LEVELS": levels.table.shape[1] if levels else 0},
        **_arrays(levels, LEVEL_TABLE="table", STEPPED="stepped", DWELL="dwell", LEVEL_REACH="most"),
        **{"DWELLING": portable.parts.agent.dwelling, "LONG_AGO": LONG},
    }


def _value(portable: Portable) -> Numbers:
    value = portable.parts.value
    known = value is not None and bool(value.low <= value.high)
    centre, scale, low, high = value.tensors()["units"].tolist() if value and known else [0.0] * 4
    if value and not portable.parts.agent.search.offsets:
        high = min(float(value.ceiling), high)
    return {
        "VALUED": value is not None,
        "VALUE_LAYERS": len(value.actor.layers) if value else 1,
        "CRITIC_NORM": bool(value and value.critics.norm),
        "CRITIC_SIZES": value.critics.sizes if value else [1, 1],
        "ACTOR_SIZES": value.actor.sizes if value else [1, 1],
        "CRITIC_PARAMS": value.critics.params if value else _NOTHING,
        "ACTOR_PARAMS": value.actor.params if value else _NOTHING,
        **{"VALUE_CENTRE": centre, "VALUE_SCALE": scale, "VALUE_LOW": low, "VALUE_HIGH": high, "TIE": TIE},
        "OFFSET_COST": float(value.offset_cost) if value else 0.0,
        "PESSIMISM": max(float(value.least_pessimism), value.pessimism) if value else 0.0,
    }


def _costs(portable: Portable) -> Numbers:
    agent, model, problem = portable.parts.agent, portable.parts.model, portable.parts.agent.problem
    assert model is not None
    tracking, economic, moves = problem.find(TrackingCost), problem.find(EconomicCost), problem.find(MoveCost)
    (penalty, usual), prices = model.penalty(), economic.prices if economic else []
    return {
        **{"DISCOUNT": float(problem.discount), "TERMINAL_REWARD": float(problem.terminal_reward)},
        "PENALTY": float(penalty),
        "FORFEIT": float(usual) * problem.steps_forfeited if problem.forfeit else 0.0,
        "PENALISES": bool(portable.optimism and agent.objective.disagreement),
        "BONUS": portable.optimism * float(model.reward_scale),
        **{"LEARNED_REWARD": problem.learned_reward, "TRACKED": len(tracking.outputs) if tracking else 0},
        **{"OUTPUTS": tracking.outputs if tracking else [], "SETPOINTS": tracking.setpoints if tracking else []},
        **_arrays(tracking, WEIGHTS="weights"),
        "BANDS": _NOTHING if not tracking else 0 * tracking.weights if tracking.bands is None else tracking.bands,
        **{"PRICED": len(prices), "PRICES": prices, "CHARGES_MOVES": moves is not None},
        **_arrays(moves, MOVE_COST="weights"),
        **{"EXOGENOUS": len(problem.signals.exogenous), "PREVIEWED": problem.signals.exogenous},
    }


def _limits(portable: Portable) -> Numbers:
    violations, intervals, horizon = portable.parts.violations, portable.parts.intervals, portable.horizon
    limits = violations.problem.bounded
    assert intervals is not None
    return {
        **{"LIMITS": len(limits), "LIMITED": [i for _, i in limits], "RANKS": len(violations.priorities)},
        "LIMIT_RANKS": [violations.priorities.index(term.priority) for term, _ in limits],
        "LIMIT_LOW": torch.tensor([term.low[i] for term, i in limits]),
        "LIMIT_HIGH": torch.tensor([term.high[i] for term, i in limits]),
        "ERRORS": intervals.tightening(horizon) if limits else _NOTHING,
        "UNITS": violations.units() if limits else _NOTHING,
        **{"DEVIATIONS": violations.deviations, "PRIORITY": PRIORITY, "INNOVATION_RATIO": INNOVATION},
    }


def _solver(portable: Portable) -> Numbers:
    knots, ramp = portable.parts.agent.search.knots, portable.parts.agent.search.ramp
    solver, rounds = knots.solver if knots else None, knots.nonlinear.rounds if knots and knots.nonlinear else 0
    beam = solver.beam if solver else None
    return {
        **{"SOLVER": solver is not None, "SOLVER_ITERATIONS": solver.iterations if solver else 0},
        **{"BLOCKS": len(solver.times) if solver else 0, "BLOCK_STARTS": solver.times if solver else []},
        **_arrays(solver, MATRIX="matrix", SOLUTION="solution", INVERSE_HESSIAN="inverse", FOLLOW="follow"),
        **_arrays(solver, ROW_LOW="low", ROW_HIGH="high", ROW_REACH="reach", ROW_PENALTY="penalty", ROW_RHO="rho"),
        **{"LINEARISATIONS": rounds, "PERTURBATION": nonlinear_mpc.PERTURBATION},
        **{"TRIALS": len(nonlinear_mpc.SHARES) * bool(rounds), "SHARES": torch.tensor(nonlinear_mpc.SHARES)},
        **{"RAMPS": ramp is not None, **_arrays(ramp, SETPOINT_RATES="rates")},
        **_arrays(beam, BEAM_LEVELS="table", BEAM_REACH="most", BEAM_MOVE_COST="move_cost", RESPONSES="responses"),
        **{"DELAY": beam.delay if beam else 0, "LAST_STEPPED": beam.stepped[-1] if beam else 0},
        **{"LEVEL_COUNTS": beam.counts if beam else [], "MIXED": bool(solver and solver.mixed)},
        **{"BEAM_WIDTH": beam_search.WIDTH, "RELAXATION": linear_mpc.RELAXATION},
    }


def _arrays(part: object, **names: str) -> Numbers:
    return {name: _NOTHING if part is None else getattr(part, attribute) + 0 for name, attribute in names.items()}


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
