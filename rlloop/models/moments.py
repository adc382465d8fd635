"""Running means and deviations."""

import torch
from torch import Tensor


class Moments:
    """Per-column statistics, summed in float64. `count`, `mean`, `std` and `inverse` change in place."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._sums = torch.zeros(3, size, dtype=torch.float64, device=device)  # count, mean, squared error
        self._table = torch.zeros(3, size, dtype=torch.float32, device=device)
        self.count = self._sums[0]
        self.mean, self.std, self.inverse = self._table
        self.inverse.fill_(1)

    def tensors(self) -> dict[str, Tensor]:
        return {"sums": self._sums, "table": self._table}

    def forget(self, columns: slice) -> None:
        """The next update starts them afresh."""
        self._sums[:, columns] = 0

    def update(self, values: Tensor, weights: Tensor | None = None) -> None:
        """values[M,C]; weights[M,C] of 0 leave an entry out."""
        values = values.double()
        weights = torch.ones_like(values) if weights is None else weights.double()
        count, mean, squares = self._sums
        count += weights.sum(0)
        before = (values - mean) * weights
        mean += before.sum(0) / count.clamp_min(1)
        squares += (before * (values - mean)).sum(0)
        std = (squares.clamp_min(0) / count.clamp_min(1)).sqrt()
        # A constant column is divided by 1, and a prediction of it is exactly its mean.
        constant = std <= 1e-7 * mean.abs() + 1e-30
        self._table.copy_(torch.stack([mean, std.where(~constant, 0), (1 / std).where(~constant, 1)]))
