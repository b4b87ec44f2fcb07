"""This pass replaces each product of a graph, and what it fuses, with one launch."""

import contextlib

import torch
from torch.fx import Graph, Node

import gemmgen
from gemmgen.resources import program_digest
from gemmgen.torch.backend import gates, inductor, log, sums
from gemmgen.torch.backend.axes import Axes
from gemmgen.torch.backend.costs import FusionChoice, choose, column_sum_seconds
from gemmgen.torch.backend.fusion import GraphFusion
from gemmgen.torch.backend.graphs import Mutations, moves_before
from gemmgen.torch.backend.growth import Growth
from gemmgen.torch.backend.products import ProductNode, Unsupported, is_product, read_product
from gemmgen.torch.support import uses_tf32


def fingerprint() -> str:
    """Return what a rewritten graph depends on, beyond what Inductor's caches already compare."""
    has_tf32 = torch.cuda.is_available() and uses_tf32(torch.device("cuda", torch.cuda.current_device()))
    return f"gemmgen {gemmgen.__version__} {program_digest()} {has_tf32}"


def _alone(product: ProductNode, mutations: Mutations) -> FusionChoice:
    growth = Growth([product], Axes.of(inductor.value_of(product.node).shape), mutations)
    growth.grow({product.node: growth.result_of(product, "acc")})
    return choose(growth)


def _best(product: ProductNode, mutations: Mutations) -> FusionChoice:
    best = _alone(product, mutations)
    with contextlib.suppress(Unsupported):  # There is no gated kernel for it.
        if growth := gates.grow_halves(product, mutations):
            return min(best, choose(growth), key=lambda choice: choice.seconds)
        if partner := gates.find_partner(product, mutations):
            both = choose(gates.grow_pair(product, partner, mutations))
            return both if both.seconds < best.seconds + _alone(partner, mutations).seconds else best
    return best


def _erase_unused(nodes: list[Node]) -> None:
    while nodes:
        node = nodes.pop()
        if node.op == "call_function" and not (node.users or inductor.is_erased(node) or node.is_impure()):
            nodes += node.all_input_nodes
            node.graph.erase_node(node)


def _replace(fusion: GraphFusion) -> None:
    place, inputs = fusion.growth.place, list(fusion.inputs.values())
    for node, _ in inputs:
        for moved in moves_before(node, place) or ():
            place.prepend(moved)
    stored = [fusion.outputs[spec.name] for spec in fusion.form.selector.signature.with_role("output")]
    results = inductor.insert_launch(place, fusion.form, inputs, stored)
    for node, result in zip(stored, results, strict=True):
        node.replace_all_uses_with(result)
    _erase_unused([*fusion.nodes, *(product.node for product in fusion.growth.products)])


def _take_sum(node: Node, ones: sums.Ones, mutations: Mutations) -> None:
    """Turn a column sum into a product, if that has a kernel and is predicted to be faster."""
    product, result = ones.multiply(node)
    node.replace_all_uses_with(result)
    with contextlib.suppress(Unsupported):
        choice = _alone(read_product(product), mutations)
        if choice.seconds < column_sum_seconds(node):
            log.taken(choice)
            _replace(choice.fusion)
            return _erase_unused([node])
    result.replace_all_uses_with(node)
    _erase_unused([result])


def rewrite(graph: Graph) -> None:
    nodes = list(graph.nodes)
    mutations, objection = Mutations(nodes), inductor.objection(graph)
    for node in nodes:
        if not (is_product(node) and node.users):  # One that has joined an earlier kernel has no users.
            continue
        try:
            if objection:
                raise Unsupported(objection)
            choice = _best(read_product(node), mutations)
        except Unsupported as reason:
            log.left(node, str(reason))
        else:
            log.taken(choice)
            _replace(choice.fusion)
    ones = sums.Ones()
    for node in [node for node in graph.nodes if not objection and sums.is_column_sum(node)]:
        _take_sum(node, ones, mutations)
