"""Shared wording, and warnings that are given once and that one filter can select."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# As Lightning's, these lines show with no set-up by the user.
_LOG = logging.getLogger("lightning_fk")
_LOG.setLevel(logging.INFO)
if not logging.getLogger().hasHandlers():
    _LOG.addHandler(logging.StreamHandler())
    _LOG.propagate = False

_TRUSTED_ROWS_PER_FEATURE = 4
NEVER_RAN_REMEDY = (
    "Only calls of the module itself are seen, not `module.forward(x)` or a call under "
    "`torch.vmap`. Name a module that runs with `head=` or `layers=`. If the model was compiled "
    "and run before, call `torch.compiler.reset()` first."
)


def listed(names: list[str], most: int = 12) -> str:
    shown = ", ".join(map(repr, names[:most])) or "no submodules"
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def few_rows(rows: int, width: int, where: str) -> str:
    """A sentence on `rows` that are too few to trust a rank of `width` features, or else ""."""
    if not 0 < rows < (enough := _TRUSTED_ROWS_PER_FEATURE * width):
        return ""
    return (
        f"{where} has {rows:,} rows for {width:,} features, so its ranks may read low. Use at "
        f"least {enough:,}, or compare ranks only at the same `num_samples`."
    )


class Warner:
    """Gives each warning once, prefixed with ``lightning_fk:``, and notes its topic in `said`.

    What is no fault goes to the logger called `log`.
    """

    def __init__(
        self, said: set[str] | None = None, log: str = _LOG.name, is_silent: bool = False
    ) -> None:
        self.said = set() if said is None else said
        self._log = log
        self._is_silent = is_silent
        self._held: list[str] | None = None

    def __call__(self, message: str, *, topic: str | None = None) -> None:
        """Warn, unless `topic` (by default the message itself) has come up before."""
        if not self._is_new(topic or message):
            return
        if self._held is None:
            warnings.warn(f"lightning_fk: {message}", stacklevel=2)
        else:
            self._held.append(message)

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """Give the block's warnings at its end.

        A filter can make a warning an error, and one rank must not raise between two collectives.
        """
        outer, self._held = self._held, []
        try:
            yield
        finally:
            held, self._held = self._held, outer
            if outer is not None:
                outer += held
            else:
                for message in held:
                    warnings.warn(f"lightning_fk: {message}", stacklevel=3)

    def inform(self, message: str, *, topic: str | None = None) -> None:
        """Log `message`, unless `topic` (by default the message itself) has come up before."""
        if self._is_new(f"information on {topic or message}"):
            self.announce(f"lightning_fk: {message}")

    def announce(self, line: str) -> None:
        """Log `line` as it is, every time."""
        if not self._is_silent:
            logging.getLogger(self._log).info("%s", line)

    def only_if(self, condition: bool) -> Warner:
        """This Warner if `condition` holds, as on the first rank, and else a silent one."""
        return self if condition else Warner(is_silent=True)

    @contextmanager
    def instead_of_failing(self, doing: str) -> Iterator[None]:
        """Turn an error into a warning, since no report is worth the end of a run."""
        try:
            yield
        except Exception as error:
            self.of_failure(doing, repr(error))

    def of_failure(self, doing: str, cause: str) -> None:
        """Warn once for each task, and once for each cause, however many tasks it stops."""
        if self._is_new(cause):
            self(
                f"{doing} failed ({cause}). Training goes on without it, and this is not said "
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

    def _is_new(self, topic: str) -> bool:
        is_new = not self._is_silent and topic not in self.said
        self.said.add(topic)
        return is_new
