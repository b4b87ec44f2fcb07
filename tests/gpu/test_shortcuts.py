"""Warm calls on PyTorch's tensors, with the real driver and allocator."""

from unittest import mock

import pytest

import gemmgen
from gemmgen.runtime import driver
from gemmgen.runtime.libraries import library_of

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="this PyTorch has no CUDA")


def ints(*shape):
    return torch.randint(-2, 3, shape, device="cuda").bfloat16()


def only_shortcuts():
    return mock.patch.object(library_of(torch.Tensor), "scan", None)


def test_warm_calls_follow_addresses_streams_and_graphs():
    problems = [(ints(256, 64), ints(256, 64).T) for _ in range(6)]
    for a, b in problems[:2]:
        gemmgen.matmul(a, b)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with only_shortcuts():
        results = [gemmgen.matmul(a, b) for a, b in problems]
        with torch.cuda.stream(stream):
            results += [gemmgen.matmul(a, b) for a, b in problems]
        with torch.cuda.graph(graph):
            results += [gemmgen.matmul(a, b) for a, b in problems]
    graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(found, a @ b) for found, (a, b) in zip(results, problems * 3, strict=True))


def test_a_result_is_allocated_where_there_are_several_gpus(monkeypatch):
    monkeypatch.setattr(driver, "device_count", lambda: 2)
    a, b = ints(248, 64), ints(256, 64).T
    assert all(torch.equal(gemmgen.matmul(a, b), a @ b) for _ in range(3))


def test_a_warm_call_notices_the_host_a_negation_and_an_overlap():
    a, b, out = ints(256, 256), ints(256, 256).T, ints(256, 256)
    for _ in range(3):
        gemmgen.matmul(a, b, out=out)
    assert torch.equal(gemmgen.matmul(torch._neg_view(a), b, out=out), -(a.float() @ b.float()).bfloat16())
    with pytest.raises(gemmgen.UsageError, match="a is a tensor on cpu"):
        gemmgen.matmul(a.cpu(), b, out=out)
    with pytest.raises(gemmgen.UsageError, match="out shares elements with a"):
        gemmgen.matmul(a, b, out=a[:])
    with torch.inference_mode():
        assert all(gemmgen.matmul(a, b).is_inference() for _ in range(3))
