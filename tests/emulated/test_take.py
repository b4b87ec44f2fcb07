"""Gathers and groups along K, as callers of `matmul`, `grouped_matmul` and a kernel meet them."""

import json

import numpy as np
import pytest

import gemmgen
from gemmgen import DeviceArray, UsageError, grouped_matmul, matmul, take
from gemmgen.api import selection
from gemmgen.toolchain.artifact import write_artifact
from tests.emulated.test_fused_calls import empty, ends, given, integers, real

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("error:gemmgen")]
__all__ = ["given"]  # a fixture

SMALL = {"tile": "64x64x64"}


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_taken_rows_stand_for_a_copy(given, dtype):
    x, w, index = integers(7, 40), integers(24, 40), np.array([6, 0, 7, 6, -1], dtype)
    taken = take(given(x), given(index))
    assert (taken.shape, taken.T.shape) == ((5, 40), (40, 5))
    expected = (real(x)[[6, 0, 0, 6, 0]] * [[1], [1], [0], [1], [0]]) @ real(w).T
    for _ in range(2):  # the second call is cached
        np.testing.assert_array_equal(real(matmul(taken, given(w).T, schedule=SMALL)), expected)


def test_a_square_array_and_its_transpose_are_told_apart(given):
    x, w, index = integers(16, 16), integers(2, 16, 16)[1], np.arange(16, dtype=np.int32)[::-1].copy()
    taken, b = take(given(x), given(index)), given(w)
    np.testing.assert_array_equal(real(matmul(taken, b.T, schedule=SMALL)), real(x)[index] @ real(w).T)
    np.testing.assert_array_equal(real(matmul(taken.T, b.T, schedule=SMALL)), real(x)[index].T @ real(w).T)


def test_a_column_major_array_is_copied_with_a_warning():
    x, w, index = DeviceArray.from_numpy(integers(40, 8)).T, integers(24, 40), np.array([6, 0], np.int32)
    with pytest.warns(UserWarning, match="give each matrix a unit stride"):
        found = matmul(take(x, index), w.T, schedule=SMALL)
    np.testing.assert_array_equal(real(found), real(x)[index] @ real(w).T)


@pytest.mark.parametrize(("rows", "taken"), [(0, 3), (3, 0)])
def test_nothing_to_take(rows, taken):
    found = matmul(take(integers(rows, 40), np.zeros(taken, np.int32)), integers(24, 40).T, schedule=SMALL)
    np.testing.assert_array_equal(real(found), np.zeros((taken, 24)), strict=False)


@pytest.mark.parametrize("slots", [70, 0])
def test_gradients_accumulate_in_place(given, slots):
    x, dy, index = integers(9, 24), integers(slots, 16), np.arange(slots, dtype=np.int32) % 9
    offsets, before = np.array([5, 5, 67], np.int32), integers(3, 16, 24, dtype=np.float32)
    total = given(before.copy())
    operands = given(dy).T, take(given(x), given(index)), given(offsets)
    grouped_matmul(*operands, epilogue="acc + c[group, m, n]", c=total, out=total, schedule=SMALL)
    parts = [real(dy)[span].T @ real(x)[index][span] for span in (slice(5), slice(0), slice(5, 67))]
    np.testing.assert_array_equal(real(total), before + parts)


def test_groups_along_k_name_the_layout_that_needs_no_copy():
    a, b, offsets = integers(16, 40), integers(40, 24), np.array([3, 40], np.int32)
    with pytest.warns(UserWarning, match="reads it only across K; store a column-major"):
        found = grouped_matmul(a, b, offsets, schedule=SMALL)
    np.testing.assert_array_equal(real(found), [real(a)[:, k] @ real(b)[k] for k in (slice(3), slice(3, 40))])


def test_prepare_compiles_what_a_gather_needs(monkeypatch):
    x, w, index = empty(7, 40), empty(24, 40), ends(9)
    gemmgen.prepare(take(x, index), w.T, m=[2, 9], schedule=SMALL)
    monkeypatch.setattr(selection, "_recent_kernel", None)
    assert matmul(take(x, index[:2]), w.T, schedule=SMALL).shape == (2, 24)


def test_a_built_folder_keeps_both(tmp_path):
    built = gemmgen.compile("expert_gradients")
    folder = write_artifact(built.artifact, tmp_path)
    written = json.loads((folder / "expert_gradients.json").read_text())
    assert [written[key] for key in ("format", "grouped", "gather", "index_dtype")] == [3, "k", "b", "int32"]
    assert gemmgen.load(folder).artifact.manifest == built.artifact.manifest
    assert gemmgen.load(folder).schedule == built.schedule


def taken(*shape, index=None):
    return take(empty(*shape or (8, 8)), ends(8) if index is None else index)


def gradients(b, offsets=None):
    return gemmgen.compile("expert_gradients")(empty(8, 8).T, b, offsets=offsets or ends())


REFUSALS = {
    "not as list": lambda: taken(index=[0, 1]),
    "combine the two indices": lambda: take(taken(), ends()),
    "only one of a and b": lambda: matmul(taken(), taken()),
    "take needs a 2-D array": lambda: matmul(taken(2, 8, 8), empty(8, 8)),
    "index of b must be 1-D": lambda: matmul(empty(8, 8), taken(index=ends((2, 4)))),
    "must be int32 or int64, but is fp32": lambda: matmul(taken(index=empty(8, dtype="fp32")), empty(8, 8)),
    r"a of shape \(8, 5\) and b .* differ in K": lambda: matmul(taken(index=ends(5)).T, empty(8, 8)),
    "must run along M, which the offsets cut": lambda: grouped_matmul(taken().T, empty(2, 8, 8), ends()),
    "must run along K, which the offsets cut": lambda: grouped_matmul(taken(), empty(8, 8), ends()),
    "only a can be gathered": lambda: matmul(empty(8, 8), taken(), epilogue="swiglu"),
    "offsets must be 1-D": lambda: grouped_matmul(empty(8, 8).T, empty(8, 8), ends((2, 2))),
    r"out must have shape \(2, 8, 8\)": lambda: grouped_matmul(
        empty(8, 8).T, empty(8, 8), ends(), out=empty(8, 8)
    ),
    "split cannot follow groups or a gather along K": lambda: grouped_matmul(
        empty(8, 8, dtype="fp32").T, empty(8, 8, dtype="fp32"), ends(), precision="split"
    ),
    "TMA cannot fetch gate and up": lambda: gemmgen.compile(
        {"dtype": "fp32", "grouped": "k", "epilogue": "swiglu", "warp_specialization": "cooperative"}
    ),
    "would need gather: a": lambda: gemmgen.compile("gemm_bf16")(taken(), empty(8, 8).T),
    r"so b must be gemmgen.take\(array, index\)$": lambda: gradients(empty(8, 8)),
    "build one with index_dtype: int64": lambda: gradients(taken(index=DeviceArray.zeros(8, np.int64))),
    "grouped: k, so b must be 2-D": lambda: gradients(empty(2, 8, 8)),
    "grouped: true, so b must be 3-D": lambda: gemmgen.compile("experts")(
        empty(8, 8), empty(8, 8).T, offsets=ends()
    ),
    "cute does not cover a": lambda: matmul(taken(), empty(8, 8), schedule={"backend": "cute"}),
    "cute does not cover k": lambda: grouped_matmul(
        empty(8, 8).T, empty(8, 8), ends(), schedule={"backend": "cute"}
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises(UsageError, match=message):
        REFUSALS[message]()
