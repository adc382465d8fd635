"""Finds the rows of an imported dataset that are no step of its env: unmarked resets and sentinels."""

import math

import numpy as np
import torch

from rlloop.data.buffer import ReplayBuffer
from rlloop.data.outliers import detached, error_codes
from rlloop.data.regression import actions_are_late, thinned
from rlloop.support.errors import UserError

_JUMP, _RARE = 5, 0.06  # a jump is this many times the change that all but this share of the steps stay under
_SAMPLE = 2**20  # numbers looked at together
_NEIGHBOURS, _SEARCHED = 16, 2**28  # rows that a jump is compared with; the most products in the search for them


def screen(buffer: ReplayBuffer, declared: np.ndarray, numbers: np.ndarray) -> list[str]:
    """Takes those rows out of a buffer that has not wrapped, and says so.

    declared[2,O] are the observations' bounds, and `numbers` are the stored rows' own in the log.
    """
    told = []
    for find, cause in (
        (lambda: _sentinels(buffer, declared), "hold a value far from all others, as a sensor's error code is"),
        (lambda: _resets(buffer), "jump as resets do; set timeouts on each episode's last row"),
    ):
        if buffer.size and (found := find()).any():
            listed = ", ".join(map(str, numbers[found][:8])) + ", ..." * bool(found.sum() > 8)
            told.append(f"{found.sum():,} row(s) are left out: row {listed}. They {cause}")
            buffer._keep(torch.from_numpy(~found))
            numbers = numbers[~found]
    rows = slice(min(buffer.size, 16 * _SAMPLE // buffer.states.shape[1]))
    obs, actions, after = (x[rows].cpu().numpy() for x in (buffer.states, buffer.actions, buffer.next_states))
    if actions_are_late(obs, actions, (after[:-1] == obs[1:]).all(1)):
        raise UserError("its actions are a row late: a row must hold the action that came after its observation")
    return told


def _sentinels(buffer: ReplayBuffer, declared: np.ndarray) -> np.ndarray:
    """[N]. A value within finite bounds, or a common one, belongs to the env."""
    rewards, dones = (x[: buffer.size, 0].cpu().numpy() for x in (buffer.rewards, buffer.dones))
    found = error_codes(rewards) & (dones == 0)
    before, after = (x[: buffer.size].cpu().numpy() for x in (buffer.states, buffer.next_states))
    ends = np.array([before.min(0), before.max(0), after.min(0), after.max(0)])
    for i, sample in enumerate(np.vstack([thinned(before, 2000), ends]).astype(float).T):
        if (far := detached(sample, 30)).any() and len(np.unique(sample[far])) < 5 and len(np.unique(sample)) > 50:
            body = sample[~far]
            low, high = body.min() - 10 * np.ptp(body), body.max() + 10 * np.ptp(body)
            if np.abs(declared[:, i]).max() < 1e30:
                low, high = min(low, declared[0, i]), max(high, declared[1, i])
            outside = (np.minimum(before[:, i], after[:, i]) < low) | (np.maximum(before[:, i], after[:, i]) > high)
            found |= outside & (outside.mean() < 0.5)
    return found


def _resets(buffer: ReplayBuffer) -> np.ndarray:
    """[N]: the rows that jump, where their nearest neighbours do not, as they would at a wall."""
    states, next_states = buffer.states[: buffer.size], buffer.next_states[: buffer.size]
    piece = _SAMPLE // states.shape[1]
    sample = torch.randperm(buffer.size, generator=torch.Generator().manual_seed(0))[:piece]
    usual = (next_states[sample] - states[sample]).abs().quantile(1 - _RARE, dim=0)
    moving, sizes = usual > 0, []
    if not moving.any():
        return np.zeros(buffer.size, bool)
    for before, after in zip(states.split(piece), next_states.split(piece), strict=True):
        ratios = (after - before).abs()[:, moving] / usual[moving]
        sizes.append(ratios.topk(math.ceil(ratios.shape[1] / 3)).values[:, -1])  # a third of the columns go this far
    size, going = torch.cat(sizes), buffer.dones[: buffer.size, 0] == 0
    found, last = (size > _JUMP) & going, buffer.truncated[: buffer.size, 0] & going
    if (rows := found.nonzero()[:, 0]).numel():
        sample = sample[: max(_SEARCHED // (len(rows) * states.shape[1]), 1000)]
        scale = states[sample].std(0).clamp_min(1e-30)
        for some in rows.split(max(1, 4 * _SAMPLE // len(sample))):
            apart = torch.cdist((states[some] - states[0]) / scale, (states[sample] - states[0]) / scale)
            nearest = apart.topk(min(_NEIGHBOURS + 1, len(sample)), largest=False).indices[:, 1:].to(sample.device)
            found[some] = (size[sample[nearest]] > size[some, None] / 3).sum(1) < 2
    # Flags that are a row late put a reset in every episode's last row, where smaller jumps are telling too.
    if last.sum() > 2 and size[last].median() > _JUMP / 2:
        found |= last & (size > 1)
    return found.cpu().numpy()
