"""Use the user's SummaryWriter without spoiling its file, and without waiting for a remote one."""

import io
import os
import posixpath
import tempfile
import time
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

UPLOADS = "fk_curves"  # the folder of our event files within a remote log folder


def is_remote(folder: object) -> bool:
    return "://" in str(folder)


def normal_form(folder: str | os.PathLike[str]) -> str:
    """One spelling for each log folder: a real path, or a URL with no ".." and no final "/"."""
    protocol, mark, path = os.fspath(folder).rpartition("://")
    return protocol + mark + posixpath.normpath(path) if mark else os.path.realpath(path)


def folder_of(writer: Any) -> str | None:
    folder = getattr(writer, "log_dir", None)
    return None if folder is None else normal_form(folder)


@contextmanager
def flushing(writers: Sequence[Any]) -> Iterator[None]:
    """Deliver the block's writes to these SummaryWriters, so that no error of ours reaches theirs.

    An error of a local folder is raised by this block, and one of a remote folder by a later one.
    """
    with ExitStack() as stack:
        for writer in writers:
            folder = folder_of(writer)
            stack.enter_context((_diverted if is_remote(folder) else _flushed)(writer, folder))
        yield


def finish_uploads() -> None:
    """Wait until all events are in their remote folders, and raise if a request has failed."""
    for upload in list(_UPLOADS.values()):
        upload.finish()


@contextmanager
def _flushed(writer: Any, folder: str | None) -> Iterator[None]:
    """A writer's thread dies of its first error, after which the user's own calls would raise too.

    So the block does not start if the folder is gone, and a writer that fails is closed. It opens a
    new event file at its next call, so half a record hides no later event either.
    """
    if folder is not None:
        Path(folder).stat()
        if getattr(writer, "all_writers", True) is None:
            # On a full disk, each attempt to open the writer again would leave an empty event file.
            with tempfile.TemporaryFile(dir=folder) as file:
                file.write(b"0")
    try:
        yield
    finally:
        try:
            writer.flush()
        except Exception:
            # This is the state that `close` leaves. That method flushes first, and so would raise.
            writer.file_writer = writer.all_writers = None
            raise


@contextmanager
def _diverted(writer: Any, folder: str | None) -> Iterator[None]:
    """A writer makes one request for each record, and its user waits once ten are queued."""
    if writer not in _UPLOADS:
        _UPLOADS[writer] = _Upload(f"{folder}/{UPLOADS}")
    upload, own = _UPLOADS[writer], (writer.file_writer, writer.all_writers)
    writer.file_writer, writer.all_writers = upload, {}
    try:
        yield
    finally:
        writer.file_writer, writer.all_writers = own
        upload.start()


class _Upload:
    """Stands in for a FileWriter. Its thread appends all events that wait in one request.

    Its files have a folder of their own, since TensorBoard follows only a folder's newest file.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._file: Any = None
        self._waiting: deque[Any] = deque()
        self._thread = ThreadPoolExecutor(1)  # Python lets it finish before the process ends.
        self._requests: deque[Future[None]] = deque()

    def add_summary(self, summary: Any, step: int | None = None, walltime: None = None) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._waiting.append(Event(summary=summary, step=int(step or 0), wall_time=time.time()))

    def start(self) -> None:
        """Have the waiting events sent, and raise the error of any request that has failed."""
        self._requests.append(self._thread.submit(self._send))
        while self._requests and self._requests[0].done():
            self._requests.popleft().result()

    def finish(self) -> None:
        requests, self._requests = self._requests, deque()
        for error in filter(None, [request.exception() for request in requests]):
            raise error

    def _send(self) -> None:
        from tensorboard.compat import tf
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        if not (events := [self._waiting.popleft() for _ in range(len(self._waiting))]):
            return
        # A request that fails may leave half a record, so its file is not used again.
        file, self._file = self._file, None
        if file is None:
            tf.io.gfile.makedirs(self._folder)
            name = f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex}"
            file = tf.io.gfile.GFile(f"{self._folder}/{name}", "wb")
            events.insert(0, Event(wall_time=events[0].wall_time, file_version="brain.Event:2"))
        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        file.write(records.getvalue())
        file.flush()
        self._file = file


_UPLOADS: WeakKeyDictionary[Any, _Upload] = WeakKeyDictionary()
