"""A warm patched layer takes shortcuts, and must still notice all that a cold one does."""

import copy
from unittest import mock

import pytest

pytest.importorskip("torch")

import torch
from torch.autograd import forward_ad

from gemmgen.runtime import dispatch, shortcuts
from gemmgen.torch import patch
from tests.pytorch.checking import K, M, N, assert_close, expect_products, mlp, operands, run

pytestmark = pytest.mark.filterwarnings("error:.*gemmgen")


@pytest.fixture
def warm_pair(device):
    """Return a layer, and a patched copy that has run with and without gradients."""
    original, x = mlp(device)[0], operands(device, grad=True)[0]
    patch(patched := copy.deepcopy(original))
    run(patched, x)
    with torch.no_grad():
        patched(x)
    return original, patched


@pytest.mark.parametrize("leading", [(M,), (2, M // 2), (M // 2, 2), (2, 3, M // 6)], ids=str)
def test_a_warm_layer_gives_the_same_bits_without_the_full_checks(device, leading, monkeypatch):
    monkeypatch.setattr(shortcuts, "_table", {})  # It keeps only the first few shapes of each size.
    model, x = mlp(device), operands(device, leading, grad=True)[0]
    patch(model)

    def results(x):
        with torch.no_grad():
            inferred = model(x)
        return [inferred, *run(model, x)]

    expected = results(x)
    results(-x)
    with mock.patch.object(dispatch, "run", None), expect_products(8):
        found = results(x)
    assert found[0].shape == x.shape and found[0].is_contiguous() and found[0]._base is None
    assert all(map(torch.equal, found, expected))


INPUTS = {
    "negated": torch._neg_view,
    "transposed": lambda x: x.transpose(0, 1),
    "strided": lambda x: torch.cat([x, x], -1)[..., :K],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


@pytest.mark.parametrize("change", INPUTS.values(), ids=list(INPUTS))
def test_a_warm_layer_takes_other_inputs(device, warm_pair, change):
    (original, patched), x = warm_pair, change(operands(device)[0])
    for _ in range(2):
        with torch.no_grad():
            assert_close(patched(x), original(x), roundings=2)
    assert_close(run(patched, x.requires_grad_()), run(original, x), roundings=2)


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
def test_a_warm_layer_leaves_a_nested_tensor_to_pytorch(device, warm_pair):
    x = torch.nested.nested_tensor(list(operands(device)[0]))
    with torch.no_grad():
        warm_pair[1](operands(device)[0])
        with expect_products(0):
            found, expected = (layer(x).unbind() for layer in reversed(warm_pair))
    assert all(map(torch.equal, found, expected))


def test_a_warm_layer_follows_its_parameters(device, warm_pair):
    x = operands(device)[0]
    with torch.no_grad():
        for change in (
            lambda layer: setattr(layer.weight, "data", -layer.weight.data),
            lambda layer: setattr(layer, "bias", None),
            lambda layer: setattr(layer.weight, "data", layer.weight.data.t().contiguous().t()),
        ):
            for layer in warm_pair:
                change(layer)
            assert_close(warm_pair[1](x), warm_pair[0](x), roundings=2)


def test_a_warm_layer_refuses_what_pytorch_does(device, warm_pair):
    x = operands(device)[0]
    for wrong in (x.view(2, K, M // 2), x.half()):
        with torch.no_grad(), pytest.raises(RuntimeError, match=r"cannot be multiplied|dtype"):
            warm_pair[1](wrong)


def test_a_warm_layer_carries_tangents_and_gradients(device, warm_pair):
    (original, patched), x = warm_pair, operands(device)[0]
    with torch.no_grad(), forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        assert_close(*(forward_ad.unpack_dual(layer(dual)).tangent for layer in (patched, original)))
    assert patched(x).requires_grad


@pytest.mark.parametrize("leading", [(M,), (2, M // 2)], ids=str)
@pytest.mark.parametrize("is_watched", [False, True])
def test_the_users_hooks_multiply_in_pytorch(device, warm_pair, leading, is_watched):
    x, square = operands(device, leading, grad=True)[0], torch.ones(N, N, device=device)

    def multiply(*_):
        square.mm(square)

    with expect_products(2):
        with torch.autocast(device, torch.bfloat16, is_watched):
            result = warm_pair[1](x)
        for register in (result.register_hook, result.grad_fn.register_hook, x.register_hook):
            register(multiply)
        torch.autograd.grad(result.sum(), result, retain_graph=True)
        torch.autograd.grad(result.sum(), x)
        multiply()


@pytest.mark.parametrize("is_watched", [False, True])
def test_dynamo_leaves_a_backward_step_alone(device, warm_pair, is_watched):
    """It looks at every frame that starts inside a compiled function, also after a graph break."""
    with torch.autocast(device, torch.bfloat16, is_watched):
        total, graphs = warm_pair[1](operands(device, grad=True)[0]).sum(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    with expect_products(2):
        torch.compile(lambda: total.backward(), backend=backend)()
    assert not graphs


def test_compiled_autograd_traces_a_backward_step(device, warm_pair):
    x = operands(device, grad=True)[0]
    totals = [layer(x).square().sum() for layer in warm_pair]
    totals[0].backward()
    torch.compiler.reset()
    with expect_products(0), torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: totals[1].backward(), backend="aot_eager")()
    found, expected = ([each.grad for each in layer.parameters()] for layer in reversed(warm_pair))
    assert_close(found, expected, roundings=4)
