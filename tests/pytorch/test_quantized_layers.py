"""`patch(weights=...)`, and `experts` with packed weights."""

import copy
import pickle

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import gemmgen
from gemmgen import UsageError
from gemmgen.quantized.formats import FORMATS
from gemmgen.torch import experts, patch, unpatch
from gemmgen.torch.quantized.decoding import decode
from gemmgen.torch.quantized.forms import as_weight, form_text
from gemmgen.torch.quantized.modules import QuantizedLinear
from tests.pytorch.test_backend import slow_on_a_cpu


def small_model(device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(200, 52), nn.ReLU(), nn.Linear(52, 24)).to(device, torch.bfloat16)


def twin_of(model, plain):
    """Give the plain model the quantized one's weights."""
    for layer, other in zip(model.modules(), plain.modules(), strict=True):
        for name, form in getattr(layer, "forms", {}).items():
            weight = as_weight(getattr(layer, name).data, form).dequantize("bf16")
            getattr(other, name).data = weight.mT if getattr(other, "is_transposed", False) else weight
    return plain


def assert_near(found, expected, error=0.01):
    assert found.dtype is expected.dtype and found.shape == expected.shape
    assert (found.float() - expected.float()).norm() <= error * expected.float().norm()


@pytest.fixture
def products(monkeypatch, device):
    """List whether each product had a packed weight."""
    from gemmgen.runtime import dispatch, shortcuts

    monkeypatch.setattr(shortcuts, "_table", {})
    seen, run = [], dispatch.run

    def spy(source, a, b, *others):
        seen.extend([b.form.quantization.format] if isinstance(b, gemmgen.PackedWeight) else [])
        return run(source, a, b, *others)

    monkeypatch.setattr(dispatch, "run", spy)
    return seen


def test_a_quantized_model_has_its_twin_s_results_and_gradients(device, products):
    model = small_model(device)
    report = patch(model, weights="int4")
    assert report.quantized == report.routed == ("0", "2") and report.sizes == {"0": 200 * 52, "2": 52 * 24}
    assert "has quantized 2 layers, which hold 100%" in str(report)
    twin, x = twin_of(model, small_model(device)), torch.randn(2, 3, 200, dtype=torch.bfloat16, device=device)
    results = []
    for each in (model, twin):
        y = each(leaf := x.clone().requires_grad_())
        results.append((y, *torch.autograd.grad(y.square().sum(), (leaf, each[0].bias))))
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected)
    with torch.no_grad():
        assert torch.equal(model(x), results[0][0])
        with torch.autocast(device, torch.bfloat16):
            assert torch.equal(model(x.float()), results[0][0])
        assert products[:2] == ["int4"] * 2
        products.clear()
        assert_near(model(-x), twin(-x))
        assert not products  # A shortcut has repeated them.
        assert_near(model.float()(x.float()), twin.float()(x.float()))  # which no kernel takes


@pytest.mark.parametrize("name", ["default", "gemmgen"])
def test_it_compiles_whole(device, backend, launches, name):
    if name == "gemmgen":
        slow_on_a_cpu(device)
    patch(model := small_model(device), weights="int4")
    x = torch.randn(6, 200, dtype=torch.bfloat16, device=device, requires_grad=True)
    compiled = torch.compile(model, backend=backend if name == "default" else name, fullgraph=True)
    found, expected = compiled(x), model(x)
    assert_near(found, expected)
    assert_near(*(torch.autograd.grad(each.sum(), x)[0] for each in (found, expected)))
    assert bool(launches) == (name == "gemmgen")  # which takes the products of the backward pass


def test_a_call_without_a_kernel_keeps_no_decoded_weight_for_its_gradient():
    patch(model := small_model("cpu").double(), weights="int4")
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        model[0](x := torch.ones(200, dtype=torch.float64, requires_grad=True)).sum().backward()
    assert sizes == [model[0].weight.nbytes]
    assert_near(x.grad, as_weight(model[0].weight.data, model[0].forms["weight"]).dequantize("fp64").sum(0))


def test_it_is_copied_saved_and_loaded(device):
    models = [small_model(device, seed) for seed in (0, 1, 2)]
    for model, size in zip(models, (128, 128, 256), strict=True):
        patch(model, weights="int4", group_size=size)
    x, address = torch.randn(6, 200, dtype=torch.bfloat16, device=device), models[1][0].weight.data_ptr()
    models[1].load_state_dict(state := models[0].state_dict())
    assert models[1][0].weight.data_ptr() == address
    for other in (
        models[1],
        copy.deepcopy(models[0]),
        pickle.loads(pickle.dumps(models[0])).cpu().to(device),
    ):
        assert torch.equal(other(x), models[0](x))
    with pytest.raises(RuntimeError, match=r"2\.weight: it is 24 x 52 of int4 in groups of 128.* of 256"):
        models[2].load_state_dict(state)  # these bytes have the very same shape
    with pytest.raises(RuntimeError, match=r"0\.weight: the model's is quantized"):
        models[1].load_state_dict(small_model(device).state_dict())
    del state["0.quantized_weight.scales"]
    with pytest.raises(RuntimeError, match=r"0\.weight: the tensor scales is missing"):
        models[1].load_state_dict(state, strict=False)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_s_state_dict_loads_exactly(format):
    layers = [nn.Linear(131, 5), nn.Linear(131, 5)]
    for layer in layers:
        patch(layer, weights=format)
    layers[1].load_state_dict(layers[0].state_dict())
    assert torch.equal(layers[0].weight, layers[1].weight)


def test_a_state_dict_of_version_1_loads():
    """Never change this state dict. Every release must read it."""
    form = b"""{"version": 1, "format": "int4", "shape": [2, 3], "group_size": 128, "block_rows": 1, """
    form += b""""zero_points": true, "input_order": true}"""
    arrays = {
        "form": torch.tensor(list(form), dtype=torch.uint8),
        "codes": torch.tensor([[0x21, 0x03], [0xF0, 0x08]], dtype=torch.uint8),
        "scales": torch.tensor([[1.0], [0.5]]),
        "zero_points": torch.tensor([[0], [8]], dtype=torch.uint8),
        "input_order": torch.tensor([2, 0, 1], dtype=torch.int32),
    }
    state, layer = {f"quantized_weight.{name}": x for name, x in arrays.items()}, nn.Linear(3, 2, bias=False)
    weight = gemmgen.quantize(torch.ones(2, 3), "int4", zero_points=True)
    QuantizedLinear.adopt(layer, weight, torch.arange(3, dtype=torch.int32))
    layer.load_state_dict(state)
    assert layer(torch.eye(3, dtype=torch.float64)).T.tolist() == [[2, 3, 1], [3.5, 0, -4]]
    torch.testing.assert_close(dict(layer.state_dict()), state, rtol=0, atol=0)
    state["quantized_weight.form"][12] += 1
    with pytest.raises(RuntimeError, match="version is 2, but gemmgen reads only 1"):
        layer.load_state_dict(state)


def test_pytorch_s_encoder_calls_its_quantized_layers_in_inference():
    """In fp32 the layers decode their weights, so this builds no kernel."""
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    x, is_padding = torch.randn(2, 3, 32), torch.tensor([[False, False, True], [False] * 3])
    expected = model(x, src_key_padding_mask=is_padding)
    assert len(patch(model, weights="int8").quantized) == 4
    with torch.no_grad():
        assert_near(model(x, src_key_padding_mask=is_padding), expected)


def test_what_is_left_and_what_is_refused(device):
    model = nn.ModuleDict(
        {"words": nn.Embedding(9, 8), "head": nn.Linear(8, 9), "a": nn.Linear(8, 8), "b": nn.Linear(8, 8)}
    )
    model.head.weight = model.words.weight
    for message, options in {
        "not 'int3'": {"weights": "int3"},
        "group_size of 64, not 128": {"weights": "nf4", "group_size": 128},
        r"32, 64, 128 or 256, not 64\.0": {"weights": "int4", "group_size": 64.0},
        "pass a format too": {"group_size": 128},
    }.items():
        with pytest.raises(UsageError, match=message):
            patch(model, **options)
    report = patch(model.to(device), weights="nf4", skip="b")
    assert report.quantized == ("a",) and "tied" in report.unquantized["head"] and [*report.left] == ["b"]
    assert patch(model).quantized == ("a",)
    with pytest.raises(UsageError, match="a is quantized, which cannot be undone"):
        unpatch(model)
    model.b.weight.data[0, 0] = torch.inf
    assert "holds an infinity" in patch(model, weights="nf4").unquantized["b"]
    with pytest.raises(UsageError, match=r"takes 8 features .* has the shape \[2, 9\]"):
        model.a(torch.ones(2, 9, device=device))
    with pytest.raises(UsageError, match=r"floating-point numbers, not torch\.int8"):
        model.a(torch.ones(2, 8, device=device).to(model.a.weight.dtype))
    with pytest.raises(UsageError, match=r"converted to torch\.float32"):
        model.a.type(torch.float32)(torch.ones(2, 8, device=device))


@pytest.mark.parametrize(
    ("format", "options"),
    [("int8", {"zero_points": True, "group_size": 32}), ("nvfp4", {}), ("e4m3", {"group_size": 150})],
)
def test_the_decoding_kernel_is_exact(device, format, options):
    weight = gemmgen.quantize(torch.randn(2, 21, 150, device=device), format, **options)
    assert torch.equal(decode(weight.data, form_text(weight.form), torch.bfloat16), weight.dequantize("bf16"))


@pytest.mark.parametrize(("activation", "packs_down"), [("swiglu", True), ("gpt_oss", False)])
def test_experts(device, products, backend, activation, packs_down):
    slow_on_a_cpu(device)
    torch.manual_seed(0)
    x, gate_up, down, bias = (
        torch.randn(shape, dtype=torch.bfloat16, device=device) / 4
        for shape in ((5, 64), (3, 64, 64), (3, 64, 32), (3, 64))
    )
    weights, index = torch.rand(5, 3, device=device).topk(2)
    first, second = gemmgen.quantize(gate_up, "mxfp4"), gemmgen.quantize(down, "mxfp4")
    twins = first.dequantize("bf16"), second.dequantize("bf16")

    def run(x, gate_up=first, down=second if packs_down else twins[1]):
        return experts(x, gate_up, down, index, weights, activation=activation, down_bias=bias)

    expected = run(x, *twins)
    assert_near(run(x), expected)
    assert products == ["mxfp4"] * (1 + packs_down)
    assert_near(torch.compile(run, backend=backend, fullgraph=True)(x), expected)
    if not packs_down:
        x.requires_grad_()
        assert_near(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (run(x), run(x, *twins))))
    with pytest.raises(UsageError, match="not transposed"):
        run(x, first.mT)
