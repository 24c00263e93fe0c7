"""Whether the first finding is the cause of a broken run: python -m benchmarks.findings"""

import argparse
import multiprocessing
import re
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.findings.changes import FAMILIES, FAULTS
from benchmarks.findings.halves import HALVES, runs
from benchmarks.findings.outcomes import FIELDS, Outcome, perform

HARM, LEARNT, GAP = 0.03, 0.05, 0.15  # differences of scores that count as clear


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    lines = [list(header), ["---" for _ in header], *rows]
    print("", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n")


def print_findings(outcomes: list[Outcome]) -> None:
    broken = [run for run in outcomes if run.expected]
    for field, groups in (("expected", FAULTS), ("family", FAMILIES)):
        parts = {group: [r for r in broken if getattr(r, field) == group] for group in groups}
        hits = {
            group: [r.is_right for r in part] for group, part in (parts | {"all": broken}).items()
        }
        table(
            (field, "first finding is the cause", "share"),
            [(n, f"{sum(h)} of {len(h)}", f"{sum(h) / len(h):.0%}") for n, h in hits.items() if h],
        )
    false = [(run.name, *f[:3]) for run in outcomes if not run.expected for f in run.findings]
    print(f"\n{len(false)} findings in {len(outcomes) - len(broken)} healthy runs.")
    table(("healthy run", *FIELDS[:3]), false)
    table(
        ("fault", "planted at step", "delay in steps"),
        [
            (r.name, r.planted_at, r.findings[0][2] - r.planted_at if r.is_right else "missed")
            for r in broken
            if r.planted_at is not None
        ],
    )


def print_doubts(outcomes: list[Outcome]) -> None:
    """Lists the runs whose scores alone do not show them to be broken, or to be healthy."""
    twins = {run.family: run.score for run in outcomes if run.name.endswith("/plain")}
    doubts = []
    for run in outcomes:
        overfits = run.train_score - run.score > GAP
        checks = {
            "does not learn": not run.expected and not run.score > run.start_score + LEARNT,
            "overfits": not run.expected and overfits,
            "does not overfit": run.expected == "overfitting" and not overfits,
            "is not harmed": run.expected and run.score > twins.get(run.family, 2) - HARM,
        }
        doubts += [(run.name, doubt) for doubt, holds in checks.items() if holds]
    print(f"\n{len(doubts)} doubts about the truth of {len(outcomes)} runs.")
    if doubts:
        table(("run", "doubt"), doubts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=HALVES, default="held-out")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the runs' names")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--no-monitor", action="store_true", help="check only the runs' scores")
    parser.add_argument("--save", type=Path, metavar="DIR", help="for a pickled dict of each run")
    arguments = parser.parse_args()
    half, monitored, folder = arguments.half, not arguments.no_monitor, arguments.save
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    names, outcomes = [name for name in runs(half) if re.search(arguments.only, name)], []
    with ExitStack() as stack:
        each = map
        if arguments.jobs > 1:
            pool = multiprocessing.get_context("spawn").Pool(arguments.jobs)
            each = stack.enter_context(pool).imap_unordered
        for outcome in each(partial(perform, half=half, monitored=monitored, folder=folder), names):
            print(outcome, flush=True)
            outcomes += [] if isinstance(outcome, str) else [outcome]
    if monitored:
        print_findings(outcomes)
    print_doubts(outcomes)
    print(f"\n{len(names) - len(outcomes)} of {len(names)} runs raised, and are in no table.")


if __name__ == "__main__":
    main()
