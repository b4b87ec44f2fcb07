"""The tests of gemmgen.torch share these. Sizes repeat, because each new kernel takes time to build."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

from gemmgen.runtime import dispatch
from gemmgen.torch import warm

M, N, K = 24, 48, 32

# Written apart from gemmgen's own table.
REFERENCES = {
    None: lambda pre: pre,
    "relu": torch.nn.ReLU(),
    "leaky_relu": torch.nn.LeakyReLU(),
    "sigmoid": torch.nn.Sigmoid(),
    "tanh": torch.nn.Tanh(),
    "gelu": torch.nn.GELU(),
    "gelu_tanh": torch.nn.GELU("tanh"),
    "silu": torch.nn.SiLU(),
    "swiglu": lambda pre: torch.nn.functional.silu(pre.chunk(2, -1)[0]) * pre.chunk(2, -1)[1],
}


def reference(x, weight, bias=None, activation=None):
    return REFERENCES[activation](torch.nn.functional.linear(x, weight, bias))


def operands(device, leading=(2, M // 2), n=N, dtype=torch.bfloat16, grad=False):
    """Return x, a weight and a bias, whose sums are about 1."""
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in ((*leading, K), (n, K), (n,)))
    return [tensor.to(device, dtype).requires_grad_(grad) for tensor in (x, weight / K**0.5, bias)]


def in_fp64(tensors):
    return [None if x is None else x.detach().double().requires_grad_(x.requires_grad) for x in tensors]


def with_gradients(function, tensors, *arguments):
    """Return the result, and then the gradients of a fixed mixture of its elements."""
    result = function(*tensors, *arguments)
    mixture = torch.randint(-4, 5, result.shape, generator=torch.Generator().manual_seed(1)).to(result)
    wanted = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    return [result, *torch.autograd.grad(result, wanted, mixture)]


def mlp(device, second=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(K, N), nn.Tanh(), second or nn.Linear(N, K, bias=False))
    return model.to(device, torch.bfloat16)


def run(model, x):
    """Return the model's result, and the gradients of its input and parameters."""
    return with_gradients(lambda x, *_: model(x), [x, *model.parameters()])


def assert_close(found, expected, roundings=1):
    """Allow so many of bf16's roundings at the largest element."""
    if isinstance(found, torch.Tensor):
        found, expected = [found], [expected]
    for own, exact in zip(found, expected, strict=True):
        bound = roundings * 2**-8 * exact.double().abs().max().item() if exact.numel() else 0
        torch.testing.assert_close(own.double(), exact.double(), rtol=0, atol=bound)


@contextmanager
def expect_products(count, keep=True):
    """Check that gemmgen itself multiplies so many times, and yield each call's two matrices.

    Inductor's CUDA graphs refuse a tensor that outlives their call, so there pass `keep=False`.
    """
    calls, run, launch_again = [], dispatch.run, warm.launch_again

    def record(source, a, b, *rest):
        calls.append((a, b) if keep else None)
        # It calls itself on a thread that has no CUDA context yet, as autograd's may be.
        with mock.patch.object(dispatch, "run", run):
            return run(source, a, b, *rest)

    def record_again(caller, x, weight, bias):
        if (result := launch_again(caller, x, weight, bias)) is not None:
            calls.append((x, weight) if keep else None)
        return result

    with (
        mock.patch.object(dispatch, "run", record),
        mock.patch.object(warm, "launch_again", record_again),
    ):
        yield calls
    assert len(calls) == count, f"gemmgen ran {len(calls)} products, not {count}"
