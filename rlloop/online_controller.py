"""The user's handle on an agent that learns in their own loop."""

from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from rlloop.agent.agent import Decision, Situation
from rlloop.config.schema import Config
from rlloop.controller import Controller
from rlloop.envs.info import finite
from rlloop.models.ranges import in_range
from rlloop.reasons import Reasons
from rlloop.runner.online import Behaviour, Inline
from rlloop.support.errors import UserError
from rlloop.training.recorder import Step


class Online(Controller):
    """Made by `rlloop.online`. `act` and `decide` explore as training does, and `predict` does not."""

    _learns = True
    _continues: bool  # whether the next row follows the last
    _decided: bool  # whether the model has followed this step already
    _explores = False  # whether the last decision did

    def __init__(self, learner: Inline, files: ExitStack) -> None:
        self._learner, self._files, self._run = learner, files, learner.run
        self._behaviour, self._closed = learner.behaviour(), False
        self.steps: int = self._run.trainer.recorder.steps // self._run.config.env.action_repeat
        position = self._behaviour.explorer.last.action
        super().__init__(self._behaviour.parts, self._run.path)
        self._stand_at(position)  # a restart does not move the actuator
        self._take(self._behaviour)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        self.close()

    def reset(self) -> None:
        """Call after a break in which the actuator may have moved. The next move is free of `limits.move`."""
        self._begin_episode()
        self._stand_at(self._last.action)

    def act(
        self, obs: Any, previous_action: Any = None, preview: Any = None, explore: bool = True, *, mask: Any = None
    ) -> Any:
        """Without `explore`, it adds no noise and seeks nothing new. Until it has a model, it then holds still."""
        return self._parts.actions.to_env(self._step(obs, previous_action, preview, mask, False, explore)[2].action[0])

    def decide(
        self, obs: Any, previous_action: Any = None, preview: Any = None, explore: bool = True, *, mask: Any = None
    ) -> Reasons:
        """The same step as `act`, with its reasons."""
        return self._explained(self._step(obs, previous_action, preview, mask, True, explore))

    def record(
        self,
        obs: Any,
        action: Any,
        reward: float | None,
        next_obs: Any,
        terminated: bool = False,
        truncated: bool = False,
        *,
        cost: float | None = None,
        next_mask: Any = None,
    ) -> None:
        """Store one step, with the action that was really applied. Once this returns, the row outlives the process.

        `reward` may be None where the settings give one. A step that is refused, or that has a missing reading, leaves
        a break in the log. `cost` and `next_mask` are the step's `info["cost"]` and `info["action_mask"]`.
        """
        self._refresh()
        continues, self._continues, decided, self._decided = self._continues, False, self._decided, False
        applied = self._reader.actions([action], "the actions", allowed=True)
        explored = decided and self._explores and np.allclose(applied, self._behaviour.explorer.last.action, 1e-4, 0)
        if decided:  # whatever else is refused, the actuator has moved
            self._stand_at(applied)
        seen = self._reader.sensed(obs, self._last_reading)
        after, explorer = self._reader.sensed(next_obs, seen, "next_obs"), self._behaviour.explorer
        with self._computing():
            if not decided:  # in another controller's shadow, the memory must still follow the plant
                now = self._situation(seen)
                try:
                    self._advance(now, Decision(applied, now.last.plan, self._agent.observe(now)[0], {}))
                finally:
                    self._stand_at(applied)
                    self._decided = False
            sound = self._agent.believes(explorer.last, after, np.array([bool(terminated)]))[0]
        if sound and self._ranged(seen):
            paid = self._reward(reward, seen, applied, after)
            blocked = self._reader.blocked(next_mask, 1, "next_mask", bool(terminated or truncated))
            infos = (None if cost is None else finite(cost, "cost"), None if blocked is None else blocked[0])
            step = Step(seen[0], applied[0], paid, after[0], bool(terminated), bool(truncated), *infos)
            step = Step(*self._run.replay_store.append(step, continues))
            self.steps, self._continues = self.steps + 1, True
            self._run.trainer.progress.excited += explored
            self._learner.take(step, continues)
        if terminated or truncated:
            self._begin_episode()
        self._learner.check()

    def update(self) -> None:
        """Do whatever learning and saving is due. With `background=True`, this only raises its failures."""
        self._refresh()
        with self._computing():
            self._learner.update()
        self._refresh()
        self._learner.check()

    def close(self) -> None:
        """Save the run, and let go of its folder. `predict`, `imagine` and `save` still work."""
        if not self._closed:
            with self._files, self._computing():
                self._closed = True
                self._learner.close()
            self._take(self._learner.behaviour())
            self._learner.check()

    def _reconfigure(self, config: Config) -> None:
        self._refresh()
        state, kind = self._behaviour.explorer.state_dict(), type(self._learner)
        self._learner.close()
        stopped = self._learner
        try:
            self._run.reconfigure(config)
        finally:
            self._learner = kind(self._run)
            self._take(self._learner.behaviour())
            self._behaviour.explorer.load_state_dict(state | {"plan": self._agent.start(1).plan})
        stopped.check()

    def _begin_episode(self) -> None:
        super().reset()
        self._continues, self._decided = False, False

    def _stand_at(self, action: np.ndarray) -> None:
        self._behaviour.explorer.last = self._behaviour.explorer.last._replace(action=action)

    def _ranged(self, obs: np.ndarray) -> bool:
        """The reading that is recorded may not be the one that was acted on."""
        last = obs + np.nan if self._last_reading is None else self._last_reading
        return self._agent.gate is None or bool(in_range(obs, last, self._parts.ranges.array).all())

    def _need_model(self, stepping: bool = False) -> None:
        if stepping:
            self._refresh()
            if self._behaviour.failure:
                raise UserError(self._behaviour.failure)
        super()._need_model(stepping)

    def _situation(self, obs: np.ndarray) -> Situation:
        return self._behaviour.explorer.situation(obs, np.array([self._decisions == 0]), forget=False)

    def _choose(self, now: Situation, followed: bool, explore: bool) -> Decision:
        self._explores = explore
        return self._run.trainer.choose(self._behaviour.explorer, now, self._behaviour.phase, followed, explore)

    def _commit(self, now: Situation, decision: Decision) -> None:
        self._behaviour.explorer.commit(now, decision)
        self._seen, self._decided = now, True
        self._decisions += 1

    def _refresh(self) -> None:
        if self._closed:
            raise UserError(f"this agent is closed: call rlloop.online again, or rlloop.load({str(self.run_dir)!r})")
        self._take(self._learner.behaviour())

    def _take(self, behaviour: Behaviour) -> None:
        if behaviour.parts is not self._behaviour.parts:
            self._use(behaviour.parts)
        self._behaviour, behaviour.parts.refusal = behaviour, behaviour.refusal

    def _reward(self, given: Any, *rows: np.ndarray) -> float:
        learned = self._agent.problem.learned_reward
        if given is None and learned and not self._parts.config.model_only:
            raise UserError("reward is None, and the settings give none: pass one, or set reward=")
        if given is None and not learned:
            with self._computing():
                given = self._agent.reward(*rows).item()
        return finite(0.0 if given is None else given, "the reward")
