"""Action masks and costs."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from helpers import TINY, call, learn, make_parts, refusal, scramble, training_state

import rlloop
from experiments import envs
from rlloop import export, train
from rlloop.deploy import __main__ as deploy
from rlloop.envs.info import Info
from rlloop.run import logs

DOORS = ["env=gym", "env.id=toys:Doors-v0", *TINY]


def first_door(obs):
    return 0


@pytest.mark.parametrize(
    "overrides",
    [
        "explore.noise=5",
        "value=none planner=mppi",
        "value=none planner=random num_envs=2",
        "move_cost=0.1 env.action_repeat=3",
        f"explore.policy={__name__}.first_door planner.horizon=0",
    ],
)
def test_no_masked_action_is_sent(overrides):
    """The env asserts it."""
    run = learn("Doors-v0", "run", "eval.episodes=2", *overrides.split()).run_dir
    last = logs.read(run)[-1]
    assert last["eval/length"] == 10 and last["eval/cost"] == 2 * last["eval/return"]


def test_the_critics_learn_the_mask_and_an_export_is_refused_unless_they_act_alone():
    controller = learn("Doors-v0", "run", "steps=300", "value.updates=4", "discount=0.5")
    alone, doors = rlloop.load("run", overrides=["planner.horizon=0"]), np.eye(4)
    assert [controller.act(obs, mask=1 - obs) for obs in doors] == [alone.act(obs) for obs in doors] == [1, 2, 3, 0]
    assert controller.predict(doors, mask=doors)[0].tolist() == [0, 1, 2, 3]
    assert "action masks" in refusal("run=run", "out=c", "format=c", module=deploy)


@pytest.mark.parametrize("mask", [([0, 1], [1, 0, 0]), [0, 1, 1, 0, 0], np.array([0, 1, 1, 0, 0], bool)], ids=str)
def test_a_mask_of_several_groups_holds_for_the_whole_plan(mask):
    controller = rlloop.Controller(scramble(make_parts(action_space=spaces.MultiDiscrete([2, 3]))))
    with pytest.warns(UserWarning, match="not measured"):
        assert controller.decide(np.zeros(3), mask=mask).plan.tolist() == [[1, 0]] * 4


@pytest.mark.parametrize(("mask", "cause"), [([0] * 4, "allows no action"), ([1, 1], "each of the 4"), ("a", "0 or")])
def test_a_bad_mask_is_refused(mask, cause):
    with pytest.raises(rlloop.UserError, match=f"action_mask.*{cause}"):
        learn(lambda: toys.Doors(mask), "run")
    with pytest.raises(rlloop.UserError, match="for discrete actions"):
        rlloop.Controller(make_parts()).act(np.zeros(3), mask=mask)


def test_masks_and_costs_survive_a_resume_an_export_and_an_import():
    call(train, *DOORS, "hydra.run.dir=whole")
    call(train, *DOORS, "steps=33", "hydra.run.dir=parts")
    call(train, "resume=parts", "steps=60")
    assert training_state("parts") == training_state("whole")
    call(export, "parts", "rows.npz")
    call(train, *DOORS, "steps=0", "dataset=rows.npz", "hydra.run.dir=again")
    call(export, "again", "again.npz")
    for rows in map(np.load, ("rows.npz", "again.npz")):
        assert (rows["costs"] == 2 * rows["rewards"]).all() and rows["costs"].any()
        assert (rows["next_action_masks"] == 1 - rows["next_observations"]).all()


def test_a_users_own_loop_records_them():
    env = toys.Doors()
    obs, info = env.reset(seed=0)
    with rlloop.online(env.observation_space, env.action_space, [*TINY, "hydra.run.dir=run"]) as agent:
        for _ in range(45):
            after, reward, *ends, info = env.step(action := agent.act(obs, mask=info["action_mask"]))
            agent.record(obs, action, reward, after, *ends, cost=info["cost"], next_mask=info["action_mask"])
            agent.update()
            obs = after
        call(export, "run", "rows.npz")  # of rows that no checkpoint holds
    rows = np.load("rows.npz")
    assert len(rows["costs"]) == 45 and (rows["costs"] == 2 * rows["rewards"]).all()
    assert (rows["next_action_masks"] == 1 - rows["next_observations"]).all()


def test_a_cost_limit_keeps_a_plan_out_of_a_hazard():
    settings = ["value=none", "steps=600", "explore.warmup=600", "model.updates=2", "model.hidden=[32,32]"]
    learn(lambda: gym.wrappers.TimeLimit(envs.Hazard(), 50), "run", *settings)
    costs = []
    for limit in ("null", 0):
        controller, env = rlloop.load("run", overrides=[f"limits.cost={limit}"]), envs.Hazard()
        obs, total = env.reset(seed=0)[0], 0
        for _ in range(25):
            obs, *_, info = env.step(controller.act(obs))
            total += info["cost"]
        costs.append(total)
    assert costs[0] >= 5 and costs[1] == 0
    assert controller._parts.cost(*(torch.zeros(1, 2),) * 3).item() == pytest.approx(1, abs=0.2)


def test_a_cost_limit_with_no_costs_is_refused():
    with pytest.raises(rlloop.UserError, match="no step has had one"):
        learn("Point-v0", "limited", "limits.cost=0")
    controller = learn("Point-v0", "run")
    assert not any("train/cost" in line for line in logs.read(Path("run")))
    with pytest.raises(rlloop.UserError, match="no step has had one"):
        controller.configure(["limits.cost=0"])
    with pytest.raises(rlloop.UserError, match="no step has had one"):
        rlloop.load("run", overrides=["limits.cost=0"]).act([0, 0])


def test_a_cost_that_is_no_number_is_left_out_and_one_that_is_not_finite_is_refused():
    actions = make_parts().actions
    with pytest.warns(UserWarning, match="not one number"):
        assert Info().after_step({"cost": {"fuel": 1}}, actions, False).cost is None
    with pytest.raises(rlloop.UserError, match="one finite number"):
        Info().after_step({"cost": np.nan}, actions, False)
