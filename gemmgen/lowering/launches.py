"""Plans -> the manifest: the launches that compute a problem, its workspace, and what is refused."""

from dataclasses import replace

from gemmgen.language.schedule import Expr, Schedule, fold
from gemmgen.language.writer import to_mapping
from gemmgen.lowering.arrays import KernelMatrix, input_arrays, out_width, output_arrays
from gemmgen.lowering.design import Design
from gemmgen.lowering.finishing import finishing_launch, finishing_requirements, finishing_values
from gemmgen.lowering.grid import grid_requirements, grid_values, partials_bytes
from gemmgen.lowering.packer import packing_launch
from gemmgen.lowering.plan import Plan
from gemmgen.lowering.repacking import repack_launch
from gemmgen.lowering.sorting import sorting_launch, sorting_values
from gemmgen.lowering.summing import summing_launch
from gemmgen.lowering.tiling import CHUNK
from gemmgen.manifest import packed
from gemmgen.manifest.expressions import divisible, product
from gemmgen.manifest.format import (
    COUNTER_BYTES,
    MAX_SIZE,
    Launch,
    Manifest,
    Module,
    Requirement,
    Value,
    VariantEntry,
)
from gemmgen.manifest.signature import MATRICES, STORED_FIELDS


def _magnitude(value: Expr) -> Expr:
    return ("max", value, ("-", 0, value))


def _distinct_elements(out: KernelMatrix) -> Requirement:
    """Catches the strides that plainly write an element twice."""
    lines_apart = fold(
        "or",
        ("==", out.lines, 1),
        ("!=", out.given("step"), 1),
        (">=", _magnitude(out.given("ld")), out.length),
    )
    matrices_apart = ("or", ("==", "batch", 1), out.value("batched")) if out.is_batched else 1
    return Requirement(
        ("and", lines_apart, matrices_apart),
        f"{out.label} overlaps itself: its leading stride is shorter than a line, or its batch stride is 0",
    )


def _whole_elements(design: Design) -> list[Requirement]:
    arrays = design.signature.arrays
    order = [*MATRICES, *dict(design.dtype.arrays), *arrays]
    return [
        Requirement(
            divisible(array.variable, array.alignment),
            f"the address of {array.label} is not a multiple of its element size, {array.alignment} bytes",
        )
        for array in sorted(arrays.values(), key=lambda array: order.index(array.name))
    ]


def _whole_weight(design: Design) -> list[Requirement]:
    """A packed weight is never copied, so it must lie as it was packed."""
    if not design.quantization:
        return []
    ld = packed.line_bytes(design.quantization)
    is_dense = ("and", ("==", "b.step", 1), ("or", ("==", packed.STRIPS, 1), ("==", "b.ld", ld)))
    is_aligned = fold(
        "and", divisible("b", CHUNK), divisible("b.batch_stride", CHUNK), (">=", "b.batch_stride", 0)
    )
    message = "b is a packed weight, so it must be dense, at an address that is a multiple of 16 bytes"
    return [
        Requirement(("or", ("==", ld, 0), ("and", is_dense, is_aligned)), message),
        Requirement(("<=", ld, MAX_SIZE), f"a strip of the packed weight exceeds {MAX_SIZE:,} bytes"),
    ]


def _variant(plan: Plan, module: int, when: Expr) -> VariantEntry:
    design, tiling = plan.design, plan.structure.tiling
    inputs, outputs = input_arrays(design), output_arrays(design)
    # A problem with no elements comes this far only if it has reductions, which alone are then launched.
    is_filled: Expr = ("and", (">", "m", 0), (">", "n", 0)) if design.signature.reduces else 1
    values = [
        x if is_filled == 1 or x.name == out_width(design) else Value(x.name, ("if", is_filled, x.value, 0))
        for x in grid_values(plan)
    ]
    values += [value for array in (*inputs, *outputs) for value in array.values()]
    requires = [*grid_requirements(plan), *_whole_elements(design), *_whole_weight(design)]
    requires += map(_distinct_elements, outputs)
    requires += [array.near_lines() for array in inputs if array.variable == design.gather]
    launches = []

    # The workspace: counters, partial sums, the repacked copies, the sorted groups, and reductions' states.
    partials = partials_bytes(plan)
    end: Expr = COUNTER_BYTES if partials == 0 else ("+", COUNTER_BYTES, partials)
    if design.alignment == "any":
        for array in inputs:
            values += [Value(array.value("offset"), end), Value(array.value("bytes"), array.copy_bytes())]
            end = ("+", array.value("offset"), array.value("bytes"))
            launches.append(repack_launch(array, plan, module))
    else:
        requires += [array.promised_alignment() for array in (*inputs, *outputs)]

    if plan.sorter:
        layout, end = sorting_values(end)
        values += layout
        launches.append(sorting_launch(plan, plan.sorter, module))
    layout, end = finishing_values(plan, end)
    values += layout
    gemm = Launch(
        when=1,
        module=module,
        symbol=plan.symbol,
        grid=(product("clusters", tiling.cluster_size), 1, 1),
        block=(plan.threads, 1, 1),
        cluster=(tiling.cluster_size, 1, 1),
        shared_bytes=plan.shared_bytes,
        programmatic=design.starts_early,
        parameters=tuple(each.parameter for each in plan.parameters),
    )
    launches.append(gemm)
    if plan.summer:
        launches.append(summing_launch(plan, plan.summer, module))
    if is_filled != 1:
        launches = [replace(each, when=("and", is_filled, each.when)) for each in launches]
        requires = [replace(each, holds=("or", ("not", is_filled), each.holds)) for each in requires]
        requires += finishing_requirements(plan)
        launches += [finishing_launch(plan, each, module) for each in plan.finishers]
    workspace = 0 if end == COUNTER_BYTES else ("if", (">", end, COUNTER_BYTES), end, 0)
    return VariantEntry(when, tuple(values), tuple(requires), workspace, tuple(launches))


def describe(schedule: Schedule, plans: tuple[Plan, ...], modules: tuple[Module, ...]) -> Manifest:
    design = plans[-1].design
    conditions = [*(variant.condition for variant in schedule.variants), 1]
    return Manifest(
        name=schedule.name,
        arch=design.target.arch,
        schedule=to_mapping(schedule),
        modules=modules,
        variants=tuple(_variant(plan, index, conditions[index]) for index, plan in enumerate(plans)),
        packer=packing_launch(plans[-1], len(plans) - 1),
        **{name: getattr(design.signature, name) for name in STORED_FIELDS},
    )
