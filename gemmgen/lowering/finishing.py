"""The kernels that finish the reductions over whole rows, columns and products, and their launches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gemmgen.language.integers import INT32_LIMIT
from gemmgen.language.schedule import Expr
from gemmgen.language.tree import Apply, Epilogue, Line, Node, Read, Result
from gemmgen.lowering import parameters
from gemmgen.lowering.arrays import out_width, result_sizes
from gemmgen.lowering.auxiliary import auxiliary_launch, capped_blocks
from gemmgen.lowering.epilogue import EpilogueInput, EpilogueOutput
from gemmgen.lowering.parameters import KernelParameter
from gemmgen.lowering.reductions import Reduction
from gemmgen.manifest.expressions import product, round_up
from gemmgen.manifest.format import WORKSPACE_ALIGNMENT, Launch, Requirement, Value

if TYPE_CHECKING:
    from gemmgen.lowering.plan import Plan

THREADS = 512
BLOCKS_PER_SM = 16
# A block finishes several results side by side, and the threads of each result share its parts.
# Each pair gives a number of parts, and the results that a block takes if there are no more than that.
_WIDTHS = ((16, 512), (64, 128), (512, 32))
_NARROWEST = 8
_MANY_RESULTS = 2048  # these fill the GPU with wider blocks, whose warps read whole cache lines
_NAMES = {"row": "rows", "column": "columns", "single": "product"}


@dataclass(frozen=True)
class Finisher:
    """One kernel finishes all the outputs of one extent."""

    kind: str
    symbol: str
    reductions: list[Reduction]
    lines: list[Line]  # that it evaluates
    inputs: list[EpilogueInput]
    outputs: list[EpilogueOutput]
    parameters: list[KernelParameter]

    threads = THREADS

    @property
    def shared_bytes(self) -> int:
        return THREADS * max(each.state_bytes for each in self.reductions)


def _outside_reductions(epilogue: Epilogue, kind: str) -> set[Node]:
    """Finds the nodes that the lines of this kind need, without looking inside their reductions."""
    nodes: list[Node] = [Result(line.name) for line in epilogue.lines if line.extent.kind == kind]
    found: set[Node] = set()
    while nodes:
        if (node := nodes.pop()) not in found:
            found.add(node)
            nodes += node.arguments if isinstance(node, Apply) else ()
            nodes += [epilogue.roots[node.name]] if isinstance(node, Result) else ()
    return found


def _count(plan: Plan, kind: str) -> Expr:
    """Counts the results that belong to one member of the batch, or to one group."""
    return {"row": "m", "column": out_width(plan.design)}.get(kind, 1)


def _batches(plan: Plan, kind: str) -> Expr:
    return 1 if plan.design.cuts_rows and kind == "row" else "batch"


def _parts(kind: str) -> Expr:
    return {"row": "n_parts", "column": "m_parts"}.get(kind, ("*", "m_parts", "n_parts"))


def _by_width(plan: Plan, kind: str, value: Callable[[int], int]) -> Expr:
    """Returns this function of the number of results that a block has side by side."""
    if kind == "single":
        return value(1)
    chosen: Expr = ("if", ("<", _count(plan, kind), _MANY_RESULTS), value(_NARROWEST), value(_WIDTHS[-1][1]))
    for most, width in reversed(_WIDTHS):
        chosen = ("if", ("<=", _parts(kind), most), value(width), chosen)
    return chosen


def finishers(plan: Plan) -> list[Finisher]:
    design, found = plan.design, []
    for kind, word in _NAMES.items():
        if not (reductions := [each for each in plan.epilogue.reductions if each.extent.kind == kind]):
            continue
        used = _outside_reductions(design.epilogue, kind)
        lines = [line for line in design.epilogue.lines if Result(line.name) in used]
        inputs = [each for each in plan.epilogue.inputs if Read(each.name) in used]
        outputs = [each for each in plan.epilogue.results if each.extent.kind == kind]
        own = [
            parameters.i32("count", _count(plan, kind)),
            parameters.i32("batches", _batches(plan, kind)),
            parameters.i32("width_bits", _by_width(plan, kind, lambda width: width.bit_length() - 1)),
            *map(parameters.i32, ("m_parts", "n_parts")),
            *([parameters.i32("rows_of_a", "m"), *parameters.groups()] if design.cuts_rows else ()),
            *map(parameters.partials, reductions),
            *(each for output in outputs for each in parameters.destination(design, output)),
            *parameters.operands(design, {each.name for each in inputs}),
        ]
        found.append(Finisher(kind, f"{plan.stem}_finish_{word}", reductions, lines, inputs, outputs, own))
    return found


def _part_counts(plan: Plan) -> list[Value]:
    """Defines the number of parts along M, and along N, for which the warps write states."""
    design, tiling = plan.design, plan.structure.tiling
    rows, columns = result_sizes(design)
    column_parts: Expr = ("ceil_div", columns, tiling.out_warp_columns)
    if tiling.scheduler == "balanced":  # where each tile is one part
        column_parts = product(("+", "tiles_across", (">", "long_panels", 0)), tiling.cluster_across)
    row_tiles: Expr = ("ceil_div", rows, tiling.out_rows)
    if design.cuts_rows and design.swap_ab:  # each group starts a part of its own
        column_parts = ("+", column_parts, "batch")
    elif design.cuts_rows:  # or a tile of its own
        row_tiles = ("+", row_tiles, "batch")
    m_parts, n_parts = design.oriented((product(row_tiles, tiling.out_warps_down), column_parts))
    return [Value("m_parts", m_parts), Value("n_parts", n_parts)]


def finishing_values(plan: Plan, start: Expr) -> tuple[list[Value], Expr]:
    """Lays out the partial states in the workspace from `start`, and returns where they end."""
    values, end = _part_counts(plan) if plan.finishers else [], start
    for finisher in plan.finishers:
        count = _count(plan, finisher.kind)
        states = product(_parts(finisher.kind), count, 1 if plan.design.cuts_rows else "batch")
        for each in finisher.reductions:
            values.append(Value(name := f"partials{each.number}_offset", end))
            end = ("+", name, round_up(product(states, each.state_bytes), WORKSPACE_ALIGNMENT))
    return values, end


def finishing_requirements(plan: Plan) -> list[Requirement]:
    if not any(x.extent.kind == "single" and x.gives_index for x in plan.epilogue.reductions):
        return []
    message = f"an index into the whole product is an int32, so it may have only {INT32_LIMIT:,} elements"
    return [Requirement(("<=", product("m", out_width(plan.design)), INT32_LIMIT), message)]


def finishing_launch(plan: Plan, finisher: Finisher, module: int) -> Launch:
    count, design = _count(plan, finisher.kind), plan.design
    blocks = product(("ceil_div", count, _by_width(plan, finisher.kind, int)), _batches(plan, finisher.kind))
    return auxiliary_launch(
        design,
        module,
        finisher.symbol,
        when=(">", count, 0),
        blocks=capped_blocks(design, blocks, BLOCKS_PER_SM),
        threads=THREADS,
        shared_bytes=finisher.shared_bytes,
        parameters=(each.parameter for each in finisher.parameters),
    )
