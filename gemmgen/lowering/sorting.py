"""The kernel that lists the groups along K by falling length, so that the SMs can share them evenly."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gemmgen.language.schedule import Expr
from gemmgen.lowering import parameters
from gemmgen.lowering.auxiliary import auxiliary_launch
from gemmgen.lowering.tiling import CHUNK, WARP
from gemmgen.manifest.expressions import product, round_up
from gemmgen.manifest.format import WORKSPACE_ALIGNMENT, Launch, Value

if TYPE_CHECKING:
    from gemmgen.lowering.plan import Plan

THREADS = 256
RUN = 1024  # groups that are sorted together. Each is compared with all the others


@dataclass(frozen=True)
class Sorter:
    symbol: str
    parameters: list[parameters.KernelParameter]

    threads, run = THREADS, RUN


def sorter(plan: Plan) -> Sorter | None:
    if not plan.design.cuts_k:
        return None
    own = [*parameters.groups(), parameters.i32("depth", "k"), parameters.spans(is_written=True)]
    return Sorter(f"{plan.stem}_sort_groups", own)


def sorting_values(start: Expr) -> tuple[list[Value], Expr]:
    """Places the list in the workspace at `start`, with a chunk for each group, and returns where it ends."""
    size = round_up(product("batch", CHUNK), WORKSPACE_ALIGNMENT)
    return [Value("spans_offset", start)], ("+", "spans_offset", size)


def sorting_launch(plan: Plan, kernel: Sorter, module: int) -> Launch:
    blocks: Expr = ("ceil_div", "batch", THREADS // WARP)  # a warp for each group
    return auxiliary_launch(
        plan.design,
        module,
        kernel.symbol,
        when=1,
        blocks=("min", blocks, plan.design.max_sms) if plan.design.max_sms else blocks,
        threads=THREADS,
        parameters=(each.parameter for each in kernel.parameters),
    )
