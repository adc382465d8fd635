"""The config's schema. The defaults are in configs/config.yaml."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from rlloop.settings.recipes import TINY, Sizes, action_recipe, fill
from rlloop.settings.schema import Range, dotted, parse
from rlloop.support.errors import UserError

Count = Annotated[int, Range(0)]
Positive = Annotated[int, Range(1)]
Share = Annotated[float, Range(0, 1)]
Weight = Annotated[float, Range(0)]
Rate = Annotated[float, Range(1e-12, 1)]
Widths = list[Annotated[int, Range(1, 8192)]]

PLANNERS = {
    "rlloop.planners.CEM": "cem",
    "rlloop.planners.ICEM": "icem",
    "rlloop.planners.MPPI": "mppi",
    "rlloop.planners.RandomShooting": "random",
}
# Everything else shapes training, so it is fixed for the life of a run.
MAY_CHANGE = ("steps", "device", "buffer.device", "backend", "threads", "eval", "checkpoint", "resume")


@dataclass
class EnvConfig:
    id: str | None
    kwargs: dict[str, Any]
    wrappers: list[dict[str, Any]]
    action_repeat: Positive
    action_low: list[float] | None
    action_high: list[float] | None


@dataclass
class PlannerConfig:
    _target_: str
    horizon: Annotated[int, Range(1, 1000)]
    population: Positive
    iterations: Positive
    others: dict[str, Any]  # checked against the planner's own arguments

    @property
    def name(self) -> str:
        return PLANNERS.get(self._target_, self._target_)


@dataclass
class ModelConfig:
    members: Positive
    hidden: Widths
    particles: Positive
    sample_noise: bool
    updates: Weight
    taper: Count
    batch_size: Positive
    learning_rate: Rate
    weight_decay: Weight


@dataclass
class ValueConfig:
    learned: bool
    kind: Literal["state", "action"]
    hidden: Widths
    proposals: Count
    horizon: Annotated[int, Range(1, 1000)]
    candidates: Annotated[int, Range(2)]
    real_weight: Share
    updates: Weight
    batch_size: Annotated[int, Range(2)]
    learning_rate: Rate


@dataclass
class LearnConfig:
    every: Positive


@dataclass
class ExploreConfig:
    warmup: Count
    correlation: Share
    bonus: Weight
    noise: Weight


@dataclass
class OfflineConfig:
    updates: Positive
    holdout: Annotated[float, Range(0, 0.5)]
    penalty: Weight


@dataclass
class BufferConfig:
    capacity: Positive
    device: str


@dataclass
class EvalConfig:
    every: Count
    episodes: Count
    max_steps: Positive | None
    seed: Count


@dataclass
class CheckpointConfig:
    every: Count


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
    reward: str | None
    termination: str | None
    dataset: str | None
    resume: str | None
    env: EnvConfig
    planner: PlannerConfig
    model: ModelConfig
    value: ValueConfig
    learn: LearnConfig
    explore: ExploreConfig
    offline: OfflineConfig
    buffer: BufferConfig
    eval: EvalConfig
    checkpoint: CheckpointConfig

    def plain(self) -> dict[str, Any]:
        tree = asdict(self)
        tree["planner"] |= tree["planner"].pop("others")
        return tree | {"resume": None}


def parse_config(tree: dict[str, Any], sizes: Sizes | None = None, kind: str | None = None) -> Config:
    """Settings left unset follow the env's `sizes`, once those are known. `kind` is that of a run under way."""
    if isinstance(tree.get("env"), dict) and "env" in tree["env"]:
        raise UserError("the env preset's keys landed under env: make its file's first line `# @package _global_`")
    config: Config = parse(Config, fill(tree, {}))
    if sizes is not None:
        recipe: dict[str, Any] = {"value.kind": kind or _best_kind(config, sizes)}
        if config.value.learned and fill(tree, recipe)["value"]["kind"] == "action":
            if not sizes.actions:
                raise UserError("value.kind=action follows the gradient of Box actions: use value.kind=state here")
            recipe |= action_recipe(sizes, config.env.action_repeat)
        config = parse(Config, fill(tree, recipe))
    if config.value.learned and config.discount == 1:
        raise UserError("discount must be below 1 with value=learned: lower it, or set value=none")
    if (config.env.action_low is None) != (config.env.action_high is None):
        raise UserError("env.action_low and env.action_high go together: give both")
    return config


def _best_kind(config: Config, sizes: Sizes) -> str:
    """A value of actions has no guard against leaving a dataset, and a user's planner expects whole actions."""
    suits = config.value.learned and config.dataset is None and config.planner._target_ in PLANNERS
    return "action" if suits and sizes.actions and sum(sizes) > TINY else "state"


def under(key: str, sections: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def fixed_differences(saved: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """What stops `wanted` from continuing a run that has the config `saved`."""
    old, new = dotted(saved), dotted(wanted)
    keys = [key for key in old | new if old.get(key) != new.get(key) and not under(key, MAY_CHANGE)]
    return [f"{key} is {old.get(key)!r} there and {new.get(key)!r} here" for key in keys]
