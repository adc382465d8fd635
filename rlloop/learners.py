"""What `value.learner` subclasses, and the windows of steps that it is given."""

from rlloop.protocols import Steps
from rlloop.training.actor_critic import ActorCriticLearner

__all__ = ["ActorCriticLearner", "Steps"]
