"""LiDAR (Thilak et al. 2023): in how many directions samples differ more than their views do."""

import torch

from lightning_fk._ranks import Ranks
from lightning_fk._stats import spectrum
from lightning_fk._stats.accumulator import Accumulator
from lightning_fk._stats.rows import Rows, as_rows, unit_length


class ViewAccumulator:
    """The moments of each sample's mean over its views, and of the views about that mean."""

    def __init__(self, *, normalize: bool) -> None:
        self._normalize = normalize
        self._between, self._within = Accumulator(), Accumulator()

    def add(self, calls: list[Rows]) -> None:
        """A step's calls are views if there are several, each with one row for each sample."""
        shapes = {call.features.shape for call in calls}
        if len(calls) < 2 or len(shapes) > 1 or len(shapes.pop()) != 2:
            return
        convert = unit_length if self._normalize else as_rows
        views = torch.stack([convert(call.features) for call in calls])
        mean, keep = views.mean(dim=0), calls[0].keep
        self._between.add([Rows(mean, keep)])
        self._within.add([Rows(view - mean, keep) for view in views])

    def lidar(self, ranks: Ranks) -> float | None:
        """exp of the entropy of the eigenvalues of Σ_w^(−1/2) Σ_b Σ_w^(−1/2), on the span of Σ_w.

        None if no step had views. All `ranks` must call.
        """
        between, within = self._between.totals(ranks).sample, self._within.totals(ranks).sample
        if not between.num_samples:
            return None
        values, vectors = spectrum.eigenpairs(within.second_moment())
        whitening = vectors * spectrum.ratio(torch.ones_like(values), values.sqrt())
        matrix = whitening.T @ between.second_moment(centered=True) @ whitening
        return float(spectrum.effective_rank(spectrum.eigenvalues(matrix)))
