import numpy as np
import pytest
import toys
from gymnasium import spaces
from helpers import learn
from ovens import SPACES, control, fit, live, resting

import rlloop
from experiments.oven import under_pi


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(under_pi(), tmp_path_factory.mktemp("oven") / "run").run_dir


def test_a_setting_that_changes_nothing_changes_no_action(run):
    actions = []
    for changed in (False, True):
        controller, oven = rlloop.load(run), resting(75)
        for step in range(30):
            if changed and step == 8:
                controller.configure({"limits.high": [85]})
            oven.step(controller.act(oven._read(), oven.pipe[-1:]))
            actions.append(oven.pipe[-1])
    assert actions[:30] == actions[30:]


def test_a_new_limit_holds_and_is_saved_and_a_refused_one_changes_nothing(run):
    controller = rlloop.load(run)
    controller.configure({"limits.high": [70], "signals.bands": 0.1})
    for bad, words in (
        ({"planner.horizon": 3}, "configure takes"),
        ({"limits.low": [99]}, "lies above"),
        (["move_cost=-1"], "at least 0"),
    ):
        with pytest.raises(rlloop.UserError, match=words):
            controller.configure(bad)
    assert 68.5 < control(controller, [80] * 50)[0].max() < 70
    controller.save("kept")
    assert rlloop.load("kept").config["limits"]["high"] == [70]


@pytest.mark.parametrize("background", [False, True])
def test_a_loop_that_learns_takes_a_new_limit_and_keeps_it_after_a_restart(run, background):
    oven = resting(80)
    with rlloop.online(*SPACES, [f"resume={run}", "hydra.run.dir=live"], background) as agent:
        assert live(agent, oven, 60)[0][-1] > 79
        with pytest.raises(rlloop.UserError, match="lies above"):
            agent.configure({"limits.low": [99]})
        before = oven.pipe[-1]
        agent.configure({"move_cost": 0.2})
        assert abs(live(agent, oven, 1, tell=False)[1][0] - before) < 1
        agent.configure({"limits.high": [72]})
        heats = live(agent, oven, 90, tell=False)[0]
    assert heats[15:].max() < 72 and heats[-1] > 70 and agent.steps == 151
    with rlloop.online(*SPACES, ["hydra.run.dir=live"]) as agent:
        assert agent.config["limits"]["high"] == [72]


def test_known_dynamics_and_a_fused_search_take_it_too():
    line = spaces.Box(-1, 1, (1,))
    known = rlloop.mpc(lambda obs, action: action, toys.near_corner, line, line, {"planner.horizon": 2})
    known.configure({"limits.high": [0.2]})
    assert known.act([0]) == pytest.approx(0.19, abs=0.011)
    learned = learn("Point-v0", "run", "value=learned")
    before = learned.act([0.5, 0.5])
    learned.configure({"limits.move": 0.001})
    assert np.abs(learned.act([-0.5, -0.5]) - before).max() <= 0.001
    with pytest.raises(rlloop.UserError, match=r"signals\.bands is for"):
        learned.configure({"signals.bands": 1})
