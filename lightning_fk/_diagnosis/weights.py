"""How far the weights have moved, from a fixed sample of the entries of each."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_fk._diagnosis.blocks import main_blocks
from lightning_fk._features.sharding import own_part
from lightning_fk._torch import is_strided

Samples = dict[str, NDArray[np.float64]]  # by the name of the weight

ENTRIES = 1024  # of each weight, at most
_MATRICES, _LEAST_SIDE, _CORNER, _OUTLIER = 8, 16, 128, 1.2


class Weight(NamedTuple):
    """One parameter. Under FSDP2 its `places` are within this rank's shard."""

    tensor: Tensor
    block: str
    places: Tensor  # (m,) the flat indices of the sampled entries

    @property
    def is_matrix(self) -> bool:
        return self.tensor.ndim > 1

    def entries(self, of: Tensor | None = None) -> Tensor:
        """(m,) the sampled entries, or the same ones of a tensor of this shape."""
        whole = own_part(self.tensor if of is None else of).detach()
        return torch.take(whole, self.places) if len(self.places) < whole.numel() else whole.ravel()


class Weights:
    """The parameters of a model by name, each with its main block."""

    def __init__(self, model: nn.Module) -> None:
        self.blocks: dict[str, nn.Module] = {}
        self.by_name: dict[str, Weight] = {}
        self._model = model
        self._identity: object = None

    def refresh(self) -> None:
        """Follow modules and parameters that were replaced, moved or have only now got a shape."""
        # FSDP2 swaps a shard for the whole weight while its module runs.
        shards = {n: w.tensor for n, w in self.by_name.items() if hasattr(w.tensor, "to_local")}
        named = dict[str, Tensor](self._model.named_parameters()) | shards
        named = {name: tensor for name, tensor in named.items() if _can_be_sampled(tensor)}
        identity = [(name, id(x), x.shape, x.device) for name, x in named.items()]
        if identity != self._identity:
            self._identity, self.blocks = identity, main_blocks(self._model)
            self.by_name = {
                name: Weight(tensor, _block_of(name, self.blocks), _places_in(own_part(tensor)))
                for name, tensor in named.items()
            }

    def change(
        self, start: Samples, now: Samples, names: Iterable[str], least_scale: float = 0.0
    ) -> dict[str, float]:
        """‖θ − θ₀‖/‖θ₀‖ for each block, where θ is the weights among `names` in that block.

        A standard initialisation gives a weight of k rows the norm √k. That is the ‖θ₀‖ of a weight
        that starts at zero, and `least_scale` times it is the least for any.
        """
        squares: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for name in filter(now.__contains__, names):
            weight, first = self.by_name[name], start[name]
            share = len(first) / weight.tensor.numel()
            standard = len(weight.tensor) if weight.tensor.ndim else 1
            with np.errstate(all="ignore"):
                moved, size = (float(x @ x) / share for x in (now[name] - first, first))
            squares[weight.block][0] += moved
            squares[weight.block][1] += max(size or standard, least_scale**2 * standard)
        return {block: math.sqrt(moved / size) for block, (moved, size) in squares.items()}

    def look_trained(self) -> bool:
        """Whether a quarter of the largest matrices are unlike those of a random initialisation."""
        matrices = (own_part(w.tensor).detach() for w in self.by_name.values() if w.is_matrix)
        wide = [x for x in matrices if min(len(x), x[0].numel()) >= _LEAST_SIDE]
        largest = sorted(wide, key=Tensor.numel, reverse=True)[:_MATRICES]
        return bool(largest) and 4 * sum(map(_has_outlier, largest)) >= len(largest)


def _has_outlier(matrix: Tensor) -> bool:
    """Whether a corner of `matrix` has a singular value that independent entries would not give.

    For m×n such entries with a root mean square σ, the largest is close to σ·(√m + √n).
    """
    corner = matrix[:_CORNER].flatten(1)[:, :_CORNER].cpu().double().nan_to_num(0, 0, 0)
    edge = corner.square().mean().sqrt() * sum(map(math.sqrt, corner.shape))
    return bool(torch.linalg.matrix_norm(corner, 2) > _OUTLIER * edge)


def _can_be_sampled(tensor: Tensor) -> bool:
    """A frozen subclass of Tensor may be quantised, and then lacks the operations."""
    if is_lazy(tensor):
        return False
    if type(part := own_part(tensor)) not in (Tensor, nn.Parameter) and not tensor.requires_grad:
        return False
    is_wide_float = part.is_floating_point() and part.element_size() > 1
    return is_wide_float and is_strided(part) and part.numel() > 0 and not part.is_meta


def _block_of(name: str, blocks: Mapping[str, nn.Module]) -> str:
    """A parameter that is in no block, such as a table of positions, is one by itself."""
    block = name
    while block and block not in blocks:
        block = block.rpartition(".")[0]
    return block or name


def _places_in(tensor: Tensor) -> Tensor:
    """One flat index from each of equal stretches, at offsets that follow the golden ratio."""
    count = min(ENTRIES, size := tensor.numel())
    starts = np.arange(count + 1) * size // count
    offsets = np.arange(count) * (math.sqrt(5) - 1) / 2 % 1 * np.diff(starts)
    return torch.from_numpy(starts[:-1] + offsets.astype(np.int64)).to(tensor.device)
