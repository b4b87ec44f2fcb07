"""`take` goes into a compiled graph, and a graph's FLOPs count the rows that it takes."""

import pytest

pytest.importorskip("torch")

import torch
from torch.utils.flop_counter import FlopCounterMode

import gemmgen

ROWS, TAKEN, WIDTH, OTHER = 5, 24, 32, 16
PRODUCTS = {
    "a": lambda take, x, w, y: (take(x), w),
    "a.T": lambda take, x, w, y: (take(x).T, y),
    "b": lambda take, x, w, y: (y.T, take(x)),
    "b.T": lambda take, x, w, y: (w.T, take(x).T),
}


@pytest.mark.parametrize("operands", PRODUCTS.values(), ids=PRODUCTS)
def test_a_graph_holds_a_take_and_counts_its_flops(device, backend, operands):
    shapes, counts = [(ROWS, WIDTH), (WIDTH, OTHER), (TAKEN, OTHER)], []
    tensors = [torch.randint(-2, 3, shape, device=device).bfloat16() for shape in shapes]
    index = torch.randint(ROWS, (TAKEN,), device=device)

    def count(graph, inputs):
        with FlopCounterMode(display=False) as counter:
            graph(*inputs)
        counts.append(counter.get_total_flops())
        return graph

    @torch.compile(backend=count, fullgraph=True)
    def product():
        return gemmgen.matmul(*operands(lambda x: gemmgen.take(x, index), *tensors))

    assert torch.equal(product(), torch.mm(*operands(lambda x: x[index], *tensors)))
    assert counts == [2 * TAKEN * WIDTH * OTHER]
