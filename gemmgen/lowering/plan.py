"""A Plan holds every decision about one module. It is all that the kernel templates are given."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from gemmgen.language.schedule import Schedule
from gemmgen.lowering import finishing, reductions, repacking, sorting, summing
from gemmgen.lowering.design import Design
from gemmgen.lowering.epilogue import EpiloguePlan, plan_epilogue
from gemmgen.lowering.families.base import MainLoop
from gemmgen.lowering.memory import Memory, lay_out
from gemmgen.lowering.parameters import KernelParameter, kernel_parameters
from gemmgen.lowering.registers import Registers, budget
from gemmgen.lowering.roles import WarpRole, warp_roles
from gemmgen.lowering.scaling import ThreadScales, block_scales
from gemmgen.lowering.sides import Sides, plan_sides
from gemmgen.lowering.tiling import WARP, Subtiles, Tiling, cut_subtiles, tile_warps
from gemmgen.lowering.weights import WeightTile
from gemmgen.manifest.format import COUNTER_BYTES

OPERAND_LEAD = 4  # K blocks, which take longer than a load from memory


@dataclass(frozen=True)
class Structure:
    """Holds what a design comes to, whether or not the chip has room for it."""

    tiling: Tiling
    subtiles: Subtiles
    memory: Memory
    registers: Registers


@dataclass(frozen=True)
class Plan:
    """Describes one module: a GEMM kernel, and the small kernels that run before it and after it."""

    stem: str
    schedule: Schedule  # without shape or variants, which do not reach the source
    design: Design
    structure: Structure

    counter_bytes = COUNTER_BYTES

    @property
    def symbol(self) -> str:
        return self.numbered(f"{self.stem}_kernel", 0)

    @property
    def packing_symbol(self) -> str:
        return f"{self.stem}_pack_weight"

    def numbered(self, name: str, index: int) -> str:
        """Returns the symbol of one of the module's kernels. The CuTe DSL ends each with its number."""
        return f"{name}_{index}" if self.design.backend == "cute" else name

    @property
    def shared_bytes(self) -> int:
        return self.structure.memory.total

    @property
    def threads(self) -> int:
        return self.structure.registers.threads

    @property
    def operand_lead(self) -> int:
        """Says how many K blocks before a tile ends L2 is asked for the operands that have no buffer yet.

        With 0 it is never asked. In ping-pong the other warpgroup hides the wait, and a prefetch is slower.
        """
        structure = self.structure
        lacks_buffers = 0 < structure.memory.in_buffers < structure.subtiles.count
        return OPERAND_LEAD if lacks_buffers and structure.tiling.teams == 1 else 0

    @property
    def gather_threads(self) -> int:
        """Counts the threads that copy a gathered operand: the producer's if there is one, or else all."""
        return self.design.loading_warps * WARP if self.design.has_producer else self.threads

    @property
    def warp_roles(self) -> list[WarpRole]:
        return warp_roles(self.design, self.structure.tiling, self.structure.memory.spare_role)

    @property
    def scheduler_template(self) -> str:
        """Names a template in templates/cuda/scheduler. Balanced tiles differ only in where they lie."""
        if self.design.grouped:
            return "grouped" if self.design.cuts_rows else "sorted"
        scheduler = self.structure.tiling.scheduler
        return "persistent" if scheduler == "balanced" else scheduler

    @cached_property
    def sides(self) -> Sides:
        return plan_sides(self.design, self.structure.memory)

    @cached_property
    def main_loop(self) -> MainLoop:
        return self.design.family.main_loop(self.design, self.structure.tiling)

    @property
    def mma_registers(self) -> int:
        """Counts the registers in which a thread gets one fragment's results from the MMAs."""
        return self.structure.tiling.fragment_values // self.design.arithmetic.packing

    @cached_property
    def scales(self) -> ThreadScales | None:
        return block_scales(self.design, self.structure.tiling)

    @property
    def stages_scales(self) -> bool:
        """Says whether block scales reach the consumers through the stages."""
        return self.structure.memory.scales is not None

    @property
    def fetches_scales(self) -> bool:
        """Says whether the consumers fetch block scales from global memory themselves."""
        return bool(self.design.scaling) and not self.stages_scales

    @property
    def uses_cp_async(self) -> bool:
        design = self.design
        return design.has_cp_async and (design.loader == "copy" or bool(design.gather) or self.stages_scales)

    @cached_property
    def parts_in_flight(self) -> int:
        return summing.parts_in_flight(self)

    @cached_property
    def summer(self) -> summing.Summer | None:
        return summing.summer(self)

    @property
    def weight(self) -> WeightTile | None:
        """Gives the left operand's tile, if that is a quantized weight."""
        left = self.structure.memory.left
        return left if isinstance(left, WeightTile) else None

    @cached_property
    def epilogue(self) -> EpiloguePlan:
        return plan_epilogue(self.design)

    @cached_property
    def parameters(self) -> list[KernelParameter]:
        return kernel_parameters(self)

    @cached_property
    def block_tables(self) -> list[reductions.BlockTable]:
        return reductions.block_tables(self.design, self.structure.tiling)

    @property
    def block_step(self) -> int:
        """A thread's values for the blocks can change only at multiples of this many columns."""
        return min(table.step for table in self.block_tables)

    @cached_property
    def finishers(self) -> list[finishing.Finisher]:
        return finishing.finishers(self)

    @cached_property
    def sorter(self) -> sorting.Sorter | None:
        return sorting.sorter(self)

    @cached_property
    def repacks(self) -> list[repacking.Repack]:
        return repacking.repack_kernels(self)


def _structure(design: Design, split_in_cluster: bool) -> Structure:
    tiling = tile_warps(design, split_in_cluster)
    subtiles = cut_subtiles(design, tiling)
    memory = lay_out(design, tiling, subtiles)
    return Structure(tiling, subtiles, memory, budget(design, tiling, subtiles, memory))


@lru_cache(maxsize=4096)
def derive(design: Design) -> Structure:
    """K slices meet in a cluster's shared memory where they can, and otherwise in the workspace.

    Such a cluster computes one tile, so it suits neither ping-pong nor `max_sms`.
    """
    if (
        design.scheduler == "split_k"
        and design.loader == "tma"
        and design.cluster[0] * design.cluster[1] * design.split_k <= design.target.max_cluster
        and design.warp_specialization != "pingpong"
        and design.max_sms is None
    ):
        structure = _structure(design, split_in_cluster=True)
        if structure.memory.total <= design.target.shared_bytes:
            return structure
    return _structure(design, split_in_cluster=False)


def lower(schedule: Schedule) -> tuple[Plan, ...]:
    """Returns a plan for each variant of a completed schedule, and last one for the base."""
    named = [(f"{schedule.name}_v{i}", each.schedule) for i, each in enumerate(schedule.variants, start=1)]
    plans = []
    for stem, each in (*named, (schedule.name, schedule)):
        design = Design.of(each)
        plans.append(Plan(stem, replace(each, shape=None, variants=()), design, derive(design)))
    return tuple(plans)
