"""Send results to a Trainer's loggers."""

from collections import defaultdict
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.utilities import rank_zero_info

from lightning_fk._callbacks import internals
from lightning_fk._math.kernel import FeatureKernel
from lightning_fk._messages import Warner
from lightning_fk._reporting.figures import SpectrumHistory, can_draw, draw_spectra
from lightning_fk._reporting.histogram import write_histogram


class Publisher:
    """Gives scalars to every logger, and histograms and pictures to TensorBoard."""

    def __init__(
        self, trainer: pl.Trainer, num_eigenvalues: int, figures: bool, warn: Warner
    ) -> None:
        self._trainer = trainer
        self._num_eigenvalues = num_eigenvalues
        self._figures = figures
        self._warn = warn
        self._histories: dict[str, SpectrumHistory] = defaultdict(SpectrumHistory)

    def publish(self, kernels: dict[str, FeatureKernel], extras: dict[str, float]) -> None:
        """Log each kernel under its key, as KEY/NAME, and `extras` as they are.

        There is no collective here, so a failure on one rank leaves no other waiting.
        """
        scalars = dict(extras)
        for prefix, kernel in kernels.items():
            summary = None
            with self._warn.instead_of_failing(f"Computing {prefix}"):
                summary = kernel.summary()
            if summary is None:
                continue
            leading = kernel.eigenvalues[: self._num_eigenvalues].tolist()
            summary |= {f"eigenvalue_{i}": value for i, value in enumerate(leading, start=1)}
            scalars |= {f"{prefix}/{name}": value for name, value in summary.items()}
            if self._trainer.is_global_zero:
                self._warn.nonfinite_rows(int(summary["nonfinite_rows"]), prefix)
                with self._warn.instead_of_failing("Writing a histogram"):
                    self._keep_spectrum(prefix, kernel)
        internals.log_scalars(self._trainer, scalars, self._warn)

    def draw(self) -> None:
        """Write one picture of each spectrum's course."""
        if self._histories and not can_draw():
            rank_zero_info("lightning_fk: install matplotlib to get pictures of the spectrum.")
            return
        for prefix, history in self._histories.items():
            last_step, _ = history.spectra[-1]
            with self._warn.instead_of_failing("Drawing the spectrum"):
                figure = draw_spectra(prefix, history.spectra)
                for writer in self._writers():
                    writer.add_figure(f"{prefix}/spectrum_plot", figure, last_step, close=False)

    def _keep_spectrum(self, prefix: str, kernel: FeatureKernel) -> None:
        step, writers = internals.logging_step(self._trainer), self._writers()
        if self._figures and writers and kernel.eigenvalues[0] > 0:
            self._histories[prefix].add(step, kernel.eigenvalues)
        for writer in writers:
            write_histogram(writer, f"{prefix}/spectrum", kernel, step)

    def _writers(self) -> list[Any]:
        """TensorBoard's writers, told by a method: the two Lightning packages share no classes."""
        experiments = (getattr(logger, "experiment", None) for logger in self._trainer.loggers)
        return [writer for writer in experiments if hasattr(type(writer), "add_histogram")]
