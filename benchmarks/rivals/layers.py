"""`compare` against pytorch-cka, on every residual block of ResNet-18 and of ResNet-50.

To leave the forward passes out, a `Replay` stands in for each network.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

import lightning_fk as fk
from benchmarks.performance import memory
from benchmarks.rivals import data

# The side of the images and the batch size. A side of 0 stands for maps that were pooled before.
CASES = (224, 64), (64, 64), (0, 256)
CHECKED = (0, 0), (3, 6), (7, 15)  # the pairs of blocks that are set against the n×n formula
# Each block's features and map. `compare` would copy them, to put them back, if a model held them.
STORED: WeakKeyDictionary[nn.Module, list[tuple[Tensor, Tensor]]] = WeakKeyDictionary()


class Replay(nn.Module):
    """For the samples with the given numbers, passes a map through each of its `blocks`.

    The map has the shape that the network gives to images of this `side`, and holds the network's
    cached features at one position. So its mean and its flattened form have the same CKA.
    """

    def __init__(self, features: data.Features, side: int, batch_size: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Identity() for _ in features.layers)
        STORED[self] = []
        for name, rows in features.layers.items():
            stage = int(name.removeprefix("layer")[0])
            places = (side // 2 ** (stage + 1),) * 2 if side else ()
            STORED[self].append((rows, torch.empty(batch_size, rows.shape[1], *places).fill_(0)))

    @property
    def names(self) -> list[str]:
        return [f"blocks.{number}" for number in range(len(self.blocks))]

    def forward(self, numbers: Tensor) -> None:
        for block, (rows, maps) in zip(self.blocks, STORED[self], strict=True):
            maps = maps[: len(numbers)]
            maps.view(*maps.shape[:2], -1)[:, :, 0] = rows[numbers[:, 0]]
            block(maps)


def by_ours(one: Replay, other: Replay, batches: list) -> Tensor:
    layers = {"one": one.names, "other": other.names}
    models = {"one": one, "other": other}
    found = fk.compare(models, batches, layers=layers, head=False, progress=False)
    return found.cka("one", "other")


def by_pytorch_cka(one: Replay, other: Replay, batches: list) -> Tensor:
    from cka import compute_cka

    layers = {"layers": one.names, "model2_layers": other.names}
    (matrix,) = compute_cka(one, other, [batches], **layers, device="cpu", progress=False)
    return matrix


def by_the_formula(one: Tensor, other: Tensor) -> float:
    """The unbiased CKA from whole, U-centred Gram matrices (Székely and Rizzo 2014)."""

    def centred(rows: Tensor) -> Tensor:
        array, n = rows.double().numpy(), len(rows)
        gram = torch.from_numpy(array @ array.T).fill_diagonal_(0)
        sums = gram.sum(dim=0) / (n - 2)
        gram.sub_(sums).sub_(sums[:, None]).add_(sums.sum() / (n - 1)).fill_diagonal_(0)
        return gram.div_(gram.norm()).flatten()

    return float(centred(one) @ centred(other))


def measured(work: Callable[[], Tensor]) -> tuple[Tensor, float, float]:
    """The result, the seconds of processor time, and the rise in resident memory in MiB."""
    start, rises = time.process_time(), []
    with memory.noting_rise(rises):
        result = work()
    return result, time.process_time() - start, rises[0] / 2**20


def table(cache: Path) -> Iterator[str]:
    networks = [data.clothes(cache, name) for name in (data.RESNET_18, data.RESNET_50)]
    first, second = (list(network.layers.values()) for network in networks)
    truths = {pair: by_the_formula(first[pair[0]], second[pair[1]]) for pair in CHECKED}
    labels = networks[0].labels
    yield "| images | batch | tool | seconds | added MiB | largest error |"
    yield "| --- " * 6 + "|"
    for side, size in CASES:
        models = [Replay(network, side, size) for network in networks]
        numbers = torch.arange(len(labels))[:, None]
        batches = list(zip(numbers.split(size), labels.split(size), strict=True))
        for tool, route in (("ours", by_ours), ("pytorch-cka", by_pytorch_cka)):
            matrix, seconds, rise = measured(partial(route, *models, batches))
            error = max(abs(float(matrix[pair]) - truth) for pair, truth in truths.items())
            images = f"{side}×{side}" if side else "pooled before"
            yield f"| {images} | {size} | {tool} | {seconds:.1f} | {rise:,.0f} | {error:.0e} |"
