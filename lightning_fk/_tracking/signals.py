"""Keep the handlers of a scheduler's signals from running between two of our collectives."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGUSR1", "SIGUSR2")]


@contextmanager
def signals_held_back() -> Iterator[None]:
    """Run the Python handler of a signal that ends or requeues a job only at the block's end.

    Lightning's handlers make collectives of their own. The ranks get a signal at slightly different
    moments, so on one of them such a collective would meet one of ours, and both would hang.
    """
    with ExitStack() as to_deliver, ExitStack() as to_restore:
        # Only the main thread can set a handler.
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                to_restore.callback(signal.signal, number, handler)
                signal.signal(number, lambda n, _: to_deliver.callback(signal.raise_signal, n))
        yield
