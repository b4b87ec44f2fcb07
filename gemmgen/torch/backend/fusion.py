"""A fusion is one kernel: a product, and a leading run of the members of its growth."""

import functools
from dataclasses import dataclass

import torch
from torch.fx import Node

from gemmgen.runtime.libraries import torch_dtype_name
from gemmgen.runtime.views import dense_strides
from gemmgen.torch.backend.axes import Shape
from gemmgen.torch.backend.graphs import is_needed_in_memory, readers_among, results_of, unshaped
from gemmgen.torch.backend.growth import Growth, Input
from gemmgen.torch.backend.inductor import likely, value_of
from gemmgen.torch.backend.operations import CAST, REALS, RESHAPES
from gemmgen.torch.backend.site import UP, ArrayForm, SiteForm
from gemmgen.torch.backend.terms import FusedTerm, is_reduction, parts, write_epilogue

_STORED_AS = {torch.bool: "int8", torch.int64: "int32"}  # the second is that of an argmax


def type_name(node: Node) -> str:
    dtype = value_of(node).dtype
    return _STORED_AS.get(dtype) or torch_dtype_name(dtype)


def _is_widening(node: Node) -> bool:
    if node.target is not CAST or value_of(node.args[0]).dtype not in REALS:
        return False
    return bool(value_of(node).element_size() > value_of(node.args[0]).element_size())


@dataclass(frozen=True, eq=False)
class GraphFusion:
    growth: Growth
    length: int

    @functools.cached_property
    def nodes(self) -> dict[Node, None]:
        return dict.fromkeys(list(self.growth.members)[: self.length])

    def _holds(self, node: Node) -> bool:
        return all(result in self.nodes for result in results_of(node))

    def _source(self, node: Node) -> Node:
        """Return the member to store for a value. Its readers can reshape or widen it at no cost."""
        while node not in self.growth.seeds and (
            node.target in RESHAPES or (_is_widening(node) and not is_needed_in_memory(node))
        ):
            node = node.args[0]
        return node

    @functools.cached_property
    def readers(self) -> dict[Node, list[Node]]:
        """For each member that must be stored, these are the nodes outside the kernel that read it."""
        found: dict[Node, list[Node]] = {}
        for node in self.nodes:
            if outside := [user for user in node.users if not self._holds(user)]:
                found.setdefault(self._source(node), []).extend(readers_among(outside))
        return found

    @functools.cached_property
    def stored(self) -> list[Node]:
        """These members are the kernel's outputs, in the order of its lines."""
        members = self.growth.members
        elements = [node for node in self.readers if not members[node].kept]
        order = parts(members[node].term for node in elements)
        elements.sort(key=lambda node: order.index(members[node].term))
        return [*elements, *(node for node in self.readers if members[node].kept)]

    @functools.cached_property
    def terms(self) -> list[FusedTerm]:
        return parts(self.growth.members[node].term for node in self.stored)

    @property
    def reductions(self) -> list[FusedTerm]:
        return [term for term in self.terms if is_reduction(term)]

    @functools.cached_property
    def operands(self) -> dict[FusedTerm, Input]:
        return {term: self.growth.inputs[term] for term in self.terms if term in self.growth.inputs}

    @functools.cached_property
    def inputs(self) -> dict[str, tuple[Node, Shape | None]]:
        """These are the arrays that the kernel reads, each with the shape to view it in, if another."""
        (first, *others), sizes = self.growth.products, self.growth.axes.sizes
        factors = {"a": first.a, "b": first.b, **first.block_scales}
        inputs: dict[str, tuple[Node, Shape | None]] = {name: (node, None) for name, node in factors.items()}
        for place, operand in enumerate(self.operands.values()):
            shape = [2 * sizes["n"]] if operand.half else [sizes[axis] for axis in operand.index]
            inputs[f"x{place}"] = operand.node, shape
        return inputs | ({UP: (others[0].b, None)} if others else {})

    @functools.cached_property
    def outputs(self) -> dict[str, Node]:
        last = sum(not self.growth.members[node].kept for node in self.stored) - 1
        return {"out" if place == last else f"y{place}": node for place, node in enumerate(self.stored)}

    def computes(self, node: Node) -> bool:
        """Return whether the epilogue computes the node, as a member or on the way to an operand."""
        return self._holds(node) or self.growth.computed.get(node) in self.terms

    @property
    def fused(self) -> list[Node]:
        """These are the ops that the epilogue computes, apart from the product's own."""
        return [node for node in self.nodes if node not in self.growth.seeds and unshaped(node) is node]

    @functools.cached_property
    def form(self) -> SiteForm:
        """The sizes are the likely ones, and the strides those of the traced graph."""
        members = {name: self.growth.members[node] for name, node in self.outputs.items()}
        epilogue = write_epilogue(
            {name: member.term for name, member in members.items() if not member.kept},
            {f"{name}[{member.kept}]": member.term for name, member in members.items() if member.kept},
            {
                term: f"x{place}[{operand.half or ', '.join(operand.index) or 0}]"
                for place, (term, operand) in enumerate(self.operands.items())
            },
        )
        return SiteForm(
            epilogue,
            self.growth.products[0].precision,
            value_of(self.growth.place).device.index or 0,
            tuple(_likely_form(name, *each) for name, each in self.inputs.items()),
            tuple((name, type_name(node)) for name, node in self.outputs.items()),
        )


def _likely_form(name: str, node: Node, shape: Shape | None) -> ArrayForm:
    sizes = tuple(map(likely, value_of(node).shape if shape is None else shape))
    strides = tuple(map(likely, value_of(node).stride())) if shape is None else dense_strides(sizes)
    return ArrayForm(name, type_name(node), sizes, strides)
