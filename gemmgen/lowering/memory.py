"""Where everything lies in a block's shared memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from gemmgen.lowering.design import Design
from gemmgen.lowering.reductions import block_tables
from gemmgen.lowering.scaling import ScaleTile, scale_tile
from gemmgen.lowering.shared_arrays import SharedArray, barrier_array
from gemmgen.lowering.spare_warps import SpareRole, spare_role
from gemmgen.lowering.tiling import WIDEST_LINE, Subtiles, Tiling, ceil_div, gated_runs
from gemmgen.lowering.weights import WeightTile, weight_tile

SWIZZLE_LINES = 8  # a swizzle repeats after this many lines
ALIGNMENT = SWIZZLE_LINES * WIDEST_LINE
MAX_BOX = 256
NARROWEST_COPY = 4  # bytes, of cp.async
MAX_OUT_BUFFERS = 4
MAX_IN_BUFFERS = 16
PREFETCH_BYTES = 32_768  # of each operand, for each block: about what memory delivers between two kernels
PREFETCH_DEPTH = 2  # the blocks that share a tile together prefetch at most this multiple of that


@dataclass(frozen=True)
class OperandTile:
    """A tile is swizzle atoms of `lines` lines, which follow one another along the axis of those lines."""

    k_major: bool
    is_swizzled: bool
    line_bytes: int
    lines: int
    atoms: int
    boxes_per_atom: int
    sharers: int  # blocks of the cluster that need this same tile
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
    spare_role: SpareRole | None
    out_buffers: int  # of each warp
    in_buffers: int  # of each warp, for each per-element operand
    rings: tuple[int, int]  # offsets of the left and the right operand
    arrays: tuple[SharedArray, ...]  # which follow the rings
    arrays_start: int
    total: int

    prefetch_depth = PREFETCH_DEPTH

    @property
    def offsets(self) -> dict[str, int]:
        """Gives each array's offset, by its name."""
        starts = accumulate((each.bytes for each in self.arrays), initial=self.arrays_start)
        return {each.name: start for each, start in zip(self.arrays, starts, strict=False)}

    @property
    def barriers(self) -> int:
        return sum(each.barriers for each in self.arrays)

    @property
    def stage_bytes(self) -> int:
        return self.left.bytes + self.right.bytes

    @property
    def held_tiles(self) -> list[OperandTile]:
        return [tile for tile in (self.left, self.right) if isinstance(tile, OperandTile) and tile.is_held]


def _cut_into_boxes(k_major: bool, lines: int, atoms: int, sharers: int, run: int) -> tuple[int, int]:
    """Returns the lines of an atom, which may have grown, and the number of boxes that it is cut into.

    If it can, this gives as many boxes to each of the blocks that share the tile.
    """
    cuts = sharers // math.gcd(sharers, atoms)
    if k_major and run:  # no box crosses from gate to up
        cuts = sharers // math.gcd(sharers, atoms * lines // run)
        cuts = lines // run * (1 if run % (cuts * SWIZZLE_LINES) else cuts)
    elif k_major:  # a few lines of the next tile are loaded too, if that makes the boxes equal
        cuts *= ceil_div(lines, cuts * MAX_BOX)
        lines = ceil_div(lines, cuts * SWIZZLE_LINES) * cuts * SWIZZLE_LINES
    elif lines % (cuts * SWIZZLE_LINES):
        cuts = lines // SWIZZLE_LINES if atoms < sharers else 1
    return lines, cuts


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
    lines, boxes_per_atom = _cut_into_boxes(k_major, lines, atoms, sharers, run)
    # Where tiles start is known only on the device in a group's rows, and across balanced columns.
    is_regular = not (
        (design.cuts_rows and side == design.swap_ab) or (side and tiling.scheduler == "balanced")
    )
    is_gathered = design.gathers[side]
    has_edge = k_major and is_regular and design.loader == "tma" and design.backend == "cuda"
    has_edge &= not is_gathered
    width = design.oriented(design.load_widths)[side]
    return OperandTile(
        k_major=k_major,
        is_swizzled=is_swizzled,
        line_bytes=line_bytes,
        lines=lines,
        atoms=atoms,
        boxes_per_atom=boxes_per_atom,
        sharers=sharers,
        run=run,
        has_edge=has_edge,
        is_gathered=is_gathered,
        load_bytes=width,
        is_held=width < NARROWEST_COPY or not design.has_cp_async,
    )


def _aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def _staging(
    design: Design, tiling: Tiling, subtiles: Subtiles, out_buffers: int, in_buffers: int
) -> list[SharedArray]:
    """Lists the buffers through which the epilogue's subtiles pass."""
    warps, found = tiling.consumer_warps, []
    if design.is_staged and design.output_types:
        # The outputs take turns with the buffers.
        size = _aligned(warps * out_buffers * max(map(subtiles.size, design.output_types.values())))
        purpose = f"buffers for the output's subtiles, {out_buffers} for each consumer warp"
        found.append(SharedArray("OUT_STAGING", size, purpose))
    for name, dtype in design.matrix_types.items():
        size = _aligned(warps * in_buffers * subtiles.size(dtype))
        found.append(SharedArray(f"STAGING_OF_{name}", size, f"buffers for subtiles of {name}"))
    return found


def _tables_and_barriers(design: Design, tiling: Tiling, role: SpareRole | None) -> list[SharedArray]:
    """Lists the arrays that do not depend on the number of the epilogue's buffers."""
    tables = block_tables(design, tiling)
    found = [SharedArray(each.name, each.bytes, "the states of a reduction over blocks") for each in tables]
    if role:
        found += role.arrays
    if design.loader == "tma":
        for name, state in (("FULL_BARRIERS", "full"), ("EMPTY_BARRIERS", "empty")):
            purpose = f"an mbarrier for each stage, which says that it is {state}"
            found.append(barrier_array(name, design.stages, purpose))
    if role and role.ready_barriers:
        found.append(role.ready_barriers)
    if tiling.teams > 1:
        purpose = "the mbarriers by which the warpgroups take turns"
        found.append(barrier_array("ORDER_BARRIERS", tiling.teams, purpose))
    return found


def _arranger(
    design: Design, tiling: Tiling, subtiles: Subtiles, scales: ScaleTile | None
) -> Callable[[int, int], Memory]:
    """Returns a function that lays out the memory for a number of output buffers and one of input buffers."""
    left = weight_tile(design, tiling) if design.quantization else _operand_tile(design, tiling, 0)
    right = _operand_tile(design, tiling, 1)
    rings = (0, _aligned(design.stages * left.bytes))
    start = rings[1] + _aligned(design.stages * right.bytes)
    if tiling.reduction == "cluster":  # partial sums reuse the ring
        start = max(start, tiling.partial_bytes)
    # A wgmma always reads 64 rows, so a shorter tile's last stage is read past its end.
    read_end = design.stages * left.bytes
    if isinstance(left, OperandTile):
        row_bytes = left.line_bytes if left.k_major else left.bytes // tiling.rows
        read_end += (tiling.covered_rows - tiling.rows) * row_bytes
    role = spare_role(design, tiling, scales)
    fixed = _tables_and_barriers(design, tiling, role)

    def arrange(out_buffers: int, in_buffers: int) -> Memory:
        found = _staging(design, tiling, subtiles, out_buffers, in_buffers) + fixed
        if in_buffers:
            purpose = "an mbarrier for each buffer of epilogue operands"
            found.append(barrier_array("IN_BARRIERS", tiling.consumer_warps * in_buffers, purpose))
        total = max(start + sum(each.bytes for each in found), read_end)
        return Memory(left, right, scales, role, out_buffers, in_buffers, rings, tuple(found), start, total)

    return arrange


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

    arrange = _arranger(design, tiling, subtiles, scale_tile(design, tiling))
    memory = arrange(1, min(1, most_in))
    if memory.scales and memory.total > design.target.shared_bytes:
        arrange = _arranger(design, tiling, subtiles, scales=None)
        memory = arrange(1, min(1, most_in))
    for buffers in wishes:
        larger = arrange(*buffers)
        if larger.total > design.target.shared_bytes:
            break
        memory = larger
    return memory
