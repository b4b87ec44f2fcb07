"""These are the formats of quantized weights, as a table.

A weight is (the value of its code - its group's zero point) x its group's scale x its row's global scale.
A group is a run of consecutive weights along K. Only some formats have zero points or a global scale.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral

from gemmgen.errors import UsageError

FLOAT_SCALES = ("fp16", "bf16", "fp32")


_E4M3_SIZES = [math.ldexp(code % 8 + 8 * (code >= 8), max(code // 8, 1) - 10) for code in range(127)]
E4M3 = tuple(sign * size for sign in (1, -1) for size in (*_E4M3_SIZES, math.nan))
E8M0 = (*(2.0 ** (byte - 127) for byte in range(255)), math.nan)
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
# These quantiles of the normal distribution define NormalFloat, from the QLoRA paper.
NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


def either(choices: Iterable[object]) -> str:
    """Print choices for a message, as in "32, 64 or 128"."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


@dataclass(frozen=True)
class WeightFormat:
    name: str
    values: tuple[float, ...] = field(repr=False)  # by code
    scale_types: tuple[str, ...]  # a uint8 scale holds the byte of the last type listed
    group_sizes: tuple[int, ...]
    default_group_size: int
    whole_rows: bool = False  # K is a legal group size too
    default_zero_point: int = 0  # it is 0 for a format that takes no zero points
    has_global_scale: bool = False
    exponent_bits: int = 0  # of a code that is a small float

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @property
    def is_integer(self) -> bool:
        """Says whether each code's value is the code itself. Only such formats take zero points."""
        return self.default_zero_point != 0

    @property
    def stored_scale_types(self) -> tuple[str, ...]:
        """A packed weight, and a schedule, give the scales one of these types."""
        return tuple(name for name in self.scale_types if name != "uint8")

    @property
    def largest(self) -> float:
        return float(max(value for value in self.values if not math.isnan(value)))

    def check_group_size(self, group_size: object, k: int | None) -> int:
        """Return the group size for rows of K weights, or for any rows. No size asks for the default."""
        if group_size is None:
            return self.default_group_size
        takes_k = self.whole_rows and k is not None
        if isinstance(group_size, Integral) and not isinstance(group_size, bool):
            size = int(group_size)
            if size in self.group_sizes or (takes_k and 0 < size == k):
                return size
        legal = either([*self.group_sizes, f"K ({k})"] if takes_k else self.group_sizes)
        raise UsageError(f"{self.name} takes a group_size of {legal}, not {group_size!r}")


_INTEGER_GROUPS = (32, 64, 128, 256)

FORMATS = {
    row.name: row
    for row in (
        WeightFormat("int4", tuple(range(16)), FLOAT_SCALES, _INTEGER_GROUPS, 128, True, 8),
        WeightFormat("int8", tuple(range(256)), FLOAT_SCALES, _INTEGER_GROUPS, 128, True, 128),
        WeightFormat("e4m3", E4M3, FLOAT_SCALES, (128,), 128, whole_rows=True, exponent_bits=4),
        WeightFormat("mxfp4", E2M1, ("uint8", "e8m0"), (32,), 32, exponent_bits=2),
        WeightFormat("nvfp4", E2M1, ("e4m3",), (16,), 16, has_global_scale=True, exponent_bits=2),
        WeightFormat("nf4", NF4, ("fp32",), (64,), 64),
    )
}


def format_named(name: object) -> WeightFormat:
    if not isinstance(name, str) or name not in FORMATS:
        raise UsageError(f"the format of a quantized weight is {either(FORMATS)}, not {name!r}")
    return FORMATS[name]
