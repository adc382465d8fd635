"""From a config and two spaces to an agent and its learners."""

from collections.abc import Callable, Sequence

import torch
from gymnasium import Space
from torch import Generator, Tensor

from rlloop.agent.actor_critic import ActorCritic, DiscreteActorCritic
from rlloop.agent.agent import Agent
from rlloop.agent.imagination import Imagination
from rlloop.agent.move_blocking import MoveBlocking
from rlloop.agent.objective import ExpectedReturn
from rlloop.agent.rollout import ReferenceRollout
from rlloop.agent.search import Search
from rlloop.build import checks as validation
from rlloop.build import encoder as pictures
from rlloop.build import problem as plants
from rlloop.build.parts import Parts
from rlloop.build.resources import check_agent, device_of
from rlloop.build.user_code import Checked, make_network, make_planner
from rlloop.build.values import kind_of
from rlloop.config.schema import Config
from rlloop.envs.actions import Actions, BoxActions, make_actions
from rlloop.envs.spaces import observation_size
from rlloop.identification.learner import PlantLearner
from rlloop.models.ensemble import Ensemble, Heads
from rlloop.models.intervals import Intervals
from rlloop.models.known import KnownDynamics
from rlloop.models.mlp import MLP
from rlloop.models.modules import Modules
from rlloop.models.plant import Layout, Plant
from rlloop.models.stacked import Stacked
from rlloop.problem.problem import Goal
from rlloop.protocols import Backend, Learner, Model, Network, Optimiser, Planner, Rollout
from rlloop.support.errors import UserError
from rlloop.support.imports import locate
from rlloop.support.seeding import derive_seed
from rlloop.training.dynamics import DynamicsLearner
from rlloop.training.experience import Experience
from rlloop.training.optimiser import AutogradOptimiser
from rlloop.training.spikes import Spikes

UserFunction = Callable[..., Tensor]


class Reference(Backend):
    """The backend that accelerates nothing: plain torch, for any parts on any device."""

    name, fixed_batch = "torch", False

    def supports(self, model: Model, planner: Planner, functions: bool) -> bool:
        return True

    def network(self, reference: Network) -> Network:
        return reference

    def optimiser(self, network: Network, weight_decay: float) -> Optimiser:
        return AutogradOptimiser(network, weight_decay)

    def rollout(self, model: Model, actions: Actions, value: ActorCritic | None) -> Rollout:
        return ReferenceRollout(model, actions, value)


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
    device, kind = device or device_of(config), kind_of(config)
    observed, actions = observation_size(observation_space), make_actions(action_space, device)
    if encoder := pictures.make_encoder(config, observation_space, actions):
        observed = encoder.size
    layout = plants.layout_of(config, observation_space, actions.size) if config.model.linear else None
    stacked = Stacked.size(observed, config.model.history, actions.size)
    if config.model.history > 1:
        plants.check_state(stacked)
    check_agent(config, sum(layout.sizes) if layout else stacked, actions.size, batch, device)
    goal, rate = _goal(config, actions, reward, termination), plants.rate_limit(config, actions)
    offsets, knots = _search_space(config, actions)
    columns, steps = (knots.shapes * actions.size, 1) if knots else (actions.size, max(config.planner.horizon, 1))
    planner = make_planner(config.planner, columns, device, steps)

    rng = Generator().manual_seed(derive_seed(config.seed, "weights"))
    ensemble = None if dynamics else _ensemble(config, observed, layout, actions, goal, rng)
    model: Model = ensemble or KnownDynamics(Checked(dynamics, "dynamics", (observed,)), actions)  # type: ignore[arg-type]
    if ensemble:
        ensemble.encoder = encoder
    intervals, ranges = (
        Intervals(ensemble) if ensemble else None,
        validation.make_ranges(config, observation_space, device),
    )
    if isinstance(ensemble, Plant):
        ensemble.gate = validation.make_gate(config, observation_space, ensemble, ranges)
        if isinstance(goal.reward, plants.Tracking) and ensemble.periods is not None:
            goal.reward.nearest = ensemble.nearest
    limits = plants.state_limits(config, model, intervals, actions, observed)
    if encoder:
        pictures.keep_to_vectors(encoder, goal, limits)
    options: list[Backend] = [*backends, Reference()]
    deadline = config.planner.deadline_ms
    functions = goal.has_functions or any(x is not None for x in (limits, rate))
    backend = next(option for option in options if option.supports(model, planner, functions or bool(deadline)))
    value = None
    if ensemble is not None:
        ensemble.net = backend.network(ensemble.net)
        if config.value.learned:
            settings = (config.value.hidden, rng, backend.network, config.value.pessimism, kind.leads)
            value = (DiscreteActorCritic if actions.groups else ActorCritic)(ensemble, actions, *settings)
        if config.forfeit and not config.terminal_reward and goal.reward is None:
            goal.forfeit = ensemble.forfeit

    rollouts = (backend.rollout(model, actions, value), ReferenceRollout(model, actions, value))
    noisy = config.model.sample_noise and ensemble is not None
    imagination = Imagination(model, actions, goal, *rollouts, config.model.particles, noisy)
    objective = ExpectedReturn(goal, value, violations=[limits] if limits else [])
    if ensemble is not None and ensemble.members > 1:
        objective.disagreement = ensemble.disagreement
    if goal.termination is not None and goal.terminal_reward <= 0:  # an end that pays is a goal, not a danger
        objective.violations.append(imagination.stranded)
    horizon, plain = config.planner.horizon, not (functions or knots or goal.move_cost is not None)
    settled = (horizon, config.value.proposals if value else 0, offsets)
    kernel = backend.search(planner, imagination, value, *settled) if plain and horizon else None
    search = (*settled, knots, rate, kernel)
    agent = Agent(Search(imagination, objective, value, planner, *search), backend, deadline and deadline / 1e3)
    agent.guarded, agent.names = config.is_guarded, config.signals.observed if config.from_table else []
    return Parts(config, observation_space, actions, agent, ensemble, value, backend, intervals, ranges, limits)


def experience_of(parts: Parts) -> Experience:
    assert parts.model is not None
    return Experience(parts.model, parts.actions, parts.agent.imagination.goal.real, parts.model.state_size)


def build_learners(parts: Parts) -> tuple[DynamicsLearner, Learner | None]:
    model, imagination, m, kind = parts.model, parts.agent.imagination, parts.config.model, kind_of(parts.config)
    assert model is not None
    experience = experience_of(parts)
    settings = (experience, parts.backend, m.batch_size, m.learning_rate, m.weight_decay)
    value = kind.learner(parts.value, experience, parts) if parts.value else None
    if isinstance(model, Plant):
        return PlantLearner(model, imagination, parts.config.planner.horizon, *settings), value
    return DynamicsLearner(model, *settings, Spikes(model) if kind.leads and not model.encoder else None), value


def _goal(config: Config, actions: Actions, reward: UserFunction | None, termination: UserFunction | None) -> Goal:
    goal = Goal(config.discount, config.terminal_reward)
    goal.reward = _function(config.reward, reward, "reward") or plants.tracking_reward(config)
    goal.termination = _function(config.termination, termination, "termination")
    if any(cost := plants.per_action(config.move_cost, actions, "move_cost")):
        goal.move_cost = torch.tensor(cost, dtype=torch.float32, device=actions.device)
    return goal


def _search_space(config: Config, actions: Actions) -> tuple[bool, MoveBlocking | None]:
    """Whether the planner searches offsets to the actor; or else its knots, if it searches moves."""
    planner = config.planner
    if not planner.horizon and config.needs_search:
        raise UserError("planner.horizon=0 acts on the value alone: it takes no limit, move cost or planner of yours")
    accepts = getattr(locate(planner._target_, "planner._target_"), "accepts_offsets", False)
    # The actor acts inside the rollout, where no limit on moves reaches it.
    if config.value.learned and kind_of(config).leads and config.limits.move is None and not actions.groups:
        return accepts or planner.force_offsets, None
    if planner.knots and not isinstance(actions, BoxActions):
        raise UserError("planner.knots needs Box actions: set it to 0")
    count = min(planner.knots, planner.horizon) if accepts else 0
    return False, MoveBlocking(count, planner.horizon, actions.device) if count else None


def _ensemble(
    config: Config, observed: int, layout: Layout | None, actions: Actions, goal: Goal, rng: Generator
) -> Ensemble:
    model, device = config.model, actions.device
    stacked = Stacked.size(observed, model.history, actions.size)
    n_in, n_out = (
        (layout.summary().shape[1] if layout else stacked) + actions.size,
        Heads(observed if layout else stacked).outputs,
    )
    net: MLP | Modules
    if model.network is not None:
        net = make_network(model, n_in, n_out, device, rng.initial_seed())
    else:
        net = MLP.random(model.members, [n_in, *model.hidden, n_out], device, rng)
    if layout:
        return Plant(layout, actions, net, goal.reward is None)
    return Stacked(observed, model.history, actions, net) if model.history > 1 else Ensemble(observed, net)


def _function(path: str | None, given: UserFunction | None, key: str) -> UserFunction | None:
    function = given if path is None else locate(path, key)
    return None if function is None else Checked(function, key)
