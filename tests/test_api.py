"""`learn` from a notebook, and what belongs to the user: their objects and their process."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import gymnasium as gym
import hydra
import numpy as np
import pytest
import torch
import toys
import yaml
from helpers import POINT, call, learn, spawn, stored, training_state
from hydra import version
from hydra.core.global_hydra import GlobalHydra

import rlloop
from rlloop import evaluate, train
from rlloop.config.composition import compose
from rlloop.config.overrides import listed
from rlloop.run import logs


class Rig(toys.Point):
    """Records its episodes as [seed, steps]. They end after 17 steps, and no sooner."""

    def __init__(self):
        super().__init__()
        self.episodes, self.closed = [], False

    def reset(self, *, seed=None, options=None):
        self.episodes.append([seed, 0])
        return super().reset(seed=seed)

    def step(self, action):
        assert not self.closed
        self.episodes[-1][1] += 1
        return *super().step(action)[:2], False, self.episodes[-1][1] == 17, {}

    def close(self):
        self.closed = True


class Exclusive(Rig):
    open = 0

    def __init__(self):
        if Exclusive.open:
            raise OSError("the port is busy")
        Exclusive.open += 1
        super().__init__()

    def close(self):
        Exclusive.open -= 1


gym.register("Exclusive-v0", Exclusive)
EVALUATED = ["eval.episodes=2", "eval.every=20"]


def evaluations(run):
    return {line["step"]: line["eval/return"] for line in logs.read(Path(run)) if "eval/return" in line}


@pytest.mark.parametrize("give", [lambda rig: rig, lambda rig: lambda: rig, lambda rig: lambda: gym.Wrapper(rig)])
def test_one_env_object_is_evaluated_between_its_episodes(give):
    rig = Rig()
    learn(give(rig), "run", *EVALUATED)
    kinds = [("eval" if seed in (1000, 1001) else "train", steps) for seed, steps in rig.episodes]
    whole, trial = [("train", 17)], [("eval", 17)] * 2
    assert kinds == whole * 2 + trial + whole + trial + [("train", 9)] + trial
    assert list(evaluations("run")) == [34, 51, 60] and not rig.closed and "autoreset_mode" not in Rig.metadata
    learn(Rig, "apart", *EVALUATED)
    rows = [stored(run) for run in ("run", "apart")]
    assert rows[0]["next_states"].equal(rows[1]["next_states"]) and rows[0]["truncated"][-1]


def test_a_resume_sends_an_env_object_no_old_action():
    learn(Rig(), "run", "steps=25")
    learn(rig := Rig(), "run", "steps=30")
    assert [steps for _, steps in rig.episodes] == [5]
    assert stored("run")["truncated"][24]


def test_an_env_that_can_be_open_only_once():
    with pytest.warns(UserWarning, match="between its training episodes.*port is busy"):
        learn("Exclusive-v0", "run", *EVALUATED)
    call(evaluate, "run=run", "episodes=2")
    assert yaml.safe_load(Path("run/evaluation/result.json").read_text())["mean_return"] == evaluations("run")[60]
    for env in (Exclusive, Rig()):
        with pytest.raises(rlloop.UserError, match="num_envs=2 needs more copies"):
            learn(env, "other", "num_envs=2")
    assert not Exclusive.open


class Centred(gym.RewardWrapper):
    mean = 0.0

    def reward(self, reward):
        self.mean += 0.1 * (reward - self.mean)
        return reward - self.mean


@pytest.mark.parametrize("wrapper", [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward, Centred])
def test_a_wrapper_that_keeps_statistics_is_refused(wrapper):
    with pytest.raises(rlloop.UserError, match=f"{wrapper.__name__} keeps statistics"):
        learn(lambda: wrapper(gym.make("Point-v0")), "run", "steps=5", "eval.episodes=1")


@pytest.mark.filterwarnings("error")
def test_unseeded_noise_and_bookkeeping_are_not_statistics():
    def make():
        env = gym.wrappers.RecordEpisodeStatistics(gym.make("Point-v0"))
        return gym.wrappers.TransformReward(env, lambda reward: reward + np.random.default_rng().random())

    assert learn(make, "run", "steps=5", "eval.episodes=1").run_dir.exists()


def test_the_callback_gets_each_logged_line_and_can_stop_the_run():
    lines = []
    learn("Point-v0", "whole", callback=lambda step, metrics: lines.append({"step": step} | metrics))
    assert lines == [{k: v for k, v in line.items() if k != "time"} for line in logs.read(Path("whole"))]
    learn("Point-v0", "parts", callback=lambda step, metrics: np.int64(step) < 30)
    summary = yaml.safe_load(Path("parts/summary.json").read_text())
    assert (summary["steps"], summary["finished"]) == (30, False)
    with pytest.raises(ZeroDivisionError):
        learn("Point-v0", "parts", callback=lambda step, metrics: 1 / (step - 40))
    assert training_state("parts")["/training/collector/steps"] == 40
    learn("Point-v0", "parts")
    assert training_state("whole") == training_state("parts")
    assert [line["step"] for line in logs.read(Path("parts"))] == [line["step"] for line in lines]


@pytest.mark.parametrize(
    "text", ["a,b (c)", "null", "1e3", 'it\'s "x"', "año", ".\\outputs\\run\\", "[1]", " ", "a\\'b"]
)
def test_text_in_a_dict_and_in_a_path_stays_text(text):
    assert compose(listed({"env": "gym", "env.kwargs": {"name": text}}))[0]["env"]["kwargs"] == {"name": text}
    assert text in ("null", "[1]") or compose([f"resume={text}"])[0]["resume"] == text


def test_overrides_as_a_dict_and_the_controllers_config(tmp_path):
    wrappers = [{"_target_": gym.wrappers.TimeLimit, "max_episode_steps": np.int64(4)}]
    given = {"steps": 1e1, "model": {"hidden": (8, 8), "sample_noise": False}, "planner": "mppi", "planner.std": 1e-5}
    given |= {"env.wrappers": wrappers, "reward": toys.near_corner, "eval.max_steps": None, "hydra.run.dir": tmp_path}
    before = copy.deepcopy(given)
    controller = rlloop.learn("Point-v0", given)
    config = controller.config
    assert given == before and config == yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert (config["model"]["hidden"], config["planner"]["std"], config["reward"]) == ([8, 8], 1e-5, "toys.near_corner")
    config["model"]["hidden"].clear()
    assert controller.config["model"]["hidden"] == [8, 8]
    for bad, words in [
        ({"stpes": 1}, "did you mean steps"),
        ({"seed": object()}, "must be a number"),
        ([5], "is text"),
    ]:
        with pytest.raises(rlloop.UserError, match=words):
            rlloop.learn("Point-v0", bad)


def test_the_printed_settings_are_plain(capsys):
    call(train, "env=gym", "--cfg", "job")
    text = capsys.readouterr().out
    assert "oc.select" not in text and yaml.safe_load(text)["planner"]["horizon"] == "auto"
    for flags in ("--help", "--hydra-help", "--info defaults", "--cfg job --resolve -p buffer"):
        call(train, *flags.split())
        assert capsys.readouterr().out


def test_threads_get_the_serial_actions_and_leave_the_warnings_alone():
    controller, filters = learn("Point-v0", "run"), list(warnings.filters)
    observations = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    serial = [controller.predict(obs)[0] for obs in observations]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(lambda obs: controller.predict(obs)[0], observations)), serial)
        loaded = list(pool.map(lambda _: rlloop.load("run", overrides=["planner.horizon=4"]), range(12)))
    loaded.append(pickle.loads(pickle.dumps(controller)))
    assert warnings.filters == filters and all((one.predict(observations[0])[0] == serial[0]).all() for one in loaded)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_hosts_hydra_is_left_as_it_was():
    with hydra.initialize(None, version_base="1.1"):
        host, app = GlobalHydra.instance(), GlobalHydra.instance().hydra
        learn("Point-v0", "run", "steps=5")
        assert GlobalHydra.instance() is host and host.hydra is app and str(version.getbase()) == "1.1"


def test_an_unset_hydra_stays_unset():
    script = "import rlloop; from hydra.version import getbase as v; a = v(); rlloop.api.compose([]); assert v() is a"
    assert spawn("-c", script).returncode == 0


@pytest.mark.parametrize(
    "choice", ["planner.offsets=false", "value=learned", "backend=torch planner=gradient", "planner=mppi"]
)
def test_no_torch_setting_of_the_hosts_is_relied_on_or_changed(choice):
    settings = [*POINT, *choice.split(), "eval.episodes=1"]
    expected = rlloop.learn(None, [*settings, "hydra.run.dir=plain"]).act([0.5, 0.5])
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.float32)
        torch.set_default_dtype(torch.float64)
        for context in (torch.inference_mode(), torch.autocast("cpu"), torch.device("meta")):
            stack.enter_context(context)
        states = torch.get_rng_state(), np.random.get_state()[1].copy()
        rlloop.learn(None, [*settings, "hydra.run.dir=odd"])
        assert np.array_equal(rlloop.load("odd").act([0.5, 0.5]), expected)
        assert torch.get_rng_state().equal(states[0]) and (np.random.get_state()[1] == states[1]).all()
        assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled("cpu") and torch.empty(0).is_meta
    assert training_state("odd") == training_state("plain")
