"""The shared records and seams.

B envs, N candidates, H horizon, A action size, E members, P particles, M rows per member, Z state size.
Actions here are on the planner's scale, [-1, 1].
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Generator, Tensor

Metrics = dict[str, float]

Objective = Callable[[Tensor], Tensor]
"""actions[B,N,H,A] -> returns[B,N]"""

TransitionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""obs[M,Z], action[M,*], next_obs[M,Z] -> [M], all in the env's own units."""


class Prediction(NamedTuple):
    """One imagined step."""

    state: Tensor  # [E,M,Z]
    reward: Tensor  # [E,M]
    end_reward: Tensor  # [E,M] what the step pays instead of `reward` if it terminates
    terminated: Tensor  # [E,M] 0 or 1


class Trajectories(NamedTuple):
    """Imagined steps, unmasked: they go on past a termination."""

    states: Tensor  # [H+1,E,B,P,N,Z]
    actions: Tensor  # [H,E,B,P,N,A] as the model saw them
    rewards: Tensor  # [H,E,B,P,N]
    end_rewards: Tensor  # [H,E,B,P,N]
    terminated: Tensor  # [H,E,B,P,N] 0 or 1


class Model(Protocol):
    members: int

    def encode(self, obs: Tensor) -> Tensor:
        """obs[*,O] -> z[*,Z]"""

    def step(self, z: Tensor, action: Tensor, noise: Tensor | None) -> Prediction:
        """z[E,M,Z], action[E,M,A], standard normal noise[E,M,Z] or None for the mean."""


class Rollout(Protocol):
    def __call__(self, z: Tensor, actions: Tensor, noise: Tensor | None, follow_prior: bool) -> Trajectories:
        """Unroll z[B,Z] under actions[B,N,H,A] and noise[H,E,B,P,Z] (P is 1 with none).

        With `follow_prior`, `actions` are offsets from the policy prior's action in each state.
        """


class Planner(Protocol):
    def init(self, batch: int) -> Tensor:
        """The plan[B,...] at an episode's start."""

    def __call__(
        self, objective: Objective, plan: Tensor, rng: Generator, proposals: Tensor | None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Search from plan[B,...] and proposals[B,K,H,A]; give action[B,A], the next plan and stats[B]."""


class Imagines(Protocol):
    """What the value's learner needs of `rollout.imagination.Imagination`."""

    discount: float
    terminal_reward: float

    def unroll(self, z: Tensor, actions: Tensor, rng: Generator | None, follow_prior: bool = False) -> Trajectories: ...

    def relabel(
        self, obs: Tensor, values: Tensor, next_obs: Tensor, rewards: Tensor, terminated: Tensor
    ) -> tuple[Tensor, Tensor]: ...

    def score(self, paths: Trajectories, curiosity: float = 0.0) -> Tensor: ...
