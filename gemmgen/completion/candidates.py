"""Makes a whole design of an outline, by adding its warps, stages and raster."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from gemmgen.completion.outlines import Outline
from gemmgen.language.schedule import Schedule
from gemmgen.lowering.arithmetic import Arithmetic
from gemmgen.lowering.design import Design
from gemmgen.lowering.families import FAMILIES
from gemmgen.lowering.plan import derive
from gemmgen.lowering.registers import RESERVED_BYTES
from gemmgen.lowering.rules import Objection, check_design, check_fields
from gemmgen.lowering.tiling import ceil_div
from gemmgen.model.workload import arithmetic_of
from gemmgen.targets import TARGETS, Target

MOST_STAGES = 16
ENOUGH_STAGES = 4
COPY_STAGES = 3
RASTER = 16
THIN_TILE = 64 * 128  # results


def loads_itself(outline: Outline) -> bool:
    """Says whether the threads that multiply also copy the operands, without TMA."""
    return outline.warp_specialization == "none" and not FAMILIES[outline.mma].is_asynchronous


def stage_bytes(schedule: Schedule, arithmetic: Arithmetic, outline: Outline) -> float:
    """Returns the bytes of A and B in one stage, to which lowering may add padding."""
    size, quantization = arithmetic.size * arithmetic.planes, schedule.quantization
    m, n, depth = outline.tile
    return (m * size + n * (quantization.weight_format.bits / 8 if quantization else size)) * depth


def deepest_ring(target: Target, outline: Outline, stage: float) -> int:
    """Returns the outline's own stages, or else the most of `stage` bytes that fit and are of use.

    Without cp.async, only one K block can be in flight.
    """
    useful = (COPY_STAGES if "cp_async" in target.features else 2) if loads_itself(outline) else MOST_STAGES
    return outline.stages or max(1, min(useful, int(target.shared_bytes // stage)))


def _shallower(design: Design) -> Iterator[Design]:
    """Yields the design, and then the same with ever fewer stages."""
    yield design
    yield from (replace(design, stages=stages) for stages in range(design.stages - 1, 0, -1))


def _with_stages(design: Design) -> Design:
    """Takes stages away until the ring fits, and still leaves the epilogue the buffers it needs."""
    target = design.target
    if design.quantization and design.tile[0] * design.tile[1] <= THIN_TILE:
        # Half an SM is then left for another block, or for the next kernel to prefetch its weights from.
        half = target.sm_shared_bytes // 2 - RESERVED_BYTES
        for option in _shallower(design):
            if option.stages >= COPY_STAGES and derive(option).memory.total <= half:
                return option
    for option in _shallower(design):
        structure = derive(option)
        memory, subtiles = structure.memory, structure.subtiles.count
        has_buffers = memory.out_buffers >= min(2, subtiles) and memory.in_buffers in (0, subtiles)
        if memory.total <= target.shared_bytes and (has_buffers or option.stages <= ENOUGH_STAGES):
            break
    return option


@lru_cache(maxsize=4096)
def elaborate(schedule: Schedule, outline: Outline) -> tuple[Design, list[Objection]]:
    """Returns the outline's design, and what the rules have against it.

    The design has the first arrangement of warps that works, or else the usual one.
    """

    def checked(design: Design) -> tuple[Design, list[Objection]]:
        if objections := check_fields(design):
            return design, objections
        design = design if outline.stages else _with_stages(design)
        return design, check_design(design)

    cluster_down = outline.cluster[outline.swap_ab]
    raster = schedule.raster or ceil_div(RASTER, cluster_down) * cluster_down
    stage = stage_bytes(schedule, arithmetic_of(schedule, outline.mma), outline)
    stages = deepest_ring(TARGETS[str(schedule.arch)], outline, stage)
    outlined = replace(schedule, **outline._replace(stages=stages)._asdict(), raster=raster)
    design = Design.of(outlined)
    usual, *others = design.family.warp_options(design, outlined)
    design, objections = checked(usual)
    if objections and others:
        # A single stage keeps a lack of shared memory from being blamed on the warps.
        working = (each for each in (usual, *others) if not check_design(replace(each, stages=1)))
        return checked(next(working, usual))
    return design, objections


def sound_design(schedule: Schedule, outline: Outline, may_spill: bool = False) -> Design | None:
    """Returns the design, or None if the rules object to it or if it is likely to spill and may not."""
    design, objections = elaborate(schedule, outline)
    return design if not objections and (may_spill or not derive(design).registers.is_tight) else None
