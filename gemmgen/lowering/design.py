"""A completed schedule with nothing left optional, which is what lowering works from."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from gemmgen.dtypes import DTYPES
from gemmgen.language.schedule import CUT_AXES, DEFAULT_LOAD_BYTES, Layout, Schedule, Types
from gemmgen.language.tree import Epilogue
from gemmgen.lowering.arithmetic import Arithmetic, choose_arithmetic
from gemmgen.manifest.signature import Signature, signature_of
from gemmgen.quantized.packing import Quantization
from gemmgen.targets import TARGETS, Target

if TYPE_CHECKING:
    from gemmgen.lowering.families import Family

T = TypeVar("T")


@dataclass(frozen=True)
class Design:
    target: Target
    dtype: Types
    layout: Layout
    epilogue: Epilogue
    mma: str
    precision: str
    tile: tuple[int, int, int]
    stages: int
    cluster: tuple[int, int]
    warps: tuple[int, int]
    thread_tile: tuple[int, int] | None  # for simt alone
    warp_specialization: str
    scheduler: str
    raster: int
    split_k: int
    swap_ab: bool
    alignment: str
    max_sms: int | None
    batch_invariant: bool
    backend: str = "cuda"
    scaling: str | None = None  # or "block"
    grouped: bool | str | None = None  # or True, or "k"
    gather: str | None = None  # or "a", or "b"
    index_dtype: str | None = None  # with a gather
    group_size: int | str | None = None  # with a quantized weight
    zero_points: bool | None = None
    load_bytes: tuple[int, int] | None = None  # of A and of B, for the copy loader alone

    @classmethod
    def of(cls, schedule: Schedule) -> "Design":
        assert schedule.arch and schedule.dtype.out, "the schedule must be completed first"
        return cls(TARGETS[schedule.arch], **{name: getattr(schedule, name) for name in SCHEDULE_FIELDS})

    @cached_property
    def family(self) -> "Family":
        from gemmgen.lowering.families import FAMILIES  # which import this module

        return FAMILIES[self.mma]

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return choose_arithmetic(self.family, self.dtype, self.precision, self.epilogue, self.swap_ab)

    @cached_property
    def signature(self) -> Signature:
        flags = bool(self.scaling), self.grouped or False, self.gather, self.index_dtype or "int32"
        return signature_of(self.epilogue, self.dtype, self.layout, *flags, self.quantization)

    @cached_property
    def quantization(self) -> Quantization | None:
        return self.dtype.quantization(self.group_size, self.zero_points)

    @property
    def cuts_rows(self) -> bool:
        """Says whether offsets cut M. Such groups share the outputs, and only the device knows their ends."""
        return CUT_AXES[self.grouped] == "m"

    @property
    def cuts_k(self) -> bool:
        """Says whether offsets cut K. The epilogue sees such groups as a batch."""
        return CUT_AXES[self.grouped] == "k"

    @property
    def gathers(self) -> tuple[bool, bool]:
        """Says whether the MMA's left operand is read through an index, and whether its right is."""
        return self.oriented((self.gather == "a", self.gather == "b"))

    @property
    def output(self) -> str:
        """Gives the type of the first MxN output, whose results the epilogue may hold in registers."""
        return next(iter(self.output_types.values()), self.signature.out.dtype)

    @cached_property
    def output_types(self) -> dict[str, str]:
        """Gives the type of each MxN output by its name, with `out` first. There may be none."""
        return {each.name: each.dtype for each in self.signature.with_role("output") if not each.is_reduced}

    @property
    def subtile_sizes(self) -> list[int]:
        """Lists the sizes of the elements that the epilogue moves subtile by subtile."""
        types = [*self.output_types.values(), *self.matrix_types.values()]
        return [DTYPES[dtype].size for dtype in types] or [2]

    @property
    def halves(self) -> tuple[int, int]:
        """Counts the MMA's rows that make one row of results, and likewise its columns: 2 along a gate."""
        return self.oriented((1, self.signature.halves))

    @property
    def stored_depth(self) -> int:
        """Counts the elements along K that a stage holds."""
        return self.tile[2] * self.arithmetic.planes

    @property
    def has_producer(self) -> bool:
        return self.warp_specialization != "none"

    @property
    def loader(self) -> str:
        """Names a template in templates/cuda/loader."""
        return "tma" if self.family.is_asynchronous or self.has_producer else "copy"

    @property
    def has_cp_async(self) -> bool:
        return "cp_async" in self.target.features

    @property
    def load_widths(self) -> tuple[int, int]:
        """Gives the bytes to which A, and B, must be aligned to be read without a repack."""
        return self.load_bytes or DEFAULT_LOAD_BYTES

    @property
    def loading_warps(self) -> int:
        """Counts the whole warps that run the TMA loader. With 0, one thread does.

        A gather's copies need a warpgroup, and the schedulers of groups need a warp's shuffles.
        """
        return 4 if self.gather else int(bool(self.grouped))

    @cached_property
    def transposed(self) -> tuple[bool, bool]:
        """Says whether the MMA's left operand is transposed within its stage, and whether its right is."""
        return self.family.transposed_in_stage(self)

    @cached_property
    def lanes_share_k(self) -> bool:
        return self.family.lanes_share_k(self)

    @property
    def transposing_warps(self) -> int:
        """Counts the warps that transpose the stages: all of the producer's but the loader's, or none."""
        return 3 * any(self.transposed)

    @property
    def has_dispatcher(self) -> bool:
        """Says whether a spare warp searches the groups of rows, and hands the other warps their tiles.

        Kernels with a gather, block scales, a quantized weight or another MMA search in every warp instead.
        """
        is_plain = not (self.gather or self.scaling or self.quantization)
        return self.cuts_rows and self.has_producer and self.family.is_asynchronous and is_plain

    @property
    def is_staged(self) -> bool:
        """Says whether results pass through shared memory on their way out."""
        return self.family.uses_tensor_cores

    @property
    def stores_by_tma(self) -> bool:
        return self.is_staged and self.loader == "tma"

    @property
    def starts_early(self) -> bool:
        """Decides both that a launch overlaps its neighbours, and that the kernel waits and signals for that.

        Overlapping kernels are resident together, which would take more SMs than `max_sms`.
        """
        return "tma" in self.target.features and self.max_sms is None

    @cached_property
    def matrix_types(self) -> dict[str, str]:
        """Gives the type of each per-element operand that arrives by TMA.

        TMA brings each subtile once, but an epilogue that reduces blocks passes over its operands again.
        """
        operands = (
            self.signature.with_role("operand") if self.stores_by_tma and not self.epilogue.blocks else ()
        )
        return {each.name: each.dtype for each in operands if each.is_matrix}

    @cached_property
    def repack_causes(self) -> tuple[str | None, ...]:
        """Says why A, and why B, is repacked however well it is aligned."""
        transposable = self.oriented((self.family.can_transpose_left(self), False))
        return self.arithmetic.repack_causes(self.layout, CUT_AXES[self.grouped], transposable)

    @property
    def transposes_left(self) -> bool:
        """Says whether the warps carry the left operand to the MMA in registers, to turn it along K."""
        return self.arithmetic.needs_k_major and not self.k_major[0]

    @property
    def k_major(self) -> tuple[bool, bool]:
        """Says whether K is the adjacent axis of the MMA's left operand, and of its right, once repacked."""
        causes = zip(self.layout.along_k, self.repack_causes, strict=True)
        return self.oriented([not self.cuts_k if cause else along_k for along_k, cause in causes])

    @property
    def out_transposed(self) -> bool:
        """Says whether the MMA's consecutive rows are adjacent in the output."""
        return (self.layout.out == "col") != self.swap_ab

    @property
    def mn_major_right(self) -> str:
        """Gives the words that messages use for a right operand that is not stored along K."""
        return "a column-major A" if self.swap_ab else "a row-major B"

    def oriented(self, pair: Sequence[T]) -> tuple[T, T]:
        """Turns a pair for M and N, or for A and B, into one for the MMA's rows and columns, or back."""
        return (pair[1], pair[0]) if self.swap_ab else (pair[0], pair[1])


SCHEDULE_FIELDS = tuple(each.name for each in fields(Design) if each.name != "target")
