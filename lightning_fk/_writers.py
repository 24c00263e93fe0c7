"""Keep a failure to write from ending the thread of a SummaryWriter that others use too."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any


@contextmanager
def sheltered(writers: Iterable[Any]) -> Iterator[None]:
    """Wait for what is written within the block, and raise here any error in writing it.

    TensorBoard writes from a thread that dies of its first error. Every later call then raises.
    """
    errors: list[Exception] = []
    with ExitStack() as stack:
        for writer in writers:
            if (records := _record_writer_of(writer)) is not None:
                for name in ("write", "flush"):
                    vars(records)[name] = partial(_noting_errors, getattr(records, name), errors)
                    stack.callback(vars(records).pop, name)
            stack.callback(writer.flush)
        yield
    if errors:
        raise errors[0]


def _record_writer_of(writer: Any) -> Any:
    try:
        return attrgetter("event_writer._async_writer._writer")(writer._get_file_writer())
    except AttributeError:  # It is not torch's.
        return None


def _noting_errors(method: Callable[..., None], errors: list[Exception], *args: Any) -> None:
    try:
        method(*args)
    except Exception as error:
        errors.append(error)
