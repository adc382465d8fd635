"""What follows from a run's size: its device, and a refusal of more memory than there is."""

from itertools import pairwise
from typing import Any

import torch

from rlloop.config.schema import Config
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.datasets import Dataset
from rlloop.data.frames import MAX_ROWS, FrameBuffer, Frames
from rlloop.envs.columns import Columns
from rlloop.planners._names import NAMES, SAMPLING
from rlloop.support.errors import UserError
from rlloop.support.machine import check_memory, find_device

USUAL_CAPACITY = 1_000_000
_MOST_ROWS = 10_000_000  # of a dataset that the default grows for
_OVERHEAD = 150  # Python's, in bytes for each frame
# Multiplications in one imagined step. Fewer take a core less time than their launches do, from a graph or one by one.
_WORTH_A_GRAPH, _WORTH_LAUNCHES = 4e6, 2e7


def device_of(config: Config, observed: int, key: str = "device") -> torch.device:
    """`auto` leaves plants and small networks on the CPU. `observed` is an observation's size."""
    model, name = config.model, config.device if key == "device" else config.buffer.device
    rows = config.num_envs * config.planner.population * model.members * model.particles
    work = rows * sum(a * b for a, b in pairwise([observed, *model.hidden, 2 * observed]))
    small = work < (_WORTH_A_GRAPH if _capturable(config) else _WORTH_LAUNCHES) and not model.network
    if name == "auto" and not model.resolution and (small or model.linear):
        return torch.device("cpu")
    return find_device(name, key)


def _capturable(config: Config) -> bool:
    """Whether to expect the `cuda_graph` backend, before there are parts to ask it about."""
    planner, limits = config.planner, config.limits
    own = (config.reward, config.termination, config.model.loss, config.value.learner, planner.deadline_ms)
    limited = limits.on_state or limits.cost is not None or config.constrains_actions
    return config.backend != "torch" and NAMES.get(planner._target_) in SAMPLING and not (any(own) or limited)


def check_agent(config: Config, observed: int, action_size: int, batch: int, device: torch.device) -> None:
    """`batch` is the most envs that are planned for at once."""
    model, planner, value, features = config.model, config.planner, config.value, observed + action_size

    def imagined(rows: int, horizon: int) -> int:
        return (
            rows * model.members * model.particles * (horizon * (3 * features + 8) + sum(model.hidden) + 3 * features)
        )

    def network(members: int, hidden: list[int], batch_size: int) -> int:
        sizes = [features, *hidden, 2 * features]
        return members * sum(6 * a * b + 4 * b * batch_size for a, b in pairwise(sizes))

    candidates = batch * planner.population
    needs = {
        "model.members, model.hidden or model.batch_size": network(model.members, model.hidden, model.batch_size),
        "planner.population, planner.horizon or model.particles": imagined(candidates, planner.horizon),
        "planner.iterations": 2 * planner.iterations * candidates * planner.horizon * action_size,
        "learn.every or model.updates": 2 * round_size(config) * max(model.updates, value.updates),
    }
    if value.learned:
        learning = network(3, value.hidden, value.batch_size) + 20 * value.batch_size * value.horizon * features
        needs["value.hidden, value.batch_size or value.horizon"] = learning + imagined(4 * value.batch_size, 1)
        needs["value.proposals"] = imagined(batch * value.proposals, planner.horizon)
    largest = max(needs, key=needs.__getitem__)
    check_memory(4 * sum(needs.values()), device, "this config", f"lower {largest}")


def round_size(config: Config) -> int:
    return min(config.learn.every, config.buffer.capacity)


def room_for(dataset: Dataset, config: Config, earlier: dict[str, Any] | None) -> dict[str, int]:
    """The default capacity grows to hold the data and the steps to come. A run under way keeps its `earlier` one."""
    if config.buffer.capacity != USUAL_CAPACITY:
        return {}
    if earlier:
        return {"buffer.capacity": max(earlier["buffer"]["capacity"], USUAL_CAPACITY)}
    rows = dataset.count()
    crowded = rows + max(rows, config.steps) > USUAL_CAPACITY
    return {"buffer.capacity": USUAL_CAPACITY + rows} if crowded and rows <= _MOST_ROWS else {}


def make_buffer(config: Config, columns: Columns, width: int, rows: int) -> ReplayBuffer:
    """With room for no more than the `rows` that this run can come to."""
    capacity, device = config.buffer.capacity, device_of(config, columns.size, "buffer.device")
    rows = max(1, min(capacity, rows))
    fix = "lower buffer.capacity" + (", or set buffer.device=cpu" if device.type == "cuda" else "")
    # Whoever raises the capacity means to fill it, and should hear now if they cannot.
    counted = capacity if capacity > USUAL_CAPACITY else rows
    check_memory(counted * (8 * columns.vectors + 4 * width + 18), device, f"a buffer of {counted:,} rows", fix)
    if not columns.pictures:
        return ReplayBuffer(rows, columns.size, width, device)
    if rows > MAX_ROWS:
        raise UserError(f"with pictures, the limit on buffer.capacity is {MAX_ROWS:,}")
    each = columns.pixels * columns.depth + 8 * config.model.code + _OVERHEAD
    check_memory(
        counted * each, torch.device("cpu"), f"{counted:,} frames", "lower buffer.capacity or model.resolution"
    )
    return FrameBuffer(rows, Frames(columns, config.num_envs), width, device)
