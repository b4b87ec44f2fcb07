"""Sharing a process with others: their streams, graphs, captures and memory."""

import contextlib
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gemmgen
from gemmgen import DeviceArray, Kernel
from gemmgen.errors import DriverError
from gemmgen.manifest.format import COUNTER_BYTES
from gemmgen.runtime import dlpack, workspace
from tests.fake_gpu.driver import FakeDriver
from tests.unit.test_runtime_arrays import A, B, DLPackOnly
from tests.unit.test_runtime_launch import check, ints, problem, scratch
from tests.unit.toy import ARTIFACT, DEEP, ToyRunner

KEPT_STREAMS = workspace.LASTING_STREAMS + workspace.LATE_STREAMS


@pytest.fixture
def gpu(monkeypatch):
    return FakeDriver(monkeypatch, ToyRunner())


@pytest.fixture
def kernel(gpu):
    return Kernel(ARTIFACT)


def rest(device=0):
    return {"beta": 0, "bias": DeviceArray.zeros(5, "fp32", device=device)}


@contextlib.contextmanager
def captured(gpu, stream):
    gpu.begin_capture(stream)
    yield gpu.captures[stream]
    gpu.end_capture(stream)


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


def test_each_stream_has_a_workspace_that_grows(gpu, kernel):
    seen = []
    for m, stream in ((1, 5), (1, 6), (1, 5), (8, 5), (1, 5)):
        kernel(**problem(m, k=DEEP), stream=stream)
        seen.append(scratch(gpu))
    assert seen[0] == seen[2] != seen[1] != seen[3] == seen[4]
    side = gpu.memsets[0][2]
    assert gpu.memsets == [(seen[index], COUNTER_BYTES, side) for index in (0, 1, 3)]
    assert gpu.waits == [(side, 5), (side, 6), (side, 5)]
    assert (gpu.awaited, len(gpu.memory)) == ([5], 2), "the outgrown one is freed, after its work"


def test_short_lived_streams_keep_a_bounded_number_of_workspaces(gpu, kernel):
    call = problem(1, k=DEEP)
    arrays, streams = len(gpu.memory), range(10, 10 + 3 * KEPT_STREAMS)
    for stream in streams:
        kernel(**call, stream=stream)
    assert len(gpu.memory) == arrays + KEPT_STREAMS
    assert gpu.awaited == list(streams[workspace.LASTING_STREAMS : -workspace.LATE_STREAMS])
    assert len(gpu.events) == workspace.LATE_STREAMS


def test_a_late_streams_event_follows_its_last_launch(gpu, kernel):
    call = problem(1, k=DEEP)
    for stream in range(10, 11 + workspace.LASTING_STREAMS):
        kernel(**call, stream=stream)
    gpu.now = 7
    kernel(**call, stream=stream)
    assert list(gpu.events.values()) == [(stream, 7)]


@pytest.mark.parametrize("count", [20, 40, 100])
def test_any_number_of_streams_take_turns_without_allocating(gpu, kernel, count):
    call = problem(1, k=DEEP)
    for _ in range(3):
        allocations, places = len(gpu.memsets), set()
        for stream in range(10, 10 + count):
            kernel(**call, stream=stream)
            places.add(scratch(gpu))
    assert (len(gpu.memsets), len(places)) == (allocations, count)


def test_a_workspace_goes_with_its_graph_and_spares_the_others(gpu, kernel):
    small, large, places = problem(1, k=DEEP), problem(8, k=DEEP), {}
    for _ in range(4):
        with captured(gpu, 5) as graph:
            for call in (small, large, small):
                kernel(**call, stream=5)
                places.setdefault(graph, set()).add(scratch(gpu))
        assert [work.name for work in gpu.graphs[graph]] == ["toy"] * 3, "replays must not pay for clearing"
    assert len(set.union(*places.values())) == 8
    graphs = list(places)
    for graph in (graphs[2], graphs[0], graphs[3], graphs[1]):
        assert set.union(*places.values()) <= gpu.memory.keys()
        gpu.destroy_graph(graph)
        assert eventually(lambda graph=graph: places[graph].isdisjoint(gpu.memory.copy()))
        del places[graph]


def test_the_exit_waits_while_a_dead_graphs_workspace_is_freed():
    program = """
import ctypes, threading, time
from gemmgen.runtime import driver, graphs
driver.attach_to_graph = lambda stream, post, semaphores: [post(ctypes.c_void_p(x)) for x in semaphores]
has_begun = threading.Event()
graphs.when_graph_dies(5, lambda: (has_begun.set(), time.sleep(0.5), print("freed")))
has_begun.wait()
"""
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "freed\n"), result.stderr


def test_dlpack_producers_stay_out_of_a_capture(gpu, kernel, monkeypatch):
    class Jax(DLPackOnly):
        def __dlpack__(self, stream):
            assert stream > dlpack.LEGACY_STREAM
            gpu.record_event(event := gpu.create_event(), 3)
            gpu.wait_event(stream, event)
            return super().__dlpack__(stream)

    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(Array=Jax, core=SimpleNamespace(Tracer=())))
    a, b, out, others = DLPackOnly(A), Jax(B), DeviceArray.zeros((3, 5), "fp32"), rest()
    with captured(gpu, 5) as graph:
        kernel(a, b, out=out, stream=5, **others)
    assert a.streams == [dlpack.UNORDERED]
    assert not out.numpy().any()
    gpu.launch_graph(graph, 5)
    np.testing.assert_array_equal(out.numpy(), A @ B)


@pytest.mark.parametrize(("consumer", "blocking"), [(5, set()), (6, {5})])
def test_exporting_a_device_array_spares_a_capture(gpu, consumer, blocking):
    array, gpu.blocking = ints(4), blocking
    with captured(gpu, 5):
        array.__dlpack__(stream=consumer)
    assert not gpu.waits
    array.__dlpack__(stream=consumer)
    assert gpu.waits == [(0, consumer)]


@pytest.mark.parametrize("k", [8, DEEP])
def test_a_numpy_call_spares_another_threads_capture(gpu, kernel, k):
    call = {name: x if name == "beta" else x.numpy() for name, x in problem(k=k).items()}
    gpu.blocking = {5}
    with captured(gpu, 5) as graph, ThreadPoolExecutor(1) as pool:
        results = [pool.submit(kernel, **call | {"out": out}).result() for out in (None, call["out"])]
        pool.submit(DeviceArray.zeros, 4, "fp32").result()
    for result in results:
        np.testing.assert_array_equal(result, call["a"] @ call["b"] + call["bias"])
    assert not gpu.graphs[graph]


def test_an_array_with_both_protocols_has_its_stream_followed(gpu, kernel):
    a, b = DLPackOnly(A), DLPackOnly(B)
    a.__cuda_array_interface__ = a.array.__cuda_array_interface__ | {"stream": 7}
    b.__cuda_array_interface__ = b.array.__cuda_array_interface__ | {"stream": 8}
    kernel(a, b, out=DLPackOnly(A @ B), beta=0, bias=DLPackOnly(B[0]))
    assert (gpu.launches[-1].stream, a.streams, gpu.waits) == (7, [7], [(8, 7), (7, 8)])


def test_an_interface_that_refuses_leaves_dlpack_to_work(kernel):
    class Refusing(DLPackOnly):
        @property
        def __cuda_array_interface__(self):
            raise RuntimeError("not for this type")

    np.testing.assert_array_equal(kernel(Refusing(A), B, **rest()).numpy(), A @ B)


class Managed:
    """Its memory is on GPU 1, but DLPack says 0."""

    def __init__(self, host):
        self.array = DeviceArray.from_numpy(host, device=1)

    def __dlpack_device__(self):
        return dlpack.CUDA_MANAGED, 0

    def __dlpack__(self, stream):
        return dlpack.export(self.array._view._replace(device=0), self.array)


@pytest.mark.parametrize("device", [None, 0, 1])
def test_managed_memory_follows_the_other_arrays_or_its_own_gpu(gpu, kernel, device):
    others = {"beta": 0, "bias": Managed(0 * B[0])} if device is None else rest(device)
    result = kernel(Managed(A), Managed(B), **others)
    assert gpu.launches[-1].device == result.device == (1 if device is None else device)
    np.testing.assert_array_equal(result.numpy(), A @ B)


@pytest.mark.parametrize("beta", [1e-60, -(2.0**-150), np.float64(1e-60)])
def test_a_scalar_that_underflows_leaves_its_array_unread_after_a_warm_call(kernel, beta):
    call = problem() | {"c": DeviceArray.from_numpy(np.full((4, 6), np.nan, np.float32))}
    for _ in range(2):
        for other in (1.0, 2.0**-149):
            assert np.isnan(kernel(**call | {"beta": type(beta)(other)}).numpy()).all()
        assert not np.isnan(kernel(**call | {"beta": beta}).numpy()).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: problem(1, k=DEEP), "2,097,152 bytes on GPU 0 for the workspace"),
        (lambda: {"out": None}, "96 bytes on GPU 0 for out"),
        (lambda: {"out": None, "a": DLPackOnly(np.ones((4, 8), np.float32))}, "96 bytes on GPU 0 for out"),
        (lambda: {"b": np.ones((8, 6), np.float32)}, "192 bytes on GPU 0 for a copy of b"),
    ],
)
def test_running_out_of_memory_says_how_much_and_for_what(gpu, kernel, change, message):
    call, gpu.capacity = problem() | change(), 0
    with pytest.raises(gemmgen.OutOfMemoryError, match=f"wanted {message}: cuMemAlloc failed") as caught:
        kernel(**call)
    assert isinstance(caught.value, DriverError) and not gpu.launches
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(gemmgen.OutOfMemoryError, match="wanted 4,000 bytes on GPU 0 for an array"):
        DeviceArray.empty(1000, "fp32")
    gpu.capacity = 1 << 30
    check(kernel, **problem(1, k=DEEP))
