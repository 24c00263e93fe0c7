"""Small networks from 14×14 images, given flat, to features. None knows of lightning_fk."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn


def mlp(normalised: bool = False) -> nn.Module:
    """196-128-64. If `normalised`, here and below, a LayerNorm comes before each ReLU."""
    return nn.Sequential(
        *(nn.Linear(196, 128), _norm(128, normalised), nn.ReLU()),
        *(nn.Linear(128, 64), _norm(64, normalised), nn.ReLU()),
    )


def deep_mlp(normalised: bool = False, *, depth: int, he: bool = False) -> nn.Module:
    """`depth` layers of 64, with torch's own first weights or with those of He et al. (2015)."""
    linears = [nn.Linear(*pair) for pair in pairwise([196] + depth * [64])]
    for linear in linears if he else ():
        nn.init.kaiming_normal_(linear.weight)
    return nn.Sequential(*(part for x in linears for part in (x, _norm(64, normalised), nn.ReLU())))


def cnn(normalised: bool = False) -> nn.Module:
    """Two 3×3 convolutions of stride 2 with 16 and 32 channels, and a layer of 64."""
    return nn.Sequential(
        nn.Unflatten(1, (1, 14, 14)),
        *(nn.Conv2d(1, 16, 3, 2, 1), _norm((16, 7, 7), normalised), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, 1), _norm((32, 4, 4), normalised), nn.ReLU()),
        nn.Flatten(),
        *(nn.Linear(512, 64), _norm(64, normalised), nn.ReLU()),
    )


class Block(nn.Module):
    """A pre-norm transformer block of width 64, with two heads and 128 ReLU units."""

    def __init__(self, normalised: bool) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(64), nn.MultiheadAttention(64, 2, batch_first=True)
        self.mlp = nn.Sequential(
            nn.LayerNorm(64),
            *(nn.Linear(64, 128), _norm(128, normalised), nn.ReLU()),
            nn.Linear(128, 64),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm(tokens)
        tokens = tokens + self.attention(normed, normed, normed, need_weights=False)[0]
        return tokens + self.mlp(tokens)


class VisionTransformer(nn.Module):
    """Two blocks on four patches of 7×7, and the mean of their normalised outputs."""

    def __init__(self, normalised: bool = False) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Linear(49, 64), nn.Parameter(0.2 * torch.randn(4, 64))
        self.blocks = nn.Sequential(Block(normalised), Block(normalised))
        self.norm = nn.LayerNorm(64)

    def forward(self, images: Tensor) -> Tensor:
        patches = images.view(-1, 2, 7, 2, 7).transpose(2, 3).reshape(-1, 4, 49)
        return self.norm(self.blocks(self.embedding(patches) + self.positions)).mean(dim=1)


def _norm(shape: int | tuple[int, ...], is_wanted: bool) -> nn.Module:
    return nn.LayerNorm(shape) if is_wanted else nn.Identity()


WIDTH = 64  # of the features of each
NETWORKS = {"MLP": mlp, "CNN": cnn, "ViT": VisionTransformer}
DEEP_NETWORKS = {
    "8 layers": partial(deep_mlp, depth=8),
    "12 layers": partial(deep_mlp, depth=12),
    "12 layers, He": partial(deep_mlp, depth=12, he=True),
}
