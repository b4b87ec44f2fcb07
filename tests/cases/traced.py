"""These calls are traced by both PyTorch and JAX. Their inputs are small integers, so results are exact."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import gemmgen
from gemmgen.runtime.views import numpy_dtype

M, N, K = 24, 48, 32


def integers(*shape, dtype="bf16", low=-2):
    return np.random.default_rng(shape).integers(low, 3, shape).astype(numpy_dtype(dtype))


def exact(array):
    return np.asarray(array).astype(np.float64)


@dataclass
class Form:
    """`call` takes the framework's module of types, and then the arrays. `b` is given as a weight, NxK."""

    arrays: Callable[[int], list[np.ndarray]]  # for so many rows
    call: Callable[..., object]
    reference: Callable[..., object]  # in fp64; several outputs come as a dict
    types: list[str] = field(default_factory=lambda: ["bf16"])

    def check(self, result, arrays, to_numpy=np.asarray):
        expected = self.reference(*map(exact, arrays))
        if isinstance(expected, dict):
            assert result._fields == tuple(expected)
        else:
            result, expected = [result], {"out": expected}
        for found, wanted, dtype in zip(result, expected.values(), self.types, strict=True):
            found = to_numpy(found)
            assert (found.shape, found.dtype) == (wanted.shape, numpy_dtype(dtype))
            np.testing.assert_array_equal(exact(found), exact(wanted.astype(numpy_dtype(dtype))))


def _factors(m, dtype="bf16"):
    return [integers(m, K, dtype=dtype), integers(N, K, dtype=dtype)]


def _several(x, w, bias, c):
    pre = 0.5 * x @ w.T + bias
    out = np.maximum(pre, 0) + c
    return {"pre": pre, "out": out, "best": out.argmax(1)}


def _reduced(x, w):
    acc = x @ w.swapaxes(1, 2)
    blocks = acc.reshape(*acc.shape[:2], -1, 16).max(3)
    return {"columns": acc.sum(1), "blocks": blocks, "peak": acc.max((1, 2))[:, None]}


def _scaled(x, w, of_x, of_w):
    return (x * of_x.repeat(128, 1)) @ (w * of_w.repeat(128, 1)).T


def _grouped(x, w, offsets, bias):
    groups = np.searchsorted(offsets, np.arange(len(x)), side="right")
    return np.einsum("mk,mnk->mn", x, w[groups]) + bias[groups]


def _gathered_groups(dy, x, index, offsets):
    spans = map(slice, [0, *offsets.astype(int)], offsets.astype(int))
    return np.stack([dy[span].T @ x[index.astype(int)][span] for span in spans])


SEVERAL = {"pre": "alpha * acc + bias[n]", "out": "relu(pre) + c[m, n]", "best[m]": "argmax(out)"}
REDUCED = "columns[n]: sum(acc); blocks[m, n // 16]: max(acc); peak[0]: max(acc)"
FORMS = {
    "plain": Form(_factors, lambda _, x, w: gemmgen.matmul(x, w.T), lambda x, w: x @ w.T),
    "several": Form(
        lambda m: [*_factors(m), integers(N), integers(m, N)],
        lambda types, x, w, bias, c: gemmgen.matmul(
            x,
            w.T,
            epilogue=SEVERAL,
            out_dtype={"pre": types.float32},
            alpha=0.5,
            bias=bias,
            operands={"c": c},
        ),
        _several,
        ["fp32", "bf16", "int32"],
    ),
    "grouped": Form(
        lambda m: [integers(m, K), integers(3, N, K), np.array([5, 5, m], np.int32), integers(3, N)],
        lambda _, x, w, offsets, bias: gemmgen.grouped_matmul(
            x, w.mT, offsets, epilogue="acc + bias[group, n]", bias=bias
        ),
        _grouped,
    ),
    "gathered_groups": Form(
        lambda m: [
            integers(m, N),
            integers(11, K),
            np.arange(m, dtype=np.int32) % 11,
            np.array([5, 5, m], np.int32),
        ],
        lambda _, dy, x, index, offsets: gemmgen.grouped_matmul(dy.T, gemmgen.take(x, index), offsets),
        _gathered_groups,
    ),
    "gathered_columns": Form(
        lambda m: [*_factors(m), np.array([3, 3, 40, 0, 9], np.int32)],
        lambda _, x, w, index: gemmgen.matmul(x, gemmgen.take(w, index).T),
        lambda x, w, index: x @ w[index.astype(int)].T,
    ),
    "fp32_out": Form(
        _factors,
        lambda types, x, w: gemmgen.matmul(x, w.T, out_dtype=types.float32),
        lambda x, w: x @ w.T,
        ["fp32"],
    ),
    "gated": Form(
        _factors,
        lambda _, x, w: gemmgen.matmul(x, w.T, epilogue="reglu"),
        lambda x, w: np.maximum(x @ w[: N // 2].T, 0) * (x @ w[N // 2 :].T),
    ),
    "reduced": Form(
        lambda m: [integers(m, K), integers(3, N, K)],
        lambda _, x, w: gemmgen.matmul(x, w.mT, epilogue=REDUCED),
        _reduced,
        ["fp32"] * 3,
    ),
    "block_scales": Form(
        lambda m: [
            integers(m, 256, dtype="e4m3"),
            integers(N, 256, dtype="e4m3"),
            integers(m, 2, dtype="fp32"),
            integers(1, 2, dtype="e8m0", low=1),
        ],
        lambda _, x, w, of_x, of_w: gemmgen.matmul(x, w.T, block_scales=(of_x, of_w.T)),
        _scaled,
    ),
    "int8": Form(
        lambda m: _factors(m, "int8"), lambda _, x, w: gemmgen.matmul(x, w.T), lambda x, w: x @ w.T, ["int32"]
    ),
    "schedule": Form(
        lambda m: _factors(m, "fp32"),
        lambda _, x, w: gemmgen.matmul(
            x, w.T, schedule={"stages": 3, "layout": {"out": "col"}}, precision="tf32", batch_invariant=True
        ),
        lambda x, w: x @ w.T,
        ["fp32"],
    ),
    "absent_operand": Form(
        _factors,
        lambda _, x, w: gemmgen.matmul(x, w.T, epilogue="acc + beta * c[m, n]", beta=0, c=None),
        lambda x, w: x @ w.T,
    ),
}
# Each kernel takes seconds to build for the emulator, so only a GPU runs the other forms.
EMULATED = ("plain", "several", "grouped", "gathered_groups")
