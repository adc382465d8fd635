import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import make_parts
from torch.nn.functional import binary_cross_entropy_with_logits

from rlloop import ReplayBuffer
from rlloop.learners.dynamics import loss_and_gradient
from rlloop.learners.returns import window_targets
from rlloop.models.ensemble import log_std
from rlloop.models.mlp import MLP, Trainer
from rlloop.models.moments import Moments

CPU = torch.device("cpu")


def fit(buffer, steps, *overrides):
    parts = make_parts(*overrides, states=buffer.state_dim, action_space=spaces.Box(-1, 1, (1,)))
    learner, _ = parts.learners()
    learner.observe(buffer, buffer._newest(buffer.size))
    return parts, learner, learner.update(buffer, torch.Generator().manual_seed(0), steps)


def predict(parts, states):
    z = torch.tensor(states, dtype=torch.float32).expand(parts.model.members, -1, -1)
    return parts.model.step(z, torch.zeros(*z.shape[:2], 1))


def test_the_written_out_gradient_equals_autograd():
    net = MLP(3, [4, 9, 7, 11], CPU, torch.Generator().manual_seed(0))
    x, targets = torch.randn(3, 4, 20), torch.randn(3, 5, 20)
    dones, weights = torch.rand(3, 1, 20).round(), torch.rand(3, 5, 20).round()
    trainer, tape = Trainer(net), []
    trainer.backward(tape, loss_and_gradient(net(x, tape), targets, dones, weights)[1])

    params = net.params.clone().requires_grad_()
    net.layers = net.split(params)
    mean, logit, raw = net(x, []).split([5, 1, 5], 1)
    std = log_std(raw).exp()
    likelihood = -torch.distributions.Normal(mean, std).log_prob(targets) * std.detach() * weights
    (likelihood.sum() + binary_cross_entropy_with_logits(logit, dones, reduction="sum")).backward()
    torch.testing.assert_close(trainer.grad, params.grad, rtol=1e-3, atol=1e-3)


def test_the_optimiser_follows_adamw_under_a_steady_gradient():
    net = MLP(1, [2, 3], CPU, torch.Generator().manual_seed(0))
    trainer, theirs = Trainer(net, 0.1), net.params.clone().requires_grad_()
    optimiser = torch.optim.AdamW([theirs], lr=0.01, weight_decay=0.1)
    theirs.grad = trainer.grad.normal_().clone()
    for _ in range(20):
        trainer.step(torch.tensor(0.01))
        optimiser.step()
    torch.testing.assert_close(net.params, theirs.detach())


def test_moments_in_pieces_on_a_large_offset():
    values = torch.randn(1000, 2) * torch.tensor([0.01, 0]) + 1000
    moments = Moments(2, CPU)
    for piece in values.split(70):
        moments.update(piece)
    torch.testing.assert_close(moments.std, values.double().std(0, correction=0).float())
    assert moments.inverse[1] == 1 and moments.mean[1] == 1000


def test_rare_ends_are_found_and_the_time_limit_is_not_learned():
    """Episodes of 1 and 3 steps end on reaching -1; those of 200 run into the time limit, which shows in the state."""
    buffer = ReplayBuffer(4000, 1, 1)
    for states, terminates in [
        ([-0.8, -1], True),
        ([-0.4, -0.6, -0.8, -1], True),
        *[(np.linspace(0, 1, 201), False)] * 15,
    ]:
        last = np.arange(1, len(states)) == len(states) - 1
        buffer.add(
            states[:-1], 0 * last, 100.0 * (last & terminates), states[1:], last & terminates, last & (not terminates)
        )
    parts, learner, _ = fit(buffer, 1000, "model.hidden=[32,32]", "model.batch_size=128")
    guess = predict(parts, [[-0.8], [-0.4], [0.5], [0.995]])
    assert guess.terminated.tolist() == [[1, 0, 0, 0]] * 2
    assert guess.reward.abs().max() == 0 and guess.end_reward[:, 0].tolist() == [100, 100]
    assert guess.state[0, 3].item() == pytest.approx(1, abs=0.004)  # the truncated row trained the model
    scores = learner.score(buffer, buffer._newest(buffer.size))
    assert scores["model/termination_recall"] == 1 and scores["model/termination_precision"] == 1


def test_a_constant_column_that_then_moves():
    buffer, states = ReplayBuffer(200, 2, 1), np.stack([np.linspace(0, 1, 101), np.full(101, 5.0)], 1)
    buffer.add(states[:-1], np.zeros(100), np.ones(100), states[1:], False)
    parts, learner, _ = fit(buffer, 50)
    buffer.add([1, 5], [0], 1, [1, 5.001], False)
    buffer.add([1, 5.001], [0], 1, [1, 5.001], False)
    scores = learner.score(buffer, buffer._newest(2))
    learner.observe(buffer, buffer._newest(2))
    scores |= learner.update(buffer, torch.Generator().manual_seed(0), 50)
    decision = parts.agent.act(np.array([[1, 5.001]]), np.ones(1, bool), parts.agent.planner.init(1), 0)
    assert np.isfinite([*scores.values(), *decision.values[0], *decision.stats["best_return"]]).all()


def test_the_model_learns_the_size_of_the_noise():
    rng, buffer = np.random.default_rng(0), ReplayBuffer(2000, 1, 1)
    states = rng.uniform(-1, 1, 2000)
    buffer.add(states, np.zeros(2000), np.zeros(2000), 2 * states + rng.normal(0, 0.1, 2000), False)
    model = fit(buffer, 600)[0].model
    zeros = torch.zeros(2, 1, 1)
    shift = model.step(zeros, zeros, zeros + 1).state - model.step(zeros, zeros).state
    assert shift.flatten().tolist() == pytest.approx([0.1, 0.1], rel=0.25)


def column(*numbers):
    return torch.tensor(numbers).view(-1, 1, 1)


def test_only_the_terminated_target_loses_its_bootstrap():
    rewards, dones, mask = column(1.0, 2.0, 3.0), column(0.0, 0.0, 1.0), column(True, True, True)
    assert window_targets(rewards, column(10.0, 10.0, torch.nan), dones, mask, 0.5).flatten().tolist() == [6, 7, 3]
    with pytest.raises(ValueError, match="one shape"):
        window_targets(rewards, torch.ones(3, 1), dones, mask, 0.5)


@pytest.mark.parametrize("terminates", [True, False])
def test_a_worked_out_value_function_is_a_fixed_point_of_the_targets(terminates):
    """Reward 1 a step for 5 steps: the value is 10 if the end is only a time limit, and less if it is real."""

    def value(states):
        return 10 * (1 - 0.9 ** (5 - states)) if terminates else torch.full_like(states, 10)

    buffer = ReplayBuffer(20, 1, 1)
    for t in list(range(5)) * 2:
        buffer.add([t], [0], 1, [t + 1], t == 4 and terminates, t == 4 and not terminates)
    w = buffer.sample_windows(64, 3)
    torch.testing.assert_close(
        window_targets(w.rewards, value(w.next_states), w.dones, w.mask, 0.9), value(w.states[:, 0])
    )


def test_the_value_learner_finds_that_function():
    buffer = ReplayBuffer(20, 1, 1)
    for t in range(10):
        for action in (-1, 1):
            buffer.add([t], [action], 1, [t + 1], t == 9)
    parts, _, _ = fit(buffer, 600, "discount=0.9", "value.horizon=2", "value.hidden=[32,32]", "value.batch_size=64")
    parts.learners()[1].update(buffer, torch.Generator().manual_seed(0), 500)
    states = torch.arange(10.0)
    torch.testing.assert_close(parts.value(states[:, None]), 10 * (1 - 0.9 ** (10 - states)), atol=0.4, rtol=0)


def test_values_near_the_best_tie_and_the_tie_goes_to_the_prior():
    """Rewards are constant, and the critics prefer large states, but only by less than half their scale."""
    buffer, rng = ReplayBuffer(200, 1, 1), np.random.default_rng(0)
    states, actions = rng.uniform(-1, 1, (2, 200))
    buffer.add(states, actions, np.ones(200), states + 0.1 * actions, False)
    parts = fit(buffer, 300, "model.sample_noise=false", "planner.population=64", "planner.iterations=4")[0]
    value, agent = parts.value, parts.agent
    value.prior.params.zero_()
    value.prior.layers[-1][1].fill_(-0.5)
    value.critics.params.zero_()
    for weight, _ in value.critics.layers:
        weight[:, 0, 0] = 0.5
    value.critics.layers[0][1][:, 0] = 1.0

    def action(high):
        value.tensors()["units"].copy_(torch.tensor([0.0, 100.0, -100.0, high]))
        return agent.act(np.zeros((1, 1)), np.ones(1, bool), agent.planner.init(1), 0).values[0, 0]

    assert action(high=1000.0) > 0.5
    assert action(high=60.0) == pytest.approx(-0.5, abs=0.1)
