"""Fill in what a schedule leaves out. A field that was given is never changed."""

from dataclasses import replace
from functools import lru_cache

from gemmgen.completion.candidates import elaborate
from gemmgen.completion.outlines import outlines
from gemmgen.completion.regions import Posed, region_of
from gemmgen.completion.sizes import Sizes, nearest_sizes
from gemmgen.errors import Fault, ScheduleError
from gemmgen.language.numerics import complete_types
from gemmgen.language.schedule import DEFAULT_SHAPE, Schedule
from gemmgen.lowering.design import SCHEDULE_FIELDS, Design
from gemmgen.lowering.rules import Objection, check_schedule, family_of
from gemmgen.targets import DEFAULT_ARCH, TARGETS, Gpu


def _faults(schedule: Schedule, plainest: Design, objections: list[Objection]) -> list[Fault]:
    """Reports the faults of the plainest design, and where possible only those in fields that were given."""
    own = [(field, text) for field, text in objections if getattr(schedule, field) is not None] or objections
    assumed = "" if schedule.tile else f" (with tile {list(plainest.tile)}; no other usual tile works either)"
    return [
        schedule.origin.fault(field, text + assumed * (field in ("stages", "tile"))) for field, text in own
    ]


def settle(schedule: Schedule) -> Schedule:
    """Fills in the fields that do not depend on the sizes, and the usual family."""
    if objections := check_schedule(schedule):
        raise ScheduleError(schedule.origin.fault(*objection) for objection in objections)
    if quantization := schedule.quantization:
        schedule = replace(schedule, swap_ab=True, group_size=quantization.group_size)
    return replace(
        schedule,
        zero_points=schedule.zero_points or None,
        arch=schedule.arch or DEFAULT_ARCH,
        dtype=complete_types(schedule),
        backend=schedule.backend or "cuda",
        mma=family_of(schedule),
        precision=schedule.precision or "full",
        alignment=schedule.alignment or "any",
        batch_invariant=bool(schedule.batch_invariant),
        scaling="block" if schedule.scaling == "block" else None,
        grouped=schedule.grouped or None,
        gather=schedule.gathered,
        index_dtype=schedule.gathered and (schedule.index_dtype or "int32"),
    )


_settle_once = lru_cache(maxsize=256)(settle)


def pose(schedule: Schedule, sizes: Sizes, gpu: Gpu | None) -> Posed:
    """Problems share the posed schedule, so it has no name, shape or variants, nor its own origin."""
    general = _settle_once(replace(schedule, shape=None, variants=(), name=""))
    gpu = gpu or TARGETS[str(general.arch)].part
    return Posed(general, *sizes[1:], gpu, region_of(schedule, general, sizes, gpu))


def settled_from(workload: Posed, given: Schedule) -> Schedule:
    """Returns `settle(given)`, by putting back what `pose` took away."""
    own = {name: getattr(given, name) for name in ("name", "shape", "variants", "origin")}
    return replace(workload.schedule, **own)


def with_design(settled: Schedule, design: Design) -> Schedule:
    return replace(settled, **{name: getattr(design, name) for name in SCHEDULE_FIELDS})


def _complete_one(schedule: Schedule, sizes: Sizes, gpu: Gpu | None) -> Schedule:
    workload = pose(schedule, sizes, gpu)
    schedule, options = settled_from(workload, schedule), outlines(workload.schedule)
    if len(options) > 1:
        from gemmgen.completion.choice import choose  # which imports NumPy: a third of a cached build

        if design := choose(workload, sizes[0]):
            return with_design(schedule, design)
    plainest, objections = elaborate(workload.schedule, options[0])
    if objections:
        raise ScheduleError(_faults(schedule, plainest, objections))
    return with_design(schedule, plainest)


def complete(schedule: Schedule, *, batch: int = 1, gpu: Gpu | None = None) -> Schedule:
    """Completes the schedule, and each of its variants, for its `shape`.

    With no chip, the result does not depend on the machine.
    """
    completed: list[Schedule] = []
    faults: list[Fault] = []
    choices = ((schedule, 1), *((variant.schedule, variant.condition) for variant in schedule.variants))
    for index, (each, condition) in enumerate(choices):
        sizes = nearest_sizes((*(each.shape or DEFAULT_SHAPE), batch), condition)
        try:
            completed.append(_complete_one(each, sizes, gpu))
        except ScheduleError as error:
            prefix = f"variants[{index - 1}]." if index else ""
            faults += [
                replace(fault, field=prefix + fault.field) for fault in error.faults if fault not in faults
            ]
    if faults:
        raise ScheduleError(faults)
    base, *others = completed
    if base.batch_invariant and (other := next((x for x in others if x.mma != base.mma), None)):
        message = f"{other.mma} and {base.mma} round differently; give every variant the same mma"
        raise ScheduleError([schedule.origin.fault("batch_invariant", message)])
    variants = tuple(replace(x, schedule=own) for x, own in zip(schedule.variants, others, strict=True))
    return replace(base, variants=variants) if variants else base
