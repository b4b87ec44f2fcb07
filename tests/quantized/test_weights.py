"""These test the formats, plain weights, and rounding to nearest."""

import ml_dtypes
import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu
from numpy.testing import assert_array_equal

from gemmgen.errors import UsageError
from gemmgen.quantized import arrays
from gemmgen.quantized.arrays import arrays_of, type_of
from gemmgen.quantized.formats import FORMATS
from gemmgen.quantized.rounding import round_to_nearest
from gemmgen.quantized.weight import plain_weight
from tests.quantized.helpers import to_numpy

SCHEMES = [*((name, False) for name in FORMATS), ("int4", True), ("int8", True)]


def moved(like, array):
    return arrays_of({"like": like}).from_numpy(array)


def normal(*shape, dtype=np.float32):
    return (np.random.default_rng(0).standard_normal(shape) / 16).astype(dtype)


def for_each_weight(weight, of_groups):
    return np.repeat(np.asarray(of_groups, np.float64), weight.group_size, -1)[..., : weight.shape[-1]]


def steps_of(weight):
    """Return what each code's value is multiplied by."""
    scales = weight.scales.view(float8_e8m0fnu) if weight.format.name == "mxfp4" else weight.scales
    overall = 1 if weight.global_scale is None else weight.global_scale[..., None]
    return for_each_weight(weight, scales) * overall


def test_e2m1_has_the_values_of_ml_dtypes():
    expected = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    assert np.array(FORMATS["mxfp4"].values, np.float32).tobytes() == expected.tobytes()
    assert {name: row.bits for name, row in FORMATS.items() if row.bits != 4} == {"int8": 8, "e4m3": 8}


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_integers_with_experts_and_a_short_last_group_are_exact(like, format, monkeypatch):
    monkeypatch.setattr(arrays, "_SLICE_ELEMENTS", 1000)  # three slices for each expert
    random, limit = np.random.default_rng(0), 1 << FORMATS[format].bits
    codes, zeros = (random.integers(0, limit, (2, 7, k), np.uint8) for k in (300, 3))
    scales = random.integers(-3, 4, (2, 7, 3)).astype(np.float16)
    for given, subtracted in ((moved(like, zeros), zeros), (None, np.full(zeros.shape, limit // 2))):
        weight = plain_weight(moved(like, codes), format, moved(like, scales), zero_points=given)
        expected = (codes - for_each_weight(weight, subtracted)) * for_each_weight(weight, scales)
        assert type(weight.dequantize()) is type(like) and weight.shape == (2, 7, 300)
        assert_array_equal(to_numpy(weight.dequantize()), expected)


def test_the_ends_of_e8m0():
    ones, scales = np.full((3, 32), 2, np.uint8), np.array([[0], [254], [255]], np.uint8)
    for given in (scales, scales.view(float8_e8m0fnu)):
        assert_array_equal(
            plain_weight(ones, "mxfp4", given).dequantize()[:, 0], [2.0**-127, 2.0**127, np.nan]
        )


@pytest.mark.parametrize(
    "given",
    [None, 3, np.float32(0.5), np.array(2.0), np.arange(3.0), np.ones((2, 1)) * [[1], [5]], normal(2, 3)],
)
def test_a_global_scale_is_spread_over_the_rows(like, given):
    codes, scales = np.full((2, 3, 20), 7, np.uint8), np.full((2, 3, 2), 0.5, float8_e4m3fn)
    overall = moved(like, given) if isinstance(given, np.ndarray) else given
    weight = plain_weight(moved(like, codes), "nvfp4", moved(like, scales), global_scale=overall)
    expected = np.broadcast_to(np.float32(1 if given is None else given), (2, 3))
    assert_array_equal(to_numpy(weight.global_scale), expected)
    assert_array_equal(to_numpy(weight.dequantize())[..., 19], 3 * expected)


CODES, SCALES = np.zeros((4, 200), np.uint8), np.ones((4, 2), np.float16)
NVFP4 = {"format": "nvfp4", "scales": np.ones((4, 13), float8_e4m3fn)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "int3"}, "int4, int8, e4m3, mxfp4, nvfp4 or nf4, not 'int3'"),
        ({"codes": CODES.tolist()}, "codes must be a PyTorch tensor, .* not list"),
        ({"scales": None}, "scales must be a PyTorch tensor, .* not NoneType"),
        ({"codes": CODES.view(np.int8)}, "codes must be uint8, not int8"),
        ({"codes": CODES[0]}, r"codes must be \[N, K\] or \[experts, N, K\], not \[200\]"),
        ({"codes": CODES + 16}, "codes holds 16, but int4 has only 0 to 15"),
        ({"group_size": 100}, r"32, 64, 128, 256 or K \(200\), not 100"),
        ({"group_size": 128.0}, "not 128.0"),
        (
            {"group_size": 200},
            r"scales must be \[4, 1\] for codes of \[4, 200\] in groups of 200, not \[4, 2\]",
        ),
        ({"scales": SCALES.T}, r"scales must be \[4, 2\]"),
        ({"scales": np.ones((4, 2))}, "the scales of int4 must be fp16, bf16 or fp32, not fp64"),
        ({"zero_points": SCALES}, "zero_points must be uint8, not fp16"),
        ({"zero_points": CODES[:, :1]}, r"zero_points must be \[4, 2\]"),
        ({"zero_points": CODES[:, :2] + 16}, "zero_points holds 16"),
        ({"format": "e4m3", "zero_points": CODES[:, :2]}, "e4m3 has no zero_points"),
        ({"global_scale": 2}, "int4 has no global_scale"),
        ({"format": "nf4"}, "the scales of nf4 must be fp32, not fp16"),
        (NVFP4 | {"scales": CODES[:, :13]}, "the scales of nvfp4 must be e4m3, not uint8"),
        (NVFP4 | {"group_size": 200}, "nvfp4 takes a group_size of 16, not 200"),
        (NVFP4 | {"global_scale": np.ones(3)}, r"global_scale must be a number or \[4\], not \[3\]"),
        (NVFP4 | {"global_scale": np.ones((4, 1))}, r"not \[4, 1\]"),
        (NVFP4 | {"global_scale": 1e39}, "global_scale must be finite in fp32"),
        (NVFP4 | {"global_scale": "1"}, "global_scale must be .* not str"),
    ],
)
def test_a_bad_weight_is_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        plain_weight(**{"codes": CODES, "format": "int4", "scales": SCALES} | changes)


def test_tensors_that_cannot_be_used_are_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(UsageError, match="scales is a tensor on cpu, but codes is a NumPy array"):
        plain_weight(CODES, "int4", torch.ones(4, 2))
    with pytest.raises(UsageError, match="weight is a meta"):
        round_to_nearest(torch.ones(4, 2, device="meta"), "int4")


def test_a_parameter_quantizes_to_tensors_that_track_nothing():
    layer = pytest.importorskip("torch").nn.Linear(40, 3)
    weight = round_to_nearest(layer.weight.T, "nvfp4")
    assert weight.shape == (40, 3) and not (
        weight.global_scale.requires_grad or weight.dequantize().requires_grad
    )


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
@pytest.mark.parametrize(("format", "zero_points"), SCHEMES)
def test_each_code_is_the_nearest_and_none_is_clipped(format, zero_points, dtype):
    original = (normal(2, 5, 300) * np.logspace(-4, 2, 5)[:, None] + normal(2, 5, 1) / 1e4).astype(dtype)
    weight, row = round_to_nearest(original, format, zero_points=zero_points), FORMATS[format]
    parts = {name: getattr(weight, name) for name in ("group_size", "zero_points", "global_scale")}
    assert_array_equal(
        plain_weight(weight.codes, format, weight.scales, **parts).dequantize(), weight.dequantize()
    )
    assert (weight.zero_points is not None) == zero_points
    if type_of(original) in row.scale_types:
        assert weight.scales.dtype == dtype

    zeros = for_each_weight(weight, weight.zero_points) if zero_points else row.default_zero_point
    wanted = original.astype(np.float64) / steps_of(weight) + zeros
    distances = np.abs(wanted[..., None] - row.values)
    assert (np.abs(np.take(row.values, weight.codes) - wanted) <= np.nanmin(distances, -1) + 1e-4).all()
    slack = 0.5 if zero_points else 0.4 if format == "nvfp4" else 1e-4
    # The smallest rows of nvfp4 have subnormal scales, which round coarsely.
    assert np.nanmin(row.values) - slack <= wanted[:, 2:].min() and wanted[:, 2:].max() <= row.largest + slack


@pytest.mark.parametrize(
    ("format", "zero_points", "limit"),
    [
        *[("int4", False, 0.115), ("int4", True, 0.105), ("int8", False, 0.007), ("int8", True, 0.0065)],
        *[("e4m3", False, 0.027), ("mxfp4", False, 0.12), ("nvfp4", False, 0.1), ("nf4", False, 0.095)],
    ],
)
def test_scales_are_no_larger_than_they_need_be(format, zero_points, limit):
    original = normal(32, 512)
    error = round_to_nearest(original, format, zero_points=zero_points).dequantize() - original
    assert np.linalg.norm(error) < limit * np.linalg.norm(original)


def test_ties_go_to_the_even_code(like):
    def rounded(values, format):
        return to_numpy(round_to_nearest(moved(like, np.float32([values])), format).dequantize())[0].tolist()

    assert rounded([7, 0.5, 1.5, 2.5, -0.5, -7.5], "int4") == [7, 0, 2, 2, 0, -8]
    assert rounded([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -5], "mxfp4") == [
        6,
        0,
        1,
        1,
        2,
        2,
        4,
        4,
        0,
        -4,
    ]
    assert rounded([448, 17, 19, -17, -19], "e4m3") == [448, 16, 20, -16, -20]


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32])
@pytest.mark.parametrize(("format", "zero_points"), SCHEMES)
def test_every_library_gives_the_same_bits(like, format, zero_points, dtype, monkeypatch):
    original = normal(2, 300, 7, dtype=dtype)
    expected = round_to_nearest(original.swapaxes(1, 2), format, zero_points=zero_points)
    monkeypatch.setattr(arrays, "_SLICE_ELEMENTS", 1000)
    weight = round_to_nearest(moved(like, original).swapaxes(1, 2), format, zero_points=zero_points)
    for name in ("codes", "scales", "zero_points", "global_scale"):
        if (part := getattr(expected, name)) is not None:
            assert str(arrays_of({name: getattr(weight, name)})) == str(arrays_of({"like": like}))
            assert to_numpy(getattr(weight, name)).tobytes() == part.tobytes(), name
    result = weight.dequantize(type_of(original))
    assert to_numpy(result).tobytes() == expected.dequantize().astype(dtype).tobytes()


@pytest.mark.parametrize(("format", "zero_points"), SCHEMES)
def test_zeros_stay_zeros_with_finite_scales(like, format, zero_points):
    original = normal(2, 3, 70, dtype=np.float16)
    original[0], original[1, 1] = 0, 0
    weight = round_to_nearest(moved(like, original), format, zero_points=zero_points)
    result = to_numpy(weight.dequantize())
    assert not result[original == 0].any() and result[1, 0].any() and np.isfinite(result).all()


@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (0, 3, 64), (1, 1)])
@pytest.mark.parametrize("format", FORMATS)
def test_empty_and_tiny_weights(like, format, shape):
    weight = round_to_nearest(moved(like, np.full(shape, 3, np.float16)), format)
    result = to_numpy(weight.dequantize())
    assert result.shape == shape and np.allclose(result, 3, rtol=2e-3)


def test_one_group_may_span_a_row():
    weight = round_to_nearest(normal(3, 1000), "int8", group_size=np.int64(1000))
    assert (weight.group_size, weight.scales.shape) == (1000, (3, 1))


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (np.float32([[1, np.nan]]), {}, "infinity or NaN"),
        (np.float64([[1e300]]), {}, "infinity or NaN in fp32"),
        (CODES, {}, "weight must be fp16, bf16, fp32 or fp64, not uint8"),
        (normal(8), {}, r"weight must be \[N, K\]"),
        (normal(2, 8), {"group_size": -1}, "not -1"),
        (normal(2, 8), {"format": "nf4", "zero_points": True}, "nf4 has no zero_points"),
        (normal(2, 8), {"zero_points": CODES}, "zero_points must be True or False, not ndarray"),
    ],
)
def test_what_cannot_be_quantized_is_refused(weight, options, message):
    with pytest.raises(UsageError, match=message):
        round_to_nearest(weight, **{"format": "int4"} | options)
