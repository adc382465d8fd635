"""What the encoder minimises: a code that gives back its picture, predicts what follows, and changes smoothly."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, huber_loss

from rlloop.envs.columns import Columns
from rlloop.models.encoder import Encoder

CODE_NOISE = 0.1
_BLUR = 1 / 14  # a Gaussian's deviation, over the picture's longer side
_SHARP = 0.2  # the share of the reconstruction error that is not blurred
_AHEAD, _PAID, _SMALL = 0.3, 0.1, 1e-3  # beside that error: the next code's, the outcome's, and the code's size
_CURVATURE, _STRAIGHTEST = 0.05, 0.02  # the code's weight is the first, over the pictures' own or at least the second
_TINY = 1e-12


class Triples(NamedTuple):
    """The first three are [3B,*]: B earlier readings, B present ones and B next ones. The rest are the B steps'."""

    frames: Tensor
    vectors: Tensor
    noise: Tensor  # for the codes
    actions: Tensor
    rewards: Tensor
    dones: Tensor
    known: Tensor  # whether there is a next reading
    consecutive: Tensor  # and an earlier one too


def encoder_loss(codes: Tensor, encoder: Encoder, batch: Triples) -> tuple[Tensor, Tensor]:
    """codes[3B,C] -> the loss, and the reconstruction's squared error.

    Pixel by pixel, a thin object that is slightly misplaced is as wrong as one far away, so errors also count blurred.
    Velocities are read from differences of codes, so their path is straightened (Goroshin et al., 2015), as far as the
    pictures' own is straight: a board whose pieces jump must not pay for that.
    """
    count, noisy = len(batch.actions), codes + batch.noise
    miss = encoder.paint(noisy[-count:]) - batch.frames[-count:]
    error, coarse = miss.square().mean(), blurred(encoder.columns, batch.frames)
    spread = coarse.square().mean().clamp_min(_TINY)
    coarse_error = blurred(encoder.columns, miss).square().mean() * (batch.frames.square().mean() / spread)
    own = _curvature(coarse, batch.consecutive) / spread
    curvature = _curvature(codes, batch.consecutive) * (_CURVATURE / own.clamp_min(_STRAIGHTEST))

    before, now, _ = torch.cat([batch.vectors, noisy], 1).chunk(3)
    predicted = encoder.foretell(torch.cat([now, now - before, batch.actions], 1))
    (change, reward, end), (_, code, following) = predicted.split([encoder.code, 1, 1], 1), codes.chunk(3)
    ahead = ((code + change - following).square() * batch.known).mean()
    paid = huber_loss(reward, batch.rewards) + binary_cross_entropy_with_logits(end, batch.dones)
    total = coarse_error.lerp(error, _SHARP) + curvature + _AHEAD * ahead + _PAID * paid
    return total + _SMALL * codes.square().mean(), error


def blurred(columns: Columns, pixels: Tensor) -> Tensor:
    """pixels[M,*] -> [M,*], with one sample for each deviation of the blur."""
    parts = []
    for planes in columns.planes(pixels):
        deviation = _BLUR * max(planes.shape[2:])
        rows, across = (_gaussian(side, deviation, pixels.device) for side in planes.shape[2:])
        parts.append(((planes @ across.T).mT @ rows.T).flatten(1))
    return torch.cat(parts, 1)


def _curvature(x: Tensor, consecutive: Tensor) -> Tensor:
    """The mean squared second difference of x[3B,*]."""
    before, now, after = x.chunk(3)
    return ((after - 2 * now + before).square() * consecutive).mean()


@cache
def _gaussian(side: int, deviation: float, device: torch.device) -> Tensor:
    """[samples,side]"""
    places = torch.arange(side, dtype=torch.float32, device=device)
    centres = torch.linspace(0, side - 1, min(int(side / deviation) + 1, side), dtype=torch.float32, device=device)
    weights = (-0.5 * ((centres[:, None] - places) / deviation).square()).softmax(1)
    return weights.where(weights > 1e-6, 0)  # smaller ones would make slow denormals
