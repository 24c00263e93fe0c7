"""Tell causes from their symptoms."""

from collections.abc import Iterable, Sequence

from lightning_fk._diagnosis.evidence import Suspicion
from lightning_fk._output.findings import Finding

# The symptoms that each kind can have. Of two causes, the one that comes first here is likelier.
SYMPTOMS = {
    "exploding": {
        "nonfinite",
        "no_signal",
        "shift",
        "dead_units",
        "collapse",
        "not_learning",
        "class",
    },
    "nonfinite": {"not_learning"},
    "not_learning": {"no_signal", "class"},
    "no_signal": {"dead_units", "collapse", "overfitting", "class"},
    "shift": {"no_signal", "dead_units", "collapse", "overfitting", "class"},
    "dead_units": {"collapse", "not_learning", "class"},
    "collapse": {"dead_units", "not_learning", "class"},
    "overfitting": {"class"},
    "class": set(),
}
_RANKS = {kind: rank for rank, kind in enumerate(SYMPTOMS)}


def extended(
    findings: Sequence[Finding], suspicions: Iterable[Suspicion], *, is_final: bool
) -> list[Finding]:
    """`findings` with one for each new kind of `suspicions`. Each cause is before its symptoms.

    Unless the run `is_final`, a suspicion counts only if it or a symptom of it is sure.
    """
    by_kind = {finding.kind: finding for finding in findings}
    new: dict[str, Suspicion] = {}
    for suspicion in sorted(suspicions, key=lambda suspicion: not suspicion.is_sure):
        if suspicion.kind not in by_kind:
            new.setdefault(suspicion.kind, suspicion)
    sure = {kind for kind, suspicion in new.items() if suspicion.is_sure or is_final}
    kinds = [kind for kind in new if kind in sure or SYMPTOMS[kind] & sure]
    explained = set().union(*(SYMPTOMS[kind] for kind in kinds))
    for kind in sorted(kinds, key=lambda kind: (kind in explained, _RANKS[kind])):
        _, module, step, symptom, remedy, *_ = new[kind]
        causes = (x.cause or x.kind for x in by_kind.values() if kind in SYMPTOMS[x.kind])
        cause = next(causes, None)
        message = f"{symptom}." if cause else f"{symptom}. {remedy}"
        by_kind[kind] = Finding(kind, module, step, message, cause)
    return sorted(
        by_kind.values(), key=lambda x: (_RANKS[x.cause or x.kind], bool(x.cause), _RANKS[x.kind])
    )
