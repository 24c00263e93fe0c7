"""The drift of a model, by the n×n formula."""

import torch

from tests.support.dense import unbiased_cka
from tests.support.models import PROBE, Net
from tests.support.reference import close


@torch.no_grad()
def truth(model, start=None, rows=None, part=lambda net: net.body, then=lambda x: x):
    x = PROBE.tensors[0][:rows]
    value = unbiased_cka(*(then(part(net.eval())(x)) for net in (start or Net(), model)))
    assert value < 1 - 1e-6, "a constant 1 would pass"
    return close(value)
