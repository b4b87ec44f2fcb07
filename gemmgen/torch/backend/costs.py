"""This module chooses how much to fuse.

The cost model predicts the product's kernel with each epilogue. Inductor's kernels are bound by memory, so
what fusing spares them is counted in bytes and launches.
"""

import functools
from typing import NamedTuple

from torch.fx import Node

from gemmgen.api.selection import complete_for
from gemmgen.completion.search import predicted_seconds
from gemmgen.errors import Error
from gemmgen.runtime import driver
from gemmgen.targets import Gpu
from gemmgen.torch.backend.fusion import GraphFusion
from gemmgen.torch.backend.graphs import is_in_memory, readers, unshaped
from gemmgen.torch.backend.growth import Growth
from gemmgen.torch.backend.inductor import is_generated, likely, value_of
from gemmgen.torch.backend.products import Unsupported
from gemmgen.torch.backend.site import SiteForm
from gemmgen.torch.backend.terms import parts

_LAUNCH_SECONDS = 3e-6  # about what a small kernel takes of the GPU's time. It takes more of the host's.
# Inductor takes two launches to finish each sum of columns. They take up to 12 us of an H200's time, and more
# of the host's, which sets the pace of most training steps that have small products.
_COLUMN_SECONDS = 15e-6
_SHARE_OF_BANDWIDTH = 0.85  # that a pointwise kernel reaches
_MOST_PREDICTIONS = 4  # for one product, since each completes a schedule


class FusionChoice(NamedTuple):
    fusion: GraphFusion
    kernel_seconds: float
    spared_seconds: float  # of Inductor's kernels
    refusal: str = ""  # why a longer epilogue has no kernel

    @property
    def seconds(self) -> float:
        return self.kernel_seconds - self.spared_seconds


@functools.lru_cache(maxsize=4096)
def _predict(form: SiteForm, gpu: Gpu) -> float:
    problem = form.problem()
    batch = max(problem.batch, 1)
    completed = complete_for(form.selector.schedule_for(problem), batch=batch, device=form.device)
    return predicted_seconds(completed, batch=batch, gpu=gpu)


def _kernel_seconds(fusion: GraphFusion) -> float:
    try:
        seconds = _predict(fusion.form, driver.device_info(fusion.form.device))
    except Error as error:
        raise Unsupported(str(error)) from None
    return seconds + _LAUNCH_SECONDS * bool(fusion.reductions)  # which a second kernel finishes


def _is_read_later(node: Node, fusion: GraphFusion) -> bool:
    """Return whether one of Inductor's kernels will still read an operand after the product."""
    place = fusion.growth.place
    return any(place < each and is_generated(each) and not fusion.computes(each) for each in readers(node))


def _is_late(reader: Node, growth: Growth) -> bool:
    """Return whether a reader must wait for a later kernel, as the next addition to a residual does."""
    others = (each for each in reader.all_input_nodes if each not in growth.members)
    return any(growth.place < source and not is_generated(source) for source in map(unshaped, others))


def _joins_matrices(node: Node, growth: Growth) -> bool:
    """Return whether a member reads another matrix. If not, a later epilogue computes it at no cost."""
    operands = map(growth.inputs.get, parts([growth.members[node].term]))
    return any(operand and operand.index == growth.axes.elements for operand in operands)


def _spared_seconds(fusion: GraphFusion) -> float:
    """Compare Inductor's work after the bare product with its work after this fusion."""
    growth, members = fusion.growth, fusion.growth.members
    if not fusion.fused:
        return 0
    product = sum(growth.bytes_of(seed, growth.axes.elements) for seed in growth.seeds)
    traffic, is_followed, feeds_kernel = product, False, False
    for node, outside in fusion.readers.items():
        size = growth.bytes_of(node, members[node].index)
        if any(map(is_generated, outside)):
            traffic, is_followed = traffic - size, True
        is_awaited = _joins_matrices(node, growth) and any(_is_late(x, growth) for x in outside)
        if node not in growth.seeds and (is_awaited or not all(map(is_generated, outside))):
            traffic += size
            feeds_kernel |= any(not is_generated(each) and each.op != "output" for each in outside)
    # A value that another kernel needs would have had a launch to itself, unless that does more after it.
    is_cut = any(each in members for outside in fusion.readers.values() for each in outside)
    launches = int(not is_followed or (feeds_kernel and not is_cut))
    own = {operand for each in growth.products for operand in each.operands}
    for operand in fusion.operands.values():
        size = growth.bytes_of(operand.node, operand.index)
        if operand.node in own:
            continue
        if operand.index == growth.axes.elements and not is_in_memory(operand.node):
            # It must now be written, by a launch of its own unless an earlier kernel computes it anyway.
            if not any(each < growth.place and not fusion.computes(each) for each in readers(operand.node)):
                traffic, launches = traffic - size, launches - 1
        elif not (is_followed and _is_read_later(operand.node, fusion)):
            traffic += size
    kinds = [members[node].kept for node in fusion.stored if node not in growth.seeds]
    if not is_followed and "n" in kinds and len(set(kinds)) > 1:  # Inductor reduces columns in a pass apart.
        traffic += product
    return (
        _pass_seconds(traffic, growth.place) + launches * _LAUNCH_SECONDS + kinds.count("n") * _COLUMN_SECONDS
    )


def _pass_seconds(traffic: int, node: Node) -> float:
    return traffic / (driver.device_info(value_of(node).device.index or 0).bandwidth * _SHARE_OF_BANDWIDTH)


def column_sum_seconds(node: Node) -> float:
    """Return what it costs to leave the sums of a stored matrix's columns to Inductor."""
    matrix = value_of(node.args[0])
    return _pass_seconds(likely(matrix.numel()) * matrix.element_size(), node) + _COLUMN_SECONDS


def _is_consistent(fusion: GraphFusion) -> bool:
    """A maximum must equal one of the values that are stored beside it, which rounding would prevent."""
    members = fusion.growth.members
    widths = [value_of(node).element_size() for node in fusion.stored if not members[node].kept]
    return not widths or all(term.text == "sum" for term in fusion.reductions) or min(widths) >= 4


def choose(growth: Growth) -> FusionChoice:
    """Return the fusion that is predicted to be fastest. Raise `Unsupported` if the product has no kernel."""
    bare = GraphFusion(growth, len(growth.seeds))
    best = FusionChoice(bare, _kernel_seconds(bare), 0)
    # A longer epilogue costs the kernel more, so it is a candidate only if it spares more than all shorter.
    candidates: list[tuple[GraphFusion, float]] = []
    for length in range(len(growth.seeds) + 1, len(growth.members) + 1):
        fusion = GraphFusion(growth, length)
        if (spared := _spared_seconds(fusion)) > (candidates[-1][1] if candidates else 0):
            candidates += [(fusion, spared)] * _is_consistent(fusion)
    for fusion, spared in candidates[-_MOST_PREDICTIONS:]:
        try:
            choice = FusionChoice(fusion, _kernel_seconds(fusion), spared)
        except Unsupported as reason:  # such as too many outputs, or types that do not go together
            best = best._replace(refusal=str(reason))
            continue
        best = min(best, choice, key=lambda each: each.seconds)
    return best
