"""No default harms a plant."""

import json
import warnings
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toys
from helpers import POINT, TINY, call, refusal, stored
from ovens import SPACES, control, fit, live, resting

import rlloop
from experiments.oven import Oven, under_pi
from rlloop import UserError, evaluate, train
from rlloop.deploy import __main__ as deploy

RIG = ["hydra.run.dir=rig", "signals.setpoints=[1]", "device=cpu"]


@pytest.mark.parametrize(("start", "target"), [(60, 70), (82, 75)])
def test_a_warm_up_with_limits_starts_where_the_actuator_stands_and_keeps_them(start, target):
    with rlloop.online(*SPACES, [*RIG, "limits.high=[85]", "seed=3"]) as agent:
        assert not agent.decide([start, target], [start - 20]).feasible  # it has no model to say so by
        heats, actions = live(agent, resting(target, start=start), 450)
    assert (
        np.abs(actions[:20] - (start - 20)).max() < 1 and heats.max() < 85 and np.abs(heats[400:] - target).mean() < 1
    )


def test_only_a_reset_frees_the_first_move():
    oven, settings = resting(), [*RIG, *TINY, "limits.move=2"]
    agent = rlloop.online(*SPACES, settings)
    moves = [live(agent, oven, 25)[1]]
    agent._files.close()  # as a kill would: the last rows are in no checkpoint
    for background in (True, False, False):
        with rlloop.online(*SPACES, settings, background) as agent:
            for end in ({}, {"truncated": True}, {"terminated": True}):
                moves.append(agent.act([60, 90]))
                agent.record([60, 90], moves[-1], -1.0, [60, 90], **end)
    assert np.abs(np.diff(np.concatenate(moves))).max() <= 2
    with rlloop.online(*SPACES, settings) as agent:
        agent.reset()
        assert np.isnan(agent._behaviour.explorer.last.action).all()


def test_a_controller_from_a_short_log_goes_on_controlling_and_its_limit_can_be_tightened():
    fit(under_pi(160), "run")
    with rlloop.online(*SPACES, ["resume=run", "hydra.run.dir=rig"]) as agent:
        assert np.abs(live(agent, resting(), 38)[0][20:] - 70).max() < 1.5
    with rlloop.online(*SPACES, ["hydra.run.dir=rig", "limits.high=[75]"]) as agent:
        assert 72 < live(agent, resting(80), 60)[0].max() < 75
    with rlloop.online(*SPACES, ["hydra.run.dir=rig"]) as agent:
        assert agent.config["limits"]["high"] == [75]
    with pytest.raises(UserError, match="different run: seed"):
        rlloop.online(*SPACES, ["resume=run", "hydra.run.dir=other", "seed=5"])
    assert not Path("other").exists()


def test_the_same_folder_with_a_limit_left_out_is_refused_and_never_drops_it():
    call(train, *POINT, "limits.move=0.1", "hydra.run.dir=run")
    assert "limits.move is [0.1] there" in refusal(*POINT, "hydra.run.dir=run")


@pytest.mark.parametrize("setting", ["signals.setpoints=[1]", "limits.high=[85]", "limits.move=2"])
def test_a_run_that_has_not_learned_does_not_act(setting):
    call(train, *POINT, setting, "steps=12", "eval.episodes=1", "hydra.run.dir=run")
    rlloop.load("run").save("kept")
    for folder in ("run", "kept"):
        for member in ("act", "decide", "predict"):
            with pytest.raises(UserError, match="has not learned"):
                getattr(rlloop.load(folder), member)([0, 0])
    assert "has not learned" in refusal("run=run", "out=c", "format=c", module=deploy)
    assert "has not learned" in refusal("run=run", module=evaluate)
    assert json.loads(Path("run/summary.json").read_text())["eval_return"] is None
    assert rlloop.learn(None, ["resume=run", "steps=40"]).act([0, 0]).shape == (2,)


def test_a_log_of_the_wrong_tag_gives_a_model_and_no_controller():
    rows = under_pi()
    rows[:, 1] = 70 + np.random.default_rng(0).normal(0, 0.3, len(rows)).cumsum()
    with pytest.raises(UserError, match="PV") as error:
        fit(rows, "run")
    report = json.loads(Path("run/fit.json").read_text())
    assert report["verdict"] == "refused" and report["reason"] in str(error.value)
    assert report["reason"] in refusal("run=run", "out=c", "format=c", module=deploy)
    assert rlloop.load("run").imagine([70, 70], [[50]], ([[70, 70]], [[50]])).observations.shape == (4, 1, 2)
    with pytest.raises(UserError, match="PV"):
        rlloop.load("run").act([70, 70])


def test_after_a_poor_log_a_loop_gathers_what_is_missing():
    with pytest.raises(UserError, match="does not show what OP does to PV"):
        fit(under_pi(600, Oven((60, 60))), "run")
    with rlloop.online(*SPACES, ["resume=run", "hydra.run.dir=rig"]) as agent:
        heats, actions = live(agent, resting(), 420)
    assert np.abs(actions[:20] - 40).max() < 1 and heats.max() < 85
    assert abs(control(rlloop.load("rig"), [75] * 60)[0][-1] - 75) < 1


class Rig(toys.Point):
    """No reset puts it back. With `homed`, it seems so, until the third step."""

    sent = []  # noqa: RUF012

    def __init__(self, homed=False):
        self.homed, self.rng, self.count = homed, np.random.default_rng(), 0

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.float32(self.rng.normal(size=2) * (not self.homed)), {}

    def step(self, action):
        self.sent.append(action)
        self.count += 1
        return np.float32(self.rng.normal(size=2) * (self.count >= 3)), 0.0, False, False, {}


gym.register("Rig-v0", Rig)


@pytest.mark.parametrize(("homed", "replayed"), [(False, 0), (True, 3)])
def test_a_resume_sends_old_actions_only_while_the_env_repeats(homed, replayed):
    call(train, *TINY, "env.id=Rig-v0", f"+env.kwargs.homed={homed}", "steps=15", "hydra.run.dir=run")
    Rig.sent.clear()
    with pytest.warns(UserWarning, match="did not replay exactly"):
        call(train, "resume=run", "steps=16")
    assert len(Rig.sent) == replayed + 1 and stored("run")["truncated"][14]


def test_a_poor_logs_model_does_not_act_for_a_reward_given_later():
    with warnings.catch_warnings(action="ignore"):
        fit(under_pi(600, Oven((60, 60))), "run", "signals.setpoints=[]")
    assert json.loads(Path("run/fit.json").read_text())["verdict"] == "ready"
    with pytest.raises(UserError, match="does not show what OP does"):
        rlloop.load("run", overrides=["reward=toys.near_corner"]).act([60])


@pytest.mark.parametrize("targets", [(60, 60), (50, 90)])
def test_in_another_controllers_shadow_only_telling_steps_end_the_warm_up(targets):
    rows = under_pi(301, Oven(targets))
    with rlloop.online(*SPACES, [*RIG, "model.updates=0.2"]) as agent:
        for row, after in pairwise(rows):
            agent.record(row[1:3], row[3:], -abs(after[1] - row[2]), after[1:3])
            agent.update()
    if targets[0] < targets[1]:
        assert rlloop.load("rig").act([60, 80], [40]) > 45
    else:
        assert "do not show what the actions do" in refusal("run=rig", "out=c", "format=c", module=deploy)
