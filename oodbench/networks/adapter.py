"""Gao et al., CLIP-Adapter: Better Vision-Language Models with Feature Adapters, 2021."""

from torch import Tensor, nn


class Adapter(nn.Module):
    """Blends an embedding with a bottleneck's output for it."""

    def __init__(self, width: int, reduction: int, ratio: float) -> None:
        super().__init__()
        hidden = max(1, width // reduction)
        self.down, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(hidden, width, bias=False)
        self.ratio = ratio

    def forward(self, embeddings: Tensor) -> Tensor:
        return embeddings.lerp(self.up(self.down(embeddings).relu()).relu(), self.ratio)
