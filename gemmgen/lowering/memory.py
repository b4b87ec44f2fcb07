"""Where everything lies in a block's shared memory."""

import math
from dataclasses import dataclass

from gemmgen.lowering.design import Design
from gemmgen.lowering.reductions import block_tables
from gemmgen.lowering.scaling import ScaleTile, scale_tile
from gemmgen.lowering.tiling import WIDEST_LINE, Subtiles, Tiling, ceil_div, gated_runs
from gemmgen.lowering.weights import WeightTile, weight_tile

SWIZZLE_LINES = 8  # a swizzle repeats after this many lines
ALIGNMENT = SWIZZLE_LINES * WIDEST_LINE
MAX_BOX = 256
NARROWEST_COPY = 4  # bytes, of cp.async
BARRIER_BYTES = 8
MAX_OUT_BUFFERS = 4
MAX_IN_BUFFERS = 16
WORK_SLOTS, WORK_SLOT_BYTES = 4, 16  # of the queue that a dispatcher fills
PREFETCH_BYTES = 32_768  # of each operand, for each block: about what memory delivers between two kernels
PREFETCH_DEPTH = 2  # times that, at most, along the K of one tile


@dataclass(frozen=True)
class OperandTile:
    """A tile is swizzle atoms of `lines` lines, which follow one another along the axis of those lines."""

    k_major: bool
    is_swizzled: bool
    line_bytes: int
    lines: int
    atoms: int
    boxes_per_atom: int
    sharers: int
    run: int  # of gate or of up, which no box crosses; 0 unless it holds both
    has_edge: bool  # a second tensor map, with a box of the lines that the last tile has left
    is_gathered: bool  # threads copy its lines through an index, and TMA has no part in it
    load_bytes: int  # that a thread of the copy loader moves at once
    is_held: bool  # that loader's threads hold a K block in registers, since cp.async cannot copy it

    @property
    def atom_bytes(self) -> int:
        return self.lines * self.line_bytes

    @property
    def bytes(self) -> int:
        return self.atoms * self.atom_bytes

    @property
    def box_lines(self) -> int:
        return self.lines // self.boxes_per_atom

    @property
    def boxes(self) -> int:
        return self.atoms * self.boxes_per_atom

    @property
    def prefetch_blocks(self) -> int:
        return max(1, PREFETCH_BYTES // self.bytes)


@dataclass(frozen=True)
class Memory:
    left: OperandTile | WeightTile
    right: OperandTile
    scales: ScaleTile | None  # without it, the consumers fetch any block scales from global memory
    out_buffers: int  # of each warp
    in_buffers: int  # of each warp, for each per-element operand
    rings: tuple[int, int]  # offsets of the left and the right operand
    offsets: dict[str, int]  # of the rest, by the name of the constant in the source
    barriers: int
    total: int

    prefetch_depth = PREFETCH_DEPTH
    work_slots = WORK_SLOTS

    @property
    def stage_bytes(self) -> int:
        return self.left.bytes + self.right.bytes

    @property
    def held_tiles(self) -> list[OperandTile]:
        return [tile for tile in (self.left, self.right) if isinstance(tile, OperandTile) and tile.is_held]


def _operand_tile(design: Design, tiling: Tiling, side: int) -> OperandTile:
    """Side 0 is the left operand's, and 1 the right one's."""
    k_major, run = design.k_major[side], gated_runs(design, tiling)[side]
    extent, sharers = ((tiling.rows, tiling.cluster_across), (tiling.columns, tiling.cluster_down))[side]
    # The distance along M or N between wgmmas, each of which must start on an atom.
    unit = tiling.warp_columns if side and design.family.is_asynchronous else extent
    depth, size, unit = design.stored_depth, design.arithmetic.size, run or unit
    length, lines = (depth, extent) if k_major else (extent, depth)
    # A simt warp reads one line across K at a time, unless its lanes share K.
    is_swizzled = k_major or design.family.uses_tensor_cores or design.lanes_share_k
    line_bytes = math.gcd(WIDEST_LINE, (depth if k_major else unit) * size) if is_swizzled else extent * size
    atoms = length * size // line_bytes
    cuts = sharers // math.gcd(sharers, atoms)  # of an atom, to give every sharer as many boxes
    if k_major and run:
        cuts = sharers // math.gcd(sharers, atoms * lines // run)
        cuts = lines // run * (1 if run % (cuts * SWIZZLE_LINES) else cuts)
    elif k_major:  # a few lines of the next tile are loaded too, if that makes the boxes equal
        cuts *= ceil_div(lines, cuts * MAX_BOX)
        lines = ceil_div(lines, cuts * SWIZZLE_LINES) * cuts * SWIZZLE_LINES
    elif lines % (cuts * SWIZZLE_LINES):
        cuts = lines // SWIZZLE_LINES if atoms < sharers else 1
    # Where tiles start is known only on the device in a group's rows, and across balanced columns.
    is_regular = not (
        (design.cuts_rows and side == design.swap_ab) or (side and tiling.scheduler == "balanced")
    )
    is_gathered = design.gathers[side]
    has_edge = k_major and is_regular and design.loader == "tma" and design.backend == "cuda"
    has_edge &= not is_gathered
    width = design.oriented(design.load_widths)[side]
    is_held = width < NARROWEST_COPY or "cp_async" not in design.target.features
    return OperandTile(
        k_major,
        is_swizzled,
        line_bytes,
        lines,
        atoms,
        cuts,
        sharers,
        run,
        has_edge,
        is_gathered,
        width,
        is_held,
    )


def _aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def _arrange(
    design: Design,
    tiling: Tiling,
    subtiles: Subtiles,
    tiles: tuple[OperandTile | WeightTile, OperandTile, ScaleTile | None],
    buffers: tuple[int, int],
) -> Memory:
    (left, right, scales), (out_buffers, in_buffers) = tiles, buffers
    warps = tiling.consumer_warps
    rings = (0, _aligned(design.stages * left.bytes))
    end = rings[1] + _aligned(design.stages * right.bytes)
    if tiling.reduction == "cluster":  # partial sums reuse the ring
        end = max(end, tiling.partial_bytes)

    regions = {}
    if design.is_staged and design.output_types:
        # The outputs take turns with the buffers.
        largest = max(map(subtiles.size, design.output_types.values()))
        regions["OUT_STAGING"] = _aligned(warps * out_buffers * largest)
    for name, dtype in design.matrix_types.items():
        regions[f"STAGING_OF_{name}"] = _aligned(warps * in_buffers * subtiles.size(dtype))
    regions |= {table.name: table.bytes for table in block_tables(design, tiling)}
    if design.has_dispatcher:
        regions["WORK_QUEUE"] = WORK_SLOTS * WORK_SLOT_BYTES
        regions["POSTED_BARRIERS"] = regions["TAKEN_BARRIERS"] = WORK_SLOTS * BARRIER_BYTES
    if scales:
        regions["SCALE_RING"] = ceil_div(design.stages * scales.bytes, BARRIER_BYTES) * BARRIER_BYTES
    if design.loader == "tma":
        regions["FULL_BARRIERS"] = regions["EMPTY_BARRIERS"] = design.stages * BARRIER_BYTES
    if design.transposing_warps:
        regions["TRANSPOSED_BARRIERS"] = design.stages * BARRIER_BYTES
    if tiling.teams > 1:
        regions["ORDER_BARRIERS"] = tiling.teams * BARRIER_BYTES
    if in_buffers:
        regions["IN_BARRIERS"] = warps * in_buffers * BARRIER_BYTES
    offsets = {}
    for name, size in regions.items():
        offsets[name] = end
        end += size

    # A wgmma always reads 64 rows, so a shorter tile's last stage is read past its end.
    excess_rows = tiling.warps_down * tiling.fragments * tiling.microtile.rows - tiling.rows
    overread = 0
    if isinstance(left, OperandTile):
        overread = excess_rows * (left.line_bytes if left.k_major else left.bytes // tiling.rows)
    total = max(end, design.stages * left.bytes + overread)
    barriers = sum(size for name, size in regions.items() if name.endswith("BARRIERS")) // BARRIER_BYTES
    return Memory(left, right, scales, out_buffers, in_buffers, rings, offsets, barriers, total)


def lay_out(design: Design, tiling: Tiling, subtiles: Subtiles) -> Memory:
    """The epilogue gets as many buffers as the ring leaves room for, and at least one even if none fits."""
    stores = subtiles.count * len(design.output_types)
    most_out = min(MAX_OUT_BUFFERS, max(2, stores)) if design.stores_by_tma else 1
    most_in = min(MAX_IN_BUFFERS, subtiles.count) if design.matrix_types else 0
    # A missing input buffer exposes a whole load, so those come first.
    wishes = [(1, count) for count in range(min(2, most_in), most_in + 1)]
    if design.grouped and len(design.output_types) > 1 and most_out > 1:
        # An expert's gradients leave several at a time, and with one buffer each would wait for the last.
        wishes = [(2, count) for count in range(min(1, most_in), most_in + 1)]
    wishes += [(count, most_in) for count in range(2, most_out + 1)]
    left = weight_tile(design, tiling) if design.quantization else _operand_tile(design, tiling, 0)
    right = _operand_tile(design, tiling, 1)
    tiles, fewest = (left, right, scale_tile(design, tiling)), (1, min(1, most_in))
    memory = _arrange(design, tiling, subtiles, tiles, fewest)
    if memory.scales and memory.total > design.target.shared_bytes:
        tiles = left, right, None
        memory = _arrange(design, tiling, subtiles, tiles, fewest)
    for buffers in wishes:
        larger = _arrange(design, tiling, subtiles, tiles, buffers)
        if larger.total > design.target.shared_bytes:
            break
        memory = larger
    return memory
