"""Train a model under the backend on two ranks, with DDP and with FSDP2, and check its gradients.

The ranks are processes that talk through gloo on the loopback address, and NumPy stands in for the kernels.
"""

import copy
import datetime

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from gemmgen.torch import patch
from tests.pytorch import sites
from tests.pytorch.checking import K, N, assert_close
from tests.pytorch.emulated import emulate_torch
from tests.pytorch.test_backend import Block, randoms

RANKS = 2
_TOKENS = 1040  # so many that a bias's gradient is a product


class _Biased(nn.Module):
    """Dynamo would not start to trace in `nn.Sequential`."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(K, N), nn.Linear(N, K)

    def forward(self, x):
        return self.second(nn.functional.gelu(self.first(x)))


def _replicated(model):
    # With such small buckets, Dynamo cuts the graph and compiles each part by itself.
    distributed._DEFAULT_FIRST_BUCKET_BYTES = 1000
    return torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001), backend="gemmgen")


def _sharded(model):
    """Each layer's weights are freed after its forward pass, and gathered elsewhere for its backward pass."""
    mesh = init_device_mesh("cpu", (RANKS,))
    for layer in model:
        layer.compile(backend="gemmgen")
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _patched_and_sharded(model):
    patch(model)
    return _sharded(model)


def _check(wrap, rank):
    model = nn.Sequential(Block(), _Biased()).bfloat16()
    exact = copy.deepcopy(model).double()
    with sites.watch(sites.in_numpy) as launches:
        wrapped = wrap(model)
        for tokens in (_TOKENS, _TOKENS + 8):  # The second step has dynamic sizes.
            x, upstream = randoms("cpu", (RANKS, tokens, K), (RANKS, tokens, K))
            launches.clear()
            wrapped(x[rank].clone()).backward(upstream[rank])
            exact(x.double()).backward(upstream.double() / RANKS)
            found = [getattr(each.grad, "full_tensor", each.grad.clone)() for each in model.parameters()]
            assert_close(found, [each.grad for each in exact.parameters()], roundings=4)
            assert any("gelu" in epilogue for epilogue in launches.epilogues)
            assert any(form.inputs[0].shape[0] == 1 for form in launches), "no sum was a product"


def train(rank, store):
    timeout = datetime.timedelta(minutes=5)
    distributed.init_process_group("gloo", f"file://{store}", timeout, world_size=RANKS, rank=rank)
    try:
        with emulate_torch():
            for wrap in (_replicated, _sharded, _patched_and_sharded):
                _check(wrap, rank)
    finally:
        distributed.destroy_process_group()
