"""What each type and precision promises, on inputs whose results are exact: a schedule and a check each."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from gemmgen import Kernel
from gemmgen.dtypes import DTYPES, FP8
from gemmgen.runtime.views import numpy_dtype
from tests.cases.arrays import GuardedArray, output
from tests.cases.running import launch
from tests.cases.structures import typed
from tests.fake_gpu.arithmetic import to_tf32

FLT_MAX = DTYPES["fp32"].largest


def _expect(kernel: Kernel, a: np.ndarray, b: np.ndarray, exact: Any, **operands: np.ndarray) -> None:
    manifest = kernel.artifact.manifest
    types = {each.name: each.dtype for each in manifest.operands}
    given = {name: GuardedArray(x.shape, types[name]).fill(x).upload() for name, x in operands.items()}
    left = GuardedArray(a.shape, manifest.a.dtype, manifest.a.layout).fill(a)
    right = GuardedArray(b.shape, manifest.b.dtype, manifest.b.layout).fill(b)
    out = output((len(a), b.shape[1]), manifest.out.dtype)
    launch(kernel, left.upload(), right.upload(), out.upload(), **given)
    out.check(exact)


def _expect_copies(kernel: Kernel, values: np.ndarray, exact: np.ndarray) -> None:
    """Of a square matrix, as each operand in turn."""
    _expect(kernel, np.eye(len(values)), values, exact)
    _expect(kernel, values, np.eye(len(values)), exact)


def _expect_products(kernel: Kernel, x: Any, y: Any) -> None:
    """Of each with each, both ways round."""
    with np.errstate(invalid="ignore"):
        for left, right in itertools.permutations((np.array(x, float), np.array(y, float))):
            _expect(kernel, left[:, None], right[None, :], np.outer(left, right))


def _expect_stored(kernel: Kernel, values: np.ndarray, exact: np.ndarray) -> None:
    """They pass through `acc + c[m, n]`."""
    shape = (-(-values.size // 256), 256)
    a, b = np.zeros((shape[0], 1)), np.zeros((1, shape[1]))
    _expect(kernel, a, b, np.resize(exact, shape), c=np.resize(values, shape))


def _whole_numbers(bits: int, *shape: int) -> np.ndarray:
    chance = np.random.default_rng(bits)
    return chance.integers(2 ** (bits - 1), 2**bits, shape) * chance.choice((-1.0, 1.0), shape)


def every_bit_of_an_input(kernel: Kernel) -> None:
    bits = DTYPES[kernel.schedule.dtype.a].precision
    for values in (np.arange(4096.0).reshape(64, 64), _whole_numbers(bits, 64, 64)):
        _expect_copies(kernel, values, values)


def tf32_rounds(kernel: Kernel) -> None:
    """Odd numbers, so that none is a tie."""
    values = (_whole_numbers(23, 64, 64) * 2 + 1).astype(np.float32)
    values[0, 0] = 2**24 - 1
    _expect_copies(kernel, values, to_tf32(values))


def split_products(kernel: Kernel) -> None:
    """24-bit products of two 12-bit numbers; the ends of the range; what is not finite."""
    every_bit_of_an_input(kernel)
    _expect_products(kernel, range(2049, 4000, 30), range(-3999, -2048, 26))
    specials = (np.inf, -np.inf, np.nan, 0)
    _expect_products(kernel, (*specials, FLT_MAX, -FLT_MAX, 1 + 2**-23, 257, 2**-133), specials)
    _expect_products(kernel, (FLT_MAX, -FLT_MAX), (1, -0.5))
    _expect_products(kernel, ((2**24 - 3) * 2.0**-133, 2**-126, 5 * 2**-133), (2.0**100,))


def fp8_sums_keep_small_terms(kernel: Kernel) -> None:
    a = np.tile(np.r_[256, np.zeros(127), np.full(8064, 0.125)], (64, 1))
    _expect(kernel, a, a.T, 65_662)


def fp8_overflow(kernel: Kernel) -> None:
    _expect(kernel, np.ones((64, 512)), np.ones((512, 64)), 448)


def last_of_the_scales(kernel: Kernel) -> None:
    _expect(kernel, np.ones((129, 128)), np.ones((128, 128)), 256, scale=np.full(129, 2))


def int32_is_exact(kernel: Kernel) -> None:
    """Past 2^24, and then past 2^31, where it wraps."""
    bias = 2**25 + np.arange(8)
    for k in (2049, 133_201):
        a = np.full((2, k), 127)
        _expect(kernel, a, np.full((k, 8), 127), (127 * 127 * k + bias).astype(np.int32), bias=bias)


def _large_sums() -> tuple[np.ndarray, np.ndarray, int]:
    """Returns A, B and their product's every element, which is odd and above 2^24."""
    return np.full((2, 2049), 127), np.full((2049, 8), 127), 127 * 127 * 2049


def zero_points_cancel_exactly(kernel: Kernel) -> None:
    a, b, acc = _large_sums()
    scale, zp, colsum = np.array([0.5, 2]), np.array([127, 127]), 127 * 2049 + np.arange(1, 9)
    exact = scale[:, None] * (acc - np.outer(zp, colsum))
    assert exact[0, 0] == -63.5
    _expect(kernel, a, b, exact, scale=scale, zp=zp, colsum=colsum)


def large_integer_operands_are_exact(kernel: Kernel) -> None:
    a, b, acc = _large_sums()
    s, row, column = np.array([2**30 + 1]), 2**29 + np.array([1, 3]), 2**29 + 1 + 2 * np.arange(8)
    c = acc + np.arange(16).reshape(2, 8)
    exact = 0.5 * (acc - c + s - row[:, None] - column)
    _expect(kernel, a, b, exact, c=c, s=s, row=row, column=column)


def integer_parts_never_wrap(kernel: Kernel) -> None:
    """The sum, the square and the cube are all beyond int32, and the cube is beyond 64 bits."""
    a, b, acc = np.full((2, 1024), 64), np.full((1024, 8), 64), 2.0**22
    bias = np.full(8, 2**31 - 2**10)
    _expect(kernel, a, b, np.full((2, 8), (acc + bias) * 2**13 + acc**2 / 2 + acc**3 / 2**21), bias=bias)


def integer_outputs_keep_every_bit(kernel: Kernel) -> None:
    """Of a gate's halves, one output is past 2^24 and another saturates."""
    a, b, acc = _large_sums()
    bias = np.concatenate((2 * np.arange(4), -np.arange(4)))
    out, whole, square = (output((2, 4), dtype) for dtype in ("fp32", "int32", "int32"))
    left = GuardedArray(a.shape, "int8", kernel.artifact.manifest.a.layout).fill(a).upload()
    right = GuardedArray(b.shape, "int8", kernel.artifact.manifest.b.layout).fill(b).upload()
    given = {"bias": GuardedArray((8,), "int32").fill(bias), "whole": whole, "square": square}
    launch(kernel, left, right, out.upload(), **{name: array.upload() for name, array in given.items()})
    whole.check(acc + bias[:4])
    square.check(-(2**31))
    out.check(0.5 * (bias[:4] - bias[4:]))


def _every_value(dtype: str) -> np.ndarray:
    size = DTYPES[dtype].size
    with np.errstate(invalid="ignore"):
        return np.arange(256**size).astype(f"u{size}").view(numpy_dtype(dtype)).astype(np.float64)


def _boundaries(dtype: str) -> np.ndarray:
    """Its values, or some of a wide type's, and the ties between them and beyond the last."""
    if DTYPES[dtype].size > 2:
        values = np.add.outer(2.0 ** np.arange(33), np.arange(-3, 4))
    else:
        values = _every_value(dtype)
    steps = np.unique(abs(values[np.isfinite(values)]))
    steps = np.append(steps, 2 * steps[-1] - steps[-2])
    both = np.concatenate((steps, (steps[1:] + steps[:-1]) / 2))
    return np.concatenate((both, -both))


def stores_of_floats(kernel: Kernel) -> None:
    with np.errstate(over="ignore"):
        exact = np.append(_boundaries(kernel.schedule.dtype.out), (np.inf, -np.inf, np.nan)).astype(
            np.float32
        )
    values = np.concatenate((exact, *(np.nextafter(exact, np.float32(x)) for x in (-np.inf, np.inf))))
    _expect_stored(kernel, values, values)


def stores_of_integers(kernel: Kernel) -> None:
    """Rounded once, though no float holds them."""
    out = DTYPES[kernel.schedule.dtype.out]
    near = np.add.outer(np.unique(np.trunc(_boundaries(out.name))), (-1, 0, 1))
    values = np.unique(np.append(near, (-np.inf, np.inf)).clip(-(2**31), 2**31 - 1))
    unit = np.ldexp(1.0, np.frexp(values)[1] - (out.precision or 32))
    _expect_stored(kernel, values, np.rint(values / unit) * unit)


def every_value_is_read(kernel: Kernel) -> None:
    values = _every_value(dict(kernel.schedule.dtype.arrays)["c"])
    _expect_stored(kernel, values, values)


def _small(name: str, mma: str = "wgmma", epilogue: str = "acc", **stored: str) -> dict[str, Any]:
    arch = "sm_89" if mma == "mma_sync" else "sm_90a"
    return {"arch": arch, "mma": mma, "epilogue": epilogue, "shape": "64x64x64", **typed(name, **stored)}


def _storing(arch: str, name: str, out: str, c: str) -> dict[str, Any]:
    return {"arch": arch, "epilogue": "acc + c[m, n]", "shape": "256x256x64", **typed(name, out=out, c=c)}


_CORES = ("wgmma", "mma_sync")
_LONG = {"tile": "16x16x256", "swap_ab": False}
_SCALED = {"epilogue": "acc * scale[m]", "tile": "128x128x128", "cluster": "2x1"}
# An epilogue, its int32 arrays, and the families that run it.
_INTEGER_PARTS = {
    zero_points_cancel_exactly: ("scale[m] * (acc - zp[m] * colsum[n])", "zp colsum", (*_CORES, "simt")),
    large_integer_operands_are_exact: (
        "0.5 * (acc - c[m, n] + s[0] - row[m] - column[n])",
        "c s row column",
        (*_CORES, "simt"),
    ),
    integer_parts_never_wrap: (
        "(acc + bias[n]) * 8192 + acc * acc * 0.5 + acc * acc * acc / 2097152",
        "bias",
        ("wgmma",),
    ),
}
_OUTPUTS = "whole: gate + bias[gate]; square: -gate * up; out: 0.5 * (whole - (up + bias[up]))"
_SCHEDULES: dict[Callable[[Kernel], None], dict[str, dict[str, Any]]] = {
    every_bit_of_an_input: {"fp32": _small("fp32", "simt"), "fp64": _small("fp64", "mma_sync")},
    tf32_rounds: {
        **{mma: _small("tf32", mma) for mma in _CORES},
        "transposed": _small("tf32") | {"layout": {"a": "col", "b": "row"}, "tile": "64x64x32"},
    },
    split_products: {mma: _small("split", mma) for mma in _CORES},
    fp8_sums_keep_small_terms: {
        mma: _small("e4m3", mma, out="fp32") | {"scheduler": "persistent"} for mma in _CORES
    },
    fp8_overflow: {"wgmma": _small("e4m3", out="e4m3")},
    last_of_the_scales: {"wgmma": _small("e4m3") | _SCALED},
    int32_is_exact: {
        mma: _small("int8", mma, "acc + bias[n]", bias="int32") | _LONG for mma in (*_CORES, "simt")
    },
    **{
        check: {
            mma: _small("int8", mma, epilogue, out="fp32", **dict.fromkeys(arrays.split(), "int32")) | _LONG
            for mma in families
        }
        for check, (epilogue, arrays, families) in _INTEGER_PARTS.items()
    },
    integer_outputs_keep_every_bit: {
        mma: _small("int8", mma, _OUTPUTS, out="fp32", whole="int32", square="int32", bias="int32")
        for mma in ("wgmma", "simt")
    },
    # sm_75 rounds to bf16 and FP8 in software, and to fp16 by another instruction.
    stores_of_floats: {
        f"{arch}-{out}": _storing(arch, "bf16", out, "fp32")
        for arch, outs in (("sm_90a", ("int8", "int32")), ("sm_75", ()))
        for out in (*FP8, "bf16", "fp16", *outs)
    },
    stores_of_integers: {
        f"{arch}-{out}": _storing(arch, "int8", out, "int32")
        for arch, outs in (("sm_90a", ("int8", "e4m3", "bf16", "fp32")), ("sm_75", ("e5m2", "fp16")))
        for out in outs
    },
    every_value_is_read: {c: _storing("sm_90a", "bf16", "fp32", c) for c in FP8},
}
NUMERIC_EDGES = {
    f"{check.__name__}-{name}": (schedule, check)
    for check, schedules in _SCHEDULES.items()
    for name, schedule in schedules.items()
}
