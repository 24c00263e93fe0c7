"""Copies of the head's weights, as they are when a source's rows pass."""

from torch import nn

from lightning_fk._capture.heads import snapshot_head
from lightning_fk._capture.host import Host
from lightning_fk._capture.layers import has_adapter
from lightning_fk._capture.reader import FeatureReader
from lightning_fk._capture.tap import Tap
from lightning_fk._messages import Warner
from lightning_fk._stats.head import Head, share_head
from lightning_fk._stats.summaries import OF_HEAD
from lightning_fk._tracking.options import TrackingOptions


class HeadCopies:
    def __init__(
        self, host: Host, options: TrackingOptions, reader: FeatureReader[Tap], warn: Warner
    ) -> None:
        self._host, self._reader, self._warn = host, reader, warn
        self._was_asked = options.selection.spelled_out & {*OF_HEAD}
        self._last: Head | None = None

    def own(self) -> Head | None:
        """Sources that see the same head share one copy, since it can be a whole vocabulary's."""
        head, last = snapshot_head(self._reader.head, self._explain_no_norms), self._last
        self._last = last if head and last and head.equals(last) else head
        return self._last

    def shared(self) -> Head | None:
        """The same one on all ranks, each of which must call."""
        self._host.ranks.check()  # Sharded weights are gathered by a collective of their own.
        head = snapshot_head(self._reader.head, self._explain_no_norms)
        return share_head(head, self._host.ranks)

    def forget(self) -> None:
        self._last = None

    def _explain_no_norms(self, tap: Tap, reason: str) -> None:
        """It is a warning where the user has reason to expect them."""
        head = tap.place.module
        is_expected = self._was_asked or isinstance(head, nn.Linear) or has_adapter(head)
        say = self._warn if is_expected else self._warn.inform
        say(
            f"The head {tap.location.name!r} {reason}. The spectrum of its input is logged, but "
            "not its norms."
        )
