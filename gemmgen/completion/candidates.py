"""Makes a whole design of an outline, by adding its warps, stages and raster."""

from dataclasses import replace
from functools import lru_cache

from gemmgen.completion.outlines import Outline
from gemmgen.language.schedule import Schedule
from gemmgen.lowering.design import Design
from gemmgen.lowering.plan import derive
from gemmgen.lowering.registers import RESERVED_BYTES
from gemmgen.lowering.rules import Objection, check_design, check_fields, most_stages
from gemmgen.lowering.tiling import ceil_div
from gemmgen.targets import Target

MOST_STAGES = 16
ENOUGH_STAGES = 4
COPY_STAGES = 3
RASTER = 16
THIN_TILE = 64 * 128  # results


def stage_limit(target: Target, is_copied: bool) -> int:
    """Returns the most stages that are of use. Without cp.async, only one K block can be in flight."""
    return (COPY_STAGES if "cp_async" in target.features else 2) if is_copied else MOST_STAGES


def _with_warps(schedule: Schedule, design: Design) -> Design:
    """Gives the design the first arrangement of warps that works, or else the usual one."""
    options = design.family.warp_options(design, schedule)
    if len(options) == 1:
        return options[0]
    return next((option for option in options if not check_design(replace(option, stages=1))), options[0])


def _with_stages(design: Design) -> Design:
    """Gives the design the deepest ring that fits and still leaves the epilogue the buffers it needs."""
    is_copied = design.loader == "copy"
    deepest = max(1, min(stage_limit(design.target, is_copied), most_stages(design)))
    if design.quantization and design.tile[0] * design.tile[1] <= THIN_TILE:
        # Half an SM is then left for another block, or for the next kernel to prefetch its weights from.
        half = design.target.sm_shared_bytes // 2 - RESERVED_BYTES
        options = (replace(design, stages=stages) for stages in range(deepest, COPY_STAGES - 1, -1))
        if thin := next((each for each in options if derive(each).memory.total <= half), None):
            return thin
    for stages in range(deepest, ENOUGH_STAGES, -1):
        structure = derive(option := replace(design, stages=stages))
        memory, subtiles = structure.memory, structure.subtiles.count
        if memory.out_buffers >= min(2, subtiles) and memory.in_buffers in (0, subtiles):
            return option
    return replace(design, stages=min(ENOUGH_STAGES, deepest))


@lru_cache(maxsize=4096)
def elaborate(schedule: Schedule, outline: Outline) -> tuple[Design, list[Objection]]:
    """Returns the outline's design, and what the rules have against it."""
    cluster_down = outline.cluster[outline.swap_ab]
    raster = schedule.raster or ceil_div(RASTER, cluster_down) * cluster_down
    schedule = replace(schedule, **outline._asdict(), raster=raster)
    design = replace(Design.of(schedule), stages=schedule.stages or 1)
    design = _with_warps(schedule, design)
    if schedule.stages is None and not check_fields(design):
        design = _with_stages(design)
    return design, check_design(design)


def sound_design(schedule: Schedule, outline: Outline, may_spill: bool = False) -> Design | None:
    """Returns the design, or None if the rules object to it or if it is likely to spill and may not."""
    design, objections = elaborate(schedule, outline)
    return design if not objections and (may_spill or not derive(design).registers.is_tight) else None
