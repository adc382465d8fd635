"""The shared records and the seams.

B envs, N candidates, H horizon, E members, P particles, M rows, O observation size, Z state size.
An action is [V] in the env's units, or [A] when it is normalised to [-1, 1].
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Generator, Tensor

Metrics = dict[str, float]

Score = Callable[[Tensor], Tensor]
"""What a planner is given as its objective: normalised[B,N,H,A] -> returns[B,N]"""

TransitionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""obs[M,O], action[M,V], next_obs[M,O] -> [M], all in the env's own units."""

Loss = Callable[..., tuple[Tensor, Tensor]]
"""(a network's outputs[E,out,M], what they are judged by...) -> the sum to descend, and a figure to log."""

Function = Callable[..., tuple[Tensor, ...]]
Compiler = Callable[[Function, Iterable[Tensor]], Function]
"""(function, the tensors that it changes in place) -> a function that does the same."""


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


class Steps(NamedTuple):
    """Real steps, as rows [M,*] or windows [M,L,*]. A sampler gives O and V columns, and a learner gets Z and A."""

    states: Tensor
    actions: Tensor
    rewards: Tensor  # [*,1]
    next_states: Tensor
    dones: Tensor  # [*,1] terminated, never truncated
    known: Tensor  # [*,1] false at a logged end whose next observation was not kept
    mask: Tensor  # [*,1] false where a window has run out, and repeats its last step
    past: Tensor | None = None  # [*,history-1,O+V] earlier readings and actions, newest first; NaN before the first
    logged: Tensor | None = None  # [*,1] true for a dataset's rows, and false for the agent's own
    blocked: Tensor | None = None  # [*,A] the choices that the next state's mask forbids, if any row's does
    rows: Tensor | None = None  # [*,1] where a replayed window starts

    def map(self, function: Callable[[Tensor], Tensor]) -> "Steps":
        return Steps(*(None if column is None else function(column) for column in self))  # type: ignore[arg-type]


class Context(NamedTuple):
    """What is known when a decision is made, and what no action moves."""

    previous: Tensor | None = None  # [B,V] the last action, or NaN
    ages: Tensor | None = None  # [B,V] decisions for which each action has stood, where that matters
    preview: Tensor | None = None  # [B,H,O] from the next reading on; NaN holds the value before it
    innovations: Tensor | None = None  # [B,O] the mean size of the recent ones
    ramp: Tensor | None = None  # [2,H,B,O] the lows and highs within which a plan takes each step's set-points
    blocked: Tensor | None = None  # [B,A] the choices that an action mask forbids


class Model(Protocol):
    """Only the model knows what its states mean. A subclass inherits those of a state that is the observation."""

    device: torch.device
    members: int = 1
    history: int = 1  # decisions that a state is made from

    @property
    def lookback(self) -> int:
        """The most earlier rows that `from_past` can use, for one observation."""
        return self.history - 1

    def step(self, z: Tensor, action: Tensor, noise: Tensor | None) -> Prediction:
        """z[E,M,Z], the normalised action[E,M,A], standard normal noise[E,M,Z] or None for the mean."""

    def encode(self, obs: Tensor) -> Tensor:
        """obs[M,*] -> the same with any pictures as codes. That is what the other methods mean by an observation."""
        return obs

    def decode(self, encoded: Tensor) -> Tensor:
        """As nearly as may be, the inverse of `encode`."""
        return encoded

    def initial(self, batch: int) -> Tensor:
        """The carry[B,C], which holds what the model remembers, before any observation."""
        return torch.zeros(batch, 0, dtype=torch.float32, device=self.device)

    def observe(self, carry: Tensor, obs: Tensor, previous_action: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """obs[B,O] and the action[B,V] before it, or NaN -> the next carry and z[B,Z]. Where first[B], it forgets."""
        return carry, obs

    def from_past(self, obs: Tensor, past: Tensor | None) -> Tensor:
        """obs[M,O] and its past, as in `Steps` -> z[M,Z], all at once."""
        return obs

    def output(self, z: Tensor) -> Tensor:
        """z[*,Z] -> obs[*,O]"""
        return z

    def given(self, z: Tensor, known: Tensor) -> Tensor:
        """z[*,Z], with the observation that known[*,O] has wherever that is not NaN."""
        return torch.cat([self.output(z).where(known.isnan(), known), z[..., known.shape[-1] :]], -1)

    def nearest(self, obs: Tensor, other: Tensor) -> Tensor:
        """obs[*,O], with any column that wraps moved by whole periods to lie nearest `other`."""
        return obs


class Network(Protocol):
    """E members side by side. All that is trained is a view of the flat `params`."""

    members: int
    params: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """x[E,in,M] or [in,M] -> [E,out,M]"""

    def training(self) -> AbstractContextManager[Sequence[Tensor]]:
        """Inside it, autograd follows the weights, which it gives in the order of `params`."""

    def tensors(self) -> dict[str, Tensor]: ...


class Optimiser(Protocol):
    def step(self, loss: Loss, inputs: Tensor, *given: Any, rate: Tensor) -> Tensor:
        """One gradient step on `loss(network(inputs), *given)`. Gives the loss's figure."""

    def tensors(self) -> dict[str, Tensor]: ...


class Sampler(Protocol):
    """Some of the stored rows."""

    def __len__(self) -> int: ...

    @property
    def added(self) -> int:
        """Rows ever stored, overwritten ones included."""

    @property
    def dataset_share(self) -> float:
        """Of all that are stored."""

    @property
    def has_masks(self) -> bool:
        """Whether any stored row's action mask forbids a choice."""

    def costs(self) -> tuple[Tensor, Tensor] | None:
        """Those of these rows[M] whose cost is known, and their costs[M]; or None, if no stored row has had one."""

    def draw(self, shape: tuple[int, ...], rng: Generator) -> Tensor:
        """Row numbers, with replacement."""

    def replay(self, count: int, length: int, rng: Generator) -> Steps:
        """Windows for the critics, in random order. A dataset keeps a share of them, however small it is."""

    def every(self) -> Tensor:
        """The number of each row that is stored, rising, whether it can be drawn or not."""

    def rows(self, rows: Tensor) -> Steps: ...

    def later(self, rows: Tensor, rng: Generator) -> Tensor:
        """For each of rows[M], itself or a later row of its episode, at random."""

    def windows(self, starts: Tensor, length: int) -> Steps: ...

    def stretches(self, count: int, length: int) -> Steps:
        """Up to `count` evenly spread windows, which keep to these rows."""

    def pieces(self, size: int) -> Iterator[Steps]:
        """Every row once."""

    def newest(self, count: int) -> Self:
        """Of all that are stored."""

    def in_order(self, count: int) -> tuple[Steps, Tensor]:
        """The newest of all that are stored, each episode's together and with no past, and their places[M] in time."""

    def subset(self, rows: Tensor) -> Self: ...

    def near_ends(self) -> Self:
        """The rows that terminate, or whose next row does: both sides of the boundary."""


class Learner(Protocol):
    def update(self, source: Sampler, rng: Generator, steps: int, optimism: float = 0.0) -> Metrics:
        """Take `steps` gradient steps. `optimism` is the objective's, for a learner that imagines."""

    def tensors(self) -> dict[str, Tensor]:
        """All that an exact resume needs, beside the weights."""


class Rollout(Protocol):
    def __call__(
        self, z: Tensor, actions: Tensor, noise: Tensor | None, follow_actor: bool, preview: Tensor | None = None
    ) -> Trajectories:
        """Unroll z[B,Z] under actions[B,N,H,A], noise[H,E,B,P,Z] (P is 1 with none) and a context's preview[B,H,O].

        With `follow_actor`, `actions` are offsets from the actor's action in each state.
        """


Later = Callable[[Tensor], Tensor]  # z[*,Z] -> what is still to come from there, [*]


class Planner(Protocol):
    """It may also set `needs_gradients`, which is false if it does not."""

    def init(self, batch: int) -> Tensor:
        """The plan[B,...] at an episode's start."""

    def __call__(
        self, objective: Score, plan: Tensor, rng: Generator, proposals: Tensor | None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Search from plan[B,...] and proposals[B,K,H,A]; give action[B,A], the next plan and stats[B]."""


Searched = tuple[Tensor, Tensor, dict[str, Tensor], Tensor, Tensor]


class WholeSearch(Protocol):
    def __call__(
        self, z: Tensor, context: Context, plan: Tensor, rng: Generator, optimism: float, seconds: float
    ) -> Searched:
        """A planner and its objective in one, within `seconds`.

        -> the action[B,A], the next plan and the stats; and as the planner sees them, the best plan and the action.
        """


class Backend(Protocol):
    """Fast implementations of the parts that cost time. They hold the reference's tensors, so checkpoints are alike.

    It lists what it supports by exact type. Where a method gives None, as it does by default, the reference runs.
    """

    name: str
    precision: str = "float32"  # the lowest that its products use
    fixed_batch: bool  # whether each new batch size is costly

    def supports(self, model: Model, planner: str | None, problem: Any) -> bool:
        """`planner` is the name of a built-in one, or None for the user's own or for one that watches the clock."""

    def network(self, reference: Any) -> Any: ...

    def optimiser(self, network: Any, weight_decay: float) -> Optimiser: ...

    def rollout(self, model: Any, actions: Any, value: Any) -> Rollout | None:
        return None

    def output_rollout(self, model: Any, actions: Any) -> Rollout | None:
        """A rollout whose states hold only the observation, for a search with no value."""
        return None

    def search(self, search: Any) -> WholeSearch | None:
        return None

    def linear_plans(self, search: Any) -> Callable[..., Tensor] | None:
        """The solver's plan, for a search on blocked moves that has its kernel."""
        return None

    def steps(self, *losses: Loss) -> Callable[..., Tensor] | None:
        """A learner's inner loop, of many gradient steps on exactly these losses."""
        return None

    def observer(self, model: Any, actions: Any) -> Callable[..., Tensor] | None:
        """A step of a plant's observer."""
        return None

    def solver(self) -> Callable[..., Tensor] | None:
        """The iterations of the linear MPC's solver."""
        return None

    def compile(self, function: Function, mutated: Iterable[Tensor]) -> Function:
        return function
