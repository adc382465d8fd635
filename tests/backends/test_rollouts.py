import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import ROOT, make_parts, scramble, spawn

from rlloop.support.machine import computing

ACTION_SPACES = [
    spaces.Box(-1, 1, (1,)),
    spaces.Box(-2, 3, (5,)),
    spaces.Discrete(3),
    spaces.MultiDiscrete([2, 4]),
    spaces.Box(-2, 5, (3,), np.int32),
    spaces.Box(np.float32([0, 3]), np.float32([1, 3])),
]


def random_case(seed, backend, *more):
    """A fast rollout and the reference, on the same random model and inputs."""
    rng = np.random.default_rng(seed)
    members, states, batch, count, horizon, particles = (int(rng.integers(1, top)) for top in (6, 12, 4, 70, 7, 4))
    hidden = rng.integers(1, 70, rng.integers(0, 4)).tolist()
    overrides = [f"model.members={members}", f"model.hidden={hidden}", f"seed={seed}", *more]
    fast, plain = (
        scramble(
            make_parts(*overrides, backend=name, states=states + 2 * bool(more), action_space=ACTION_SPACES[seed % 6])
        )
        for name in (backend, "torch")
    )
    torch.manual_seed(seed)
    states = fast.model.state_size
    noise = torch.randn(horizon, members, batch, particles, states) if seed % 7 > 1 else None
    inputs = (torch.randn(batch, states), torch.randn(batch, count, horizon, fast.actions.size), noise, seed % 5 < 2)
    return fast.agent.imagination.rollout, plain.agent.imagination.rollout, inputs


@pytest.mark.parametrize("backend", ["fused", "cuda_trimmed"])
@pytest.mark.parametrize("seed", range(24))
def test_fast_rollouts_equal_the_reference(seed, backend):
    fast, plain, inputs = random_case(seed, backend)
    for got, expected in zip(fast(*inputs), plain(*inputs), strict=True):
        torch.testing.assert_close(got, expected, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("seed", range(18))
def test_with_memory_too(seed):
    roles = ["signals.setpoints=[1]", "signals.disturbances=[2]", "value=learned", f"model.history={1 + seed % 5}"]
    more = [roles, [*roles, "reward=toys.near_corner"], ["model.history=3", "model.linear=false"]][seed // 6]
    fast, plain, inputs = random_case(seed, "fused", *more)
    for got, expected in zip(fast(*inputs), plain(*inputs), strict=True):
        torch.testing.assert_close(got, expected, rtol=2e-4, atol=2e-4)


def test_a_plant_whose_network_has_no_say():
    settings = ["signals.setpoints=[1]", "reward=toys.near_corner", "model.history=3"]
    both = [scramble(make_parts(*settings, backend=name)) for name in ("fused", "torch")]
    inputs = (torch.randn(2, both[0].model.state_size), torch.randn(2, 40, 5, 2), None, False)
    for parts in both:
        parts.model.trust.zero_(), parts.model.can_end.zero_()
    torch.testing.assert_close(*(parts.agent.imagination.rollout(*inputs) for parts in both), rtol=2e-4, atol=2e-4)


def test_threads_change_nothing():
    fast, _, inputs = random_case(7, "fused")
    with computing(2):
        threaded = fast(*inputs)
    assert all(torch.equal(a, b) for a, b in zip(threaded, fast(*inputs), strict=True))


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
def test_the_kernels_on_avx2():
    script = """
import test_backprop, test_rollouts
from rlloop.backends.kernels.simd import TILE
assert TILE == 16
for seed in range(8):
    test_rollouts.test_fast_rollouts_equal_the_reference(seed, "fused")
    test_backprop.test_each_written_out_gradient_equals_autograd("fused", test_backprop.CASES[seed % 5], seed)
"""
    result = spawn("-c", script, cwd=ROOT / "tests/backends", NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma")
    assert result.returncode == 0, result.stderr
