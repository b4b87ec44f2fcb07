"""The launch description that Python evaluates and the C template prints. It knows no kernel family.

Expressions (see `expressions`) may use these variables:

- `m`, `n`, `k`, `batch`, `sm_count`, and `workspace` (an address aligned to 256 bytes);
- `resident.SYMBOL`: how many clusters of that kernel the device holds at once (blocks, for a cluster of 1);
- for each array X among `a`, `b`, `out` and `operands.NAME`: its address `X`, and in elements `X.ld`
  (between rows of a row-major matrix, columns of a column-major one), `X.step` (along them, or along a
  vector) and `X.batch_stride` (0 shares the array). A per-element operand has the layout of `out`.
  An array that a zero scalar leaves unread (`OperandEntry.unless_zero`) has address 0 and strides 0;
- the same for `a_scales` and `b_scales`, which count as row-major, and for the vector `offsets`, where the
  manifest has them;
- with a gather, the same for the vector `index`, and the size `source_lines`. The gathered matrix has that
  many lines in memory, and `m`, `n` and `k` are the sizes of the product;
- with a quantized weight, `b` is the packed bytes: a column for each strip of 16 of the weight's rows;
- the variant's own `values`, each after its definition.

An address is only ever taken `% 16`, compared with 0, chosen by `if`, or added to an offset. So a launcher
may evaluate a problem once and afterwards patch the addresses alone.

A launcher returns at once if m, n or batch is 0. With reduced outputs it does so only if batch is 0, since a
reduction over nothing still has a result. Otherwise it takes the first variant whose `when` holds,
computes its values, checks its requirements, and makes each launch whose `when` holds, in order.
"""

from dataclasses import dataclass
from typing import Any, Literal

from gemmgen.language import tree
from gemmgen.language.schedule import Expr
from gemmgen.quantized.packing import Quantization

FORMAT = 4  # the newest
OLDEST_CUDA = 12  # of a driver or a compiler

# A workspace opens with this many bytes of counters: cleared once, and left clear by every launch.
COUNTER_BYTES = 16_384
WORKSPACE_ALIGNMENT = 256

# A's rows, and B's blocks of as many columns, have a scale for each so many elements of K.
SCALE_BLOCK = 128
FP32_SCALES = ("fp32", "fp32")

# An entry of `operands` has one of these kinds if it is written, and a `tree.OperandKind` otherwise.
OUTPUT_KINDS = {
    "output": tree.ELEMENTS,
    "row_output": tree.Extent("row"),
    "column_output": tree.Extent("column"),
    "single_output": tree.Extent("single"),
    **{f"block{block}_output": tree.Extent("block", block) for block in tree.BLOCKS},
}

# A block that has more shared memory, static and dynamic together, must opt in to it. Pascal cannot.
PLAIN_SHARED_BYTES = 49_152
# A kernel's coordinates are 32-bit, and its last tile may reach past the matrix.
MAX_SIZE = (1 << 31) - (1 << 16)
MAX_GRID = (2**31 - 1, 65_535, 65_535)

# A launch scalar's dtype, and the type of the parameter that carries it.
SCALAR_TYPES: dict[str, Literal["f32", "f64"]] = {"fp32": "f32", "fp64": "f64"}

# CUtensorMapDataType by `TensorMap.dtype`, less its prefix CU_TENSOR_MAP_DATA_TYPE_.
TENSOR_MAP_TYPES = {
    "fp16": "FLOAT16",
    "bf16": "BFLOAT16",
    "fp32": "FLOAT32",
    "tf32": "TFLOAT32",
    "fp64": "FLOAT64",
    "e4m3": "UINT8",
    "e5m2": "UINT8",
    "int8": "UINT8",
    "int32": "INT32",
}


@dataclass(frozen=True)
class Matrix:
    dtype: str
    layout: str


@dataclass(frozen=True)
class OperandEntry:
    name: str
    kind: str
    dtype: str  # of a scalar: a key of SCALAR_TYPES
    batched: bool
    unless_zero: tuple[str, ...]


@dataclass(frozen=True)
class TensorMap:
    """Arguments of cuTensorMapEncodeTiled, innermost dimension first.

    Element strides are 1, nothing is interleaved and reads out of bounds give zero.
    """

    when: Expr  # if false the kernel does not use the map: pass 128 zero bytes
    dtype: str  # a key of DTYPES, or "tf32": fp32 in memory, rounded as it is loaded
    address: Expr
    sizes: tuple[Expr, ...]  # elements
    strides: tuple[Expr, ...]  # bytes, of every dimension but the first
    box: tuple[Expr, ...]
    swizzle: int  # bytes: 0, 32, 64 or 128
    l2_promotion: int  # bytes: 0, 64, 128 or 256


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Literal["i32", "i64", "pointer", "f32", "f64", "tensor_map"]
    value: Expr | TensorMap  # for f32 and f64: the variable `operands.NAME` of a scalar of that type


@dataclass(frozen=True)
class Launch:
    when: Expr
    module: int  # an index into Manifest.modules
    symbol: str  # unique in the manifest; launches of one symbol agree on block, cluster and shared_bytes
    grid: tuple[Expr, Expr, Expr]  # blocks
    block: tuple[int, int, int]
    cluster: tuple[int, int, int]
    shared_bytes: int  # dynamic
    programmatic: bool  # launch with programmatic stream serialization
    parameters: tuple[Parameter, ...]


@dataclass(frozen=True)
class Value:
    name: str  # a lower-case C identifier
    value: Expr


@dataclass(frozen=True)
class Requirement:
    holds: Expr
    message: str  # why the problem is refused otherwise


@dataclass(frozen=True)
class VariantEntry:
    when: Expr  # over m, n, k and batch; the last variant's is 1
    values: tuple[Value, ...]
    requires: tuple[Requirement, ...]
    workspace: Expr  # bytes, counters included; 0 if none is needed. Never depends on `workspace`
    launches: tuple[Launch, ...]


@dataclass(frozen=True)
class Module:
    cubin: str  # a file name beside the manifest
    sha256: str
    cuda: int = OLDEST_CUDA  # the major version of its compiler, which the driver must support


@dataclass(frozen=True)
class Manifest:
    name: str
    arch: str
    schedule: dict[str, Any]  # completed, in the schedule file's own form
    a: Matrix
    b: Matrix
    out: Matrix
    operands: tuple[OperandEntry, ...]
    modules: tuple[Module, ...]
    variants: tuple[VariantEntry, ...]
    outputs: tuple[str, ...] = ("out",)  # as written. The others than out are operands too
    gated: bool = False  # the outputs have n / 2 columns
    block_scaled: bool = False
    # `batch` then counts the groups. They share the arrays that have an M, or with "k" those that have a K.
    grouped: bool | str = False
    scale_dtypes: tuple[str, ...] = FP32_SCALES  # of a_scales and b_scales. Others need format 2
    gather: str | None = None  # "a" or "b". This, and groups along K, need format 3
    index_dtype: str = "int32"
    quantization: Quantization | None = None  # of b, which is then packed. This needs format 4
    packer: Launch | None = None  # packs such a weight. No product makes this launch
