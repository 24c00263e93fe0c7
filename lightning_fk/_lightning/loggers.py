"""Write numbers to a Trainer's loggers, so that a failure costs only those numbers."""

import copy
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from lightning_fk._messages import Warner
from lightning_fk._output.writers import flushing, is_remote


def write_to_loggers(
    trainer: pl.Trainer, scalars: Mapping[str, float], step: int, warn: Warner
) -> None:
    """Through `log`, a logger's failure would end the run, and values logged after a batch would
    be dropped or repeated according to `log_every_n_steps`."""
    logger: Any
    for logger in trainer.loggers:
        with warn.instead_of_failing(f"Writing to {type(logger).__name__}"), ExitStack() as stack:
            # These are told by their members, since the two Lightnings share no logger class.
            writer = getattr(logger, "experiment", None) if trainer.is_global_zero else None
            is_table = "metrics_file_path" in getattr(writer, "__dict__", ())
            is_far = is_remote(getattr(writer, "log_dir", None))
            if hasattr(type(writer), "add_histogram"):
                stack.enter_context(flushing([writer]))
            elif is_table and is_far:
                # The row waits for Lightning's next save. `log_metrics` saves every 100th step.
                logger = copy.copy(logger)
                logger.save = lambda: None
            elif is_table:
                stack.enter_context(_undone_on_failure(writer, {*scalars}))
            logger.log_metrics(dict(scalars), step)
            if not is_far:
                logger.save()


@contextmanager
def _undone_on_failure(table: Any, names: set[str]) -> Iterator[None]:
    """Leave a CSVLogger's `table` as it was, if the block fails to add a row with these `names`.

    Half a row would end the run at the next new column, for which the file is written again. That
    is done in place, so a copy is kept meanwhile.
    """
    path, rows, columns = Path(table.metrics_file_path), [*table.metrics], [*table.metrics_keys]
    size, spare = path.stat().st_size if path.exists() else None, Path(f"{path}.spare")
    has_spare = False
    try:
        if size is not None and names.union(*rows) - {*columns}:
            has_spare = bool(shutil.copy(path, spare))
        yield
    except Exception:
        table.metrics, table.metrics_keys = rows, columns
        if has_spare:
            spare.replace(path)
        elif size is None:
            path.unlink(missing_ok=True)
        else:
            os.truncate(path, size)
        raise
    finally:
        spare.unlink(missing_ok=True)
