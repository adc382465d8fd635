"""Small envs and functions with known answers. Importing this registers the envs."""

import os
import signal

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


class Counting(gym.Env):
    """The observation is (episode, step), in one array that is reused."""

    observation_space = spaces.Box(0, np.inf, (2,))

    def __init__(self, length=5, terminates=False, action_space=None, bad=None):
        self.action_space = action_space or spaces.Box(-1, 1, (1,))
        self.length, self.terminates, self.bad = length, terminates, bad
        self.obs = np.array([-1, 0], np.float32)
        self.received = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = self.obs[0] + 1, 0
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.received.append(action)
        self.obs[1] += 1
        over, bad = self.obs[1] == self.length, self.bad if self.obs[1] == 3 else None
        if bad == "raise":
            raise KeyError("a fault in the env")
        obs = self.obs * np.nan if bad == "observation" else self.obs
        return (obs, np.inf if bad == "reward" else 1, over and self.terminates, over and not self.terminates, {})


class Point(gym.Env):
    """Move to the origin. With $TOY_STOP=SIGNAL:N, the process signals itself at this env's Nth step."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self):
        self.count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 2)
        return self.x.astype(np.float32), {}

    def step(self, action):
        self.count += 1
        name, _, at = os.environ.get("TOY_STOP", "").partition(":")
        if at and self.count == int(at):
            if name == "raise":
                raise KeyError("a fault in the env")
            if name == "exit":
                raise SystemExit(3)
            os.kill(os.getpid(), getattr(signal, name))
        self.x = self.x + 0.2 * action + self.np_random.normal(0, 0.002, 2)
        return (self.x.astype(np.float32), -float(np.abs(self.x).sum()), bool(np.abs(self.x).max() > 1.5), False, {})


class Cliff(gym.Env):
    """Every step costs 1, and walking past x = 1 ends the episode."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.5, 0.5, 1)
        return self.x.astype(np.float32), {}

    def step(self, action):
        self.x = np.maximum(self.x + 0.3 * action, -1)
        return self.x.astype(np.float32), -1.0, bool(self.x[0] > 1), False, {}


class Corridor(gym.Env):
    """Six cells. Each step costs 1, and only the last cell ends the episode."""

    observation_space, action_space = spaces.Discrete(6), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return 0, {}

    def step(self, action):
        self.cell = max(0, self.cell + action - 1)
        return self.cell, -1.0, self.cell == 5, False, {}


class Coasting(gym.Env):
    """A mass that is pushed towards the origin. With `speed`, the observation shows that too."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, speed=False):
        self.observation_space = spaces.Box(-50, 50, (1 + speed,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.uniform(-1, 1), 0])
        return self.observe(), {}

    def step(self, action):
        self.state[1] += 0.1 * action[0]
        self.state[0] += self.state[1]
        return self.observe(), -min(abs(self.state[0]), 3.0), False, False, {}

    def observe(self):
        return np.float32(self.state[: self.observation_space.shape[0]])


def uninstalled():
    raise gym.error.DependencyNotInstalled("a simulator")


gym.register("Uninstalled-v0", uninstalled)
gym.register("Corridor-v0", Corridor, max_episode_steps=40)
gym.register("Coasting-v0", Coasting, max_episode_steps=25)
gym.register("Counting-v0", Counting)
gym.register("Point-v0", Point, max_episode_steps=17)
gym.register("Cliff-v0", Cliff, max_episode_steps=30)


def near_corner(obs, action, next_obs):
    return -(next_obs - 0.7).abs().sum(-1)


def wrong_shape(obs, action, next_obs):
    return next_obs


def always(obs, action, next_obs):
    return torch.ones(len(obs), dtype=torch.bool)


class Constant:
    """A planner that takes none of the search budget."""

    def __init__(self, action_dim, level=0.5):
        self.action_dim, self.level = action_dim, level

    def init(self, batch):
        return torch.zeros(batch, 1)

    def __call__(self, objective, plan, rng, proposals):
        return torch.full((len(plan), self.action_dim), self.level), plan + 1, {}


class Whole(Constant):
    """Asks for the gradient at its action, as a user's first gradient planner would."""

    needs_gradients = True

    def __init__(self, action_dim, horizon, iterations):
        self.action_dim, self.horizon, self.iterations = action_dim, horizon, iterations

    def __call__(self, objective, plan, rng, proposals):
        actions = torch.zeros(len(plan), 1, self.horizon, self.action_dim, requires_grad=True)
        optimiser = torch.optim.SGD([actions], lr=0.5)
        for _ in range(4 * self.iterations):
            optimiser.zero_grad()
            returns = objective(actions)
            (-returns.sum()).backward()
            optimiser.step()
        return actions[:, 0, 0], plan, {"best_return": returns[:, 0]}


class Undeclared(Whole):
    needs_gradients = False


class Network(torch.nn.Module):
    """With everything that could break an exact resume: dropout, running statistics, and frozen and unused weights."""

    def __init__(self, n_in, n_out, width=16, dropout=0.1, extra=0):
        super().__init__()
        layers = [torch.nn.Linear(n_in, width), torch.nn.BatchNorm1d(width), torch.nn.SiLU(), torch.nn.Dropout(dropout)]
        self.layers = torch.nn.Sequential(*layers, torch.nn.LazyLinear(n_out + extra))
        self.gain, self.unused = torch.nn.Parameter(torch.ones(n_in), False), torch.nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.layers(x * self.gain)


class Doors(gym.Env):
    """One of four doors is locked, and it would pay the most. The next pays 1."""

    observation_space, action_space = spaces.Box(0, 1, (4,)), spaces.Discrete(4)

    def __init__(self, mask=None):
        self.mask = mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._look()

    def step(self, action):
        assert action != self.locked, "a masked action was sent"
        reward, (obs, info) = float(action == (self.locked + 1) % 4), self._look()
        return obs, reward, False, False, info | {"cost": 2.0 * reward}

    def _look(self):
        self.locked = self.np_random.integers(4)
        obs = np.eye(4, dtype=np.float32)[self.locked]
        return obs, {"action_mask": (obs == 0).astype(np.int8) if self.mask is None else self.mask}


class Reach(gym.Env):
    """A point is paid 0 within 0.1 of its goal, and -1 elsewhere."""

    observation_space = spaces.Dict({key: spaces.Box(-3, 3, (2,)) for key in ("achieved_goal", "desired_goal")})
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, ends=False):
        self.ends = ends

    def compute_reward(self, achieved, desired, info):
        return -(np.linalg.norm(achieved - desired, axis=-1) > 0.1).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        return {"achieved_goal": self.x, "desired_goal": self.goal}, {}

    def step(self, action):
        self.x = (self.x + 0.15 * action).clip(-3, 3)
        reward = self.compute_reward(self.x, self.goal, {})
        obs = {"achieved_goal": self.x, "desired_goal": self.goal}
        return obs, reward, self.ends and reward == 0, False, {"is_success": reward == 0}


gym.register("Doors-v0", Doors, max_episode_steps=10)
gym.register("Reach-v0", Reach, max_episode_steps=25)
