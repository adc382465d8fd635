"""Nothing that a log holds is lost or changed in silence."""

from contextlib import nullcontext

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from helpers import call, stored
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from minari.data_collector import EpisodeBuffer
from test_datasets import NO_ENV, contents, imported, small_log
from toys import Point

from rlloop import UserError, export, train
from rlloop.data.storage import logged_arrays

KEYS = ("observations", "actions", "rewards", "terminals", "timeouts")


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_minaris_sorted_keys_line_up_with_the_envs(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    one = spaces.Box(-99, 99, (1,))
    space = spaces.Dict([("level", one), ("ambient", spaces.Dict([("wind", one), ("air", one)]))])
    level, wind, air = (np.full((3, 1), number, np.float32) for number in (1, 2, 3))
    steps = {"actions": np.zeros((2, 2), np.float32), "rewards": [0, 0], "terminations": [0, 0], "truncations": [0, 1]}
    episode = EpisodeBuffer(observations={"level": level, "ambient": {"wind": wind, "air": air}}, **steps)
    minari.create_dataset_from_buffers("keys-v0", [episode], observation_space=space, action_space=Point.action_space)
    assert imported("keys-v0", 5, space).states[0].tolist() == [1, 2, 3]
    with pytest.raises(UserError, match="does not have the parts"):
        imported("keys-v0", 5, spaces.Dict([("height", one), ("ambient", space["ambient"])]))


def test_other_names_are_read_and_unknown_ones_are_named():
    np.savez("clean.npz", **small_log())
    names = {"next_observations": "next_obs", "timeouts": "truncated", "actions": "Action"}
    np.savez("log.npz", dones=np.ones(9), **{names.get(key, key): array for key, array in small_log().items()})
    with pytest.warns(UserWarning, match="also holds dones, which rlloop does not read"):
        assert contents(imported("log.npz")) == contents(imported("clean.npz"))


@pytest.mark.parametrize(
    ("change", "task", "words"),
    [
        ({"observations": np.zeros((9, 3, 2))}, {"observation_space": spaces.Box(-9, 9, (2, 3))}, r"shape \(3, 2\)"),
        ({"actions": np.zeros((9, 3, 2))}, {"action_space": spaces.Box(-1, 1, (2, 3))}, r"shape \(3, 2\)"),
        ({}, {"action_space": spaces.Box(-1, 1, (2,), np.int32)}, "row 0 of actions lies outside"),
        ({"actions": np.full(9, 0.5)}, {"action_space": spaces.Discrete(2)}, "row 0 of actions lies outside"),
        ({"next_missing": np.ones(9)}, {}, "row 0 of next_missing"),
    ],
)
def test_nothing_is_reshaped_or_rounded(change, task, words):
    np.savez("log.npz", **small_log() | change)
    with pytest.raises(UserError, match=words):
        imported("log.npz", **task)


def test_a_column_that_float32_would_flatten_is_refused():
    log = small_log()
    np.savez("log.npz", **log | {"observations": log["observations"] + [0, 1.7e9]})
    with pytest.raises(UserError, match="column 1 of observations varies too finely"):
        imported("log.npz")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("late", [0, 1, -1])
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "InvertedDoublePendulum-v5", "Hopper-v5"])
def test_rows_that_jump_are_left_out_and_named_when_the_timeouts_are_off_by_one(late, env_id):
    """Random actions end the last two tasks long before their time limits."""
    env, rows = gym.make(env_id), []
    env.action_space.seed(0)
    obs = env.reset(seed=0)[0]
    for _ in range(1200):
        after, reward, *ends, _ = env.step(action := env.action_space.sample())
        rows.append((obs, action, reward, *ends))
        obs = env.reset()[0] if any(ends) else after
    log = dict(zip(KEYS, map(np.array, zip(*rows, strict=True)), strict=True))
    np.savez("log.npz", **log | {"timeouts": np.roll(log["timeouts"], late)})
    with (
        pytest.warns(UserWarning, match=r"row .*\d99. They jump" if late < 0 else "row 199, 399, 599, 799, 999")
        if late and "Pendulum-v1" in env_id
        else nullcontext()
    ):
        buffer = imported("log.npz", 1200, env.observation_space, env.action_space)
    if "Pendulum-v1" in env_id:  # six timeouts and the last row teach nothing, and the five resets are no steps
        assert buffer.size == {0: 1194, 1: 1188, -1: 1189}[late]
        assert late < 0 or (buffer.next_states - buffer.states)[: buffer.size, 2].abs().max() < 1.1
    else:
        assert buffer.size > 1190


def test_timeouts_are_optional_and_so_are_rewards_with_a_function():
    log = {key: array for key, array in small_log().items() if key not in ("timeouts", "rewards")}
    np.savez("log.npz", **log)
    call(train, *NO_ENV, "dataset=log.npz", "reward=toys.near_corner", "hydra.run.dir=run")
    call(export, "run", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["rewards"], -np.abs(log["next_observations"] - 0.7).sum(1), rtol=1e-6)


FLAWS = {
    "none": lambda a: a,
    "wider type": lambda a: a.astype(np.float64),
    "extra axis": lambda a: a[..., None],
    "short": lambda a: a[1:],
    "doubled": lambda a: np.stack([a, a], -1),
    "nan": lambda a: a + np.nan,
    "large": lambda a: a + 3.0,
    "text": lambda a: a.astype(str),
    "absent": lambda a: None,
}


@st.composite
def logs_with_flaws(draw):
    count, width = draw(st.integers(1, 12)), draw(st.integers(1, 3))
    shapes = {
        "observations": (count, width),
        "next_observations": (count, width),
        "actions": (count, 2),
        "rewards": count,
    }
    log = {name: draw(arrays(np.float32, shape, elements=st.floats(-1, 1, width=32))) for name, shape in shapes.items()}
    log |= {name: draw(arrays(bool, count)) for name in ("terminals", "timeouts")}
    name = draw(st.sampled_from(sorted(log)))
    log[name] = FLAWS[draw(st.sampled_from(sorted(FLAWS)))](log[name])
    return {key: array for key, array in log.items() if array is not None}, name, width


@pytest.mark.filterwarnings("ignore:dataset=")
@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(logs_with_flaws())
def test_any_dataset_round_trips_or_is_refused_by_name(case):
    log, name, width = case
    np.savez("log.npz", **log)
    space = spaces.Box(-np.inf, np.inf, (width,))
    try:
        buffer = imported("log.npz", 12, space)
    except UserError as error:
        assert name in str(error) or ("no usable" in str(error) and "next_observations" not in log)
        return
    out = logged_arrays(buffer)
    if "next_observations" in log:
        for key in log.keys() - {"timeouts"}:
            assert np.array_equal(out[key].ravel(), log[key].astype(np.float32).ravel()), key
        assert (out["timeouts"] >= log.get("timeouts", np.zeros(1)).ravel()).all()
    else:
        kept = log["terminals"] | (~log["timeouts"] & (np.arange(len(log["rewards"])) < len(log["rewards"]) - 1))
        assert all(np.array_equal(out[key], log[key][kept]) for key in KEYS[:4])
    np.savez("out.npz", **out)
    again = logged_arrays(imported("out.npz", 12, space))
    assert all(np.array_equal(out[key], again[key]) for key in out)


def pushed(count=600, wall=False):
    """A mass on a spring. At a wall, it bounces."""
    rng, state, rows = np.random.default_rng(0), np.zeros(2), []
    for push in rng.uniform(-1, 1, (count, 2)):
        rows.append((state, push))
        state = np.array([state[0] + 0.1 * state[1], 0.95 * state[1] - 0.1 * state[0] + 0.1 * push[0]])
        state = np.array([0.0, 2.0]) if wall and abs(state[0]) < 0.06 and state[1] < 0.2 else state
    obs, actions = map(np.array, zip(*rows, strict=True))
    return {"observations": obs, "actions": actions, "rewards": np.zeros(count), "terminals": np.zeros(count)}


def test_actions_that_are_a_row_late_are_refused():
    log = pushed()
    np.savez("log.npz", **log | {"actions": np.roll(log["actions"], 1, 0)})
    with pytest.raises(UserError, match="a row late"):
        imported("log.npz", 600)


def test_a_sentinel_in_an_array_is_left_out_and_named():
    log = pushed()
    log["observations"][100:103, 1] = -9999
    log["rewards"] = log["observations"][:, 0].copy()
    log["rewards"][[300, 598]] = 1000, -9999  # a bonus, and an error code
    np.savez("log.npz", **log)
    with pytest.warns(UserWarning, match="5 row.* left out: row 99, 100, 101, 102, 598. They hold a value far"):
        buffer = imported("log.npz", 600)
    assert [len(episode.actions) for episode in buffer.episodes()] == [99, 495]
    assert next(buffer.episodes()).truncated and buffer.states.min() > -9


@pytest.mark.filterwarnings("error")
def test_a_jump_that_the_state_explains_is_kept():
    np.savez("log.npz", **pushed(2000, wall=True))
    buffer = imported("log.npz", 2000)
    assert buffer.size == 1999 and ((buffer.next_states - buffer.states)[:, 1] > 1.5).sum() > 10


def test_the_default_capacity_makes_room_for_the_data(monkeypatch):
    monkeypatch.setattr("rlloop.build.resources.USUAL_CAPACITY", 500)
    np.savez("log.npz", **pushed())
    for _ in range(2):  # the second goes on in the same folder
        call(train, *NO_ENV, "dataset=log.npz", "buffer.capacity=500", "hydra.run.dir=run")
    assert len(stored("run")["states"]) == 599
