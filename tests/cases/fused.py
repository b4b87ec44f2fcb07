"""Inputs that have broken other gated, block-scaled, grouped and gathering kernels, with their checks."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gemmgen import DeviceArray, Kernel, take
from gemmgen.runtime import driver
from gemmgen.runtime.context import on_device
from tests.cases.arrays import GuardedArray, output
from tests.cases.problems import CaseProblem
from tests.cases.running import launch, run_problem
from tests.cases.structures import structure, typed

INT32 = np.iinfo(np.int32)
ROUTINGS = {
    "empty groups": (16, 16, 64, 64),
    "no rows at all": (0, 0, 0, 0),
    "rows left over": (1, 2, 3, 130),
    "all in the last group": (0, 0, 0, 300),
    "decreasing": (200, 100, 250, 0),
    "negative": (-1, INT32.min, 140, -300),
    "oversized": (100, 301, INT32.max, 5),
    "extremes in turn": (INT32.min, INT32.max, INT32.min, INT32.max),
}


def _filled(shape: tuple[int, ...], dtype: str, values: Any, layout: str = "row") -> DeviceArray:
    return GuardedArray(shape, dtype, layout).fill(values).upload()


def scale_block_wider_than_the_tail(kernel: Kernel) -> None:
    """The arrays of scales fill their allocations exactly, in either order."""
    for k, layouts in itertools.product((1024, 1000), itertools.product(("row", "col"), repeat=2)):
        scales = _filled((32, 8), "fp32", 1, layouts[0]), _filled((8, 5), "fp32", 1, layouts[1])
        a, b, out = (
            _filled((32, k), "e4m3", 1),
            _filled((k, 576), "e4m3", 1, "col"),
            output((32, 576), "fp32"),
        )
        launch(kernel, a, b, out.upload(), block_scales=scales)
        out.check(k)


def every_scale_is_its_own(kernel: Kernel) -> None:
    """Small integers would let many a wrong scale pass for the right one."""
    m, n, k = 150, 600, 300
    of_a, of_b = 1 + np.arange(m * 3).reshape(m, 3), 1 + np.arange(3 * 5).reshape(3, 5)
    out, scales = output((m, n), "fp32"), (_filled((m, 3), "fp32", of_a), _filled((3, 5), "fp32", of_b))
    a, b = _filled((m, k), "e4m3", 1), _filled((k, n), "e4m3", 1, "col")
    launch(kernel, a, b, out.upload(), block_scales=scales)
    out.check((of_a * [128, 128, 44] @ of_b).repeat(128, 1)[:, :n])


def any_offsets(kernel: Kernel) -> None:
    for seed, (name, offsets) in enumerate(ROUTINGS.items()):
        try:
            run_problem(kernel, CaseProblem(75, 72, 136, batch=4, forms=("dense",)), seed, offsets)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


def offsets_change_under_a_bound_launch(kernel: Kernel) -> None:
    """Nothing that the host packed may depend on them."""
    a, b = _filled((200, 64), "bf16", 1), _filled((3, 64, 40), "bf16", np.arange(1, 4)[:, None, None], "col")
    offsets, out = DeviceArray.zeros(3, "int32"), DeviceArray.zeros((200, 40), "bf16")
    bound = kernel.bind(a, b, out=out, offsets=offsets)
    for sizes in ((200, 0, 0), (1, 129, 70), (0, 0, 200)):
        ends = DeviceArray.from_numpy(np.cumsum(sizes, dtype=np.int32))
        with on_device():
            driver.copy(offsets.address, ends.address, ends.nbytes)
        expected = np.repeat([64, 128, 192], sizes)[:, None].repeat(40, 1)
        np.testing.assert_array_equal(bound().numpy().astype(np.float32), expected)


def other_groups_do_not_leak(kernel: Kernel) -> None:
    """A tile also loads its neighbour's rows, and an unused group's weights may be anything."""
    rows, weights = np.ones((90, 1)), np.array([1, np.nan, 1, np.nan])[:, None, None]
    rows[20:70] = np.nan
    a, b = _filled((90, 72), "bf16", rows), _filled((4, 72, 40), "bf16", weights, "col")
    out = output((90, 40), "bf16")
    launch(kernel, a, b, out.upload(), offsets=_filled((4,), "int32", [20, 70, 90, 90]))
    out.check(72 * rows)


def many_groups(counts: tuple[int, ...], kernel: Kernel) -> None:
    """A warp reads 32 offsets at a time, and groups along K are sorted 1,024 at a time."""
    chance = np.random.default_rng(0)
    for groups in counts:
        sizes = chance.integers(0, 12, groups) * (chance.random(groups) < 0.4)
        sizes[40:110] = 0
        # Some offsets lie below earlier ones, but only in every other run of 64.
        is_low = (chance.random(groups) < 0.1) & (np.arange(groups) // 64 % 2 == 0)
        offsets = np.where(is_low, 3, sizes.cumsum())
        offsets[-1] += 5
        run_problem(kernel, CaseProblem(2, 8, 4, batch=groups, forms=("dense",)), groups, offsets)


def groups_along_k_at_odd_offsets(kernel: Kernel) -> None:
    """A K block also spans the neighbouring groups, and the rows after the last may be anything."""
    rows, offsets = np.ones((80, 1)), _filled((5,), "int32", [5, 5, 64, 66, 69])
    rows[64:66] = rows[69:] = np.nan
    a, b, out = _filled((80, 72), "bf16", rows), _filled((80, 40), "bf16", rows), output((5, 72, 40), "bf16")
    if kernel.schedule.gather:
        b = take(b, _filled((80,), "int32", np.arange(80)))
    launch(kernel, a.T, b, out.upload(), offsets=offsets)
    out.check(np.array([5, 0, 59, np.nan, 3])[:, None, None])


def a_gather_reads_no_padding(kernel: Kernel) -> None:
    """The source fills its allocation exactly, so that a bounds check sees any read beside it."""
    b, index = _filled((64, 40), "bf16", 1, "col"), _filled((4,), "int32", [2, 0, 3, -1])
    rows = _filled((3, 64), "bf16", np.arange(1, 4)[:, None])
    out = output((4, 40), "bf16")
    launch(kernel, take(rows, index), b, out.upload())
    out.check(np.array([192, 64, 0, 0])[:, None])


def odd_halves(kernel: Kernel) -> None:
    """With a row-major B, up then starts off a chunk, though gate does not."""
    for n in (1, 7, 36, 129):
        run_problem(kernel, CaseProblem(17, n, 40), n)


_KINDS = {
    "staged_straddling": {"tile": "128x224x128"},
    "wide": {"tile": "128x256x128"},
    "straddling": {"tile": "64x96x256"},
    "swapped": {"tile": "32x64x128", "swap_ab": True},
    "mma_sync": {"tile": "64x96x64", "arch": "sm_89", "warp_specialization": "none"},
}
_GROUPED = {
    "cluster": {"tile": "128x128x64", "cluster": "2x1"},
    "pingpong": {"tile": "64x64x64", "warp_specialization": "pingpong"},
    "swapped": {"tile": "16x128x64", "swap_ab": True, "warps": "1x4", "scheduler": "data_parallel"},
    "simt": {"tile": "64x64x16", "arch": "sm_75", "warp_specialization": "none"},
}
_ALONG_K = {"grouped": "k", "layout": "col,row"}
_GROUPED_ALONG_K = {
    "tma": {**_ALONG_K, "tile": "128x128x64", "cluster": "2x1"},
    "gathered": {**_ALONG_K, "tile": "64x64x32", "gather": "b"},
    "copied": {**_ALONG_K, "tile": "64x64x32", "gather": "b", "arch": "sm_80", "warp_specialization": "none"},
}
_TINY = {"tile": "16x16x16", "arch": "sm_80", "warp_specialization": "none", "warps": "1x1"}


def _schedule(epilogue: str = "plain", **fields: Any) -> dict[str, Any]:
    return (
        structure(epilogue, "128x128x64", "cooperative", "persistent", grouped=fields.get("grouped", False))
        | fields
    )


FUSED_EDGES: dict[str, tuple[dict[str, Any], Callable[[Kernel], None]]] = {
    **{
        f"{check.__name__}-{name}": (_schedule(**typed("block_fp8", out="fp32"), **fields), check)
        for check in (scale_block_wider_than_the_tail, every_scale_is_its_own)
        for name, fields in _KINDS.items()
    },
    **{
        f"{check.__name__}-{name}": (_schedule(grouped=True, **fields), check)
        for check in (any_offsets, offsets_change_under_a_bound_launch, other_groups_do_not_leak)
        for name, fields in _GROUPED.items()
    },
    **{
        f"{check.__name__}-{name}": (_schedule(**fields), check)
        for check in (any_offsets, groups_along_k_at_odd_offsets)
        for name, fields in _GROUPED_ALONG_K.items()
    },
    "many_groups-rows": (_schedule(grouped=True, **_GROUPED["pingpong"]), partial(many_groups, (33, 512))),
    "many_groups-reducing": (_schedule("rows", grouped=True, **_TINY), partial(many_groups, (33, 530))),
    "many_groups-columns": (_schedule("whole", grouped=True, **_TINY), partial(many_groups, (34,))),
    "many_groups-along_k": (_schedule(**_ALONG_K, **_TINY), partial(many_groups, (33, 1100))),
    **{
        f"a_gather_reads_no_padding-{name}": (_schedule(gather="a", **fields), a_gather_reads_no_padding)
        for name, fields in (("producer", {}), ("copied", _TINY))
    },
    "any_offsets-block_scales": (_schedule("gated", grouped=True, **typed("block_fp8")), any_offsets),
    **{f"odd_halves-{b}": (_schedule("gated_biases", layout={"b": b}), odd_halves) for b in ("row", "col")},
}
