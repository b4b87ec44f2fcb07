"""The C launcher and the Python runtime make the same driver calls, and refuse the same problems."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from gemmgen.dtypes import DTYPES
from gemmgen.errors import UsageError
from gemmgen.language.tree import ELEMENTS
from gemmgen.manifest.format import OUTPUT_KINDS
from gemmgen.manifest.signature import MATRICES, SOURCE_LINES, stored_signature
from gemmgen.runtime.device_array import DeviceArray
from gemmgen.runtime.kernel import Kernel
from gemmgen.runtime.taken import take
from gemmgen.toolchain.artifact import read_artifact
from tests.embedding import stand_in
from tests.embedding.binding import CArray, CScales, Refused, link_launchers

SCHEDULES = {
    **{name: name for name in ("mlp_up", "residual", "decode", "stream_k")},
    **{name: name for name in ("gemm_fp8", "gemm_split", "gemm_fp64", "sgemm_4_pipelined")},
    **{name: name for name in ("swiglu", "mlp_train", "fp8_block", "experts", "expert_gradients")},
    "fused": {
        "name": "fused",
        "dtype": "e4m3",
        "scaling": "block",
        "grouped": True,
        "layout": {"b": "row"},
        "epilogue": {"kept": "gate + bias[group, gate]", "out": "kept * up + c[m, n]"},
    },
    "reducing": {
        "name": "reducing",
        "dtype": "bf16",
        "layout": {"out": "col"},
        "tile": [64, 64, 64],
        "epilogue": {
            "let y": "gate * up",
            "scale[m, n // 16]": "max(abs(y))",
            "out": "y / scale",
            "squares[m]": "sum(y * y)",
            "total[n]": "sum(y) + offset + previous[batch, n]",
            "place[0]": "argmax(y)",
        },
    },
    "only_reducing": {
        "name": "only_reducing",
        "dtype": "fp16",
        "grouped": True,
        "tile": [64, 64, 64],
        "epilogue": "best[m]: argmax(acc); total[n]: sum(acc); peak[0]: max(acc) * s[group]",
    },
    "gathering": {"name": "gathering", "dtype": "fp16", "gather": "a", "index_dtype": "int64"},
    "transposed": {"name": "transposed", "dtype": "tf32", "layout": "col,row", "tile": [64, 64, 32]},
    "promised": {"name": "promised", "dtype": "fp16", "alignment": 16, "epilogue": "acc + c[m, n]"},
    "everything": {
        "name": "everything",
        "dtype": {"a": "fp16", "b": "fp16", "out": "fp32"},
        "layout": {"a": "col", "b": "row", "out": "col"},
        "epilogue": "s[0] * scale[batch, m] * acc + float * errno[batch, m, n] + bias[n]",
        "variants": [
            {"when": "m <= 64 and k > 256", "scheduler": "split_k", "split_k": 4, "tile": [64, 64, 64]},
            {"when": "batch > 1", "scheduler": "data_parallel", "cluster": [1, 2], "tile": [128, 128, 64]},
        ],
    },
}
SHAPE_COUNT = 250
SIZES = (0, 1, 8, 63, 64, 64, 129, 256, 256, 1000, 4096, 4096, 50_257, 2**20, 2**31 - 1)
WORKSPACE, WORKSPACE_BYTES = 1 << 59, 1 << 58


@dataclass
class PairedArray:
    """One array at a made-up address, in both launchers' terms."""

    python: DeviceArray
    c: CArray | CScales | int


def draw_array(draw, address, dtype, layout, shape, batch, is_tidy):
    """`batch` is None for an array with no batch axis."""
    size = DTYPES[dtype].size
    address += 0 if is_tidy else draw.choice([0, 0, 0, 16, size, size])
    if len(shape) == 1:
        ld, strides, span = 0, (1,), shape[0]
    else:
        lines, length = shape if layout == "row" else shape[::-1]
        padded = -(-max(length, 1) // 16) * 16
        # The stride of a single line means nothing, and Python would replace an untidy one.
        is_free = not is_tidy and lines > 1 and length > 0
        ld = draw.choice([length, length, length + 1, padded, padded + 64, -padded]) if is_free else padded
        strides, span = (ld, 1) if layout == "row" else (1, ld), lines * abs(ld)
    batch_stride = 0
    if batch is not None:
        if all(shape):
            batch_stride = span if is_tidy else draw.choice([span, span, span, span + 3, -span, 0])
        shape, strides = (batch, *shape), (batch_stride, *strides)
    if len(strides) > 1 and ld == (shape[-1] if layout == "row" else shape[-2]):
        ld = draw.choice([0, ld])
    return PairedArray(
        DeviceArray(address, shape, dtype, strides, device=0), CArray(address, ld, batch_stride)
    )


def draw_scales(draw, address, shape, batch):
    scales = draw_array(draw, address, "fp32", draw.choice(["row", "col"]), shape, batch, is_tidy=True)
    return PairedArray(scales.python, CScales(address, *scales.python.strides[-2:], scales.c.batch_stride))


def draw_problem(manifest, seed, base):
    """The same seed gives the same problem, with its arrays moved by `base`."""
    draw = random.Random(seed)
    m, n, k = (draw.choice(SIZES) for _ in range(3))
    batch = draw.choice([None, None, 1, 3, 70_000])
    if manifest.grouped:
        batch = batch or 8
    if manifest.gated:
        is_odd = m > 0 and draw.random() < 0.1
        n += -n % (256 if manifest.block_scaled else 2) + is_odd
    width, varies = n // 2 if manifest.gated else n, not manifest.grouped
    signature, sizes = stored_signature(manifest), {"m": m, "n": n, "k": k, "batch": batch or 0}
    if manifest.gather:
        sizes[SOURCE_LINES] = draw.choice(SIZES[:-1])
    if max(m * n, m * k, n * k) * (batch or 1) > 2**37:  # no GPU has that much memory
        return draw_problem(manifest, f"{seed}, again", base)
    is_tidy = draw.random() < 0.3
    addresses = itertools.count((1 << 54) + base, 1 << 54)

    def array(dtype, layout, shape, is_batched=True):
        return draw_array(draw, next(addresses), dtype, layout, shape, batch if is_batched else None, is_tidy)

    arrays = {
        name: array(spec.dtype, spec.layout, spec.sized(sizes), spec.batched)
        for name, spec in signature.arrays.items()
        if name in MATRICES
    }
    if manifest.block_scaled:
        depth, across = -(-k // 128), -(-n // 128)
        arrays["a_scales"] = draw_scales(draw, next(addresses), (m, depth), batch if varies else None)
        arrays["b_scales"] = draw_scales(draw, next(addresses), (depth, across), batch)
    if manifest.grouped:
        offsets = DeviceArray(next(addresses), (batch,), "int32", device=0)
        arrays["offsets"] = PairedArray(offsets, offsets.address)
    if axis := signature.gathered_axis:
        index = DeviceArray(next(addresses), (sizes[axis],), manifest.index_dtype, device=0)
        arrays["index"] = PairedArray(index, index.address)
    scalars = {}
    for operand in manifest.operands:
        if operand.kind == "scalar":
            scalars[operand.name] = draw.choice([0.0, 0.1, -2.5]) * (1 + base % 7)
        elif block := OUTPUT_KINDS.get(operand.kind, ELEMENTS).block:
            arrays[operand.name] = array(operand.dtype, "row", (m, -(-width // block)), operand.batched)
        else:
            shapes = {"single": (1,), "row": (m,), "column": (width,), "halves": (n,)}
            shape = shapes.get(operand.kind.removesuffix("_output"), (m, width))
            arrays[operand.name] = array(operand.dtype, manifest.out.layout, shape, operand.batched)
    return sizes, arrays, scalars


def from_c(launcher, sizes, arrays, scalars, stream):
    args = launcher.args(**sizes, **scalars, **{name: array.c for name, array in arrays.items()})
    try:
        size = launcher.workspace_size(args)
        if size:
            launcher.workspace_init(WORKSPACE, size, stream)
        launcher.launch(args, WORKSPACE if size else 0, size, stream)
    except Refused as refusal:
        assert refusal.status < 0, "the driver refused what the launcher passed on"
        return "refused", [line for line in stand_in.take_record() if not line.startswith("memset")]
    return size, stand_in.take_record()


def from_python(kernel, manifest, arrays, scalars, stream):
    operands = {**scalars, **{name: array.python for name, array in arrays.items()}}
    a, b, out = (operands.pop(name, None) for name in ("a", "b", "out"))
    if gather := manifest.gather:  # which is row-major in these schedules
        a, b = (take(x, operands.pop("index")) if name == gather else x for name, x in (("a", a), ("b", b)))
    more = {"out": out, "offsets": operands.pop("offsets", None), "operands": operands}
    if "a_scales" in operands:
        more["block_scales"] = operands.pop("a_scales"), operands.pop("b_scales")
    workspace = DeviceArray(WORKSPACE, WORKSPACE_BYTES, "int8", device=0)
    try:
        size = kernel.workspace_size(a, b, **more)
        kernel(a, b, stream=stream, workspace=workspace, **more)
    except UsageError:
        return "refused", stand_in.take_record()
    return size, stand_in.take_record()


@pytest.fixture(scope="module")
def launchers(tmp_path_factory):
    stand_in.set_context(stand_in.PRIMARY_CONTEXT)
    linked = link_launchers(SCHEDULES.values(), tmp_path_factory.mktemp("launchers"), "-O1")
    return {launcher.manifest.name: launcher.load() for launcher in linked}


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_same_calls(launchers, name):
    launcher = launchers[name]
    kernel = Kernel(read_artifact(launcher.folder))
    stand_in.take_record()
    outcomes, symbols = Counter(), set()
    # A second call of one shape takes Python's path that only patches addresses and scalars.
    for seed, base in itertools.product(range(SHAPE_COUNT), (0, 4096)):
        sizes, arrays, scalars = draw_problem(launcher.manifest, seed, base)
        stream = 16 * (seed % 3) + base
        size, calls = from_c(launcher, sizes, arrays, scalars, stream)
        assert (size, calls) == from_python(kernel, launcher.manifest, arrays, scalars, stream), (
            seed,
            sizes,
            arrays,
        )
        outcomes["refused" if size == "refused" else "launched" if calls else "empty"] += 1
        symbols |= {line.split()[1].rstrip(",") for line in calls if line.startswith("launch")}
    assert outcomes["launched"] >= 100 and outcomes["refused"], outcomes
    assert bool(outcomes["empty"]) != ("reducing" in name), "a reduction over nothing still has a result"
    variants = launcher.manifest.variants
    assert symbols == {launch.symbol for variant in variants for launch in variant.launches}
