"""The last phase of a report: write it to the history, the loggers and the pictures."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from lightning_fk import _figures as figures
from lightning_fk._messages import Warner
from lightning_fk._output import board, overview
from lightning_fk._output.curves import Report
from lightning_fk._output.findings import Finding, text_of
from lightning_fk._output.history import Record
from lightning_fk._output.pictures import Gallery, PictureOptions
from lightning_fk._output.writers import finish_uploads, flushing

Outlet = Callable[[str, Any, int], None]  # takes a tag, pixels (height, width, 3) and a step

# One kind of source is drawn, the highest here, since the pictures of the others look the same.
_PRECEDENCE = {"train": 0, "probe": 1, "val": 2, "test": 2}


class Outputs:
    """The outputs of one run of the monitor `name`. A framework with loggers has a subclass.

    `writers()` gives the SummaryWriters, of which only the first rank has any. Every rank gets the
    reports. No method makes a collective, and a write that fails costs only a warning.
    """

    def __init__(
        self,
        name: str,
        record: Record,
        writers: Callable[[], Sequence[Any]],
        pictures: PictureOptions | None,
        warn: Warner,
    ) -> None:
        record.begin_run()
        self._name, self._record, self._writers, self._warn = name, record, writers, warn
        self._pictures, self._gallery = pictures, Gallery()

    @property
    def has_waiting_reports(self) -> bool:
        """Whether `write` has put reports off, as a framework's subclass may."""
        return False

    def begin_training(self, step: int, earlier_log: str | None) -> None:
        """Training will log from `step` on, perhaps after a run that logged to `earlier_log`."""
        earlier = board.Log.parse(earlier_log) if earlier_log else None
        self._record.begin_training(step, earlier)
        with self._warn.instead_of_failing("Writing text"):
            for writer in self._writers():
                board.write_start(writer, self._name, step, earlier)

    def write(self, report: Report) -> None:
        self._write_numbers(report.values, report.step)
        self._record.this_run.add(report)
        with self._warn.instead_of_failing("Noting where the logs are"):
            self._record.note_log(report.source, board.log_dir_of(self._writers()))
        losses = {board.loss_tag(report.name, name): x for name, x in report.losses.items()}
        self._to_writers("Writing the losses", board.write_scalars, losses, report.step)
        self._to_writers("Writing the layout", board.write_layout, report)
        self._to_writers("Writing a spectrum", board.write_spectra, report)
        for title, text in report.texts.items():
            self.write_text(title, text, report.step)
        with self._warn.instead_of_failing("Drawing a picture"):
            if self._pictures and report.kernels and self._picture_outlets():
                self._add_pictures(report, self._pictures)

    def write_findings(self, findings: Sequence[Finding], step: int) -> None:
        """From `step` on, these are all findings of the run."""
        self._record.this_run.findings.append((step, tuple(findings)))
        self.write_text(board.FINDINGS, text_of(findings, 80) or "None.", step)
        prefix = f"{self._name}_{board.FINDINGS}"
        self._write_numbers({f"{prefix}/{finding.kind}": 1.0 for finding in findings}, step)
        with self._warn.instead_of_failing("Drawing a picture"):
            if self._pictures and self._picture_outlets() and figures.can_draw():
                self._gallery.hold(f"{self._name}_overview", step, self._draw_overview)

    def write_text(self, title: str, text: str, step: int) -> None:
        self._to_writers("Writing text", board.write_text, f"{self._name}_{title}", text, step)

    def close(self) -> None:
        self._draw(is_last=True)
        with self._warn.instead_of_failing("Writing to TensorBoard"):
            if not self._is_ending():
                finish_uploads()

    def _write_numbers(self, values: Mapping[str, float], step: int) -> None:
        self._to_writers("Writing to TensorBoard", board.write_scalars, values, step)

    def _picture_outlets(self) -> list[Outlet]:
        return [partial(_add_image, writer) for writer in self._writers()]

    def _is_ending(self) -> bool:
        """Whether the process has been told to stop, so that a checkpoint is waiting."""
        return False

    def _to_writers(self, doing: str, write: Callable[..., None], *args: Any) -> None:
        with self._warn.instead_of_failing(doing), flushing(writers := self._writers()):
            for writer in writers:
                write(writer, *args)

    def _add_pictures(self, report: Report, pictures: PictureOptions) -> None:
        if not figures.can_draw():
            self._warn.inform(figures.HOW_TO_DRAW)
            return
        kind = report.source.partition("/")[0]
        if _PRECEDENCE[kind] > _PRECEDENCE[pictures.source]:
            self._pictures, self._gallery = pictures._replace(source=kind), Gallery()
        self._gallery.hold(f"{report.name}_overview", report.step, self._draw_overview)
        if _PRECEDENCE[kind] >= _PRECEDENCE[pictures.source]:
            self._gallery.add(
                report.prefix, report.kernels, report.step, has_norms=pictures.has_norms
            )
        self._draw(is_last=False)

    def _draw_overview(self, figure: Any) -> None:
        overview.draw(figure, [("", self._record.curves())])

    def _draw(self, *, is_last: bool) -> None:
        for name, step, draw in self._gallery.due(is_last=is_last):
            if self._is_ending():
                break
            with self._warn.instead_of_failing("Drawing a picture"):
                pixels = figures.render(draw)
                for outlet in self._picture_outlets():
                    with self._warn.instead_of_failing("Logging a picture"):
                        outlet(name, pixels, step)


def _add_image(writer: Any, name: str, pixels: Any, step: int) -> None:
    with flushing([writer]):
        writer.add_image(name, pixels, step, dataformats="HWC")
