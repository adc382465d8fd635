"""From a config and two spaces to an agent and its learners."""

from collections.abc import Callable, Sequence

import torch
from gymnasium import Space
from torch import Generator, Tensor

from rlloop.acting.agent import Agent
from rlloop.acting.moves import Knots
from rlloop.acting.search import Search
from rlloop.assembly import plants, sight, validation
from rlloop.assembly.parts import Parts
from rlloop.assembly.sizes import check_agent, device_of
from rlloop.assembly.user_code import Checked, make_network, make_planner
from rlloop.assembly.values import kind_of
from rlloop.envs.actions import Actions, BoxActions, make_actions
from rlloop.envs.spaces import observation_size
from rlloop.imagine.goal import Goal
from rlloop.imagine.imagination import Imagination
from rlloop.imagine.objective import ExpectedReturn
from rlloop.imagine.rollout import ReferenceRollout
from rlloop.learners.dynamics import DynamicsLearner
from rlloop.learners.experience import Experience
from rlloop.learners.plant import PlantLearner
from rlloop.learners.spikes import Spikes
from rlloop.learners.trainer import AutogradTrainer
from rlloop.models.ensemble import Ensemble, Heads
from rlloop.models.known import KnownDynamics
from rlloop.models.mlp import MLP
from rlloop.models.modules import Modules
from rlloop.models.outlook import Outlook
from rlloop.models.plant import Layout, Plant
from rlloop.models.stacked import Stacked
from rlloop.models.value import ChoiceValue, Value
from rlloop.protocols import Accelerator, Learner, Model, Network, Planner, Rollout, Trainer
from rlloop.settings.config import Config
from rlloop.support.errors import UserError
from rlloop.support.imports import locate
from rlloop.support.seeding import derive_seed

UserFunction = Callable[..., Tensor]


class Reference(Accelerator):
    """The accelerator that accelerates nothing: plain torch, for any parts on any device."""

    name, fixed_batch = "torch", False

    def supports(self, model: Model, planner: Planner, functions: bool) -> bool:
        return True

    def network(self, reference: Network) -> Network:
        return reference

    def trainer(self, network: Network, weight_decay: float) -> Trainer:
        return AutogradTrainer(network, weight_decay)

    def rollout(self, model: Model, actions: Actions, value: Value | None) -> Rollout:
        return ReferenceRollout(model, actions, value)


def build(
    config: Config,
    observation_space: Space,
    action_space: Space,
    accelerators: Sequence[Accelerator] = (),
    *,
    batch: int = 1,
    dynamics: UserFunction | None = None,
    reward: UserFunction | None = None,
    termination: UserFunction | None = None,
    device: torch.device | None = None,
) -> Parts:
    """On the first accelerator that supports the parts, or the reference. `batch` is the most envs at once."""
    device, kind = device or device_of(config), kind_of(config)
    observed, actions = observation_size(observation_space), make_actions(action_space, device)
    if encoder := sight.make_encoder(config, observation_space, actions):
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
    outlook, ranges = Outlook(ensemble) if ensemble else None, validation.make_ranges(config, observation_space, device)
    if isinstance(ensemble, Plant):
        ensemble.gate = validation.make_gate(config, observation_space, ensemble, ranges)
        if isinstance(goal.reward, plants.Tracking) and ensemble.periods is not None:
            goal.reward.nearest = ensemble.nearest
    limits = plants.state_limits(config, model, outlook, actions, observed)
    if encoder:
        sight.keep_to_vectors(encoder, goal, limits)
    options: list[Accelerator] = [*accelerators, Reference()]
    deadline = config.planner.deadline_ms
    functions = goal.has_functions or any(x is not None for x in (limits, rate))
    accelerator = next(option for option in options if option.supports(model, planner, functions or bool(deadline)))
    value = None
    if ensemble is not None:
        ensemble.net = accelerator.network(ensemble.net)
        if config.value.learned:
            settings = (config.value.hidden, rng, accelerator.network, config.value.pessimism, kind.leads)
            value = (ChoiceValue if actions.groups else Value)(ensemble, actions, *settings)
        if config.forfeit and not config.terminal_reward and goal.reward is None:
            goal.forfeit = ensemble.forfeit

    rollouts = (accelerator.rollout(model, actions, value), ReferenceRollout(model, actions, value))
    noisy = config.model.sample_noise and ensemble is not None
    imagination = Imagination(model, actions, goal, *rollouts, config.model.particles, noisy)
    objective = ExpectedReturn(goal, value, breaches=[limits] if limits else [])
    if ensemble is not None and ensemble.members > 1:
        objective.disagreement = ensemble.disagreement
    if goal.termination is not None and goal.terminal_reward <= 0:  # an end that pays is a goal, not a danger
        objective.breaches.append(imagination.stranded)
    horizon, plain = config.planner.horizon, not (functions or knots or goal.move_cost is not None)
    settled = (horizon, config.value.proposals if value else 0, offsets)
    twin = accelerator.search(planner, imagination, value, *settled) if plain and horizon else None
    search = (*settled, knots, rate, twin)
    agent = Agent(Search(imagination, objective, value, planner, *search), accelerator, deadline and deadline / 1e3)
    agent.guarded, agent.names = config.is_guarded, config.signals.observed if config.from_table else []
    return Parts(config, observation_space, actions, agent, ensemble, value, accelerator, outlook, ranges, limits)


def experience_of(parts: Parts) -> Experience:
    assert parts.model is not None
    return Experience(parts.model, parts.actions, parts.agent.imagination.goal.real, parts.model.state_size)


def build_learners(parts: Parts) -> tuple[DynamicsLearner, Learner | None]:
    model, imagination, m, kind = parts.model, parts.agent.imagination, parts.config.model, kind_of(parts.config)
    assert model is not None
    experience = experience_of(parts)
    settings = (experience, parts.accelerator, m.batch_size, m.learning_rate, m.weight_decay)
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


def _search_space(config: Config, actions: Actions) -> tuple[bool, Knots | None]:
    """Whether the planner searches offsets to the prior; or else its knots, if it searches moves."""
    planner = config.planner
    if not planner.horizon and config.needs_search:
        raise UserError("planner.horizon=0 acts on the value alone: it takes no limit, move cost or planner of yours")
    accepts = getattr(locate(planner._target_, "planner._target_"), "accepts_offsets", False)
    # The prior acts inside the rollout, where no limit on moves reaches it.
    if config.value.learned and kind_of(config).leads and config.limits.move is None and not actions.groups:
        return accepts or planner.force_offsets, None
    if planner.knots and not isinstance(actions, BoxActions):
        raise UserError("planner.knots needs Box actions: set it to 0")
    count = min(planner.knots, planner.horizon) if accepts else 0
    return False, Knots(count, planner.horizon, actions.device) if count else None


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
