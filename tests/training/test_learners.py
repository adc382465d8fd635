import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import first_decision, make_parts

from rlloop import ReplayBuffer
from rlloop.build.training import build_learners
from rlloop.data.sampler import Uniform
from rlloop.models.moments import Moments
from rlloop.training.returns import window_targets
from rlloop.training.schedule import Schedule

CPU = torch.device("cpu")


def fit(buffer, steps, *overrides):
    parts = make_parts(*overrides, states=buffer.state_dim, action_space=spaces.Box(-1, 1, (1,)))
    learner, _ = build_learners(parts)
    learner.observe(Uniform(buffer))
    return parts, learner, learner.update(Uniform(buffer), torch.Generator().manual_seed(0), steps)


def predict(parts, states):
    z = torch.tensor(states, dtype=torch.float32).expand(parts.model.members, -1, -1)
    return parts.model.step(z, torch.zeros(*z.shape[:2], 1))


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
    scores = learner.score(Uniform(buffer))
    assert scores["model/termination_recall"] == 1 and scores["model/termination_precision"] == 1


def test_a_constant_column_that_then_moves():
    buffer, states = ReplayBuffer(200, 2, 1), np.stack([np.linspace(0, 1, 101), np.full(101, 5.0)], 1)
    buffer.add(states[:-1], np.zeros(100), np.ones(100), states[1:], False)
    parts, learner, _ = fit(buffer, 50)
    buffer.add([1, 5], [0], 1, [1, 5.001], False)
    buffer.add([1, 5.001], [0], 1, [1, 5.001], False)
    scores = learner.score(Uniform(buffer).newest(2))
    learner.observe(Uniform(buffer).newest(2))
    scores |= learner.update(Uniform(buffer), torch.Generator().manual_seed(0), 50)
    decision = first_decision(parts.agent, [1, 5.001])
    assert np.isfinite([*scores.values(), *decision.action[0], *decision.stats["best_return"]]).all()


@pytest.mark.parametrize("overrides", [(), ("model.history=3",)])
def test_rows_that_are_worked_out_once_equal_those_worked_out_at_each_draw(overrides):
    rng, buffer = np.random.default_rng(0), ReplayBuffer(60, 2, 1)
    states = rng.normal(size=(91, 2))  # the ring wraps
    for t in range(90):
        buffer.add(states[t], rng.uniform(-1, 1, 1), rng.normal(), states[t + 1], t % 20 == 19)
    parts = make_parts(*overrides, states=2, action_space=spaces.Box(-1, 1, (1,)))
    learner, source = build_learners(parts)[0], Uniform(buffer, history=1 + parts.model.lookback)
    learner.observe(source)
    generator = torch.Generator().manual_seed(0)
    rows = source.draw((200,), generator)
    once, each = (learner._tabulator(source, draws, generator)(rows) for draws in (10_000, 1))
    torch.testing.assert_close(once, each)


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
    parts, _, _ = fit(
        buffer,
        600,
        "model.hidden=[32,32]",
        "discount=0.9",
        "value.horizon=2",
        "value.hidden=[32,32]",
        "value.batch_size=64",
    )
    build_learners(parts)[1].update(Uniform(buffer), torch.Generator().manual_seed(0), 1500)
    states = torch.arange(10.0)
    torch.testing.assert_close(parts.value(states[:, None]), 10 * (1 - 0.9 ** (10 - states)), atol=0.4, rtol=0)


def test_values_near_the_best_tie_and_the_tie_goes_to_the_prior():
    """Rewards are constant, and the critics prefer large states, but only by less than half their scale."""
    buffer, rng = ReplayBuffer(200, 1, 1), np.random.default_rng(0)
    states, actions = rng.uniform(-1, 1, (2, 200))
    buffer.add(states, actions, np.ones(200), states + 0.1 * actions, False)
    parts = fit(
        buffer, 300, "planner.offsets=false", "value.layer_norm=false", "planner.population=64", "planner.iterations=4"
    )[0]
    value, agent = parts.value, parts.agent
    value.actor.params.zero_()
    value.actor.layers[-1][1].fill_(-0.5)
    value.critics.params.zero_()
    for weight, _ in value.critics.layers:
        weight[:, 0, 0] = 0.5
    value.critics.layers[0][1][:, 0] = 1.0

    def action(high):
        value.tensors()["units"].copy_(torch.tensor([0.0, 100.0, -100.0, high]))
        value.rescale(torch.zeros(1), steps=0)
        return first_decision(agent, [0]).action[0, 0]

    assert action(high=1000.0) > 0.5
    assert action(high=60.0) == pytest.approx(-0.5, abs=0.1)


@pytest.mark.parametrize("broken", [[1, 3], list(range(32))], ids=["some", "all"])
def test_an_imagined_return_that_is_not_finite_is_left_out(broken):
    """Every step pays -1, so every return is near -10, and a NaN counted as 0 would be the best."""
    buffer, states = ReplayBuffer(50, 1, 1), np.linspace(-1, 1, 50)
    buffer.add(states, 0 * states, -np.ones(50), states, False, True)
    parts = fit(buffer, 100, "discount=0.9", "model.sample_noise=false")[0]
    learner, objective = build_learners(parts)[1], parts.agent.objective
    learner.update(Uniform(buffer), torch.Generator(), 1)
    parts.value.high.fill_(50)
    whole = objective.returns
    objective.returns = lambda *arguments: whole(*arguments).index_fill(0, torch.tensor(broken), torch.nan)
    metrics = learner.update(Uniform(buffer), torch.Generator(), 60)
    assert parts.value(torch.zeros(1, 1)).item() == pytest.approx(-10, abs=0.1)
    assert np.isfinite(list(metrics.values())).all()


@pytest.mark.parametrize("updates", [1, 500, 1000, 1250, 1750])
def test_held_out_rows_are_scored_and_then_train_however_short_the_run(updates):
    buffer, events = ReplayBuffer(100, 1, 1), []
    buffer.add(np.arange(100), np.zeros(100), np.zeros(100), np.arange(1, 101), False)  # one long episode

    class Spy:
        def __getattr__(self, name):
            return lambda source, rng=None, steps=0: events.append((name, len(source), steps)) or {}

    schedule = Schedule(
        Uniform(buffer), Spy(), None, torch.Generator(), 0, 1, 1, 1, offline_updates=updates, holdout=0.2
    )
    for _ in range(schedule.offline_rounds):
        schedule.offline_round()
    total, scored = 250 * schedule.offline_rounds, events.index(("score", 20, 0))
    assert events[0] == ("observe", 80, 0) and events[scored + 1] == ("observe", 20, 0)
    for part, rows, share in ((events[1:scored], 80, 0.8), (events[scored + 2 :], 100, 0.2)):
        assert {event[:2] for event in part} == {("update", rows)} and sum(event[2] for event in part) == share * total


def test_one_long_episode_is_held_out_in_blocks_of_time():
    buffer = ReplayBuffer(1010, 1, 1)
    buffer.add(np.arange(1010), np.zeros(1010), np.zeros(1010), np.arange(1, 1011), False, np.arange(1010) == 999)
    for seed in range(5):
        (held,) = Uniform(buffer).hold_out(0.1, torch.Generator().manual_seed(seed))[1].pieces(1010)
        assert 60 < len(held.states) < 110 and (held.states.diff(dim=0) != 1).sum() < 4
