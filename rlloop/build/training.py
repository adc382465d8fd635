"""From an agent's parts to its explorer, its learners and their schedule."""

import torch

from rlloop.agent.explorer import Exploration, Explorer, Policy
from rlloop.agent.trust_region import TrustRegion
from rlloop.agent.visit_counts import VisitCounts
from rlloop.build.parts import Parts
from rlloop.build.resources import round_size
from rlloop.build.user_code import UserPolicy
from rlloop.config.recipes import Sizes
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.frames import FrameBuffer
from rlloop.data.sampler import Uniform
from rlloop.identification.learner import NominalLearner
from rlloop.identification.predictor_learner import PredictorLearner
from rlloop.models.nominal import NARX
from rlloop.training.actor_critic import ActorCriticLearner
from rlloop.training.calibration import Calibration
from rlloop.training.dynamics import DynamicsLearner
from rlloop.training.encoder import EncoderLearner
from rlloop.training.experience import Experience
from rlloop.training.idling import Idling
from rlloop.training.one_step_expansion import OneStepExpansion
from rlloop.training.schedule import Schedule
from rlloop.training.spikes import Spikes
from rlloop.training.trainer import Learning
from rlloop.training.value_expansion import ValueExpansion


def make_learning(parts: Parts, buffer: ReplayBuffer, policy: Policy | None = None) -> Learning:
    """`policy` is the user's, if it is already running."""
    config, agent, explore, experience = parts.config, parts.agent, parts.config.explore, experience_of(parts)
    assert parts.intervals is not None
    if policy is None and explore.policy is not None:
        policy = UserPolicy(explore.policy, parts.observation_space, parts.actions, config.num_envs)
    categorical = Sizes.of(parts.observation_space, parts.actions.space).categorical
    visit_counts = VisitCounts(agent.actions.size, agent.actions.width) if categorical and explore.noise else None
    limited, (model, value) = bool(agent.problem.on_states), build_learners(parts)
    region = TrustRegion(parts.violations.slack, explore.warmup // config.num_envs) if limited and not policy else None
    exploration = Exploration(
        explore.correlation, explore.bonus, explore.noise, explore.reach, policy, visit_counts, limited, region
    )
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
    )
    explorer, patient = Explorer(agent, config.num_envs, config.seed, exploration), config.value.leads
    patient &= not (explore.bonus and config.planner.horizon)  # a search can follow the members' disagreement
    return Learning(explorer, schedule, explore.warmup, explore.episodes, patient)


def experience_of(parts: Parts) -> Experience:
    assert parts.model is not None
    return Experience(parts.model, parts.actions, parts.agent.problem.real, parts.model.state_size)


def build_learners(parts: Parts) -> tuple[DynamicsLearner, ActorCriticLearner | None]:
    config, model, experience = parts.config, parts.model, experience_of(parts)
    assert model is not None
    m, value = config.model, _value_learner(parts, experience)
    settings = (experience, parts.backend, m.batch_size, m.learning_rate, m.weight_decay)
    if model.nominal:
        arguments = (model, parts.agent.imagination, config.planner.horizon, *settings)
        if isinstance(model.arx, NARX) and parts.intervals:
            return PredictorLearner(parts.intervals, m.sample_noise, *arguments), value
        return NominalLearner(*arguments), value
    return DynamicsLearner(model, *settings, Spikes(model) if config.value.leads and not model.encoder else None), value


def _value_learner(parts: Parts, experience: Experience) -> ActorCriticLearner | None:
    v, agent, value = parts.config.value, parts.agent, parts.value
    if value is None:
        return None
    settings = (parts.config.discount, v.batch_size, v.horizon, v.learning_rate, (v.imitation, v.restraint))
    imagining, expansion, one_step = (agent.imagination, agent.objective, v.imagined), None, None
    if v.imagined and v.nudge:
        one_step = OneStepExpansion(*imagining, v.nudge, None if v.restraint else value.can_end)
    elif v.imagined:
        expansion = ValueExpansion(value, *imagining, v.horizon, v.candidates)
    return ActorCriticLearner(value, experience, parts.backend, *settings, expansion, one_step)
