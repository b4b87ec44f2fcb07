"""How a matrix of the problem reaches a loader: as it is where it can, or else through a repacked copy."""

from dataclasses import dataclass, replace

from gemmgen.dtypes import DTYPES
from gemmgen.language.schedule import Expr, fold
from gemmgen.lowering.arithmetic import MMA_BYTES, SPLIT_TERMS
from gemmgen.lowering.design import Design
from gemmgen.lowering.tiling import CHUNK
from gemmgen.manifest.expressions import divisible, product, round_up
from gemmgen.manifest.format import WORKSPACE_ALIGNMENT, Requirement, TensorMap, Value
from gemmgen.manifest.signature import SOURCE_LINES, ArgumentSpec

CACHE_LINE = 128
MAX_STRIDE = 1 << 40  # bytes
SPLIT_RUN = MMA_BYTES // DTYPES["bf16"].size  # each term takes its turn for one MMA
_FLIPPED = {"ld": "step", "step": "ld"}


@dataclass(frozen=True)
class KernelMatrix:
    """Describes a matrix as `lines` lines of `length` adjacent elements."""

    variable: str  # in the manifest
    key: str  # opens the names of its values
    label: str  # in messages
    dtype: str
    length: str
    lines: str
    used: Expr
    is_batched: bool  # False: its batch stride is ignored
    may_be_copied: bool  # into the workspace, where it is not aligned
    is_flipped: bool = False  # the lines run across those of its layout
    is_split: bool = False  # its copy holds three bf16 terms of each element
    offset: Expr = 0  # bytes from the variable's address to its first element
    alignment: int = CHUNK  # bytes, of the address and strides with which it is used in place

    @property
    def start(self) -> Expr:
        return ("+", self.variable, self.offset) if self.offset else self.variable

    @property
    def size(self) -> int:
        """Gives the bytes of an element as the loader reads it."""
        return DTYPES["bf16" if self.is_split else self.dtype].size

    @property
    def stored_length(self) -> Expr:
        return ("*", round_up(self.length, SPLIT_RUN), SPLIT_TERMS) if self.is_split else self.length

    def flipped(self) -> "KernelMatrix":
        return replace(self, length=self.lines, lines=self.length, is_flipped=True)

    def given(self, part: str) -> str:
        return f"{self.variable}.{_FLIPPED.get(part, part) if self.is_flipped else part}"

    def value(self, part: str) -> str:
        return f"{self.key}_{part}"

    def _takes_stride(self, stride: str) -> Expr:
        in_range = ("and", (">", stride, 0), ("<", stride, MAX_STRIDE // self.size))
        return ("and", in_range, divisible(stride, self.alignment // self.size))

    def values(self) -> list[Value]:
        """A stride along which there is only one element does not count."""
        takes = fold(
            "and",
            divisible(self.start, self.alignment),
            ("or", ("==", self.given("step"), 1), ("==", self.length, 1)),
            ("or", ("==", self.lines, 1), self._takes_stride(self.given("ld"))),
            ("or", ("not", self.value("batched")), self._takes_stride(self.given("batch_stride"))),
        )
        # Long lines start on cache lines.
        length = self.stored_length
        long = (">=", length, 4 * CACHE_LINE // self.size)
        pitch = ("if", long, *(round_up(length, unit // self.size) for unit in (CACHE_LINE, CHUNK)))
        varies = ("and", (">", "batch", 1), ("!=", self.given("batch_stride"), 0))
        return [
            Value(self.value("batched"), varies if self.is_batched else 0),
            Value(self.value("batches"), ("if", self.value("batched"), "batch", 1)),
            Value(self.value("aligned"), 0 if self.is_split else takes),
            Value(self.value("pitch"), pitch),
        ]

    def promised_alignment(self) -> Requirement:
        message = (
            f"this kernel was built with alignment: 16, so {self.label} needs adjacent elements, and an"
            " address and positive strides that are multiples of 16 bytes"
        )
        return Requirement(("or", ("not", self.used), self.value("aligned")), message)

    def near_lines(self) -> Requirement:
        """A gather multiplies each index by a stride of 32 bits."""
        message = f"{self.label} is gathered, so its lines must be less than 2 GiB apart"
        return Requirement(("or", ("not", self.used), ("<", self.strides()[0], 1 << 31)), message)

    @property
    def copy_address(self) -> Expr:
        return ("+", "workspace", self.value("offset"))

    def _given_or_copied(self, given: Expr, copied: Expr) -> Expr:
        return ("if", self.value("aligned"), given, copied) if self.may_be_copied else given

    @property
    def address(self) -> Expr:
        return self._given_or_copied(self.start, self.copy_address)

    def strides(self, is_nested: bool = False) -> tuple[Expr, Expr]:
        """Returns the bytes between lines and between matrices. Where there is only one, the stride is 0.

        The driver documents a tensor map's stride as spanning the dimensions within it, so with `is_nested`
        an unused stride does that. It is not enforced, and a caller's own strides pass unchanged.
        """
        pitch = self.value("pitch")
        between_lines = self._given_or_copied(self.given("ld"), pitch)
        ld = ("if", (">", self.lines, 1), between_lines, pitch if is_nested else 0)
        spanned = ("*", ld, ("min", self.lines, ("/", MAX_STRIDE // self.size - 1, ld))) if is_nested else 0
        batch_stride = self._given_or_copied(self.given("batch_stride"), ("*", pitch, self.lines))
        return ("*", ld, self.size), ("*", ("if", self.value("batched"), batch_stride, spanned), self.size)

    def tensor_map(self, box: tuple[int, int], when: Expr, l2_promotion: int) -> TensorMap:
        line_bytes = box[0] * self.size
        return TensorMap(
            when=when,
            dtype="bf16" if self.is_split else self.dtype,
            address=self.address,
            sizes=(self.stored_length, self.lines, self.value("batches")),
            strides=self.strides(is_nested=True),
            box=(*box, 1),
            swizzle=line_bytes if line_bytes > CHUNK else 0,
            l2_promotion=l2_promotion,
        )

    def copy_bytes(self) -> Expr:
        elements = product(self.value("pitch"), self.lines, self.value("batches"))
        needed = ("and", self.used, ("not", self.value("aligned")))
        return ("if", needed, round_up(("*", elements, self.size), WORKSPACE_ALIGNMENT), 0)


def out_width(design: Design) -> str:
    """Names the variable that counts the outputs' columns."""
    return "half_n" if design.signature.gated else "n"


def result_sizes(design: Design) -> tuple[str, str]:
    """Names the variables that count the results along the MMA's rows, and along its columns."""
    return design.oriented(("m", out_width(design)))


def _matrix(design: Design, spec: ArgumentSpec, key: str, used: Expr) -> KernelMatrix:
    """A loader or a store sees one half of a gated product's columns at a time."""
    lines, length = (x if x in ("m", "k", SOURCE_LINES) else out_width(design) for x in spec.lines_and_length)
    is_batched = spec.batched or spec.role == "operand"  # whose batch stride is 0 if it is shared
    copied = design.alignment == "any" and spec.role != "output"
    return KernelMatrix(spec.variable, key, spec.label, spec.dtype, length, lines, used, is_batched, copied)


def factor_arrays(design: Design) -> list[KernelMatrix]:
    """Lists A and B. A gated B is two arrays, each aligned or repacked by itself: gate, and then up.

    A packed weight is no matrix of elements, and is left out.
    """
    arrays, factors = [], design.signature.with_role("factor")
    for spec, cause, k_major, width in zip(
        factors, design.repack_causes, design.oriented(design.k_major), design.load_widths, strict=True
    ):
        if spec.name == "b" and design.quantization:
            continue
        array = _matrix(design, spec, spec.name, (">", "k", 0))
        array = replace(array, is_split=cause == "split", alignment=width)
        arrays.append(array.flipped() if cause and (array.length == "k") != k_major else array)
    if design.signature.gated and not design.quantization:
        b, stride = arrays[1], "b.ld" if design.layout.b == "col" else "b.step"
        offset = product(out_width(design), stride, DTYPES[b.dtype].size)
        arrays.append(replace(b, key="up", label="the second half of b", offset=offset))
    return arrays


def operand_arrays(design: Design) -> list[KernelMatrix]:
    """Lists the per-element operands that come by TMA."""
    specs = enumerate(design.signature.arrays[name] for name in design.matrix_types)
    return [_matrix(design, spec, f"operand{index}", ("!=", spec.variable, 0)) for index, spec in specs]


def input_arrays(design: Design) -> list[KernelMatrix]:
    """Lists all that the loaders read."""
    return [*factor_arrays(design), *operand_arrays(design)]


def output_arrays(design: Design) -> list[KernelMatrix]:
    """Lists the MxN outputs, with out first."""
    specs = enumerate(design.signature.arrays[name] for name in design.output_types)
    return [
        _matrix(design, spec, "out" if spec.name == "out" else f"output{index}", 1) for index, spec in specs
    ]
