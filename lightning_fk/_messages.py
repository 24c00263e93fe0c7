"""Shared wording, and warnings that are given once and that one filter can select."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

NEVER_RAN_REMEDY = (
    "Only calls of the module itself are seen, not `F.linear(x, module.weight)`. "
    "Name a module that runs with `head=` or `layers=`. If the model was compiled "
    "and run before, call `torch.compiler.reset()` first."
)


def check_format_version(
    subject: object, found: object, expected: int, *, callback: str | None = None
) -> None:
    """`callback` says what to rename, if a callback can do without this state."""
    if found != expected:
        way_out = f", or give the {callback} another `name=` to start it afresh" if callback else ""
        raise ValueError(
            f"{subject} has format version {found!r}, but this release reads version {expected}. "
            f"Upgrade lightning_fk{way_out}."
        )


class Warner:
    """Gives each warning once, prefixed with ``lightning_fk:``."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, message: str, *, topic: str | None = None) -> None:
        """Warn, unless `topic` (by default the message itself) has come up before."""
        topic = topic or message
        if topic not in self._topics:
            self._topics.add(topic)
            warnings.warn(f"lightning_fk: {message}", stacklevel=2)

    def inform(self, message: str, *, topic: str | None = None) -> None:
        """Likewise once, but among Lightning's own lines, for what is no fault."""
        topic = f"information on {topic or message}"
        if topic not in self._topics:
            self._topics.add(topic)
            logging.getLogger("pytorch_lightning").info("lightning_fk: %s", message)

    def only_if(self, condition: bool) -> Callable[..., None]:
        """This, or a stand-in that says nothing, as for all ranks but the first."""
        return self if condition else lambda message, topic=None: None

    @contextmanager
    def instead_of_failing(self, doing: str) -> Iterator[None]:
        """Turn an error into a warning, since no report is worth the end of a run."""
        try:
            yield
        except Exception as error:
            self(
                f"{doing} failed ({error!r}). Training goes on without it, and this is not said "
                "again, so look for gaps in the curves.",
                topic=doing,
            )

    def nonfinite_rows(self, count: int, where: str) -> None:
        if count:
            self(
                f"{count} feature rows in {where} held NaN or inf. Such rows are left out and "
                "counted as `nonfinite_rows`. Look for bad inputs, overflow or a diverging run.",
                topic="nonfinite_rows",
            )
