"""Keep a draw of each layer's rows on disk, and find the CKA of all layers from those files."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm

from lightning_fk._probe.fingerprints import checksum_of
from lightning_fk._stats.rows import Rows, unit_length
from lightning_fk._stats.sample import KeptRows, is_scorable
from lightning_fk._stats.similarity import cka_matrix

_NUMBERS_IN_TILES, _LONGEST_SIDE = 2**24, 1024


class RowFile:
    """An even draw of at most `most` of one layer's rows, by reservoir sampling with a fixed seed.

    The draw depends only on the rows' places, so files with one `layout` hold the same samples.
    """

    def __init__(self, path: Path, most: int) -> None:
        self.layout = 0  # a checksum of the shapes and counts of all rows that were offered
        self._path, self._most, self._offered = path, most, 0
        self._random = np.random.default_rng(0)
        self._row: NDArray[Any] = np.zeros(0)  # has the width and the dtype of the rows
        self._targets: Tensor | None = None
        path.touch()

    def __len__(self) -> int:
        return min(self._offered, self._most)

    def add(self, call: Rows) -> None:
        """Offer the rows of one `call` that count."""
        rows = call.flat()
        features, _, targets = rows if rows.keep is None else rows.at(rows.keep)
        self.layout = checksum_of([*call.features.shape[:-1], len(features)], self.layout)
        if not self._offered:
            is_double = features.dtype == torch.float64
            self._row = np.zeros(features.shape[1], np.float64 if is_double else np.float32)
        if targets is not None and self._targets is None:
            self._targets = no_targets(self._most, like=targets)
        places = np.arange(self._offered, self._offered + len(features))
        self._offered += len(places)
        drawn = (self._random.random(len(places)) * (places + 1)).astype(int)
        slots = np.where(places < self._most, places, drawn)
        # Of two rows that draw one slot, the later stays.
        row_by_slot = {slot: row for row, slot in enumerate(slots.tolist()) if slot < self._most}
        values = features.cpu().to(torch.from_numpy(self._row).dtype).numpy()
        with self._path.open("r+b") as file:
            for slot, row in row_by_slot.items():
                file.seek(slot * self._row.nbytes)
                file.write(values[row].tobytes())
        if self._targets is not None:
            targets = no_targets(len(places), self._targets) if targets is None else targets.cpu()
            self._targets[list(row_by_slot)] = targets[list(row_by_slot.values())].to(self._targets)

    def read(self, start: int = 0, count: int | None = None) -> NDArray[Any]:
        """At most `count` rows from `start` on, or all."""
        row, numbers = self._row, -1 if count is None else count * len(self._row)
        flat = np.fromfile(self._path, row.dtype, numbers, offset=start * row.nbytes)
        return flat.reshape(-1, len(row))

    def labelled(self) -> KeptRows | None:
        """The rows that are finite and have a target, if there are any."""
        if self._targets is None:
            return None
        rows = Rows(torch.from_numpy(self.read()), None, self._targets[: len(self)])
        features, _, targets = rows.at(is_scorable(rows))
        assert targets is not None
        unknown = torch.full((len(targets),), -1, device="cpu")
        return KeptRows(features, targets, unknown, unknown) if len(targets) else None

    @np.errstate(all="ignore")
    def centre(self, *, normalize: bool) -> None:
        """Rewrite the rows less their mean, and scaled to at most 1. `normalize` comes first."""
        if not len(rows := self.read()):
            return
        if normalize:
            rows[:] = unit_length(torch.from_numpy(rows)).numpy()
        for _ in range(2):  # The second pass takes out the rounding of the first.
            rows -= rows.mean(axis=0, dtype=np.float64)
        rows /= max(rows.max(), -rows.min()) or 1
        rows.tofile(self._path)


def no_targets(count: int, like: Tensor) -> Tensor:
    """For `count` rows on the CPU, the labels −1, or floats that are NaN."""
    value = torch.nan if like.is_floating_point() else -1
    return torch.full((count, *like.shape[1:]), value, dtype=like.dtype, device="cpu")


def cka_of_all(files: Sequence[RowFile], *, progress: bool) -> Tensor:
    """The CKA of each of the centred `files` with each, which is NaN if their layouts differ."""
    groups, matrix = defaultdict(list), np.full((len(files), len(files)), np.nan)
    for place, file in enumerate(files):
        groups[file.layout].append(place)
    for places in groups.values():
        matrix[np.ix_(places, places)] = _cka_by_tiles([files[at] for at in places], progress)
    return torch.from_numpy(matrix)


@np.errstate(all="ignore")
def _cka_by_tiles(files: Sequence[RowFile], progress: bool) -> NDArray[np.float64]:
    """Each layer's Gram matrix is computed once, a tile at a time, whatever the number of pairs.

    NumPy does the products, since torch may have been set to round those of float32.
    """
    n, side = len(files[0]), min(int((_NUMBERS_IN_TILES / len(files)) ** 0.5), _LONGEST_SIDE)
    products, diagonals = np.zeros((len(files), len(files))), np.zeros((len(files), n))
    corners = list(combinations_with_replacement(range(0, n, side), 2))
    for top, left in tqdm(corners, "CKA", disable=not progress, leave=False):
        tiles = np.empty((len(files), min(side, n - top), min(side, n - left)))
        for tile, diagonal, file in zip(tiles, diagonals, files, strict=True):
            rows = file.read(top, side)
            tile[:] = rows @ (rows if left == top else file.read(left, side)).T
            if left == top:
                diagonal[top : top + side] = tile.diagonal()
                np.fill_diagonal(tile, 0)
        flat = tiles.reshape(len(files), -1)
        products += (1 if left == top else 2) * (flat @ flat.T)
        del tiles, tile, flat  # Or two sets of tiles would be held at once.
    return cka_matrix(torch.from_numpy(products), torch.from_numpy(diagonals)).numpy()
