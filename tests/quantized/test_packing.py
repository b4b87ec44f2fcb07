"""Packing a weight, and unpacking it again."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import gemmgen
from gemmgen.quantized import packed
from gemmgen.quantized.rounding import round_to_nearest
from tests.quantized.helpers import to_numpy
from tests.quantized.test_weights import SCHEMES, moved, normal


@pytest.mark.parametrize(("format", "zero_points"), SCHEMES)
@pytest.mark.parametrize("shape", [(2, 37, 300), (1, 1), (0, 40), (5, 0)])
def test_every_library_packs_alike_and_loses_nothing(like, format, zero_points, shape, monkeypatch):
    original = normal(*shape, dtype=np.float16)
    expected = gemmgen.quantize(original, format, zero_points=zero_points)
    monkeypatch.setattr(packed, "_RUN_ELEMENTS", 1000)
    weight = gemmgen.quantize(moved(like, original), format, zero_points=zero_points)
    assert type(weight.data) is type(like) and weight.shape == shape
    assert to_numpy(weight.data).tobytes() == expected.data.tobytes()
    twin = round_to_nearest(original, format, zero_points=zero_points).dequantize()
    np.testing.assert_array_equal(to_numpy(weight.dequantize()), twin)
    np.testing.assert_array_equal(to_numpy(weight.mT.dequantize()), twin.swapaxes(-1, -2))


@pytest.mark.parametrize(
    ("format", "bits"), [("int4", 4.125), ("int8", 8.125), ("mxfp4", 4.25), ("nvfp4", 4.5)]
)
def test_a_packed_weight_is_hardly_larger_than_its_codes_and_scales(format, bits):
    weight = gemmgen.quantize(np.zeros((192, 576), bfloat16), format)
    assert 1 <= weight.nbytes / (192 * 576 * bits / 8) <= 1.02


def test_the_layout_is_that_of_its_version():
    """A change here needs a new LAYOUT_VERSION, since built kernels read the old one."""
    codes, scales = np.zeros((16, 64), np.uint8), np.arange(32, dtype=np.float16).reshape(16, 2)
    codes[9, 16 + 8 + 2 * 3 + 1] = 5  # lane 1 * 4 + 3, instruction 1, register 3, the second neighbour
    line = gemmgen.pack(codes, "int4", scales, group_size=32).data[0]
    assert np.flatnonzero(words := line[:512].view("<u4")).tolist() == [7 * 4 + 1]
    assert words[7 * 4 + 1] == 5 << 28
    assert line[512:].view(np.float16)[[0, 1, 2, 16, 31]].tolist() == [0, 16, 2, 1, 31]
