"""Kernels for quantized weights, and checks of them that the emulator and the GPU both run."""

import functools
from ctypes import c_int32, c_int64

import numpy as np
from ml_dtypes import bfloat16

import gemmgen
from gemmgen import DeviceArray, Kernel
from gemmgen.manifest.expressions import evaluate
from gemmgen.manifest.packed import plain_arrays
from gemmgen.manifest.signature import stored_signature
from gemmgen.quantized.arrays import array_name
from gemmgen.quantized.packing import WHOLE_ROWS
from gemmgen.quantized.weight import plain_weight
from gemmgen.runtime import driver
from gemmgen.runtime.context import on_device
from gemmgen.runtime.weights import packed_from
from tests.cases.arrays import output

GATE = "gate + 2 * up"
REDUCING = {"out": "acc", "total[m]": "sum(acc)"}


def weighted(b="int4", a="bf16", scales=None, **fields):
    dtype = {"a": a, "b": b, "out": "fp32", "b.scales": scales}
    return {"dtype": dtype, "cluster": "1x1", "scheduler": "persistent", "tile": "16x64x128"} | fields


def split(slices, **fields):
    return weighted(scheduler="split_k", split_k=slices, **fields)


def on_ampere(b="int4", **fields):
    return weighted(b, arch="sm_80", **fields)


# The emulator runs these by default. Between them they have each decoder, loader and family.
USUAL = {
    "int4": split(2, tile="8x128x256"),
    "int4 three warpgroups": split(4, tile="32x192x128"),
    "int4 wide": weighted(tile="72x112x64", cluster="1x2", scales="fp16", group_size=32, zero_points=True),
    "int8 experts": weighted("int8", grouped=True, gather="a", group_size=256, zero_points=True),
    "nvfp4 gated": weighted("nvfp4", "fp16", epilogue=GATE, tile="24x128x64"),
    "nf4 on ampere": on_ampere("nf4", epilogue=GATE, stages=3),
}
SCHEDULES = USUAL | {
    "int4 large": weighted(tile="256x128x64"),
    "int4 balanced": weighted(tile="256x128x64", cluster="1x2", scheduler="balanced"),
    "int4 two fragments": weighted(a="fp16", tile="128x256x64", warps="1x8", group_size=64),
    "int4 across": weighted(tile="128x64x128", warps="2x4", scales="fp32", group_size=WHOLE_ROWS),
    "int4 pingpong": weighted(tile="64x128x128", warp_specialization="pingpong", layout={"out": "col"}),
    "int4 unspecialized": weighted(warp_specialization="none", stages=2, layout={"a": "col"}),
    "int4 one stage": weighted(stages=1, a="fp16", scales="bf16", zero_points=True),
    "int4 streamed": weighted(scheduler="stream_k", epilogue=REDUCING, tile="16x224x256"),
    "int4 gated experts": weighted(grouped=True, gather="a", epilogue=GATE, tile="32x256x128", warps="1x8"),
    "int4 mma_sync": weighted(mma="mma_sync", warp_specialization="cooperative", tile="32x128x128"),
    "int8": split(16, b="int8", scales="fp32"),
    "int8 fp16": weighted("int8", "fp16", group_size=WHOLE_ROWS, tile="40x128x64"),
    "int8 fp16 zero points": weighted("int8", "fp16", group_size=32, zero_points=True),
    "e4m3": weighted("e4m3", scales="fp32"),
    "e4m3 fp16": weighted("e4m3", "fp16", group_size=WHOLE_ROWS),
    "mxfp4": weighted("mxfp4", tile="16x128x256", grouped=True, epilogue=GATE),
    "mxfp4 shallow": weighted("mxfp4", tile="16x64x64"),
    "mxfp4 fp16": weighted("mxfp4", "fp16"),
    "nvfp4": split(3, b="nvfp4", tile="16x48x256"),
    "nf4": weighted("nf4", tile="16x128x256"),
    "nf4 fp16": weighted("nf4", "fp16"),
    "int4 on ampere": on_ampere(tile="64x128x64", zero_points=True, scheduler="stream_k", epilogue=REDUCING),
    "int8 on ampere": on_ampere("int8", a="fp16", stages=1, group_size=WHOLE_ROWS),
    "mxfp4 on ampere": on_ampere("mxfp4", grouped=True, gather="a", tile="16x32x256"),
    "nvfp4 on ada": weighted("nvfp4", arch="sm_89", scheduler="split_k", split_k=2, epilogue=GATE),
}


def _random_weight(kernel, rng, shape, is_exact=True):
    """Exact scales have so few bits that every weight fits the input type, and so does not round."""
    quantization = kernel.artifact.manifest.quantization
    format, dtype, size = quantization.weight_format, quantization.scale_dtype, quantization.group_size
    of_groups = (*shape[:-1], quantization.groups(shape[-1]))
    codes = rng.integers(0, len(format.values), shape, np.uint8)
    if is_exact:
        codes[np.isnan(format.values)[codes]] = 0
    scales = 2.0 ** rng.integers(-3, 2, of_groups)
    if dtype != "e8m0":
        scales *= rng.choice([1, -1], of_groups) if is_exact else rng.normal(size=of_groups)
    return plain_weight(
        codes,
        format.name,
        scales.astype(array_name(dtype)),
        group_size=shape[-1] or None if size == WHOLE_ROWS else size,
        zero_points=rng.integers(0, 1 << format.bits, of_groups, np.uint8)
        if quantization.zero_points
        else None,
        global_scale=rng.integers(1, 4, shape[:-1]).astype(np.float32) if format.has_global_scale else None,
    )


def _decoded(weight, dtype):
    """Returns the weights as a kernel multiplies them. Values, scales and their products are rounded."""

    def rounded(values):
        return np.asarray(values, np.float32).astype(array_name(dtype)).astype(np.float32)

    def for_each_weight(of_groups):
        return np.repeat(of_groups.astype(np.float32), weight.group_size, -1)[..., : weight.shape[-1]]

    zeros = (
        weight.format.default_zero_point
        if weight.zero_points is None
        else for_each_weight(weight.zero_points)
    )
    values = rounded(
        (rounded(weight.format.values)[weight.codes] - zeros) * rounded(for_each_weight(weight.scales))
    )
    return values if weight.global_scale is None else values * weight.global_scale[..., None]


def _run(kernel, a, weight, ends=None):
    """The bound allows for fp32 sums, and is far below the least difference between two weights."""
    signature, m = stored_signature(kernel.artifact.manifest), a.shape[-2]
    stored = a.astype(array_name(signature.a.dtype))
    given = DeviceArray.from_numpy(stored)
    if signature.a.layout == "col":
        given = DeviceArray.from_numpy(stored.swapaxes(-1, -2).copy()).T
    if signature.gather:
        index = np.arange(m, dtype=np.int32)[::-1].copy()
        given, a = gemmgen.take(given, index), a[index]
    decoded = _decoded(weight, signature.a.dtype).astype(np.float64).swapaxes(-1, -2)

    def multiply(left, right):
        if ends is not None:
            return np.concatenate(
                [rows @ own for rows, own in zip(np.split(left, ends[:-1]), right, strict=True)]
            )
        return left @ right

    sums, bound = multiply(a, decoded), multiply(abs(a), abs(decoded)) * 2.0**-19
    if signature.gated:
        sums, bound = (gate + 2 * up for gate, up in (np.split(each, 2, -1) for each in (sums, bound)))
    out = output(sums.shape, "fp32", signature.out.layout)
    found = kernel(given, packed_from(weight).mT, out=out.upload(), offsets=ends)
    if signature.reduces:
        assert (abs(found.total.numpy() - sums.sum(-1)) <= 2 * bound.sum(-1)).all()
    out.check(sums, bound)


def product(kernel: Kernel, m: int, n: int, k: int, batch: int = 0) -> None:
    signature, rng = stored_signature(kernel.artifact.manifest), np.random.default_rng([m, n, k])
    n = -(-n // signature.n_multiple) * signature.n_multiple
    if signature.grouped:
        ends = np.array([m // 3, m // 3, m], np.int32)
        _run(kernel, rng.integers(-2, 3, (m, k)), _random_weight(kernel, rng, (3, n, k)), ends)
        return
    of_a, of_b = ((batch,) if batch and not signature.gather else ()), ((batch,) if batch > 2 else ())
    _run(kernel, rng.integers(-2, 3, (*of_a, m, k)), _random_weight(kernel, rng, (*of_b, n, k)))


def every_weight(kernel: Kernel) -> None:
    """An identity shows each weight alone, rounded. e4m3's NaN spoils the sums of its own row only."""
    signature, k = stored_signature(kernel.artifact.manifest), 80
    weight = _random_weight(kernel, np.random.default_rng(0), (*[1] * bool(signature.grouped), 64, k), False)
    _run(kernel, np.eye(k), weight, np.array([k], np.int32) if signature.grouped else None)


def packing_on_the_device(kernel: Kernel) -> None:
    """The kernel that C launches writes the very bytes that Python does."""
    manifest, sizes = kernel.artifact.manifest, {"n": 21, "k": 300, "batch": 2}
    weight = _random_weight(kernel, np.random.default_rng(0), (2, 21, 300), False)
    expected, launch = packed_from(weight).data, manifest.packer
    arrays = {
        name: DeviceArray.from_numpy(getattr(weight, name)) for name in plain_arrays(manifest.quantization)
    }
    arrays["packed"] = DeviceArray.from_numpy(~expected)
    known = sizes | {name: array.address for name, array in arrays.items()}
    values = [(c_int32 if x.type == "i32" else c_int64)(evaluate(x.value, known)) for x in launch.parameters]
    with on_device(0) as context:
        function = context.function(kernel.artifact.cubins[launch.module], launch.symbol)
        driver.launch(function, driver.Geometry((3, 1, 1), launch.block), values, 0)
    np.testing.assert_array_equal(arrays["packed"].numpy(), expected)


def checks(schedule, is_large=False):
    """Returns a schedule's checks by name. The problems end inside a tile, a strip, a slice and a group."""
    m, n, k = map(int, schedule["tile"].split("x"))
    sizes = [
        (1, 5, 8),
        (m + 3, 2 * n + 19, 2 * k + 40),
        (3, n, 0),
        (2, 40, 72, 2),
        (2, 40, 72, 3),
        (5, n, 20 * k),
    ]
    sizes += [(m, 1000, 3696), (5 * m, 40 * n, 1024), (3, 300 * n, 512)] * is_large
    found = {"x".join(map(str, each)): functools.partial(_product, each) for each in sizes}
    return found | {"every weight": every_weight, "packing": packing_on_the_device}


def _product(sizes, kernel):
    product(kernel, *sizes)


def check_rare_large_scales(tokens):
    """Each token picks one column of an mxfp4 weight. Some warps and K blocks meet a scale of 2 or more."""
    random = np.random.default_rng(0)
    codes, scales = random.integers(0, 16, (200, 768), np.uint8), random.integers(2, 128, (200, 24), np.uint8)
    scales.flat[random.choice(scales.size, 30)] = [128, 129, 250, *random.integers(128, 251, 27)]
    weight = gemmgen.pack(codes, "mxfp4", scales)
    picks = np.linspace(0, 767, tokens).astype(int)
    found = gemmgen.matmul(np.eye(768, dtype=bfloat16)[picks], weight.T, out_dtype="fp32")
    np.testing.assert_array_equal(found, weight.dequantize().T[picks])
