"""The roles that the producer's spare warps can take. A kernel has at most one of them.

Loading by TMA takes only one warp of the producer's warpgroup. A role says what the others do, and what that
needs of the shared memory, the barriers and the registers.
"""

from dataclasses import dataclass

from gemmgen.lowering.design import Design
from gemmgen.lowering.scaling import ScaleTile
from gemmgen.lowering.shared_arrays import BARRIER_BYTES, SharedArray, barrier_array
from gemmgen.lowering.tiling import WARP, Tiling, ceil_div

WORK_SLOTS, WORK_SLOT_BYTES = 4, 16  # of the queue that a dispatcher fills


@dataclass(frozen=True)
class SpareRole:
    name: str  # of its template, in templates/cuda/spare
    function: str  # which that template defines, and each of the warps runs
    summary: str  # for the map at the top of the generated source
    warps: int = 1
    producer_registers: int | None = None  # the warpgroup's after setmaxnreg, if the role needs that many
    buffer: SharedArray | None = None
    # If the buffer is a queue, these barriers guard its slots. Each comes with its number of arrivals.
    slot_barriers: tuple[tuple[SharedArray, int], ...] = ()
    full_arrivals: int = 0  # that it adds to each stage's full barrier
    empty_arrivals: int = 0  # that each consumer warp adds to a stage's empty barrier, to release the buffer
    # The warps arrive here when they are done with a full stage, and the consumers wait here instead.
    ready_barriers: SharedArray | None = None
    # The kernel tests for these warps before the loader's, or ptxas would take them to diverge.
    is_tested_first: bool = True

    @property
    def slots(self) -> int:
        return self.slot_barriers[0][0].barriers if self.slot_barriers else 0

    @property
    def arrays(self) -> list[SharedArray]:
        """Lists all but the ready barriers, which lie beside the ring's own."""
        return [self.buffer, *(array for array, _ in self.slot_barriers)] if self.buffer else []


def _transposer(design: Design) -> SpareRole:
    purpose = "an mbarrier for each stage, which says that it is transposed"
    return SpareRole(
        name="transposer",
        function="transpose_stages",
        summary="transpose what TMA has stored along K, within its stage",
        warps=design.transposing_warps,
        # If one role finds its registers scarce, ptxas allots every role's anew, with no regard for banks.
        producer_registers=56,
        ready_barriers=barrier_array("TRANSPOSED_BARRIERS", design.stages, purpose),
    )


def _scale_copier(design: Design, scales: ScaleTile) -> SpareRole:
    size = ceil_div(design.stages * scales.bytes, BARRIER_BYTES) * BARRIER_BYTES
    return SpareRole(
        name="scale_copier",
        function="copy_scales",
        summary="copies the block scales into the stages",
        producer_registers=40,
        buffer=SharedArray("SCALE_RING", size, "the ring of block scales"),
        full_arrivals=WARP,
        empty_arrivals=WARP,
    )


def _dispatcher(tiling: Tiling) -> SpareRole:
    queue = f"a queue of the block's next tiles, in {WORK_SLOTS} slots"
    posted = "an mbarrier for each slot, which says that it holds a tile"
    taken = "an mbarrier for each slot, which says that every warp has read it"
    return SpareRole(
        name="dispatcher",
        function="dispatch",
        summary="dispatches: it finds each tile's group, and tells the other warps",
        buffer=SharedArray("WORK_QUEUE", WORK_SLOTS * WORK_SLOT_BYTES, queue),
        slot_barriers=(
            (barrier_array("POSTED_BARRIERS", WORK_SLOTS, posted), 1),
            (barrier_array("TAKEN_BARRIERS", WORK_SLOTS, taken), tiling.consumer_warps + 1),
        ),
        is_tested_first=False,
    )


def spare_role(design: Design, tiling: Tiling, scales: ScaleTile | None) -> SpareRole | None:
    """Only simt transposes, and it has no block scales. A dispatcher needs wgmma without block scales."""
    if design.transposing_warps:
        return _transposer(design)
    if scales:
        return _scale_copier(design, scales)
    return _dispatcher(tiling) if design.has_dispatcher else None
