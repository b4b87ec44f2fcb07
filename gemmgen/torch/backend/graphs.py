"""These functions say how a graph's nodes may be reordered, and which values reach memory."""

import operator
from collections.abc import Iterable, Iterator

from torch.fx import Node

from gemmgen.torch.backend.inductor import is_generated, is_mutation, is_view, value_of
from gemmgen.torch.backend.operations import POINTWISE, RESHAPES, VAR_MEAN, aten

_MOST_MOVED = 16  # nodes that are moved up for one operand


def unshaped(node: Node) -> Node:
    """Return the node that this one only reshapes, or else itself."""
    while node.target in RESHAPES:
        node = node.args[0]
    return node


def results_of(node: Node) -> list[Node]:
    """Return the nodes of an op's results. If it has two, each is a `getitem`."""
    return list(node.users) if node.target is VAR_MEAN else [node]


def _is_alias(node: Node) -> bool:
    return is_view(node.args[0] if node.target is operator.getitem else node)


def readers_among(users: Iterable[Node]) -> Iterator[Node]:
    """Yield those of a value's users that read it, and the readers of those that only view it."""
    for user in users:
        if _is_alias(user):
            yield from readers(user)
        elif user.target not in (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default):
            yield user


def readers(node: Node) -> Iterator[Node]:
    return readers_among(node.users)


def is_needed_in_memory(node: Node) -> bool:
    return any(not is_generated(reader) for reader in readers(node))


def is_in_memory(node: Node) -> bool:
    """Return whether Inductor would store the value in any case, and not only compute it where it is used."""
    while _is_alias(node):
        node = node.args[0]
    return node.target is operator.getitem or not is_generated(node) or is_needed_in_memory(node)


def is_pointwise(node: Node) -> bool:
    return node.target in POINTWISE.get(getattr(value_of(node), "dtype", None), ())


def moves_before(node: Node, place: Node) -> list[Node] | None:
    """List the nodes to move, in order, for `node` to come before `place`. Only cheap ones may move."""
    moved, waiting = set[Node](), [node]
    while waiting:
        if (each := waiting.pop()) < place or each in moved:
            continue
        is_cheap = _is_alias(each) or is_pointwise(each) or each.op == "get_attr"
        if not is_cheap or len(moved) == _MOST_MOVED:
            return None
        moved.add(each)
        waiting += each.all_input_nodes
    return sorted(moved)


class Mutations:
    """A graph has few nodes that write in place, if any. No computation may move across one."""

    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = [node for node in nodes if is_mutation(node)]

    def lie_between(self, first: Node, second: Node) -> bool:
        return any((first < node) != (second < node) for node in self._nodes)
