"""Measures a saved controller on its env."""

import json
import time
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import StrictBool

from rlloop.agent.agent import Situation
from rlloop.api import load
from rlloop.config.composition import amend
from rlloop.config.overrides import key_of, listed
from rlloop.config.schema import Count, Positive, parse_config
from rlloop.controller import Controller
from rlloop.envs.flat import FlatEnv
from rlloop.envs.opening import opened
from rlloop.results import diagnostics, strip
from rlloop.run import checkpoint, video
from rlloop.run.files import write_text
from rlloop.runner.task import as_saved, env_maker
from rlloop.support.errors import UserError
from rlloop.support.keys import under
from rlloop.support.machine import computing
from rlloop.training.evaluation import Played, play
from rlloop.training.recorder import episode_metrics

_MAX_FRAMES, _TIMED_DECISIONS = 250, 300


@dataclass
class Request:
    run: str
    episodes: Positive
    seed: Count
    video: StrictBool
    device: str


def assess(request: Request, overrides: Sequence[str]) -> dict[str, Any]:
    """Writes the result and its pictures under RUN/evaluation. `env.*` overrides try another env."""
    overrides = listed(overrides)
    for_env = [override for override in overrides if under(key_of(override), ("env",))]
    search = [override for override in overrides if key_of(override) == "hydra.searchpath"]
    controller = load(request.run, request.device, [o for o in overrides if o not in for_env], trust=True)
    assert controller.run_dir is not None
    controller._need_model()
    agent, config = controller._agent, controller._parts.config
    saved = checkpoint.read(controller.run_dir, lazy=True)
    config = as_saved(parse_config(amend(config.plain(), for_env + search)), saved)
    if config.env.id is None:
        raise UserError(f"{request.run} was not trained on a registered env: name one with env.id=...")
    make = env_maker(config)
    with make() as env:
        shapes = (env.seen.shape, env.env.action_space.shape)
        if shapes != (controller.observation_space.shape, controller.action_space.shape):
            raise UserError(f"the spaces of {env.name} are not those that {request.run} was trained on")
        if request.video and "rgb_array" not in env.metadata.get("render_modes", []):
            raise UserError(f"video=true needs render mode rgb_array, which {env.name} does not offer")

    seeds = range(request.seed, request.seed + request.episodes)
    with computing(config.threads):
        played = play(agent, partial(opened, make), seeds, config.eval.max_steps, controller._optimism)
        latencies = _latencies(controller, played)
    returns = np.array([sum(episode.rewards) for episode in played])
    metrics = episode_metrics("eval", [episode.ended for episode in played])
    means = np.random.default_rng(0).choice(returns, (2000, len(returns))).mean(1)
    result = {
        "env": config.env.id,
        "planner": config.planner.name,
        "seed": request.seed,
        "mean_return": returns.mean(),
        "interval": np.percentile(means, [2.5, 97.5]).tolist() if len(returns) > 1 else None,
        "returns": returns.tolist(),
        "terminated": metrics["eval/terminated"],
        "success": metrics.get("eval/success"),
        "success_once": metrics.get("eval/success_once"),
        "cost": metrics.get("eval/cost"),
        "coverage": diagnostics.coverage(agent, controller._parts.intervals, played),
        "latency_ms": dict(zip(("median", "p99"), np.percentile(latencies, [50, 99]).tolist(), strict=True)),
    }

    out = controller.run_dir / "evaluation"
    write_text(out / "result.json", json.dumps(result, indent=2) + "\n")
    step = (saved.get("training", {}).get("collector") or {}).get("steps", 0)
    pictures, encoder = {}, controller._parts.encoder
    try:
        pictures["diagnostics.png"] = diagnostics.figure(
            *diagnostics.forecasts(agent, played), encoder.columns.vectors if encoder else None
        )
        if encoder:
            pictures["imagined.png"] = strip.figure(agent, encoder.columns, max(played, key=lambda one: one.steps))
    except UserError as error:
        warnings.warn(f"no diagnostics figure: {error}", stacklevel=1)
    if request.video:
        with env_maker(config, render_mode="rgb_array")() as env, computing(config.threads):
            pictures["video.gif"] = _film(controller, env, request.seed, len(played[0].actions))
    for name, picture in pictures.items():
        video.publish(out / name, picture, step)
    return result | {"files": [Path(out, name) for name in ("result.json", *pictures)]}


def _latencies(controller: Controller, played: list[Played]) -> list[float]:
    """Milliseconds for one env's decision, as in deployment: the episodes were planned in batches."""
    agent, times = controller._agent, []
    last = agent.start(1)
    for i, obs in enumerate([obs for episode in played for obs in episode.observations][:_TIMED_DECISIONS]):
        began = time.perf_counter()
        last = agent.act(Situation(obs[None], np.array([i == 0]), last), i, controller._optimism)
        times.append(1e3 * (time.perf_counter() - began))
    return times


def _film(controller: Controller, env: FlatEnv, seed: int, decisions: int) -> bytes:
    """Of one more episode, since old actions may not suit it. It skips frames of one that takes many `decisions`."""
    stride, frames, steps = -(-decisions // _MAX_FRAMES), [], count()

    def shoot() -> None:
        if next(steps) % stride == 0:
            frames.append(env.frame().copy())

    limit = decisions * env.action_repeat
    play(controller._agent, lambda _: nullcontext([env]), [seed], limit, controller._optimism, shoot)
    return video.gif(frames, env.frame_rate / (stride * env.action_repeat))
