"""A schedule as a frozen value. A field that the user left out is None until completion fills it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce

from gemmgen.dtypes import DTYPES
from gemmgen.errors import Fault
from gemmgen.language.tree import Epilogue
from gemmgen.quantized.formats import FORMATS
from gemmgen.quantized.packing import Quantization

FORMAT = 1
SCALE_KEYS = ("a.scales", "b.scales")  # in dtype. They are not identifiers, so they name no operand
QUANTIZED_INPUTS = ("bf16", "fp16")  # the types of A that a quantized weight is decoded to
DEFAULT_SHAPE = (4096, 4096, 4096)
DEFAULT_LOAD_BYTES = (16, 16)
CUT_AXES: dict[bool | str | None, str | None] = {None: None, False: None, True: "m", "k": "k"}  # by `grouped`

# An integer expression in the manifest's form: a number, a variable, or (operator, *arguments).
Expr = int | str | tuple["Expr", ...]


def fold(name: str, *terms: Expr) -> Expr:
    """Applies a binary operator to any number of terms, from the left."""
    return reduce(lambda left, right: (name, left, right), terms)


@dataclass(frozen=True)
class Types:
    """Each is a key of DTYPES. In the options of a call, `a` and `b` may be empty: the arrays supply them."""

    a: str = ""
    b: str = ""
    acc: str | None = None
    out: str | None = None
    arrays: tuple[tuple[str, str], ...] = ()  # (epilogue array, type), sorted by name
    scales: tuple[str | None, str | None] = (None, None)  # of A's and B's block scales; None is fp32

    @property
    def is_quantized(self) -> bool:
        """Says whether `b` is the format of a quantized weight. Beside a 16-bit A, int8 and e4m3 are too."""
        return self.b in FORMATS and (self.a in QUANTIZED_INPUTS or self.b not in DTYPES)

    def quantization(self, group_size: int | str | None, zero_points: bool | None) -> Quantization | None:
        """Describes a quantized B, with defaults for what is left out. Scales have A's type if they may."""
        if not self.is_quantized:
            return None
        format = FORMATS[self.b]
        usual = self.a if self.a in format.scale_types else format.scale_types[-1]
        size = group_size or format.default_group_size
        return Quantization(self.b, size, self.scales[1] or usual, bool(zero_points))


@dataclass(frozen=True)
class Layout:
    """Each is "row" or "col". A is MxK, B is KxN and out is MxN."""

    a: str = "row"
    b: str = "col"
    out: str = "row"

    @property
    def along_k(self) -> tuple[bool, bool]:
        """Says whether A's adjacent elements run along K, and whether B's do."""
        return self.a == "row", self.b == "col"

    def line_axis(self, matrix: str) -> str:
        """Names the size that counts the lines of "a" or "b", which are what a gather chooses among."""
        return {"a": "mk", "b": "kn"}[matrix][getattr(self, matrix) == "col"]


@dataclass(frozen=True)
class Origin:
    """Records where a schedule was written, for error messages."""

    file: str | None = None
    lines: Mapping[str, int] = field(default_factory=dict)  # by field name

    def fault(self, name: str, message: str) -> Fault:
        return Fault(name, message, self.file, self.lines.get(name))


@dataclass(frozen=True)
class Variant:
    """A variant runs in place of the base when a condition on m, n, k and batch holds."""

    when: str  # canonical text
    condition: Expr
    schedule: "Schedule"  # the base's given fields with the variant's laid over them; has no variants


@dataclass(frozen=True)
class Schedule:
    dtype: Types
    name: str = "gemm"
    arch: str | None = None  # a key of TARGETS, or "native"
    backend: str | None = None
    layout: Layout = field(default_factory=Layout)
    shape: tuple[int, int, int] | None = None
    epilogue: Epilogue = field(default_factory=Epilogue)
    mma: str | None = None
    precision: str | None = None
    tile: tuple[int, int, int] | None = None
    stages: int | None = None
    cluster: tuple[int, int] | None = None
    warps: tuple[int, int] | None = None
    thread_tile: tuple[int, int] | None = None
    warp_specialization: str | None = None
    scheduler: str | None = None
    raster: int | None = None
    split_k: int | None = None
    swap_ab: bool | None = None
    alignment: str | None = None  # "any" or "16"
    load_bytes: tuple[int, int] | None = None  # of A and of B. Even once completed, None means 16
    max_sms: int | None = None
    batch_invariant: bool | None = None
    scaling: str | None = None
    grouped: bool | str | None = None  # a key of CUT_AXES
    gather: str | None = None  # "a", "b" or "none"
    index_dtype: str | None = None  # of a gather
    group_size: int | str | None = None  # of a quantized weight
    zero_points: bool | None = None
    variants: tuple[Variant, ...] = ()
    origin: Origin = field(default_factory=Origin, compare=False, repr=False)

    @property
    def cut(self) -> str | None:
        """Names the size that the offsets of groups cut, if there are any."""
        return CUT_AXES[self.grouped]

    @property
    def quantization(self) -> Quantization | None:
        return self.dtype.quantization(self.group_size, self.zero_points)

    @property
    def gathered(self) -> str | None:
        """Names the matrix that is read through an index, if one is."""
        return None if self.gather == "none" else self.gather

    @property
    def picks_along_k(self) -> bool:
        """Says whether offsets or an index choose elements of K, each of which must then be a line."""
        return self.cut == "k" or bool(self.gathered and self.layout.line_axis(self.gathered) == "k")
