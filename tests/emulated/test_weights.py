"""Quantized weights on the emulator."""

import dataclasses
import json
import os

import numpy as np
import pytest
from ml_dtypes import bfloat16

import gemmgen
from gemmgen import DeviceArray, UsageError, grouped_matmul, matmul
from gemmgen.toolchain.artifact import write_artifact
from tests.cases import weights
from tests.cases.building import compile_for_hopper
from tests.emulated.test_fused_calls import empty, ends, integers, real

pytestmark = pytest.mark.usefixtures("device")
SCHEDULES = weights.SCHEDULES if os.environ.get("GEMMGEN_ALL_CASES") else weights.USUAL


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule(name):
    kernel = compile_for_hopper(SCHEDULES[name])
    for check in weights.checks(SCHEDULES[name]).values():
        check(kernel)


def constant(n, k, format="int4", code=9, scale=1, scale_type=bfloat16, group_size=128, **options):
    scales = np.full((n, -(-k // group_size)), scale, scale_type)
    return gemmgen.pack(np.full((n, k), code, np.uint8), format, scales, group_size=group_size, **options)


def test_one_weight_serves_every_m_and_both_paths():
    codes, scales = np.random.default_rng(0).integers(0, 16, (50, 200), np.uint8), integers(50, 2)
    on_host = gemmgen.pack(codes, "int4", scales)
    on_device = gemmgen.pack(DeviceArray.from_numpy(codes), "int4", DeviceArray.from_numpy(scales))
    np.testing.assert_array_equal(on_device.T.dequantize().numpy(), on_host.dequantize().T)
    for m in (1, 70):
        x, bias = integers(m, 200), integers(50)
        expected = real(x) @ on_host.dequantize().T + real(bias)
        for given, weight in ((np.asarray, on_host), *[(DeviceArray.from_numpy, on_device)] * 2):
            found = matmul(given(x), weight.T, epilogue="bias", bias=given(bias), out_dtype="fp32")
            np.testing.assert_array_equal(real(found), expected)


def test_the_ends_of_e8m0():
    x = np.full((1, 32), 2.0**100, bfloat16)
    weights = (constant(1, 32, "mxfp4", 2, byte, np.uint8, 32) for byte in (0, 255))
    np.testing.assert_array_equal([real(matmul(x, each.T))[0, 0] for each in weights], [2.0**-22, np.nan])


def test_a_few_large_e8m0_scales_among_small_ones():
    weights.check_rare_large_scales(24)


def test_a_built_folder_takes_its_own_kind_of_weight(tmp_path):
    built = gemmgen.compile(weights.weighted(group_size="K", zero_points=True))
    folder = write_artifact(built.artifact, tmp_path)
    assert json.loads((folder / "gemm.json").read_text())["format"] == 4
    loaded = gemmgen.load(folder)
    assert (loaded.artifact.manifest, loaded.schedule) == (built.artifact.manifest, built.schedule)
    for k in (128, 200):  # the first is also a usual group size
        weight = constant(3, k, code=1, group_size=k, zero_points=np.zeros((3, 1), np.uint8))
        assert (loaded(np.ones((2, k), bfloat16), weight.T) == k).all()
    with pytest.raises(
        UsageError, match=r"one group a row, .* but it is a PackedWeight of int4 in groups of 128"
    ):
        loaded(empty(2, 200), constant(3, 200).T)


def built(**fields):
    return gemmgen.compile(weights.weighted(**fields))


def with_data(change):
    weight = constant(32, 64)
    return matmul(empty(8, 64), dataclasses.replace(weight, data=change(weight.data)).T)


REFUSALS = {
    "pass its transpose": lambda: matmul(empty(8, 64), constant(64, 64)),
    "only b can be a PackedWeight": lambda: matmul(constant(64, 64), empty(64, 8)),
    "differ in K: 63 against 64": lambda: matmul(empty(8, 63), constant(8, 64).T),
    "bf16 or fp16, but a is fp32": lambda: matmul(empty(8, 64, dtype="fp32"), constant(8, 64).T),
    "make b a weight with gemmgen.pack": lambda: matmul(empty(8, 64), empty(64, 8, dtype="int8")),
    "N must be a multiple of 32": lambda: matmul(empty(8, 64), constant(48, 64).T, epilogue="swiglu"),
    "take cannot choose": lambda: gemmgen.take(constant(8, 64), ends()),
    "cannot cut a quantized weight along K": lambda: grouped_matmul(empty(8, 64), constant(8, 64).T, ends()),
    "must be int8 and end in shape": lambda: with_data(lambda data: data[:1]),
    "it must be dense": lambda: with_data(lambda data: DeviceArray.from_numpy(np.tile(data, 2))[:, :544]),
    "as an ordinary array, but": lambda: gemmgen.compile("gemm_bf16")(empty(8, 64), constant(8, 64).T),
    "but it is an ordinary array": lambda: built()(empty(8, 544), empty(1, 544, dtype="int8").T),
    "as in {a: bf16, b: int4}": lambda: gemmgen.compile({"dtype": "int4"}),
    "int4 weights are multiplied with bf16 or fp16": lambda: built(a="e4m3"),
    "b.scales: fp16 is not supported with mxfp4": lambda: built(b="mxfp4", scales="fp16"),
    "nf4 takes 64, not 128": lambda: built(b="nf4", group_size=128),
    "e4m3 has none": lambda: built(b="e4m3", zero_points=True),
    "group_size: is for a quantized weight": lambda: built(b="bf16", group_size=128),
    "it must be 64 or 128": lambda: built(b="int8", tile="16x64x256"),
    "swap_ab: a quantized weight": lambda: built(swap_ab=False),
    "use b: col": lambda: built(layout="row"),
    "is not multicast": lambda: built(cluster="2x1"),
    "only a can be gathered": lambda: built(gather="b"),
    "decoded for tensor cores; use wgmma or mma_sync": lambda: built(mma="simt"),
    "need the tensor cores of sm_80 or later": lambda: built(arch="sm_75"),
    "cute does not cover quantized weights": lambda: built(backend="cute"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises(UsageError, match=message):
        REFUSALS[message]()
