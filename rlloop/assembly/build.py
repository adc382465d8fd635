"""From a config and two spaces to an agent and its learners."""

from collections.abc import Callable, Iterable, Sequence

import torch
from gymnasium import Space
from torch import Generator, Tensor

from rlloop.acting.agent import Agent
from rlloop.assembly.parts import Parts
from rlloop.assembly.sizes import check_agent
from rlloop.assembly.user_code import Checked, make_network, make_planner
from rlloop.assembly.values import kind_of
from rlloop.envs.actions import make_actions
from rlloop.envs.spaces import observation_size
from rlloop.imagine.goal import Goal
from rlloop.imagine.imagination import Imagination
from rlloop.imagine.objective import ExpectedReturn
from rlloop.imagine.rollout import ReferenceRollout
from rlloop.learners.dynamics import DynamicsLearner
from rlloop.learners.experience import Experience
from rlloop.learners.spikes import Spikes
from rlloop.learners.trainer import AutogradTrainer
from rlloop.models.ensemble import Ensemble, Heads
from rlloop.models.known import KnownDynamics
from rlloop.models.mlp import MLP
from rlloop.protocols import Accelerator, Function, Learner, Model, Network, Planner
from rlloop.settings.config import Config
from rlloop.support.imports import locate
from rlloop.support.machine import find_device
from rlloop.support.seeding import derive_seed

UserFunction = Callable[..., Tensor]


class Reference:
    """The accelerator that accelerates nothing: plain torch, for any parts on any device."""

    name, fixed_batch, rollout, trainer = "torch", False, ReferenceRollout, AutogradTrainer

    def supports(self, model: Model, planner: Planner, functions: bool) -> bool:
        return True

    def network(self, reference: Network) -> Network:
        return reference

    def compile(self, function: Function, mutated: Iterable[Tensor]) -> Function:
        return function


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
    device, kind = device or find_device(config.device), kind_of(config)
    observed, actions = observation_size(observation_space), make_actions(action_space, device)
    check_agent(config, observed, actions.size, batch, device)
    planner = make_planner(config.planner, actions.size, device)
    functions = (_function(config.reward, reward, "reward"), _function(config.termination, termination, "termination"))
    goal = Goal(config.discount, config.terminal_reward, *functions)

    rng = Generator().manual_seed(derive_seed(config.seed, "weights"))
    ensemble = None if dynamics else _ensemble(config, observed, actions.size, device, rng)
    model: Model = ensemble or KnownDynamics(Checked(dynamics, "dynamics", (observed,)), actions)  # type: ignore[arg-type]
    options: list[Accelerator] = [*accelerators, Reference()]
    accelerator = next(option for option in options if option.supports(model, planner, goal.has_functions))
    value = None
    if ensemble is not None:
        ensemble.net = accelerator.network(ensemble.net)
        if config.value.learned:
            value = kind.value(
                ensemble, actions.size, config.value.hidden, rng, accelerator.network, config.value.pessimism
            )

    rollouts = (accelerator.rollout(model, actions, value), ReferenceRollout(model, actions, value))
    noisy = config.model.sample_noise and ensemble is not None
    imagination = Imagination(model, actions, goal, *rollouts, config.model.particles, noisy)
    objective = ExpectedReturn(goal, value)
    if ensemble is not None and ensemble.members > 1:
        objective.disagreement = ensemble.disagreement
    if goal.termination is not None and goal.terminal_reward <= 0:  # an end that pays is a goal, not a danger
        objective.breach = imagination.stranded
    accepted = config.planner.force_offsets or getattr(planner, "accepts_offsets", False)
    search = (config.planner.horizon, config.value.proposals, kind.leads and accepted) if value else (1, 0, False)
    agent = Agent(imagination, objective, value, planner, accelerator, *search)
    return Parts(config, observation_space, actions, agent, ensemble, value, accelerator)


def build_learners(parts: Parts) -> tuple[DynamicsLearner, Learner | None]:
    assert parts.model is not None
    m, kind = parts.config.model, kind_of(parts.config)
    experience = Experience(
        parts.model, parts.actions, parts.agent.imagination.goal.real, observation_size(parts.observation_space)
    )
    settings = (m.batch_size, m.learning_rate, m.weight_decay, Spikes(parts.model) if kind.leads else None)
    value = kind.learner(parts.value, experience, parts) if parts.value else None
    return DynamicsLearner(parts.model, experience, parts.accelerator, *settings), value


def _ensemble(config: Config, observed: int, action_size: int, device: torch.device, rng: Generator) -> Ensemble:
    model, n_in, n_out = config.model, observed + action_size, Heads(observed).outputs
    if model.network is not None:
        return Ensemble(observed, make_network(model, n_in, n_out, device, rng.initial_seed()))
    return Ensemble(observed, MLP.random(model.members, [n_in, *model.hidden, n_out], device, rng))


def _function(path: str | None, given: UserFunction | None, key: str) -> UserFunction | None:
    function = given if path is None else locate(path, key)
    return None if function is None else Checked(function, key)
