"""From an agent's parts to its explorer, its learners and their schedule."""

import torch

from rlloop.acting.explorer import Explorer, Habits, Policy
from rlloop.acting.tally import Tally
from rlloop.acting.trust_region import TrustRegion
from rlloop.assembly.build import build_learners, experience_of
from rlloop.assembly.parts import Parts
from rlloop.assembly.sizes import round_size
from rlloop.assembly.user_code import UserPolicy
from rlloop.assembly.values import kind_of
from rlloop.core import Pupil
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.frames import FrameBuffer
from rlloop.data.sampler import Uniform
from rlloop.learners.calibration import Calibration
from rlloop.learners.encoder import EncoderLearner
from rlloop.learners.idling import Idling
from rlloop.learners.schedule import Schedule
from rlloop.settings.recipes import Sizes


def make_pupil(parts: Parts, buffer: ReplayBuffer, policy: Policy | None = None) -> Pupil:
    """`policy` is the user's, if it is already running."""
    config, agent, explore, experience = parts.config, parts.agent, parts.config.explore, experience_of(parts)
    assert parts.outlook is not None
    if policy is None and explore.policy is not None:
        policy = UserPolicy(explore.policy, parts.observation_space, parts.actions, config.num_envs)
    categorical = Sizes.of(parts.observation_space, parts.actions.space).categorical
    tally = Tally(agent.actions.size, agent.actions.width) if categorical and explore.noise else None
    limited = config.limits.on_state
    region = TrustRegion(parts.limits.slack, explore.warmup // config.num_envs) if parts.limits and not policy else None
    habits = Habits(explore.correlation, explore.bonus, explore.noise, explore.reach, policy, tally, limited, region)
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
        side_by_side=torch.get_num_threads() > 1
        and not config.value.imagined
        and bool(parts.accelerator.steps("value")),
        calibration=Calibration(parts.outlook, agent.imagination, experience),
        idling=None if config.dataset else Idling(experience, agent.actions.size),
        encoder=encoder,
    )
    explorer, patient = Explorer(agent, config.num_envs, config.seed, habits), kind_of(config).leads
    patient &= not (explore.bonus and config.planner.horizon)  # a search can follow the members' disagreement
    return Pupil(explorer, schedule, explore.warmup, explore.episodes, patient)
