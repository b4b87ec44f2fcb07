"""These tests run `torch.compile(backend="gemmgen")`. tests/gpu/test_backend.py runs them on a GPU.

Most graphs here fuse entirely, because each kernel of Inductor's own takes seconds to build for a CPU.
"""

import copy
import logging
import math
import os
from pathlib import Path
from pkgutil import resolve_name

import pytest

pytest.importorskip("torch", minversion="2.11")

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from gemmgen.errors import UnavailableError
from gemmgen.torch import linear, patch
from gemmgen.torch.backend import compile_graph, register
from tests.pytorch.checking import K, M, N, assert_close, in_fp64, run, with_gradients


def slow_on_a_cpu(device):
    if device == "cpu" and not os.environ.get("GEMMGEN_ALL_CASES"):
        pytest.skip("Inductor builds C++ kernels for this; set GEMMGEN_ALL_CASES=1")


def compiled(function, **options):
    return torch.compile(function, backend="gemmgen", fullgraph=True, **options)


def randoms(device, *shapes, dtype=torch.bfloat16):
    """Return tensors whose products along K are about 1."""
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator) / K**0.25).to(device, dtype) for shape in shapes]


def check(function, tensors, roundings=1, **options):
    """Compare a function's results with those that it gives eagerly in fp64."""
    found, expected = compiled(function, **options)(*tensors), function(*in_fp64(tensors))
    assert_close(found, expected, roundings)
    return found


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.up, self.down = (nn.Linear(*sizes, bias=False) for sizes in ((K, N), (K, N), (N, K)))

    def forward(self, x):
        return x + self.down(functional.silu(self.gate(x)) * self.up(x))


def block(device, dtype=torch.bfloat16):
    return Block().to(device, dtype), randoms(device, (2, M // 2, K), dtype=dtype)[0].requires_grad_()


def exactly(model, x):
    return run(copy.deepcopy(model).double(), *in_fp64([x]))


def test_the_entry_point_names_the_backend():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert resolve_name(project["entry-points"]["torch_dynamo_backends"]["gemmgen"]) is compile_graph


POINTWISE = [
    lambda y, c: functional.gelu(y) + functional.gelu(c, approximate="tanh"),
    lambda y, c: functional.silu(y) - torch.sigmoid(c * y) + y.tanh() + y.relu(),
    lambda y, c: functional.leaky_relu(y, 0.3) * functional.hardswish(y + c) + functional.hardtanh(y),
    lambda y, c: torch.add(y, c, alpha=3) / (y.abs() + 1) - torch.sub(c, y, alpha=0.5) / 7,
    lambda y, c: (y * y + 1).log() + (y * y + 1).log2() + (-y).exp() + y.exp2() + y.sin() * y.cos(),
    lambda y, c: (y**2 + 1) ** -0.5 + (y**4 + 1) ** 0.5 + (y.abs() + 1) ** -2 + (y.abs() + 1).reciprocal(),
    lambda y, c: torch.maximum(y, c) - torch.minimum(y, c) + y.clamp(-0.5, 0.25) + y.clamp(min=c),
    lambda y, c: y + c.floor() + 2 * (3 * c).ceil() + 4 * c.round() + c.sign(),
    lambda y, c: torch.where((c > 0.25) | ((c <= -0.5) & ~(c == 0)), y, 2 - y),
    lambda y, c: y.masked_fill(torch.logical_or(c < 0, c.isnan() | c.isinf()), -math.inf).exp(),
]


def test_pointwise_ops_become_epilogues(device, launches):
    def function(x, c, *weights):
        return [each(x @ weight, c) for each, weight in zip(POINTWISE, weights, strict=True)]

    # Weights of two layouts in turn would still pair up, so each is its own view of a wider matrix.
    x, c, *wide = randoms(device, (M, K), (M, N), *((K, N + 8 * i) for i in range(len(POINTWISE))))
    check(function, [x, c, *(weight[:, :N] for weight in wide)])
    assert len(launches) == len(POINTWISE) and "out: acc" not in launches.epilogues
    assert sum("gelu(acc)" in each for each in launches.epilogues) == 1  # which costs half as much as `erf`


def test_every_kind_of_product_and_operand(device, launches):
    def function(x, w, xs, ws, c, row, column, single, cs, nans):
        return [
            torch.addmm(c, x, w, beta=0.5, alpha=2),
            torch.addmm(nans, x[1:], w, beta=0),
            ((xs.flatten(0, 1) @ w).view(3, M, N) * single + column).float(),
            torch.bmm(xs, ws) * row + cs[:, :1],
            torch.baddbmm(cs[1:], xs[1:], ws[1:]) > 0.3,
        ]

    shapes = (M, K), (K, N), (3, M, K), (3, K, N), (M, N), (M, 1), (N,), (), (3, M, N)
    found = check(function, [*randoms(device, *shapes), randoms(device, (N,))[0] * math.nan])
    assert [each.dtype for each in found[2:]] == [torch.float32, torch.bfloat16, torch.bool]
    assert {"out: (acc * x0[m]) + x1[batch, n]", "out: (acc + x0[batch, m, n]) > 0.3"} < {*launches.epilogues}


def test_reductions_become_epilogues(device, launches):
    slow_on_a_cpu(device)

    def function(x, w, xs, ws):
        y, z = x @ w, torch.bmm(xs, ws)
        return (
            (y.square().mean(1) + 1e-5).rsqrt(),
            y.sum(0),
            y.abs().max(),
            y.argmin(1),
            z.amax(1, keepdim=True),
        )

    # A reduction takes a second launch, which only a large product repays.
    found = check(
        function, randoms(device, (4096, K), (K, 4096), (4, 2048, K), (4, K, 2048), dtype=torch.float32)
    )
    assert found[3].dtype is torch.int64
    assert len(launches) == 2 and not any(name == "out" for form in launches for name, _ in form.outputs)


def test_a_layer_norms_statistics_become_an_epilogue(device, launches):
    def function(x, w, bias):
        y = torch.addmm(bias, x, w)
        _, mean, rstd = torch.native_layer_norm(y, y.shape[1:], None, None, 1e-5)
        return mean, rstd, y.var(0)

    x, w, bias = randoms(device, (4096, K), (K, 4096), (4096,))
    check(function, [x, w, bias + 30], roundings=2)
    (epilogue,) = launches.epilogues
    assert "[m]: rsqrt(" in epilogue and "[n]: max(" in epilogue and "out:" not in epilogue


def test_a_bias_gradient_and_an_activations_derivative_join_the_product(device, launches):
    def function(gradient, w, pre):
        result = torch.ops.aten.gelu_backward(gradient @ w, pre, approximate="tanh")
        return result, result.sum(0)

    check(function, randoms(device, (2048, K), (K, 2048), (2048, 2048)), roundings=2)
    (epilogue,) = launches.epilogues
    assert epilogue.count("sigmoid") == 1 and "[n]: sum(" in epilogue


def test_fp8_and_int8_products(device, launches):
    def function(a, b, single, rows, columns, bias, i, j):
        return [
            torch._scaled_mm(a, b.t(), single, single, bias, out_dtype=torch.bfloat16).relu(),
            torch._scaled_mm(b, a.t(), rows, columns, out_dtype=torch.bfloat16),
            torch._int_mm(i, j.t()).float() * 2**24,
        ]

    a, b, single, rows, columns = randoms(device, (32, K), (N, K), (), (N, 1), (1, 32), dtype=torch.float32)
    (bias,), (i, j) = randoms(device, (N,)), ((20 * each).to(torch.int8) for each in (a, b))
    a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    product = a.double() @ b.double().t()
    expected = [
        (product * single**2 + bias).relu(),
        product.t() * rows * columns,
        i.double() @ j.double().t() * 2**24,
    ]
    assert_close(compiled(function)(a, b, single, rows, columns, bias, i, j), expected)
    assert len(launches) == 3 and "out: acc" not in launches.epilogues


def test_a_training_step_on_real_kernels(device, kernel_launches):
    model, x = block(device)
    assert_close(run(compiled(model), x), exactly(model, x), roundings=3)
    gated = kernel_launches[0]
    assert "gate" in gated.epilogue and gated.inputs[-1].name == "up"
    assert len(kernel_launches) == 8


def test_one_weights_halves_are_gate_and_up(device, launches):
    def function(x, w, bias):
        first, second = functional.linear(x, w, bias).chunk(2, -1)
        return first * functional.relu(second)

    check(function, randoms(device, (2, M, K), (2 * N, K), (2 * N,)))
    assert launches.epilogues == ["out: (gate + x0[gate]) * relu(up + x1[up])"]


def test_a_padded_weight_pairs_with_one_that_is_not(device, launches):
    def function(x, gate, up):
        return (x @ (2 * gate).t()).relu() * (x @ up.t())

    pads = {"disable_padding_cpu": False, "padding_stride_threshold": 16}
    check(function, randoms(device, (M, K + 8), (N, K + 8), (N, K + 8)), options=pads)
    ((_, b, up),) = (form.inputs for form in launches)
    assert b.strides == up.strides == (1, 64)


def test_a_gate_and_up_in_training_store_nothing_between_them(device, launches):
    model, x = block(device)[0], randoms(device, (8192, K))[0]
    compiled(model)(x)
    assert launches.epilogues[0] == "y0: gate; y1: up; out: (y0 * sigmoid(y0)) * y1"


def test_dynamic_sizes_and_unaligned_views_share_one_graph(device, kernel_launches):
    def function(x, w, c):
        return (x[1:] @ w.t() + c).tanh()

    function_compiled, (w,) = compiled(function, dynamic=True), randoms(device, (N, K))
    for rows, start in ((M, 0), (M - 5, 0), (M, 1)):
        x, c = randoms(device, (start + (rows + 1) * K,), (rows, N))
        tensors = x[start:].view(-1, K).detach(), w, c
        with torch.compiler.set_stance("fail_on_recompile" if kernel_launches else "default"):
            assert_close(function_compiled(*tensors), function(*in_fp64(tensors)))
    assert len(kernel_launches) == 3 and "tanh" in kernel_launches.epilogues[0]


def test_a_patched_model_fuses_as_an_unpatched_one_does(device, launches):
    model, x = block(device)
    expected, plain = exactly(model, x), run(compiled(model), x) and launches.epilogues
    launches.clear()
    patch(model)
    assert_close(run(compiled(model), x), expected, roundings=3)
    assert launches.epilogues[:2] == plain[:2] and len(launches) == len(plain)


def test_linear_takes_on_what_follows_it(device, launches):
    x, w, bias = randoms(device, (2, M, K), (N, K), (N,))
    found = compiled(lambda: linear(x, w, bias, "relu") * 2)()
    assert_close(found, functional.linear(*in_fp64([x, w, bias])).relu() * 2)
    assert launches.epilogues == ["out: relu(acc + x0[n]) * 2"]


def test_checkpointing_computes_the_products_again(device, launches):
    model, x = block(device)
    function = compiled(lambda x, *_: checkpoint(model, x, use_reentrant=False))
    assert_close(with_gradients(function, [x, *model.parameters()]), exactly(model, x), roundings=3)
    assert sum("gate" in epilogue for epilogue in launches.epilogues) == 2


def test_autocast_gets_fp32_gradients_from_the_kernels(device, launches):
    slow_on_a_cpu(device)
    model, x = block(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        result = compiled(model)(x)
    found = with_gradients(lambda *_: result, [x, *model.parameters()])
    assert_close(found, exactly(model, x), roundings=4)
    assert {form.inputs[0].dtype for form in launches} == {"bf16"}
    assert sum(form.outputs == (("out", "fp32"),) and form.epilogue == "out: acc" for form in launches) == 3


def test_an_input_is_read_before_it_is_overwritten(device, launches):
    def function(x, w, c):
        before = c * 2
        c.copy_(x @ w + c)
        return (-x @ w) * before

    tensors = randoms(device, (M, K), (K, N), (M, N))
    exact = in_fp64(tensors)
    assert_close([compiled(function)(*tensors), tensors[2]], [function(*exact), exact[2]])
    assert len(launches) == 2


def test_a_result_is_not_overwritten_while_a_view_needs_it(device, launches):
    slow_on_a_cpu(device)

    def function(x, w, wide, tall, index):
        y, (gate, up) = x @ w, (x @ wide).chunk(2, -1)
        results = y, y.relu(), gate, up, tall.sum(0).view(2, 8)
        views = [each.t() for each in results]
        changed = [each.index_put((index,), each.new_full((), 9)) for each in results]
        return *(view @ each for view, each in zip(views, changed, strict=True)), gate * up

    tensors = randoms(device, (M, K), (K, N), (K, 2 * N), (1040, 16))
    index = torch.tensor([1], device=device)
    assert_close(compiled(function)(*tensors, index), function(*in_fp64(tensors), index), roundings=4)
    assert len(launches) >= 7


def test_inductors_caches_keep_a_graph(device, launches):
    model, x = block(device)
    with fresh_cache():
        first = run(compiled(model), x)
        torch.compiler.reset()
        counters.clear()
        second = run(compiled(model), x)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert all(map(torch.equal, first, second)) and len(launches) == 16


def test_the_log_says_what_was_fused_and_left(device, launches, caplog):
    def function(x, w, wide):
        return (x @ w).relu(), wide @ wide.t()

    x, w = randoms(device, (M, K), (K, N))
    wide = torch.ones(M, K, dtype=torch.complex64, device=device)
    with caplog.at_level(logging.INFO, "gemmgen"):
        found = compiled(function)(x, w, wide)
    assert torch.equal(found[1], torch.full_like(found[1], K)) and len(launches) == 1
    assert f"gemmgen runs mm ({M}x{N}), fused with relu\n  epilogue out: relu(acc)" in caplog.text
    assert f"PyTorch runs mm_1 ({M}x{M}): gemmgen does not multiply complex64" in caplog.text


def test_the_log_names_a_grouped_product(device, launches, caplog):
    def function(x, ws, offsets):
        return torch._grouped_mm(x, ws, offsets)

    offsets = torch.tensor([8, M], dtype=torch.int32, device=device)
    tensors = *randoms(device, (M, K), (2, K, N)), offsets
    with caplog.at_level(logging.INFO, "gemmgen"):
        assert torch.equal(compiled(function)(*tensors), function(*tensors)) and not launches
    assert "the backend has no translation for aten._grouped_mm" in caplog.text


def test_a_subgraphs_products_stay_with_pytorch(device, launches, caplog):
    def function(x, w, first, second, is_first):
        return torch.cond(is_first, lambda y: y @ first, lambda y: y @ second, ((x @ w).relu(),))

    tensors = x, w, _, second = randoms(device, (M, K), (K, N), (N, K), (N, K))
    with caplog.at_level(logging.INFO, "gemmgen"):
        found = compiled(function)(*tensors, torch.tensor(False, device=device))
    assert_close(found, (x.double() @ w.double()).relu() @ second.double(), roundings=2)
    assert launches.epilogues == ["out: relu(acc)"] and "it is in a subgraph" in caplog.text


def test_an_import_names_the_backend_once():
    register()
    assert torch.compiler.list_backends().count("gemmgen") == 1


def test_an_older_pytorch_gets_a_clear_error(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.10.0")
    with pytest.raises(UnavailableError, match=r"needs PyTorch 2\.11 or later, and this is 2\.10\.0"):
        compile_graph(torch.fx.symbolic_trace(nn.ReLU()), [])


def test_inductors_options_are_taken_and_checked(device, launches):
    seen, tensors = [], randoms(device, (M, K), (K, N))
    check(lambda x, w: x @ w, tensors, options={"post_grad_custom_post_pass": seen.append})
    assert len(seen) == len(launches) == 1
    with pytest.raises(RuntimeError, match="Unexpected optimization option fastest"):
        compiled(torch.mm, options={"fastest": True})(*tensors)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_columns_of_a_stored_matrix_are_summed_by_a_product(device, launches, dynamic):
    def function(x, y):
        return x.sum((0, 1)), y.sum(0, keepdim=True, dtype=torch.float32 if y.itemsize == 2 else None) * 3

    x, y = randoms(device, (2, 520, 24), (1040, 16))
    for each in (x, y):
        torch._dynamo.mark_static(each, each.ndim - 1)
    check(function, [x, y], dynamic=dynamic)
    assert launches.epilogues == ["out: acc", "out: acc * 3"]
