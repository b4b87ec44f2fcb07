"""These are the tests of the torch.compile backend on a GPU, and those that only a GPU can run."""

import pytest

pytest.importorskip("torch", minversion="2.11")

import torch
from torch import distributed, nn
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

from tests.pytorch import sites
from tests.pytorch.architectures import ARCHITECTURES, check_architecture
from tests.pytorch.checking import assert_close, run
from tests.pytorch.test_backend import *  # noqa: F403
from tests.pytorch.test_backend import block, check, compiled, exactly, randoms
from tests.pytorch.test_examples import run_example


@pytest.fixture
def launches(device):
    with sites.watch() as launches:
        yield launches


@pytest.fixture
def kernel_launches(launches):
    return launches


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture(device, launches, name):
    check_architecture(name, device, launches)


@pytest.mark.parametrize(("name", "fused"), [("gpt2", "sigmoid"), ("llama", "gate")])
def test_an_example_uses_the_backend(device, launches, name, fused):
    assert run_example(name, device) == 0
    assert any(fused in epilogue for epilogue in launches.epilogues)


def test_inductors_own_graphs(device, launches):
    model, x = block(device)
    function = compiled(model, mode="reduce-overhead")
    counters.clear()
    for _ in range(4):  # it warms up, records, and then replays
        torch.compiler.cudagraph_mark_step_begin()
        launches.clear()
        with torch.no_grad():
            x.neg_()
        assert_close(run(function, x), exactly(model, x), roundings=3)
    assert not launches and not counters["inductor"]["cudagraph_skips"]


def test_a_gate_of_many_tiles_reads_both_weights(device, launches):
    def function(x, gate, up):
        return functional.silu(x @ gate.t()) * (x @ up.t())

    x, gate, up = randoms(device, (2000, 512), (3000, 512), (3000, 512))
    check(function, [x, gate, up])
    assert [form.inputs[-1].name for form in launches] == ["up"]


def test_block_scales(device, launches):
    def function(a, b, a_scales, b_scales):
        return torch._scaled_mm(a, b.t(), a_scales.t(), b_scales.t(), out_dtype=torch.bfloat16).relu()

    a, b, a_scales, b_scales = randoms(device, (256, 512), (384, 512), (4, 256), (3, 4), dtype=torch.float32)
    a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    left = a.double() * a_scales.t().repeat_interleave(128, 1)
    right = b.double() * b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    assert_close(compiled(function)(a, b, a_scales, b_scales), (left @ right.t()).relu(), roundings=2)
    assert launches.epilogues == ["out: relu(acc)"]


@pytest.fixture
def process_group(device, monkeypatch):
    monkeypatch.setattr(distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 1000)  # which may not exceed the others
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def _replicated(model):
    # With such small buckets, Dynamo cuts the graph and compiles each part by itself.
    return torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001), backend="gemmgen")


def _sharded(model):
    model.compile(backend="gemmgen")
    return fully_shard(model)


@pytest.mark.parametrize("wrap", [_replicated, _sharded])
def test_a_distributed_model(device, launches, process_group, wrap):
    model, x = block(device)
    expected = exactly(model, x)
    result = wrap(model)(x)
    result.backward(torch.randint(-4, 5, result.shape, generator=torch.Generator().manual_seed(1)).to(result))
    gradients = [getattr(each.grad, "full_tensor", each.grad.clone)() for each in (x, *model.parameters())]
    assert_close([result, *gradients], expected, roundings=3)
    assert len(launches) >= 8
