"""A quantized weight from C: its size, its packing, and the same launches as Python makes."""

import itertools
from ctypes import byref, c_int64, c_size_t, c_void_p

import pytest

from gemmgen import DeviceArray, PackedWeight, load
from gemmgen.quantized.packed import WeightForm
from tests.embedding import stand_in, tools
from tests.embedding.binding import CArray, Refused, link_launchers, struct_of
from tests.embedding.test_generated_c import compile_both_ways

SCHEDULE = {
    "dtype": {"a": "bf16", "b": "int4"},
    "zero_points": True,
    "shape": [16, 4096, 4096],
    "alignment": 16,
}
A, B, OUT, CODES, SCALES, ZEROS = (number << 40 for number in range(1, 7))
Weight = struct_of([(name, c_int64) for name in ("n", "k", "batch", "codes", "scales", "zero_points")])


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    stand_in.set_context(stand_in.PRIMARY_CONTEXT)
    return link_launchers([SCHEDULE], tmp_path_factory.mktemp("launchers"))[0].load()


def packed_size(launcher, *sizes):
    size = c_size_t()
    launcher.call("packed_size", byref(Weight(*sizes)), byref(size))
    return size.value


def test_it_is_strict_c99_and_also_cpp(launcher):
    compile_both_ways(tools.launcher_of(launcher.folder))


def test_the_same_calls_as_python(launcher):
    kernel, quantization = load(launcher.folder), launcher.manifest.quantization
    for m, n, k, batch in itertools.product((1, 70), (8, 1000), (8, 3696), (1, 3)):
        shape = batch, -(-n // 16), quantization.line_bytes(k)
        weight = PackedWeight(DeviceArray(B, shape, "int8", device=0), WeightForm(quantization, n, k))
        assert packed_size(launcher, n, k, batch) == weight.nbytes
        a, out = DeviceArray(A, (m, k), "bf16", device=0), DeviceArray(OUT, (batch, m, n), "bf16", device=0)
        stand_in.take_record()
        kernel(a, weight.mT, out=out, stream=16)
        expected = stand_in.take_record()
        arrays = {"a": CArray(A), "b": CArray(B, 0, weight.nbytes // batch), "out": CArray(OUT, 0, m * n)}
        launcher.launch(launcher.args(m=m, n=n, k=k, batch=batch, **arrays), stream=16)
        assert stand_in.take_record() == expected != []


def test_packing_is_one_launch(launcher):
    stand_in.take_record()
    launcher.call("pack", launcher.handle, byref(Weight(40, 300, 2, CODES, SCALES, ZEROS)), c_void_p(B), None)
    launch, *parameters = stand_in.take_record()
    assert launch.startswith("launch gemm_pack_weight, grid 6 1 1, block 256 1 1")
    expected = [CODES, SCALES, ZEROS, B, 40, 300, 2, 5 * 512, 3 * 48, 2720]
    assert [int(line, 16) for line in parameters] == expected


def test_refusals(launcher):
    with pytest.raises(Refused, match="must not be negative"):
        packed_size(launcher, -1, 64)
    with pytest.raises(Refused, match="too large"):
        packed_size(launcher, 2**40, 2**40)
    with pytest.raises(Refused, match="is null"):
        launcher.call("pack", launcher.handle, byref(Weight(8, 8, 0, CODES, SCALES)), c_void_p(B), None)
    with pytest.raises(Refused, match="packed weight, so it must be dense"):
        launcher.launch(launcher.args(m=1, n=64, k=64, a=CArray(A), b=CArray(B, 64), out=CArray(OUT)))
