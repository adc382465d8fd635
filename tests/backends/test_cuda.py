"""The GPU paths. Those tests that are not marked check the same logic without a GPU."""

import copy
import gc
import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import POINT, call, learn, make_backend, make_parts, refusal, scramble, settings, training_state
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import rlloop
from experiments import gpu
from experiments.heater import Heater
from rlloop import train
from rlloop.backends.capture import Captured
from rlloop.backends.cuda import Graphed
from rlloop.backends.trimmed_rollout import TrimmedRollout
from rlloop.build import backends
from rlloop.build.resources import device_of
from rlloop.build.training import build_learners
from rlloop.config.recipes import Sizes
from rlloop.envs.pictures import pictured
from rlloop.models.encoder import Convolution
from rlloop.models.mlp import product
from rlloop.training import losses

PLANNERS = ["cem", "icem", "mppi", "random"]
SPACES = [spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])]
KINDS = [*((space, "planner.offsets=false") for space in SPACES), (SPACES[0], "value=learned")]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
BAR = "test_pictures:Bar-v0"
CPU, META = torch.device("cpu"), torch.device("meta")


def backend_of(run):
    return json.loads(Path(run, "summary.json").read_text())["backend"]


@pytest.fixture
def captured_on_the_cpu(monkeypatch):
    monkeypatch.setattr(backends, "backends", lambda config, device: [Graphed(CPU, config.backend == "fused")])


@pytest.mark.parametrize("device", DEVICES)
def test_replays_see_new_inputs_weights_and_noise(device):
    weight, calls, rng = torch.ones(3, device=device), torch.zeros((), device=device), torch.Generator(device)

    def function(x, rng):
        calls.add_(1)
        return (x * weight + torch.randn(3, generator=rng, device=device),)

    captured = Captured(function, [calls], torch.device(device), pytest.fail)
    results, expected = [], []
    for runner, outputs in ((captured, results), (function, expected)):
        rng.manual_seed(0)
        for i in range(3):
            weight.fill_(i)
            outputs.append(runner(torch.full((3,), i + 1.0, device=device), rng)[0].clone())
    torch.testing.assert_close(results, expected)
    assert calls == 6  # recording did not count


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("space", "kind"), KINDS, ids=str)
@pytest.mark.parametrize("planner", PLANNERS)
def test_the_captured_path_passes_its_check(planner, space, kind, device):
    parts = make_parts(f"planner={planner}", kind, f"device={device}", action_space=space)
    backends.verify_captured(parts.config, parts.observation_space, space, parts.agent.device)


@pytest.mark.parametrize(
    "choice",
    [
        *(f"planner={name}" for name in PLANNERS),
        *(f"value.updates=1.2 value.imagined={share}" for share in (0, 0.6)),
    ],
)
def test_static_buffers_train_exactly_as_the_uncaptured_path(choice, monkeypatch):
    for backend in ("cuda_graph", "cuda_trimmed"):
        monkeypatch.setattr(backends, "backends", lambda *_, backend=backend: [make_backend(backend, CPU)])
        call(train, *POINT, *choice.split(), "eval.episodes=1", "eval.every=30", f"hydra.run.dir={backend}")
        assert backend_of(backend) == backend
    assert training_state("cuda_graph") == training_state("cuda_trimmed")


@pytest.mark.parametrize("fault", ["raises", "wrong", "stale"])
def test_a_failed_check_falls_back_or_is_an_error(fault, monkeypatch, captured_on_the_cpu):
    record, fold = Captured._record_plain, TrimmedRollout._fold

    def fail(self, static):
        raise RuntimeError("operation not permitted when stream is capturing")

    def never_replay_decisions(self, static):
        outputs, replay = record(self, static)
        return outputs, replay if self._mutated else lambda: None

    if fault == "wrong":
        monkeypatch.setattr(TrimmedRollout, "_fold", lambda self: (fold(self), self._weights[-1].add_(0.1))[0])
    else:
        monkeypatch.setattr(Captured, "_record_plain", fail if fault == "raises" else never_replay_decisions)
    with pytest.warns(UserWarning, match="plain torch is used"):
        call(train, *POINT, "hydra.run.dir=run")
    assert backend_of("run") == "torch"
    assert "backend=fused, but the captured" in refusal(*POINT, "backend=fused")


@pytest.mark.parametrize("backend", ["torch", "cuda_trimmed"])
@pytest.mark.parametrize(("space", "kind"), KINDS, ids=str)
@pytest.mark.parametrize("planner", PLANNERS)
def test_a_decision_reads_nothing_on_the_host(planner, space, kind, backend):
    """Meta tensors have no values, and fake ones also refuse to mix devices."""
    agent = make_parts(f"planner={planner}", kind, backend=backend, action_space=space, device=META).agent
    with FakeTensorMode(allow_non_fake_inputs=True):
        outputs, plan, _ = agent.decide(torch.zeros(2, 6, device=META), *agent.start(2)[1:3], torch.Generator(), 1.0)
    assert outputs.device == plan.device == META and plan.shape == agent.planner.init(2).shape


@pytest.mark.parametrize("device", DEVICES)
def test_a_decision_on_pictures_can_be_captured(device):
    space = pictured(spaces.Dict(image=spaces.Box(0, 255, (20, 20), np.uint8), speed=spaces.Box(0, 1, (1,))), 48)
    parts = make_parts(f"device={device}", space=space)
    backends.verify_captured(parts.config, space, parts.actions.space, parts.agent.device)
    agent = make_parts(backend="cuda_trimmed", space=space, device=META).agent
    with FakeTensorMode(allow_non_fake_inputs=True):
        outputs, *_ = agent.decide(torch.zeros(2, 404, device=META), *agent.start(2)[1:3], torch.Generator(), 1.0)
    assert outputs.device == META


@pytest.mark.parametrize("imagines", [False, True])
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_a_gradient_step_reads_nothing_on_the_host(space, imagines):
    parts = make_parts(backend="cuda_trimmed", action_space=space, device=META)
    model, value = build_learners(parts)
    with FakeTensorMode(allow_non_fake_inputs=True):
        (loss,) = model.step(torch.zeros(2, 3 + parts.actions.size + 11, 32, device=META), torch.zeros((), device=META))
        *window, flags = (torch.zeros(32, 3, width, device=META) for width in (3, parts.actions.size, 1, 3, 1, 1))
        steps = (*window, flags.bool(), flags.bool(), None, flags[:, :1].bool())
        (figures,) = value.step(torch.zeros(2, device=META), torch.Generator(), -1.0, imagines, *steps)
    assert loss.device == figures.device == META


@pytest.mark.parametrize("backend", ["torch", "cuda_trimmed"])
def test_no_batched_product_has_an_inner_size_of_one(backend):
    """On CUDA it would need a C compiler. The critics have one output, and here the actor one input and output."""
    inner = []

    class SearchMonitor(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "bmm" in str(function):
                inner.append(args[-1].shape[1])
            return function(*args, **kwargs or {})

    parts = make_parts(backend=backend, states=1, action_space=spaces.Box(-1, 1, (1,)), device=META)
    learner, critics = build_learners(parts)[1], parts.value.critics
    states, pairs = (torch.zeros(n, 8, device=META) for n in (1, 2))
    with SearchMonitor():
        learner._critics.differentiate(losses.critic_loss, pairs, states[0], states[0])
        learner._actor.differentiate(
            losses.actor_loss, states, critics, states, states, states, states[0], states[0, :2]
        )
        parts.agent.objective(
            parts.agent.imagination.unroll(states.T, torch.zeros(8, 2, 2, 1, device=META), None, True)
        )
    assert inner and 1 not in inner


class Elsewhere(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("stride", [1, 2])
def test_the_convolution_as_a_product_equals_torchs(stride):
    layer, x = Convolution(3, 5, 3, stride, 1), torch.randn(2, 3, 7, 10)
    torch.testing.assert_close(layer(x.as_subclass(Elsewhere)).as_subclass(torch.Tensor), layer(x))


@pytest.mark.cuda
@pytest.mark.parametrize("env", ["toys:Point-v0", BAR])
def test_a_resume_on_a_gpu_is_exact(env):
    learn(env, "whole", "device=cuda", "model.updates=0.1")
    for steps in (34, 60):
        learn(env, "broken", "device=cuda", "model.updates=0.1", f"steps={steps}")
    assert training_state("whole") == training_state("broken")


@pytest.mark.parametrize("device", DEVICES)
def test_auto_chooses_once_though_a_run_proves_to_be_a_plant_or_gets_a_limit(device, monkeypatch):
    """Meta stands for the other device, on which nothing could run."""
    monkeypatch.setattr(backends, "device_of", lambda config, _: META if config.model.linear else torch.device(device))
    controller = learn(Heater, "run", "device=auto", "explore.warmup=200", "learn.every=100", "steps=202")
    controller.act([20, 30, 0])
    controller.configure({"limits.move": 20})
    assert controller.config["model"]["linear"] and controller._agent.device.type == device
    assert np.isfinite(controller.act([20, 30, 0])).all()


@pytest.mark.cuda
def test_an_agent_is_rebuilt_on_another_device_if_that_is_named():
    parts = make_parts("device=cuda")
    assert backends.rebuilt(parts, replace(parts.config, device="cpu")).agent.device == CPU


@pytest.mark.parametrize("device", DEVICES)
def test_a_copy_of_a_controller_records_its_own_graphs(device, request):
    if device == "cpu":
        request.getfixturevalue("captured_on_the_cpu")
    controller = learn("toys:Point-v0", "run", f"device={device}")
    action = controller.predict([0.5, 0.5])[0]
    for other in (pickle.loads(pickle.dumps(controller)), copy.deepcopy(controller)):
        assert not other._agent._decide._recordings and np.array_equal(other.predict([0.5, 0.5])[0], action)


def test_the_broadcast_product_equals_the_batched_one():
    for i, j, k in [(1, 4, 5), (4, 1, 5), (4, 5, 1)]:
        a, b, plus = torch.randn(2, i, j), torch.randn(2, j, k), torch.randn(2, i, 1)
        torch.testing.assert_close(product(a.as_subclass(Elsewhere), b, plus).as_subclass(torch.Tensor), a @ b + plus)


def test_a_real_recording_that_fails_names_its_first_cause_and_the_run_goes_on(monkeypatch, captured_on_the_cpu):
    record = Captured._record_plain

    def fail_for_three_envs(self, static):
        assert not gc.isenabled()
        if self._mutated or len(static[0]) != 3:
            return record(self, static)
        try:
            raise RuntimeError("no room for a workspace")
        finally:
            raise RuntimeError("a previous error during capture")

    monkeypatch.setattr(Captured, "_record_plain", fail_for_three_envs)
    with pytest.warns(UserWarning, match="no room for a workspace"):
        call(train, *POINT, "num_envs=3", "hydra.run.dir=run")
    assert backend_of("run") == "cuda_trimmed" and gc.isenabled()
    assert "no room for a workspace" in refusal(*POINT, "num_envs=3", "backend=fused")


def test_predict_records_one_graph_however_many_envs_are_due(captured_on_the_cpu):
    controller = rlloop.learn(None, [*POINT, "steps=30", "env.action_repeat=3"])
    before, state = len(controller._agent._decide._recordings), None
    for step in range(16):
        _, state = controller.predict(np.ones((16, 2)), state, np.arange(16) <= step)
    assert len(controller._agent._decide._recordings) == before + 1


def test_the_gpu_script_fails_a_run_that_fell_back():
    assert (
        gpu.judged({"backend": "torch"}, "cuda")["exit"] and not gpu.judged({"backend": "cuda_graph"}, "cuda")["exit"]
    )


@pytest.mark.cuda
def test_the_trimmed_rollout_on_a_gpu_equals_the_reference_on_a_cpu():
    fast, plain = scramble(make_parts("device=cuda", backend="cuda_trimmed")), scramble(make_parts())
    inputs = (torch.randn(2, 3), torch.randn(2, 37, 5, 2), torch.randn(5, 2, 2, 3, 3))
    got = fast.agent.imagination.rollout(*(x.cuda() for x in inputs), True)
    torch.testing.assert_close(
        got.states.cpu(), plain.agent.imagination.rollout(*inputs, True).states, atol=0.02, rtol=0.02
    )


@pytest.mark.cuda
@pytest.mark.parametrize(
    "where",
    [
        "device=cuda",
        "device=cuda planner.offsets=false",
        "device=cuda:0 buffer.device=cpu",
        "device=cuda backend=torch",
        "device=cpu buffer.device=cuda",
    ],
)
def test_a_run_moves_between_devices(where):
    call(train, *POINT, "backend=fused", *where.split(), "eval.episodes=2", "hydra.run.dir=run")
    assert backend_of("run") == ("torch" if "torch" in where else "fused" if "cpu b" in where else "cuda_graph")
    forecasts = [rlloop.load("run", device).imagine([0, 0], np.ones((3, 2))).observations for device in ("cpu", "cuda")]
    np.testing.assert_allclose(*forecasts, atol=0.02)
    call(train, "resume=run", "device=cpu", "steps=80")
    call(train, "resume=run", "device=cuda", "steps=100")
    assert training_state("run")["/training/collector/steps"] == 100


@pytest.mark.parametrize(
    ("overrides", "space"),
    [
        ("signals.setpoints=[1] model.history=3", SPACES[0]),
        ("model.history=2 model.linear=false", SPACES[1]),
        ("value=learned", SPACES[1]),
        ("planner.horizon=0", SPACES[1]),
    ],
    ids=str,
)
def test_memory_and_choices_can_be_captured_too(overrides, space):
    parts = make_parts(*overrides.split(), action_space=space)
    backends.verify_captured(parts.config, parts.observation_space, space, parts.agent.device)
    agent = make_parts(*overrides.split(), backend="cuda_trimmed", action_space=space, device=META).agent
    with FakeTensorMode(allow_non_fake_inputs=True):
        inputs = torch.zeros(2, 4 + agent.actions.width, device=META)
        assert agent.decide(inputs, *agent.start(2)[1:3], torch.Generator(), -1.0)[0].device == META


def test_nothing_process_wide_is_touched_while_a_thread_learns(monkeypatch, captured_on_the_cpu):
    record, bmm, recordings, precisions = Captured._record_plain, torch.bmm, [], set()
    spaces_ = (spaces.Box(-9, 9, (2,)), SPACES[0])
    with rlloop.online(*spaces_, [o for o in POINT if "env" not in o], background=True) as agent:
        monkeypatch.setattr(Captured, "_record_plain", lambda *args: recordings.append(1) or record(*args))
        monkeypatch.setattr(
            torch, "bmm", lambda *a, **k: precisions.add(torch.backends.cuda.matmul.fp32_precision) or bmm(*a, **k)
        )
        while agent._behaviour.phase.warming_up:
            agent.record([0, 0], agent.act([0, 0]), agent.steps % 3, [0, 1])
        agent.predict(np.zeros((3, 2)))
    assert not recordings and precisions and "tf32" not in precisions
    agent.predict(np.zeros((3, 2)))
    assert recordings and "tf32" in precisions


@pytest.mark.parametrize(("asked", "ran"), [("auto", "tf32"), ("float32", "float32")])
def test_the_summary_names_the_precision_that_ran(asked, ran, monkeypatch, tmp_path):
    bmm, seen = torch.bmm, set()
    chosen = backends.backends(make_parts(f"precision={asked}", "backend=auto").config, torch.device("cuda"))[-1]
    monkeypatch.setattr(backends, "backends", lambda *_: [chosen])
    monkeypatch.setattr(
        torch, "bmm", lambda *a, **k: seen.add(torch.backends.cuda.matmul.fp32_precision) or bmm(*a, **k)
    )
    rlloop.learn(None, [*POINT, f"precision={asked}", f"hydra.run.dir={tmp_path}"])
    assert json.loads((tmp_path / "summary.json").read_text())["precision"] == ran
    assert ("tf32" in seen) == (ran == "tf32")


def test_a_failed_capture_never_had_the_callers_generator(monkeypatch):
    rng, seen = torch.Generator().manual_seed(0), []
    monkeypatch.setattr(Captured, "_record_plain", lambda self, static: seen.extend(static) or 1 / 0)
    captured = Captured(lambda rng: (torch.randn(3, generator=rng),), [], CPU, lambda error: None)
    assert captured(rng)[0].equal(torch.randn(3, generator=torch.Generator().manual_seed(0)))
    assert len(seen) == 1 and seen[0] is not rng


@pytest.mark.parametrize(
    ("observed", "overrides", "expected"),
    [
        (3, "", "cpu"),
        (17, "", "cpu"),
        (17, "model.hidden=[512,512]", "cuda"),
        (348, "", "cuda"),
        (348, "reward=toys.near_corner", "cpu"),
        (348, "planner=gradient", "cpu"),
        (3, "signals.setpoints=[1] planner.population=100000", "cpu"),
        (3, "model.members=5 model.hidden=[200,200,200,200] planner.population=400 reward=toys.near_corner", "cuda"),
        (3, "device=cuda", "cuda"),
    ],
)
def test_auto_takes_a_gpu_only_where_it_should_be_faster(observed, overrides, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    config = settings(Sizes(observed, 1), *overrides.split())
    assert device_of(config, observed).type == device_of(config, observed, "buffer.device").type == expected
