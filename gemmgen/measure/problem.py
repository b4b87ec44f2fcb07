"""What is measured, and what comes of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gemmgen.dtypes import size_of
from gemmgen.errors import Error, UsageError
from gemmgen.language.numerics import complete_types, compute_type
from gemmgen.language.schedule import DEFAULT_SHAPE, Layout, Schedule, Types
from gemmgen.language.tree import Epilogue
from gemmgen.manifest.signature import SOURCE_LINES, Signature, signature_of
from gemmgen.quantized.packing import Quantization
from gemmgen.toolchain.artifact import Artifact

BaselineKind = Literal["product", "fused", "plain"]  # "plain" leaves out an epilogue or any scales


def describe_size(
    shape: tuple[int, int, int],
    batch: int,
    groups: int | None,
    cut: str | None = None,
    gather: str | None = None,
) -> str:
    sides = (f"{batch} of " if batch > 1 else "") + "x".join(map(str, shape))
    sides += f" in {groups} group{'s' * (groups > 1)}{' along K' * (cut == 'k')}" if groups else ""
    return f"{sides}, {gather} gathered" if gather else sides


@dataclass(frozen=True)
class Problem:
    shape: tuple[int, int, int]
    dtype: Types  # completed
    layout: Layout = field(default_factory=Layout)
    epilogue: Epilogue = field(default_factory=Epilogue)
    batch: int = 1
    name: str = ""
    suite: str = ""
    precision: str = "full"
    is_block_scaled: bool = False
    groups: int | None = None  # then M, or K, counts them all together, and there is no batch
    cuts_k: bool = False
    gather: str | None = None  # "a" or "b", which has as many lines in memory as in the product
    index_dtype: str = "int32"
    quantization: Quantization | None = None  # of B

    @classmethod
    def of(cls, schedule: Schedule, batch: int = 1, name: str = "", suite: str = "") -> "Problem":
        """As in completion, the batch of a grouped schedule is its number of groups."""
        return cls(
            schedule.shape or DEFAULT_SHAPE,
            complete_types(schedule),
            schedule.layout,
            schedule.epilogue,
            1 if schedule.grouped else batch,
            name,
            suite,
            schedule.precision or "full",
            schedule.scaling == "block",
            batch if schedule.grouped else None,
            schedule.cut == "k",
            schedule.gathered,
            schedule.index_dtype or "int32",
            schedule.quantization,
        )

    @property
    def size(self) -> str:
        return describe_size(self.shape, self.batch, self.groups, self.signature.cut, self.gather)

    @property
    def signature(self) -> Signature:
        flags = self.is_block_scaled, "k" if self.cuts_k else bool(self.groups), self.gather, self.index_dtype
        return signature_of(self.epilogue, self.dtype, self.layout, *flags, self.quantization)

    @property
    def sizes(self) -> dict[str, int]:
        sizes = dict(zip("mnk", self.shape, strict=True), batch=self.matrices)
        return sizes | ({SOURCE_LINES: sizes[axis]} if (axis := self.signature.gathered_axis) else {})

    @property
    def cuts_rows(self) -> bool:
        return bool(self.groups) and not self.cuts_k

    @property
    def results(self) -> int:
        """An MxN output has so many matrices."""
        return 1 if self.cuts_rows else self.matrices

    @property
    def matrices(self) -> int:
        """Counts the batch or the groups. Completion, variants and saved tunings call both the batch."""
        return self.groups or self.batch

    @property
    def width(self) -> int:
        """The outputs have so many columns."""
        return self.shape[1] // self.signature.halves

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.signature.outputs

    @property
    def decoded(self) -> "Problem":
        """In this problem, a quantized weight has A's type."""
        if not self.quantization:
            return self
        return replace(
            self, dtype=replace(self.dtype, b=self.dtype.a, scales=(None, None)), quantization=None
        )

    @property
    def product(self) -> "Problem":
        """This problem has as many multiplications, and nothing else."""
        return replace(
            self.decoded, epilogue=Epilogue(), is_block_scaled=False, groups=None, cuts_k=False, gather=None
        )

    @property
    def out_dtype(self) -> str:
        return self.dtype.out or self.dtype.a

    @property
    def compute(self) -> str:
        return compute_type(self.dtype, self.epilogue)

    @property
    def arithmetic(self) -> str:
        """Names the inputs' types and how they are multiplied, such as "e4m3/e5m2 fast"."""
        if self.precision == "tf32":
            return "tf32"
        words = ["/".join(dict.fromkeys((self.dtype.a, self.dtype.b)))]
        words += [self.precision] * (self.precision != "full") + ["acc=fp16"] * (self.dtype.acc == "fp16")
        return " ".join(words + ["block-scaled"] * self.is_block_scaled)

    @property
    def flops(self) -> int:
        m, n, k = self.shape
        return 2 * self.batch * m * n * k

    @property
    def arrays(self) -> dict[str, "MatrixStack"]:
        """The inputs come first. Scales lie in the order that a checkpoint and cuBLAS have them."""
        sizes, specs = self.sizes, self.signature.arrays
        arrays = {}
        for spec in map(specs.__getitem__, (*(x for x in specs if x not in self.outputs), *self.outputs)):
            batch, layout = self.matrices if spec.batched else 1, "col" if spec.scaled else spec.layout
            arrays[spec.name] = MatrixStack(spec.dtype, batch, *spec.sized(sizes), layout)
        return arrays

    @property
    def bytes(self) -> int:
        """The least memory traffic is every array once, but nothing of a group that has no row."""
        total = 0
        for name, array in self.arrays.items():
            if self.cuts_rows:  # a row is read for its own group alone
                most = 1 if "m" in self.signature.arrays[name].extents else self.shape[0]
                array = replace(array, batch=min(array.batch, most))
            total += array.bytes
        return total


@dataclass(frozen=True)
class MatrixStack:
    """Describes a batch of matrices. A vector is a matrix of one line."""

    dtype: str
    batch: int
    rows: int
    columns: int
    layout: str

    @property
    def lines(self) -> int:
        return self.rows if self.layout == "row" else self.columns

    @property
    def length(self) -> int:
        return self.columns if self.layout == "row" else self.rows

    @property
    def itemsize(self) -> int:
        return size_of(self.dtype)

    @property
    def bytes(self) -> int:
        return self.batch * self.rows * self.columns * self.itemsize


@dataclass(frozen=True)
class Candidate:
    label: str
    artifact: Artifact | None = None  # None stands for `gemmgen.matmul`


@dataclass(frozen=True)
class Options:
    timed: bool = True  # False verifies and no more
    seed: int = 0
    seconds: float = 0.6  # of a problem's final race
    sustained: bool = False
    interleave: bool = False  # an ordinary small kernel follows every launch, on both sides
    cublas: bool = True
    numpy: bool = False  # time the CPU's BLAS too
    device: int | None = None  # None: the current one


@dataclass(frozen=True)
class Check:
    """Records how one launch's output compares with the reference."""

    name: str
    failure: str  # what is wrong and where; empty if nothing is
    absolute_error: float  # the largest
    relative_error: float  # the largest error over the largest exact value
    worst_error: float  # of the element that comes nearest to its bound, or passes it farthest
    worst_bound: float


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median, for one call
    spread: float  # the interquartile range over the median
    samples: int


def noise_of(*timings: Timing) -> float:
    """Returns three standard errors of a ratio of these medians, as a share of it.

    For normal samples, a median's standard error is 0.93 of their interquartile range over root n.
    """
    return 3 * 0.93 * math.hypot(*(timing.spread / math.sqrt(timing.samples) for timing in timings))


@dataclass(frozen=True)
class Baseline:
    best: Timing
    first: Timing  # the heuristic's first pick
    kind: BaselineKind


@dataclass(frozen=True)
class CpuBaseline:
    seconds: float  # for the whole problem
    dtype: str
    timed: str  # the size that ran: the problem's own, or a part whose time was scaled up


@dataclass(frozen=True)
class Row:
    problem: Problem
    label: str
    status: Literal["ok", "wrong", "failed", "refused"]
    message: str = ""  # why it is not ok, or has no baseline
    schedule: Mapping[str, Any] | None = None  # completed, in the file's form
    checks: tuple[Check, ...] = ()
    timing: Timing | None = None
    baseline: Baseline | None = None
    limit_seconds: float | None = None
    input_sets: int | None = None
    clock_mhz: float | None = None  # of the SMs, right after the race
    cpu: CpuBaseline | None = None

    @classmethod
    def of_error(cls, problem: Problem, label: str, error: Exception) -> "Row":
        message = str(error) if isinstance(error, Error) else f"internal error: {error!r}"
        return cls(problem, label, "refused" if isinstance(error, UsageError) else "failed", message)

    @property
    def ratio(self) -> float | None:
        return self.baseline.best.seconds / self.timing.seconds if self.baseline and self.timing else None

    @property
    def first_ratio(self) -> float | None:
        return self.baseline.first.seconds / self.timing.seconds if self.baseline and self.timing else None
