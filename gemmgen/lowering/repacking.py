"""The kernels that copy an operand into the workspace, and their launches."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gemmgen.dtypes import DTYPES
from gemmgen.language.schedule import Expr
from gemmgen.lowering.arrays import KernelMatrix, input_arrays
from gemmgen.lowering.auxiliary import auxiliary_launch, capped_blocks
from gemmgen.lowering.tiling import CHUNK
from gemmgen.manifest.expressions import product
from gemmgen.manifest.format import Launch, Parameter

if TYPE_CHECKING:
    from gemmgen.lowering.plan import Plan

THREADS = 256
CHUNKS_PER_LANE = 4
BLOCKS_PER_SM = 32
SQUARE = 64  # elements along each side of what a block transposes at a time
PADDING = 4  # the fewest bytes after each line of a square, which spread a column over the banks


@dataclass(frozen=True, order=True)
class Repack:
    symbol: str
    function: str  # in the templates
    source: str  # the type that it reads
    target: str  # and the type that it writes

    threads, chunks_per_lane, square, padding = THREADS, CHUNKS_PER_LANE, SQUARE, PADDING


def _kernel(array: KernelMatrix, stem: str) -> Repack:
    if array.is_split:
        return Repack(f"{stem}_split", "split", "fp32", "u16")
    function, bits = "transpose" if array.is_flipped else "repack", 8 * array.size
    return Repack(f"{stem}_{function}_{bits}", function, f"u{bits}", f"u{bits}")


def repack_kernels(plan: Plan) -> list[Repack]:
    """Lists the kernels under their symbols in the backend. The GEMM is the module's kernel 0."""
    kernels = sorted({_kernel(x, plan.stem) for x in input_arrays(plan.design) if x.may_be_copied})
    return [replace(x, symbol=plan.numbered(x.symbol, i)) for i, x in enumerate(kernels, start=1)]


def repack_launch(array: KernelMatrix, plan: Plan, module: int) -> Launch:
    design, batches, wanted = plan.design, array.value("batches"), _kernel(array, plan.stem)
    kernel = next(x for x in plan.repacks if (x.function, x.source) == (wanted.function, wanted.source))
    blocks: Expr
    if kernel.function == "repack":
        chunks = product(("ceil_div", array.length, CHUNK // array.size), array.lines, batches)
        blocks, shared_bytes = ("ceil_div", chunks, THREADS * CHUNKS_PER_LANE), 0
    else:
        blocks = product(("ceil_div", array.length, SQUARE), ("ceil_div", array.lines, SQUARE), batches)
        size = DTYPES[array.dtype].size
        shared_bytes = SQUARE * (SQUARE * size + max(PADDING, size))
    return auxiliary_launch(
        design,
        module,
        kernel.symbol,
        when=(">", array.value("bytes"), 0),
        blocks=capped_blocks(design, blocks, BLOCKS_PER_SM),
        threads=THREADS,
        shared_bytes=shared_bytes,
        parameters=(
            Parameter("source", "pointer", array.start),
            *(Parameter(part, "i64", array.given(part)) for part in ("ld", "step", "batch_stride")),
            Parameter("target", "pointer", array.copy_address),
            Parameter("pitch", "i64", array.value("pitch")),
            Parameter("length", "i32", array.length),
            Parameter("lines", "i32", array.lines),
            Parameter("batches", "i32", batches),
        ),
    )
