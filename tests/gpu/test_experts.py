"""These are the tests of the experts on a GPU and with Inductor, and those that only a GPU can run."""

import pytest

pytest.importorskip("torch")

import torch

from gemmgen.torch.moe import slots
from gemmgen.torch.moe.activations import ACTIVATIONS
from tests.pytorch.checking import with_gradients
from tests.pytorch.test_experts import *  # noqa: F403
from tests.pytorch.test_experts import assert_right, layer, routed

LARGE = 5000, 512, 384, 32, 4  # The sort takes ten blocks, and each expert several tiles.
ODD = 301, 100, 37, 5, 3  # No row is aligned.


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(device, poisoned, activation):
    tensors, index = layer(device, activation, biased=True, sizes=(300, 128, 64, 8, 2))
    index[::7, 0] = 8
    assert_right(tensors, index, activation, roundings=4)


@pytest.mark.parametrize(
    ("activation", "dtype", "sizes", "transposed"),
    [
        ("swiglu", torch.bfloat16, LARGE, False),
        ("gpt_oss", torch.bfloat16, LARGE, True),
        ("swiglu", torch.float16, LARGE, True),
        ("swiglu", torch.float32, LARGE, False),
        ("swiglu", torch.bfloat16, ODD, False),
        ("gpt_oss", torch.float16, ODD, True),
        ("swiglu", torch.bfloat16, (16, 512, 384, 128, 8), False),
        ("swiglu", torch.bfloat16, (600, 128, 64, 512, 10), False),
    ],
)
def test_a_layer_is_right_and_repeats_its_bits(device, poisoned, activation, dtype, sizes, transposed):
    tensors, index = layer(device, activation, activation == "gpt_oss", dtype, sizes, transposed)
    index[::13, 1] = -1
    first = assert_right(tensors, index, activation, roundings=0.01 if dtype is torch.float32 else 4)
    for _ in range(3):  # the later ones take the shortcuts
        assert all(map(torch.equal, first, with_gradients(routed, tensors, index, activation)))


def test_a_long_sort(device):
    index = torch.randint(128, (100_001, 8), device=device)
    routing = slots.sort(index, torch.ones(index.shape, device=device), 128, False)
    assert torch.equal(routing.tokens.long(), index.flatten().sort(stable=True).indices // 8)
    assert torch.equal(routing.offsets.long(), index.flatten().bincount().cumsum(0))


def test_a_graph_holds_both_passes(device):
    """A capture fails if the host waits for the GPU. The replay meets another routing."""

    def step():
        # Autograd ties a leaf to the stream that first uses it.
        leaves = [each.detach().requires_grad_() for each in tensors]
        out = routed(*leaves, index, "swiglu")
        return [out.detach(), *torch.autograd.grad(out, leaves, out)]

    (tensors, index), graph = layer(device, biased=True, sizes=LARGE), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        found = step()
    index.copy_(index * index % 37)
    graph.replay()
    assert all(map(torch.equal, found, step()))


def test_inductors_own_graphs(device, backend):
    compiled = torch.compile(routed, backend=backend, mode="reduce-overhead", fullgraph=True)
    tensors, index = layer(device)
    for _ in range(4):  # it warms up, records, and then replays
        torch.compiler.cudagraph_mark_step_begin()
        index.copy_((index + 1) % 4)
        assert_right(tensors, index, function=compiled)


def test_the_forward_pass_keeps_little_but_the_pre_activation(device):
    tokens, _, inner, _, top_k = LARGE
    tensors, index = layer(device, sizes=LARGE)
    routed(*tensors, index, "swiglu")
    before = torch.cuda.memory_allocated()
    out = routed(*tensors, index, "swiglu")
    pre = tokens * top_k * 2 * inner * out.element_size()
    assert pre <= torch.cuda.memory_allocated() - before - out.nbytes < 1.15 * pre
