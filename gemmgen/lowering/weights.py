"""How a packed weight reaches the tensor cores: its part of a stage, and the registers that decode it."""

import struct
from dataclasses import dataclass

from gemmgen.dtypes import DTYPES
from gemmgen.lowering.design import Design
from gemmgen.lowering.tiling import Tiling, ceil_div, gated_runs
from gemmgen.quantized.packing import SLICE_BYTES, STRIP_ROWS, Quantization

BOX_ALIGNMENT = 128  # bytes, of where TMA writes
MAP_TYPE = "fp64"  # TMA only moves the bytes, and a box holds more of them as wide elements
PREFETCH_BYTES = 65_536  # of each block
PACKING_THREADS = 256
_ROW_LANES = 4  # that hold parts of the same row of a fragment
_GROUP_REGISTERS = 3  # the most that a Decoder holds
# With this, bf16 holds the factors of scales up to 2^27, and the weights and sums down to 2^-94.
_SUBNORMAL_SHRINKAGE = 32
_E4M3_SHRINKAGE = {"bf16": 8, "fp16": 7}  # the least with which the largest scale makes up for E2M1's bias
FRAGMENT_REGISTERS = 4  # that hold the left operand of one MMA


@dataclass(frozen=True)
class WeightTile:
    """A stage holds the codes of each strip of the tile, and after them the records of its groups.

    They come in boxes: one, or with a gate one for each run of gate and of up.
    """

    quantization: Quantization
    strips: int
    run: int  # rows of gate or of up; 0 without a gate
    slices: int  # of each strip, in a K block
    records: int  # likewise
    decoder: str  # a template in templates/cuda/decoder
    shrinkage: int  # the decoder makes the weights smaller by this power of two
    # Most e8m0 scales are under 2, and leave bf16 the room to make up for E2M1's bias too. That saves a
    # multiplication, so wgmma has a second main loop for the K blocks that have no larger scale.
    folds_small_scales: bool

    k_major, is_gathered = True, False
    sharers, strip_rows, packing_threads = 1, STRIP_ROWS, PACKING_THREADS

    @property
    def scales_sums(self) -> bool:
        return bool(self.shrinkage or self.quantization.global_scale_bytes)

    @property
    def converters(self) -> int:
        """Counts the lanes of a row that take turns to convert its scales. That pays for 8-bit floats."""
        return min(self.records, _ROW_LANES) if DTYPES[self.quantization.scale_dtype].size == 1 else 1

    @property
    def box_strips(self) -> int:
        return self.run // STRIP_ROWS or self.strips

    @property
    def boxes(self) -> int:
        return self.strips // self.box_strips

    @property
    def code_line(self) -> int:
        return self.slices * SLICE_BYTES

    @property
    def record_line(self) -> int:
        return self.records * self.quantization.record_bytes

    @property
    def record_box(self) -> int:
        """The boxes of records lie so many bytes apart."""
        return ceil_div(self.box_strips * self.record_line, BOX_ALIGNMENT) * BOX_ALIGNMENT

    @property
    def bytes(self) -> int:
        return self.strips * self.code_line + self.boxes * self.record_box

    @property
    def prefetch_blocks(self) -> int:
        return ceil_div(PREFETCH_BYTES, self.bytes)

    @property
    def registers(self) -> int:
        """A thread holds a K block's codes and records for each of its fragments, and one group decoded."""
        zero_points = self.quantization.zero_points
        record = ceil_div(2 * DTYPES[self.quantization.scale_dtype].size, 4) + zero_points
        return 4 * self.slices + self.records // self.converters * record + _GROUP_REGISTERS

    def table(self, dtype: str, byte: int) -> tuple[int, ...]:
        """Returns one byte of each code's value as a 16-bit float, four to a word."""
        found = bytes(
            _bits(value, dtype) >> 8 * byte & 255 for value in self.quantization.weight_format.values
        )
        return tuple(word for (word,) in struct.iter_unpack("<I", found))


def _bits(value: float, dtype: str) -> int:
    """Rounds to fp16 or bf16, to nearest even."""
    if dtype == "fp16":
        return int.from_bytes(struct.pack("<e", value), "little")
    bits = int.from_bytes(struct.pack("<f", value), "little")
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


def choose_decoder(quantization: Quantization, input_type: str) -> tuple[str, int]:
    """Returns a WeightTile's decoder and shrinkage."""
    format = quantization.weight_format
    if format.is_integer:
        is_fused = input_type == "bf16" and not quantization.zero_points
        return ("subnormal", _SUBNORMAL_SHRINKAGE) if is_fused else ("integer", 0)
    if format.exponent_bits:
        return "float", _E4M3_SHRINKAGE[input_type] if quantization.scale_dtype == "e4m3" else 0
    return "table", 0


def weight_tile(design: Design, tiling: Tiling) -> WeightTile:
    quantization, depth = design.quantization, design.tile[2]
    assert quantization
    size = quantization.group_size
    records = ceil_div(depth, size) if isinstance(size, int) else 1
    run = gated_runs(design, tiling)[0]
    strips, slices = tiling.rows // STRIP_ROWS, depth // quantization.slice_depth
    decoder, shrinkage = choose_decoder(quantization, design.dtype.a)
    folds = (quantization.scale_dtype, design.dtype.a) == ("e8m0", "bf16") and design.family.is_asynchronous
    return WeightTile(quantization, strips, run, slices, records, decoder, shrinkage, folds)
