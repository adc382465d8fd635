"""Whether an env hides some of its state, judged from its first steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlloop.protocols import Steps

LONGEST, ROWS = 9, 400  # the history and the rows to give `assess`
_BLOCK, _FEWEST = 5, 60  # rows that are left out together, and that a verdict needs
_RIDGES = (1e-4, 1e-2, 0.3)
_POOR = 0.1  # the share of a change's variance that must be left unexplained, for memory to be worth its cost
_BETTER = 0.4  # and memory must cut that to this share of itself, in `_SHARE` of the columns
_FAIR, _EXACT = 0.01, 0.01  # or in any one column, from this share to next to nothing
_SHARE = 0.35
_CLEAN = 0.03  # with more left unexplained than this, a few steps of memory are too few
_GENTLE = 0.15  # actions that change by less, of half their range, are a controller's and not a random warm-up's
_DROWNED = 0.8  # a column is mostly sensor noise if this share is unexplained, and memory cuts that to this share
_KEPT, _OF_GAUSSIAN = 0.9, 0.62  # the share of misses that count, and their mean square if all are Gaussian
_STEADY = 0.4  # second differences' median size over their root mean square, which is 0.67 for Gaussian noise
_STILL = 0.9  # a column that stands still in this share of the steps, and otherwise jumps, is no output


class Memory(NamedTuple):
    history: int = 1
    slow: bool = False  # whether a few steps are too few, or may be: dead time, or noise that needs filtering
    held: tuple[int, ...] = ()  # columns that change only now and then
    noisy: bool = False  # whether what is left unexplained comes at every step, as noise does and contacts do not


def assess(steps: Steps, normalised: Tensor, earlier: Tensor) -> Memory:
    """Rows in order of time, with their past, and their actions as normalised[M,A] and earlier[M,LONGEST-1,A].

    A fit with no memory must be free to bend. A linear one would gain from memory in any nonlinear env.
    """
    assert steps.past is not None
    obs, size = steps.states.double(), steps.states.shape[1]
    changes, readings = steps.next_states - obs, torch.cat([obs[:, None], steps.past[..., :size]], 1)
    moving = (changes == 0).double().mean(0) < _STILL
    ages = readings[..., 0].isfinite().sum(1) * steps.known[:, 0]

    def errors(history: int, age: int) -> Tensor:
        rows, lags = ages >= age, [readings[:, :history].diff(dim=1), earlier[:, : history - 1]]
        inputs = torch.cat([obs, normalised, *(x.flatten(1) for x in lags)], 1)
        return _left_out(inputs[rows], changes[rows][:, moving])

    def helps(before: Tensor, after: Tensor, poor: float = _POOR) -> bool:
        gains, cures = (before > poor) & (after < _BETTER * before), (before > _FAIR) & (after < _EXACT * before)
        return bool(gains.double().mean() >= _SHARE or cures.any())

    if (ages >= 3).sum() < _FEWEST or not moving.any() or (plain := errors(1, 3)).max() < _FAIR:
        return Memory()
    found = {2: errors(2, 3), 3: errors(3, 3)}
    history, best = 3 if helps(found[2], found[3], _POOR / 4) else 2, torch.minimum(*found.values())
    # Gentle actions hide dead time and drown in sensor noise, so what is left unexplained may be either.
    gentle = (normalised - earlier[:, 0])[ages >= 3].square().mean().sqrt() < _GENTLE
    slow = gentle & ((plain > _CLEAN) & (best > _EXACT * plain)).any()
    history = history if helps(plain, best) else 1
    if (ages >= LONGEST).sum() >= 2 * _FEWEST:
        before, after = errors(history, LONGEST), errors(LONGEST, LONGEST)
        slow |= ((before > _DROWNED) & (after < _DROWNED * before)).any()
        if history > 1:  # dead time, however exact the readings
            slow |= (after < _BETTER * before)[plain > _FAIR].any()
        elif helps(before, after):
            history = LONGEST
    slow |= history > 1 and best[plain > _FAIR].mean() > _CLEAN
    bends = (changes + readings[:, :2].diff(dim=1)[:, 0])[ages >= 3][:, moving].abs()
    noisy = (bends.median(0).values > _STEADY * bends.square().mean(0).sqrt())[plain > _CLEAN].any()
    return Memory(history, bool(slow), tuple((~moving).nonzero()[:, 0].tolist()), bool(noisy))


def _left_out(inputs: Tensor, targets: Tensor) -> Tensor:
    """inputs[M,F], targets[M,C] -> [C]: the share of each target's variance that the best of a few kernel
    regressions leaves, on blocks of rows that it was not fitted to."""
    count = len(inputs) // _BLOCK * _BLOCK
    x, y = ((v - v.mean(0)) / v.std(0).clamp_min(1e-30) for v in (inputs[:count], targets[:count]))
    straight = 1 + x @ x.T / x.shape[1]
    found = []
    for kernel in (straight, straight + (-torch.cdist(x, x).square() / (4 * x.shape[1])).exp()):
        for ridge in _RIDGES:
            inverse = torch.linalg.inv(kernel + ridge * torch.eye(count).to(x))
            blocks = inverse.view(-1, _BLOCK, count // _BLOCK, _BLOCK).diagonal(dim1=0, dim2=2).movedim(2, 0)
            misses = torch.linalg.solve(blocks, (inverse @ y).unflatten(0, (-1, _BLOCK)))
            # The largest are left out: a few collisions are not hidden state, though the past may hint at them.
            smallest = misses.flatten(0, 1).square().sort(0).values[: int(_KEPT * count)]
            found.append(smallest.mean(0) / _OF_GAUSSIAN)
    return torch.stack(found).amin(0)
