"""Rules on the fields that were given: what the chip and each family of MMA can do at all."""

from gemmgen.dtypes import FP8
from gemmgen.language.messages import Objections, listed
from gemmgen.language.numerics import type_objections
from gemmgen.language.printing import spell
from gemmgen.language.schedule import Schedule
from gemmgen.lowering.families import FAMILIES, family_of, obstacle_for, usable_families
from gemmgen.lowering.rules.backends import cute_fields
from gemmgen.lowering.rules.weights import weight_fields
from gemmgen.targets import DEFAULT_ARCH, TARGETS


def _scaling(schedule: Schedule) -> Objections:
    if schedule.scaling != "block" or schedule.arch not in (None, *TARGETS):
        return
    if schedule.dtype.a not in FP8:
        yield "scaling", f"block scales are for FP8 inputs, not {schedule.dtype.a}; use dtype: e4m3"
    elif schedule.precision == "fast":
        yield "precision", "block scales are applied as sums are promoted, which fast leaves out; use full"
    elif schedule.picks_along_k:
        yield "scaling", "block scales cannot follow groups or a gather along K; leave one of them out"
    elif not FAMILIES[family_of(schedule)].uses_tensor_cores:
        yield "scaling", "block scales need tensor cores for FP8: wgmma, or mma_sync from sm_89 on"


def _groups(schedule: Schedule) -> Objections:
    for operand in schedule.epilogue.operands:
        if operand.leading == "group" and not schedule.grouped:
            cure = "use grouped: true, which grouped_matmul does, or the index batch"
            yield "epilogue", f"{spell(operand)} is for a grouped product; {cure}"
        elif operand.leading == "batch" and schedule.grouped:
            yield "epilogue", f"{spell(operand)}: a grouped product has no batch; use the index group"
    if schedule.cut == "m" and schedule.layout.out != "row":
        yield "layout", "a group starts at any row, so a grouped product writes rows; use out: row"


def _gather(schedule: Schedule) -> Objections:
    if not (matrix := schedule.gathered):
        if schedule.index_dtype:
            yield "index_dtype", "is the type of a gather's index; use gather: a or b, or leave it out"
        return
    axis = schedule.layout.line_axis(matrix)
    if schedule.cut == "m" and matrix == "b":
        yield "gather", "each group of rows has its own matrix of b, so only a can be gathered"
    elif schedule.cut not in (None, axis):
        cause = f"the index runs along {axis.upper()}, but must run along {str(schedule.cut).upper()}"
        other = "col" if getattr(schedule.layout, matrix) == "row" else "row"
        yield "gather", f"{cause}, which the offsets cut; use layout: {{{matrix}: {other}}}"
    elif matrix == "b" and schedule.epilogue.is_gated:
        yield "gather", "the halves of b are loaded apart for gate and up, so only a can be gathered"


def _family(schedule: Schedule) -> Objections:
    if schedule.arch not in (None, *TARGETS):
        yield "arch", f"{schedule.arch} is not supported here; use one of {', '.join(TARGETS)}"
        return
    if objections := list(type_objections(schedule)):
        yield from objections
        return
    target, precision = TARGETS[schedule.arch or DEFAULT_ARCH], schedule.precision or "full"
    mma, usable = family_of(schedule), usable_families(schedule)
    if cause := obstacle_for(FAMILIES[mma], schedule):
        if schedule.picks_along_k and precision in ("split", "fast"):
            yield "precision", f"{precision} cannot follow groups or a gather along K; use full"
        elif not usable and schedule.quantization:
            yield (
                "dtype",
                f"{schedule.dtype.b} weights need the tensor cores of sm_80 or later, not {target.arch}",
            )
        elif not usable:
            field, plain = ("dtype", "acc: fp32") if precision == "full" else ("precision", "precision: full")
            cause = f"{cause.removeprefix(f'{field}: ')}, and gemmgen has none for it on {target.arch}"
            yield field, f"{cause}; use {plain}"
        elif schedule.mma:
            yield "mma", f"{cause}; use {listed(usable)}"
        else:
            yield "thread_tile", f"is for mma: simt, but {cause}; leave it out"
    elif schedule.thread_tile and FAMILIES[mma].uses_tensor_cores:
        yield "thread_tile", f"{mma} fixes what each thread computes; leave it out, or set warps"
    if "tma" not in target.features:
        if schedule.warp_specialization not in (None, "none"):
            yield "warp_specialization", f"needs TMA, which gemmgen uses only on {DEFAULT_ARCH}; use none"
        if schedule.cluster not in (None, (1, 1)):
            yield "cluster", f"gemmgen uses clusters only on {DEFAULT_ARCH}; [1, 1] would work"


SCHEDULE_RULES = (_family, cute_fields, weight_fields, _scaling, _groups, _gather)
