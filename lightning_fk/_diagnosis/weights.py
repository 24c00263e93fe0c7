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
from lightning_fk._features.sharding import is_sharded, own_entries, own_part, whole_shape
from lightning_fk._ranks import Ranks
from lightning_fk._torch import is_strided

Samples = dict[str, NDArray[np.float64]]  # by the name of the weight

ENTRIES = 1024  # of each weight, at most
_MATRICES, _LEAST_SIDE, _CORNER, _OUTLIER = 8, 16, 128, 1.2


class Weight(NamedTuple):
    """One parameter, which may be spread over the ranks."""

    tensor: Tensor
    block: str
    shape: torch.Size  # of the whole
    places: Tensor  # (m,) the flat indices of the sampled entries

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) > 1

    def entries(self, of: Tensor) -> Tensor:
        """(m,) the sampled entries of a tensor of this shape, with 0 for those of other ranks."""
        return own_entries(of, self.places)[1]


class Weights:
    """The parameters of a model by name, each with its main block.

    If the model `is_sharded`, all ranks must call the methods that take `ranks`.
    """

    def __init__(self, model: nn.Module) -> None:
        self.blocks: dict[str, nn.Module] = {}
        self.by_name: dict[str, Weight] = {}
        self.is_sharded = False
        self._model = model
        self._identity: object = None

    def refresh(self) -> None:
        """Follow modules and parameters that were replaced, moved or have only now got a shape."""
        # FSDP2 swaps a shard for the whole weight while its module runs.
        shards = {n: w.tensor for n, w in self.by_name.items() if hasattr(w.tensor, "to_local")}
        named = dict[str, Tensor](self._model.named_parameters()) | shards
        self.is_sharded = is_sharded(self._model)
        named = {name: tensor for name, tensor in named.items() if _can_be_sampled(tensor)}
        identity = [(name, id(x), whole_shape(x), x.device) for name, x in named.items()]
        if identity != self._identity:
            self._identity, self.blocks = identity, main_blocks(self._model)
            self.by_name = {
                name: Weight(x, _block_of(name, self.blocks), whole_shape(x), _places_in(x))
                for name, x in named.items()
            }

    def samples(self, ranks: Ranks) -> dict[str, Tensor]:
        """(m,) the sampled entries of each weight, which do not depend on how it is sharded."""
        weights = self.by_name.values()
        entries = self._entries([(weight.tensor, weight.places) for weight in weights], ranks)
        return {name: x for name, x in zip(self.by_name, entries, strict=True) if len(x)}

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
            share = len(first) / weight.shape.numel()
            standard = weight.shape[0] if weight.shape else 1
            with np.errstate(all="ignore"):
                moved, size = (float(x @ x) / share for x in (now[name] - first, first))
            squares[weight.block][0] += moved
            squares[weight.block][1] += max(size or standard, least_scale**2 * standard)
        return {block: math.sqrt(moved / size) for block, (moved, size) in squares.items()}

    def look_trained(self, ranks: Ranks) -> bool:
        """Whether a quarter of the largest matrices are unlike those of a random initialisation."""
        matrices = [(w, w.shape[0], w.shape[1:].numel()) for w in self.by_name.values() if w.shape]
        wide = [matrix for matrix in matrices if min(matrix[1:]) >= _LEAST_SIDE]
        corners = []
        for weight, rows, columns in sorted(wide, key=lambda x: -x[1] * x[2])[:_MATRICES]:
            down, across = (torch.arange(min(n, _CORNER), device="cpu") for n in (rows, columns))
            places = (down[:, None] * columns + across).flatten().to(weight.places.device)
            (entries,) = self._entries([(weight.tensor, places)], ranks)
            corners.append(
                entries[: len(entries) - len(entries) % len(across)].view(-1, len(across))
            )
        return bool(corners) and 4 * sum(map(_has_outlier, corners)) >= len(corners)

    def _entries(self, wanted: list[tuple[Tensor, Tensor]], ranks: Ranks) -> list[Tensor]:
        """Of each tensor, those at its flat places (m,), but for any that none of `ranks` has."""
        if not (self.is_sharded and wanted):
            return [tensor.detach().take(places) for tensor, places in wanted]
        with ranks.all_or_none() as checked:
            table = torch.cat([own_entries(*pair).to(ranks.device) for pair in wanted], dim=1)
            table = checked.peers.sum(checked.sum(table.double())).cpu()
        parts = table.split([len(places) for _, places in wanted], dim=1)
        return [(total / copies)[copies > 0] for copies, total in parts]


def _has_outlier(corner: Tensor) -> bool:
    """Whether a matrix has a singular value that independent entries would not give.

    For m×n such entries with a root mean square σ, the largest is close to σ·(√m + √n).
    """
    corner = corner.cpu().double().nan_to_num(0, 0, 0)
    edge = corner.square().mean().sqrt() * sum(map(math.sqrt, corner.shape))
    return bool(torch.linalg.matrix_norm(corner, 2) > _OUTLIER * edge)


def _can_be_sampled(tensor: Tensor) -> bool:
    """A frozen subclass of Tensor may be quantised, and then lacks the operations."""
    if is_lazy(tensor):
        return False
    if type(part := own_part(tensor)) not in (Tensor, nn.Parameter) and not tensor.requires_grad:
        return False
    is_wide_float = part.is_floating_point() and part.element_size() > 1
    return is_wide_float and is_strided(part) and all(whole_shape(tensor)) and not part.is_meta


def _block_of(name: str, blocks: Mapping[str, nn.Module]) -> str:
    """A parameter that is in no block, such as a table of positions, is one by itself."""
    block = name
    while block and block not in blocks:
        block = block.rpartition(".")[0]
    return block or name


def _places_in(tensor: Tensor) -> Tensor:
    """One flat index from each of equal stretches, at offsets that follow the golden ratio."""
    count = min(ENTRIES, size := whole_shape(tensor).numel())
    starts = np.arange(count + 1) * size // count
    offsets = np.arange(count) * (math.sqrt(5) - 1) / 2 % 1 * np.diff(starts)
    return torch.from_numpy(starts[:-1] + offsets.astype(np.int64)).to(own_part(tensor).device)
