"""Walk autograd's graph, to learn what a tensor was computed from."""

from collections import deque
from collections.abc import Iterable, Iterator

from torch import nn
from torch.autograd.graph import Node


def nodes_behind(roots: Iterable[Node | None]) -> Iterator[Node]:
    """`roots` and all that they send gradients to, each once and the nearest first."""
    queue, seen = deque(roots), set()
    while queue:
        if (node := queue.popleft()) is not None and node not in seen:
            seen.add(node)
            queue.extend(earlier for earlier, _ in node.next_functions)
            yield node


def parameters_behind(roots: Iterable[Node | None]) -> Iterator[nn.Parameter]:
    """Those that `roots` send gradients to, the nearest first, unless they were frozen since."""
    leaves = (getattr(node, "variable", None) for node in nodes_behind(roots))
    return (leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and leaf.requires_grad)
