"""The GEMM kernel's parameters. The source's signature and the manifest are both printed from this list."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gemmgen.dtypes import DTYPES
from gemmgen.language.schedule import Expr
from gemmgen.lowering.arrays import (
    KernelMatrix,
    factor_arrays,
    operand_arrays,
    out_width,
    output_arrays,
    result_sizes,
)
from gemmgen.lowering.design import Design
from gemmgen.lowering.epilogue import EpilogueOutput
from gemmgen.lowering.memory import OperandTile
from gemmgen.lowering.reductions import Reduction
from gemmgen.lowering.weights import MAP_TYPE, WeightTile
from gemmgen.manifest import packed
from gemmgen.manifest.expressions import divisible, product
from gemmgen.manifest.format import SCALAR_TYPES, SCALE_BLOCK, Parameter, TensorMap
from gemmgen.manifest.signature import INDEX, SOURCE_LINES

if TYPE_CHECKING:
    from gemmgen.lowering.plan import Plan

L2_PROMOTION = 128
# An output that L2 cannot hold should not push the operands out of it.
L2_BYTES = 50 << 20
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000


@dataclass(frozen=True)
class KernelParameter:
    parameter: Parameter
    pointee: str = ""  # the type that a pointer points to
    is_written: bool = False
    note: str = ""


def i32(name: str, value: Expr | None = None, note: str = "") -> KernelParameter:
    return KernelParameter(Parameter(name, "i32", name if value is None else value), note=note)


def _i64(name: str, value: Expr, note: str = "") -> KernelParameter:
    return KernelParameter(Parameter(name, "i64", value), note=note)


def _pointer(name: str, value: Expr, pointee: str, is_written: bool = False) -> KernelParameter:
    return KernelParameter(Parameter(name, "pointer", value), pointee, is_written)


def _map(name: str, value: TensorMap) -> KernelParameter:
    return KernelParameter(Parameter(name, "tensor_map", value))


def _operand_map(design: Design, array: KernelMatrix, tile: OperandTile) -> TensorMap:
    found = array.tensor_map((tile.line_bytes // array.size, tile.box_lines), array.used, L2_PROMOTION)
    if design.cuts_k:
        # The last axis chooses a group's first line and the second counts from there, so that the lines
        # before it have negative coordinates, and are read as zeros.
        found = replace(found, sizes=(found.sizes[0], "k", "k"), strides=(found.strides[0],) * 2)
    rounds = design.family.is_asynchronous and design.precision == "tf32"  # wgmma itself would truncate
    return replace(found, dtype="tf32" if rounds else found.dtype, swizzle=found.swizzle * tile.is_swizzled)


def _operand_maps(plan: Plan, name: str, array: KernelMatrix, axis: int) -> list[KernelParameter]:
    """The axis is 0 for the MMA's left operand, and 1 for its right."""
    tiling, memory = plan.structure.tiling, plan.structure.memory
    tile = (memory.left, memory.right)[axis]
    assert isinstance(tile, OperandTile)
    if tile.is_gathered:
        return []
    whole = _operand_map(plan.design, array, tile)
    if not tile.has_edge:
        return [_map(f"{name}_map", whole)]
    extent = (tiling.out_rows, tiling.out_columns)[axis]
    is_ragged = ("not", divisible(array.lines, extent * (tiling.cluster_down, tiling.cluster_across)[axis]))
    # The edge map's box has the lines that `Boxes::edge_lines` counts, in loader/boxes.cuh.
    box = (whole.box[0], ("max", 1, ("%", ("%", array.lines, extent), tile.box_lines)), 1)
    return [
        _map(f"{name}_map", replace(whole, when=("and", whole.when, (">=", array.lines, tile.box_lines)))),
        _map(f"{name}_edge_map", replace(whole, when=("and", whole.when, is_ragged), box=box)),
    ]


def _source(design: Design, side: str, array: KernelMatrix) -> list[KernelParameter]:
    """Lists what the loader needs of an operand, besides any tensor map."""
    ld, batch_stride = array.strides()
    if array.variable == design.gather:
        index = design.signature.arrays[INDEX]
        return [
            _pointer("source", array.address, "u8"),
            i32("source_ld", ld, "counts bytes"),
            i32("source_length", array.stored_length),
            i32(SOURCE_LINES),
            _pointer("index", index.variable, {"int32": "i32", "int64": "i64"}[index.dtype]),
            _i64("index_step", f"{index.variable}.step"),
            i32("index_length", index.extents[1]),
        ]
    if design.loader == "tma":
        batched = i32(f"{side}_batched", array.value("batched"), "0 if the whole batch shares the operand")
        return [] if design.cuts_k else [batched]
    return [
        _pointer(side, array.address, "u8"),
        _i64(f"{side}_ld", ld, "these two count bytes"),
        _i64(f"{side}_batch_stride", batch_stride),
        i32(f"{side}_length", array.stored_length),
        i32(f"{side}_lines", array.lines),
    ]


_WEIGHT_BATCHED: Expr = ("and", (">", "batch", 1), ("!=", "b.batch_stride", 0))


def _weight_maps(tile: WeightTile) -> list[KernelParameter]:
    """One map covers the codes of each strip's line, and the other its records."""
    codes, size = packed.code_bytes(tile.quantization), DTYPES[MAP_TYPE].size
    parts: dict[str, tuple[Expr, Expr, int]] = {
        "codes": ("b", codes, tile.code_line),
        "records": (("+", "b", codes), packed.record_bytes(tile.quantization), tile.record_line),
    }
    ld = packed.line_bytes(tile.quantization)
    strides = ld, ("if", _WEIGHT_BATCHED, "b.batch_stride", ("*", ld, packed.STRIPS))
    result = []
    for name, (address, length, line) in parts.items():
        sizes = ("/", length, size), packed.STRIPS, ("if", _WEIGHT_BATCHED, "batch", 1)
        box = line // size, tile.box_strips, 1
        recipe = TensorMap((">", "k", 0), MAP_TYPE, address, sizes, strides, box, 0, L2_PROMOTION)
        result.append(_map(f"{name}_map", recipe))
    return result


def _weight(design: Design, tile: WeightTile) -> list[KernelParameter]:
    """Lists what the kernel needs of a packed weight, besides any tensor maps."""
    quantization, by_tma = tile.quantization, design.loader == "tma"
    result = [i32("left_batched", _WEIGHT_BATCHED, "0 if the whole batch shares the weight")] * by_tma
    if not by_tma or quantization.global_scale_bytes:
        result += [
            _pointer("weight", "b", "u8"),
            _i64("weight_ld", packed.line_bytes(quantization), "these four count bytes"),
            _i64("weight_batch_stride", "b.batch_stride"),
            i32("code_bytes", packed.code_bytes(quantization)),
            i32("record_bytes", packed.record_bytes(quantization)),
        ]
    return result


def operands(design: Design, names: Collection[str]) -> list[KernelParameter]:
    """Lists the parameters of these operands of the epilogue, for threads that read them where they lie."""
    result = []
    for spec in (each for each in design.signature.arguments if each.name in names):
        name, variable = spec.name, spec.variable
        if spec.role == "scalar":
            result.append(KernelParameter(Parameter(f"value_of_{name}", SCALAR_TYPES[spec.dtype], variable)))
        elif spec.role == "operand":
            result.append(_pointer(f"data_of_{name}", variable, spec.dtype))
            if spec.is_matrix:
                result.append(_i64(f"ld_of_{name}", f"{variable}.ld"))
            if spec.extents != (1, 1):
                result.append(_i64(f"step_of_{name}", f"{variable}.step"))
            if spec.batched:
                result.append(_i64(f"batch_stride_of_{name}", f"{variable}.batch_stride"))
    return result


def _matrix_destination(array: KernelMatrix, output: EpilogueOutput) -> list[KernelParameter]:
    prefix, is_first = output.prefix, output.name == "out"
    return [
        _pointer(output.pointer, array.variable, array.dtype, is_written=True),
        _i64(f"{prefix}_ld", array.given("ld"), "strides count elements" * is_first),
        _i64(f"{prefix}_step", array.given("step")),
        _i64(f"{prefix}_batch_stride", array.given("batch_stride") if array.is_batched else 0),
        i32(f"{prefix}_aligned", array.value("aligned"), "whether it can be written in chunks" * is_first),
    ]


def destination(design: Design, output: EpilogueOutput) -> list[KernelParameter]:
    """Says where an output lies, for threads that store single elements."""
    spec, prefix = design.signature.arrays[output.name], output.prefix
    return [
        _pointer(output.pointer, spec.variable, spec.dtype, is_written=True),
        *[_i64(f"{prefix}_ld", f"{spec.variable}.ld")] * spec.is_matrix,
        _i64(f"{prefix}_step", f"{spec.variable}.step"),
        _i64(f"{prefix}_batch_stride", f"{spec.variable}.batch_stride" if spec.batched else 0),
    ]


def partials(reduction: Reduction) -> KernelParameter:
    address = ("+", "workspace", f"partials{reduction.number}_offset")
    return _pointer(f"partials_{reduction.number}", address, "void", is_written=True)


def groups() -> list[KernelParameter]:
    return [
        _pointer("offsets", "offsets", "i32"),
        _i64("offsets_step", "offsets.step"),
        i32("groups", "batch"),
    ]


def workspace() -> KernelParameter:
    return _pointer("workspace", "workspace", "void", is_written=True)


def spans(is_written: bool = False) -> KernelParameter:
    return _pointer("spans", ("+", "workspace", "spans_offset"), "Span", is_written)


def _scales(design: Design) -> list[KernelParameter]:
    result = [i32("k_scales", ("ceil_div", "k", SCALE_BLOCK))]
    specs = design.oriented(design.signature.with_role("scales"))
    for side, spec in zip(("left", "right"), specs, strict=True):
        step, k_step = ("ld", "step") if spec.scaled == "a" else ("step", "ld")
        result += [
            _pointer(f"{side}_scales", spec.variable, spec.dtype),
            _i64(f"{side}_scales_step", f"{spec.variable}.{step}"),
            _i64(f"{side}_scales_k_step", f"{spec.variable}.{k_step}"),
            _i64(f"{side}_scales_batch_stride", f"{spec.variable}.batch_stride" if spec.batched else 0),
        ]
    return result


def _named_factors(design: Design) -> list[tuple[str, KernelMatrix, int]]:
    """Lists "left", "right" and any "up", each with its array and the MMA's operand that it is part of."""
    axes = dict(zip("ab", design.oriented((0, 1)), strict=True))
    found = [
        ("up" if array.key == "up" else ("left", "right")[axes[array.variable]], array, axes[array.variable])
        for array in factor_arrays(design)
    ]
    return sorted(found, key=lambda each: each[0])


def _epilogue_maps(plan: Plan) -> list[KernelParameter]:
    """Lists what TMA needs to store the outputs, and to load the per-element operands."""
    design, box = plan.design, plan.structure.subtiles.box
    outputs = list(zip(output_arrays(design), plan.epilogue.outputs, strict=True))
    elements = L2_BYTES // max(1, sum(array.size for array, _ in outputs))
    cached: Expr = elements if design.cuts_rows else ("/", elements, "batch")
    is_large = (">", product("m", out_width(design)), cached)
    return [
        *(_map(f"{out.prefix}_map", x.tensor_map(box, x.value("aligned"), 0)) for x, out in outputs),
        *(_map(f"map_of_{x.label}", x.tensor_map(box, x.used, L2_PROMOTION)) for x in operand_arrays(design)),
        _i64("out_policy", ("if", is_large, EVICT_FIRST, EVICT_NORMAL), "of L2"),
    ]


def _scheduling(plan: Plan) -> list[KernelParameter]:
    """Lists what the scheduler and the sharing of tiles need, beyond the sizes that every kernel gets."""
    design, tiling, result = plan.design, plan.structure.tiling, []
    if design.grouped:
        result += groups() if design.cuts_rows else [spans()]
    if tiling.scheduler == "balanced":
        result.append(i32("long_panels"))
    if design.cuts_k or (tiling.scheduler != "single" and not design.grouped):
        result.append(i32("tiles"))
    if tiling.reduction == "workspace":
        counts = ["shared_tiles", "shares", *["slices_apart"] * bool(plan.summer)]
        result += [*map(i32, counts), workspace()]
    return result


def _epilogue(plan: Plan) -> list[KernelParameter]:
    """Lists what the epilogue needs, apart from its tensor maps and its MxN outputs."""
    design, result = plan.design, []
    for array in operand_arrays(design):
        result += [
            i32(f"has_{array.label}", array.used),
            i32(f"batched_{array.label}", array.value("batched")),
        ]
    for output in plan.epilogue.block_results:
        result += destination(design, output)
    if whole := plan.epilogue.whole_reductions:
        result += [i32("m_parts"), i32("n_parts"), *map(partials, whole)]
    return result + operands(design, {x.name for x in design.epilogue.operands} - design.matrix_types.keys())


def kernel_parameters(plan: Plan) -> list[KernelParameter]:
    design, factors = plan.design, _named_factors(plan.design)
    outputs = zip(output_arrays(design), plan.epilogue.outputs, strict=True)
    rows, columns = result_sizes(design)
    result = []
    if design.loader == "tma":
        result += _weight_maps(plan.weight) if plan.weight else []
        result += [each for factor in factors for each in _operand_maps(plan, *factor)]
    if design.stores_by_tma:
        result += _epilogue_maps(plan)
    result += [
        *(each for array, output in outputs for each in _matrix_destination(array, output)),
        i32("rows", rows),
        i32("columns", columns),
        i32("k_blocks"),
        i32("tiles_down", note="a tile here is a whole cluster's"),
        i32("tiles_across"),
        i32("panels"),
        *(each for name, array, _ in factors for each in _source(design, name, array)),
    ]
    if plan.weight:
        result += _weight(design, plan.weight)
    if design.scaling:
        result += _scales(design)
    return [*result, *_scheduling(plan), *_epilogue(plan)]
