"""Send results to a Trainer's loggers. With no collective here, a failure leaves none waiting."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import pytorch_lightning as pl

from lightning_fk import _figures as figures
from lightning_fk._callbacks import internals
from lightning_fk._messages import Warner
from lightning_fk._reporting import board
from lightning_fk._reporting.gallery import Gallery
from lightning_fk._stats.kernel import FeatureKernel

# A run has one layout, the last written. So for each logger, this keeps the (source, layer, name)
# that each monitor has logged, in `fit` and since.
_CHARTED: WeakKeyDictionary[Any, dict[str, dict[tuple[str, str, str], None]]] = WeakKeyDictionary()


class Publisher:
    """Gives scalars to every logger, and all else to TensorBoard.

    Results come by layer, where the head's is "", and are logged as SOURCE/LAYER/NAME.
    """

    def __init__(self, trainer: pl.Trainer, name: str, draws: bool, warn: Warner) -> None:
        self._trainer = trainer
        self._name = name
        self._warn = warn
        self._gallery = Gallery() if draws else None

    def log(self, source: str, scalars: Mapping[str, Mapping[str, float]]) -> None:
        values = {
            board.tag_of(source, layer, name): value
            for layer, named in scalars.items()
            for name, value in named.items()
        }
        internals.log_scalars(self._trainer, values, self._warn)
        logged = dict.fromkeys(
            (source, layer, name) for layer in scalars for name in scalars[layer]
        )
        with self._warn.instead_of_failing("Writing the layout"):
            for logger, writer in self._boards():
                monitors = _CHARTED.setdefault(logger, {})
                if not logged.keys() <= monitors.setdefault(self._name, {}).keys():
                    monitors[self._name] |= logged
                    layouts = (board.layout(*monitor).items() for monitor in monitors.items())
                    writer.add_custom_scalars(dict(item for items in layouts for item in items))

    def show(
        self, source: str, kernels: Mapping[str, FeatureKernel], *, draws: bool, has_norms: bool
    ) -> None:
        """Write histograms, and if `draws`, pictures as time allows."""
        step = internals.logging_step(self._trainer)
        with self._warn.instead_of_failing("Writing a histogram"):
            for _, writer in self._boards():
                for layer, kernel in kernels.items():
                    tag = board.tag_of(source, layer, "spectrum")
                    board.write_histogram(writer, tag, kernel, step)
        with self._warn.instead_of_failing("Drawing a picture"):
            if draws and self._gallery is not None and self._boards():
                if figures.can_draw():
                    self._gallery.add(source, kernels, step, has_norms=has_norms)
                    self.draw(is_last=False)
                else:
                    self._warn.inform(figures.HOW_TO_DRAW)

    def draw(self, *, is_last: bool) -> None:
        for tag, step, plot in self._gallery.due(is_last=is_last) if self._gallery else ():
            with self._warn.instead_of_failing("Drawing a picture"):
                pixels = figures.render(plot)
                for _, writer in self._boards():
                    writer.add_image(tag, pixels, step, dataformats="HWC")
                    writer.flush()

    def alert(self, messages: list[str]) -> None:
        step = internals.logging_step(self._trainer)
        with self._warn.instead_of_failing("Writing an alert"):
            for _, writer in self._boards():
                board.write_text(writer, f"{self._name}_alerts", messages, step)
        self._warn("\n".join(messages))

    def _boards(self) -> list[tuple[Any, Any]]:
        """TensorBoard's (logger, writer), told by a method: the two Lightnings share no class."""
        loggers = self._trainer.loggers if self._trainer.is_global_zero else []
        pairs = ((logger, getattr(logger, "experiment", None)) for logger in loggers)
        return [pair for pair in pairs if hasattr(type(pair[1]), "add_histogram")]
