"""From an agent's parts to its explorer, its learners and their schedule."""

import torch

from rlloop.agent.explorer import Exploration, Explorer, Policy
from rlloop.agent.trust_region import TrustRegion
from rlloop.agent.visit_counts import VisitCounts
from rlloop.build.agent import build_learners, experience_of
from rlloop.build.parts import Parts
from rlloop.build.resources import round_size
from rlloop.build.user_code import UserPolicy
from rlloop.build.values import kind_of
from rlloop.config.recipes import Sizes
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.frames import FrameBuffer
from rlloop.data.sampler import Uniform
from rlloop.training.calibration import Calibration
from rlloop.training.encoder import EncoderLearner
from rlloop.training.idling import Idling
from rlloop.training.schedule import Schedule
from rlloop.training.trainer import Learning


def make_learning(parts: Parts, buffer: ReplayBuffer, policy: Policy | None = None) -> Learning:
    """`policy` is the user's, if it is already running."""
    config, agent, explore, experience = parts.config, parts.agent, parts.config.explore, experience_of(parts)
    assert parts.intervals is not None
    if policy is None and explore.policy is not None:
        policy = UserPolicy(explore.policy, parts.observation_space, parts.actions, config.num_envs)
    categorical = Sizes.of(parts.observation_space, parts.actions.space).categorical
    visit_counts = VisitCounts(agent.actions.size, agent.actions.width) if categorical and explore.noise else None
    limited = config.limits.on_state
    region = TrustRegion(parts.limits.slack, explore.warmup // config.num_envs) if parts.limits and not policy else None
    exploration = Exploration(
        explore.correlation, explore.bonus, explore.noise, explore.reach, policy, visit_counts, limited, region
    )
    source, encoder = Uniform(buffer, history=agent.model.history), None
    if parts.encoder and isinstance(buffer, FrameBuffer):
        encoder = EncoderLearner(parts.encoder, buffer, parts.actions, config.model.updates / 2)
        source = Uniform(buffer, history=agent.model.history, read=encoder.codes)
    schedule = Schedule(
        source,
        *build_learners(parts),
        torch.Generator(agent.device),
        config.seed,
        every=round_size(config),
        model_updates=config.model.updates,
        value_updates=config.value.updates,
        taper=config.model.taper,
        offline_updates=config.offline.updates if config.dataset else 0,
        holdout=config.offline.holdout,
        penalty=config.offline.penalty,
        side_by_side=torch.get_num_threads() > 1 and not config.value.imagined and bool(parts.backend.steps("value")),
        calibration=Calibration(parts.intervals, agent.imagination, experience),
        idling=None if config.dataset else Idling(experience, agent.actions.size),
        encoder=encoder,
    )
    explorer, patient = Explorer(agent, config.num_envs, config.seed, exploration), kind_of(config).leads
    patient &= not (explore.bonus and config.planner.horizon)  # a search can follow the members' disagreement
    return Learning(explorer, schedule, explore.warmup, explore.episodes, patient)
