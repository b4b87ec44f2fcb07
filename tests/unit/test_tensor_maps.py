"""The sizes and strides that reach the driver's tensor maps. The arrays here have no memory."""

from dataclasses import replace

import pytest

from gemmgen import DeviceArray, Kernel, UsageError
from gemmgen.completion.complete import complete
from gemmgen.language.reader import read_schedule
from tests.fake_gpu.commands import build_without_compiling
from tests.fake_gpu.driver import FakeDriver, Runner

DEEPEST_SPLIT = 715_806_032


class MapRecorder(Runner):
    def __init__(self):
        self.maps = []

    def encode_tensor_map(self, host_address, dtype, sizes, strides, box, swizzle, l2_promotion):
        self.maps.append((dtype, sizes, strides))


@pytest.fixture
def gpu(monkeypatch):
    gpu = FakeDriver(monkeypatch, MapRecorder())
    monkeypatch.setattr("gemmgen.runtime.call.own_workspace", lambda *_: None)
    return gpu


def built(**fields):
    return build_without_compiling(complete(read_schedule({"tile": "64x64x64", **fields})))


def array(index, shape, dtype, strides=None):
    return DeviceArray(index << 50, shape, dtype, strides, device=0)


def dot_product(artifact, k):
    a, b, out = array(1, (1, k), "fp32"), array(2, (k, 1), "fp32"), array(3, (1, 1), "fp32")
    Kernel(artifact)(a, b, out=out)


@pytest.mark.parametrize("fields", [{}, {"mma": "mma_sync", "warp_specialization": "none"}], ids=str)
def test_split_refuses_a_k_whose_terms_have_no_coordinates(gpu, fields):
    artifact = built(dtype="fp32", precision="split", **fields, tile="64x64x32")
    for k in (DEEPEST_SPLIT + 1, 1 << 30):
        with pytest.raises(UsageError, match="K must not exceed 715,806,032"):
            dot_product(artifact, k)
    assert not gpu.launches
    dot_product(artifact, DEEPEST_SPLIT)
    assert [each.symbol for each in gpu.launches[:3]] == ["gemm_split", "gemm_split", "gemm_kernel"]


def test_an_older_split_manifest_is_refused_too(gpu):
    artifact = built(dtype="fp32", precision="split", tile="64x64x32")
    (variant,) = artifact.manifest.variants
    older = replace(variant, requires=tuple(x for x in variant.requires if "split" not in x.message))
    with pytest.raises(UsageError, match="too large"):
        dot_product(replace(artifact, manifest=replace(artifact.manifest, variants=(older,))), 1 << 30)
    assert not gpu.launches


@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((100, 72), None),
        ((1, 72), None),
        ((100, 72), (256, 1)),
        ((100, 67), None),
        ((100, 72), (0, 1)),
        ((3, 100, 72), None),
        ((3, 100, 72), (0, 72, 1)),
        ((3, 100, 72), (128 * 80, 80, 1)),
    ],
    ids=str,
)
def test_the_strides_of_ordinary_arrays_are_nested(gpu, shape, strides):
    """As the reference of cuTensorMapEncodeTiled has them, for shared and repacked arrays too."""
    *batch, m, k = shape
    b, out, c = array(2, (40, k), "bf16").T, array(3, (*batch, m, 40), "bf16"), array(4, (m, 40), "bf16")
    Kernel(built(dtype="bf16", epilogue="acc + c[m, n]"))(array(1, shape, "bf16", strides), b, out=out, c=c)
    assert len(gpu.runner.maps) >= 4
    for _, (length, lines, _), (ld, batch_stride) in gpu.runner.maps:
        assert ld >= 2 * length and batch_stride >= lines * ld and batch_stride % ld == 0


def test_an_unused_stride_stays_within_the_drivers_range(gpu):
    a, b = array(1, (4, 64), "bf16", (1 << 38, 1)), array(2, (8, 64), "bf16").T
    Kernel(built(dtype="bf16"))(a, b, out=array(3, (4, 8), "bf16"))
    assert max(max(strides) for *_, strides in gpu.runner.maps) == 1 << 39
