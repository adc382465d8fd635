"""Any legal env works, and one that breaks Gymnasium's contract is told so."""

import inspect
import tempfile
from enum import IntEnum, StrEnum

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import learn
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from toys import Counting

import rlloop
from rlloop.envs.flat import FlatEnv
from rlloop.envs.spaces import flatten


class Key(StrEnum):
    LEVEL = "level"


class Port(IntEnum):
    FIRST = 1


LINE = spaces.Box(-9, 9, (1,))
SHAPES = st.lists(st.integers(1, 3), max_size=2).map(tuple)
STARTS = st.sampled_from([0, -3, 7, 10**8 + 1])
TYPED = "dtype" in inspect.signature(spaces.Discrete).parameters  # not in older Gymnasiums
INTEGERS = st.sampled_from([np.int32, np.int64])
LEAVES = st.one_of(
    st.builds(
        lambda low, span, shape, dtype: spaces.Box(low, low + span, shape, dtype),
        st.integers(0, 50),
        st.integers(0, 9),
        SHAPES,
        st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int32]),
    ),
    st.builds(
        lambda n, start, dtype: spaces.Discrete(n, start=start, **{"dtype": dtype} if TYPED else {}),
        st.integers(1, 4),
        STARTS,
        INTEGERS,
    ),
    st.builds(
        lambda shape, start, dtype: spaces.MultiDiscrete(
            np.full(shape or 2, 3), dtype, start=np.full(shape or 2, start)
        ),
        SHAPES,
        STARTS,
        INTEGERS,
    ),
    SHAPES.map(lambda shape: spaces.MultiBinary(shape or 2)),
    st.just(spaces.Box(0, 1, (2,), np.bool_)),
)
KEYS = st.sampled_from(["z", "a b", "é.", Key.LEVEL, Port.FIRST, np.str_("n"), 7, ("x", 2)])
NESTS = st.recursive(
    LEAVES,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(KEYS, parts, min_size=1, max_size=3).map(lambda items: spaces.Dict(list(items.items())))
    ),
    max_leaves=5,
)


@pytest.mark.filterwarnings("error::UserWarning:rlloop")
@settings(
    max_examples=30, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)
@given(NESTS, LEAVES)
def test_any_legal_nest_of_spaces_trains_saves_loads_and_acts_inside_its_space(seen, allowed):
    class Noise(Counting):
        observation_space = seen

        def reset(self, *, seed=None, options=None):
            seen.seed(seed)
            return seen.sample(), {}

        def step(self, action):
            assert allowed.contains(action), action
            return seen.sample(), float(np.sum(action) % 3), False, False, {}

    folder = tempfile.mkdtemp(dir=".")
    for steps in (21, 23):
        trained = learn(lambda: Noise(action_space=allowed), folder, f"steps={steps}", "value=none")
    loaded, obs = rlloop.load(folder), seen.sample()
    np.testing.assert_allclose(flatten(loaded.observation_space, obs)[0], spaces.flatten(seen, obs), rtol=1e-6)
    action = loaded.act(obs)
    assert allowed.contains(action) and loaded.action_space == allowed and np.array_equal(action, trained.act(obs))
    assert allowed.contains(loaded.predict(obs)[0]) and np.isfinite(loaded.imagine(obs, [action]).rewards).all()


def odd_env(step=None, reset=None, space=LINE, action_space=None):
    class Odd(Counting):
        observation_space = space

        def reset(self, *, seed=None, options=None):
            return (np.zeros(1), {}) if reset is None else reset

        def step(self, action):
            return step

    return lambda: Odd(action_space=action_space)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (odd_env((np.zeros(3), 0, False, False, {})), "3 times the numbers"),
        (odd_env((np.zeros((2, 1)), 0, False, False, {})), "2 times the numbers"),
        (odd_env((np.zeros(0), 0, False, False, {})), "is empty"),
        (odd_env(({"x": 1}, 0, False, False, {})), "is a dict"),
        (odd_env((np.zeros(1), 0, False, {})), "4-tuple"),
        (lambda: gym.wrappers.TimeLimit(odd_env((np.zeros(1), 0, False, {}))(), 9), "4-tuple"),
        (odd_env(reset=np.zeros(1)), r"reset does not give \(observation, info\)"),
        (odd_env((np.zeros(1), np.zeros(2), False, False, {})), "reward is .* not one number"),
        (odd_env((np.zeros(1), None, False, False, {})), "reward is None"),
        (odd_env((np.zeros(1), 0, np.zeros(2, bool), False, {})), "terminated is .* not one number"),
        (odd_env(space=spaces.Dict(a=LINE, b=spaces.Dict())), "empty part"),
        (odd_env(space=spaces.Box(0, 1, (0,))), "is empty"),
        (odd_env(action_space=spaces.Box(0, 1, (0,))), "is empty"),
        (odd_env(action_space=spaces.Box(10**8, 10**8 + 3, (1,), np.int64)), "float32"),
    ],
)
def test_an_env_that_breaks_its_contract_is_told_so(make, words, tmp_path):
    with pytest.raises(rlloop.UserError, match=words):
        learn(make, tmp_path)


def test_seeds_fit_an_int32(tmp_path):
    seeds = []

    class Picky(Counting):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    learn(Picky, tmp_path, "+env.kwargs.length=2")
    assert len(set(seeds)) == 30 and max(seeds) < 2**31


def test_a_video_of_deepmind_control_runs_in_real_time():
    assert FlatEnv(gym.make("shimmy:dm_control/walker-walk-v0"), "walker").frame_rate == pytest.approx(40)
