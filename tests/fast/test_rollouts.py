import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import ROOT, make_parts, scramble, spawn

from rlloop.protocols import Trajectories
from rlloop.support.machine import using_threads

ACTION_SPACES = [spaces.Box(-1, 1, (1,)), spaces.Box(-2, 3, (5,)), spaces.Discrete(3), spaces.MultiDiscrete([2, 4])]


def random_case(seed, backend):
    """A fast rollout and the reference, on the same random model and inputs."""
    rng = np.random.default_rng(seed)
    members, states, batch, count, horizon, particles = (int(rng.integers(1, top)) for top in (6, 12, 4, 70, 7, 4))
    hidden = rng.integers(1, 70, rng.integers(0, 4)).tolist()
    overrides = [f"model.members={members}", f"model.hidden={hidden}", f"seed={seed}"]
    fast, plain = (
        scramble(make_parts(*overrides, backend=name, states=states, action_space=ACTION_SPACES[seed % 4]))
        for name in (backend, "torch")
    )
    torch.manual_seed(seed)
    noise = torch.randn(horizon, members, batch, particles, states) if seed % 3 else None
    inputs = (torch.randn(batch, states), torch.randn(batch, count, horizon, fast.actions.size), noise, seed % 5 < 2)
    return fast.agent.imagination.rollout, plain.agent.imagination.rollout, inputs


@pytest.mark.parametrize("backend", ["fused", "cuda_trimmed"])
@pytest.mark.parametrize("seed", range(24))
def test_fast_rollouts_equal_the_reference(seed, backend):
    fast, plain, inputs = random_case(seed, backend)
    for got, expected in zip(fast(*inputs), plain(*inputs), strict=True):
        torch.testing.assert_close(got, expected, rtol=2e-4, atol=2e-4)


def test_threads_change_nothing():
    fast, _, inputs = random_case(7, "fused")
    with using_threads(2):
        threaded = fast(*inputs)
    assert all(torch.equal(a, b) for a, b in zip(threaded, fast(*inputs), strict=True))


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
def test_the_kernels_on_avx2():
    script = """
import test_backprop, test_rollouts
from rlloop.fast.kernels.simd import TILE
assert TILE == 16
for seed in range(8):
    test_rollouts.test_fast_rollouts_equal_the_reference(seed, "fused")
    test_backprop.test_outputs_and_gradients_equal_autograd(test_backprop.FusedMLP, seed)
"""
    result = spawn("-c", script, cwd=ROOT / "tests/fast", NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("backend", ["torch", "fused", "cuda_trimmed"])
def test_nothing_after_a_termination_is_paid(backend):
    """A linear model with x' = x + 1, reward 3 + 2x, an end at x = 1, and then garbage."""
    parts = make_parts(
        "model.hidden=[]", "value=none", "discount=1", "model.sample_noise=false", backend=backend, states=1
    )
    model, imagination = parts.model, parts.agent.imagination
    weight, bias = model.net.layers[0]
    weight.zero_()
    weight[:, 1:4, 0] = torch.tensor([2.0, 2.0, 1.0])
    bias[:, :4, 0] = torch.tensor([1.0, 3.0, 3.0, -0.5])
    model.targets.std.fill_(1)
    actions = torch.zeros(1, 1, 4, 2)
    assert imagination.score(imagination.unroll(torch.zeros(1, 1), actions, None)) == 3 + 5 + 7 + 9  # the head is off
    model.can_end.fill_(1)
    actions[:, :, 3] = torch.nan
    paths = imagination.unroll(torch.zeros(1, 1), actions, None)
    assert paths.rewards[3].isnan().all() and imagination.score(paths) == 8


@pytest.mark.parametrize(
    ("ends", "expected"),
    [([0, 0, 0], 3 + 2.5 + 225 + 125), ([0, 0, 1], 3 + 2.5 - 25), ([0, 1, 1], 3 - 50), ([1, 0, 0], -100)],
)
def test_discount_terminal_value_and_terminal_reward(ends, expected):
    imagination = make_parts("discount=0.5", "terminal_reward=-107").agent.imagination
    imagination.value = lambda z: torch.full(z.shape[:-1], torch.nan if any(ends) else 1000.0)
    columns = ([3, 5, 900], [7, 7, 7], ends)
    steps = (torch.tensor(column, dtype=torch.float32).view(3, 1, 1, 1, 1) for column in columns)
    assert imagination.score(Trajectories(torch.zeros(4, 1, 1, 1, 1, 3), None, *steps)) == expected


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_every_member_and_particle_scores_every_candidate(backend):
    parts = scramble(make_parts("model.members=5", "model.particles=3", "model.sample_noise=true", backend=backend))
    imagination, actions = parts.agent.imagination, torch.rand(1, 37, 2, 2)

    def unroll():
        return imagination.unroll(torch.zeros(1, 3), actions, torch.Generator().manual_seed(0))

    assert unroll().states[1, :, 0, :, 0, 0].unique().numel() == 15
    for member in range(5):
        before = imagination.score(unroll())
        parts.model.net.layers[-1][1][member, 3:5] += 1
        assert (imagination.score(unroll()) > before).all()


def test_disagreement_moves_returns_only_when_asked():
    imagination = scramble(make_parts()).agent.imagination
    paths = imagination.unroll(torch.zeros(1, 3), torch.rand(1, 5, 3, 2), None)
    plain = imagination.score(paths)
    assert (imagination.score(paths, 1.0) > plain).all() and (imagination.score(paths, -1.0) < plain).all()
    assert torch.equal(imagination.score(paths), plain)
