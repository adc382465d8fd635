"""Each seam, proved by putting something else behind it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
import yaml
from gymnasium import spaces
from helpers import POINT, ROOT, TINY, call, learn, make_parts, refusal, spawn, training_state

import rlloop
from rlloop import ReplayBuffer, evaluate, train
from rlloop.agent.agent import Agent
from rlloop.agent.explorer import Exploration, Explorer, Phase
from rlloop.agent.imagination import Imagination
from rlloop.agent.objective import ExpectedReturn
from rlloop.agent.rollout import ReferenceRollout
from rlloop.agent.search import Search
from rlloop.build import training
from rlloop.build.agent import Reference
from rlloop.data.roles import Roles
from rlloop.data.sampler import Uniform
from rlloop.envs.actions import make_actions
from rlloop.planners import CEM
from rlloop.problem.costs import UserReward
from rlloop.problem.problem import Problem
from rlloop.protocols import Model, Prediction
from rlloop.run import folder, logs
from rlloop.training.experience import Experience

HOPPER = ["env=hopper", "steps=4", "explore.warmup=2", "learn.every=2", "eval.episodes=0", "device=cpu"]


def test_it_trains_and_acts_with_the_fast_folder_deleted(tmp_path):
    shutil.copytree(ROOT / "rlloop", "site/rlloop", ignore=shutil.ignore_patterns("backends", "__pycache__"))
    shutil.copytree(ROOT / "configs", "site/configs")
    script = f"""
import sys, rlloop
for kind in ("true", "false"):
    run = rlloop.learn(None, [*{POINT}, "planner.offsets=" + kind, "eval.episodes=1"]).run_dir
    print(rlloop.__file__, rlloop.load(run).act([0, 0]).shape, "numba" in sys.modules)
    print((run / "summary.json").read_text())
"""
    result = spawn("-c", script, PYTHONPATH=f"{tmp_path}/site:{ROOT}/tests")
    assert result.stdout.count(f"{tmp_path}/site/rlloop/__init__.py (2,) False") == 2, result.stderr
    assert result.stdout.count('"backend": "torch"') == 2


class Delayed(Model):
    """x' = x + the action before last. Its state is ten times x, and then the action on its way."""

    members, history = 1, 2

    def initial(self, batch):
        return torch.zeros(batch, 1)

    def observe(self, carry, obs, previous_action, first):
        count = torch.where(first[:, None], 0, carry) + 1
        return count, torch.cat([10 * obs, torch.where(first[:, None], 0, previous_action)], 1)

    def from_past(self, obs, past):
        return torch.cat([10 * obs, past[:, 0, 1:].nan_to_num()], 1)

    def step(self, z, action, noise):
        return Prediction(torch.cat([z[..., :1] + 10 * z[..., 1:], action], -1), *[torch.zeros(z.shape[:2])] * 3)

    def output(self, z):
        return z[..., :1] / 10


def test_a_model_with_memory_and_a_state_of_its_own():
    model, actions = Delayed(), make_actions(spaces.Box(-1, 1, (1,)), torch.device("cpu"))
    problem, rollout = (
        Problem(Roles(1), (UserReward(lambda obs, action, after: -(after[:, 0] - 2.5).abs()),), learned_reward=False),
        ReferenceRollout(model, actions),
    )
    planner = CEM(action_dim=1, horizon=4, population=128, iterations=5)
    agent = Agent(
        Search(Imagination(model, actions, problem, *[rollout] * 3), ExpectedReturn(problem), planner, 4), Reference()
    )
    explorer, x, coming, seen = Explorer(agent, 1, 0, Exploration()), 0.0, 0.0, []
    for step in range(12):
        now = explorer.situation(np.float32([[x]]), np.array([step == 0]))
        explorer.commit(now, decision := explorer.choose(now, Phase(step < 2)))
        x, coming = x + coming, decision.action.item()
        seen.append(x)
    assert seen[-3:] == pytest.approx([2.5] * 3, abs=0.05) and explorer.state_dict()["carry"] == 12

    buffer = ReplayBuffer(1, 1, 1)
    buffer.add([1], [0.5], 0, [2], False)
    ((windows, _),) = Experience(model, actions, problem.real).windows(
        Uniform(buffer, history=2), torch.ones(1), 1, 1, torch.Generator()
    )
    assert [x.flatten().tolist() for x in (windows.states, windows.next_states, windows.rewards)] == [
        [10, 0],
        [20, 0.5],
        [-0.5],
    ]


def test_another_learner_of_the_value_saves_and_resumes(monkeypatch):
    class Cloning:
        def __init__(self, parts, experience, predictability):
            self.value, self.experience = parts.value, experience
            self.optimiser = parts.backend.optimiser(parts.value.actor, 0.0)
            self.tensors = self.optimiser.tensors

        def update(self, source, rng, steps, optimism=0.0):
            def loss(out, taken):
                return (out[:, :2] - taken).abs().sum(), (out[:, :2] - taken).abs().mean()

            for real, rates in self.experience.windows(source, torch.full((steps,), 0.01), 16, 1, rng):
                inputs = self.value.normalise(real.states[:, 0]).T
                figure = self.optimiser.step(loss, inputs, real.actions[:, 0].T, rate=rates[0])
            return {"value/cloning": float(figure)}

    monkeypatch.setattr(training, "_value_learner", Cloning)
    call(train, *POINT, "hydra.run.dir=whole")
    call(train, *POINT, "steps=30", "hydra.run.dir=parts")
    call(train, "resume=parts", "steps=60")
    assert training_state("whole") == training_state("parts") and logs.read(Path("whole"))[-1]["value/cloning"] > 0


@pytest.fixture
def conf():
    Path("conf/planner").mkdir(parents=True)
    Path("conf/planner/mine.yaml").write_text("_target_: toys.Constant\nlevel: 0.25\n")
    Path("conf/planner/wide.yaml").write_text("_target_: rlloop.planners.CEM\nmin_std: 0.5\n")


def test_swapping_the_planner_changes_nothing_else(conf):
    configs = []
    for i, swap in enumerate(["", "planner=gradient", "planner._target_=toys.Constant", "-cd conf planner=mine"]):
        call(train, *HOPPER, *swap.split(), f"hydra.run.dir={i}")
        config = folder.read_config(Path(str(i)))
        configs.append(
            config | {"planner": [config["planner"][key] for key in ("horizon", "population", "iterations")]}
        )
    assert all(config == configs[0] for config in configs) and configs[0]["value"]["learned"]


@pytest.mark.parametrize(
    ("overrides", "whole"),
    [
        (["planner._target_=toys.Constant", "+planner.level=0.25"], False),
        (["--config-dir", "conf", "planner=mine"], False),
        (["--config-dir=conf", "planner=mine", "value=learned"], False),
        (["--config-dir=conf", "planner=mine", "limits.move=2"], True),
    ],
)
def test_any_planner_gets_offsets_unless_actions_are_constrained_in_training_and_on_a_trained_run(
    overrides, whole, conf
):
    trained = rlloop.learn(None, [*HOPPER, *overrides])
    swapped = rlloop.load(rlloop.learn(None, HOPPER).run_dir, overrides=overrides)
    for controller in (trained, swapped, rlloop.load(trained.run_dir, trust=True)):
        actor = 0 if whole else controller._parts.value.act(torch.zeros(1, 11))[0].numpy()
        np.testing.assert_allclose(controller.act(np.zeros(11)), np.clip(0.25 + actor, -1, 1), atol=1e-6)
        assert whole or np.abs(actor).min() > 1e-5


def test_a_users_planner_is_evaluated_on_a_trained_run(conf):
    call(train, *POINT, "hydra.run.dir=run")
    returns = []
    for swap in ("planner._target_=toys.Constant planner.level=0.25", "--config-dir conf planner=mine"):
        call(evaluate, "run=run", "episodes=1", *swap.split())
        result = yaml.safe_load(Path("run/evaluation/result.json").read_text())
        returns.append((result["planner"], result["returns"]))
    assert returns[0] == returns[1] and returns[0][0] == "toys.Constant"
    assert rlloop.load("run", overrides={"--config-dir": "conf", "planner": "wide"}).config["planner"]["min_std"] == 0.5


@pytest.mark.parametrize("planner", ["planner=gradient", "planner._target_=toys.Whole"])
@pytest.mark.parametrize("value", ["value=none", "planner.offsets=false", "value=learned"])
def test_gradient_planners_train_and_resume_exactly(planner, value):
    call(train, *POINT, planner, value, "steps=40", "eval.episodes=2", "hydra.run.dir=whole")
    call(train, *POINT, planner, value, "steps=33", "hydra.run.dir=parts")
    call(train, "resume=parts", "steps=40")
    assert training_state("whole") == training_state("parts")


def test_a_users_gradient_planner_steers_a_loaded_run(tmp_path):
    learn("Point-v0", tmp_path, "steps=200", "model.updates=4", "model.hidden=[32,32]", "terminal_reward=-100")
    for value in ("value=learned", "value=none"):
        with torch.inference_mode():
            action = rlloop.load(tmp_path, overrides=["planner._target_=toys.Whole", value]).act([0.8, -0.8])
        assert action[0] < -0.5 and action[1] > 0.5
    with pytest.raises(rlloop.UserError, match="needs_gradients = True"):
        rlloop.load(tmp_path, overrides=["planner._target_=toys.Undeclared"])
    with pytest.raises(rlloop.UserError, match="give none"):
        rlloop.load(tmp_path, overrides=["planner=gradient", "value=none", "reward=toys.always"])


def test_the_gradient_planner_takes_discrete_actions():
    call(train, "env=cartpole", *TINY, "planner=gradient", "hydra.run.dir=run")
    assert rlloop.load("run").act(np.zeros(4)) in (0, 1)


class Squeezed(toys.Constant):
    def __call__(self, objective, plan, rng, proposals):
        return torch.zeros(self.action_dim), plan, {}


def test_a_planners_action_of_the_wrong_shape_is_refused():
    assert "it must be (1, 2)" in refusal(*POINT, "planner._target_=test_seams.Squeezed")


def test_a_users_function_may_work_in_place():
    def reward(obs, action, next_obs):
        return next_obs.zero_()[:, 0] + obs.zero_()[:, 0]

    parts = make_parts("reward=toys.near_corner")
    parts.agent.imagination.problem.costs[0].function.function = reward
    assert (parts.agent.imagination.unroll(torch.ones(1, 3), torch.zeros(1, 1, 2, 2), None).states == 1).all()


def test_a_users_function_may_be_a_network(monkeypatch, tmp_path):
    judge = torch.nn.Linear(2, 1)
    monkeypatch.setattr(toys, "judged", lambda obs, action, next_obs: judge(next_obs), raising=False)
    controller = learn("Point-v0", tmp_path, "reward=toys.judged", "planner=gradient")
    future = controller.imagine([0, 0], [[0, 0]])
    np.testing.assert_allclose(future.rewards, judge(torch.tensor(future.observations)).detach()[..., 0], atol=1e-6)
