"""Shared wording, and warnings that are given once and that one filter can select."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

NEVER_RAN_REMEDY = (
    "Only calls of the module itself are seen, not `F.linear(x, module.weight)`. "
    "Name a module that runs with `head=` or `layers=`. If the model was compiled "
    "and run before, call `torch.compiler.reset()` first."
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
