"""What one report found, as data, and what it can be written to."""

from typing import NamedTuple

from lightning_fk._stats.kernel import FeatureKernel

Scalars = dict[str, float]


class Report(NamedTuple):
    """The results of one source, by layer. The head's layer is ""."""

    name: str  # of the monitor, such as "fk"
    source: str  # such as "val"
    step: int
    scalars: dict[str, Scalars]
    kernels: dict[str, FeatureKernel]  # those whose spectrum could be computed
    alerts: list[str]
    texts: dict[str, str]  # by title
    has_gap: bool = False  # whether a failure has left out some or all of it
    is_opening: bool = False  # whether it is of the weights before the first step

    @property
    def prefix(self) -> str:
        """Such as "fk_val"."""
        return f"{self.name}_{self.source}"

    @property
    def values(self) -> Scalars:
        """All scalars by their logged names, such as "fk_val/body/trace"."""
        return {
            tag(self.prefix, layer, name): value
            for layer, named in self.scalars.items()
            for name, value in named.items()
        }


class Sink:
    """Where reports go: a new logger is a new Sink, which an adapter gives to its TrackerCore.

    It gets the reports on every rank, and must make no collective.
    """

    def write(self, report: Report) -> None:
        raise NotImplementedError

    def write_text(self, title: str, text: str, step: int) -> None:
        """Keep plain `text`, if there is a place for it."""

    def note_resume(self, log_dir: str, step: int) -> None:
        """From `step` on, this run goes on from the one that logged to `log_dir`."""

    def close(self) -> None:
        """The run has ended."""


def tag(*parts: str) -> str:
    """A logged name, or its start, from a prefix, a layer and a name. Empty parts are left out."""
    return "/".join(filter(None, parts))
