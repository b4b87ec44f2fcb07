"""These are the tests of tests/pytorch/ on a GPU and with Inductor, and those that only a GPU can run."""

import contextlib

import pytest

pytest.importorskip("torch")

import torch
from torch.utils.flop_counter import FlopCounterMode

from gemmgen.torch import linear, patch, unpatch
from tests.pytorch.checking import (
    N,
    assert_close,
    expect_products,
    in_fp64,
    mlp,
    operands,
    reference,
    run,
    with_gradients,
)
from tests.pytorch.test_examples import *  # noqa: F403
from tests.pytorch.test_linear import *  # noqa: F403
from tests.pytorch.test_patch import *  # noqa: F403
from tests.pytorch.test_recording import *  # noqa: F403
from tests.pytorch.test_tools import *  # noqa: F403
from tests.pytorch.test_tracing import *  # noqa: F403
from tests.pytorch.test_warm_layers import *  # noqa: F403


def negate(tensor):
    with torch.no_grad():
        tensor.neg_()


@pytest.mark.parametrize(("n", "activation"), [(N - 1, None), (N, "gelu")])
def test_a_graph_holds_both_passes(device, n, activation):
    # Autograd ties a leaf to the stream that first uses it, so the warm call has leaves of its own.
    linear(*operands(device, n=n, grad=True), activation).sum().backward()
    tensors, graph = operands(device, n=n, grad=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = linear(*tensors, activation)
        gradients = torch.autograd.grad(result.sum(), tensors)
    negate(tensors[0])
    graph.replay()
    exact = in_fp64(tensors)
    expected = reference(*exact, activation)
    assert_close([result, *gradients], [expected, *torch.autograd.grad(expected.sum(), exact)], roundings=3)


def test_inductors_own_graphs(device, backend):
    compiled = torch.compile(linear, backend=backend, mode="reduce-overhead", fullgraph=True)
    tensors = operands(device, grad=True)
    for _ in range(4):  # it warms up, records, and then replays
        torch.compiler.cudagraph_mark_step_begin()
        negate(tensors[0])
        found = with_gradients(compiled, tensors, "gelu")
        assert_close(found, with_gradients(reference, in_fp64(tensors), "gelu"), roundings=3)
        del found


def test_gpt2s_head(device):
    tensors = operands(device, (2, 512), n=50257, grad=True)
    assert_close(with_gradients(linear, tensors), with_gradients(reference, in_fp64(tensors)), roundings=2)


def kernels_of(function):
    """Return the names of the kernels that a warm call runs on the GPU."""
    function()
    torch.cuda.synchronize()
    with torch.profiler.profile() as profile:
        function()
        torch.cuda.synchronize()
    names = [each.name for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    if not names:
        pytest.skip("the profiler sees no kernels on this machine")
    return names


@pytest.mark.parametrize("how", ["eager", "autocast", "counted", "compiled"])
def test_the_gpu_runs_gemmgens_kernels_for_a_patched_model(device, backend, how):
    tensors, dtype = operands(device), torch.float32 if how == "autocast" else torch.bfloat16
    ours = {name for name in kernels_of(lambda: linear(*tensors)) if name.endswith("_kernel")}
    model, x = mlp(device).to(dtype), operands(device, dtype=dtype, grad=True)[0]
    called = torch.compile(model, backend=backend, fullgraph=True) if how == "compiled" else model

    def step():
        with FlopCounterMode(display=False) if how == "counted" else contextlib.nullcontext():
            with torch.autocast(device, torch.bfloat16, enabled=how == "autocast"):
                loss = called(x).square().sum()
            loss.backward()

    for change, products in ((patch, 6), (unpatch, 0)):
        change(model)
        names = kernels_of(step)
        assert sum(name in ours for name in names) == products, names


def test_a_graph_holds_both_passes_of_a_patched_model(device):
    warm, model, x = mlp(device), mlp(device), operands(device, grad=True)[0]
    patch(warm)
    warm(operands(device, grad=True)[0]).sum().backward()
    patch(model)
    graph = torch.cuda.CUDAGraph()
    with expect_products(6), torch.cuda.graph(graph):
        result = model(x)
        gradients = torch.autograd.grad(result.sum(), [x, *model.parameters()])
    negate(x)
    graph.replay()
    exact, (wide,) = mlp(device).double(), in_fp64([x])
    expected = exact(wide)
    expected_gradients = torch.autograd.grad(expected.sum(), [wide, *exact.parameters()])
    assert_close([result, *gradients], [expected, *expected_gradients], roundings=6)


def test_inductors_own_graphs_of_a_patched_model(device, backend):
    model, x = mlp(device), operands(device, grad=True)[0]
    patch(model)
    compiled = torch.compile(model, backend=backend, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        negate(x)
        found = run(compiled, x)
        assert_close(found, run(mlp(device).double(), in_fp64([x])[0]), roundings=6)
        del found


def test_data_parallels_replicas(device):
    model, x = mlp(device), operands(device, grad=True)[0]
    expected = run(model, x)
    patch(model)
    replica = torch.nn.parallel.replicate(model, [0, 0])[1]
    with expect_products(6):
        found = with_gradients(lambda x, *_: replica(x), [x, *model.parameters()])
    assert_close(found, expected, roundings=4)
