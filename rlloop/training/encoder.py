"""Trains the encoder in bursts. Between them it stands still, so each frame's code is worked out once."""

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from rlloop.data.frames import FrameBuffer
from rlloop.data.sampler import Uniform
from rlloop.envs.actions import Actions
from rlloop.models.encoder import Encoder
from rlloop.models.moments import Moments
from rlloop.protocols import Metrics
from rlloop.support.state import nest
from rlloop.training.encoder_loss import CODE_NOISE, Triples, encoder_loss
from rlloop.training.optimiser import AutogradOptimiser, falling_rates

_GROWTH = 0.25  # of the rows, between two bursts
_BURST, _BATCH, _RATE = 600, 32, 2e-3  # a burst's most gradient steps, their size, and their first learning rate
_BLOCK = 64  # frames that are encoded together


class Codes:
    """Each stored frame's code. Rounding depends on a batch's size, so frames go in fixed blocks, and resumes agree."""

    def __init__(self, encoder: Encoder, buffer: FrameBuffer) -> None:
        self._encoder, self._frames, self._done = encoder, buffer.frames, 0
        self._table = torch.zeros(0, encoder.code, dtype=torch.float32, device=buffer.device)
        self._first = 0  # the serial number of the table's first row

    def __call__(self, rows: Tensor) -> Tensor:
        """Filed observations[*,*] -> the same, encoded."""
        serials = self._frames.serials(rows[..., -1])
        if serials.numel() and int(serials.max()) >= self._done:
            self.catch_up()
        return torch.cat([rows[..., :-1], self._table[(serials - self._first).clamp(0, len(self._table) - 1)]], -1)

    def forget(self) -> None:
        self._done = 0

    def catch_up(self) -> None:
        encoder, oldest, count = self._encoder, self._frames.oldest, self._frames.count
        if count - self._first > len(self._table):
            kept = self._table[oldest - self._first :]
            self._table, self._first = pad(kept, (0, 0, 0, 2 * (count - oldest) - len(kept))), oldest
        for block in range(max(self._done, oldest) // _BLOCK * _BLOCK, count, _BLOCK):
            start, end = max(block, oldest), min(block + _BLOCK, count)
            pixels = pad(self._frames.pixels(range(start, end)), (0, 0, start - block, block + _BLOCK - end))
            codes = encoder(encoder.normalise(pixels.to(encoder.params.device)))
            self._table[start - self._first : end - self._first] = codes[start - block : end - block]
        self._done = count


class EncoderLearner:
    def __init__(self, encoder: Encoder, buffer: FrameBuffer, actions: Actions, updates: float) -> None:
        self._encoder, self._frames, self._actions, self._updates = encoder, buffer.frames, actions, updates
        self._source, self.codes = Uniform(buffer), Codes(encoder, buffer)
        self._optimiser = AutogradOptimiser(encoder, 1e-2)  # type: ignore[arg-type]
        self._units = Moments(encoder.columns.vectors + 1, actions.device)  # of the vector parts and the reward
        self._taught = torch.zeros((), dtype=torch.int64)  # the count of rows at the last burst

    def tensors(self) -> dict[str, Tensor]:
        return {"taught": self._taught} | nest(adam=self._optimiser.tensors(), units=self._units.tensors())

    def update(self, rng: Generator, steps: int = 0) -> Metrics:
        """A burst, if the rows have grown enough since the last one, or `steps` says so."""
        source, taught = self._source, int(self._taught)
        if steps or source.added - taught >= _GROWTH * min(taught, len(source)):
            for new in source.newest(source.added - taught).pieces(8192):
                self._units.update(torch.cat([new.states[:, :-1], new.rewards], 1).to(self._actions.device))
            if not taught:
                self._look(rng)
            self._taught.fill_(source.added)
            steps = max(1, round(self._updates * (steps or min(_BURST, 2 * (source.added - taught)))))
            rates = falling_rates(_RATE, steps, self._actions.device)
            errors = torch.stack([self._step(rng, rate) for rate in rates])
            self.codes.forget()
            self.codes.catch_up()
            return {"model/picture_error": float(errors[-20:].mean())}
        self.codes.catch_up()
        return {}

    def _look(self, rng: Generator) -> None:
        pixels = self._frames.unfiled(self._source.rows(self._source.draw((512,), rng)).states)[1].float()
        self._encoder.background.copy_(pixels.mean(0))
        span = float(pixels.max() - pixels.min()) or 255
        self._encoder.contrast.fill_(1 / max(float(pixels.var(0).mean().sqrt()), 0.05 * span))

    def _step(self, rng: Generator, rate: Tensor) -> Tensor:
        """On B pairs of steps: three frames each."""
        encoder, units, device = self._encoder, self._units, self._actions.device
        steps = self._source.windows(self._source.draw((_BATCH,), rng), 2)
        seen = torch.stack([steps.states[:, 0], steps.states[:, 1], steps.next_states[:, 1]])
        vectors, pixels = (x.to(device) for x in self._frames.unfiled(seen.flatten(0, 1)))
        actions, rewards, dones, known, inside = (
            x[:, 1].to(device) for x in (steps.actions, steps.rewards, steps.dones, steps.known, steps.mask)
        )
        vectors, rewards = (
            (vectors - units.mean[:-1]) * units.inverse[:-1],
            (rewards - units.mean[-1]) * units.inverse[-1],
        )
        frames = encoder.normalise(pixels)
        noise = frames.new_empty(len(frames), encoder.code).normal_(std=CODE_NOISE, generator=rng)
        batch = Triples(frames, vectors, noise, self._actions.encode(actions), rewards, dones, known, known * inside)
        return self._optimiser.step(encoder_loss, frames, encoder, batch, rate=rate)
