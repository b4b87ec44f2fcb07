"""Element types, as a table."""

from dataclasses import dataclass

FP8 = ("e4m3", "e5m2")
SCALE_TYPES = ("fp32", "fp16", "bf16", "e8m0")  # of block scales
INDEX_SIZES = {"int32": 4, "int64": 8}  # of a gather's index, in bytes. No other array may be int64


@dataclass(frozen=True)
class DType:
    name: str
    size: int  # bytes
    array_name: str  # in NumPy, ml_dtypes, PyTorch and JAX
    precision: int | None  # significant bits, the hidden one included; None for integers
    largest: float
    spellings: tuple[str, ...] = ()

    @property
    def is_integer(self) -> bool:
        return self.precision is None

    @property
    def saturates(self) -> bool:
        """Says whether a store clamps to the finite range. The other types overflow to infinity."""
        return self.is_integer or self.name in FP8


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("fp16", 2, "float16", 11, 65504.0, ("f16", "half")),
        DType("bf16", 2, "bfloat16", 8, 3.3895313892515355e38),
        DType("fp32", 4, "float32", 24, 3.4028234663852886e38, ("f32", "float", "single")),
        DType("fp64", 8, "float64", 53, 1.7976931348623157e308, ("f64", "double")),
        DType("e4m3", 1, "float8_e4m3fn", 4, 448.0, ("fp8", "fp8_e4m3", "float8_e4m3")),
        DType("e5m2", 1, "float8_e5m2", 3, 57344.0, ("fp8_e5m2",)),
        DType("e8m0", 1, "float8_e8m0fnu", 1, 2.0**127, ("ue8m0", "fp8_e8m0")),  # only for block scales
        DType("int8", 1, "int8", None, 127, ("i8", "s8")),
        DType("int32", 4, "int32", None, 2147483647, ("i32", "s32")),
    )
}
_BY_ARRAY_NAME = {dtype.array_name: name for name, dtype in DTYPES.items()}


def dtype_name(array_name: str) -> str:
    """Returns gemmgen's name for an array library's type, or the library's own if gemmgen has none."""
    return _BY_ARRAY_NAME.get(array_name, array_name)


def size_of(dtype: str) -> int:
    """Returns the bytes of an element of any array that a kernel takes."""
    return INDEX_SIZES.get(dtype) or DTYPES[dtype].size
