"""Line charts as inline SVG, which needs no package, no script and no network."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np

_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 14, 8, 36  # margins, in pixels
_UNITS = ((2 * 86_400, 86_400, "days"), (3 * 3600, 3600, "hours"), (300, 60, "minutes"), (0, 1, "seconds"))


class Series(NamedTuple):
    label: str
    style: str  # a CSS class
    values: np.ndarray  # [N], or [2,N] for a band; NaN where there is none


def chart(title: str, series: Sequence[Series], period: float | None, size: tuple[int, int], first: int = 0) -> str:
    """Each series has a value for every sample from the `first` on. They are `period` seconds apart, if known."""
    (width, height), count = size, max(one.values.shape[-1] for one in series)
    _, seconds, unit = next(row for row in _UNITS if (period or 0) * count >= row[0])
    times = (first + np.arange(count)) * (period / seconds if period else 1)
    shown = np.concatenate([one.values[np.isfinite(one.values)] for one in series] + [np.zeros(0)]).astype(float)
    low, high = (shown.min(), shown.max()) if len(shown) else (0.0, 1.0)
    spare = 0.06 * (high - low) or 0.1 * abs(high) or 1.0
    low, high, end = low - spare, high + spare, max(times[-1], 1e-30)

    def x(time: np.ndarray | float) -> np.ndarray:
        return np.asarray(_LEFT + time / end * (width - _LEFT - _RIGHT))

    def y(value: np.ndarray | float) -> np.ndarray:
        return np.asarray(_TOP + (high - value) / (high - low) * (height - _TOP - _BOTTOM))

    parts = [
        f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{width - _RIGHT}"/>'
        f'<text x="{_LEFT - 6}" y="{y(tick) + 4:.1f}" text-anchor="end">{tick:.6g}</text>'
        for tick in _ticks(low, high, height // 45)
    ]
    parts += [
        f'<text x="{x(tick):.1f}" y="{height - _BOTTOM + 15}" text-anchor="middle">{tick:.6g}</text>'
        for tick in _ticks(0, end, width // 90)
    ]
    parts.append(
        f'<text x="{x(end / 2):.1f}" y="{height - 4}" text-anchor="middle">{unit if period else "rows"}</text>'
    )
    for one in series:
        along, values = x(times[: one.values.shape[-1]]), y(one.values.astype(float))
        if values.ndim == 2:
            along, values = np.append(along, along[::-1]), np.append(values[0], values[1, ::-1])
        parts.append(f'<path class="{one.style}" d="{_path(along, values)}"/>')
    labels = {one.label: one.style for one in series if one.label}
    legend = "".join(f'<span><i class="{style}"></i>{escape(label)}</span>' for label, style in labels.items())
    picture = f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f"<figure><figcaption><b>{escape(title)}</b>{legend}</figcaption>{picture}</figure>"


def _path(along: np.ndarray, values: np.ndarray) -> str:
    """A value with no neighbours is a dot."""
    known = np.isfinite(values)
    joined = np.append(False, known[:-1])[known]
    points = zip(joined, along[known], values[known], strict=True)
    return "".join(f"L{x:.1f} {y:.1f}" if follows else f"M{x:.1f} {y:.1f}h0" for follows, x, y in points)


def _ticks(low: float, high: float, most: int) -> list[float]:
    power = 10 ** math.floor(math.log10((high - low) / most))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= most + 1)
    return [k * step for k in range(math.ceil(low / step), math.floor(high / step) + 1)]
