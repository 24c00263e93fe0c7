"""Let rows wait, and then add many by one product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._ranks import Ranks
from lightning_fk._stats.chunk import Chunk
from lightning_fk._stats.labels import LabelAccumulator, Labelled
from lightning_fk._stats.moments import Centre, Moments, Workspace, rows_per_chunk, rows_per_piece
from lightning_fk._stats.rows import Rows, unit_length
from lightning_fk._stats.sample import KeptRows

_ALONE = Ranks()
_LARGE_BATCH = 2**20  # numbers
_DORMANT = 0.1  # of the mean over the units (Sokar et al. 2023)


class Totals(NamedTuple):
    """All that was accumulated for one module."""

    sample: Moments
    unit: Moments | None  # of the rows φ/‖φ‖, if the spectrum is to be theirs
    labelled: Labelled | None  # of the rows that the spectrum is of
    effective_rows: float | None = None  # likewise
    lidar: float | None = None
    kept: KeptRows | None = None  # some of the rows that are `labelled`, as they came
    dormant_units: float | None = None  # of the rows that the spectrum is of
    fingerprints: Tensor | None = None  # of the first samples on this rank alone
    were_fitted_on: bool = False  # whether the linear probes were fitted on these very samples


class Outline(NamedTuple):
    """The small part of one rank's sums for a module, which all ranks need before they pool."""

    centre: Centre
    label_counts: tuple[int, ...]
    log_energy: float  # log Σ‖φᵢ‖⁴


class Accumulator:
    """The moments of a stream of batches, and any sums for `labels`, `energy` and `magnitudes`.

    `normalize` takes the rows φ/‖φ‖, and `keeps_raw` then also the rows as they are.
    """

    def __init__(
        self,
        *,
        normalize: bool = False,
        keeps_raw: bool = False,
        labels: LabelAccumulator | None = None,
        energy: RowEnergy | None = None,
        magnitudes: Magnitudes | None = None,
    ) -> None:
        self.width, self._device = 0, torch.device("cpu")  # until the first batch
        self._without_targets = Moments.empty()  # `labels` has the moments of the other rows
        self._raw = Moments.empty() if normalize and keeps_raw else None
        self._normalize, self._labels, self._energy = normalize, labels, energy
        self._magnitudes = magnitudes
        self._nonfinite_rows = 0
        self._waiting: list[Rows] = []
        self._room = 0  # how many more rows may wait
        self._chunks: list[Chunk] = []

    def add(self, calls: Sequence[Rows]) -> None:
        """Add the rows of one step's `calls`, none of whose tensors may change afterwards.

        After a training step the caches are cold and each call is slow, so for most steps this
        makes none, to torch or to Python.
        """
        if self._chunks:
            self._add_chunks()
        for call in calls:
            *leading, self.width = call.features.shape
            if not self._waiting:
                self._room = rows_per_chunk(self.width)
            self._waiting.append(call)
            self._room -= math.prod(leading)
            if self._room <= 0:
                self._close_chunks()
                if self._device.type == "cpu":
                    self._add_chunks()

    def outline(self) -> Outline:
        """Add the waiting rows, and give what `totals` needs to know of this rank."""
        centre = self._all_moments().centre()
        log_energy = float(self._energy.log_sum) if self._energy else 0.0
        return Outline(centre, self._labels.counts() if self._labels else (), log_energy)

    def totals(self, ranks: Ranks = _ALONE, outlines: Sequence[Outline] = ()) -> Totals:
        """Those of the rows so far on all `ranks`, each of which must call.

        A caller that has just gathered each rank's `outline` passes those `outlines`.
        """
        outlines = outlines or ranks.gather_objects(self.outline())
        centres, label_counts, log_energies = zip(*outlines, strict=True)
        own = self._all_moments()
        pooled = own if ranks.is_alone else own.part_of(centres, ranks.device)
        if not pooled.width:
            return Totals(pooled, pooled if self._normalize else None, None)
        labelled = self._labels.totals(pooled, label_counts, ranks) if self._labels else None
        by_class = labelled.classes[:3] if labelled and labelled.classes else ()
        magnitudes = torch.zeros_like(pooled.mean) + (self._magnitudes or Magnitudes()).sums
        ranks.sum_in_place(pooled.triangle, magnitudes, *by_class)
        sample = pooled if self._raw is None else self._completed(self._raw).pooled(ranks)
        has_rows, unit = bool(pooled.num_samples), pooled if self._normalize else None
        share = _effective_rows(pooled, log_energies) if self._energy and has_rows else None
        dormant = _dormant_units(magnitudes) if self._magnitudes and has_rows else None
        return Totals(sample, unit, labelled, share, dormant_units=dormant)

    def _all_moments(self) -> Moments:
        """Of this rank's rows with and without targets, after which none waits."""
        self._close_chunks()
        self._add_chunks()
        own = self._without_targets
        return self._completed(own.merge(self._labels.features()) if self._labels else own)

    def _close_chunks(self) -> None:
        """Make one chunk of each run of waiting batches that can be joined."""
        calls = self._waiting if self._labels else [Rows(*call[:2]) for call in self._waiting]
        flat = [x if x.features.ndim == 2 and x.features.is_cpu else x.flat() for x in calls]
        self._chunks += [Chunk(list(batches)) for _, batches in groupby(flat, _kind)]
        self._waiting, self._device = [], flat[-1].features.device if flat else self._device

    def _add_chunks(self) -> None:
        while self._chunks:
            *parts, nonfinite_rows, highest_label = self._chunks.pop(0).sorted()
            self._nonfinite_rows += nonfinite_rows
            step = rows_per_piece(self.width)
            for rows in parts:
                for start in range(0, len(rows.features), step):
                    self._add_piece(rows.at(slice(start, start + step)), highest_label)

    def _add_piece(self, rows: Rows, highest_label: int) -> None:
        features, _, targets = rows
        if self._raw is not None:
            self._raw = self._raw.plus_finite(Workspace([features]))
        work = Workspace([unit_length(features) if self._normalize else features])
        if self._energy is not None:
            self._energy.add(work.rows)
        if self._magnitudes is not None:
            self._magnitudes.add(work.rows)
        if self._labels is None or targets is None:
            self._without_targets = self._without_targets.plus_finite(work)
        else:
            self._labels.add(work, targets, highest_label)

    def _completed(self, moments: Moments) -> Moments:
        """With the rows that were left out, and with a width even if all were."""
        if self.width and not moments.width:
            moments = Moments.empty(self.width, self._device)
        return moments._replace(nonfinite_rows=moments.nonfinite_rows + self._nonfinite_rows)


def _kind(rows: Rows) -> object:
    """What flat batches must have in common to be joined. A large one is not worth copying."""
    features, keep, targets = rows
    is_large = features.numel() >= _LARGE_BATCH
    return features.dtype, is_large, keep is None, None if targets is None else targets.shape[1:]


class RowEnergy:
    """Keeps log Σ‖φᵢ‖⁴, since the sum itself would overflow long before the moments do."""

    def __init__(self) -> None:
        self.log_sum = torch.tensor(-torch.inf, dtype=torch.float64, device="cpu")

    def add(self, rows: Tensor) -> None:
        """Add finite float64 `rows` (n, d)."""
        log_sum = (4 * torch.linalg.vector_norm(rows, dim=1).log()).logsumexp(dim=0)
        self.log_sum = log_sum.logaddexp(self.log_sum.to(rows.device, non_blocking=True))


def _effective_rows(pooled: Moments, log_energies: Sequence[float]) -> float:
    """(Σ‖φᵢ‖²)²/(n·Σ‖φᵢ‖⁴), given each rank's log Σ‖φᵢ‖⁴. It is 1 if all rows have one length."""
    log_sum = torch.tensor(log_energies, dtype=torch.float64, device="cpu").logsumexp(dim=0).item()
    mean_square = pooled.mean_square()
    log_ratio = 2 * mean_square.log() + pooled.num_samples.double().log() - log_sum
    return log_ratio.exp().clamp(max=1).item() if mean_square else 1.0


class Magnitudes:
    """Keeps Σ|φᵢ| for each unit."""

    def __init__(self) -> None:
        self.sums: Tensor | float = 0.0

    def add(self, rows: Tensor) -> None:
        """Add finite float64 `rows` (n, d)."""
        self.sums = self.sums + torch.linalg.vector_norm(rows, 1, dim=0)


def _dormant_units(sums: Tensor) -> float:
    """The share of units whose Σ|φᵢ|, in `sums`, is at most a tenth of the mean over the units."""
    return float((sums <= _DORMANT * sums.mean()).double().mean())
