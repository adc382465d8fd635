"""The user's handle on an agent that learns in their own loop."""

import math
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from rlloop.acting.agent import Decision, Situation
from rlloop.acting.recorder import Step
from rlloop.assembly.live import Actor, Inline
from rlloop.controller import Controller
from rlloop.support.errors import UserError


class Online(Controller):
    """Made by `rlloop.online`. `act` and `decide` explore as training does, and `predict` does not."""

    _learns = True

    def __init__(self, learning: Inline, files: ExitStack) -> None:
        self._learning, self._files, self._run = learning, files, learning.run
        self._actor, self._closed = learning.actor(), False
        self.steps: int = self._run.core.recorder.steps // self._run.config.env.action_repeat
        super().__init__(self._actor.parts, self._run.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        self.close()

    def reset(self) -> None:
        """Call at each episode's start, and after any break in the recording."""
        super().reset()
        self._continues, self._decided = False, False

    def record(
        self,
        obs: Any,
        action: Any,
        reward: float | None,
        next_obs: Any,
        terminated: bool = False,
        truncated: bool = False,
    ) -> None:
        """Store one step, with the action that was really applied. Once this returns, the row outlives the process.

        `reward` may be None where the settings give one. A step that is refused leaves a break in the log.
        """
        self._refresh()
        continues, self._continues, decided, self._decided = self._continues, False, self._decided, False
        applied, explorer = self._reader.actions([action], "the actions", allowed=True), self._actor.explorer
        seen, after = self._reader.one(obs), self._reader.one(next_obs, "next_obs")
        paid = self._reward(reward, seen, applied, after)
        step = Step(seen[0], applied[0], paid, after[0], bool(terminated), bool(truncated))
        step = Step(*self._run.journal.append(step, continues))
        self.steps += 1
        self._learning.take(step, continues)
        if not decided:  # in another controller's shadow, the memory must still follow the plant
            with self._computing():
                self._seen = now = explorer.situation(seen, np.array([self._decisions == 0]))
                explorer.commit(now, Decision(applied, now.last.plan, self._agent.observe(now)[0], {}))
            self._decisions += 1
        explorer.last, self._continues = explorer.last._replace(action=applied), True
        if terminated or truncated:
            self.reset()
        self._learning.check()

    def update(self) -> None:
        """Do whatever learning and saving is due. With `background=True`, this only raises its failures."""
        self._refresh()
        with self._computing():
            self._learning.update()
        self._refresh()
        self._learning.check()

    def close(self) -> None:
        """Save the run, and let go of its folder. `predict`, `imagine` and `save` still work."""
        if not self._closed:
            with self._files, self._computing():
                self._closed = True
                self._learning.close()
            self._take(self._learning.actor())
            self._learning.check()

    def _situation(self, obs: np.ndarray) -> Situation:
        self._refresh()
        return self._actor.explorer.situation(obs, np.array([self._decisions == 0]))

    def _choose(self, now: Situation, followed: bool) -> Decision:
        _, explorer, phase = self._actor
        decision = self._run.core.choose(explorer, now, phase, followed)
        explorer.commit(now, decision)
        self._decided = True
        return decision

    def _refresh(self) -> None:
        if self._closed:
            raise UserError(f"this agent is closed: call rlloop.online again, or rlloop.load({str(self.run_dir)!r})")
        self._take(self._learning.actor())

    def _take(self, actor: Actor) -> None:
        if actor.parts is not self._actor.parts:
            self._use(actor.parts)
        self._actor = actor

    def _reward(self, given: Any, *rows: np.ndarray) -> float:
        function = self._agent.imagination.goal.reward
        if given is None and function is None and not self._parts.config.model_only:
            raise UserError("reward is None, and the settings give none: pass one, or set reward=")
        if given is None and function is not None:
            with self._computing():
                given = self._agent.reward(*rows).item()
        try:
            number = np.asarray(0.0 if given is None else given, np.float64).item()
        except (TypeError, ValueError):
            number = math.nan
        if not abs(number) <= 3e38:
            raise UserError(f"the reward is {given!r}, and must be one finite number")
        return number
