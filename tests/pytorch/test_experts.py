"""These tests cover `experts`, and its kernels that sort and combine."""

import functools
import math
import os
import weakref

import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gemmgen
from gemmgen.torch import experts
from gemmgen.torch.moe import ops, slots
from gemmgen.torch.moe.activations import ACTIVATIONS
from tests.pytorch.checking import assert_close, expect_products, in_fp64, with_gradients

slow = pytest.mark.skipif(not os.environ.get("GEMMGEN_ALL_CASES"), reason="slow; set GEMMGEN_ALL_CASES=1")

# Sizes repeat, because each new kernel takes time to build.
TOKENS, HIDDEN, INNER, EXPERTS, TOP_K = 12, 32, 16, 4, 2
SMALL = TOKENS, HIDDEN, INNER, EXPERTS, TOP_K


def _gated(curve):
    return lambda pre: curve(pre.chunk(2, -1)[0]) * pre.chunk(2, -1)[1]


def _gpt_oss(pre):
    gate, up = pre.unflatten(-1, (-1, 2)).unbind(-1)
    return (up.clamp(-7, 7) + 1) * gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid()


# Written apart from gemmgen's own table.
CURVES = {
    "silu": torch.nn.SiLU(),
    "gelu": torch.nn.GELU(),
    "gelu_tanh": torch.nn.GELU("tanh"),
    "relu": torch.nn.ReLU(),
    "relu2": lambda pre: pre.relu() ** 2,
}
GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu"}
FORMULAS = CURVES | {name: _gated(CURVES[curve]) for name, curve in GATES.items()} | {"gpt_oss": _gpt_oss}


def every_expert(x, gate_up, down, weights, gate_up_bias, down_bias, index, activation):
    """Run every token through every expert, and weight the results of those that it did not choose by 0."""
    total = 0
    for expert in range(len(down)):
        biases = [None if each is None else each[expert] for each in (gate_up_bias, down_bias)]
        inner = FORMULAS[activation](functional.linear(x, gate_up[expert], biases[0]))
        share = torch.where(index == expert, weights, 0).sum(1, keepdim=True)
        total = total + share * functional.linear(inner, down[expert], biases[1])
    return total


def routed(x, gate_up, down, weights, gate_up_bias, down_bias, index, activation):
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    return experts(x, gate_up, down, index, weights, activation=activation, **biases)


def layer(device, activation="swiglu", biased=False, dtype=torch.bfloat16, sizes=SMALL, transposed=False):
    """Return the tensors that have gradients, and then the index. gpt-oss's gate is often clamped."""
    tokens, hidden, inner, count, top_k = sizes
    normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    columns, scale = inner * (1 if activation in CURVES else 2), 5 if activation == "gpt_oss" else 1
    x, gate_up = normal(tokens, hidden), normal(count, columns, hidden) * scale / hidden**0.5
    if activation == "gpt_oss":  # No rounding may then move a pre-activation across the limit.
        x, gate_up = x.sign(), (gate_up * 4).round() / 4
    down, (scores, index) = normal(count, hidden, inner) / inner**0.5, normal(tokens, count).topk(top_k)
    matrices = [each.mT.contiguous().mT if transposed else each for each in (gate_up, down)]
    biases = [normal(count, columns).round(), normal(count, hidden)] if biased else [None, None]
    tensors = [x, *matrices, scores.softmax(1), *biases]
    return [x if x is None else x.to(device, dtype).requires_grad_() for x in tensors], index.to(device)


def assert_right(tensors, index, activation="swiglu", function=routed, roundings=3):
    found = with_gradients(function, tensors, index, activation)
    assert_close(found, with_gradients(every_expert, in_fp64(tensors), index, activation), roundings)
    return found


@pytest.fixture
def poisoned(monkeypatch):
    """New tensors hold NaN, or the largest integer."""
    new_empty, empty_like = torch.Tensor.new_empty, torch.empty_like

    def poison(tensor):
        return tensor.fill_(math.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)

    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *x, **options: poison(new_empty(*x, **options)))
    monkeypatch.setattr(torch, "empty_like", lambda *x, **options: poison(empty_like(*x, **options)))


@pytest.mark.parametrize(
    ("tokens", "count", "top_k", "dtype"),
    [
        *((tokens, EXPERTS, TOP_K, torch.int64) for tokens in (0, 1, 1024, 1025)),
        (1100, slots.MOST_EXPERTS, 3, torch.int32),
    ],
)
def test_the_sort_is_stable(device, poisoned, tokens, count, top_k, dtype):
    torch.manual_seed(0)
    index = torch.randint(-1, count + 1, (tokens, top_k), dtype=dtype, device=device)
    index[5::97, 0], index[6::97, 1] = torch.iinfo(dtype).max - 2**30, torch.iinfo(dtype).min + 1
    weights = torch.rand(tokens, top_k, device=device).bfloat16()
    routing = slots.sort(index, weights, count, True)

    keys, order = torch.where((index >= 0) & (index < count), index, count).flatten().sort(stable=True)
    is_expert, places = keys < count, torch.arange(len(keys), device=device)
    assert routing.offsets.tolist() == keys.bincount(minlength=count)[:count].cumsum(0).tolist()
    assert routing.tokens.tolist() == torch.where(is_expert, order // top_k, -1).tolist()
    assert routing.slots.flatten()[order].tolist() == torch.where(is_expert, places, -1).tolist()
    assert torch.equal(routing.shares, weights.flatten()[order].float())


def test_combining_sums_in_fp32(device):
    """In bf16, 256 + 1 is 256. The sizes leave a tail of choices, and no vector of elements."""
    rows = torch.tensor([[256.0], [1.0], [math.nan]], device=device).repeat(1, 3).bfloat16()
    chosen = torch.tensor([[0, *[1] * 10], [*[-1] * 10, 1]], dtype=torch.int32, device=device)
    weights = torch.where(chosen < 0, math.nan, 2.0)
    assert slots.combine(rows, chosen, weights).tolist() == [[532] * 3, [2] * 3]


def test_the_result_and_the_gradients_repeat_their_bits(device):
    tensors, index = layer(device)
    with expect_products(6):
        first = assert_right(tensors, index)
    assert all(map(torch.equal, first, with_gradients(routed, tensors, index, "swiglu")))
    with torch.no_grad(), expect_products(2):
        assert_close(routed(*tensors, index, "swiglu"), first[0])


@pytest.mark.parametrize(
    ("activation", "transposed"), [("geglu", False), ("relu2", False), ("gpt_oss", True)]
)
def test_biases_and_indices_that_are_no_expert(device, poisoned, activation, transposed):
    tensors, index = layer(device, activation, biased=True, transposed=transposed)
    index[0], index[3, 1], index[4, 0], index[5] = EXPERTS, -1, 2**32, 1
    with torch.no_grad():
        tensors[3][3, 1] = math.nan
    out, *gradients = assert_right(tensors, index, activation)
    assert not out[0].any() and not gradients[0][0].any() and gradients[3][3, 1] == 0
    assert [each.stride() for each in gradients[1:3]] == [each.stride() for each in tensors[1:3]]


@pytest.mark.parametrize("name", CURVES)
def test_each_curves_epilogue_and_its_slope(name):
    """The lines are valid Python too, so no kernel need be built."""
    curve, z = ACTIVATIONS[name].curve, torch.linspace(-9, 9, 50, dtype=torch.float64, requires_grad=True)
    names = {"z": z, "sigmoid": torch.sigmoid, "erf": torch.erf, "exp2": torch.exp2, **CURVES}
    exec(curve.backward.replace("let ", "").replace(":", " ="), names)
    value = CURVES[name](z)
    torch.testing.assert_close([eval(curve.forward, names), names["value"]], [value, value])
    torch.testing.assert_close(names["slope"].double(), torch.autograd.grad(value.sum(), z)[0])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_pytorch_computes_float64(device, activation):
    tensors, index = layer(device, activation, biased=True, dtype=torch.float64)
    index[0] = EXPERTS
    with expect_products(0):
        assert_right(tensors, index, activation, roundings=1e-9)


@pytest.mark.parametrize("count", [EXPERTS, pytest.param(128, marks=slow)])
def test_lopsided_routing_and_no_tokens(device, poisoned, count):
    tensors, index = layer(device, sizes=(TOKENS, HIDDEN, INNER, count, TOP_K))
    index[:] = torch.tensor([0, 1])
    _, _, of_gate_up, of_down, _ = assert_right(tensors, index)
    assert of_down[:2].all() and not of_gate_up[2:].any() and not of_down[2:].any()

    tensors, index = layer(device, sizes=(0, HIDDEN, INNER, count, TOP_K))
    out, of_x, of_gate_up, of_down, of_weights = with_gradients(routed, tensors, index, "swiglu")
    assert (out.shape, of_x.shape, of_weights.shape) == ((0, HIDDEN), (0, HIDDEN), (0, TOP_K))
    assert not of_gate_up.any() and not of_down.any()


def test_strided_inputs_and_a_narrow_index(device):
    tensors, index = layer(device)
    for place in (0, 3):
        tensors[place] = tensors[place].detach().T.contiguous().T.requires_grad_()
    assert_right(tensors, index.T.contiguous().T.to(torch.uint8))
    totals = (function(*tensors, index, "swiglu").sum() for function in (routed, every_expert))
    assert_close(*(torch.autograd.grad(total, tensors[:4]) for total in totals), roundings=6)


def saved_shapes(tensors, index):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
        routed(*tensors, index, "swiglu")
    return [tuple(shape) for shape in shapes if len(shape) == 2 and shape[1] > TOP_K]


def test_only_the_input_and_the_pre_activation_are_kept(device):
    tensors, index = layer(device)
    assert saved_shapes(tensors, index) == [(TOKENS, HIDDEN), (TOKENS * TOP_K, 2 * INNER)]
    for frozen in tensors[1:4]:
        frozen.requires_grad_(False)
    assert saved_shapes(tensors, index) == [(TOKENS * TOP_K, 2 * INNER)]
    with expect_products(4):
        assert_right(tensors, index)


def test_the_pre_activation_is_freed_before_the_weights_gradients(device, monkeypatch):
    tensors, index = layer(device)
    out, of_weight, is_alive = routed(*tensors, index, "swiglu"), ops._of_weight, []
    pre = weakref.ref(out.grad_fn.saved_tensors[4].untyped_storage())
    monkeypatch.setattr(ops, "_of_weight", lambda *x: is_alive.append(pre() is not None) or of_weight(*x))
    first = torch.autograd.grad(out, tensors[:4], out, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(out, tensors[:4], out)))
    assert is_alive == [True, True, False, False]


def test_autocast(device):
    tensors, index = layer(device, dtype=torch.float32)
    tensors[3] = tensors[3].detach().bfloat16().requires_grad_()
    with expect_products(6):
        found = assert_right(
            tensors, index, function=torch.autocast(device, torch.bfloat16)(routed), roundings=4
        )
    assert [each.dtype for each in found] == [torch.bfloat16, *(each.dtype for each in tensors[:4])]


def test_checkpointing_and_counting_flops(device):
    tensors, index = layer(device)
    assert_right(tensors, index, function=functools.partial(checkpoint, routed, use_reentrant=False))
    with FlopCounterMode(display=False) as counter:
        with_gradients(routed, tensors, index, "swiglu")
    assert counter.get_total_flops() == 3 * 2 * TOKENS * TOP_K * 3 * HIDDEN * INNER


def test_compiling_breaks_no_graph(device, backend):
    compiled = torch.compile(routed, backend=backend, fullgraph=True, dynamic=True)
    tensors, index = layer(device, "gpt_oss", biased=True, transposed=True)
    with expect_products(9, keep=False):
        assert_right(tensors, index, "gpt_oss", compiled)
    with torch._dynamo.config.patch(error_on_recompile=True):
        sizes = TOKENS + 1, *SMALL[1:]
        assert_right(*layer(device, "gpt_oss", True, sizes=sizes, transposed=True), "gpt_oss", compiled)
    tensors, index = layer(device)
    with torch.no_grad():
        assert torch.equal(compiled(*tensors, index, "swiglu"), routed(*tensors, index, "swiglu"))


def test_there_is_no_second_derivative(device):
    tensors, index = layer(device)
    with pytest.raises(gemmgen.UsageError, match="experts has no second derivative"):
        torch.autograd.grad(routed(*tensors, index, "swiglu").sum(), tensors[0], create_graph=True)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("activation", lambda _: "swish", "activation must be swiglu, geglu, .* not 'swish'"),
        ("activation", lambda _: "relu", r"for relu .* gate_up must have shape \(4, 16, 32\), but has"),
        ("x", lambda x: x[None], r"x must have shape \(tokens, hidden\) .* \(1, 12, 32\)"),
        ("x", lambda x: x.float(), "x is torch.float32 but gate_up is torch.bfloat16; convert one"),
        ("down", lambda x: x.mT, r"down \(experts, hidden, inner\)"),
        ("down", lambda x: None, "down must be a tensor, not a NoneType"),
        ("top_k_index", lambda x: x.tolist(), "top_k_index must be a tensor, not a list"),
        ("top_k_index", lambda x: x.float(), "indices as integers, but is torch.float32"),
        ("top_k_index", lambda x: x.to("meta"), "but top_k_index is on meta"),
        ("top_k_weights", lambda x: x[:, :1], r"must both have shape \(12, top_k\)"),
        ("top_k_weights", lambda x: x.long(), "must have a floating-point type"),
        ("gate_up_bias", lambda x: x[0], r"gate_up_bias must have shape \(4, 32\), but has \(32,\)"),
        ("down_bias", lambda x: x[:2], r"down_bias must have shape \(4, 32\), but has \(2, 32\)"),
    ],
)
def test_bad_arguments(device, name, change, message):
    tensors, index = layer(device, biased=True)
    names = "x", "gate_up", "down", "top_k_weights", "gate_up_bias", "down_bias", "top_k_index", "activation"
    arguments = dict(zip(names, (*tensors, index, "swiglu"), strict=True))
    with pytest.raises(gemmgen.UsageError, match=message):
        experts(**arguments | {name: change(arguments[name])})
