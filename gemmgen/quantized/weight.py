"""A plain weight is a quantized weight as ordinary arrays, with one code in each byte."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from gemmgen.errors import UsageError
from gemmgen.quantized.arrays import BYTE_FLOATS, Array, NumPyArrays, Shape, arrays_of, row_slices, type_of
from gemmgen.quantized.formats import E4M3, E8M0, FLOAT_SCALES, WeightFormat, either, format_named

FLOATS = (*FLOAT_SCALES, "fp64")


@dataclass(frozen=True, eq=False)
class PlainWeight:
    """Make one with `plain_weight`, which checks it. Its arrays may have any strides."""

    format: WeightFormat
    group_size: int  # the last group of a row may be shorter
    codes: Array  # uint8, [N, K] or [experts, N, K]
    scales: Array  # [..., N, groups]
    zero_points: Array | None  # uint8, shaped as the scales; None stands for the format's default
    global_scale: Array | None  # fp32, [..., N]; it is present exactly when the format has one

    @property
    def shape(self) -> Shape:
        return tuple(self.codes.shape)

    def dequantize(self, dtype: str = "fp32") -> Array:
        """Return the weights, in the codes' library. They are computed in fp32, and then rounded."""
        if dtype not in FLOATS:
            raise UsageError(f"a weight dequantizes to {either(FLOATS)}, not {dtype!r}")
        arrays = arrays_of({"codes": self.codes})
        with arrays.computing():
            result = arrays.zeros(self.shape, dtype)
            for rows in row_slices(self.shape):
                result[rows] = arrays.cast(self._dequantize_rows(arrays, rows), dtype)
        return result

    def _dequantize_rows(self, arrays: NumPyArrays, rows: tuple[int | slice, ...]) -> Array:
        def for_each_weight(of_groups: Array) -> Array:
            return arrays.repeat(of_groups, self.group_size, -1)[:, : self.shape[-1]]

        values = arrays.look_up(self.format.values, self.codes[rows])
        if self.zero_points is None:
            values -= self.format.default_zero_point
        else:
            values -= for_each_weight(arrays.cast(self.zero_points[rows], "fp32"))
        values *= for_each_weight(scale_values(arrays, self.scales[rows], self.format.scale_types[-1]))
        if self.global_scale is not None:
            values *= self.global_scale[rows][:, None]
        return values


def scale_values(arrays: NumPyArrays, scales: Array, byte_type: str) -> Array:
    """Return scales as fp32. Those of one byte are read as `byte_type`, which is e4m3 or e8m0."""
    if type_of(scales) in FLOAT_SCALES:
        return arrays.cast(scales, "fp32")
    return arrays.look_up({"e4m3": E4M3, "e8m0": E8M0}[byte_type], arrays.view(scales, "uint8"))


def group_count(k: int, group_size: int) -> int:
    return -(-k // group_size)


def check_type(name: str, array: Array, types: Sequence[str]) -> None:
    if type_of(array) not in types:
        raise UsageError(f"{name} must be {either(types)}, not {type_of(array)}")


def check_axes(name: str, array: Array) -> None:
    if array.ndim not in (2, 3):
        raise UsageError(f"{name} must be [N, K] or [experts, N, K], not {list(array.shape)}")


def check_takes_zero_points(format: WeightFormat) -> None:
    if not format.is_integer:
        raise UsageError(f"{format.name} has no zero_points; only the integer formats do")


def _check_range(name: str, codes: Array, format: WeightFormat) -> None:
    limit = len(format.values) - 1
    if limit < 255 and math.prod(codes.shape) and (largest := int(codes.max())) > limit:
        raise UsageError(
            f"{name} holds {largest}, but {format.name} has only 0 to {limit}; "
            "pass one unsigned code in each byte"
        )


def _for_each_row(arrays: NumPyArrays, global_scale: Array, rows: Shape) -> Array:
    check_type("global_scale", global_scale, FLOATS)
    given = tuple(global_scale.shape)
    pairs = zip(reversed(given), reversed(rows), strict=False)
    if len(given) > len(rows) or any(extent not in (1, wanted) for extent, wanted in pairs):
        shapes = [[rows[-1]], [rows[0], 1], list(rows)] if len(rows) > 1 else [list(rows)]
        raise UsageError(f"global_scale must be {either(['a number', *shapes])}, not {list(given)}")
    scales = arrays.zeros(rows, "fp32") + arrays.cast(global_scale, "fp32")
    if not arrays.module.isfinite(scales).all():
        raise UsageError("global_scale must be finite in fp32, but it holds an infinity or NaN")
    return scales


def plain_weight(
    codes: Array,
    format: str,
    scales: Array,
    *,
    group_size: int | None = None,
    zero_points: Array | None = None,
    global_scale: Array | float | None = None,
) -> PlainWeight:
    """Check a weight's arrays, and hold them without a copy. A scale may be NaN, as e8m0's 255 is."""
    row = format_named(format)
    if zero_points is not None:
        check_takes_zero_points(row)
    if global_scale is not None and not row.has_global_scale:
        raise UsageError(f"{row.name} has no global_scale; multiply it into the scales")
    of_groups = {"scales": scales} | ({} if zero_points is None else {"zero_points": zero_points})
    arrays = arrays_of({"codes": codes, **of_groups})

    check_type("codes", codes, ["uint8"])
    check_axes("codes", codes)
    *rows, k = codes.shape
    size = row.check_group_size(group_size, k)
    types = row.scale_types
    if not arrays.has_byte_floats and types[0] in BYTE_FLOATS:
        types = (*types, "uint8")
    check_type(f"the scales of {row.name}", scales, types)
    for name, array in of_groups.items():
        if list(array.shape) != (shape := [*rows, group_count(k, size)]):
            raise UsageError(
                f"{name} must be {shape} for codes of {list(codes.shape)} in groups of {size}, "
                f"not {list(array.shape)}"
            )
    with arrays.computing():
        _check_range("codes", codes, row)
        if zero_points is not None:
            check_type("zero_points", zero_points, ["uint8"])
            _check_range("zero_points", zero_points, row)
        if row.has_global_scale:
            if global_scale is None or isinstance(global_scale, Real):
                global_scale = arrays.constant(1.0 if global_scale is None else float(global_scale), "fp64")
            arrays_of({"codes": codes, "global_scale": global_scale})
            global_scale = _for_each_row(arrays, global_scale, tuple(rows))
    return PlainWeight(row, size, codes, scales, zero_points, global_scale)
