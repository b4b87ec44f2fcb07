"""This is the layout of a packed weight. It is the same for every M, every schedule and every chip.

The weight's rows are packed 16 at a time, which is a warp's share of a tensor-core instruction. Each such
strip is one line of bytes, with these parts:

- The codes, in slices of 512 bytes along K. A lane of a warp reads 16 of those bytes with one load, and finds
  in them the codes of its own registers for the next instructions.
- A record for each group: the scales of the 16 rows, and then any zero points. Row r stands beside row r + 8,
  since one thread needs both.
- Any global scales of the 16 rows, in the same order.
"""

from dataclasses import dataclass

from gemmgen.dtypes import DTYPES
from gemmgen.quantized.formats import FORMATS, WeightFormat

LAYOUT_VERSION = 1
STORAGE = "int8"  # the type of the array that holds the bytes
STRIP_ROWS = 16
SLICE_BYTES = 512
LINE_MULTIPLE = 32  # bytes: a sector of the caches
WHOLE_ROWS = "k"  # as a group size


def legal_group_sizes(format: WeightFormat) -> list[int | str]:
    """Lists them as a schedule and a manifest spell them."""
    return [*format.group_sizes, *[WHOLE_ROWS] * format.whole_rows]


@dataclass(frozen=True)
class Quantization:
    """Holds all that a kernel must know of a packed weight, apart from its sizes."""

    format: str
    group_size: int | str  # or WHOLE_ROWS
    scale_dtype: str
    zero_points: bool

    @property
    def weight_format(self) -> WeightFormat:
        return FORMATS[self.format]

    @property
    def slice_depth(self) -> int:
        """A slice of codes covers so much of K."""
        return SLICE_BYTES * 8 // (STRIP_ROWS * self.weight_format.bits)

    @property
    def scale_bytes(self) -> int:
        return STRIP_ROWS * DTYPES[self.scale_dtype].size

    @property
    def record_bytes(self) -> int:
        return self.scale_bytes + STRIP_ROWS * self.zero_points

    @property
    def global_scale_bytes(self) -> int:
        return STRIP_ROWS * DTYPES["fp32"].size * self.weight_format.has_global_scale

    @property
    def bytes_per_weight(self) -> float:
        """This counts the scales too, unless a whole row shares one."""
        shared = self.record_bytes / (STRIP_ROWS * self.group_size) if isinstance(self.group_size, int) else 0
        return self.weight_format.bits / 8 + shared

    def groups(self, k: int) -> int:
        return -(-k // self.group_size) if isinstance(self.group_size, int) else min(k, 1)

    def part_bytes(self, k: int) -> tuple[int, int, int]:
        """Returns the bytes of a line's codes, of its records and of its global scales."""
        slices = -(-k // self.slice_depth)
        return slices * SLICE_BYTES, self.groups(k) * self.record_bytes, self.global_scale_bytes

    def line_bytes(self, k: int) -> int:
        return -(-sum(self.part_bytes(k)) // LINE_MULTIPLE) * LINE_MULTIPLE

    def __str__(self) -> str:
        groups = f"groups of {self.group_size}" if isinstance(self.group_size, int) else "one group a row"
        zeros = " and zero points" * self.zero_points
        return f"{self.format} in {groups}, with {self.scale_dtype} scales{zeros}"
