"""`start_from`: what a new run takes of an earlier one."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rlloop.build.agent import build
from rlloop.build.parts import Parts
from rlloop.config.schema import GOAL, Config
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.storage import copy_rows, stored_buffer
from rlloop.envs.spaces import rebuild, same_space
from rlloop.protocols import Metrics
from rlloop.run import checkpoint
from rlloop.run.formats import NEWER
from rlloop.runner.task import Task
from rlloop.support.errors import UserError
from rlloop.support.keys import dotted, under
from rlloop.support.state import restore
from rlloop.training.trainer import Learning

_MODEL = ("model.members", "model.hidden", "model.history", "model.linear", "model.network", "model.kwargs")
_VALUE = ("value.hidden", "value.layer_norm")
_ENV = ("env.id", "env.kwargs", "env.wrappers")
_ENOUGH, _SLOWEST = 2000, 0.05  # new rows that earn the whole learning rate, and its share until then
_RELEARNING = 0.5  # the least share, where the model has a new reward to learn
_OTHER_REWARD = 0.5  # a squared error of the old reward model on new rows, in variances of the old rewards


class Earlier:
    """The run or the saved controller that `start_from` names."""

    def __init__(self, config: Config, task: Task, env_identity: str | None) -> None:
        self._path, self._name = Path(str(config.start_from)).expanduser(), f"start_from={config.start_from}"
        self._contents = contents = checkpoint.read(self._path)
        self._settings, training = dotted(contents["config"]), contents.get("training", {})
        if not all(map(same_space, map(rebuild, contents["spaces"]), (task.observation_space, task.action_space))):
            raise UserError(f"{self._name} learned on other spaces than those of {task.name}")
        if self._settings["model.linear"] or self._settings["model.resolution"] or config.is_plant:
            remedy = "write its rows with `python -m rlloop.export`, and give them as dataset="
            raise UserError(f"start_from does not go with plants, model.linear or pictures: {remedy}")
        if not contents["weights"]["model.inputs.sums"].any():
            raise UserError(f"{self._name} has not learned anything yet")
        known = bool(config.env.id or env_identity) and (training.get("origin") or {}).get("env") == env_identity
        self.same_env = known and not self._differences(config, _ENV)
        self.rows = training["buffer"]["size"] if training and self.same_env and not config.dataset else 0

    @property
    def shapes(self) -> dict[str, Any]:
        """For the keys that the user left open."""
        keys = (*_MODEL, *_VALUE * self._settings["value.learned"])
        return {key: value for key, value in self._settings.items() if under(key, keys)}

    def check(self, config: Config) -> None:
        for key in self._differences(config, (*_MODEL, "env.action_repeat")):
            raise UserError(f"{self._name} learned with {key}={self._settings.get(key)}, so this run needs that too")

    def hand_over(self, parts: Parts, buffer: ReplayBuffer) -> "Transfer":
        config, weights = parts.config, self._contents["weights"]
        same_value = not self._differences(config, (*GOAL, *_VALUE, "value.learned", "move_cost", "limits.cost"))
        taken = {name: x for name, x in parts.tensors().items() if same_value or not under(name, ("value",))}
        restore(taken, weights, NEWER)
        if parts.intervals and "intervals.range" not in weights:
            parts.intervals.guess_range()
        parts.refresh()
        if self.rows:
            copy_rows(stored_buffer(self._path if self._path.is_dir() else self._path.parent, self._contents), buffer)
        return Transfer(buffer.size, same_value, self.same_env)

    def carry_on(self, learning: Learning, transfer: "Transfer") -> None:
        """What the learners had measured, where it is known. A first temperature would undo a trained actor."""
        schedule, state = (
            learning.schedule,
            self._contents.get("training", {}).get("learning", {}).get("optimisers", {}),
        )
        schedule.model.predictability.adopt()
        for name in ("regularisation.state", "adaptive_discount.state"):
            if schedule.value and transfer.value and f"value.{name}" in state:
                schedule.value.tensors()[name].copy_(state[f"value.{name}"])

    def _differences(self, config: Config, keys: tuple[str, ...]) -> list[str]:
        old, new = self._settings, dotted(config.plain())
        return [key for key in old | new if under(key, keys) and old.get(key) != new.get(key)]


@dataclass
class Transfer:
    """What was taken, beside the model."""

    rows: int
    value: bool
    same_env: bool
    new_reward: bool = False  # whether the env has turned out to pay for something else

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def offline_updates(self, config: Config) -> int:
        """A new value learns from the old rows first."""
        return config.offline.updates if config.dataset or (self.rows and config.value.learned > self.value) else 0

    def apply(self, config: Config, learning: Learning) -> None:
        """With no old rows to hold them, the networks learn slowly, or a few new rows would undo them."""
        schedule = learning.schedule
        pace = 1.0 if self.rows else min(max(len(schedule.source) / _ENOUGH, _SLOWEST), 1.0)
        schedule.model.pace = max(pace, _RELEARNING * self.new_reward)
        schedule.offline_updates, schedule.inherited = self.offline_updates(config), 0 if self.value else self.rows
        if schedule.value:
            schedule.value.pace = pace if self.value else 1.0
        learning.proven |= bool(self.rows) or not config.is_guarded

    def review(self, parts: Parts, learning: Learning, metrics: Metrics) -> None:
        """After a round. If the env turns out to pay for something else, the old value is dropped."""
        schedule, model = learning.schedule, parts.model
        early = len(schedule.source) < _ENOUGH and parts.config.learns_reward and not (self.same_env or self.new_reward)
        if not (early and model and metrics.get("model/holdout_reward_error", 0) > _OTHER_REWARD):
            return
        self.new_reward, self.value = True, False
        model.targets.forget(slice(model.heads.reward, None))
        schedule.model.observe(schedule.source)
        if parts.value and schedule.value:
            fresh = build(parts.config, parts.observation_space, parts.actions.space).value
            assert fresh is not None
            restore(parts.value.tensors(), fresh.tensors())
            schedule.value.target_critics.params.copy_(fresh.critics.params)
