"""What is said of a watched module that has not run."""

from lightning_fk._capture.options import CaptureOptions
from lightning_fk._capture.reader import FeatureReader
from lightning_fk._capture.tap import Tap
from lightning_fk._messages import NEVER_RAN_REMEDY, Warner
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.ranks import Ranks
from lightning_fk._tracking.collector import Found


def warn_of_idle_modules(reader: FeatureReader[Tap], options: CaptureOptions, warn: Warner) -> None:
    """After one batch, say what would otherwise come out only at the first report."""
    for location, tap in reader.taps.items():
        if not tap.width.value and _is_named(location, options):
            warn(
                f"{location.name!r} has not run by the end of the first training batch. If it has "
                "not run by the first report either, training will stop with an error."
                + reader.those_that_ran()
            )


def explain_missing(
    source: str,
    found: Found,
    reader: FeatureReader[Tap],
    options: CaptureOptions,
    ranks: Ranks,
    warn: Warner,
) -> None:
    """Raise for a named module that has never run, and warn of any other that `found` lacks."""
    is_probe, remedy = source == "probe", NEVER_RAN_REMEDY
    if is_probe:
        remedy += " If `forward` does not reach it, pass `probe_forward=`."
    if options.head is None and all(location.layer for location in reader.taps):
        advice = remedy + reader.those_that_ran()
        warn(f"No head was found, and no output to watch in its place. {advice}", topic="no head")
    for location, tap in reader.taps.items():
        if location in found or tap.failure is not None:
            continue
        # A named head must run in the probe itself, which exists to measure it.
        has_run = not is_probe and ranks.any(tap.width.value > 0)
        must_run = _is_named(location, options) and (location.reads_input or not is_probe)
        subject = f"the {'head' if location.reads_input else 'layer'} {location.name!r}"
        advice = remedy + reader.those_that_ran(but=location.name)
        if must_run and not has_run:
            raise RuntimeError(f"Nothing to report in {source!r}: {subject} never ran. {advice}")
        say = warn.inform if tap.is_optional and location.layer else warn
        say(
            f"Nothing is logged in {source!r} for {subject}, which did not run. {advice}",
            topic=f"{location.layer} did not run",
        )


def _is_named(location: Location, options: CaptureOptions) -> bool:
    """Whether the user named this very module, and not a pattern or none."""
    return bool(options.head) if location.reads_input else location.name in (options.layers or ())
