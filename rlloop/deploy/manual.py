"""What an exported folder says of itself."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rlloop.deploy.onnx_graph import OPSET
from rlloop.deploy.portable import Portable
from rlloop.envs.actions import BoxActions
from rlloop.envs.pictures import picture_of
from rlloop.envs.spaces import bounds

_USE = {
    "c": """Compile `controller.c` with your program, without `-ffast-math`, and link with `-lm`.
`controller.h` declares `{prefix}_act`. Where it must hold the previous action, it gives 1.

    cc -O3 -march=native controller.c examples/selftest.c -lm -o selftest && ./selftest""",
    "onnx": """`controller.onnx` takes `obs`, `previous_action` and `state`, and gives `action` and `next_state`.
It needs opset {opset}.

    python examples/selftest.py""",
}
_PREVIEW = """

A preview has {rows} rows, from the next reading on, of the observation's columns {columns}.
NaN holds the value before it."""
_UNGATED = "If a reading is not finite, or is far out of range, it holds the previous action."
_GATED = """A reading that is not finite, is out of range or is far from what the model expected is missing, and the
model predicts through it. After {} in a row, or at an episode's start, it holds the previous action."""
_PAGE = """# A controller from rlloop

{use}

Run that self-test on the machine that the controller will run on. {memory}

{readings}

Call it {when}. All arrays are float32. The state has {state} floats: start each episode with zeros, and
keep it from call to call. `previous_action` is what was really applied; NaN stands for the last action given, or at the
start, for unknown.

## Signals, in order

They are in the units of the env or log that it learned from: all scaling is inside. `seen` is the range of the training
data, outside which it is guessing. A discrete reading is one-hot, and a discrete action is its value in the env.
A picture takes up all of its numbers, last axis fastest. `controller.json` has the same, and the settings.

{signals}

## Example

{example}
"""


def write_manual(portable: Portable, folder: Path, kind: str, prefix: str, memory: str) -> None:
    """Users' names appear only as JSON strings, and never in code."""
    config, seconds = portable.parts.config, portable.sample_time
    signals = {"observations": list(_observations(portable)), "actions": list(_actions(portable))}
    facts: dict[str, Any] = {
        "state_size": sum(portable.sizes),
        "sample_time": seconds,
        "action_repeat": config.env.action_repeat,
    }
    if portable.previews:
        facts["preview"] = {
            "rows": portable.preview_shape[0],
            "columns": portable.parts.agent.problem.signals.exogenous,
        }
    settings = {key: config.plain()[key] for key in ("move_cost", "limits", "planner")}
    (folder / "controller.json").write_text(json.dumps(signals | facts | settings, indent=2) + "\n")
    rows = [
        f"    {side}[{row['at']}] {json.dumps(row, ensure_ascii=False)}"
        for side, listed in zip(("obs", "action"), signals.values(), strict=True)
        for row in listed
    ]
    example = next((folder / "examples").glob("example.*")).read_text()
    page = _PAGE.format(
        use=_USE[kind].format(prefix=prefix, opset=OPSET),
        readings=_GATED.format(gate.max_missing) if (gate := portable.parts.agent.gate) else _UNGATED,
        memory=memory + (_PREVIEW.format(**facts["preview"]) if portable.previews else ""),
        when=f"every {seconds:g} seconds" if seconds else f"every {config.env.action_repeat} step(s) of the env",
        state=sum(portable.sizes),
        signals="\n".join(rows),
        example="".join(f"    {line}" if line.strip() else line for line in example.splitlines(keepends=True)),
    )
    (folder / "README.md").write_text(page, encoding="utf-8")


def _observations(portable: Portable) -> Iterator[dict[str, Any]]:
    parts = portable.parts
    assert parts.intervals is not None
    seen, place = iter(parts.intervals.range.T.numpy()), 0
    titles = iter(parts.config.signals.observed if parts.config.from_table else ())
    for name, leaf in _leaves(parts.observation_space, "observation"):
        if picture := picture_of(leaf):
            yield {"name": name, "at": place, "picture": picture.shape, "bounds": [picture.low, picture.high]}
        for i, declared in enumerate(() if picture else bounds(leaf).T):
            own = f"{name} is {leaf.start + i}" if isinstance(leaf, spaces.Discrete) else f"{name} {i}"
            yield {"name": next(titles, own), "at": place + i, "bounds": _pair(declared), "seen": _pair(next(seen))}
        place += int(spaces.flatdim(leaf))


def _actions(portable: Portable) -> Iterator[dict[str, Any]]:
    actions, config, levels = portable.parts.actions, portable.parts.config, portable.parts.agent.problem.levels
    low = actions.low.numpy() if isinstance(actions, BoxActions) else portable.neutral.numpy()
    high = actions.high.numpy() if isinstance(actions, BoxActions) else low + actions.groups - 1
    for i, declared in enumerate(zip(low, high, strict=True)):
        yield {
            "name": str(config.signals.actions[i]) if config.from_table else f"action {i}",
            "at": i,
            "bounds": _pair(declared),
        } | ({"levels": _pair(levels.table[i].unique().tolist())} if levels and levels.stepped[i] else {})


def _leaves(space: spaces.Space, name: str) -> list[tuple[str, spaces.Space]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [(name, space)]
    parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return [found for key, part in parts for found in _leaves(part, f"{name}.{key}")]


def _pair(numbers: Any) -> list[float | None]:
    return [float(f"{x:.6g}") if np.isfinite(x) else None for x in numbers]
