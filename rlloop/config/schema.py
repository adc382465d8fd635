"""The config's schema. The defaults are in configs/config.yaml."""

import copy
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import reduce
from typing import Annotated, Any, Literal

from pydantic import StrictBool

from rlloop.config.defaults import PLAIN, left_open, with_settings
from rlloop.data.signals import Signals
from rlloop.data.tables import is_table
from rlloop.planners._names import NAMES
from rlloop.support.errors import UserError
from rlloop.support.keys import dotted, under
from rlloop.support.parsing import CLOSED, Listed, Number, Whole, parse, within

Count = Annotated[Whole, within(0)]
Positive = Annotated[Whole, within(1)]
Share = Annotated[Number, within(0, 1)]
Weight = Annotated[Number, within(0)]
Rate = Annotated[Number, within(1e-12, 1)]
Widths = Listed[Annotated[Whole, within(1, 8192)]]

_COLUMNS = ("time", "reward", "episode", "terminated", "tag")
# Everything else shapes training, so it is fixed for the life of a run.
MAY_CHANGE = (
    "steps",
    "device",
    "buffer.device",
    "backend",
    "precision",
    "threads",
    "env.parallel",
    "planner.deadline_ms",
    "explore.policy",
    "eval",
    "checkpoint",
    "resume",
)
# What an operator asks of a running controller. These change only by name, so that no default drops a limit.
ON_REQUEST = ("limits", "move_cost", "signals.ranges", "signals.max_missing", "signals.weights", "signals.bands")
GOAL = ("reward", "termination", "discount", "terminal_reward", "forfeit")  # what a value is learned for
CONFIGURABLE = ("limits", "move_cost", "signals.weights", "signals.bands")  # between two decisions


@dataclass
class EnvConfig:
    id: str | None
    kwargs: dict[str, Any]
    wrappers: Listed[dict[str, Any]]
    action_repeat: Positive
    parallel: StrictBool
    pixels: Annotated[Whole, within(8, 1024)] | None
    action_low: Listed[Number] | None
    action_high: Listed[Number] | None
    action_levels: Listed[Listed[Number] | None] | None


@dataclass
class PlannerConfig:
    _target_: str
    horizon: Annotated[Whole, within(0, 1000)]
    population: Positive
    iterations: Annotated[Whole, within(1, 10_000)]
    deadline_ms: Annotated[Number, within(1e-6)] | None
    offsets: StrictBool
    knots: Annotated[Whole, within(0, 20)]
    solver_iterations: Annotated[Whole, within(0, 10_000)]
    moves: Annotated[Whole, within(1, 64)]
    linearisations: Annotated[Whole, within(0, 20)]
    setpoint_rate: Listed[Listed[Weight]] | None
    others: dict[str, Any]  # checked against the planner's own arguments

    @property
    def name(self) -> str:
        return NAMES.get(self._target_, self._target_)


@dataclass
class ModelConfig:
    network: str | None
    physics: str | None
    loss: str | None
    kwargs: dict[str, Any]
    history: Annotated[Whole, within(1, 256)]
    linear: StrictBool
    method: Literal["least_squares", "prediction_error"]
    observer_speed: Annotated[Number, within(0, 10)]
    resolution: Annotated[Whole, within(0, 128)]
    code: Annotated[Whole, within(1, 512)]
    members: Annotated[Whole, within(1, 1024)]
    hidden: Widths
    particles: Positive
    sample_noise: StrictBool | None
    updates: Annotated[Number, within(0, 10_000)]
    taper: Count
    batch_size: Positive
    learning_rate: Rate
    weight_decay: Weight


@dataclass
class ValueConfig:
    learned: StrictBool
    learner: str | None
    hidden: Widths
    layer_norm: StrictBool
    proposals: Count
    horizon: Annotated[Whole, within(1, 1000)]
    imagined: Share
    divergence: Annotated[Number, within(0.01, 10)]
    imitation: Weight
    pessimism: Share
    least_discount: Share
    updates: Annotated[Number, within(0, 10_000)]
    batch_size: Annotated[Whole, within(2)]
    learning_rate: Rate


@dataclass
class LimitsConfig:
    low: Listed[Number | None] | None
    high: Listed[Number | None] | None
    function: str | None
    move: Listed[Weight] | None
    dwell: Listed[Annotated[Whole, within(0, 100_000)] | None] | None
    priority: Listed[Whole | None] | None
    cost: Weight | None
    risk: Annotated[Number, within(1e-9, 0.5)]

    @property
    def on_state(self) -> bool:
        return self.function is not None or any(b is not None for b in (*(self.low or ()), *(self.high or ())))


@dataclass
class LearnConfig:
    every: Positive


@dataclass
class ExploreConfig:
    warmup: Count
    correlation: Share
    bonus: Weight
    noise: Weight | None
    policy: str | None


@dataclass
class OfflineConfig:
    updates: Annotated[Whole, within(1, 1e9)]
    holdout: Annotated[Number, within(0, 0.5)]
    penalty: Weight
    cloning: Weight


@dataclass
class BufferConfig:
    capacity: Positive
    device: str


@dataclass
class EvalConfig:
    every: Count
    episodes: Annotated[Whole, within(0, 1e6)]
    max_steps: Positive | None
    seed: Count


@dataclass
class CheckpointConfig:
    every: Count
    replay: StrictBool


@dataclass
class Config:
    __pydantic_config__ = CLOSED  # its sections inherit that

    seed: Count
    steps: Count
    num_envs: Annotated[Whole, within(1, 4096)]
    device: str
    backend: Literal["auto", "torch", "fused"]
    precision: Literal["auto", "float32", "bfloat16"]
    threads: Annotated[Whole, within(1, 1024)]
    discount: Share
    terminal_reward: Number
    forfeit: StrictBool
    reward: str | None
    termination: str | None
    move_cost: Listed[Weight]
    dataset: str | list[str] | None
    start_from: str | None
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
    auto: frozenset[str] = field(default=frozenset(), init=False, compare=False)  # keys that the user left open
    pixel_bytes: int = field(default=2, init=False, compare=False)  # the most for a number; a run's spaces store it

    @property
    def sources(self) -> list[str]:
        return [self.dataset] if isinstance(self.dataset, str) else self.dataset or []

    @property
    def from_table(self) -> bool:
        return is_table(self.sources)

    @property
    def is_plant(self) -> bool:
        signals = self.signals
        return self.from_table or bool(signals.setpoints or signals.disturbances or signals.prices or signals.periods)

    @property
    def tracks(self) -> bool:
        """Whether the outputs' distances from their set-points are a cost. With an env, weights or bands ask for it."""
        signals = self.signals
        asked = self.from_table or signals.weights is not None or signals.bands is not None
        return bool(signals.setpoints) and asked and not (self.reward or signals.reward)

    @property
    def learns_reward(self) -> bool:
        known = self.reward or self.tracks or (self.from_table and self.signals.prices and not self.signals.reward)
        return not known

    @property
    def constrains_actions(self) -> bool:
        return self.limits.move is not None or any(self.env.action_levels or ())

    @property
    def has_signals(self) -> bool:
        """Whether the user named them, so that the model judges each reading and predicts through missing ones."""
        return self.is_plant and self.signals.max_missing is not None

    @property
    def is_guarded(self) -> bool:
        """Whether it may drive equipment, and so must not act on an untrained model."""
        return (
            self.has_signals or self.from_table or self.limits.on_state or bool(self.limits.move or self.limits.dwell)
        )

    @property
    def model_only(self) -> bool:
        """Whether nothing says what a table's steps are worth."""
        return self.from_table and self.learns_reward and not self.signals.reward

    @property
    def needs_search(self) -> bool:
        """Whether the user has asked for anything that the value alone does not give."""
        own, limited = self.planner._target_ not in NAMES, self.limits.on_state or self.limits.cost is not None
        return not self.value.learned or own or limited or self.constrains_actions or any(self.move_cost)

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
    tree = with_settings(tree, {key: PLAIN[key] for key in auto})
    if isinstance(planner := tree.get("planner"), dict):
        standard = PlannerConfig.__annotations__.keys() - {"others"}
        planner["others"] = {name: planner.pop(name) for name in list(planner) if name not in standard}
    config: Config = parse(Config, tree)
    config.auto = frozenset(auto)
    if config.precision == "bfloat16":
        raise UserError("precision=bfloat16 is not supported: use auto or float32")
    if config.model.kwargs and config.model.network is None:
        raise UserError("model.kwargs are for model.network, which is not set")
    if config.value.learner and not config.value.learned:
        raise UserError("value.learner does not go with value=none")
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


def check_tracking(config: Config, keys: Iterable[str], earlier: dict[str, Any] | None = None) -> None:
    """Refuses weights and bands among the `keys` that the user gave, unless the run, as it began, has that cost."""
    tracks = config.tracks and (earlier is None or earlier["signals"]["weights"] is not None)
    for key in ("weights", "bands"):
        if f"signals.{key}" in keys and getattr(config.signals, key) is not None and not tracks:
            raise UserError(
                f"signals.{key} is for the distance from signals.setpoints, so it does not go with reward=, "
                "signals.reward, or a run that has learned an env's reward"
            )


def fixed_differences(saved: dict[str, Any], wanted: dict[str, Any], resumed: bool = False) -> list[str]:
    """What stops `wanted` from continuing a run that has the config `saved`."""
    old, new = dotted(saved), dotted(wanted)
    free = MAY_CHANGE + ON_REQUEST * resumed
    keys = [key for key in old | new if old.get(key) != new.get(key) and not under(key, free)]
    return [f"{key} is {old.get(key)!r} there and {new.get(key)!r} here" for key in keys]
