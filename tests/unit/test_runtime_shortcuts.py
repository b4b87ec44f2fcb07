"""A warm call on tensors skips most checks, and must still notice all that those do."""

import ctypes
import operator
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import gemmgen
from gemmgen import UsageError
from gemmgen.runtime import driver, shortcuts
from gemmgen.runtime.libraries import library_of
from gemmgen.runtime.views import View
from tests.unit import test_runtime_torch as base
from tests.unit.test_runtime_torch import assert_spoils_backward, lean_kernel, torch
from tests.unit.toy import ARTIFACT, DEEP

gpu, kernel = base.gpu, base.kernel


@pytest.fixture(autouse=True)
def context(gpu):
    gpu.push_primary_context(0)


def ints(*shape):
    return torch.randint(-2, 3, shape).float()


def problem(m=4, n=8, k=8):
    return {
        "a": ints(m, k),
        "b": ints(k, n),
        "out": ints(m, n),
        "bias": ints(n),
        "c": ints(m, n),
        "beta": 2.0,
    }


def check(kernel, call):
    expected = call["a"] @ call["b"] + torch.as_tensor(call["bias"]) + call["beta"] * call["c"]
    assert torch.equal(kernel(**call), expected)


def warm(kernel, call):
    for _ in range(2):
        kernel(**call)
    with only_shortcuts():
        kernel(**call)
    return call


def only_shortcuts():
    return mock.patch.object(library_of(torch.Tensor), "scan", None)


@pytest.mark.parametrize("k", [8, DEEP], ids=["plain", "with a workspace"])
@pytest.mark.parametrize("change", [{}, {"out": None}], ids=["given out", "new out"])
def test_a_shortcut_follows_addresses_scalars_and_the_stream(gpu, kernel, k, change):
    warm(kernel, problem(k=k) | change)
    with only_shortcuts():
        for beta, gpu.torch.stream in ((1.0, 0), (-3, 5), (2.0, 0)):
            check(kernel, problem(k=k) | change | {"beta": beta})
    assert [launch.stream for launch in gpu.launches[-3:]] == [0, 5, 0]


def test_a_kernel_may_take_a_workspace_that_the_call_does_not_need(gpu):
    (variant,) = ARTIFACT.manifest.variants
    (launch,) = variant.launches
    parameters = [replace(x, value="workspace") if x.name == "scratch" else x for x in launch.parameters]
    variant = replace(variant, launches=(replace(launch, parameters=tuple(parameters)),))
    kernel = gemmgen.Kernel(replace(ARTIFACT, manifest=replace(ARTIFACT.manifest, variants=(variant,))))
    warm(kernel, problem())
    with only_shortcuts():
        check(kernel, problem())


def test_the_driver_moves_a_tensor_map_that_holds_more_than_its_address(gpu, kernel, monkeypatch):
    def point_map(place, address):
        moves.append(address)
        (ctypes.c_uint64 * 16).from_address(place)[::15] = address, address // 16

    moves = []
    monkeypatch.setattr(driver, "address_replacer", lambda: point_map)
    warm(kernel, problem())
    with only_shortcuts():
        check(kernel, call := problem())
    assert moves[-1] == call["a"].data_ptr()


CHANGES = {
    "a stride": lambda: {"a": ints(4, 16)[:, :8]},
    "the shapes": lambda: {"a": ints(2, 2, 8), "out": ints(2, 2, 8), "c": ints(2, 8)},
    "an alignment": lambda: {"b": ints(65)[1:].view(8, 8)},
    "a lazy negation": lambda: {"b": torch._neg_view(ints(8, 8))},
    "a NumPy array": lambda: {"bias": np.ones(8, np.float32)},
    "a zero scalar": lambda: {"beta": 0.0},
    "a parameter": lambda: {"b": torch.nn.Parameter(ints(8, 8), requires_grad=False)},
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_unlike_tensors_get_their_own_call(kernel, change):
    warm(kernel, problem())
    for _ in range(3):
        check(kernel, problem() | change())
        check(kernel, problem())


def nested(tensor):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is a prototype
        return torch.nested.nested_tensor([tensor])


def without_memory(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: {"a": call["a"].half()}, "takes a as fp32"),
        (lambda call: {"a": call["a"].to_sparse()}, "not a dense tensor"),
        (lambda call: {"a": nested(call["a"])}, "a is not a dense tensor"),
        (lambda call: {"b": nested(call["b"])}, "b is not a dense tensor"),
        (lambda call: {"bias": nested(call["bias"])}, "bias is not a dense tensor"),
        (lambda call: {"b": [1.0]}, "b is a list"),
        (lambda call: {"bias": "none"}, "bias is no option"),
        (lambda call: {"out": call["a"][:]}, "out shares elements with a"),
        (lambda call: {"out": call["a"]}, "out shares elements with a"),
        (lambda call: {"out": call["b"][2:6]}, "out shares elements with b"),
        (lambda call: {"out": torch._neg_view(call["out"])}, "out is a lazily negated view"),
    ],
)
def test_a_warm_call_refuses_what_a_cold_one_does(gpu, kernel, change, message):
    call = warm(kernel, problem())
    gpu.launches.clear()
    with pytest.raises(UsageError, match=message):
        kernel(**call | change(call))
    assert not gpu.launches
    check(kernel, call)


def test_a_tensor_whose_memory_was_freed_is_refused(gpu, kernel):
    call = warm(kernel, problem())
    with pytest.raises(UsageError, match="b has no memory"):
        kernel(**call | {"b": without_memory(ints(8, 8))})


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("stream", [None, 0])
def test_a_trace_that_would_miss_the_product_is_refused(kernel, stream):
    call = problem() | {"out": None}
    for _ in range(2):
        with pytest.raises(UsageError, match="is tracing this call, and would record no product"):
            torch.jit.trace(lambda a: kernel(**call | {"a": a}, stream=stream), call["a"])
        warm(kernel, call)


def test_dynamo_stays_out_of_a_kernels_call(kernel, monkeypatch):
    import gemmgen.api.functions  # noqa: F401 (as `compile` and `load` do)

    graphs, library = [], library_of(torch.Tensor)
    for name in ("is_cuda", "get_device"):  # Dynamo cannot read the fake ones
        monkeypatch.delattr(torch.Tensor, name)
    monkeypatch.setattr(
        library, "view", lambda name, x: View(x.data_ptr(), (*x.shape,), x.stride(), "fp32", 4, 0)
    )

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op == "call_function"])
        return graph

    def function(a, **others):
        return kernel(-a, **others) + 1

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, dynamic=True)
    for m in (4, 4, 4, 5, 5, 5):
        call = problem(m) | {"out": None}
        assert torch.equal(compiled(**call), 1 - call["a"] @ call["b"] + call["bias"] + 2 * call["c"])
    assert [targets for targets in graphs if targets] == [[operator.neg], [operator.add]]
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="use matmul with schedule="):
        torch.compile(function, backend=backend, fullgraph=True)(**call)


def test_one_tensor_may_be_both_an_operand_and_out(kernel):
    def in_place(call):
        return call | {"c": call["out"]}

    warm(kernel, in_place(problem()))
    with only_shortcuts():
        check(kernel, in_place(problem()))
        check(kernel, problem())
    check(kernel, in_place(problem()) | {"a": ints(4, 16)[:, :8]})


def test_gradients_are_noticed_when_they_are_switched_on(kernel):
    weighted, written = problem(), problem()
    weighted["b"].requires_grad_(), written["out"].requires_grad_()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error")
        warm(kernel, weighted), warm(kernel, written)
    with pytest.warns(UserWarning, match="b requires grad"):
        kernel(**weighted)
    for _ in range(3):
        with pytest.raises(UsageError, match="out requires grad"):
            kernel(**written)


def test_every_given_output_counts_as_written(gpu):
    several, call = lean_kernel("extra"), {"a": ints(4, 8), "b": ints(8, 8), "extra": ints(4, 8)}
    for out in (None, ints(4, 8)):
        warm(several, call | {"out": out})
        with only_shortcuts():
            for tensor in filter(torch.is_tensor, (call["extra"], out)):
                assert_spoils_backward(tensor, lambda out=out: several(**call, out=out))
            results = several(**call, out=out)
        assert results.extra is call["extra"] and results.out.shape == (4, 8)
        assert out is None or results.out is out
    assert call["a"]._version == 0


def test_another_context_gets_its_own_kernel(gpu, kernel):
    warm(kernel, problem())
    gpu.stack.append(gpu.new_context(0))
    check(kernel, problem())
    assert len(gpu.modules) == 2


def test_running_out_of_memory_names_the_result(gpu, kernel):
    call = warm(kernel, problem() | {"out": None})
    gpu.capacity = 0
    with only_shortcuts(), pytest.raises(gemmgen.OutOfMemoryError, match="128 bytes on GPU 0 for out"):
        kernel(**call)


def test_threads_share_a_shortcut(gpu, kernel):
    def work(_):
        gpu.push_primary_context(0)
        for beta in range(1, 40):
            check(kernel, problem() | {"beta": beta})

    warm(kernel, problem())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with only_shortcuts(), ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)


def test_the_table_is_bounded(kernel, monkeypatch):
    monkeypatch.setattr(shortcuts, "MAX_KEYS", 4)
    for m in range(1, 9):
        warm(kernel, problem(m))
    for stride in range(12, 60, 4):
        for _ in range(3):
            check(kernel, problem() | {"a": ints(4, stride)[:, :8]})
    assert len(shortcuts._table) == 4 and max(map(len, shortcuts._table.values())) == 8
