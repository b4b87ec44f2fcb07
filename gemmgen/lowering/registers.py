"""The register budget: what a consumer thread may have, and how many finished results it can hold back."""

from dataclasses import dataclass

from gemmgen.dtypes import DTYPES
from gemmgen.lowering.design import Design
from gemmgen.lowering.memory import Memory
from gemmgen.lowering.reductions import list_reductions
from gemmgen.lowering.scaling import block_scales
from gemmgen.lowering.tiling import CHUNK, GROUP_WARPS, WARP, Subtiles, Tiling, ceil_div

THREAD_LIMIT = 255
GRANULE = 8
# What a producer keeps after setmaxnreg, in order of preference, unless it gathers or has a spare role.
PRODUCER_BUDGETS = (40, 24)
GATHERING_BUDGET = 40
# Addresses, counters and temporaries, as ptxas compiles them: with fewer than the first a kernel cannot work,
# and the second leaves it at ease.
LEAST_OVERHEAD, USUAL_OVERHEAD = 24, 40
LOADER_OVERHEAD = 16  # for a consumer that also loads
NARROW_OVERHEAD = 4  # for each operand that it loads in narrow pieces, whose swizzled addresses differ
GATHER_OVERHEAD = 16  # for one that reads a per-element operand across its lines
SHARING_OVERHEAD = 8  # for one that keeps track of shared tiles, or of groups
REDUCTION_OVERHEAD = 8  # for one that reduces, and twice that if the states exceed one word in all
MANY_BOXES = 16  # of a stage, whose coordinates overflow the few registers that a producer keeps
MOST_BLOCKS = 4  # of an SM, that registers are rationed for
RESERVED_BYTES = 1024  # of shared memory, for each block


@dataclass(frozen=True)
class Registers:
    least: int  # that a consumer needs
    usual: int  # that leave it at ease
    at_launch: int  # that every thread starts with
    consumer: int  # that it may have
    producer: int | None  # after setmaxnreg; None if the launch gives every thread enough
    held_subtiles: int
    held: int  # registers that they take
    is_tight: bool  # likely to spill
    threads: int
    blocks: int  # that an SM is meant to hold at once
    rolls_boxes: bool  # the producer loops over a stage's boxes, where unrolling would spill

    @property
    def loads_whole_tiles(self) -> bool:
        """A loop over a tile's loads keeps up with small K blocks, but needs more than the least budget."""
        return self.producer != min(PRODUCER_BUDGETS)


def vector_reader(design: Design, kind: str) -> str | None:
    """Names the class in templates/cuda/epilogue/operands.cuh that keeps such an operand in registers."""
    if kind == "single":
        return "Single"
    if kind in ("scalar", "matrix") or not design.is_staged:
        return None
    return "PerRow" if (kind == "row") != design.swap_ab else "PerColumn"


def _vector_registers(design: Design, tiling: Tiling) -> int:
    cost = {
        "Single": 1,
        "PerRow": 2 * tiling.out_fragments,
        "PerColumn": ceil_div(tiling.out_warp_columns, WARP),
    }
    readers = [(vector_reader(design, x.kind), 1 + (x.kind == "halves")) for x in design.epilogue.operands]
    return sum(cost[reader] * count for reader, count in readers if reader) * tiling.sum_words


def _loader_registers(design: Design, tiling: Tiling, memory: Memory) -> int:
    if design.has_producer:
        return 0
    held = sum(tile.bytes // min(4, tile.load_bytes) for tile in memory.held_tiles)  # a block in flight
    narrow = sum(NARROW_OVERHEAD for width in design.load_widths if width < CHUNK)
    return LOADER_OVERHEAD + narrow + ceil_div(held, tiling.tile_warps * WARP)


def _share(registers: int, groups: int) -> int:
    return min(THREAD_LIMIT, registers // groups // GRANULE * GRANULE)


def resident_blocks(design: Design, threads: int, shared_bytes: int, registers: int) -> int:
    """Returns how many blocks an SM has room for."""
    target, group = design.target, GROUP_WARPS * WARP
    by_registers = target.registers // (ceil_div(threads, group) * group * registers)
    by_memory = target.sm_shared_bytes // (shared_bytes + RESERVED_BYTES)
    return max(1, min(by_registers, by_memory, target.max_threads // threads))


def _decoding_blocks(design: Design, tiling: Tiling, memory: Memory, usual: int) -> tuple[int, int] | None:
    """Returns how many blocks can share an SM, if several can, and the registers of each of their threads.

    A decoder needs several warps on each of an SM's schedulers. A producer without `setmaxnreg` is one warp.
    """
    fitting = design.target.sm_shared_bytes // (memory.total + RESERVED_BYTES)
    for blocks in range(min(MOST_BLOCKS, fitting), 1, -1):
        groups = ceil_div(blocks * (tiling.consumer_warps + 1), GROUP_WARPS)
        if (share := _share(design.target.registers // (GROUP_WARPS * WARP), groups)) >= usual + GRANULE:
            return blocks, share
    return None


def _producer_budgets(design: Design, memory: Memory) -> tuple[int, ...]:
    if memory.spare_role and memory.spare_role.producer_registers:
        return (memory.spare_role.producer_registers,)
    return (GATHERING_BUDGET,) if design.gather else PRODUCER_BUDGETS


def budget(design: Design, tiling: Tiling, subtiles: Subtiles, memory: Memory) -> Registers:
    specialized = design.has_producer
    consumers = ceil_div(tiling.consumer_warps, GROUP_WARPS)
    groups = consumers + specialized  # a lone producer warp is allotted as much as a whole warpgroup

    fixed = (
        tiling.accumulators + _vector_registers(design, tiling) + _loader_registers(design, tiling, memory)
    )
    if scales := block_scales(design, tiling):
        fixed += scales.products if memory.scales else scales.registers
    least_for_mma, usual_for_mma = design.family.registers(design, tiling)
    usual = fixed + usual_for_mma + USUAL_OVERHEAD
    # A plain wgmma main loop needs so little else that the groups' few registers fit beside it.
    tracks_groups = design.grouped and (usual_for_mma or not specialized)
    usual += SHARING_OVERHEAD if tiling.scheduler == "shared" or tracks_groups else 0
    usual += GATHER_OVERHEAD if design.matrix_types and subtiles.transposed else 0
    state_bytes = sum(each.state_bytes for each in list_reductions(design.dtype, design.epilogue))
    usual += REDUCTION_OVERHEAD * min(2, ceil_div(state_bytes, 4))
    # Holding pays only if a next tile follows, no other warpgroup fills the gap, and the buffers would fill.
    holds = (
        design.family.is_asynchronous
        and tiling.scheduler != "single"
        and tiling.teams == 1
        and subtiles.count > 2
    )
    holds &= design.backend == "cuda" and bool(design.output_types)
    subtile_registers = max(1, subtiles.columns * max(2, DTYPES[design.output].size) // 8)
    wanted = usual + (subtiles.count * subtile_registers if holds else 0)

    blocks = 1
    if design.loader == "copy":  # such blocks hide one another's waits
        blocks = min(
            MOST_BLOCKS, resident_blocks(design, tiling.consumer_warps * WARP, memory.total, usual + GRANULE)
        )
    at_launch = _share(design.target.registers // (GROUP_WARPS * WARP), groups * blocks)
    if design.quantization and specialized and not design.gather:
        blocks, at_launch = _decoding_blocks(design, tiling, memory, usual) or (blocks, at_launch)
    consumer, producer = at_launch, None
    if specialized and consumers > 1 and blocks == 1 and wanted + GRANULE > at_launch:
        for producer in _producer_budgets(design, memory):
            consumer = _share(at_launch * groups - producer, consumers)
            if consumer >= usual:
                break
    spare = consumer - usual - (2 * GRANULE if design.arithmetic.promotion else 0)
    held = min(subtiles.count, max(0, spare) // subtile_registers) if holds else 0
    spare_warps = memory.spare_role.warps if memory.spare_role else 0
    producer_warps = GROUP_WARPS if producer else max(1, design.loading_warps) * specialized + spare_warps
    threads = (tiling.consumer_warps + producer_warps) * WARP
    least = fixed + least_for_mma + LEAST_OVERHEAD
    is_demanding = (
        bool(design.matrix_types) or tiling.scheduler == "shared" or not design.family.is_asynchronous
    )
    is_demanding |= design.swap_ab and bool(design.dtype.arrays)
    is_demanding |= bool(design.scaling and (design.grouped or design.epilogue.is_gated))
    is_demanding |= len(design.output_types) > 1
    is_tight = consumer < usual if is_demanding else consumer <= least
    # Blocks leave few tiles to choose from. With no operand to hold, ptxas fits the main loop into `least`.
    if (
        design.epilogue.blocks
        and not design.epilogue.operands
        and design.scaling
        and tiling.scheduler == "persistent"
    ):
        is_tight &= bool(design.grouped) or design.swap_ab
    taken = held * subtile_registers
    # An atom holds only 16 values of fp64, whose K blocks take long enough to hide the loop.
    has_many_boxes = design.arithmetic.words > 1 and memory.left.boxes + memory.right.boxes >= MANY_BOXES
    rolls = has_many_boxes and producer is not None
    return Registers(
        least, usual, at_launch, consumer, producer, held, taken, is_tight, threads, blocks, rolls
    )
