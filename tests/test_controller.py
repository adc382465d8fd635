import gymnasium as gym
import hydra
import numpy as np
import pytest
import toys
from helpers import learn
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import rlloop
from rlloop.agent.agent import Situation
from rlloop.config.defaults import CONFIG_DIR
from rlloop.run import checkpoint

PLANNERS = ["cem", "icem", "mppi", "random"]
START = np.array([0.8, -0.5], np.float32)
ENOUGH = ["steps=200", "model.updates=4", "model.hidden=[32,32]", "planner.population=64"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    # Every step costs, so without a terminal reward, leaving the field would be a way to stop paying.
    return learn("Point-v0", tmp_path_factory.mktemp("run"), *ENOUGH, "terminal_reward=-100").run_dir


def end_of_episode(controller, env_id="Point-v0"):
    env, steps, over = gym.make(env_id), 0, False
    obs, _ = env.reset(seed=1)
    controller.reset()
    while not over:
        obs, _, terminated, truncated, _ = env.step(controller.act(obs))
        steps, over = steps + 1, terminated or truncated
    return obs, steps


@pytest.mark.parametrize("planner", [*PLANNERS, "gradient"])
def test_any_planner_solves_the_task_with_the_saved_budget(run, planner):
    controller = rlloop.load(run, overrides=[f"planner={planner}"])
    config = controller._parts.config.planner
    assert (config.name, config.horizon, config.population) == (planner, 4, 64)
    assert np.abs(end_of_episode(controller)[0]).max() < 0.15


def test_a_new_goal_needs_no_new_data(run):
    with pytest.warns(UserWarning, match="another reward"):
        controller = rlloop.load(run, overrides=["reward=toys.near_corner"])
    assert controller._parts.backend.name == "fused"
    np.testing.assert_allclose(end_of_episode(controller)[0], 0.7, atol=0.1)


def test_saved_code_is_imported_only_on_trust(run):
    controller = rlloop.load(run, overrides=["termination=toys.always", "value=none"])
    assert controller.imagine(START, np.zeros((2, 2))).terminated.all()
    controller.save("kept")
    with pytest.raises(rlloop.UserError, match="trust=True"):
        rlloop.load("kept")
    assert np.array_equal(rlloop.load("kept", trust=True).act(START), controller.act(START))
    assert not rlloop.load("kept", overrides=["termination=null"]).imagine(START, np.zeros((2, 2))).terminated.any()


@pytest.mark.parametrize("target", ["toys.Constant", "rlloop.support.machine.os.getcwd"])
def test_only_the_built_in_planners_need_no_trust(run, tmp_path, target):
    contents = checkpoint.read(run)
    contents["config"]["planner"]["_target_"] = target
    checkpoint.write(tmp_path, contents)
    with pytest.raises(rlloop.UserError, match="trust=True"):
        rlloop.load(tmp_path, overrides=["planner.horizon=3"])


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.members=3", "cannot change"),
        ("env=pendulum", "cannot change"),
        ("planner.temperature=1", "unknown key planner.temperature"),
        ("reward=toys.wrong_shape", r"wrong_shape returned shape \(\d+, 2\): it must be \(\d+,\)"),
        ("reward=toys.absent", "has no absent"),
    ],
)
def test_refused_at_load(run, override, words):
    with pytest.raises(rlloop.UserError, match=words):
        rlloop.load(run, overrides=[override, "value=none"])


def test_imagine_follows_the_env(run):
    controller = rlloop.load(run)
    future = controller.imagine(START, [[-1, 0.5]] * 3)
    expected = START + 0.2 * np.outer([1, 2, 3], [-1, 0.5])
    assert future.terminated.shape == (2, 3) and not future.terminated.any()
    np.testing.assert_allclose(future.observations, [expected] * 2, atol=0.05)
    np.testing.assert_allclose(future.rewards, [-np.abs(expected).sum(1)] * 2, atol=0.15)
    for obs, actions in [
        ([0, 0, 0], [[0, 0]]),
        ([0, np.nan], [[0, 0]]),
        (START, [[0, 2]]),
        (START, [0, 0, 0]),
        (START, [[0, 0], [0]]),
    ]:
        with pytest.raises(rlloop.UserError):
            controller.imagine(obs, actions)


@pytest.mark.parametrize("envs", [1, 3])
def test_stable_baselines_evaluates_it(run, envs):
    assert evaluate_policy(rlloop.load(run), make_vec_env("Point-v0", envs, seed=0), 6)[0] > -3


@pytest.mark.parametrize("planner", PLANNERS)
def test_a_reset_clears_one_envs_warm_start(run, planner):
    # With noise, each decision would have another best plan, and the warm start could lose by chance.
    agent = rlloop.load(run, overrides=[f"planner={planner}", "planner.horizon=1", "model.sample_noise=false"])._agent
    obs, fresh = np.stack([START, -START]) / 8, agent.start(2)
    warm = fresh
    for seed in range(2, 200):  # until no single search is likely to beat it
        warm = agent.act(Situation(obs, np.zeros(2, bool), warm), seed)
    mixed, cold, kept = (
        agent.act(Situation(obs, np.array(first), plan), 1).plan
        for first, plan in [([True, False], warm), ([False, False], fresh), ([False, False], warm)]
    )
    assert mixed[0].equal(cold[0]) and mixed[1].equal(kept[1]) and not (kept == cold).flatten(1).all(1).any()


def test_predict_holds_a_repeated_action(tmp_path):
    controller = learn("Point-v0", tmp_path, "env.action_repeat=2")
    first, state = controller.predict(START)
    held, state = controller.predict(-START, state)
    assert controller.action_repeat == 2 and np.array_equal(first, held)
    assert not np.array_equal(first, controller.predict(-START, state)[0])


def test_saving_never_overwrites_a_run(run):
    with pytest.raises(rlloop.UserError, match="never overwritten"):
        rlloop.load(run).save(run)


def test_no_finite_return_gives_no_action():
    controller = rlloop.mpc(
        lambda s, a: s * np.nan, toys.near_corner, toys.Point.observation_space, toys.Point.action_space
    )
    with pytest.raises(rlloop.UserError, match="finite imagined return"):
        controller.act(START)


def test_ending_early_is_optimal_until_it_costs(tmp_path):
    learn("Cliff-v0", tmp_path, *ENOUGH, "value=none", "explore.warmup=150", "planner.horizon=8")
    assert end_of_episode(rlloop.load(tmp_path), "Cliff-v0")[1] <= 6
    assert end_of_episode(rlloop.load(tmp_path, overrides=["terminal_reward=-100"]), "Cliff-v0")[1] == 30


def test_learn_runs_inside_another_hydra_app_and_twice():
    with hydra.initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
        runs = [rlloop.learn("Point-v0", ["steps=5", "eval.episodes=0"]).run_dir for _ in range(2)]
        assert hydra.compose("config").seed == 0
    assert runs[0] != runs[1] and all((run / "summary.json").exists() for run in runs)


@pytest.mark.parametrize("planner", PLANNERS)
@pytest.mark.parametrize("preset", sorted(p.stem for p in (CONFIG_DIR / "env").iterdir() if p.stem != "gym"))
def test_every_preset_composes_with_every_planner(preset, planner, tmp_path):
    overrides = [f"env={preset}", "steps=4", "explore.warmup=2", "learn.every=2", "eval.episodes=0", "device=cpu"]
    trained = rlloop.learn(None, [*overrides, f"planner={planner}", f"hydra.run.dir={tmp_path}"])
    swapped = rlloop.load(tmp_path, overrides=["planner=mppi" if planner == "cem" else "planner=cem"])
    for controller in (trained, swapped):
        assert controller._parts.config.planner.horizon == checkpoint.read(tmp_path)["config"]["planner"]["horizon"]
        assert controller.action_space.contains(controller.act(controller.observation_space.sample()))


def test_predict_plans_for_a_large_batch_in_parts(tmp_path, monkeypatch):
    controller, sizes = learn("Point-v0", tmp_path, "steps=600", "value=none", "model.updates=8"), []
    act = controller._agent.act
    monkeypatch.setattr(controller._agent, "act", lambda now, *rest: sizes.append(len(now.obs)) or act(now, *rest))
    obs = np.random.default_rng(0).choice([-0.8, 0.8], (150, 2))
    assert (controller.predict(obs)[0] * obs < 0).mean() > 0.9 and sizes == [64, 64, 22]
