"""Find where to read a head that does not run as a module on whole sequences.

A fused, chunked or tied head *lends* its weights to a product. Its *source* is the layer whose
output that product gets.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_fk._features.calls import Call, Sample
from lightning_fk._features.flow import Pick
from lightning_fk._features.modules import module_at
from lightning_fk._features.trace import Trace

LanguageModels = dict[Any, nn.Module]  # each with the head that scores its vocabulary


class LentHead(NamedTuple):
    path: str
    source: str
    token: Pick | None = None  # the only one in each sequence that the product gets


def lent_heads(
    trace: Trace, model: nn.Module, calls: list[Call], language_models: LanguageModels
) -> Iterator[LentHead]:
    """Those whose products are among the weighted `calls`, and those of `language_models`.

    The graph does not show frozen weights. But a language model that returns its loss has applied
    its head to its last hidden states.
    """
    ran = {call.module for call in trace.calls}
    for call in calls:
        if call.lender is None or call.input is None:
            continue
        lender: Any = module_at(model, call.lender)
        is_idle = lender not in ran or isinstance(lender, nn.Embedding)
        fits = getattr(lender, "weight", Tensor()).shape[1:] == call.input.shape[-1:]
        if is_idle and fits and (found := _source_of(trace, call.input)):
            source, shape = found[0], found[1].shape
            token = trace.picked_token(call.input.flow.last, call.input.flow)
            if token or len(shape) == 2 or call.input.shape[:-1] != shape[:1]:
                yield LentHead(call.lender, source, token)
    for owner in trace.calls:
        head = language_models.get(owner.module)
        returns_loss = any(not result.shape and result.is_real for result in owner.results)
        if head is None or head in ran or not returns_loss:
            continue
        if states := _last_output_within(trace, owner, getattr(head, "in_features", None)):
            yield LentHead(next(name for name, x in model.named_modules() if x is head), states)


def source_of_chunks(trace: Trace, chunks: list[Sample], *, may_skip_tokens: bool) -> str | None:
    """The layer whose tokens (batch, tokens, d) a head has got in `chunks`, if there is one."""
    found = _source_of(trace, chunks[0]) if len(chunks) > 1 else None
    if found is None or len((whole := found[1]).shape) != 3:
        return None
    if any(chunk.origin != whole.origin or chunk.shape == whole.shape for chunk in chunks):
        return None
    (count, length, _), rows = whole.shape, sum(chunk.shape[:-1].numel() for chunk in chunks)
    # The last token of each sequence predicts nothing.
    return found[0] if may_skip_tokens or count * (length - 1) <= rows <= count * length else None


def _source_of(trace: Trace, part: Sample) -> tuple[str, Sample] | None:
    """The name and the output of the outermost layer that returns all the rows `part` is from."""
    found = [
        (call.name_of(key), sample)
        for call in reversed(trace.calls)
        for key, sample in call.outputs.items()
        if part.origin and (sample.origin, sample.shape[-1]) == (part.origin, part.shape[-1])
    ]
    return max(found, key=lambda pair: pair[1].shape.numel(), default=None)


def _last_output_within(trace: Trace, owner: Call, width: int | None) -> str | None:
    """The outermost call within `owner` whose output of this `width` has most weights behind it."""
    found = [
        (sample.flow.behind.bit_count(), call.path)
        for call in reversed(trace.calls)
        for sample in list(call.outputs.values())[:1]
        if sample.shape[-1] == width and owner in call.enclosing()[:-1]
    ]
    return max(found, key=lambda pair: pair[0])[1] if found else None
