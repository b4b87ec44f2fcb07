"""These tests hold `linear_cross_entropy` to float64, and to the error of PyTorch's own path."""

import contextlib
import math
from unittest import mock

import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import gemmgen
from gemmgen.toolchain import background
from gemmgen.torch import linear_cross_entropy, loss_passes, loss_tokens, rehearsal
from tests.pytorch.checking import K, expect_products, in_fp64, operands

TOKENS, CLASSES, ROWS = 40, 203, 16  # These make three chunks, of which one is short.
BOTH_PATHS = pytest.mark.parametrize("reduction", ["sum", "none"])


@pytest.fixture
def chunked(monkeypatch):
    monkeypatch.setattr(loss_passes, "LEAST_ROWS", ROWS)
    monkeypatch.setattr(loss_passes, "MOST_ROWS", ROWS)


def unfused(x, weight, target, bias=None, *, softcap=None, reduction="mean", **options):
    logits = functional.linear(x, weight, bias)
    logits = logits if logits.dtype is torch.float64 else logits.float()
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    loss = functional.cross_entropy(
        logits.view(-1, len(weight)), target.flatten(), reduction=reduction, **options
    )
    return loss.view(target.shape) if reduction == "none" else loss


def loss_inputs(device, dtype=torch.bfloat16, biased=False, leading=(2, TOKENS // 2), classes=CLASSES):
    x, weight, bias = operands(device, leading, classes, dtype, grad=True)
    target = torch.randint(classes, leading, generator=torch.Generator().manual_seed(2))
    target.view(-1)[3::7] = -100
    return [x, weight, bias if biased else None], target.to(device)


def loss_and_gradients(function, tensors, target, upstream=None, **options):
    x, weight, bias = tensors
    loss = function(x, weight, target, bias, **options)
    if upstream is None:
        upstream = torch.rand(loss.shape, generator=torch.Generator().manual_seed(3)) * 4 - 1
    wanted = [each for each in tensors if each is not None and each.requires_grad]
    upstream = torch.as_tensor(upstream).to(loss).expand_as(loss)
    return [loss, *torch.autograd.grad(loss, wanted, upstream)]


def assert_exact(tensors, target, function=linear_cross_entropy, **options):
    """Require at most 1.5 times PyTorch's error, apart from a few roundings to fp32."""
    found = loss_and_gradients(function, tensors, target, **options)
    theirs = loss_and_gradients(unfused, tensors, target, **options)
    exact = loss_and_gradients(unfused, in_fp64(tensors), target, **options)
    for number, (own, other, right) in enumerate(zip(found, theirs, exact, strict=True)):
        assert (own.shape, own.dtype) == (other.shape, other.dtype)
        error, allowed = (own - right).norm().item(), (other - right).norm().item()
        assert error <= 1.5 * allowed + 2e-6 * right.norm().item(), f"result {number}"


@pytest.mark.parametrize(
    ("dtype", "biased", "options"),
    [
        (torch.bfloat16, False, {}),
        (torch.bfloat16, False, {"reduction": "sum"}),
        (torch.bfloat16, False, {"reduction": "none"}),
        (torch.bfloat16, False, {"label_smoothing": 0.1}),
        (torch.bfloat16, False, {"label_smoothing": 1}),
        (torch.bfloat16, True, {"softcap": 2}),
        (torch.bfloat16, True, {"softcap": 2.5, "label_smoothing": 0.3, "reduction": "none"}),
        (torch.float16, False, {}),
        (torch.float32, True, {}),
    ],
)
def test_loss_is_as_exact_as_pytorchs(device, chunked, dtype, biased, options):
    assert_exact(*loss_inputs(device, dtype, biased), **options)


@BOTH_PATHS
def test_logits_far_above_the_targets(device, chunked, reduction):
    """Only the middle chunk has such rows, and both ignored and ordinary rows lie before and after them."""
    (x, weight, _), target = loss_inputs(device)
    with torch.no_grad():
        x.view(TOKENS, K)[[20, 25]] *= 100
        x.view(TOKENS, K)[22] *= 60
    tensors = [x, weight, None]
    losses = unfused(*in_fp64(tensors)[:2], target, reduction="none").flatten()
    assert min(losses[20], losses[25]) > 100 and 20 < losses[22] < 48
    assert_exact(tensors, target, reduction=reduction)


def simple(device, x, weight, target):
    """Pad the rows of x and the weight to K columns, so that other tests' kernels serve."""
    tensors = [functional.pad(torch.tensor(each)[:, None], (0, K - 1)) for each in (x, weight)]
    tensors = [each.to(device, torch.bfloat16).requires_grad_() for each in tensors]
    return [*tensors, None], torch.tensor(target, device=device)


@BOTH_PATHS
def test_the_weights_gradient_is_summed_in_fp32(device, chunked, reduction):
    """Each chunk adds 4, which a bf16 sum of 2048 would lose."""
    tensors, target = simple(device, [1.0] * 4 * ROWS + [8192.0], [0.0] * 4, [0] * (4 * ROWS + 1))
    for order in (slice(None), list(reversed(range(len(target))))):
        inputs = [tensors[0][order], *tensors[1:]]
        *_, of_weight = loss_and_gradients(linear_cross_entropy, inputs, target, 1, reduction=reduction)
        assert of_weight[:, 0].tolist() == [-6208, 2064, 2064, 2064]


@BOTH_PATHS
@pytest.mark.parametrize("lead", [8, 30])
def test_a_probability_near_1_keeps_its_gradient(device, reduction, lead):
    tensors, target = simple(device, [1.0], [float(lead), 0.0], [0])
    *_, of_weight = loss_and_gradients(linear_cross_entropy, tensors, target, 1, reduction=reduction)
    rest = 1 / (1 + math.exp(lead))
    assert of_weight[:, 0].tolist() == pytest.approx([-rest, rest], rel=2**-7, abs=0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_nothing_to_average(device, chunked, reduction):
    tensors, target = loss_inputs(device)
    options = {"reduction": reduction, "ignore_index": 7}
    loss, *gradients = loss_and_gradients(linear_cross_entropy, tensors, target.fill_(7), **options)
    torch.testing.assert_close(loss, unfused(*tensors[:2], target, **options), equal_nan=True)
    assert not any(each.any() for each in gradients)


@BOTH_PATHS
@pytest.mark.parametrize("label", [CLASSES, -1, 2**32])
def test_a_label_that_is_no_class_gives_nan(device, chunked, reduction, label):
    (x, weight, _), target = loss_inputs(device)
    target[1, 0] = label
    loss = linear_cross_entropy(x, weight, target, reduction=reduction)
    assert torch.equal(loss.isnan(), target == label) if reduction == "none" else loss.isnan()


@BOTH_PATHS
def test_a_bias_of_minus_infinity_rules_a_class_out(device, chunked, reduction):
    tensors, target = loss_inputs(device, torch.float32, biased=True)
    with torch.no_grad():
        tensors[2][100:] = -math.inf
    assert_exact(tensors, target % 100, reduction=reduction)


def test_fp16_keeps_small_gradients(device, chunked):
    """The logits' gradients are far below fp16's range, and those of x are within it."""
    (x, weight, _), target = loss_inputs(device, torch.float16)
    tensors = [(x.detach() / 2**10).requires_grad_(), (weight.detach() * 2**10), None]
    _, found = loss_and_gradients(linear_cross_entropy, tensors, target, 2**-16)
    _, exact = loss_and_gradients(unfused, in_fp64(tensors), target, 2**-16)
    assert (found - exact).norm() < 2**-9 * exact.norm()


def test_other_forms_of_input(device):
    (x, weight, _), target = loss_inputs(device, leading=(ROWS,))
    assert_exact([x[0], weight, None], target[0])
    assert_exact([x[:1].expand(ROWS, K), weight, None], target, ignore_index=-100)
    narrow = linear_cross_entropy(x[::2], weight, target.short()[::2])
    assert torch.equal(narrow, linear_cross_entropy(x[::2].contiguous(), weight, target[::2].contiguous()))


@contextlib.contextmanager
def launches():
    """Yield the shapes of each product's operands and `out`, but for the groups that are usually empty."""
    shapes, launch = [], loss_passes.launch_into

    def record(epilogue, a, b, out=None, **operands):
        if b.ndim == 2:
            shapes.append((tuple(a.shape), tuple(b.shape), None if out is None else tuple(out.shape)))
        launch(epilogue, a, b, out, **operands)

    with mock.patch.object(loss_passes, "launch_into", record):
        yield shapes


def test_no_logit_is_stored_without_gradients(device):
    (x, weight, _), target = loss_inputs(device, leading=(ROWS,))
    with launches() as shapes, torch.inference_mode():
        loss = linear_cross_entropy(x, weight, target)
    assert shapes == [((ROWS, K), (K, CLASSES), None)]
    assert loss.item() == pytest.approx(unfused(x.double(), weight.double(), target).item(), rel=1e-6)


@BOTH_PATHS
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_tensor_costs_no_product(device, reduction, frozen):
    tensors, target = loss_inputs(device, leading=(ROWS,))
    tensors[frozen].requires_grad_(False)
    with launches() as shapes:
        assert_exact(tensors, target, reduction=reduction)
    assert [out for *_, out in shapes if out] == [(ROWS, CLASSES), tensors[1 - frozen].shape]


@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("none", 4)])
def test_flops_are_counted(device, chunked, reduction, products):
    with FlopCounterMode(display=False) as counter:
        loss_and_gradients(linear_cross_entropy, *loss_inputs(device), reduction=reduction)
    assert counter.get_total_flops() == products * 2 * TOKENS * CLASSES * K


def test_a_retained_graph_gives_the_same_bits_again(device, chunked):
    (x, weight, _), target = loss_inputs(device)
    loss = linear_cross_entropy(x, weight, target)
    first, second = (torch.autograd.grad(loss, [x, weight], retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    with pytest.raises(gemmgen.UsageError, match="no second derivative"):
        torch.autograd.grad(loss, x, create_graph=True)


def test_autocast(device, chunked):
    tensors, target = loss_inputs(device)
    expected = loss_and_gradients(linear_cross_entropy, tensors, target)
    wide = [each.detach().float().requires_grad_() for each in tensors[:2]]
    under_autocast = torch.autocast(device, torch.bfloat16)(linear_cross_entropy)
    found = loss_and_gradients(under_autocast, [*wide, None], target)
    torch.testing.assert_close(found, [each.float() for each in expected], rtol=2**-7, atol=1e-7)
    assert torch.equal(under_autocast(tensors[0], wide[1], target), found[0])


@pytest.mark.parametrize(
    ("dynamic", "biased", "options"),
    [(False, False, {}), (True, True, {"softcap": 2.0}), (True, False, {"label_smoothing": 0.1})],
)
def test_torch_compile(device, backend, chunked, dynamic, biased, options):
    compiled = torch.compile(linear_cross_entropy, backend=backend, fullgraph=True, dynamic=dynamic)
    with launches() as shapes:
        assert_exact(*loss_inputs(device, biased=biased), compiled, **options)
        if dynamic:
            with torch.compiler.set_stance("fail_on_recompile"):
                assert_exact(*loss_inputs(device, biased=biased, leading=(2, 12)), compiled, **options)
    assert shapes


def test_the_ops_match_their_fakes(device):
    (x, weight, _), target = loss_inputs(device, leading=(ROWS,))
    x, weight = x.detach(), weight.detach()
    inputs, vector = (x, weight, None, target, -100, None), torch.ones(ROWS, device=device)
    ops, wanted = torch.ops.gemmgen, [True, True, False]
    for op, arguments in (
        (ops.begin_loss, (*inputs, ROWS, wanted)),
        (ops.begin_loss, (*inputs, ROWS, [True, False, False])),
        (ops.finish_loss, (vector[0], *ops.begin_loss(*inputs, ROWS, wanted)[1:])),
        (ops.losses, (*inputs, 0.0)),
        (ops.loss_gradients, (vector, vector, *inputs, 0.0, wanted)),
    ):
        torch.library.opcheck(op.default, arguments, test_utils="test_faketensor")


def test_pytorch_computes_what_gemmgen_has_no_kernel_for(device):
    tensors, target = loss_inputs(device, torch.float64, biased=True)
    empty = loss_inputs(device, leading=(0, 3))
    with expect_products(0):
        assert_exact(tensors, target, softcap=2, reduction="none", label_smoothing=0.1)
        assert_exact(*empty, reduction="sum")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": [0, 1]}, "target must be a tensor, not a list"),
        ({"target": torch.zeros(2)}, "as integers, but is torch.float32"),
        ({"target": torch.zeros(3, dtype=torch.int64)}, r"shape \(2,\), .* but has \(3,\)"),
        ({"target": torch.zeros(2, dtype=torch.int64, device="meta")}, "x is on cpu but target is on meta"),
        ({"weight": torch.zeros(4, 5)}, r"they have \(2, 4\) and \(4, 5\)"),
        ({"weight": torch.zeros(5, 4, device="meta")}, "x is on cpu but weight is on meta"),
        ({"weight": torch.zeros(5, 4).half()}, "x is torch.float32 but weight is torch.float16"),
        ({"bias": torch.zeros(4)}, r"bias must have shape \(5,\), .* but has \(4,\)"),
        ({"bias": torch.zeros(1, 5)}, r"bias must have shape \(5,\), .* but has \(1, 5\)"),
        ({"bias": torch.zeros(5).half()}, "x is torch.float32 but bias is torch.float16"),
        ({"ignore_index": 2**63}, "an integer that int64 holds"),
        ({"reduction": "average"}, "reduction must be mean, sum or none, not 'average'"),
        ({"ignore_index": None}, "ignore_index must be an integer"),
        ({"label_smoothing": 1.5}, "from 0 to 1, not 1.5"),
        ({"softcap": 0}, "positive, finite number, not 0"),
        ({"softcap": math.inf}, "positive, finite number, not inf"),
    ],
)
def test_bad_arguments(change, message):
    arguments = {"x": torch.zeros(2, 4), "weight": torch.zeros(5, 4), "target": torch.tensor([0, 1])}
    with pytest.raises(gemmgen.UsageError, match=message):
        linear_cross_entropy(**arguments | change)


@pytest.mark.parametrize(("width", "by_columns"), [(264, False), (37, False), (8, True)])
def test_the_work_on_each_token(device, width, by_columns):
    """Small integers make every sum exact. Most classes are the target of several tokens."""
    random = torch.Generator().manual_seed(0)
    x, weight, factors = (
        torch.randint(-4, 5, shape, generator=random) for shape in [(70, 272), (19, width), (70,)]
    )
    x, weight = x.to(device, torch.bfloat16)[:, :width], weight.to(device, torch.bfloat16)
    weight, factors = weight.t().contiguous().t() if by_columns else weight, factors.to(device, torch.float32)
    target = torch.randint(19, (70,), generator=random).to(device)
    found = loss_tokens.find_targets(x, weight, None, target, -100)
    assert torch.equal(found.rows, weight[target])
    assert torch.equal(found.own, (x.float() * weight[target]).sum(1))
    sums, scaled = weight.float().contiguous(), x * factors[:, None]
    loss_tokens.add_targets(sums, found.index, x, factors)
    assert torch.equal(sums, weight.float().index_add(0, target, scaled))
    assert torch.equal(loss_tokens.scale_rows(x, factors, x.new_empty(x.shape)), scaled)


@BOTH_PATHS
def test_a_first_call_starts_all_its_kernels_compiling_at_once(device, chunked, monkeypatch, reduction):
    urgent = set()
    monkeypatch.setattr(rehearsal, "_rehearsed", set())
    monkeypatch.setattr(background, "worker_count", lambda: 1)
    monkeypatch.setattr(
        background, "compile_ahead", lambda ranks: urgent.update(x for x in ranks if not ranks[x])
    )
    assert_exact(*loss_inputs(device), reduction=reduction)
    assert len({each.epilogue for each in urgent}) == (6 if reduction == "sum" else 4)
    urgent.clear()
    assert_exact(*loss_inputs(device), reduction=reduction)
    assert not urgent
