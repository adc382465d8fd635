"""Model-based reinforcement learning for Gymnasium envs and logs, in few steps.

The names here, in `rlloop.planners` and in `rlloop.learners` are the public interface; the other modules are private.
"""

from rlloop._started import collector_paused as _collector_paused

with _collector_paused():
    from rlloop.api import learn, load, mpc, online
    from rlloop.controller import Controller
    from rlloop.data.buffer import ReplayBuffer
    from rlloop.support.errors import UserError

TransitionBatch = ReplayBuffer

__all__ = ["Controller", "ReplayBuffer", "TransitionBatch", "UserError", "learn", "load", "mpc", "online"]
