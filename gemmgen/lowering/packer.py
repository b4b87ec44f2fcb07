"""The kernel that packs a quantized weight on the device, for programs that have no Python."""

from gemmgen.lowering.auxiliary import capped_blocks
from gemmgen.lowering.plan import Plan
from gemmgen.manifest import packed
from gemmgen.manifest.expressions import product
from gemmgen.manifest.format import Launch, Parameter

BLOCKS_PER_SM = 8


def packing_launch(plan: Plan, module: int) -> Launch | None:
    if not plan.weight:
        return None
    quantization, threads = plan.weight.quantization, plan.weight.packing_threads
    lines, line_bytes = product("batch", packed.STRIPS), packed.line_bytes(quantization)
    return Launch(
        when=(">", product(lines, line_bytes), 0),
        module=module,
        symbol=plan.packing_symbol,
        grid=(capped_blocks(plan.design, lines, BLOCKS_PER_SM), 1, 1),
        block=(threads, 1, 1),
        cluster=(1, 1, 1),
        shared_bytes=0,
        programmatic=False,
        parameters=(
            *(Parameter(name, "pointer", name) for name in (*packed.plain_arrays(quantization), "packed")),
            *(Parameter(name, "i32", name) for name in ("n", "k", "batch")),
            Parameter("code_bytes", "i32", packed.code_bytes(quantization)),
            Parameter("record_bytes", "i32", packed.record_bytes(quantization)),
            Parameter("line_bytes", "i32", line_bytes),
        ),
    )
