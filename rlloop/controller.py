"""The user's handle on an agent."""

import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space

from rlloop.agent.agent import Decision, Situation
from rlloop.build.backends import rebuilt
from rlloop.build.parts import Parts
from rlloop.config.composition import amend
from rlloop.config.overrides import Overrides, key_of, listed
from rlloop.config.schema import CONFIGURABLE, Config, check_tracking, parse_config
from rlloop.config.settling import filled_weights
from rlloop.envs.masks import forbids
from rlloop.envs.spaces import is_batch
from rlloop.protocols import Context
from rlloop.readings import Reader
from rlloop.reasons import Explainer, Reasons
from rlloop.run import checkpoint, folder
from rlloop.support.errors import UserError
from rlloop.support.keys import under
from rlloop.support.machine import computing
from rlloop.support.seeding import derive_seed


class Forecast(NamedTuple):
    """Each member's mean prediction after each action. It runs on past a termination."""

    observations: np.ndarray  # [members,H,O], flattened, with any pictures shrunk
    rewards: np.ndarray  # [members,H]
    terminated: np.ndarray  # [members,H] bool


class _State(NamedTuple):
    """What `predict` carries from call to call."""

    last: Decision
    ages: np.ndarray  # [B] env steps since the episode's start
    obs: np.ndarray | None = None  # [B,O]


class Controller:
    """Made by `rlloop.learn`, `rlloop.load`, `rlloop.mpc` or `rlloop.online`."""

    _learns = False

    def __init__(self, parts: Parts, run_dir: Path | None = None, offline: bool = False) -> None:
        self._offline, self._optimism = offline, -parts.config.offline.penalty if offline else 0.0
        self.run_dir = run_dir
        self.action_repeat: int = parts.config.env.action_repeat
        self.observation_space: Space = parts.observation_space
        self.action_space: Space = parts.actions.space
        self.sample_time: float | None = parts.sample_time
        self._warned, self._read_back = False, True
        self._seen: Situation | None = None
        self._explain: Explainer
        self._use(parts)
        self.reset()

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the settings in use."""
        return self._parts.config.plain()

    @property
    def physics(self) -> torch.nn.Module | None:
        """The fitted module of `model.physics`."""
        model = self._parts.model
        return model.physics.module if model and model.physics else None

    def configure(self, overrides: Overrides) -> None:
        """Change `limits.*`, `move_cost`, `signals.weights` or `signals.bands`. The controller keeps its memory."""
        given, before = listed(overrides), self._parts.config.plain()
        keys = list(map(key_of, given))
        for key in (key for key in keys if not under(key, CONFIGURABLE)):
            raise UserError(f"configure takes limits.*, {', '.join(CONFIGURABLE[1:])}, and not {key}")
        config = parse_config(amend(before, given))
        check_tracking(config, keys, before)
        config.signals.weights = filled_weights(config, before["signals"]["weights"])
        kept = (self._seen, self._explain)
        with self._computing():
            self._reconfigure(config)
        self._seen, self._explain = kept

    def reset(self) -> None:
        """Call at each episode's start."""
        with self._computing():
            self._last, self._decisions, self._seen = self._agent.start(1), 0, None

    def act(self, obs: Any, previous_action: Any = None, preview: Any = None, *, mask: Any = None) -> Any:
        """One decision, to be held for `action_repeat` env steps.

        `previous_action` is what was really applied since the last call, if not what that gave. Just after `reset`,
        it is where the actuator stands. `preview` maps set-points, disturbances or prices, by name or position, to
        their values from the next reading on. The last of each is held. `mask` has a 1 for each discrete choice that
        is allowed now, and a 0 for the others.
        """
        return self._parts.actions.to_env(self._step(obs, previous_action, preview, mask, False)[2].action[0])

    def decide(self, obs: Any, previous_action: Any = None, preview: Any = None, *, mask: Any = None) -> Reasons:
        """The same step as `act`, with its reasons."""
        return self._explained(self._step(obs, previous_action, preview, mask, True))

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        *,
        mask: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """As in Stable-Baselines3: call it at every env step, and pass `state` back. It holds repeated actions."""
        self._need_model()
        observation = self._reader.in_order(observation)
        obs = self._reader.sensed(observation, state and state.obs, batch=True)
        with self._computing():
            last, ages, _ = state or _State(self._agent.start(len(obs)), np.zeros(len(obs), int))
            if len(ages) != len(obs):
                raise UserError(f"state is for {len(ages)} envs, but there are {len(obs)} observations")
            ages = np.where(False if episode_start is None else np.ravel(episode_start), 0, ages)
            due, blocked = ages % self.action_repeat == 0, self._reader.blocked(mask, len(obs))
            if blocked is not None:  # a held action may have been masked since
                due |= forbids(blocked, last.action, self._parts.actions)
            if due.any():
                counter = int(ages.max()) // self.action_repeat if deterministic else int(torch.randint(2**31, ()))
                now = Situation(obs, ages == 0, last, None, blocked)
                last = self._agent.act_where(due, now, self._seed(counter), self._optimism)
        batch = np.array([self._parts.actions.to_env(row) for row in last.action], self.action_space.dtype)
        return batch if is_batch(self.observation_space, observation) else batch[0], _State(last, ages + 1, obs)

    def imagine(self, obs: Any, actions: Any, past: tuple[Any, Any] | None = None, preview: Any = None) -> Forecast:
        """The model's forecast from one observation under H actions, in the env's units.

        `past` is the T readings before `obs`, oldest first, and the action after each.
        """
        agent, reader = self._agent, self._reader
        given = torch.from_numpy(reader.actions(actions, "the actions", allowed=True)).to(agent.device)
        if past is None and agent.model.history > 1 and not self._warned:
            self._warned = True
            warnings.warn("this model has memory, and without past= the plant is taken to be at rest", stacklevel=2)
        with agent.turn.lock, self._computing(), torch.no_grad():
            earlier = reader.past(past, agent.model.lookback)
            start = agent.model.encode(
                torch.tensor(reader.supposed(obs, self._last_reading, earlier), device=agent.device)
            )
            z = agent.model.from_past(start, earlier)
            ahead, now = reader.preview(preview, len(given)), agent.model.output(z)
            known = None if ahead is None else agent.model.nearest(torch.tensor(ahead, device=agent.device), now)
            encoded, *outcome = agent.imagination.forecast(z, given[None], Context(preview=known))
            if agent.problem.signals.periods:  # back in the reading's own turn
                encoded = encoded + (start - now)
            seen, rewards, ended = (x[:, 0].cpu().numpy() for x in (agent.model.decode(encoded), *outcome))
        return Forecast(seen[:, 1:].copy(), rewards.copy(), ended.copy())

    def save(self, path: str | Path) -> None:
        """Write a folder that `rlloop.load` opens. It holds no buffer, so it cannot be resumed."""
        path = Path(path).expanduser()
        if self._parts.model is None:
            raise UserError("a controller on known dynamics has nothing learned to save: call rlloop.mpc again")
        taken = (path / checkpoint.NAME).exists() and "training" in checkpoint.read(path, lazy=True)
        if taken or (path / folder.CONFIG).exists():
            raise UserError(f"{path} holds a training run, which is never overwritten: save to another folder")
        checkpoint.write(path, self._parts.contents(self._offline))

    def _reconfigure(self, config: Config) -> None:
        (parts := rebuilt(self._parts, config)).need_costs()
        self._use(parts)
        self._last = self._last._replace(plan=self._agent.start(1).plan)  # it may be parameterised otherwise

    def _use(self, parts: Parts) -> None:
        self._parts, self._agent, self._reader, self._explain = (
            parts,
            parts.agent,
            Reader(parts),
            Explainer(self._learns),
        )
        self._seen, self._model_only = None, parts.config.model_only

    @property
    def _last_reading(self) -> np.ndarray | None:
        return self._seen.obs if self._seen else None

    def _step(
        self, obs: Any, previous_action: Any, preview: Any, mask: Any, followed: bool, explore: bool = False
    ) -> tuple[Situation | None, Situation, Decision]:
        """Gives the last situation, this one, and the decision."""
        self._need_model(stepping=True)
        with self._computing():
            before, now = self._seen, self._situation(self._reader.sensed(obs, self._last_reading))
            ahead = self._reader.preview(preview, self._agent.search.horizon)
            now, self._read_back = now._replace(preview=ahead, blocked=self._reader.blocked(mask)), True
            if previous_action is not None:
                action, self._read_back = self._reader.read_back(previous_action, now.last.action)
                now = now._replace(last=now.last._replace(action=action))
            decision = self._choose(now, followed, explore)
        self._advance(now, decision)
        return before, now, decision

    def _explained(self, step: tuple[Situation | None, Situation, Decision]) -> Reasons:
        with self._agent.turn.lock, self._computing():
            return self._explain(self._parts, *step, self._read_back)

    def _advance(self, now: Situation, decision: Decision) -> None:
        """If the decision is refused, the actuator is taken to be held, and the model goes on predicting."""
        try:
            self._agent.verify(now, decision)
        except UserError:
            if not now.first[0]:
                self._commit(now, now.last._replace(carry=decision.carry))
            raise
        self._commit(now, decision)

    def _situation(self, obs: np.ndarray) -> Situation:
        return Situation(obs, np.array([self._decisions == 0]), self._last)

    def _choose(self, now: Situation, followed: bool, explore: bool) -> Decision:
        return self._agent.act(now, self._seed(self._decisions), self._optimism, followed)

    def _commit(self, now: Situation, decision: Decision) -> None:
        self._last, self._seen = decision, now
        self._decisions += 1

    def _seed(self, counter: int) -> int:
        return derive_seed(self._parts.config.seed, "control", counter)

    def _computing(self) -> AbstractContextManager[None]:
        return computing(self._parts.config.threads)

    def _dry_run(self) -> None:
        with self._computing():
            self._parts.dry_run(self._parts.usual_reading()[None], self._optimism)

    def _need_model(self, stepping: bool = False) -> None:
        """An agent that learns may take steps before it has one."""
        if self._model_only:
            raise UserError(
                "this run is a model only: to act, it needs reward=, or a reward, set-points or prices in signals.*"
            )
        if self._parts.refusal and not (stepping and self._learns):
            raise UserError(self._parts.refusal)
        if not self._learns:
            self._parts.need_costs()
