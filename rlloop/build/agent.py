"""From a config and two spaces to an agent."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from gymnasium import Space
from torch import Generator, Tensor

from rlloop.agent.actor_critic import ActorCritic, DiscreteActorCritic
from rlloop.agent.agent import Agent
from rlloop.agent.imagination import Imagination
from rlloop.agent.linear_mpc import LinearMPC
from rlloop.agent.move_blocking import MoveBlocking
from rlloop.agent.objective import ExpectedReturn
from rlloop.agent.rollout import ReferenceRollout
from rlloop.agent.search import Search
from rlloop.agent.setpoint_ramp import SetpointRamp
from rlloop.agent.violations import Violations
from rlloop.build.model import make_cost, make_encoder, make_gate, make_model, make_stack
from rlloop.build.parts import Parts
from rlloop.build.problem import make_problem
from rlloop.build.resources import check_agent, device_of
from rlloop.build.signals import make_ranges, make_roles
from rlloop.build.user_code import Checked, make_planner
from rlloop.config.schema import Config
from rlloop.data.roles import Roles
from rlloop.envs.actions import BoxActions, make_actions
from rlloop.envs.columns import Columns
from rlloop.models.ensemble import Ensemble
from rlloop.models.intervals import Intervals
from rlloop.models.known import KnownDynamics
from rlloop.planners._names import NAMES
from rlloop.problem.costs import CostLimit, TrackingCost
from rlloop.problem.problem import Problem
from rlloop.protocols import Backend, Model, Network, Optimiser
from rlloop.support.errors import UserError
from rlloop.support.seeding import derive_seed
from rlloop.training.optimiser import AutogradOptimiser

UserFunction = Callable[..., Tensor]


class Reference(Backend):
    """Plain torch, for any parts on any device."""

    name, fixed_batch = "torch", False

    def supports(self, model: Model, planner: str | None, problem: object) -> bool:
        return True

    def network(self, reference: Network) -> Network:
        return reference

    def optimiser(self, network: Network, weight_decay: float) -> Optimiser:
        return AutogradOptimiser(network, weight_decay)


def build(
    config: Config,
    observation_space: Space,
    action_space: Space,
    backends: Sequence[Backend] = (),
    *,
    batch: int = 1,
    dynamics: UserFunction | None = None,
    reward: UserFunction | None = None,
    termination: UserFunction | None = None,
    device: torch.device | None = None,
) -> Parts:
    """On the first backend that supports the parts, or the reference. `batch` is the most envs at once."""
    device = device or device_of(config, Columns(observation_space).size)
    actions, deadline = make_actions(action_space, device), config.planner.deadline_ms
    encoder = make_encoder(config, observation_space, actions)
    signals = Roles(encoder.size) if encoder else make_roles(config, observation_space)
    stack, ranges = make_stack(config, signals, actions), make_ranges(config, observation_space, actions.device)
    check_agent(config, stack.size, actions.size, batch, actions.device)
    problem = make_problem(config, signals, actions, reward, termination, encoder.columns.vectors if encoder else None)
    rng = Generator().manual_seed(derive_seed(config.seed, "weights"))
    learned = None if dynamics else make_model(config, stack, actions, encoder, rng)
    model: Model = learned or KnownDynamics(Checked(dynamics, "dynamics", (signals.observed,)), actions)  # type: ignore[arg-type]
    options: list[Backend] = [*backends, Reference()]
    planner = None if deadline or config.limits.cost is not None else NAMES.get(config.planner._target_)
    backend = next(option for option in options if option.supports(model, planner, problem))
    value = intervals = cost = None
    if learned is not None:
        cost = make_cost(config, learned, actions, backend)
        if config.limits.cost is not None:
            problem = replace(
                problem, costs=(*problem.costs, CostLimit(cost, config.limits.cost, learned.reward_scale))
            )
        learned.net, intervals = backend.network(learned.net), Intervals(learned)
        if learned.observer:
            learned.observer.speed = config.model.observer_speed
            learned.observer.gate = make_gate(config, observation_space, signals, ranges, learned.observer.arx)
            learned.observer.kernel = backend.observer(learned, actions)
        if config.value.learned:
            settings = (config.value.hidden, rng, backend.network, config.value.pessimism, config.value.layer_norm)
            value = (DiscreteActorCritic if actions.groups else ActorCritic)(learned, actions, *settings)
        if config.forfeit and not config.terminal_reward and problem.learned_reward:
            problem = replace(problem, forfeit=learned.forfeit)
    reference = ReferenceRollout(model, actions, value)
    noisy = _sample_noise(config.model.sample_noise, learned, value)
    rollout = backend.rollout(model, actions, value) or reference
    outputs = backend.output_rollout(model, actions) or rollout
    imagination = Imagination(model, actions, problem, rollout, reference, outputs, config.model.particles, noisy)
    violations = Violations(imagination, intervals)
    disagreement = learned.disagreement if learned and learned.members > 1 else None
    search = _search(config, ExpectedReturn(problem, value, disagreement, violations), violations, backend)
    agent = Agent(search, backend, deadline and deadline / 1e3, ranges)
    agent.guarded, agent.names = config.is_guarded, config.signals.observed if config.from_table else []
    functions = {"dynamics": dynamics, "reward": reward, "termination": termination}
    return Parts(
        config,
        observation_space,
        actions,
        agent,
        learned,
        value,
        backend,
        intervals,
        ranges,
        violations,
        functions,
        cost,
    )


def _sample_noise(setting: bool | None, model: Ensemble | None, value: ActorCritic | None) -> bool | Tensor:
    """By default, once an episode has terminated: a plan on the mean alone takes no account of that risk."""
    if model is None or setting is not None:
        return model is not None and bool(setting)
    if isinstance(value, DiscreteActorCritic):  # its critics know that risk, and noise would flip near ties at random
        return False
    # Independent noise on each column does not describe a state that holds its own past, or a picture's code.
    return model.can_end if model.history == 1 and not (model.nominal or model.encoder) else False


def _search(config: Config, objective: ExpectedReturn, violations: Violations, backend: Backend) -> Search:
    settings, imagination, problem = config.planner, violations.imagination, objective.problem
    actions, horizon, knots = imagination.actions, settings.horizon, None
    if not horizon and config.needs_search:
        raise UserError("planner.horizon=0 acts on the value alone: it takes no limit, move cost or planner of yours")
    # The actor acts inside the rollout, where no constraint on actions reaches it.
    offsets = config.value.learned and settings.offsets and not (problem.on_actions or actions.groups)
    if settings.knots and horizon and not offsets:
        if not isinstance(actions, BoxActions):
            raise UserError("planner.knots needs Box actions: set it to 0")
        solver = None
        if settings.solver_iterations and config.model.linear and LinearMPC.suits(problem):
            solver = LinearMPC(violations, horizon, settings.moves, settings.solver_iterations, backend.solver())
        knots = MoveBlocking(min(settings.knots, horizon), horizon, actions, solver, settings.linearisations)
    if settings.linearisations and problem.levels:
        raise UserError("planner.linearisations does not go with env.action_levels: set it to 0")
    ramp = _ramp(settings.setpoint_rate, problem, actions.device, horizon)
    columns, steps = (knots.columns, 1) if knots else (actions.size, max(horizon, 1))
    planner, proposals = make_planner(settings, columns, actions.device, steps), config.value.proposals
    search = Search(imagination, objective, planner, horizon, proposals * config.value.learned, offsets, knots, ramp)
    search.kernel, search.optional = backend.search(search), not config.needs_search
    if knots:
        knots.kernel = backend.linear_plans(search)
    return search


def _ramp(rates: list | None, problem: Problem, device: torch.device, horizon: int) -> SetpointRamp | None:
    """Without a tracking cost, it has nothing to act on."""
    tracking = problem.find(TrackingCost)
    if rates is None or tracking is None:
        return None
    if list(map(len, rates)) != [2] * len(tracking.setpoints):
        raise UserError("planner.setpoint_rate needs a [fall, rise] for each set-point, such as [[2,0.5]]")
    if tracking.periods is not None:
        raise UserError("planner.setpoint_rate does not go with signals.periods: set it to null")
    return SetpointRamp(torch.tensor(rates, dtype=torch.float32, device=device), problem.signals, horizon)
