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
# ptxas needs these registers for addresses, counters and temporaries. With fewer than the first a kernel
# cannot work, and with the second it is unlikely to spill.
LEAST_OVERHEAD, USUAL_OVERHEAD = 24, 40
# A consumer needs more for each further job.
LOADER_OVERHEAD = 16  # to load the operands too
NARROW_OVERHEAD = 4  # for each operand that it loads in narrow pieces, whose swizzled addresses differ
TRANSPOSED_OPERAND_OVERHEAD = 16  # to read a per-element operand across its lines
SHARING_OVERHEAD = 8  # to keep track of shared tiles, or of groups
REDUCTION_OVERHEAD = 8  # to reduce, and twice that if the states exceed one word in all
MANY_BOXES = 16  # of a stage, whose coordinates overflow the few registers that a producer keeps
MOST_BLOCKS = 4  # of an SM, that registers are rationed for
RESERVED_BYTES = 1024  # of shared memory, for each block


@dataclass(frozen=True)
class Registers:
    """The counts of registers are those of one thread."""

    least: int  # a consumer cannot work with fewer
    usual: int  # with these it is unlikely to spill
    at_launch: int  # every thread starts with these
    consumer: int  # the most that a consumer may have
    producer: int | None  # after setmaxnreg; None if the launch gives every thread enough
    held_subtiles: int  # finished subtiles that wait in registers, to be stored during the next tile
    held: int  # the registers that those take
    is_tight: bool  # the kernel is likely to spill
    threads: int  # of a block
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
    """Divides registers evenly among warpgroups, in the steps in which the hardware allots them."""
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


def _needs(design: Design, tiling: Tiling, subtiles: Subtiles, memory: Memory) -> tuple[int, int]:
    """Returns the least registers with which a consumer works, and the usual number that avoids spills."""
    fixed = (
        tiling.accumulators + _vector_registers(design, tiling) + _loader_registers(design, tiling, memory)
    )
    if scales := block_scales(design, tiling):
        fixed += scales.products if memory.scales else scales.registers
    least_for_mma, usual_for_mma = design.family.registers(design, tiling)
    usual = fixed + usual_for_mma + USUAL_OVERHEAD
    # A plain wgmma main loop needs so little else that the groups' few registers fit beside it.
    tracks_groups = design.grouped and (usual_for_mma or not design.has_producer)
    usual += SHARING_OVERHEAD if tiling.scheduler == "shared" or tracks_groups else 0
    usual += TRANSPOSED_OPERAND_OVERHEAD if design.matrix_types and subtiles.transposed else 0
    state_bytes = sum(each.state_bytes for each in list_reductions(design.dtype, design.epilogue))
    usual += REDUCTION_OVERHEAD * min(2, ceil_div(state_bytes, 4))
    return fixed + least_for_mma + LEAST_OVERHEAD, usual


def _subtiles_to_hold(design: Design, tiling: Tiling, subtiles: Subtiles) -> int:
    """Returns how many finished subtiles a consumer would hold, if it had the registers.

    That pays only if a next tile follows, no other warpgroup fills the gap, and the buffers would fill.
    """
    can_hold = design.family.is_asynchronous and design.backend == "cuda" and design.output_types
    pays = tiling.scheduler != "single" and tiling.teams == 1 and subtiles.count > 2
    return subtiles.count if can_hold and pays else 0


def _warpgroups(design: Design, tiling: Tiling) -> int:
    """Counts a block's warpgroups. A lone producer warp is allotted as many registers as a whole one."""
    return ceil_div(tiling.consumer_warps, GROUP_WARPS) + design.has_producer


def _residency(design: Design, tiling: Tiling, memory: Memory, usual: int) -> tuple[int, int]:
    """Returns how many blocks should share an SM, and the registers with which each thread then starts."""
    decodes = design.quantization and design.has_producer and not design.gather
    if decodes and (found := _decoding_blocks(design, tiling, memory, usual)):
        return found
    blocks = 1
    if design.loader == "copy":  # such blocks hide one another's waits
        fitting = resident_blocks(design, tiling.consumer_warps * WARP, memory.total, usual + GRANULE)
        blocks = min(MOST_BLOCKS, fitting)
    groups = _warpgroups(design, tiling) * blocks
    return blocks, _share(design.target.registers // (GROUP_WARPS * WARP), groups)


def _rebalanced(design: Design, memory: Memory, groups: int, at_launch: int, usual: int) -> tuple[int, int]:
    """Returns a consumer's registers after setmaxnreg, and the producer's, which keeps all that it can."""
    for producer in _producer_budgets(design, memory):
        consumer = _share(at_launch * groups - producer, groups - 1)
        if consumer >= usual:
            break
    return consumer, producer


def _is_demanding(design: Design, tiling: Tiling) -> bool:
    """Says whether the kernel spills with fewer than the usual registers. Others manage with the least."""
    return bool(
        design.matrix_types
        or tiling.scheduler == "shared"
        or not design.family.is_asynchronous
        or (design.swap_ab and design.dtype.arrays)
        or (design.scaling and (design.grouped or design.epilogue.is_gated))
        or len(design.output_types) > 1
    )


def _is_tight(design: Design, tiling: Tiling, consumer: int, least: int, usual: int) -> bool:
    # An epilogue that reduces blocks leaves few tiles to choose from. If it has no operand to hold, ptxas
    # fits a plain block-scaled main loop into the least registers.
    is_plain = tiling.scheduler == "persistent" and not (design.grouped or design.swap_ab)
    if design.epilogue.blocks and not design.epilogue.operands and design.scaling and is_plain:
        return False
    return consumer < usual if _is_demanding(design, tiling) else consumer <= least


def _producer_warps(design: Design, memory: Memory) -> int:
    """Counts the warps beside the consumers that have a job."""
    if not design.has_producer:
        return 0
    return max(1, design.loading_warps) + (memory.spare_role.warps if memory.spare_role else 0)


def budget(design: Design, tiling: Tiling, subtiles: Subtiles, memory: Memory) -> Registers:
    least, usual = _needs(design, tiling, subtiles, memory)
    blocks, at_launch = _residency(design, tiling, memory, usual)
    to_hold = _subtiles_to_hold(design, tiling, subtiles)
    subtile_registers = max(1, subtiles.columns * max(2, DTYPES[design.output].size) // 8)

    consumer, producer = at_launch, None
    can_rebalance = design.has_producer and tiling.consumer_warps > GROUP_WARPS and blocks == 1
    if can_rebalance and usual + to_hold * subtile_registers + GRANULE > at_launch:
        consumer, producer = _rebalanced(design, memory, _warpgroups(design, tiling), at_launch, usual)
    spare = consumer - usual - (2 * GRANULE if design.arithmetic.promotion else 0)
    held_subtiles = min(to_hold, max(0, spare) // subtile_registers)
    # Only a whole warpgroup can run setmaxnreg.
    producer_warps = GROUP_WARPS if producer else _producer_warps(design, memory)
    # An atom holds only 16 values of fp64, whose K blocks take long enough to hide a loop over the boxes.
    has_many_boxes = design.arithmetic.words > 1 and memory.left.boxes + memory.right.boxes >= MANY_BOXES
    return Registers(
        least=least,
        usual=usual,
        at_launch=at_launch,
        consumer=consumer,
        producer=producer,
        held_subtiles=held_subtiles,
        held=held_subtiles * subtile_registers,
        is_tight=_is_tight(design, tiling, consumer, least, usual),
        threads=(tiling.consumer_warps + producer_warps) * WARP,
        blocks=blocks,
        rolls_boxes=has_many_boxes and producer is not None,
    )
