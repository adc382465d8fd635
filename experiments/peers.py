"""The peers' side of the benchmarks. It runs in their own environment, and answers one JSON request a line."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from pytorch_mppi import MPPI
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs.model_based import ModelBasedEnvBase
from torchrl.modules import CEMPlanner

STATES = 3


class _UntilSolved(BaseCallback):
    """Evaluates off the clock, on the reset seeds that rlloop uses."""

    def __init__(self, env_id: str, threshold: float, every: int) -> None:
        super().__init__()
        self._envs = [gym.make(env_id) for _ in range(20)]
        self._threshold, self._every = threshold, every
        self.curve: list[list[float]] = []
        self._seconds, self._since = 0.0, time.perf_counter()

    def _on_step(self) -> bool:
        if self.num_timesteps % self._every:
            return True
        self._seconds += time.perf_counter() - self._since
        obs = {env: env.reset(seed=1000 + i)[0] for i, env in enumerate(self._envs)}
        total = 0.0
        while obs:
            actions = self.model.predict(np.array(list(obs.values())), deterministic=True)[0]
            for env, action in zip(list(obs), actions, strict=True):
                obs[env], reward, terminated, truncated, _ = env.step(action)
                total += float(reward)
                if terminated or truncated:
                    del obs[env]
        self.curve.append([self.num_timesteps, self._seconds, total / len(self._envs)])
        self._since = time.perf_counter()
        return self.curve[-1][2] < self._threshold


def solve(peer: str, env_id: str, threshold: float, every: int, seed: int) -> list[list[float]]:
    if peer == "SAC":
        model = SAC("MlpPolicy", env_id, learning_rate=1e-3, seed=seed, device="cpu")
    else:  # rl-baselines3-zoo's settings for CartPole-v1
        zoo = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        zoo |= {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
        model = PPO("MlpPolicy", make_vec_env(env_id, 8, seed), seed=seed, device="cpu", **zoo)
    callback = _UntilSolved(env_id, threshold, every)
    model.learn(100_000, callback)
    return callback.curve


def _ensemble(members: int, hidden: tuple[int, ...], bare: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """state[N,E*(Z+1)], action[N,1] -> the next one. Each member's last column is its reward.

    This is rlloop's network, with no termination output, and one draw of noise for all candidates.
    A `bare` one has no normalisers either.
    """
    sizes = [STATES + 1, *hidden, 2 * STATES + 1]
    layers = [(torch.randn(members, a, b) / a**0.5, torch.zeros(members, 1, b)) for a, b in pairwise(sizes)]
    layers[-1][0].mul_(0.1)
    mean, std = torch.zeros(STATES + 1), torch.ones(STATES + 1)

    def step(state: Tensor, action: Tensor) -> Tensor:
        z = state.reshape(len(state), members, -1).transpose(0, 1)[..., :STATES]
        x = torch.cat([z if bare else (z - mean[:STATES]) / std[:STATES], action.expand(members, -1, -1)], -1)
        for weight, bias in layers[:-1]:
            x = torch.nn.functional.silu(torch.baddbmm(bias, x, weight), inplace=True)
        out, spread = torch.baddbmm(layers[-1][1], x, layers[-1][0]).split(STATES + 1, -1)
        out[..., :STATES].addcmul_(spread.sigmoid().mul_(6).sub_(5).exp_(), torch.randn(members, 1, STATES))
        out = out if bare else torch.addcmul(mean, out, std)
        out[..., :STATES] += z
        return out.transpose(0, 1).flatten(1)

    return step


def _reward(state: Tensor) -> Tensor:
    return state[:, STATES :: STATES + 1].mean(1)


@cache
def _planner(peer: str, members: int, hidden: tuple[int, ...], horizon: int, population: int, iterations: int) -> Any:
    step, size = _ensemble(members, hidden, peer.endswith("_bare")), members * (STATES + 1)
    start = torch.ones(size)
    if peer.startswith("pytorch_mppi"):
        bounds = {"u_min": -torch.ones(1), "u_max": torch.ones(1)}
        mppi = MPPI(step, lambda state, action: -_reward(state), size, torch.eye(1), population, horizon, **bounds)
        return lambda: [mppi.command(start, shift_nominal_trajectory=i == 0) for i in range(iterations)]

    class World(ModelBasedEnvBase):
        def _reset(self, data: TensorDict) -> TensorDict:
            return TensorDict(state=start)

        def _step(self, data: TensorDict) -> TensorDict:
            state = step(data["state"], data["action"])
            never = torch.zeros(len(state), 1, dtype=torch.bool)
            fields = {"state": state, "reward": _reward(state)[:, None], "done": never, "terminated": never}
            return TensorDict(fields, data.batch_size)

    world = World(torch.nn.Identity(), batch_size=[])
    world.state_spec, world.observation_spec = (Composite(state=Unbounded((size,))) for _ in range(2))
    world.action_spec, world.reward_spec = Bounded(-1, 1, (1,)), Unbounded((1,))
    cem = CEMPlanner(world, horizon, iterations, population, population // 10)
    return lambda: cem(world.reset())


def decision(peer: str, hidden: list[int], calls: int, **budget: int) -> float:
    decide = _planner(peer, hidden=tuple(hidden), **budget)
    with torch.inference_mode():
        return _seconds(decide, calls)


@cache
def _buffer() -> dict[str, Callable[[], object]]:
    buffer = ReplayBuffer(10**6, gym.spaces.Box(-1, 1, (17,)), gym.spaces.Box(-1, 1, (6,)), "cpu")
    obs, action = np.ones((1, 17), np.float32), np.ones((1, 6), np.float32)
    row = (obs, obs, action, np.ones(1), np.zeros(1), [{}])
    for _ in range(10**6):
        buffer.add(*row)
    return {"add": lambda: buffer.add(*row), "sample": lambda: buffer.sample(256)}


def buffer(operation: str, calls: int) -> float:
    return _seconds(_buffer()[operation], calls)


def _seconds(work: Callable[[], object], calls: int) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - began) / calls


if __name__ == "__main__":
    torch.set_num_threads(1)
    for line in sys.stdin:
        name, arguments = json.loads(line)
        with redirect_stdout(sys.stderr):
            answer = {"solve": solve, "decision": decision, "buffer": buffer}[name](**arguments)
        print(json.dumps(answer), flush=True)
