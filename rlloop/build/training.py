"""From an agent's parts to its explorer, its learners and their schedule."""

from dataclasses import replace

import torch

from rlloop.agent.explorer import Exploration, Explorer, Policy
from rlloop.agent.trust_region import TrustRegion
from rlloop.agent.visit_counts import VisitCounts
from rlloop.build.parts import Parts
from rlloop.build.resources import round_size
from rlloop.build.user_code import UserPolicy, learner_class, make_loss
from rlloop.config.recipes import Sizes
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.frames import FrameBuffer
from rlloop.data.sampler import Uniform
from rlloop.envs.goals import Goals, warn_unrelabelled
from rlloop.envs.pictures import picture_of
from rlloop.envs.spaces import discrete_columns, leaves
from rlloop.identification.learner import NominalLearner
from rlloop.identification.predictor_learner import PredictorLearner
from rlloop.models.nominal import NARX
from rlloop.training.actor_critic import GROUP, ActorCriticLearner, Settings
from rlloop.training.calibration import Calibration
from rlloop.training.cost import CostLearner
from rlloop.training.dynamics import DynamicsLearner
from rlloop.training.encoder import EncoderLearner
from rlloop.training.experience import Experience
from rlloop.training.hindsight import Hindsight
from rlloop.training.idling import Idling
from rlloop.training.predictability import Predictability
from rlloop.training.regularisation import Regularisation
from rlloop.training.schedule import Schedule
from rlloop.training.trainer import Learning
from rlloop.training.value_expansion import ValueExpansion


def make_learning(
    parts: Parts, buffer: ReplayBuffer, policy: Policy | None = None, goals: Goals | None = None
) -> Learning:
    """`policy` is the user's, if it is already running."""
    config, agent, explore, experience = parts.config, parts.agent, parts.config.explore, experience_of(parts)
    assert parts.intervals is not None
    if goals and config.model.linear:
        warn_unrelabelled("the model has a linear part: set model.linear=false")
    hindsight = Hindsight(goals, config.env.action_repeat) if goals and not config.model.linear else None
    if policy is None and explore.policy is not None:
        policy = UserPolicy(explore.policy, parts.observation_space, parts.actions, config.num_envs)
    categorical = Sizes.of(parts.observation_space, parts.actions.space).categorical
    # An actor's deviation knows nothing of equipment.
    noise = 0.0 if explore.noise is None and (agent.value is None or config.is_guarded) else explore.noise
    visit_counts = VisitCounts(agent.actions.size, agent.actions.width) if categorical and noise != 0 else None
    limited, (model, value) = bool(agent.problem.on_states), build_learners(parts, hindsight)
    region = TrustRegion(parts.violations.slack, explore.warmup // config.num_envs) if limited and not policy else None
    # The warm-up's noise has about one length, however many actions share it: a body thrown over learns little.
    reach = 1.0 if config.model.linear else agent.actions.width**-0.5
    exploration = Exploration(explore.correlation, explore.bonus, noise, reach, policy, visit_counts, limited, region)
    source, encoder = Uniform(buffer, history=agent.model.history), None
    if parts.encoder and isinstance(buffer, FrameBuffer):
        encoder = EncoderLearner(parts.encoder, buffer, parts.actions, config.model.updates / 2)
        source = Uniform(buffer, history=agent.model.history, read=encoder.codes)
    schedule = Schedule(
        source,
        model,
        value,
        torch.Generator(agent.device),
        config.seed,
        every=round_size(config),
        model_updates=config.model.updates,
        value_updates=config.value.updates,
        taper=config.model.taper,
        offline_updates=config.offline.updates if config.dataset else 0,
        holdout=config.offline.holdout,
        penalty=config.offline.penalty,
        side_by_side=torch.get_num_threads() > 1 and not config.value.imagined and bool(value and value.kernel),
        calibration=Calibration(
            parts.intervals, agent.imagination, experience, not isinstance(model, PredictorLearner)
        ),
        idling=None if config.dataset else Idling(experience, agent.actions.size),
        encoder=encoder,
        hindsight=hindsight,
        cost=CostLearner(parts.cost, parts.backend) if parts.cost else None,
    )
    patient = not (explore.bonus and config.planner.horizon)  # a search can follow the members' disagreement
    return Learning(Explorer(agent, config.num_envs, config.seed, exploration), schedule, explore.warmup, patient)


def experience_of(parts: Parts) -> Experience:
    assert parts.model is not None
    return Experience(parts.model, parts.actions, parts.agent.problem.real, parts.model.state_size)


def build_learners(
    parts: Parts, hindsight: Hindsight | None = None
) -> tuple[DynamicsLearner, ActorCriticLearner | None]:
    config, model, experience = parts.config, parts.model, replace(experience_of(parts), hindsight=hindsight)
    assert model is not None
    m, predictability = config.model, Predictability(model, _continuous(parts))
    value = _value_learner(parts, experience, predictability)
    settings = (
        experience,
        parts.backend,
        m.batch_size,
        m.learning_rate,
        m.weight_decay,
        predictability,
        make_loss(m.loss),
    )
    if model.nominal:
        arguments = (model, parts.agent.imagination, config.planner.horizon, *settings)
        if isinstance(model.arx, NARX) and parts.intervals:
            return PredictorLearner(parts.intervals, bool(m.sample_noise), *arguments), value
        return NominalLearner(*arguments), value
    return DynamicsLearner(model, *settings), value


def _continuous(parts: Parts) -> torch.Tensor:
    """For each predicted column."""
    assert parts.model is not None
    vectors = [leaf for leaf in leaves(parts.observation_space) if not picture_of(leaf)]
    flags = [not discrete for leaf in vectors for discrete in discrete_columns(leaf)]
    own = torch.tensor(flags, dtype=torch.bool, device=parts.model.device)
    return torch.cat([own, own.new_ones(parts.model.heads.reward - len(own))])  # and any code and lags


def _value_learner(parts: Parts, experience: Experience, predictability: Predictability) -> ActorCriticLearner | None:
    config, v, agent, value = parts.config, parts.config.value, parts.agent, parts.value
    if value is None:
        return None
    assert parts.model is not None
    settings = Settings(config.discount, v.batch_size, v.horizon, v.learning_rate, v.least_discount)
    regularisation = Regularisation(value, v.divergence, v.imitation, config.offline.cloning)
    imagining = (agent.imagination, agent.objective, predictability, v.imagined, GROUP * (v.batch_size // 2))
    expansion = ValueExpansion(value, *imagining, pictures=parts.model.encoder is not None)
    return learner_class(v.learner)(value, experience, parts.backend, settings, regularisation, expansion)
