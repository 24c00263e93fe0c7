"""Read from autograd's graph which weighted calls a tensor was computed from.

A weighted call is one that multiplies by learned weights. Each has a bit of its own, so a set of
them is an integer.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from lightning_fk._features.order import Order, order_after
from lightning_fk._torch import (
    Node,
    next_node_number,
    node_number,
    result_shape,
    saved_setting,
)

Edge = tuple[Node, int]  # a node, and which of its operation's results

_PRODUCT = re.compile(r"Addmm|Mm|Bmm|Baddbmm|Addmv|Mv|Linear|Trilinear|Convolution|Cdist|Euclidean")
_ACTIVATION = re.compile(
    r"(Leaky|R|P)?[Rr]elu|[CG]elu|Elu|Silu|Mish|Glu|Tanh|Sigmoid|Softplus|Hard(tanh|swish|sigmoid)"
)
# Each number that these give is one of the numbers that they were given.
_COPYING = re.compile(
    r"(T|Transpose|Permute|(Unsafe)?View|ReshapeAlias|Squeeze|Unsqueeze|Alias|Clone|ToCopy|Slice"
    r"|Select|Split(WithSizes)?|Unbind|Index(Select)?|Gather)Backward"
)

# The number of a node and of one of its results, or for a parameter, −1 and its id.
Origin = tuple[int, int] | None
# An axis, and the one position on it that is taken, or None if each sequence has its own.
Pick = tuple[int, int | None]


class Product(NamedTuple):
    """A product with weights that no layer made."""

    operand: Flow
    shape: torch.Size  # of the operand
    origin: Origin  # of the operand
    weights: dict[Origin, int]  # how many numbers of each parameter it uses


class Flow(NamedTuple):
    """What a tensor was computed from."""

    behind: int = 0  # all weighted calls
    last: int = 0  # those with no other between them and the tensor
    live: int = 0  # those that its gradient would reach
    is_weight: bool = False  # whether it is made of parameters, and of no weighted call
    order: Order = Order()
    whole: int = 0  # those of `last` of whose tokens more than one in each sequence comes this far

    def after(self, bit: int, *, is_live: bool = True) -> Flow:
        """The flow after passing through the weighted call `bit`."""
        live = self.live | bit if is_live else 0
        return Flow(self.behind | bit, bit, live, False, self.order, bit)


def joined(flows: Iterable[Flow]) -> Flow:
    """The flow of a tensor that is computed from all of `flows`. It has no order."""
    behind = last = live = whole = 0
    has_weights = False
    for flow in flows:
        behind, last, live = behind | flow.behind, last | flow.last, live | flow.live
        has_weights, whole = has_weights or flow.is_weight, whole | flow.whole
    return Flow(behind, last, live, has_weights and not behind, whole=whole)


def union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


def origin_of(node: Node, output: int) -> Origin:
    """What a result of `node` is a copy of, in whole or in part and in any shape or dtype."""
    while _COPYING.match(node.name()):
        node, output = node.next_functions[0]
    return (-1, id(node.variable)) if hasattr(node, "variable") else (node_number(node), output)


class GraphReader:
    """Visits each node of one step's graph once. It knows nodes by number, and so holds none.

    `on_product` returns the bit of a product, or 0 if that is no call of its own.
    """

    def __init__(self, on_product: Callable[[Product], int]) -> None:
        self._on_product, self._first_number = on_product, next_node_number()
        self.activated = 0  # the calls that fed an activation, with no weighted call in between
        self.picks: dict[int, set[Pick]] = defaultdict(set)  # from the tokens of a weighted call
        self._by_edge: dict[tuple[int, int], Flow] = {}
        self._by_node: dict[int, Flow] = {}  # for all results of the nodes within a layer
        self._within_functions: dict[int, Flow] = {}

    def flow_of(self, tensor: Tensor) -> Flow:
        """The flow of a tensor that has a `grad_fn`."""
        root = tensor.grad_fn, tensor.output_nr
        stack = [root]
        while stack:
            if self._known(*stack[-1]) is not None:
                stack.pop()
                continue
            node, output = stack[-1]
            assert node is not None
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            if unknown := [edge for edge in edges if self._known(*edge) is None]:
                stack += unknown
            else:
                self._by_edge[node_number(node), output] = self._read(node, output, edges)
        return self._known(*root) or Flow()

    def set_flow(self, tensor: Tensor, flow: Flow) -> None:
        self._by_edge[node_number(tensor.grad_fn), tensor.output_nr] = flow

    def set_flow_since(self, first_number: int, flow: Flow) -> None:
        """Give `flow` to all nodes from that number on, which are the inside of one layer."""
        self._by_node |= dict.fromkeys(range(first_number, next_node_number()), flow)

    def note_within_function(self, flow: Flow) -> None:
        """Note the latest result within an autograd.Function, whose inside makes no nodes."""
        self._within_functions[next_node_number() - 1] = flow

    def _known(self, node: Node, output: int) -> Flow | None:
        if (leaf := getattr(node, "variable", None)) is not None:
            return Flow(is_weight=isinstance(leaf, nn.Parameter))
        if (number := node_number(node)) < self._first_number:
            return Flow()
        return self._by_edge.get((number, output), self._by_node.get(number))

    def _read(self, node: Node, output: int, edges: list[Edge]) -> Flow:
        flows = [self._known(*edge) or Flow() for edge in edges]
        flow, is_custom = joined(flows), isinstance(node, BackwardCFunction)
        if is_custom and (inside := self._within_functions.get(node_number(node))):
            return inside._replace(live=flow.live | inside.behind & ~flow.behind)
        if not flow.behind:
            return flow
        if _ACTIVATION.match(node.name()):
            self.activated |= flow.last
        data = [(edge, part) for edge, part in zip(edges, flows, strict=True) if part.behind]
        shape, order = torch.Size(), Order(has_lost_places=True)
        # The node of a nested tensor has no one shape, and a backward pass frees saved indices.
        with suppress(RuntimeError):
            inputs = [(result_shape(*edge), part.order) for edge, part in data]
            shape, result = inputs[0][0], result_shape(node, output)
            if (pick := _pick_of(node, shape, result)) and not inputs[0][1].is_rearranged:
                self.picks[flow.last].add(pick)
                flow = flow._replace(whole=0)
            order = order_after(node, output, result, inputs)
        flow = flow._replace(order=order)
        # The bias of a product comes first, and may be all that the product has of weights.
        factors = flows if is_custom or len(flows) < 3 or "Conv" in node.name() else flows[1:]
        if any(part.is_weight for part in factors) and _multiplies(node, edges):
            used = (edge for edge, part in zip(edges, flows, strict=True) if part.is_weight)
            weights = {origin_of(*edge): result_shape(*edge).numel() for edge in used}
            bit = self._on_product(Product(data[0][1], shape, origin_of(*data[0][0]), weights))
            flow = flow.after(bit) if bit else flow
        return flow


def _pick_of(node: Node, source: torch.Size, result: torch.Size) -> Pick | None:
    """How `node` takes one token of each sequence from (batch, tokens, k), if it does."""
    kind = node.name().partition("Backward")[0]
    if len(source) != 3 or kind not in ("Select", "Index", "Gather"):
        return None
    axis = saved_setting(node, "dim") % 3 if kind != "Index" else 1
    if axis == 2 or source[axis] == 1 or result.numel() * source[axis] != source.numel():
        return None
    if kind != "Select":
        return (axis, None) if len(result) == (2 if kind == "Index" else 3) else None
    return axis, {0: 0, source[axis] - 1: -1}.get(saved_setting(node, "index") % source[axis])


def _multiplies(node: Node, edges: list[Edge]) -> bool:
    """Whether `node` is a product. An autograd.Function is taken for one if it gets a matrix."""
    if not isinstance(node, BackwardCFunction):
        return _PRODUCT.match(node.name()) is not None
    leaves = (getattr(earlier, "variable", None) for earlier, _ in edges)
    return any(leaf is not None and leaf.ndim > 1 for leaf in leaves)
