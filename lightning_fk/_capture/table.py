"""Say what is watched, in one table."""

from lightning_fk._capture.pairing import Batch
from lightning_fk._capture.tap import Tap
from lightning_fk._stats.rows import Rows

_COLUMNS = "module", "reads", "width", "a row is", "mask", "labels", "why"
_MOST_LINES = 24


def table_line(
    tap: Tap, reason: str, pool: str | None, batch: Batch, call: tuple[Rows, Rows] | None
) -> tuple[str, ...]:
    """`call` has the rows of one call as the tap gave them and as they were paired."""
    start = tap.location.name, "input" if tap.location.reads_input else "output"
    if call is None:
        return (*start, "", "(no rows yet)", "", "", reason)
    raw, paired = call
    if tap.is_averaged:
        row = "a map's mean"
    elif tap.spatial_axes and not pool:
        row = "a position"
    elif paired.features.ndim > 2:
        row = "a token"
    elif raw.features.ndim > 2 or (pool and paired.keep is not None):
        row = f"a sequence's {pool}"
    else:
        row = "a sample" if len(raw.features) == batch.count_samples() else "a row of the tensor"
    mask = "none" if paired.keep is None else batch.mask.name if batch.mask else "as packed"
    labels = "none" if paired.targets is None or batch.targets is None else batch.targets.name
    return (*start, f"{tap.width.value:,}", row, mask, labels, reason)


def table_of(lines: list[tuple[str, ...]]) -> str:
    """As plain text with aligned columns."""
    shown = [_COLUMNS, *lines[:_MOST_LINES]]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in shown]
    more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    return "\n".join(text + more)
