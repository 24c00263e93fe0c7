"""Warnings that are given once, and that one filter can select."""

import warnings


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

    def nonfinite_rows(self, count: int, where: str) -> None:
        if count:
            self(
                f"{count} feature rows in {where} held NaN or inf. Such rows are left out and "
                "counted as `nonfinite_rows`. Look for bad inputs, overflow or a diverging run.",
                topic="nonfinite_rows",
            )
