"""Control from images and grids."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from helpers import TINY, call, learn, refusal, training_state

import rlloop
from rlloop import UserError, evaluate, export
from rlloop.data import append_log, frames
from rlloop.data.storage import logged_arrays, stored_buffer
from rlloop.deploy import __main__ as deploy
from rlloop.envs.columns import Columns
from rlloop.envs.pictures import picture_of, pictured, rendered
from rlloop.envs.spaces import describe, flatten, rebuild
from rlloop.models.encoder import Encoder
from rlloop.run import checkpoint, logs
from rlloop.training import encoder_loss, value_expansion
from rlloop.training.predictability import Predictability

SPACES = {
    "last": spaces.Box(0, 255, (18, 18, 3), np.uint8),
    "first": spaces.Box(0, 255, (3, 18, 18), np.uint8),
    "grey": spaces.Box(0, 255, (18, 18), np.uint8),
    "large": spaces.Box(0, 255, (54, 90, 1), np.uint8),
    "floats": spaces.Box(0, 1, (36, 36)),
    "grid": spaces.Box(0, 1, (9, 9, 2), bool),
    "bits": spaces.MultiBinary((2, 9, 9)),
}


class Bar(gym.Env):
    """A bright band, which is paid for moving to the middle of nine places."""

    action_space = spaces.Discrete(3)

    def __init__(self, kind="last", beside=False):
        self._space, self._beside = SPACES[kind], beside
        self._picture = picture_of(pictured(self._space, 128))
        self.observation_space = spaces.Dict(image=self._space, place=spaces.Box(0, 8, (1,))) if beside else self._space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place = int(self.np_random.integers(9))
        return self._obs(), {}

    def step(self, action):
        self._place = int(np.clip(self._place + action - 1, 0, 8))
        return self._obs(), -abs(self._place - 4.0), False, False, {}

    def _obs(self):
        image = np.zeros(self._space.shape, self._space.dtype)
        rows = np.moveaxis(image, self._picture.axis, 0)
        rows[self._place * len(rows) // 9 :][: len(rows) // 9] = self._picture.high
        return {"image": image, "place": np.float32([self._place])} if self._beside else image


class SmoothBar(Bar):
    action_space = spaces.Box(0, 2, (1,))

    def step(self, action):
        return super().step(round(float(action[0])))


gym.register("SmoothBar-v0", SmoothBar, max_episode_steps=8)
gym.register("Bar-v0", Bar, max_episode_steps=8)
BAR, QUICK = "test_pictures:Bar-v0", ("steps=40", "model.updates=0.1")


def go_low(obs, action, next_obs):
    assert obs.shape[1] == 1
    return -next_obs[:, 0]


def first_cell(obs, action, next_obs):
    assert obs.shape[1] == 162
    return next_obs[:, 0]


def logged(run):
    return logged_arrays(stored_buffer(Path(run), checkpoint.read(Path(run))))


@pytest.mark.parametrize(
    ("shape", "kept", "channels"),
    [
        ((84, 84, 3), (42, 42, 3), 3),
        ((3, 64, 64), (3, 32, 32), 3),
        ((400, 600, 3), (31, 47, 3), 3),
        ((4, 84, 84, 1), (4, 42, 42, 1), 4),
        ((10, 10, 10), (10, 10, 10), 10),
        ((8, 8, 12), (8, 8, 12), 12),
        ((12, 8, 8), (12, 8, 8), 12),
    ],
)
def test_channels_are_found_and_large_frames_shrink(shape, kept, channels):
    space = spaces.Box(0, 255, shape, np.uint8)
    picture = picture_of(marked := pictured(space, 48))
    assert (picture.kept, picture.channels) == (kept, channels)
    assert marked == space == rebuild(describe(marked)) and picture_of(space) is None


def test_shrinking_takes_the_mean_of_each_area_and_channels_stay_apart():
    frame = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    wanted = frame.reshape(8, 2, 8, 2, 3).mean((1, 3))
    for axes in ((0, 1, 2), (2, 0, 1)):
        space = pictured(spaces.Box(0, 255, frame.transpose(axes).shape, np.uint8), 8)
        planes = picture_of(space).planes(torch.from_numpy(flatten(space, frame.transpose(axes))))
        np.testing.assert_allclose(planes[0], wanted.transpose(2, 0, 1), atol=0.501)
    np.testing.assert_allclose(rendered(frame, 8), wanted, atol=0.501)


@pytest.mark.parametrize("kind", SPACES)
def test_every_kind_of_picture_trains_loads_and_predicts(kind):
    trained, env = learn(BAR, "run", f"+env.kwargs.kind={kind}", *QUICK), Bar(kind)
    loaded, batch = rlloop.load("run"), np.array([env.reset(seed=seed)[0] for seed in range(3)])
    assert loaded.observation_space == env.observation_space and loaded.config["model"]["resolution"] == 48
    assert json.loads(Path("run/summary.json").read_text())["backend"] == "fused"
    assert loaded.predict(batch)[0].tolist() == trained.predict(batch)[0].tolist()
    size = picture_of(loaded.observation_space).size
    assert loaded.imagine(batch[0], [0, 1], past=(batch[1:], [1, 1])).observations.shape == (2, 2, size)


def test_it_learns_from_frames_alone_and_imagines_the_next():
    settings = ["device=cpu", "steps=300", "explore.warmup=200", "eval.episodes=0", "hydra.run.dir=run"]
    controller, env = rlloop.learn(BAR, [*settings, "+env.kwargs.kind=grid"]), Bar("grid")
    for seed in range(6):
        obs = env.reset(seed=seed)[0]
        controller.reset()
        for _ in range(6):
            before, action = obs, controller.act(obs)
            obs, reward, *_ = env.step(action)
        assert reward == 0
    imagined = controller.imagine(obs, [2], past=([before], [action])).observations.mean(0)[0]
    assert np.array_equal(imagined > 0.5, env.step(2)[0].ravel())


def test_a_resume_is_exact_though_the_ring_and_the_tags_have_wrapped(monkeypatch):
    monkeypatch.setattr(frames, "TAGS", 64)
    monkeypatch.setattr(append_log, "_FILE_BYTES", 8000)
    settings = ("buffer.capacity=30", "num_envs=2", "+env.kwargs.beside=true", "model.updates=0.1")
    learn(BAR, "whole", *settings, "steps=130")
    for steps in (46, 94, 130):
        learn(BAR, "broken", *settings, f"steps={steps}")
    assert training_state("whole") == training_state("broken")
    rows = logged("broken")["observations"]
    assert np.array_equal(rows[:, :-1].argmax(1), rows[:, -1] * 2 * 18 * 3)
    assert not Path("broken/frames/000000000000.bin").exists()


def test_each_frame_is_stored_once_as_bytes():
    learn(BAR, "run", *QUICK)
    assert sum(file.stat().st_size for file in Path("run").glob("*/*.bin")) < (40 + 5) * (18 * 18 * 3 + 40)


@pytest.mark.parametrize(("kind", "beside"), [("first", False), ("grid", False), ("large", False), ("large", True)])
def test_exported_frames_are_a_dataset(kind, beside):
    task = (f"+env.kwargs.kind={kind}", f"+env.kwargs.beside={beside}", *QUICK)
    learn(BAR, "run", *task)
    call(export, "run", "log.npz")
    learn(BAR, "again", *task, "dataset=log.npz", "steps=0", "model.updates=0.01")
    assert all(np.array_equal(column, logged("again")[name]) for name, column in np.load("log.npz").items())


def test_a_dataset_of_frames_needs_no_env():
    images = np.random.default_rng(0).integers(256, size=(20, 64, 64, 3), dtype=np.uint8)
    np.savez("log.npz", observations=images, actions=np.zeros(20), rewards=np.ones(20), terminals=np.zeros(20))
    bounds = ("env.action_low=-1", "env.action_high=1")
    controller = learn(None, "run", "dataset=log.npz", "steps=0", "model.updates=0.01", *bounds)
    assert controller.act(images[0]).shape == (1,) and logged("run")["observations"].shape == (19, 32, 32, 3)


def test_a_users_own_loop_loses_no_frame():
    env, seen = Bar(), []
    agent = rlloop.online(env.observation_space, env.action_space, [*TINY, *QUICK, "hydra.run.dir=run"])
    seen.append(env.reset(seed=0)[0])
    for _ in range(25):
        why = agent.decide(seen[-1])
        seen.append(env.step(why.action)[0])
        agent.record(seen[-2], why.action, 0.0, seen[-1])
        agent.update()
    assert np.array_equal(logged("run")["next_observations"], seen[1:])  # before any save
    assert why.forecast.shape == (4, 0) and np.isfinite(why.novelty)
    agent.close()


def test_functions_and_limits_get_the_vector_parts():
    controller = learn(BAR, "run", "+env.kwargs.beside=true", "reward=test_pictures.go_low", "limits.high=[7]", *QUICK)
    assert (controller._parts.intervals.errors(3)[:, 0] > 0).all()
    with pytest.raises(UserError, match="the vector parts have 1"):
        learn(BAR, "other", "+env.kwargs.beside=true", "limits.high=[7,7]")


@pytest.mark.parametrize("setting", ["reward=test_pictures.go_low", "limits.high=[1]", "signals.setpoints=[0]"])
def test_what_needs_real_units_is_refused_by_name(setting):
    with pytest.raises(UserError, match=setting.split("=")[0].split(".")[0]):
        learn(BAR, "run", setting)


@pytest.mark.parametrize("setting", ["reward=test_pictures.first_cell", "model.resolution=0"])
def test_a_grid_stays_flat_if_asked_and_then_goes_on_so(setting):
    learn(BAR, "run", "+env.kwargs.kind=grid", setting, *QUICK)
    again = (setting,) if "reward" in setting else ()
    controller = learn(BAR, "run", "+env.kwargs.kind=grid", *again, *QUICK, "steps=50")
    assert controller._parts.encoder is None and logged("run")["observations"].shape == (50, 162)


@pytest.mark.parametrize(
    ("space", "words"),
    [
        (spaces.Box(0, 255, (2048, 1024, 3), np.uint8), "4,194,304 numbers"),
        (spaces.Box(0, 255, (40, 40, 33), np.uint8), "32 channels"),
        (spaces.Box(-np.inf, np.inf, (40, 40)), "finite bounds"),
    ],
)
def test_limits_on_an_image(space, words):
    with pytest.raises(UserError, match=words):
        Columns(pictured(space, 48))


@pytest.mark.parametrize("wrong", [0.5, 300, np.nan])
def test_a_frame_in_other_units_is_refused(wrong):
    with pytest.raises(UserError, match="a picture holds"):
        flatten(pictured(SPACES["grey"], 48), np.full((18, 18), wrong))


def test_evaluation_opens_no_more_renderers_for_more_episodes():
    def opened(episodes):
        made = []

        def make():
            made.append(gym.make(BAR))
            return made[-1]

        learn(make, f"run{episodes}", *QUICK, f"eval.episodes={episodes}")
        return len(made)

    assert opened(10) == opened(1)


def test_any_env_can_be_rendered_and_evaluate_shows_a_strip(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    controller = learn("CartPole-v1", "run", "env.pixels=16", *QUICK)
    env = gym.make("CartPole-v1", render_mode="rgb_array")
    env.reset(seed=0)
    assert controller.observation_space.shape == (16, 16, 3) and controller.act(env.render()) in (0, 1)
    call(evaluate, "run=run", "episodes=1")
    assert Path("run/evaluation/imagined.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(UserError, match="render_mode"):
        learn(gym.make("CartPole-v1"), "other", "env.pixels=16")


@pytest.mark.slow
def test_onnx_takes_the_envs_own_frames_and_c_refuses():
    learn(BAR, "run", "+env.kwargs.kind=large", "+env.kwargs.beside=true", "planner.horizon=1", *QUICK)
    call(deploy, "run=run", "out=onnx", "format=onnx")
    env, session = Bar("large", True), onnxruntime.InferenceSession("onnx/controller.onnx")
    obs, state = env.reset(seed=0)[0], np.zeros(session.get_inputs()[2].shape, np.float32)
    given = {"obs": np.float32(spaces.flatten(env.observation_space, obs)), "previous_action": np.float32([np.nan])}
    controller = rlloop.load("run")
    controller.act(obs)
    carry = controller._last.carry[0]
    np.testing.assert_allclose(session.run(None, given | {"state": state})[1][-len(carry) :], carry, atol=1e-4)
    assert "pictures" in refusal("run=run", "out=c", "format=c", module=deploy)


@pytest.mark.parametrize(
    ("dtype", "high", "first", "step"), [(np.uint16, 65535, 30000, 3), (np.float32, 1000, 20, 0.1)]
)
def test_frames_that_differ_by_less_than_a_byte_stay_apart(dtype, high, first, step):
    space, frames = (
        spaces.Box(0, high, (32, 32), dtype),
        [np.full((32, 32), first + step * i, dtype) for i in range(31)],
    )
    for some in (range(15), range(15, 30)):
        with rlloop.online(space, spaces.Discrete(2), ["hydra.run.dir=run", "device=cpu"]) as agent:
            for i in some:
                agent.record(frames[i], 0, 0.0, frames[i + 1])
    call(export, "run", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["observations"], frames[:30], atol=0.01 * (dtype == np.float32))


def test_a_frame_that_two_bytes_would_leave_blank_is_refused():
    space = spaces.Box(0, 10**9, (32, 32), np.int32)
    with rlloop.online(space, spaces.Discrete(2), ["device=cpu"]) as agent, pytest.raises(UserError, match="narrow"):
        agent.act(np.arange(1024).reshape(32, 32))


def test_a_thin_object_that_is_nearly_in_place_is_less_wrong_when_blurred():
    columns, frames = Columns(pictured(spaces.Box(0, 255, (42, 30, 3), np.uint8), 48)), torch.zeros(3, 42, 30, 3)
    frames[0, :, 10], frames[1, :, 11], frames[2, :, 22] = 1, 1, 1
    here, near, far = encoder_loss.blurred(columns, frames.flatten(1))
    assert (near - here).square().sum() < 0.1 * (far - here).square().sum()
    assert torch.allclose(encoder_loss.blurred(columns, torch.ones(1, columns.pixels)), torch.tensor(1.0), atol=1e-4)


def cost_of_a_bend(frames, consecutive=1.0):
    """What a bend in the codes' path adds to the loss, for frames[3,*]. Only the earlier code moves, and unseen."""
    encoder = Encoder(Columns(pictured(SPACES["grey"], 48)), 4, 1, torch.device("cpu"), torch.Generator())
    encoder.foretell = lambda inputs: torch.zeros(1, 6)
    zero, codes = torch.zeros(1, 1), torch.zeros(3, 4)
    batch = encoder_loss.Triples(frames, codes[:, :0], codes, zero, zero, zero, zero + 1, zero + consecutive)
    bent = codes.index_fill(0, torch.tensor(0), 1.0)
    return float(
        encoder_loss.encoder_loss(bent, encoder, batch)[0] - encoder_loss.encoder_loss(codes, encoder, batch)[0]
    )


def test_codes_are_straightened_only_where_frames_change_smoothly_within_an_episode():
    smooth, jumping = (torch.tensor(levels)[:, None].expand(3, 324) for levels in ([1, 1.1, 1.2], [1.0, -1, 1]))
    assert cost_of_a_bend(smooth) > 100 * cost_of_a_bend(jumping) > 0
    assert cost_of_a_bend(smooth, consecutive=0) < 1e-3
    assert np.isfinite(cost_of_a_bend(0 * smooth))


@pytest.mark.parametrize(("env", "expected"), [("SmoothBar", [0.45, 0.3, 0.15, 0, 0, 0]), ("Bar", [0.6] * 6)])
def test_imagined_steps_fade_out_for_box_actions_and_the_discount_is_fixed(monkeypatch, env, expected):
    monkeypatch.setattr(value_expansion, "_PICTURE_ROWS", 40)
    monkeypatch.setattr(Predictability, "error", 0.0)
    controller = learn(f"test_pictures:{env}-v0", "run", "steps=60", "learn.every=10", "model.updates=0.1")
    shares = [line["value/imagined"] for line in logs.read(Path("run")) if "value/imagined" in line]
    assert shares == pytest.approx(expected)
    assert controller.config["value"]["least_discount"] == 1
