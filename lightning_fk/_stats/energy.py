"""How evenly the rows share the energy Σ‖φᵢ‖², of which the spectrum is a division."""

import torch
from torch import Tensor

from lightning_fk._stats.moments import Moments
from lightning_fk._stats.ranks import Ranks


class RowEnergy:
    """Keeps log Σ‖φᵢ‖⁴, since the sum itself would overflow long before the moments do."""

    def __init__(self) -> None:
        self._log_sum = torch.tensor(-torch.inf, dtype=torch.float64, device="cpu")

    def add(self, rows: Tensor) -> None:
        """Add finite float64 `rows` (n, d)."""
        log_sum = (4 * torch.linalg.vector_norm(rows, dim=1).log()).logsumexp(dim=0)
        self._log_sum = log_sum.logaddexp(self._log_sum.to(rows.device, non_blocking=True))

    def effective_rows(self, pooled: Moments, ranks: Ranks) -> float | None:
        """(Σ‖φᵢ‖²)²/(n·Σ‖φᵢ‖⁴), given the moments of all `ranks`, each of which must call.

        It is 1 if all rows have one length, even 0, and None if there are none.
        """
        if not pooled.num_samples:
            return None
        logs = torch.zeros(ranks.size, dtype=torch.float64, device=ranks.device)
        logs[ranks.rank] = self._log_sum.item()
        log_sum = ranks.sum(logs).logsumexp(dim=0).item()
        mean_square = pooled.mean_square()
        log_ratio = 2 * mean_square.log() + pooled.num_samples.double().log() - log_sum
        return log_ratio.exp().clamp(max=1).item() if mean_square else 1.0
