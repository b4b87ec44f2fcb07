"""The fields of a schedule file, as a table."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gemmgen.dtypes import DTYPES, INDEX_SIZES
from gemmgen.errors import UsageError
from gemmgen.language.epilogue import parse_epilogue
from gemmgen.language.messages import show
from gemmgen.language.names import parse_name
from gemmgen.language.schedule import SCALE_KEYS
from gemmgen.language.values import MAX_SIZE, TRUTHS, Choice, Count, Size, fold, parse_dtype, parse_flag
from gemmgen.quantized.formats import FORMATS
from gemmgen.quantized.packing import WHOLE_ROWS
from gemmgen.targets import TARGETS


@dataclass(frozen=True)
class Parts:
    """Reads a mapping with a value of one form for each of several matrices."""

    keys: tuple[str, ...]
    form: Callable[[object], str]
    expand: Callable[[object], dict[str, object]]  # the mapping that anything else is short for


@dataclass(frozen=True)
class Field:
    name: str
    form: Callable[[object], Any] | Parts | None  # None: a list of partial schedules
    description: str  # one line, which editors show
    spellings: tuple[str, ...] = ()
    varies: bool = False  # says only how the kernel runs, so a variant may set it


def _expand_dtype(value: object) -> dict[str, object]:
    if isinstance(value, list | tuple):
        raise UsageError("needs a type, or a mapping such as {a: bf16, b: bf16, out: fp32}; got a list")
    if (format := WEIGHT_FORMATS.find(value)) and format not in DTYPES:
        raise UsageError(f"{format} is for a weight alone; give A's type too, as in {{a: bf16, b: {format}}}")
    if fold(value) != "tf32":
        value = parse_dtype(value)
    return {"a": value, "b": value}


ORDER = Choice(
    ("row", "col"), {"row_major": "row", "col_major": "col", "column": "col", "column_major": "col"}
)


def _expand_layout(value: object) -> dict[str, object]:
    if re.fullmatch("[nt]{2,3}", fold(value)):
        raise UsageError(
            f"{show(value)} means opposite things to BLAS and to PyTorch users; "
            "say how each matrix is stored, as in {a: row, b: col} for x @ w.T"
        )
    if order := ORDER.find(value):
        return {"a": order, "b": order, "out": order}
    orders = value.split(",") if isinstance(value, str) else value
    if not isinstance(orders, list | tuple) or len(orders) not in (2, 3):
        raise UsageError(f"needs a mapping such as {{a: row, b: col, out: row}}; got {show(value)}")
    return dict(zip(("a", "b", "out"), orders, strict=False))


parse_arch = Choice(
    (*TARGETS, "native"),
    {spelling: arch for arch, target in TARGETS.items() for spelling in target.spellings},
)
parse_precision = Choice(("full", "tf32", "split", "fast"))
_SPECIALIZATION = Choice(
    ("none", "cooperative", "pingpong"),
    {word: "cooperative" if truth else "none" for word, truth in TRUTHS.items()},
)
GROUPINGS = Choice(("true", "false", "k"), {word: str(truth).lower() for word, truth in TRUTHS.items()})


def parse_grouping(value: object) -> bool | str:
    return TRUTHS.get(word := GROUPINGS(value), word)


_SIZES = sorted({size for format in FORMATS.values() for size in format.group_sizes})
GROUP_SIZES = Choice((*map(str, _SIZES), WHOLE_ROWS))
WEIGHT_FORMATS = Choice(tuple(FORMATS))


def parse_group_size(value: object) -> int | str:
    return int(word) if (word := GROUP_SIZES(value)).isdigit() else word


LOAD_WIDTHS = Choice(("16", "8", "4", "2"))
WIDTH_PAIR = Size("ab", 16, (4, 16))


def parse_load_bytes(value: object) -> tuple[int, ...]:
    """Reads a width for A and one for B, or one for both."""
    widths = (value, value) if isinstance(value, int) or LOAD_WIDTHS.find(value) else WIDTH_PAIR(value)
    return tuple(int(LOAD_WIDTHS(width)) for width in widths)


# In the order in which they are written. The limits only keep absurd numbers from later stages.
FIELDS = {
    field.name: field
    for field in (
        Field(
            "name", parse_name, "A C identifier that names the built folder, its files and its C functions."
        ),
        Field("arch", parse_arch, "The chip to build for; native is the GPU present."),
        Field("backend", Choice(("cuda", "cute")), "CUDA C++ through NVRTC, or the CuTe DSL.", varies=True),
        Field(
            "dtype",
            Parts(("a", "b", "acc", "out", *SCALE_KEYS), parse_dtype, _expand_dtype),
            "The type of A and B, or one for each of a, b, acc, out, block scales and the epilogue's arrays.",
        ),
        Field(
            "layout",
            Parts(("a", "b", "out"), ORDER, _expand_layout),
            "Whether each of a (MxK), b (KxN) and out (MxN) is row-major or column-major.",
        ),
        Field(
            "shape",
            Size("mnk", MAX_SIZE, (4096, 4096, 4096)),
            "The M, N and K to choose omitted fields for, and to verify and time at.",
            varies=True,
        ),
        Field(
            "epilogue",
            parse_epilogue,
            "An expression of the product acc, applied before the store; or one for each output.",
        ),
        Field(
            "mma",
            Choice(("wgmma", "mma_sync", "simt"), {"mma.sync": "mma_sync"}),
            "The family of instructions that multiplies.",
            varies=True,
        ),
        Field(
            "precision",
            parse_precision,
            "How fp32 (full, tf32 or split) or FP8 (full or fast) is multiplied.",
        ),
        Field(
            "tile",
            Size("mnk", 4096, (128, 256, 64)),
            "A block's share of the output along M and N, and the depth of K in one stage.",
            ("tile_shape",),
            varies=True,
        ),
        Field(
            "stages",
            Count(1024),
            "How many stages of A and B are held in shared memory.",
            ("num_stages",),
            varies=True,
        ),
        Field(
            "cluster",
            Size("mn", 64, (2, 1), unit_axis="k"),
            "Blocks of a cluster along M and N, which share their loads.",
            ("cluster_shape",),
            varies=True,
        ),
        Field("warps", Size("mn", 64, (8, 1)), "Compute warps of a block along M and N.", varies=True),
        Field(
            "thread_tile",
            Size("mn", 64, (8, 8)),
            "Outputs of one thread along M and N. It implies simt.",
            varies=True,
        ),
        Field(
            "warp_specialization",
            _SPECIALIZATION,
            "Whether a producer loads, for consumers that share each tile or take tiles in turn.",
            varies=True,
        ),
        Field(
            "scheduler",
            Choice(("data_parallel", "persistent", "balanced", "split_k", "stream_k")),
            "How tiles, and slices of K, are dealt to blocks.",
            varies=True,
        ),
        Field(
            "raster",
            Count(65_536),
            "How many rows of tiles are walked together, for reuse in L2.",
            varies=True,
        ),
        Field("split_k", Count(4096), "Slices of K. Above 1 it implies that scheduler.", varies=True),
        Field(
            "swap_ab",
            parse_flag,
            "Compute the transposed product. The other fields still speak of your M and N.",
            varies=True,
        ),
        Field(
            "alignment",
            Choice(("any", "16")),
            "16 promises 16-byte pointers and strides, and the kernel refuses others.",
            varies=True,
        ),
        Field(
            "load_bytes",
            parse_load_bytes,
            "The bytes that a thread loads at once from A and from B. Narrower loads need less alignment.",
            varies=True,
        ),
        Field("max_sms", Count(4096), "The most SMs to occupy.", varies=True),
        Field("batch_invariant", parse_flag, "A row's bits depend neither on M nor on the other rows."),
        Field("scaling", Choice(("none", "block")), "block is block-scaled FP8."),
        Field(
            "grouped",
            parse_grouping,
            "One product for each group of rows, as in a mixture of experts; k cuts K, as for its gradients.",
        ),
        Field("gather", Choice(("none", "a", "b")), "The matrix whose lines are read through an index."),
        Field("index_dtype", Choice(tuple(INDEX_SIZES)), "The type of a gather's index."),
        Field("group_size", parse_group_size, "How many quantized weights along K share a scale; k is all."),
        Field("zero_points", parse_flag, "Whether each group of a quantized weight has its own zero point."),
        Field(
            "variants",
            None,
            "Other ways to run, each with a condition. The first that holds runs, else the base.",
        ),
        Field("format", Count(MAX_SIZE), "The version of the schedule language."),
    )
}
VARYING_FIELDS = tuple(name for name, field in FIELDS.items() if field.varies)
SPELLINGS: Mapping[str, str] = {
    spelling: name for name, field in FIELDS.items() for spelling in (name, *field.spellings)
}
_FOLDED = {fold(spelling): FIELDS[name] for spelling, name in SPELLINGS.items()}


def find_field(key: object) -> Field | None:
    return _FOLDED.get(fold(key))
