"""An epilogue grows from a product, through every later op that it can express, in the graph's order.

A member is a node that depends on the product. Its other arguments become operands. If Inductor would never
store such an argument, as with the derivative of an activation, the epilogue computes that too.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from gemmgen.torch.backend.axes import Axes, Index
from gemmgen.torch.backend.graphs import Mutations, is_in_memory, is_pointwise, moves_before, results_of
from gemmgen.torch.backend.inductor import is_dense, is_same, keeps_roundings, share_context, value_of
from gemmgen.torch.backend.operations import (
    CAST,
    COPIES,
    POINTWISE,
    REALS,
    REDUCTIONS,
    RESHAPES,
    VARIANCES,
    aten,
)
from gemmgen.torch.backend.products import ProductNode, Unsupported
from gemmgen.torch.backend.terms import OPERAND, FusedTerm, apply, as_term, leaf, parts

_MOST_MEMBERS, _MOST_DEPTH = 96, 24
_KEPT: dict[Index, str] = {("n",): "m", ("m",): "n"}  # by the axes that are reduced


@dataclass(frozen=True)
class Member:
    term: FusedTerm
    index: Index
    kept: str | None = None  # after a reduction, the index of its output's head


@dataclass(frozen=True)
class Input:
    node: Node
    index: Index
    half: str | None = None  # gate or up, of a vector with a value for each column of B


class Growth:
    """This holds all that could be fused into one kernel. Each leading run of `members` is an epilogue."""

    def __init__(self, products: Sequence[ProductNode], axes: Axes, mutations: Mutations) -> None:
        self.products, self.axes, self._mutations = products, axes, mutations
        self.place = products[0].node  # where the kernel will run
        self.members: dict[Node, Member] = {}
        self.seeds: list[Node] = []
        self.inputs: dict[FusedTerm, Input] = {}
        self.computed: dict[Node, FusedTerm] = {}  # the nodes on the way to operands
        self.obstacles: dict[Node, str] = {}  # the users that could not join, and why
        self._terms: dict[tuple[Node, Index], FusedTerm] = {}

    def result_of(self, product: ProductNode, acc: str) -> FusedTerm:
        """Return the term of a product's node, in which the sums themselves are called `acc`."""
        shape, index = value_of(product.node).shape, self.axes.elements
        return product.formula(leaf(acc), *(self._argument(x, shape, index, 0) for x in product.operands))

    def half_of(self, product: ProductNode, half: str) -> FusedTerm:
        """Return the term of the gate's or the up projection's half of a product's columns."""
        shape, terms = value_of(product.node).shape, []
        whole = Axes.of(shape)
        for node in product.operands:
            index = whole.broadcast(shape, whole.elements, value_of(node).shape)
            if index is None or ("n" in index and index != ("n",)) or "n" not in self.axes.sizes:
                raise Unsupported(f"{node.name} cannot be read in halves")
            terms.append(self._read(node, index, half) if "n" in index else self._operand(node, index, 0))
        return product.formula(leaf(half), *terms)

    def grow(self, seeds: dict[Node, FusedTerm]) -> None:
        self.seeds = list(seeds)
        self.members = {node: Member(term, self.axes.elements) for node, term in seeds.items()}
        waiting = [] if keeps_roundings() else sorted({user for node in seeds for user in node.users})
        while waiting and len(self.members) < _MOST_MEMBERS:
            if (node := heapq.heappop(waiting)) in self.members or node in self.obstacles:
                continue
            try:
                joined = {result: self._join(node, result) for result in results_of(node)}
            except Unsupported as reason:
                self.obstacles[node] = str(reason)
                continue
            self.members |= joined
            for user in (user for result in joined for user in result.users):
                heapq.heappush(waiting, user)

    def _join(self, node: Node, result: Node) -> Member:
        if not (node.target in RESHAPES or node.target in REDUCTIONS or is_pointwise(node)):
            raise Unsupported("the epilogue has no such operation")
        if self._mutations.lie_between(self.place, node) or not share_context(self.place, node):
            raise Unsupported("it cannot be moved up to the product")
        if not is_dense(value_of(result)):
            raise Unsupported("its result is not contiguous")
        source = next(each for each in node.all_input_nodes if each in self.members)
        first, shape = self.members[source], value_of(result).shape
        if node.target in RESHAPES:
            return first
        if node.target is CAST and value_of(source).dtype is torch.int32 and value_of(node).dtype in REALS:
            return Member(apply("/", first.term, 1), first.index)  # A quotient is real, and cannot wrap.
        if node.target in REDUCTIONS:
            return self._reduce(node, result, source)

        def term_of(argument: Node) -> FusedTerm:
            if (member := self.members.get(argument)) is None:
                return self._argument(argument, shape, first.index, 0)
            if member.kept != first.kept or not is_same(value_of(argument).numel(), math.prod(shape)):
                raise Unsupported("it needs a whole row or column of the product, or repeats its elements")
            _check_type(argument)
            return member.term

        return Member(_translate(node, term_of), first.index, first.kept)

    def _reduce(self, node: Node, result: Node, source: Node) -> Member:
        shape, member = value_of(source).shape, self.members[source]
        dimensions = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
        dimensions = [dimensions] if isinstance(dimensions, int) else dimensions or range(len(shape))
        index = None if member.kept else self.axes.reduce(shape, dimensions)
        reduced = tuple(axis for axis in self.axes.elements if axis not in (index or ()))
        if index is None or not reduced or "batch" in reduced:
            raise Unsupported("it reduces neither the product's rows nor its columns")
        is_position = node.target in (aten.argmax.default, aten.argmin.default)
        is_real = value_of(source).dtype in REALS and value_of(result).dtype in REALS
        if not (is_real or (is_position and len(reduced) == 1 and value_of(source).dtype in REALS)):
            raise Unsupported("the epilogue has no such reduction")
        if node.target in VARIANCES and not _is_narrow(source):
            raise Unsupported("a variance in one pass is accurate enough only for 16-bit values")
        count = math.prod(self.axes.sizes[axis] for axis in reduced)
        row = REDUCTIONS[node.target][0 if result is node else result.args[1]]
        if (term := row(member.term, count if isinstance(count, int) else None, **node.kwargs)) is None:
            raise Unsupported("it divides by a size that varies, or by 0")
        return Member(term, index, _KEPT.get(reduced, "0"))

    def _argument(self, node: Node, shape: Sequence[int], index: Index, depth: int) -> FusedTerm:
        """Return the term of a node that is no member, and is broadcast to this shape and index."""
        _check_type(node)
        if node.target is aten.full.default and not isinstance(fill := node.args[1], Node):
            return as_term(bool(fill) if value_of(node).dtype is torch.bool else fill)
        own = self.axes.broadcast(shape, index, value_of(node).shape)
        if own is None:
            raise Unsupported(f"{node.name} varies along only a part of the product's rows or columns")
        return self._operand(node, own, depth)

    def _operand(self, node: Node, index: Index, depth: int) -> FusedTerm:
        if (node, index) not in self._terms:
            if term := self._compute(node, index, depth + 1):
                self.computed[node] = term
            self._terms[node, index] = term or self._read(node, index)
        return self._terms[node, index]

    def _compute(self, node: Node, index: Index, depth: int) -> FusedTerm | None:
        """Compute an operand from its own arguments, unless it is better read from memory."""
        if depth > _MOST_DEPTH or self._mutations.lie_between(node, self.place):
            return None
        is_matrix = index == self.axes.elements
        is_worth = (node.target in COPIES and not is_matrix) or (is_matrix and not is_in_memory(node))
        try:
            if node.target in RESHAPES:
                return self._operand(node.args[0], index, depth)
            if not (is_pointwise(node) and (is_worth or node.target is aten.expand.default)):
                return None
            shape = value_of(node).shape
            term = _translate(node, lambda argument: self._argument(argument, shape, index, depth))
        except Unsupported:
            return None
        read = sum(self.bytes_of(x.node, x.index) for x in map(self.inputs.get, parts([term])) if x)
        return term if read <= 3 * self.bytes_of(node, index) else None

    def _read(self, node: Node, index: Index, half: str | None = None) -> FusedTerm:
        value = value_of(node)
        if moves_before(node, self.place) is None:
            raise Unsupported(f"{node.name} is not known until after the product")
        if value.device != value_of(self.place).device:
            raise Unsupported(f"{node.name} is on {value.device}")
        if "m" in index and "n" in index and not is_same(value.stride(-1), 1):
            raise Unsupported(f"{node.name} is not stored by rows")
        term = leaf(f"{OPERAND}{len(self.inputs)}")
        self.inputs[term] = Input(node, index, half)
        return term

    def bytes_of(self, node: Node, index: Index) -> int:
        return self.axes.likely_count(index) * int(value_of(node).element_size())


def _is_narrow(node: Node) -> bool:
    """Return whether the values have 16 bits, or were only widened from that.

    If a row's mean is r times its deviation, one pass in fp32 loses about r * r / 2**24 of its variance. Such
    values have already lost r / 2**11 of the deviation, or more.
    """
    while value_of(node).element_size() > 2 and (node.target is CAST or node.target in RESHAPES):
        node = node.args[0]
    return value_of(node).dtype in (torch.bfloat16, torch.float16)


def _check_type(node: Node) -> None:
    value = value_of(node)
    if not isinstance(value, torch.Tensor) or value.dtype not in (*REALS, torch.bool):
        raise Unsupported(f"{node.name} is neither a floating-point nor a boolean tensor")


def _translate(node: Node, term_of: Callable[[Node], FusedTerm]) -> FusedTerm:
    given = node.args[:1] if node.target is aten.expand.default else node.args  # whose sizes may be nodes
    row = POINTWISE[value_of(node).dtype][node.target]
    if (term := row(*map_arg(given, term_of), **map_arg(node.kwargs, term_of))) is None:
        raise Unsupported("the epilogue has no such operation")
    return term
