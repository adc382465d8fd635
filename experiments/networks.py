"""A network such as a researcher would bring."""

from torch import Tensor, nn


class Residual(nn.Module):
    """Residual blocks, each behind a LayerNorm."""

    def __init__(self, in_features: int, out_features: int, width: int = 64, blocks: int = 2) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(in_features, width), nn.Linear(width, out_features)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(blocks)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)
