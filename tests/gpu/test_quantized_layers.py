"""These are the tests of quantized layers on a GPU, and one that only a GPU can run."""

import pytest

pytest.importorskip("torch")

import torch

from gemmgen.torch import patch
from tests.gpu.test_backend import launches  # noqa: F401
from tests.pytorch.test_block_layers import *  # noqa: F403
from tests.pytorch.test_block_layers import block_layer
from tests.pytorch.test_quantized_layers import *  # noqa: F403
from tests.pytorch.test_quantized_layers import small_model


@torch.no_grad()
def test_a_graph_captures_a_quantized_model(device):
    patch(model := small_model(device), weights="int4")
    model.insert(0, block_layer(device)[0])
    x, graph = torch.randn(6, 272, dtype=torch.bfloat16, device=device), torch.cuda.CUDAGraph()
    model(x)
    with torch.cuda.graph(graph):
        y = model(x)
    x.neg_()
    graph.replay()
    assert torch.equal(y, model(x))
