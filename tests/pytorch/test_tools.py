"""A patched model looks like the original to PyTorch's tools, and still runs on gemmgen's kernels."""

import copy
import functools
import gc
import inspect
import io
import pickle
import weakref

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import gemmgen
from gemmgen.torch import layers, patch, unpatch, warm
from tests.pytorch.checking import K, M, N, assert_close, expect_products, mlp, operands, run, with_gradients

pytestmark = pytest.mark.filterwarnings("error:.*gemmgen")


@pytest.fixture(params=["Linear", "Conv1D"])
def models(request, device):
    """Return a model and a patched copy of it."""
    second = None
    if request.param == "Conv1D":
        second = pytest.importorskip("transformers.pytorch_utils").Conv1D(K, N)
    original = mlp(device, second)
    patched = copy.deepcopy(original)
    patch(patched)
    return original, patched


@pytest.fixture
def x(device):
    return operands(device, grad=True)[0]


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.seen.append(function)
        return function(*arguments, **(keywords or {}))


def nodes(node):
    """Return the names in an autograd graph, as a tree."""
    return node and (node.name(), [nodes(each) for each, _ in node.next_functions])


def test_types_and_signatures_stay(models):
    for original, patched in zip(*models, strict=True):
        assert type(patched) is type(original)
        assert inspect.signature(patched.forward) == inspect.signature(original.forward)


def test_the_input_may_be_a_keyword(models, x):
    hidden = x
    for layer in models[1]:
        (name,) = inspect.signature(layer.forward).parameters
        with expect_products(int(hasattr(layer, "weight"))):
            hidden = layer(**{name: hidden})
    with pytest.raises(TypeError, match="unexpected keyword argument 'scale'"):
        models[1][0](x, scale=2)


@pytest.mark.parametrize("grad", [False, True])
def test_a_dispatch_mode_sees_the_same_ops(models, x, grad):
    def watch(model):
        with Ops() as mode, torch.set_grad_enabled(grad):
            run(model, x) if grad else model(x)
        return mode.seen

    with expect_products(6 if grad else 2):
        assert watch(models[1]) == watch(models[0])


def test_a_mode_may_multiply_what_gemmgen_cannot(device, x):
    whole, results = torch.ones(2, 2, dtype=torch.int64), []

    class Meddling(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function is torch.ops.aten.addmm.default:
                results.extend([whole @ whole, whole.float().to_sparse() @ whole.float()])
                return function(*arguments, beta=0)
            return function(*arguments, **(keywords or {}))

    layer = mlp(device)[0]
    patch(layer)
    with Meddling(), expect_products(0):
        found = layer(x)
    assert_close(found, x @ layer.weight.T)
    assert [each.tolist() for each in results] == [[[2, 2], [2, 2]]] * 2


def test_a_function_mode_sees_the_same_calls(device, x):
    class Calls(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **(keywords or {}))

    model, seen = mlp(device), []
    patch(model)
    with expect_products(2), Calls():
        model(x)
    assert seen == [nn.functional.linear, torch.tanh, nn.functional.linear]


def test_flops_are_counted(models, x):
    with FlopCounterMode(display=False) as counter, expect_products(6):
        models[1](x).sum().backward()
    assert counter.get_total_flops() == 6 * 2 * M * N * K


def test_the_profiler_sees_pytorchs_ops(models, x):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, with_flops=True) as profile, expect_products(8):
        run(models[1], x)
        with torch.no_grad():
            models[1](x)
    flops = [event.flops for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    assert flops == [2 * M * N * K] * 8


def test_the_autograd_graph_is_the_same_under_a_mode(models, x):
    with expect_products(2), Ops():
        assert nodes(models[1](x).grad_fn) == nodes(models[0](x).grad_fn)


def test_a_mode_that_starts_after_the_forward_pass_counts_the_backward(models, x):
    def count(model):
        total = model(x).square().sum()
        with FlopCounterMode(display=False) as counter:
            gradients = torch.autograd.grad(total, [x, *model.parameters()])
        return counter.get_total_flops(), gradients

    with expect_products(6):
        (flops, found), (expected_flops, expected) = map(count, reversed(models))
    assert flops == expected_flops == 8 * M * N * K
    assert_close(found, expected, roundings=4)


def test_a_gradient_that_nobody_asked_for_is_not_computed(models, x):
    total, weight = models[1](x).square().sum(), models[1][2].weight
    with expect_products(2):
        (found,) = torch.autograd.grad(total, x, retain_graph=True)
    with expect_products(1):
        total.backward(inputs=[weight])
    expected = torch.autograd.grad(models[0](x).square().sum(), [x, models[0][2].weight])
    assert_close([found, weight.grad], expected, roundings=4)


def test_batched_gradients(models, x):
    mixtures = torch.stack([x.detach(), -x.detach().flip(0)])
    found, expected = (torch.autograd.grad(model(x), x, mixtures, is_grads_batched=True) for model in models)
    assert_close(found, expected, roundings=4)


def test_a_result_may_be_changed_in_place_but_not_a_saved_input(models, x):
    found, expected = (run(nn.Sequential(model, nn.ReLU(inplace=True)), x) for model in models)
    assert_close(found[:1], expected[:1], roundings=4)
    result = models[1](changed := x.clone())
    changed.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_double_backward_of_a_model(models, x):
    def penalty(model):
        (first,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), list(model.parameters()))

    assert_close(penalty(models[1]), penalty(models[0]), roundings=8)


def test_autocast_keeps_one_copy_of_a_weight(device):
    model, x = mlp(device).float(), operands(device, (M,), dtype=torch.float32, grad=True)[0]
    patch(model)
    copies = set()

    def pack(tensor):
        if tensor.numel() == N * K:
            copies.add(tensor.data_ptr())
        return tensor.detach()

    with expect_products(18) as calls:
        with (
            torch.autocast(device, torch.bfloat16),
            torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t),
        ):
            result = model(model(model(x)))
        result.sum().backward()
    assert len(copies) == 2 and {a.dtype for a, _ in calls} == {torch.bfloat16}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_a_skipped_layer_in_pytorch(device, x, reentrant):
    model = mlp(device)
    patch(model, skip="0")
    expected = run(model, x)
    # The backward pass starts at the routed layer. Unless reentrant, it recomputes only that layer's inputs.
    with expect_products(3 + reentrant):
        result = checkpoint(model, x, use_reentrant=reentrant)
        result.backward(torch.ones_like(result))
    assert torch.equal(result, expected[0])
    assert torch.equal(x.grad, torch.autograd.grad(model(x).sum(), x)[0])


def test_selective_checkpointing_keeps_the_products(models, x):
    kept = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, kept)
    function = functools.partial(checkpoint, models[1], use_reentrant=False, context_fn=contexts)
    with expect_products(6):
        found = with_gradients(lambda x, *_: function(x), [x, *models[1].parameters()])
    assert_close(found, run(models[1], x), roundings=0)


@pytest.mark.parametrize("is_watched", [False, True])
def test_other_products_stay_with_pytorch(device, x, is_watched):
    layer, square = mlp(device)[0], torch.ones(K, K, device=device, dtype=x.dtype)
    patch(layer)

    def multiply(*_):
        square.mm(square)

    with expect_products(3):
        with torch.autocast(device, torch.bfloat16, is_watched):
            result = layer(x.flatten(0, 1) @ square)
        result.register_hook(multiply)
        result.grad_fn.register_hook(multiply)
        result.sum().backward()
        multiply()


def test_a_failure_leaves_other_products_with_pytorch(device, x, monkeypatch):
    layer = mlp(device)[0]
    patch(layer)
    with torch.autocast(device, torch.bfloat16):
        result = layer(x)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            layer(x[..., 1:])
    with monkeypatch.context() as context:
        context.setattr(warm, "launch_again", None)
        with pytest.raises(TypeError, match="not callable"):
            result.sum().backward()
    with expect_products(0):
        (x @ layer.weight.T).sum().backward()


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_quantize_dynamic_finds_the_layers():
    model, x = mlp("cpu").float(), operands("cpu", dtype=torch.float32)[0]
    expected = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    patch(model)
    found = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert type(found[0]) is type(found[2]) is torch.ao.nn.quantized.dynamic.Linear
    assert torch.equal(found(x), expected(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_records_pytorchs_ops(models, x, strict):
    def ops(program):
        return [node.target for node in program.graph.nodes if node.op == "call_function"]

    original, patched = (torch.export.export(model, (x.detach(),), strict=strict) for model in models)
    assert ops(patched) == ops(original)
    assert patched.state_dict.keys() == original.state_dict.keys()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(device, dynamo, tmp_path):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxscript")
    model, x = mlp(device).float().eval(), operands(device, (M,), dtype=torch.float32)[0]

    def export():
        torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamo=dynamo)
        return [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]

    expected = export()
    patch(model)
    assert export() == expected and "Gemm" in expected


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_records_pytorchs_ops(device, x):
    model = mlp(device)
    expected = model(x)
    patch(model)
    with expect_products(0):
        for scripted in (torch.jit.trace(model, x, check_trace=False), torch.jit.script(model)):
            saved = io.BytesIO()
            torch.jit.save(scripted, saved)
            assert_close(torch.jit.load(io.BytesIO(saved.getvalue()))(x), expected, roundings=2)


def test_fx_sees_the_same_graph(device, x):
    model = mlp(device)
    code = torch.fx.symbolic_trace(model).code
    patch(model)
    traced = torch.fx.symbolic_trace(model)
    with expect_products(2):
        traced(x)
    assert traced.code == code


def test_per_sample_gradients(models, x):
    def gradients(model):
        def loss(parameters, sample):
            return torch.func.functional_call(model, parameters, sample).square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)

    torch.testing.assert_close(gradients(models[1]), gradients(models[0]), rtol=0, atol=0)


def test_fake_tensors(models, x):
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), expect_products(0):
        assert [each.shape for each in run(models[1], x)][:3] == [x.shape, x.shape, (N, K)]


class Negated(nn.Module):
    def forward(self, weight):
        return -weight


def test_a_layer_may_be_parametrized_after_patching(device, x):
    layer = nn.Linear(K, N, bias=False).to(x)
    patch(layer)
    expected = layer(x)
    nn.utils.parametrize.register_parametrization(layer, "weight", Negated())
    other = copy.deepcopy(layer)
    nn.init.zeros_(layer.parametrizations.weight.original)
    with expect_products(2):
        assert torch.equal(other(x), -expected) and not layer(x).any()


def test_a_layer_may_get_another_class_after_patching(device, x):
    class Silent(nn.Linear):
        def forward(self, x):
            return 0 * x

    layer = mlp(device)[0]
    patch(layer)
    layer.__class__ = Silent
    assert torch.equal(layer(x), 0 * x)


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), None],
    ids=["copy", "deepcopy", "pickle", "replica"],
)
def test_a_duplicate_uses_its_own_weights(device, x, duplicate):
    layer = mlp(device)[0]
    patch(layer)
    other = duplicate(layer) if duplicate else layer._replicate_for_data_parallel()
    other._parameters = {}  # This is how DataParallel gives a replica its weights.
    other.weight, other.bias = -layer.weight, -layer.bias
    expected = -layer(x)
    del layer
    with expect_products(1):
        assert type(other) is nn.Linear and torch.equal(other(x), expected)


def test_a_pickle_from_the_first_release_loads(models, x):
    old = copy.deepcopy(models[0])
    for layer in old[0], old[2]:
        layer.__class__ = getattr(layers, type(layer).__name__)
    with expect_products(1):
        layers.Linear(K, N, device=x.device, dtype=x.dtype)(x)
    loaded = pickle.loads(pickle.dumps(old))
    assert list(map(type, loaded)) == list(map(type, models[0]))
    with expect_products(4):
        assert torch.equal(loaded(x), models[1](x))


def test_a_deleted_model_is_freed_at_once(device, x):
    model = mlp(device)
    patch(model)
    alive, forward = weakref.ref(model[0].weight), model[0].forward
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()
    with pytest.raises(gemmgen.UsageError, match="patched layer that is gone"):
        forward(x)


def test_unpatch_reaches_a_forward_that_was_wrapped(device, x):
    layer = mlp(device)[0]
    patch(layer)
    layer.forward = wrapper = functools.partial(layer.forward)
    assert patch(layer).routed == ("",)
    with expect_products(1):
        layer(x)
        unpatch(layer)
        layer(x)
    assert layer.forward is wrapper


def test_a_copy_of_a_wrapped_forward_uses_the_copy(device, x):
    layer = mlp(device)[0]
    patch(layer)
    layer.forward = functools.partial(layer.forward)
    expected, copies = layer(x), (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)))
    nn.init.zeros_(layer.weight)
    with expect_products(2):
        assert all(torch.equal(other(x), expected) for other in copies)


@pytest.mark.parametrize("patched_first", [False, True])
def test_peft(device, x, patched_first):
    peft, model = pytest.importorskip("peft"), mlp(device)
    if patched_first:
        patch(model)
    config = peft.LoraConfig(r=8, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    if not patched_first:
        assert patch(model).share == 1
    with expect_products(2 if patched_first else 4):
        found = model(x)
    with expect_products(2):
        assert_close(model.merge_and_unload()(x), found, roundings=6)
