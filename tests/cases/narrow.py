"""Kernels with `load_bytes`, on operands that are aligned to just that many bytes, or to fewer."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from gemmgen import DeviceArray, Kernel
from gemmgen.dtypes import DTYPES
from gemmgen.runtime.views import numpy_dtype
from tests.cases.arrays import POISON, output
from tests.cases.problems import CaseProblem
from tests.cases.running import launch, run_problem
from tests.cases.structures import structure, typed

BATCH = 3


def _aligned_to(width: int, values: np.ndarray, dtype: str, layout: str) -> DeviceArray:
    """Uploads a batch amid poison, with a pointer and a leading stride that are odd multiples of `width`."""
    stored = values if layout == "row" else values.swapaxes(1, 2)
    (batch, lines, length), step = stored.shape, width // DTYPES[dtype].size
    ld = (-(-length // step) | 1) * step
    storage = np.full(step + stored.size // length * ld, POISON if dtype == "int8" else np.nan)
    storage[step:].reshape(batch, lines, ld)[..., :length] = stored
    memory = DeviceArray.from_numpy(storage.astype(numpy_dtype(dtype)))
    strides = (lines * ld, ld, 1) if layout == "row" else (lines * ld, 1, ld)
    return DeviceArray(memory.address + width, values.shape, dtype, strides, owner=memory)


def _multiply(kernel: Kernel, widths: tuple[int, int], m: int, n: int, k: int) -> bool:
    """Checks a product, and says whether it needed a workspace."""
    schedule, chance = kernel.schedule, np.random.default_rng([m, n, k])
    left, right = chance.integers(-2, 3, (BATCH, m, k)), chance.integers(-2, 3, (BATCH, k, n))
    a = _aligned_to(widths[0], left, schedule.dtype.a, schedule.layout.a)
    b = _aligned_to(widths[1], right, schedule.dtype.b, schedule.layout.b)
    out = output((BATCH, m, n), schedule.dtype.out, form="dense")
    target = out.upload()
    launch(kernel, a, b, target)
    out.check(left @ right)
    return kernel.workspace_size(a, b, out=target) > 0


def read_in_place(kernel: Kernel) -> None:
    """Lines end at every place within a load. An operand is copied only if it is less aligned than a load."""
    schedule = kernel.schedule
    (m, n, k), widths, size = schedule.tile, schedule.load_bytes, DTYPES[schedule.dtype.a].size
    sizes = [(m + extra, n + extra, k + extra) for extra in range(1, 8 // size + 1)]
    for each in (*sizes, (9, 9, 6), (m - 2, n - 2, (2 * schedule.stages + 1) * k + 2)):
        assert not _multiply(kernel, widths, *each), f"an operand of {each} was copied"
    for narrower in ((widths[0] // 2, widths[1]), (widths[0], widths[1] // 2)):
        if min(narrower) >= size:
            assert _multiply(kernel, narrower, m + 1, n + 1, k + 1), f"{narrower} bytes were read in place"


def dense_lines(kernel: Kernel) -> None:
    """For kernels that take more than A and B. Dense operands end with their allocations."""
    m, n, k = kernel.schedule.tile
    for extra, batch in itertools.product((2, 4, 7), (None, BATCH)):
        run_problem(kernel, CaseProblem(m + extra, n // 2 + extra, 2 * k + extra, batch, forms=("dense",)))


def _narrow(widths: str, tile: str, layout: str, epilogue: str = "plain", **more: Any) -> dict[str, Any]:
    fields = {"mma": "mma_sync", "load_bytes": widths, "layout": layout} | more
    return structure(epilogue, tile, "none", "persistent", **fields)


_PLAIN = {
    "one_warp": _narrow("2x2", "16x16x32", "row, col", **typed("fp16")),
    "attention": _narrow("8x16", "64x64x64", "row, row", **typed("fp16")),
    "uneven_threads": _narrow("4x2", "48x48x48", "col, row", warps="3x1", swap_ab=True),
    "single_stage": _narrow("2x4", "32x32x16", "col, col", stages=1),
    "int8": _narrow("2x8", "32x32x64", "row, col", **typed("int8"), arch="sm_80"),
    "fp64": _narrow("8x8", "32x32x16", "row, row", **typed("fp64")),
    "simt": _narrow("4x8", "32x32x16", "row, row", **typed("fp32"), mma="simt"),
    "without_cp_async": _narrow("8x4", "32x32x16", "col, col", **typed("fp32"), mma="simt", arch="sm_75"),
}
_FUSED = {
    "gated": _narrow("4x2", "32x64x32", "row, row", "gated"),
    "gathered_groups": _narrow("16x4", "32x32x32", "row, col", gather="a", grouped=True),
    "groups_along_k": _narrow("2x8", "32x32x32", "col, row", grouped="k"),
}

NARROW_EDGES: dict[str, tuple[dict[str, Any], Callable[[Kernel], None]]] = {
    f"{check.__name__}-{name}": (schedule, check)
    for check, schedules in ((read_in_place, _PLAIN), (dense_lines, _FUSED))
    for name, schedule in schedules.items()
}
