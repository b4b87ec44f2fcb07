"""Inputs that have broken other GEMM kernels, and promises about bits. Each is a schedule and a check."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import gemmgen
from gemmgen import DeviceArray, Kernel
from gemmgen.runtime import driver
from gemmgen.runtime.context import on_device
from gemmgen.runtime.views import numpy_dtype
from tests.cases.arrays import GuardedArray, output
from tests.cases.fused import FUSED_EDGES
from tests.cases.narrow import NARROW_EDGES
from tests.cases.numerics import NUMERIC_EDGES
from tests.cases.pairs import INPUTS
from tests.cases.problems import CaseProblem
from tests.cases.reductions import LARGE_REDUCING_EDGES, REDUCING_EDGES
from tests.cases.running import dirty_workspace, launch, run_problem
from tests.cases.structures import STRUCTURES, structure

BF16 = numpy_dtype("bf16")
WIDE = {"a": "bf16", "b": "bf16", "out": "fp32"}
# The inputs whose batch invariance is checked, each with its tolerance.
INVARIANT = {"bf16": 0.02, "e4m3": 0.5, "tf32": 0.2, "split": 0.02, "fp32": 0.02, "fp64": 0.02}


@dataclass(frozen=True)
class Edge:
    schedule: dict[str, Any]
    check: Callable[[Kernel], None]
    large: bool = False  # too slow to emulate


def _ones(m: int, n: int, k: int) -> tuple[DeviceArray, DeviceArray]:
    return GuardedArray((m, k), "bf16").fill(1).upload(), GuardedArray((k, n), "bf16", "col").fill(1).upload()


def _integers(
    shape: tuple[int, ...], layout: str = "row", form: str = "dense", dtype: str = "bf16"
) -> GuardedArray:
    return GuardedArray(shape, dtype, layout, form).fill_integers(
        np.random.default_rng([*shape, layout == "row"])
    )


def _expect(kernel: Kernel, a: DeviceArray, b: DeviceArray, exact: Any, **operands: Any) -> None:
    out = output((a.shape[0], b.shape[1]), kernel.schedule.dtype.out, form="dense")
    launch(kernel, a, b, out.upload(), **operands)
    out.check(exact)


def k_tail(kernel: Kernel) -> None:
    for k in (8, 256, 264, 320):
        rows = np.full((64, 512), np.nan, BF16)
        rows[:, :k] = 1
        a = DeviceArray.from_numpy(rows)[:, :k]
        _expect(kernel, a, a.T, k)


def odd_tile_count(kernel: Kernel) -> None:
    _expect(kernel, *_ones(384, 384, 128), 128)


def loaded_operand(kernel: Kernel) -> None:
    _expect(kernel, *_ones(1024, 1024, 1024), 1025, c=GuardedArray((1024, 1024), "fp32").fill(1).upload())


def ragged_row(kernel: Kernel) -> None:
    parent = GuardedArray((32, 512), "bf16", padding=-7)
    launch(kernel, *_ones(32, 466, 64), parent.upload()[:, :466])
    parent.check(np.where(np.arange(512) < 466, 64, -7))


def view_of_columns(kernel: Kernel) -> None:
    a, b = _integers((64, 64)), _integers((64, 64), "col")
    parent = np.full((64, 256), np.nan, BF16)
    parent[:, 64:128] = a.host
    _expect(kernel, DeviceArray.from_numpy(parent)[:, 64:128], b.upload(), a.values() @ b.values())


def misaligned_after_warm_call(kernel: Kernel) -> None:
    for shifted in (None, "a", "b", "bias", "out", None):
        form = {name: "shifted" if name == shifted else "padded" for name in ("a", "b", "bias", "out")}
        a, b = _integers((64, 64), "row", form["a"]), _integers((64, 64), "col", form["b"])
        bias, out = _integers((64,), "row", form["bias"], "fp32"), output((64, 64), "fp32", form=form["out"])
        kernel(a.upload(), b.upload(), out=out.upload(), bias=bias.upload())
        out.check(np.maximum(a.values() @ b.values() + bias.values(), 0))


def zero_factor(kernel: Kernel) -> None:
    a, b = _ones(8, 8, 8)
    _expect(kernel, a, b, 8, alpha=1, beta=0, c=GuardedArray((8, 8), "fp32").fill(np.nan).upload())
    unknown = GuardedArray((8, 8), "bf16").fill(np.nan).upload()
    _expect(kernel, unknown, b, 6, alpha=0, beta=2, c=GuardedArray((8, 8), "fp32").fill(3).upload())


def empty(kernel: Kernel) -> None:
    c = GuardedArray((64, 64), "fp32").fill(3).upload()
    _expect(kernel, *_ones(64, 64, 0), 6, alpha=1, beta=2, c=c)
    for m, n in ((0, 64), (64, 0)):
        parent = GuardedArray((64, 64), "fp32", padding=-7)
        launch(kernel, *_ones(m, n, 64), parent.upload()[:m, :n], alpha=1, beta=2, c=c[:m, :n])
        parent.check(-7)


def turns_without_depth(kernel: Kernel) -> None:
    """With no MMA to hold a warp together, its lanes may drift apart. Few orders of events show it."""
    for seed in range(60):
        run_problem(kernel, CaseProblem(1, 64, 0, batch=6), seed)


def offsets_past_32_bits(kernel: Kernel) -> None:
    """A and out interleave in one allocation, with rows 2^27 elements apart: aligned, then not."""
    a, b = _integers((17, 64)), _integers((64, 64), "col")
    source, memory = a.upload(), DeviceArray.empty(16 * 2**27 + 4096, "bf16")
    for ld in (2**27, 2**27 + 1):
        far = DeviceArray(memory.address, (17, 256), "bf16", (ld, 1), owner=memory)
        with on_device():
            for row in range(17):
                driver.memset(far[row].address, 0xFF, far[row].nbytes)
                driver.copy(far[row].address, source[row].address, source[row].nbytes)
        launch(kernel, far[:, :64], b.upload(), far[:, 128:192])
        found = np.stack([far[row, 128:192].numpy() for row in range(17)]).astype(np.float32)
        np.testing.assert_array_equal(found, a.values() @ b.values(), f"with a leading stride of {ld}")


def last_of_a_vector(kernel: Kernel) -> None:
    scale, s = GuardedArray((129,), "fp32").fill(2), GuardedArray((1,), "fp32").fill(0)
    _expect(kernel, *_ones(129, 128, 128), 256, scale=scale.upload(), s=s.upload())


def many_slices(kernel: Kernel) -> None:
    """Few slices meet in one warp, and more in a kernel of their own."""
    m, n, k = kernel.schedule.tile
    for batch, blocks in ((None, 7), (None, 83), (2, 37)):
        run_problem(kernel, CaseProblem(m - 1, n - 3, blocks * k - 3, batch), seed=blocks)


def _reals(chance: np.random.Generator, *shape: int, dtype: str = "bf16") -> np.ndarray:
    return chance.standard_normal(shape, np.float32).astype(numpy_dtype(dtype))


def same_bits_every_run(kernel: Kernel) -> None:
    """Sums of real numbers depend on their order. The runs share one workspace, back to back."""
    chance, (m, n, k) = np.random.default_rng(0), kernel.schedule.tile
    left, right = _reals(chance, m - 1, 48 * k), _reals(chance, 2 * n, 48 * k).T
    a, b = DeviceArray.from_numpy(left), DeviceArray.from_numpy(right)
    outs = [output((m - 1, 2 * n), "fp32").upload() for _ in range(12)]
    size = kernel.workspace_size(a, b)
    workspace = dirty_workspace(size) if size else None
    assert size or kernel.schedule.split_k > 1, "K was not cut, so this shows nothing"
    for out in outs:
        kernel(a, b, out=out, workspace=workspace)
    first, *others = (out.numpy() for out in outs)
    np.testing.assert_allclose(first, left.astype(np.float32) @ right.astype(np.float32), atol=0.02)
    for run, other in enumerate(others, start=1):
        np.testing.assert_array_equal(other, first, f"run {run} differs from run 0")


def same_bits_beside_a_rival(kernel: Kernel) -> None:
    """Another kernel holds some SMs meanwhile, so blocks that are launched together do not run together."""
    rival = gemmgen.compile(structure("plain", "128x128x64", "cooperative", "persistent", max_sms=100))
    chance, (m, n, k) = np.random.default_rng(0), kernel.schedule.tile
    a, b = (DeviceArray.from_numpy(_reals(chance, rows, 48 * k)) for rows in (4 * m, 5 * n))
    ballast, product = DeviceArray.zeros((8192, 8192), "bf16"), DeviceArray.empty((8192, 8192), "bf16")
    alone, *crowded = (output((4 * m, 5 * n), "fp32").upload() for _ in range(12))
    kernel(a, b.T, out=alone)
    with on_device():
        driver.synchronize()
        stream = driver.create_stream()
        for _ in range(10):
            rival(ballast, ballast.T, out=product, stream=stream)
        for out in crowded:
            kernel(a, b.T, out=out)
        driver.synchronize()
        driver.destroy_stream(stream)
    assert np.isfinite(alone.numpy()).all(), "some results were not written"
    for out in crowded:
        np.testing.assert_array_equal(out.numpy(), alone.numpy(), "the bits changed beside another kernel")


def batch_invariance(name: str, row_counts: tuple[int, ...], n: int, k: int) -> None:
    """One row gets the same bits from `matmul`, wherever it lies among however many others."""
    chance, (dtype, _, _, precision, _) = np.random.default_rng(0), INPUTS[name]
    reals = partial(_reals, chance, dtype=dtype)
    row, weights, rows = reals(k), reals(n, k).T, reals(max(row_counts), k)
    b, out = DeviceArray.from_numpy(weights), "fp64" if dtype == "fp64" else "fp32"
    options = {"out_dtype": out, "precision": precision, "batch_invariant": True}
    gemmgen.prepare(DeviceArray.from_numpy(rows), b, m=row_counts, **options)
    results = []
    for m in row_counts:
        a = rows[-m:].copy()
        a[m * 2 // 3] = row
        results.append(gemmgen.matmul(DeviceArray.from_numpy(a), b, **options)[m * 2 // 3].numpy())
        np.testing.assert_array_equal(results[-1], results[0], f"M = {m} differs from M = {row_counts[0]}")
    np.testing.assert_allclose(
        results[0], row.astype(np.float32) @ weights.astype(np.float32), atol=INVARIANT[name]
    )


def _wide(epilogue: str = "plain", scheduler: str = "persistent", **more: Any) -> dict[str, Any]:
    return structure(epilogue, "128x128x64", "cooperative", scheduler, dtype=WIDE) | more


def _dense(m: int, n: int, k: int, batch: int | None = None) -> Callable[[Kernel], None]:
    return partial(run_problem, problem=CaseProblem(m, n, k, batch, forms=("dense",)))


_SLICED = {
    "one_warp": structure("scales", "16x16x32", "none", "stream_k", mma="mma_sync"),
    "swapped": structure("mixed", "24x32x64", "cooperative", "stream_k", swap_ab=True),
    "cluster": structure("two_matrices", "64x16x64", "cooperative", "stream_k", cluster="2x1"),
    "outputs": structure("two_outputs", "64x16x64", "pingpong", "stream_k", layout={"out": "col"}),
    "simt": structure("batched", "32x32x16", "none", "stream_k", dtype="fp32"),
}
_SPLITS = ("split_in_cluster", "split_in_workspace", "stream_k", "copy_ring", "summing_kernel")
_SUMS = {name: STRUCTURES[name] | {"dtype": WIDE, "epilogue": "acc"} for name in _SPLITS}
_PINGPONG = _wide(warp_specialization="pingpong") | {"epilogue": "acc + c[m, n]"}

EDGES = {
    "k_tail": Edge(_wide(), k_tail),
    "second_tile": Edge(_wide(), _dense(2176, 2176, 192)),
    **{f"odd_tile_count-{x}": Edge(_wide(cluster=x), odd_tile_count) for x in ("2x1", "1x2", "2x2")},
    **{f"pingpong_operand-{x}": Edge(_PINGPONG | {"cluster": x}, loaded_operand) for x in ("1x2", "2x2")},
    "ragged_row": Edge(_wide(dtype="bf16"), ragged_row),
    "view_of_columns": Edge(_wide(), view_of_columns),
    "misaligned_after_warm_call": Edge(_wide("bias"), misaligned_after_warm_call),
    "odd_leading_dimension": Edge(_wide(), _dense(1, 105, 107)),
    "odd_batch": Edge(_wide(), _dense(197, 197, 64, batch=768), large=True),
    "zero_factor": Edge(_wide("residual"), zero_factor),
    "empty": Edge(_wide("residual"), empty),
    "turns_without_depth": Edge(
        structure("plain", "64x16x16", "pingpong", "persistent", max_sms=2), turns_without_depth
    ),
    "offsets_past_32_bits": Edge(_wide(dtype="bf16"), offsets_past_32_bits),
    **{
        f"grid_limit-{scheduler}": Edge(_wide(scheduler=scheduler), _dense(8, 8, 8, batch=65_536), large=True)
        for scheduler in ("persistent", "data_parallel")
    },
    **{name: Edge(*edge) for name, edge in (NUMERIC_EDGES | FUSED_EDGES | REDUCING_EDGES).items()},
    **{name: Edge(*edge, large=True) for name, edge in LARGE_REDUCING_EDGES.items()},
    **{f"many_slices-{name}": Edge(fields, many_slices) for name, fields in _SLICED.items()},
    **{name: Edge(*edge) for name, edge in NARROW_EDGES.items()},
    "last_of_a_vector": Edge(_wide("scales", cluster="2x1"), last_of_a_vector),
    **{
        f"{check.__name__}-{name}": Edge(_SUMS[name], check, large=check is same_bits_beside_a_rival)
        for check, name in itertools.product((same_bits_every_run, same_bits_beside_a_rival), _SUMS)
    },
}
