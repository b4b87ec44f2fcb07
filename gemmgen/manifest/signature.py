"""A kernel's arguments as data, with a row for each array and each scalar.

A call's checks, both launchers, the verifier and the cost model walk these rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Literal, cast

from gemmgen.dtypes import SCALE_TYPES, size_of
from gemmgen.language.numerics import complete_types, compute_type
from gemmgen.language.printing import spell
from gemmgen.language.schedule import CUT_AXES, Expr, Layout, Schedule, Types
from gemmgen.language.tree import ELEMENTS, Epilogue, Operand, OperandKind
from gemmgen.manifest.expressions import divisible, evaluate
from gemmgen.manifest.format import (
    FP32_SCALES,
    OUTPUT_KINDS,
    SCALE_BLOCK,
    Manifest,
    Matrix,
    OperandEntry,
    Requirement,
)
from gemmgen.manifest.packed import STRIPS, line_bytes
from gemmgen.quantized.packing import STORAGE, STRIP_ROWS, Quantization

# Only an "operand" may share its elements with an output, and then it must be exactly that output.
Role = Literal["factor", "scales", "offsets", "index", "scalar", "operand", "output"]

MATRICES = ("a", "b", "out")
# These are not identifiers, so no operand can have one of them as its name.
A_SCALES, B_SCALES, OFFSETS = "block_scales[0]", "block_scales[1]", "the array of offsets"
INDEX = "the index"
SOURCE_LINES = "source_lines"  # counts the lines that an index chooses among
EVEN_N = "gate and up are the halves of b's columns, so N must be even"


@dataclass(frozen=True)
class ArgumentSpec:
    """Describes one argument. A vector is described as a matrix whose other extent is the number 1."""

    name: str  # in a call
    variable: str  # in the manifest
    role: Role
    dtype: str  # empty if the call decides it
    extents: tuple[Expr, Expr]  # rows and columns, over `Signature.sizes`
    layout: str = "row"
    batched: bool = True  # False: the whole batch, or every group, shares it
    unless_zero: tuple[str, ...] = ()  # it may be absent if one of these scalars is 0
    written: str = ""  # an operand's spelling in the epilogue, such as bias[batch, n]
    scaled: str = ""  # the name of the matrix that scales apply to, and whose batch axis they have
    is_reduced: bool = False  # an output that has an index

    @property
    def label(self) -> str:
        """The manifest's messages and the C launcher's call it this."""
        return self.variable.removeprefix("operands.")

    @property
    def in_epilogue(self) -> bool:
        """Says whether the epilogue gives it its name."""
        return self.variable != self.label

    @property
    def alignment(self) -> int:
        """Its address must be a multiple of so many bytes."""
        return size_of(self.dtype)

    @property
    def axes(self) -> tuple[int, ...]:
        """A caller's array has these of the two extents, after any batch axis."""
        return tuple(axis for axis in (0, 1) if self.extents[axis] != 1) or (1,)

    @property
    def is_matrix(self) -> bool:
        return 1 not in self.extents

    @property
    def lines_and_length(self) -> tuple[Expr, ...]:
        """Its elements lie in so many lines of so many adjacent ones."""
        return self.extents if self.layout == "row" else self.extents[::-1]

    @property
    def is_bare(self) -> bool:
        """In C it is a pointer with no strides."""
        return self.role in ("offsets", "index")

    @property
    def spelled_extents(self) -> list[str]:
        return [_spell_extent(extent) for extent in self.extents if extent != 1]

    def may_replace(self, other: "ArgumentSpec") -> bool:
        """Says whether this output may be the very array of `other`, which must then have the same index."""
        return other.role == "operand" and other.extents == self.extents

    def sized(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        return evaluate(self.extents[0], sizes), evaluate(self.extents[1], sizes)


def _spell_extent(extent: Expr) -> str:
    if not isinstance(extent, tuple):
        return str(extent)
    return {"/": "{}/{}", "ceil_div": "ceil({} / {})"}[str(extent[0])].format(*map(_spell_extent, extent[1:]))


def _gathered(matrix: ArgumentSpec, axis: str) -> ArgumentSpec:
    """Describes the array that the matrix's lines are taken from."""
    rows, columns = (SOURCE_LINES if extent == axis else extent for extent in matrix.extents)
    return replace(matrix, extents=(rows, columns), batched=False)


@dataclass(frozen=True)
class SideInput:
    """Lists the arrays that a field of the schedule adds to a call."""

    flag: str  # in the manifest
    field: str  # in the schedule
    keyword: str  # in a call
    dtypes: tuple[str, ...]  # that a kernel can be built for
    arrays: tuple[ArgumentSpec, ...]


_K_BLOCKS, _N_BLOCKS = (("ceil_div", size, SCALE_BLOCK) for size in "kn")
_SCALES = (
    ArgumentSpec(A_SCALES, "a_scales", "scales", "", ("m", _K_BLOCKS), scaled="a"),
    ArgumentSpec(B_SCALES, "b_scales", "scales", "", (_K_BLOCKS, _N_BLOCKS), scaled="b"),
)
_OFFSETS = ArgumentSpec(OFFSETS, "offsets", "offsets", "int32", (1, "batch"), batched=False)
SIDE_INPUTS = (
    SideInput("block_scaled", "scaling: block", "block_scales", SCALE_TYPES, _SCALES),
    SideInput("grouped", "grouped: true", "offsets", ("int32",), (_OFFSETS,)),
)
SIDES = {array.name: side for side in SIDE_INPUTS for array in side.arrays}  # by the names of their arrays


@dataclass(frozen=True)
class Signature:
    """Its fields are stored in a manifest under the same names, and its rows follow from them."""

    a: Matrix
    b: Matrix
    out: Matrix
    operands: tuple[OperandEntry, ...]
    outputs: tuple[str, ...]
    gated: bool
    block_scaled: bool
    grouped: bool | str
    scale_dtypes: tuple[str, ...]
    gather: str | None
    index_dtype: str
    quantization: Quantization | None

    @property
    def cut(self) -> str | None:
        """Names the size that the offsets cut. It counts all groups together."""
        return CUT_AXES[self.grouped]

    @property
    def gathered_axis(self) -> str | None:
        """Names the size that the index has."""
        return self.gather and Layout(self.a.layout, self.b.layout).line_axis(self.gather)

    @property
    def sizes(self) -> tuple[str, ...]:
        return ("m", "n", "k", "batch", *[SOURCE_LINES] * bool(self.gather))

    @property
    def halves(self) -> int:
        """So many of b's columns make one column of results."""
        return 2 if self.gated else 1

    @property
    def width(self) -> Expr:
        """The outputs have so many columns."""
        return ("/", "n", self.halves) if self.gated else "n"

    @property
    def n_multiple(self) -> int:
        unit = SCALE_BLOCK if self.block_scaled else STRIP_ROWS if self.quantization else 1
        return self.halves * (unit if self.gated else 1)

    @property
    def requirements(self) -> list[Requirement]:
        unit = "a block of scales" if self.block_scaled else "a strip of the packed weight"
        blocks = f"up must start on {unit}, so N must be a multiple of {self.n_multiple}"
        rule = Requirement(divisible("n", self.n_multiple), blocks if self.n_multiple > 2 else EVEN_N)
        return [rule] if self.gated else []

    @cached_property
    def reduces(self) -> bool:
        return any(row.is_reduced for row in self.arguments)

    @property
    def side_inputs(self) -> list[SideInput]:
        return [side for side in SIDE_INPUTS if getattr(self, side.flag)]

    @cached_property
    def arguments(self) -> tuple[ArgumentSpec, ...]:
        """The rows come in the order of the C struct."""
        scales = dict(zip((A_SCALES, B_SCALES), self.scale_dtypes, strict=True))
        out = ArgumentSpec("out", "out", "output", self.out.dtype, ("m", self.width), self.out.layout)
        b_extents = (line_bytes(self.quantization), STRIPS) if self.quantization else ("k", "n")
        rows = [
            ArgumentSpec("a", "a", "factor", self.a.dtype, ("m", "k"), self.a.layout),
            ArgumentSpec("b", "b", "factor", self.b.dtype, b_extents, self.b.layout),
            *[out] * ("out" in self.outputs),
            *(replace(x, dtype=x.dtype or scales[x.name]) for side in self.side_inputs for x in side.arrays),
        ]
        rows = [replace(row, batched=False) if self.cut in row.extents else row for row in rows]
        if axis := self.gathered_axis:
            rows = [_gathered(row, axis) if row.name == self.gather else row for row in rows]
            rows.append(ArgumentSpec(INDEX, "index", "index", self.index_dtype, (1, axis), batched=False))
        return (*rows, *map(self._operand, self.operands))

    @cached_property
    def arrays(self) -> dict[str, ArgumentSpec]:
        return {row.name: row for row in self.arguments if row.role != "scalar"}

    def with_role(self, role: Role) -> list[ArgumentSpec]:
        return [row for row in self.arguments if row.role == role]

    def _operand(self, entry: OperandEntry) -> ArgumentSpec:
        name, kind, batched, unless_zero = entry.name, entry.kind, entry.batched, entry.unless_zero
        kinds: dict[str, tuple[Role, tuple[Expr, Expr], str]] = {
            "scalar": ("scalar", (1, 1), "row"),
            "single": ("operand", (1, 1), "row"),
            "row": ("operand", ("m", 1), "col"),
            "column": ("operand", (1, self.width), "row"),
            "halves": ("operand", (1, "n"), "row"),
            "matrix": ("operand", ("m", self.width), self.out.layout),
        }
        variable = f"operands.{name}"
        if extent := OUTPUT_KINDS.get(kind):
            blocks = "operand", ("m", ("ceil_div", self.width, extent.block)), "row"
            _, extents, layout = blocks if extent.block else kinds[extent.kind]
            is_reduced, written = extent != ELEMENTS, name + extent.index
            return ArgumentSpec(
                name, variable, "output", entry.dtype, extents, layout, batched, (), written, "", is_reduced
            )
        role, extents, layout = kinds[kind]
        leading = ("group" if self.grouped else "batch") if batched else None
        written = spell(Operand(name, cast(OperandKind, kind), leading))
        return ArgumentSpec(name, variable, role, entry.dtype, extents, layout, batched, unless_zero, written)


STORED_FIELDS = tuple(field.name for field in fields(Signature))
_shared_signature = lru_cache(maxsize=1024)(Signature)  # so that equal ones work out their rows once


def stored_signature(manifest: Manifest) -> Signature:
    return _shared_signature(*(getattr(manifest, name) for name in STORED_FIELDS))


@lru_cache(maxsize=1024)
def signature_of(
    epilogue: Epilogue,
    types: Types | None,
    layout: Layout,
    block_scaled: bool = False,
    grouped: bool | str = False,
    gather: str | None = None,
    index_dtype: str = "int32",
    quantization: Quantization | None = None,
) -> Signature:
    """Without `types`, the rows leave the types to the call."""
    known, scalar = dict.fromkeys((*MATRICES, *epilogue.arrays), ""), ""
    if types:
        types = complete_types(Schedule(types, epilogue=epilogue))
        known = dict(types.arrays, a=types.a, b=STORAGE if quantization else types.b, out=str(types.out))
        scalar = compute_type(types, epilogue)
    a, b, out = (Matrix(known[name], getattr(layout, name)) for name in MATRICES)
    operands = [
        OperandEntry(x.name, x.kind, known.get(x.name, scalar), x.batched, x.unless_zero)
        for x in epilogue.operands
    ]
    kinds = {extent: kind for kind, extent in OUTPUT_KINDS.items()}
    for line in epilogue.outputs:
        if line.name != "out":  # groups of rows share whatever has A's rows
            is_batched = CUT_AXES[grouped] != "m" or line.extent.kind in ("column", "single")
            operands.append(OperandEntry(line.name, kinds[line.extent], known[line.name], is_batched, ()))
    outputs = tuple(output.name for output in epilogue.outputs)
    scales = tuple(dtype or "fp32" for dtype in types.scales) if types and not quantization else FP32_SCALES
    flags = epilogue.is_gated, block_scaled, grouped
    return Signature(a, b, out, tuple(operands), outputs, *flags, scales, gather, index_dtype, quantization)


def schedule_signature(schedule: Schedule) -> Signature:
    flags = schedule.scaling == "block", schedule.grouped or False
    gather = schedule.gathered, schedule.index_dtype or "int32"
    arguments = schedule.epilogue, schedule.dtype, schedule.layout
    return signature_of(*arguments, *flags, *gather, schedule.quantization)
