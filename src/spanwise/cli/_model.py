"""The demo's byte-level transformer. It is given its attention as a function, so that two can be compared."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat((a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()), -1).to(x.dtype)


class _Layer(nn.Module):
    def __init__(self, heads: int, dim: int) -> None:
        super().__init__()
        width, self.heads = heads * dim, heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, angles: Tensor, attend: Attend) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).unbind(2)
        x = x + self.out(attend(_rotate(q, angles), _rotate(k, angles), v).flatten(2))
        return x + self.mlp(x)


class ByteModel(nn.Module):
    def __init__(self, layers: int, heads: int, dim: int) -> None:
        super().__init__()
        self.dim = dim
        self.embedding = nn.Embedding(256, heads * dim)
        self.layers = nn.ModuleList(_Layer(heads, dim) for _ in range(layers))
        self.logits = nn.Sequential(nn.LayerNorm(heads * dim), nn.Linear(heads * dim, 256))

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        frequencies = 10_000 ** -(torch.arange(0, self.dim, 2, device=tokens.device) / self.dim)
        angles = positions[:, :, None, None] * frequencies
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, angles, attend)
        return self.logits(x)
