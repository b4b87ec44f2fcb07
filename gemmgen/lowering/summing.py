"""How the partial sums of a tile that several blocks share are added up."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gemmgen.language.schedule import Expr, Schedule
from gemmgen.lowering import parameters
from gemmgen.lowering.arrays import result_sizes
from gemmgen.lowering.auxiliary import auxiliary_launch
from gemmgen.lowering.design import Design
from gemmgen.lowering.tiling import CHUNK, WARP, ceil_div
from gemmgen.manifest.expressions import product
from gemmgen.manifest.format import Launch

if TYPE_CHECKING:
    from gemmgen.lowering.plan import Plan

# Each part that a warp loads costs it a trip to L2, unless several are in flight together.
MOST_IN_FLIGHT, LOADING_REGISTERS = 16, 128
WARPS = 16
_WARP_SLICES = 8  # the most that a warp of the summing kernel gets, unless all its block's warps are busy


def parts_in_flight(plan: Plan) -> int:
    """Returns how many parts a warp loads at once, when it finishes a shared tile."""
    design, registers = plan.design, plan.structure.registers
    spare = min(LOADING_REGISTERS, registers.consumer - registers.usual - registers.held)
    fitting = max(1, min(MOST_IN_FLIGHT, spare // plan.structure.tiling.accumulators))
    return min(1 << (fitting.bit_length() - 1), design.split_k if design.split_k > 1 else 4)


def can_sum_apart(design: Design | Schedule) -> bool:
    """Says whether a summing kernel can apply the epilogue. It finishes each element alone, on any SM."""
    epilogue = design.epilogue
    return not (epilogue.reductions or epilogue.is_gated or design.max_sms or design.quantization)


@dataclass(frozen=True)
class Summer:
    """This kernel adds up the slices of stream_k, if there are many."""

    symbol: str
    parameters: list[parameters.KernelParameter]

    warps, in_flight = WARPS, MOST_IN_FLIGHT


def _depth() -> Expr:
    """Returns how many warps share the slices of one chunk."""
    depth: Expr = WARPS
    for warps in (8, 4, 2, 1):
        depth = ("if", ("<=", "slices_apart", warps * _WARP_SLICES), warps, depth)
    return depth


def summer(plan: Plan) -> Summer | None:
    design = plan.design
    if design.scheduler != "stream_k" or not can_sum_apart(design):
        return None
    rows, columns = result_sizes(design)
    own = [
        parameters.workspace(),
        parameters.i32("slices", "slices_apart"),
        parameters.i32("depth", _depth()),
        parameters.i32("rows", rows),
        parameters.i32("columns", columns),
        *map(parameters.i32, ("tiles", "tiles_down", "tiles_across", "panels")),
        *(each for output in plan.epilogue.outputs for each in parameters.destination(design, output)),
        *parameters.operands(design, [each.name for each in design.epilogue.operands]),
    ]
    return Summer(f"{plan.stem}_sum_slices", own)


def summing_launch(plan: Plan, kernel: Summer, module: int) -> Launch:
    tiling = plan.structure.tiling
    warps = product("tiles", ceil_div(tiling.partial_bytes, WARP * CHUNK), _depth())
    return auxiliary_launch(
        plan.design,
        module,
        kernel.symbol,
        when=(">", "slices_apart", 0),
        blocks=product(("ceil_div", warps, WARPS), tiling.cluster_size),
        threads=WARPS * WARP,
        shared_bytes=WARPS * WARP * CHUNK,
        parameters=(each.parameter for each in kernel.parameters),
    )
