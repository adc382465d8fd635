"""The config's schema. The defaults are in configs/config.yaml."""

import copy
from dataclasses import asdict, dataclass, field
from functools import reduce
from typing import Annotated, Any, Literal

from rlloop.config.recipes import PLAIN, left_open, with_settings
from rlloop.data.signals import Signals
from rlloop.data.tables import is_table
from rlloop.planners._names import NAMES
from rlloop.support.errors import UserError
from rlloop.support.keys import dotted, under
from rlloop.support.parsing import Range, parse

Count = Annotated[int, Range(0)]
Positive = Annotated[int, Range(1)]
Share = Annotated[float, Range(0, 1)]
Weight = Annotated[float, Range(0)]
Rate = Annotated[float, Range(1e-12, 1)]
Widths = list[Annotated[int, Range(1, 8192)]]

_COLUMNS = ("time", "reward", "episode", "terminated", "tag")
# Everything else shapes training, so it is fixed for the life of a run.
MAY_CHANGE = (
    "steps",
    "device",
    "buffer.device",
    "backend",
    "threads",
    "env.parallel",
    "planner.deadline_ms",
    "explore.policy",
    "eval",
    "checkpoint",
    "resume",
)
# What an operator asks of a running controller. These change only by name, so that no default drops a limit.
ON_REQUEST = ("limits", "move_cost", "signals.ranges", "signals.max_missing")


@dataclass
class EnvConfig:
    id: str | None
    kwargs: dict[str, Any]
    wrappers: list[dict[str, Any]]
    action_repeat: Positive
    parallel: bool
    pixels: Annotated[int, Range(8, 1024)] | None
    action_low: list[float] | None
    action_high: list[float] | None


@dataclass
class PlannerConfig:
    _target_: str
    horizon: Annotated[int, Range(0, 1000)]
    population: Positive
    iterations: Annotated[int, Range(1, 10_000)]
    force_offsets: bool
    deadline_ms: Annotated[float, Range(1e-6)] | None
    knots: Annotated[int, Range(0, 20)]
    others: dict[str, Any]  # checked against the planner's own arguments

    @property
    def name(self) -> str:
        return NAMES.get(self._target_, self._target_)


@dataclass
class ModelConfig:
    network: str | None
    kwargs: dict[str, Any]
    history: Annotated[int, Range(1, 256)]
    linear: bool
    resolution: Annotated[int, Range(0, 128)]
    code: Annotated[int, Range(1, 512)]
    members: Annotated[int, Range(1, 1024)]
    hidden: Widths
    particles: Positive
    sample_noise: bool
    updates: Annotated[float, Range(0, 10_000)]
    taper: Count
    batch_size: Positive
    learning_rate: Rate
    weight_decay: Weight


@dataclass
class ValueConfig:
    learned: bool
    kind: str  # checked against those that can be assembled
    hidden: Widths
    proposals: Count
    horizon: Annotated[int, Range(1, 1000)]
    candidates: Annotated[int, Range(2)]
    imagined: Share
    nudge: Weight
    imitation: Weight
    restraint: Weight
    real_weight: Share
    pessimism: Share
    updates: Annotated[float, Range(0, 10_000)]
    batch_size: Annotated[int, Range(2)]
    learning_rate: Rate


@dataclass
class LimitsConfig:
    low: list[float | None] | None
    high: list[float | None] | None
    function: str | None
    move: list[Weight] | None
    risk: Annotated[float, Range(1e-9, 0.5)]

    @property
    def on_state(self) -> bool:
        return self.function is not None or any(b is not None for b in (*(self.low or ()), *(self.high or ())))


@dataclass
class LearnConfig:
    every: Positive


@dataclass
class ExploreConfig:
    warmup: Count
    episodes: Count
    correlation: Share
    reach: Weight
    bonus: Weight
    noise: Weight
    policy: str | None


@dataclass
class OfflineConfig:
    updates: Annotated[int, Range(1, 1e9)]
    holdout: Annotated[float, Range(0, 0.5)]
    penalty: Weight


@dataclass
class BufferConfig:
    capacity: Positive
    device: str


@dataclass
class EvalConfig:
    every: Count
    episodes: Annotated[int, Range(0, 1e6)]
    max_steps: Positive | None
    seed: Count


@dataclass
class CheckpointConfig:
    every: Count
    replay: bool


@dataclass
class Config:
    seed: Count
    steps: Count
    num_envs: Annotated[int, Range(1, 4096)]
    device: str
    backend: Literal["auto", "torch", "fused"]
    threads: Annotated[int, Range(1, 1024)]
    discount: Share
    terminal_reward: float
    forfeit: bool
    reward: str | None
    termination: str | None
    move_cost: list[Weight]
    dataset: str | list[str] | None
    resume: str | None
    env: EnvConfig
    signals: Signals
    limits: LimitsConfig
    planner: PlannerConfig
    model: ModelConfig
    value: ValueConfig
    learn: LearnConfig
    explore: ExploreConfig
    offline: OfflineConfig
    buffer: BufferConfig
    eval: EvalConfig
    checkpoint: CheckpointConfig
    auto: frozenset[str] = field(default=frozenset(), init=False, compare=False)  # keys that a recipe may set
    pixel_bytes: int = field(default=2, init=False, compare=False)  # the most for a number; a run's spaces store it

    @property
    def sources(self) -> list[str]:
        return [self.dataset] if isinstance(self.dataset, str) else self.dataset or []

    @property
    def from_table(self) -> bool:
        return is_table(self.sources)

    @property
    def is_plant(self) -> bool:
        return self.from_table or bool(self.signals.setpoints or self.signals.disturbances or self.signals.periods)

    @property
    def has_signals(self) -> bool:
        """Whether the user named them, so that the model judges each reading and predicts through missing ones."""
        return self.is_plant and self.signals.max_missing is not None

    @property
    def is_guarded(self) -> bool:
        """Whether it may drive equipment, and so must not act on an untrained model."""
        return self.has_signals or self.from_table or self.limits.on_state or self.limits.move is not None

    @property
    def model_only(self) -> bool:
        """Whether nothing says what a table's steps are worth."""
        return self.from_table and not (self.reward or self.signals.reward or self.signals.setpoints)

    @property
    def needs_search(self) -> bool:
        """Whether the user has asked for anything that the value alone does not give."""
        limits, own = self.limits, self.planner._target_ not in NAMES
        return not self.value.learned or own or limits.on_state or limits.move is not None or any(self.move_cost)

    def plain(self) -> dict[str, Any]:
        tree = asdict(self)
        del tree["auto"], tree["pixel_bytes"]
        tree["planner"] |= tree["planner"].pop("others")
        return tree | {"resume": None}

    def following(self, recipe: dict[str, Any]) -> "Config":
        """With the recipe's settings for the keys that were left at `auto`."""
        config = copy.deepcopy(self)
        for key in self.auto & recipe.keys():
            *path, name = key.split(".")
            section = reduce(getattr, path, config)
            (vars(section) if name in vars(section) else section.others)[name] = recipe[key]  # type: ignore[attr-defined]
        return config


def parse_config(tree: dict[str, Any]) -> Config:
    """A key that is left at `auto` gets its plain default, until a recipe is followed."""
    if isinstance(tree.get("env"), dict) and "env" in tree["env"]:
        raise UserError("the env preset's keys landed under env: make its file's first line `# @package _global_`")
    auto = left_open(tree)
    config: Config = parse(Config, with_settings(tree, {key: PLAIN[key] for key in auto}))
    config.auto = frozenset(auto)
    if config.model.kwargs and config.model.network is None:
        raise UserError("model.kwargs are for model.network, which is not set")
    signals = config.signals
    if not config.from_table and (signals.outputs or signals.actions or any(map(vars(signals).get, _COLUMNS))):
        raise UserError(
            "signals.outputs, actions and the names of other columns do not apply without a table as dataset="
        )
    if len(config.sources) > 1 and not config.from_table:
        raise UserError("only tables can be given as a list in dataset=")
    if (config.env.action_low is None) != (config.env.action_high is None):
        raise UserError("env.action_low and env.action_high go together: give both")
    return config


def fixed_differences(saved: dict[str, Any], wanted: dict[str, Any], resumed: bool = False) -> list[str]:
    """What stops `wanted` from continuing a run that has the config `saved`."""
    old, new = dotted(saved), dotted(wanted)
    free = MAY_CHANGE + ON_REQUEST * resumed
    keys = [key for key in old | new if old.get(key) != new.get(key) and not under(key, free)]
    return [f"{key} is {old.get(key)!r} there and {new.get(key)!r} here" for key in keys]
