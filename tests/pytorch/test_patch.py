"""These tests cover `patch`, `unpatch` and the report."""

import copy
import pickle
from dataclasses import replace

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gemmgen
from gemmgen.runtime import driver
from gemmgen.torch import patch, support, unpatch
from tests.pytorch.checking import K, M, N, assert_close, expect_products, mlp, operands, run, with_gradients

pytestmark = pytest.mark.filterwarnings("error:.*gemmgen")


def check_patched(model, x, layers):
    expected = run(model, x)
    report = patch(model)
    with expect_products(3 * layers):
        assert_close(run(model, x), expected, roundings=4)
    return report


def test_parameters_and_state_stay(device):
    model = mlp(device)
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    report = check_patched(model, operands(device, grad=True)[0], 2)
    assert (report.routed, report.left, report.others, report.share) == (("0", "2"), {}, {}, 1)
    assert str(report) == "gemmgen runs 2 of 2 linear layers, which hold 100% of the weights"
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert isinstance(model[0], nn.Linear) and repr(model) == repr(mlp(device))

    classes = list(map(type, model))
    assert patch(model) == report and list(map(type, model)) == classes


def test_conv1d_and_copies(device):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    model, x = mlp(device, conv1d(K, N)), operands(device, grad=True)[0]
    assert check_patched(model, x, 2).routed == ("0", "2") == patch(model).routed
    assert isinstance(model[2], conv1d)
    expected, copies = model(x), (copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    nn.init.zeros_(model[2].weight)
    for other in copies:
        with expect_products(2):
            assert torch.equal(other(x), expected)
    with expect_products(0):
        assert model.to("meta")(x.to("meta")).shape == expected.shape


def test_tied_weights(device):
    model = mlp(device).extend(mlp(device))
    model[3].weight, model[5] = model[0].weight, model[2]
    assert check_patched(model, operands(device, grad=True)[0], 4).routed == ("0", "2", "3")
    assert model[3].weight is model[0].weight


def test_hooks_still_run(device):
    model = mlp(device)
    model[0].register_forward_pre_hook(lambda layer, inputs: 2 * inputs[0])
    model[2].register_forward_hook(lambda layer, inputs, output: -output)
    model[2].register_full_backward_hook(lambda layer, inputs, outputs: (3 * inputs[0],))
    check_patched(model, operands(device, grad=True)[0], 2)


def test_checkpointing(device):
    model, x = mlp(device), operands(device, grad=True)[0]
    patch(model)
    found = with_gradients(lambda x, *_: checkpoint(model, x, use_reentrant=False), [x, *model.parameters()])
    assert_close(found, run(model, x), roundings=0)


def test_a_model_may_be_moved_after_patching(device):
    model = mlp("meta")
    assert patch(model).left == dict.fromkeys("02", "it is on meta, not on an NVIDIA GPU")
    model.load_state_dict(mlp(device).state_dict(), assign=True)
    x = operands(device)[0]
    with expect_products(2):
        assert_close(model(x), mlp(device)(x), roundings=4)


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Wrapped(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_the_report_says_what_is_left_and_why(device):
    layers = {name: nn.Linear(K, K) for name in ("plain", "normed", "replaced", "wrapped", "fp8")}
    layers |= {"scaled": Scaled(K, K), "attention": nn.MultiheadAttention(K, 2)}
    model = nn.ModuleDict(layers).to(device, torch.bfloat16)
    nn.utils.parametrizations.weight_norm(model.normed)
    model.replaced.forward = torch.neg
    model.wrapped.weight = nn.Parameter(model.wrapped.weight.detach().as_subclass(Wrapped))
    model.fp8.to(torch.float8_e4m3fn)
    model["quantized"] = torch.ao.nn.quantized.dynamic.Linear(K, K)
    x, runnable = operands(device)[0], ("normed", "replaced", "wrapped", "scaled")
    expected = [model[name](x) for name in runnable]

    report = patch(model)
    reasons = {
        "normed": "parametrized",
        "replaced": "forward method has been replaced",
        "wrapped": "weight is not a plain dense tensor (Wrapped",
        "fp8": "it is torch.float8_e4m3fn",
        "scaled": "Scaled, which may compute something else",
        "attention.out_proj": "without calling it",
        "quantized": "quantized.dynamic",
    }
    assert report.routed == ("plain",) and report.left.keys() == reasons.keys()
    assert report.sizes["quantized"] == K * K and list(report.others) == ["attention.in_proj_weight"]
    for name, reason in reasons.items():
        assert reason in report.left[name] and f"PyTorch runs {name}: {report.left[name]}" in str(report)
    with expect_products(0):
        assert_close([model[name](x) for name in runnable], expected, roundings=0)


def test_a_gpu_without_kernels_is_left_to_pytorch(device, monkeypatch):
    old = replace(driver.device_info(0), name="Tesla K80", capability=(3, 7))
    monkeypatch.setattr(driver, "device_info", lambda device: old)
    monkeypatch.setattr(support, "_objection", support._objection.__wrapped__)
    model = nn.Sequential(*(nn.Linear(K, K, device=device) for _ in range(5)))
    assert "PyTorch runs 0, 1, 2 and 2 more: the Tesla K80 is sm_37" in str(patch(model))
    with expect_products(0):
        model(torch.ones(K, device=device))


def test_the_report_names_the_experts(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": K, "moe_intermediate_size": N, "num_experts": 64, "vocab_size": 100}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": K // 2}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=2, **sizes, **heads)
    model = transformers.Qwen3MoeForCausalLM(config).to(device)
    if not hasattr(model.model.layers[0].mlp.experts, "gate_up_proj"):
        pytest.skip("this version of transformers makes each expert of linear layers")
    report, routed = patch(model, skip="*.experts"), 8 * K * K + 100 * K
    assert report.share == routed / (routed + 100 * K + 2 * 64 * K + 2 * 64 * 3 * N * K)
    first, second, *_ = str(report).splitlines()
    assert (
        first
        == "gemmgen runs 9 of 9 linear layers and 0 of 2 layers of experts, which hold 1.9% of the weights"
    )
    assert "model.layers.0.mlp.experts, " in second and second.endswith("(96.9%)")
    assert {"model.embed_tokens.weight", "model.layers.1.mlp.gate.weight"} < report.others.keys()
    assert "2 of 2 layers of experts, which hold 98.8% of the weights" in str(patch(model))


def test_the_report_counts_a_tied_weight_once(device):
    model = nn.Sequential(nn.Embedding(N, K), nn.Linear(K, N), nn.Linear(N, K), nn.LazyLinear(K)).to(device)
    model[1].weight = model[0].weight
    report = patch(model, skip="2")
    assert (report.share, report.others) == (0.5, {})
    assert patch(nn.Tanh()).share == 0


@pytest.mark.parametrize(
    ("skip", "routed"),
    [
        ("head", ("blocks.0.0", "blocks.0.2", "blocks.1.0")),
        (["*.0", "head"], ()),
        (("al?as",), ("blocks.0.0", "blocks.1.0", "head")),
        ({"blocks.0"}, ("blocks.1.0", "head")),
    ],
)
def test_skip(device, skip, routed):
    model = nn.ModuleDict({"blocks": nn.Sequential(mlp(device), mlp(device))})
    model["head"] = model.blocks[1].pop(2)
    model["alias"] = model.blocks[0][2]
    patch(model)
    report = patch(model, skip=skip)
    assert report.routed == routed and all("matches skip=" in reason for reason in report.left.values())
    for name in (*report.routed, *report.left):
        layer = model.get_submodule(name)
        with expect_products(int(name in routed)):
            layer(layer.weight.new_ones(2, M // 2, layer.in_features))


def test_bad_patterns(device):
    model = mlp(device)
    for skip in (["0", model[0]], 0, None, b"0"):
        with pytest.raises(gemmgen.UsageError, match="skip takes patterns of layer names"):
            patch(model, skip=skip)
    assert "forward" not in vars(model[2])
    with pytest.warns(UserWarning, match="skip='head' matches no linear layer"):
        assert patch(model, skip=["head"]).routed == ("0", "2")


def test_unpatch(device):
    model, x = mlp(device), operands(device, grad=True)[0]
    expected, attributes = run(model, x), [list(vars(layer)) for layer in model]
    patch(model)
    other = copy.deepcopy(model)
    unpatch(model)
    unpatch(model)
    assert [list(vars(layer)) for layer in model] == attributes and b"gemmgen" not in pickle.dumps(model)
    with expect_products(0):
        assert_close(run(model, x), expected, roundings=0)
    with expect_products(2):
        other(x)


def test_frozen_layers_and_strided_inputs(device):
    model, x = mlp(device).requires_grad_(False), operands(device, grad=True)[0].transpose(0, 1)
    expected = run(model, x)
    patch(model)
    with expect_products(4):
        assert_close(run(model, x), expected, roundings=4)
    with torch.inference_mode(), expect_products(2):
        assert_close(model(x), expected[0], roundings=4)


def test_a_layers_odd_gradient_is_aligned_once(device):
    layer, x = nn.Linear(K, N - 1).to(device, torch.bfloat16), operands(device, grad=True)[0]
    expected = run(layer, x)
    patch(layer)
    with expect_products(3) as calls:
        assert_close(run(layer, x), expected, roundings=2)
    (rows, _), (columns, _) = calls[1:]
    assert rows.stride(0) % 8 == 0 and rows.data_ptr() == columns.data_ptr()


@pytest.mark.parametrize("switch", [torch.backends.cuda.matmul, torch.backends], ids=["matmul", "all"])
@pytest.mark.parametrize("grad", [True, False], ids=["training", "inference"])
def test_nvidias_override_of_tf32(device, switch, grad, monkeypatch):
    layer, x = nn.Linear(K, N, bias=False, device=device), torch.full((M, K), 2049.0, device=device)
    nn.init.eye_(layer.weight)
    patch(layer)
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    torch.backends.cuda.matmul.fp32_precision = "none"
    switch.fp32_precision = "tf32"
    try:
        with expect_products(4), torch.set_grad_enabled(grad):
            assert {layer(x)[0, 0].item() for _ in range(2)} <= {2048, 2050}
            monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
            assert {layer(x)[0, 0].item() for _ in range(2)} == {2049}
    finally:
        switch.fp32_precision = "none"


@pytest.mark.parametrize("function", [patch, unpatch])
def test_patch_takes_only_modules(function):
    with pytest.raises(gemmgen.UsageError, match=r"takes a torch\.nn\.Module, not a dict"):
        function({})
