"""What lowering asks of a family, with the answers that suit tensor cores, and the rules that all share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from gemmgen.dtypes import DTYPES, FP8
from gemmgen.language.messages import Objections
from gemmgen.language.schedule import Schedule, Types
from gemmgen.lowering.arithmetic import FP64_DEPTH, MMA_BYTES
from gemmgen.lowering.design import Design
from gemmgen.lowering.memory import MAX_BOX, SWIZZLE_LINES
from gemmgen.lowering.tiling import (
    CHUNK,
    FRAGMENT_ROWS,
    GROUP_WARPS,
    MAX_MMA_COLUMNS,
    MICROTILE_COLUMNS,
    Microtile,
    Tiling,
    ceil_div,
)
from gemmgen.targets import Target

MAX_CONSUMER_WARPS = 4 * GROUP_WARPS
MAX_WARPS = 32
MAX_TILE = 512
LARGE_TILE = 128 * 256  # registers of sums


@dataclass(frozen=True)
class MainLoop:
    """Says how a K block's MMAs overlap other work. Each family sets the fields that its template reads."""

    overlaps_blocks: bool = False  # one K block's MMAs stay in flight while the next block's are issued
    short_sums: int = 0  # how many are in flight together, before they are promoted
    loads_ahead: bool = False  # a thread loads the next depth's values before it multiplies this one's
    looks_ahead: bool = False  # the wait for the next stage comes while the block's last MMAs run
    early_pairs: int = 0  # of a warp's pairs of microtiles, whose operands are then loaded a step early
    releases_late: bool = False  # a promoted stage's release comes while the next K block's first MMAs run
    unrolled_depth: int = 0  # the K of one iteration of a loop within the block; 0 unrolls the whole block
    decoded_steps: int = 0  # MMAs along K whose left operands are brought into registers together

    @property
    def releases_previous(self) -> bool:
        """Says whether a stage is released only once the next K block's MMAs have started."""
        return self.overlaps_blocks or self.releases_late

    @property
    def releases_between_mmas(self) -> bool:
        """Says whether that release comes after the first of the next K block's MMAs, and not the last."""
        return self.releases_late or (self.overlaps_blocks and self.decoded_steps > 0)


class Family(ABC):
    name: str  # also names its templates, in templates/cuda/mma and templates/cuda/ptx
    uses_tensor_cores = True  # False: each thread computes a `thread_tile` by itself
    # An asynchronous MMA reads shared memory itself, in the layout that TMA writes, while its warps go on.
    is_asynchronous = False
    warps_per_mma = 1
    varies_width = False  # whether one kernel can hold MMAs of several widths
    scale_depths = 1  # how many blocks of scales a tile's K may span

    def obstacle(self, types: Types, precision: str, target: Target) -> str | None:
        """Says why the family cannot compute these types on this chip."""
        if self.name not in target.features:
            return f"{target.arch} has no {self.name}"
        if types.a == "fp32" and precision == "full":
            return "tensor cores take fp32 only with precision: tf32 or split"
        if types.a in FP8 and "fp8_mma" not in target.features:
            return f"{target.arch} has no tensor cores for FP8"
        return None

    def loading_obstacle(self, schedule: Schedule) -> str | None:
        """Says why the family cannot read the operands as a gather, or groups along K, leave them."""
        dtype, is_split = schedule.dtype.a, schedule.precision == "split"
        if schedule.picks_along_k and (is_split or not self.transposes(DTYPES[dtype].size)):
            what = "precision: split stores its terms" if is_split else f"{self.name} reads {dtype}"
            return f"{what} only along K, where neither offsets nor an index can choose single elements"
        return None

    def instruction(self, dtype: str) -> tuple[int, str]:
        """Returns the K of one instruction, and the key of its rate in `Target.flops`."""
        depth = FP64_DEPTH if dtype == "fp64" else MMA_BYTES // DTYPES[dtype].size
        return depth, "tf32" if dtype == "fp32" else dtype

    @abstractmethod
    def transposes(self, size: int) -> bool:
        """Says whether it can read elements of this size from a tile that is stored along M or N."""

    def transposed_in_stage(self, design: Design) -> tuple[bool, bool]:
        """Says whether spare warps transpose the left operand after it has landed, and the right."""
        return False, False

    def lanes_share_k(self, design: Design) -> bool:
        """Says whether each lane of a warp multiplies other depths, and keeps all of the warp's sums."""
        return False

    def can_transpose_left(self, design: Design) -> bool:
        """Says whether this design can still read its left operand so, where `transposes` says no."""
        return False

    def microtile(self, design: Design) -> Microtile:
        return Microtile(FRAGMENT_ROWS, MICROTILE_COLUMNS, 2, 2)

    def column_step(self, design: Design) -> int:
        """Returns the number that a warp's columns must be a multiple of."""
        return 2 * MICROTILE_COLUMNS * design.halves[1]  # one ldmatrix feeds two microtiles

    @abstractmethod
    def main_loop(self, design: Design, tiling: Tiling) -> MainLoop: ...

    @abstractmethod
    def registers(self, design: Design, tiling: Tiling) -> tuple[int, int]:
        """Returns the least that the MMAs need beside the sums, and enough to load operands ahead."""

    def launch_registers(self, tiling: Tiling) -> int:
        """Returns the least that ptxas demands of a thread before any `setmaxnreg`."""
        return 0

    @abstractmethod
    def check_tile(self, design: Design) -> Objections:
        """Applies the family's rules on the tile's sizes and on its warps."""

    @abstractmethod
    def warp_options(self, design: Design, schedule: Schedule) -> list[Design]:
        """Lists the arrangements of warps that completion should try, the best first."""

    def usual_threads(self, results: int) -> int:
        """Gives a tile one warp for each of an SM's four schedulers, or two if it has many results."""
        return 256 if results >= LARGE_TILE // (2 if self.uses_tensor_cores else 4) else 128


def least_side(design: Design) -> int:
    """A side of an operand's tile is whole chunks long, or whole repeats of the swizzle high."""
    return max(SWIZZLE_LINES, CHUNK // design.arithmetic.size)


def check_depth(design: Design, multiple: int | None = None) -> Objections:
    depth, multiple = design.tile[2], multiple or max(design.arithmetic.depth, least_side(design))
    if depth % multiple or depth > MAX_BOX:
        legal = min(MAX_BOX, ceil_div(depth, multiple) * multiple)
        yield (
            "tile",
            f"K is {depth}, but must be a multiple of {multiple} up to {MAX_BOX}; {legal} would work",
        )


def check_side(design: Design, side: int, step: int, most: int, *causes: str) -> Objections:
    """Side 0 is the MMA's rows, and side 1 its columns."""
    size, axis = design.oriented(design.tile)[side], design.oriented("MN")[side]
    if size % step or size > most:
        need = f"a multiple of {step} up to {most}" + (f" with {' and '.join(causes)}" if causes else "")
        legal = min(most // step, ceil_div(size, step)) * step
        yield "tile", f"{axis} is {size}, but must be {need}; {legal} would work"


def _sharers(design: Design, side: int) -> list[str]:
    count = design.oriented(design.warps)[side]
    gated = ["gate and up"] * (design.halves[side] > 1)
    return [f"{count} warps along {design.oriented('MN')[side]}"] * (count > 1) + gated


def check_rows(design: Design) -> Objections:
    step = FRAGMENT_ROWS * design.oriented(design.warps)[0] * design.halves[0]
    return check_side(design, 0, step, max(MAX_TILE, step), *_sharers(design, 0))


def check_columns(design: Design, *causes: str) -> Objections:
    across = design.oriented(design.warps)[1]
    step = design.family.column_step(design) * across
    most = max(step, min(MAX_TILE, across * MAX_MMA_COLUMNS))
    return check_side(design, 1, step, most, *causes, *_sharers(design, 1))


def wrong_warp_count(design: Design) -> str | None:
    count = design.warps[0] * design.warps[1]
    if not design.has_producer:
        return f"{count} warps exceed a block's limit of {MAX_WARPS}" if count > MAX_WARPS else None
    if count % GROUP_WARPS or count > MAX_CONSUMER_WARPS:
        return f"warp specialization takes 4, 8, 12 or 16 compute warps, not {count}"
    return None
