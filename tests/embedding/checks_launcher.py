"""What the C launcher refuses, and how it treats contexts and a driver that fails."""

import ctypes
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.embedding import stand_in
from tests.embedding.binding import CArray, Launcher, Refused, link_launchers

A, B, OUT, C, WORKSPACE = (index << 40 for index in range(1, 6))
TOP, ROWS, TOTAL, PREVIOUS = (index << 40 for index in range(6, 10))
REDUCING = {
    "name": "reducing",
    "dtype": {"a": "bf16", "b": "bf16", "previous": "fp32"},
    "tile": [64, 64, 64],
    "epilogue": "top[m, n // 16]: max(acc); rows[m]: argmax(acc); total[n]: sum(acc) + previous[n]",
}
SANITIZED = ("-fsanitize=undefined", "-fsanitize-undefined-trap-on-error")


@pytest.fixture(scope="module")
def launchers(tmp_path_factory):
    return link_launchers(
        ["residual", "stream_k", REDUCING], tmp_path_factory.mktemp("launchers"), *SANITIZED
    )


@pytest.fixture
def launcher(launchers):
    stand_in.set_context(stand_in.PRIMARY_CONTEXT)
    stand_in.take_record()
    yield launchers[0].load()
    launchers[0].unload()
    assert stand_in.variable("modules").value == 0


def problem(launcher, **changes):
    arrays = {"a": CArray(A), "b": CArray(B), "out": CArray(OUT), "c": CArray(C)}
    return launcher.args(**{"m": 64, "n": 64, "k": 64, "alpha": 1, "beta": 1, **arrays, **changes})


def launches():
    return [line.split()[1].rstrip(",") for line in stand_in.take_record() if line.startswith("launch")]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": CArray()}, "a is null"),
        ({"b": CArray()}, "b is null"),
        ({"out": CArray()}, "out is null"),
        ({"c": CArray()}, "c is null"),
        ({"k": -1}, "must not be negative"),
        ({"batch": -1}, "must not be negative"),
        ({"m": 2**31}, "a size exceeds"),
        ({"m": 2**62}, "too large"),
        ({"a": CArray(A, -(2**63))}, "too large"),
        ({"b": CArray(B + 1)}, "address of b is not a multiple of its element size"),
        ({"out": CArray(OUT, 63)}, "out overlaps itself"),
        ({"batch": 2}, "out overlaps itself"),
        ({"out": CArray(A)}, "out shares elements with a"),
        ({"batch": 2, "out": CArray(OUT, 0, 4096), "c": CArray(C, 0, 4096)}, "c has no batch index"),
        ({"k": 63}, "residual_workspace_size"),
    ],
)
def test_a_refusal_has_a_reason_and_queues_nothing(launcher, changes, message):
    with pytest.raises(Refused, match=message):
        launcher.launch(problem(launcher, **changes))
    assert not stand_in.take_record()


@pytest.mark.parametrize(
    "changes", [{"beta": 0, "c": CArray()}, {"k": 0, "a": CArray(), "b": CArray()}, {"c": CArray(OUT)}]
)
def test_unread_arrays_may_be_null_and_out_may_be_c(launcher, changes):
    launcher.launch(problem(launcher, **changes))
    assert launches() == ["residual_kernel"]


def test_an_empty_problem_needs_no_arrays(launcher):
    launcher.launch(launcher.args(m=0, n=8, k=8))
    assert not stand_in.take_record()


def test_the_workspace_is_checked(launcher):
    args = problem(launcher, k=63)
    size = launcher.workspace_size(args)
    for workspace, given, message in (
        (WORKSPACE, size - 1, "smaller"),
        (0, size, "null"),
        (128, size, "aligned"),
    ):
        with pytest.raises(Refused, match=message):
            launcher.launch(args, workspace, given)
    with pytest.raises(Refused, match="aligned"):
        launcher.workspace_init(WORKSPACE + 128, size)
    launcher.workspace_init(0, 0)
    assert not stand_in.take_record()
    launcher.launch(args, WORKSPACE, size)
    assert len(launches()) == 3


def test_the_workspace_can_be_sized_before_the_arrays_exist(launcher):
    unallocated = launcher.args(m=64, n=63, k=64, beta=1)
    assert launcher.workspace_size(unallocated) == launcher.workspace_size(problem(launcher, n=63)) > 0


def test_absurd_sizes_never_overflow(launcher, launchers):
    """Undefined behavior would trap, and end this process."""
    extremes = (1, 2**16 + 1, 2**31 - 2**16, 2**40, 2**48, 2**63 - 1, -(2**63))
    launched = 0
    for each in (launcher, launchers[1].load()):
        for m, n, k, batch, stride in itertools.product(extremes, repeat=5):
            arrays = {name: CArray(at, stride, stride) for name, at in (("a", A), ("b", B), ("out", OUT))}
            try:
                each.launch(problem(each, m=m, n=n, k=k, batch=batch, **arrays), WORKSPACE, 2**60)
            except Refused as refusal:
                assert refusal.status < 0 and not stand_in.take_record(), (m, n, k, batch, stride)
            else:
                assert max(m, n, k, batch) < 2**31 and launches()
                launched += 1
    launchers[1].unload()
    assert launched


@pytest.fixture
def reducer(launcher, launchers):
    yield launchers[2].load()
    launchers[2].unload()


def reduction(reducer, **changes):
    places = {"a": A, "b": B, "top": TOP, "rows": ROWS, "total": TOTAL, "previous": PREVIOUS}
    return reducer.args(
        **{"m": 64, "n": 64, "k": 64, **{x: CArray(at) for x, at in places.items()}, **changes}
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["kernel", "finish_rows", "finish_columns"]),
        ({"previous": CArray(TOTAL)}, ["kernel", "finish_rows", "finish_columns"]),
        ({"m": 0, **dict.fromkeys(("a", "top", "rows"), CArray())}, ["finish_columns"]),
        ({"n": 0, **dict.fromkeys(("b", "top", "total", "previous"), CArray())}, ["finish_rows"]),
    ],
    ids=["whole", "in place", "no rows", "no columns"],
)
def test_finishing_kernels_follow_the_product(reducer, changes, expected):
    args = reduction(reducer, **changes)
    reducer.launch(args, WORKSPACE, reducer.workspace_size(args))
    assert launches() == [f"reducing_{name}" for name in expected]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "reducing_workspace_size"),
        ({"rows": CArray()}, "rows is null"),
        ({"m": 0, "total": CArray()}, "total is null"),
        ({"m": 0, "total": CArray(TOTAL + 2)}, "address of total is not a multiple"),
        ({"rows": CArray(TOTAL)}, "total shares elements with rows"),
        ({"rows": CArray(PREVIOUS)}, "rows shares elements with previous"),
        ({"top": CArray(TOP, 3)}, "top overlaps itself: its leading stride"),
        ({"batch": 2, "top": CArray(TOP, 0, 256)}, "rows overlaps itself: its batch stride"),
    ],
)
def test_a_bad_result_is_refused(reducer, changes, message):
    with pytest.raises(Refused, match=message):
        reducer.launch(reduction(reducer, **changes))
    assert not stand_in.take_record()


def test_absurd_sizes_never_overflow_the_partial_states(reducer):
    outcomes = set()
    for m, n, batch in itertools.product((0, 1, 2**31 - 2**16, 2**31, 2**48), repeat=3):
        results = {
            name: CArray(at, 0, 1 << 48) for name, at in (("top", TOP), ("rows", ROWS), ("total", TOTAL))
        }
        try:
            reducer.launch(reduction(reducer, m=m, n=n, batch=batch, **results), WORKSPACE, 2**60)
            outcomes.add(bool(launches()))
        except Refused as refusal:
            assert refusal.status < 0 and not stand_in.take_record(), (m, n, batch)
            outcomes.add("refused")
    assert outcomes == {True, False, "refused"}


@pytest.mark.parametrize("function", ["load", "workspace_size", "workspace_init", "launch"])
def test_a_null_handle_is_refused(launcher, function):
    with pytest.raises(Refused, match="null"):
        launcher.call(function, *[None] * 5)


def test_another_context_is_refused(launcher):
    stand_in.set_context(0xC1)
    for attempt in (
        lambda: launcher.launch(problem(launcher)),
        lambda: launcher.workspace_init(WORKSPACE, 256),
    ):
        with pytest.raises(Refused, match="not the one that the kernel was loaded into"):
            attempt()
    assert not stand_in.take_record()


def test_a_thread_without_a_context_borrows_the_kernels(launcher):
    def launch():
        launcher.launch(problem(launcher))
        with pytest.raises(Refused):
            launcher.launch(problem(launcher, a=CArray()))
        return launches(), stand_in.context()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(launch).result() == (["residual_kernel"], None)


def test_a_warm_launch_asks_about_the_context_once(launcher):
    with stand_in.setting("context_calls", 0):
        launcher.launch(problem(launcher))
        assert stand_in.variable("context_calls").value == 1


@pytest.mark.parametrize("current", [stand_in.REUSED_CONTEXT, stand_in.PRIMARY_CONTEXT, None])
@pytest.mark.parametrize("later_id", [0, 2], ids=["destroyed", "reused"])
def test_a_kernel_outlives_its_context(launchers, later_id, current):
    stand_in.set_context(stand_in.REUSED_CONTEXT)
    launcher = launchers[0].load()
    stand_in.take_record()
    stand_in.set_context(current)
    with stand_in.setting("reused_id", later_id):
        with pytest.raises(Refused, match="destroyed or reset"):
            launcher.launch(problem(launcher))
        with pytest.raises(Refused, match="destroyed or reset"):
            launcher.workspace_init(WORKSPACE, 256)
        launcher.unload()
    untouched, stand_in.variable("modules").value = stand_in.variable("modules").value, 0
    assert (untouched, stand_in.take_record(), stand_in.context()) == (1, [], current)


@pytest.mark.parametrize("current", [stand_in.PRIMARY_CONTEXT, None])
def test_unload_reaches_a_context_that_is_not_current(launchers, current):
    stand_in.set_context(stand_in.REUSED_CONTEXT)
    launchers[0].load()
    stand_in.set_context(current)
    launchers[0].unload()
    assert (stand_in.variable("modules").value, stand_in.context()) == (0, current)


def test_load_needs_a_context_and_the_right_gpu(launcher):
    other = Launcher(launcher.library, launcher.folder)
    other.handle = ctypes.c_void_p(1)
    with stand_in.setting("major", 8), pytest.raises(Refused, match=r"compute capability 9\.0"):
        other.load()
    assert not other.handle
    stand_in.set_context(None)
    with pytest.raises(Refused, match="no CUDA context"):
        other.load()


def test_a_driver_failure_is_passed_on_and_stops_the_launches(launcher):
    with (
        stand_in.setting("launch_status", 719),
        pytest.raises(Refused, match="driver's own words") as failure,
    ):
        launcher.launch(problem(launcher, k=63), WORKSPACE, 1 << 30)
    assert failure.value.status == 719
    assert len(launches()) == 1


def test_every_status_has_a_message_of_its_own(launcher):
    header = (launcher.folder / "residual.h").read_text()
    statuses = [int(value) for value in re.findall(r"residual_\w+ = (-?\d+)", header)]
    messages = {launcher.error_string(status) for status in statuses}
    assert len(messages) == len(statuses) > 5 and "unknown status" not in messages
    assert {launcher.error_string(status) for status in (-99, -10_000, -(2**31))} == {"unknown status"}
