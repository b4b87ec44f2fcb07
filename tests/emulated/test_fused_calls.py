"""Gates, several outputs, block scales and groups, as callers of `matmul` and `grouped_matmul` meet them."""

import json

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import gemmgen
from gemmgen import DeviceArray, UsageError, grouped_matmul, matmul
from gemmgen.api import selection
from gemmgen.toolchain.artifact import write_artifact

pytestmark = pytest.mark.usefixtures("device")
TWO = {"pre": "acc + bias[n]", "out": "relu(pre)"}


def integers(*shape, dtype=bfloat16):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def real(array):
    return (array.numpy() if isinstance(array, DeviceArray) else array).astype(np.float32)


@pytest.fixture(params=[np.asarray, DeviceArray.from_numpy], ids=["numpy", "device"])
def given(request):
    """NumPy arrays take the general path, and device arrays the hot one."""
    return request.param


@pytest.mark.parametrize("m", [1, 200])
def test_swiglu_on_weights_as_checkpoints_store_them(m):
    x, gate, up = integers(m, 64), integers(72, 64), -integers(72, 64)[::-1]
    found = matmul(x, np.concatenate([gate, up]).T, epilogue="swiglu", out_dtype="fp32")
    g, u = real(x) @ real(gate).T, real(x) @ real(up).T
    np.testing.assert_allclose(found, g / (1 + np.exp(-g)) * u, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("buffers", [(), ("pre",), ("out",), ("out", "pre")])
def test_several_outputs_come_as_a_named_tuple(given, buffers):
    x, w, bias = integers(9, 32), integers(40, 32), integers(40)
    types = {"pre": np.float32, "out": bfloat16}
    expected = real(x) @ real(w).T + real(bias)
    for _ in range(2):  # the second call is cached
        own = {name: given(np.zeros((9, 40), types[name])) for name in buffers}
        found = matmul(given(x), given(w).T, epilogue=TWO, bias=given(bias), out_dtype=types, **own)
        assert found._fields == ("pre", "out")
        assert all(getattr(found, name) is array for name, array in own.items())
        assert (found.pre.nbytes, found.out.nbytes) == (9 * 40 * 4, 9 * 40 * 2)
        np.testing.assert_array_equal(real(found.pre), expected)
        np.testing.assert_array_equal(real(found.out), np.maximum(expected, 0))


def test_later_outputs_see_earlier_ones_unrounded():
    one = np.ones((1, 1), bfloat16)
    found = matmul(one, one, epilogue="pre: acc + 0.001; out: (pre - 1) * 1000")
    assert (found.pre.item(), found.out.item()) == (1, 1)


@pytest.mark.filterwarnings("ignore:gemmgen repacks")
def test_a_block_scaled_gated_expert_layer(given):
    x, w = integers(50, 200, dtype=float8_e4m3fn), integers(3, 256, 200, dtype=float8_e4m3fn)
    sx, sw, bias = integers(50, 2, dtype=np.float32), integers(3, 2, 2, dtype=np.float32), integers(3, 256)
    ends = np.array([20, 20, 47], np.int32)
    out = given(np.full((50, 128), -7, np.float32))
    grouped_matmul(
        *map(given, (x, w.transpose(0, 2, 1), ends)),
        out=out,
        block_scales=(given(sx), given(sw.transpose(0, 2, 1))),
        epilogue="(gate + bias[group, gate]) * (up + bias[group, up])",
        bias=given(bias),
    )
    left, right = real(x) * sx.repeat(128, 1)[:, :200], real(w) * sw.repeat(128, 1).repeat(128, 2)[..., :200]
    expected = np.full((50, 128), -7, np.float32)
    for group, rows in ((0, slice(20)), (2, slice(20, 47))):
        expected[rows] = np.multiply(*np.split(left[rows] @ right[group].T + real(bias[group]), 2, 1))
    np.testing.assert_array_equal(real(out), expected)


def test_prepare_compiles_what_grouped_matmul_needs(monkeypatch):
    x, w = DeviceArray.from_numpy(integers(64, 32)), DeviceArray.from_numpy(integers(2, 32, 48))
    ends = DeviceArray.from_numpy(np.array([3, 9], np.int32))
    gemmgen.prepare(x, w, ends, m=[9, 64], epilogue="reglu")
    monkeypatch.setattr(selection, "_recent_kernel", None)
    assert grouped_matmul(x[:9], w, ends, epilogue="reglu").shape == (9, 24)


def test_a_built_folder_keeps_all_four(tmp_path):
    fields = {"dtype": "e4m3", "scaling": "block", "grouped": True, "epilogue": "g: gate; out: g * up"}
    built = gemmgen.compile(fields)
    folder = write_artifact(built.artifact, tmp_path)
    written = json.loads((folder / "gemm.json").read_text())
    assert [written[key] for key in ("outputs", "gated", "block_scaled", "grouped")] == [
        ["g", "out"],
        1,
        1,
        1,
    ]
    assert gemmgen.load(folder).artifact.manifest == built.artifact.manifest
    assert gemmgen.load(folder).schedule == built.schedule


def empty(*shape, dtype="bf16"):
    return DeviceArray.empty(shape, dtype)


def scaled(*shapes, dtype="fp32", n=300, **more):
    scales = tuple(empty(*shape, dtype=dtype) for shape in shapes)
    return matmul(empty(8, 200, dtype="e4m3"), empty(n, 200, dtype="e4m3").T, block_scales=scales, **more)


def two_outputs(same=None, **more):
    arrays = {"out": empty(8, 8), "bias": empty(8), **more}
    return matmul(empty(8, 8), empty(8, 8), epilogue=TWO, **arrays, **({"pre": arrays[same]} if same else {}))


def grouped(offsets, b=(2, 8, 8), **more):
    return grouped_matmul(empty(8, 8), empty(*b), offsets, **more)


def ends(count=2):
    return DeviceArray.zeros(count, "int32")


REFUSALS = {
    r"must have shape \(8, 2\), which is M by ceil\(K / 128\), but has \(8, 1\)": lambda: scaled(
        (8, 1), (2, 3)
    ),
    r"must have shape \(2, 3\).*pass its transpose": lambda: scaled((8, 2), (3, 2)),
    "bf16 or e8m0, but is fp64": lambda: scaled((8, 2), (2, 3), dtype="fp64"),
    "must be a pair": lambda: scaled((8, 2)),
    "multiple of 256": lambda: scaled((8, 2), (2, 3), n=384, epilogue="swiglu"),
    "block scales are for FP8": lambda: matmul(
        empty(8, 8), empty(8, 8), block_scales=(empty(8, 1, dtype="fp32"), empty(1, 1, dtype="fp32"))
    ),
    "needs block_scales": lambda: gemmgen.compile("fp8_block")(*[empty(1, 1, dtype="e4m3")] * 2),
    "N must be even": lambda: matmul(empty(8, 8), empty(8, 7), epilogue="swiglu"),
    r"out must have shape \(8, 4\)": lambda: matmul(
        empty(8, 8), empty(8, 8), out=empty(8, 8), epilogue="swiglu"
    ),
    r"bias\[gate\] must have shape \(8,\)": lambda: matmul(
        empty(8, 8), empty(8, 8), epilogue="bias_swiglu", bias=empty(4)
    ),
    "shares elements with": lambda: two_outputs("out"),
    r"pre must have shape \(8, 8\)": lambda: two_outputs(pre=empty(8, 4)),
    "pre must be an array": lambda: two_outputs(pre=1.0),
    "out_dtype names 'post'": lambda: two_outputs(out_dtype={"post": "fp32"}),
    "bind needs pre=": lambda: gemmgen.compile("mlp_train").bind(
        empty(8, 8), empty(8, 8).T, out=empty(8, 8), bias=empty(8)
    ),
    "needs offsets": lambda: grouped(None),
    "no leading 0": lambda: grouped(ends(3)),
    "must be int32, but is int64": lambda: grouped(DeviceArray.from_numpy(np.zeros(2, np.int64))),
    r"b of shape \(groups, K, N\)": lambda: grouped_matmul(empty(2, 8, 8), empty(2, 8, 8), ends()),
    "use out: row": lambda: grouped(ends(), out=empty(8, 8).T),
    "leading `group` index": lambda: grouped(ends(), epilogue="bias", bias=empty(2, 8)),
    "takes no offsets": lambda: gemmgen.compile("gemm_bf16")(empty(8, 8), empty(2, 8, 8).T, offsets=ends()),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises(UsageError, match=message):
        REFUSALS[message]()
