"""These tests run transformers' mixtures of experts, patched and with `experts_implementation`."""

import copy
import functools
import importlib.util
import inspect
import pickle
import sys
from unittest import mock

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers.integrations.moe")

import torch
import transformers

from gemmgen.torch import patch, unpatch
from gemmgen.torch.moe import passes
from gemmgen.torch.moe.importing import when_imported
from tests.pytorch.checking import assert_close, expect_products, with_gradients
from tests.pytorch.test_experts import EXPERTS, HIDDEN, INNER, TOKENS, TOP_K, layer, slow

VOCABULARY = 50
_SHARED = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCABULARY}
_SHARED |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
_SHARED |= {"num_experts_per_tok": TOP_K, "initializer_range": 0.2, "eos_token_id": None, "pad_token_id": 0}
_LATENT = dict.fromkeys(
    ("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8
)
MODELS = {
    "qwen3_moe": {"moe_intermediate_size": INNER, "num_experts": EXPERTS, "head_dim": 16},
    "mixtral": {"num_local_experts": EXPERTS},
    "deepseek_v3": {"moe_intermediate_size": INNER, "n_routed_experts": EXPERTS, "first_k_dense_replace": 0}
    | {"n_group": 1, "topk_group": 1, **_LATENT},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 16},
}
NAME = "model.layers.0.mlp.experts"


def make(device, kind="qwen3_moe", implementation="eager"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SHARED | MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation, attn_implementation="eager", dtype=torch.bfloat16
    )
    for name, bias in model.get_submodule(NAME).named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(bias)
    return model.to(device)


def text(device):
    return torch.randint(1, VOCABULARY, (2, TOKENS // 2), generator=torch.Generator().manual_seed(0)).to(
        device
    )


def train(model, device):
    """Return the logits and the parameters' gradients. With one layer, no rounding changes the routing."""
    return with_gradients(lambda *_: model(text(device), use_cache=False).logits, list(model.parameters()))


def generate(model, device):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.eval().generate(text(device), max_new_tokens=3, **options)


def run_module(module, device):
    (x, _, _, weights, _, _), index = layer(device)
    return module(x, index, weights)


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_trains_and_generates_as_with_eager_experts(device, kind):
    eager, chosen, patched = make(device, kind), make(device, kind, "gemmgen"), make(device, kind)
    # The other layers' kernels would only take time to build.
    linear = [name for name, module in patched.named_modules() if isinstance(module, torch.nn.Linear)]
    assert patch(patched, skip=linear).routed == (NAME,)
    expected, written = train(eager, device), generate(eager, device)
    for model in (chosen, patched):
        with expect_products(9 if kind == "gpt_oss" else 6):
            assert_close(train(model, device), expected, roundings=10)
        with expect_products(3 * 2):
            found = generate(model, device)
        assert torch.equal(found.sequences, written.sequences)
        assert_close(found.logits, written.logits, roundings=6)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("is_patched", [True, False], ids=["patched", "chosen"])
def test_compiling_breaks_no_graph(device, backend, kind, is_patched):
    module = make(device, kind, "eager" if is_patched else "gemmgen").get_submodule(NAME)
    if is_patched:
        patch(module)
    compiled = torch.compile(module, backend=backend, fullgraph=True)
    with expect_products(2 * 2, keep=False):
        assert torch.equal(run_module(compiled, device), run_module(module, device))


def test_experts_train_under_gemmgens_backend(device, backend, launches):
    module, ((x, _, _, weights, _, _), index) = make(device).get_submodule(NAME), layer(device)
    patch(module)
    found, expected = (
        with_gradients(lambda *_, run=run: run(x, index, weights), [x, weights, *module.parameters()])
        for run in (torch.compile(module, backend="gemmgen", fullgraph=True), module)
    )
    assert_close(found, expected, roundings=0)


@slow
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("is_patched", [True, False], ids=["patched", "chosen"])
def test_a_model_trains_and_generates_under_gemmgens_backend(device, launches, kind, is_patched):
    """In fp32, the fused epilogues' roundings change no token's experts."""
    eager, model = (
        make(device, kind, each).float() for each in ("eager", "eager" if is_patched else "gemmgen")
    )
    if is_patched:
        patch(model)
    model.forward = torch.compile(model.forward, backend="gemmgen", fullgraph=True)
    with mock.patch.object(passes, "sort", wraps=passes.sort) as sort:
        assert_close(train(model, device), train(eager, device), roundings=0.01)
        found, written = generate(model, device), generate(eager, device)
    assert torch.equal(found.sequences, written.sequences)
    assert_close(found.logits, written.logits, roundings=0.01)
    assert sort.call_count == 1 + 3 and len(launches)


def test_the_report_skip_and_unpatch(device):
    model = make(device)
    module = model.get_submodule(NAME)
    expected, attributes = run_module(module, device), list(vars(module))
    report = patch(model)
    assert NAME in report.routed and report.experts == (NAME,)
    assert report.sizes[NAME] == EXPERTS * 3 * HIDDEN * INNER
    assert report.others.keys() == {"model.embed_tokens.weight", "model.layers.0.mlp.gate.weight"}
    assert str(report).startswith("gemmgen runs 5 of 5 linear layers and 1 of 1 layers of experts, which")
    for other in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        with expect_products(2):
            assert_close(run_module(other, device), expected, roundings=4)

    (x, _, _, weights, _, _), index = layer(device)
    with expect_products(2):
        assert_close(module(x, top_k_weights=weights, top_k_index=index), expected, roundings=4)
    with pytest.raises(TypeError, match="top_k_weights"):
        module(x, index)

    report = patch(model, skip="*.experts")
    assert report.left == {NAME: "it matches skip='*.experts'"} and "0 of 1 layers of experts" in str(report)
    patch(model)
    unpatch(model)
    with expect_products(0):
        assert list(vars(module)) == attributes and torch.equal(run_module(module, device), expected)


def test_under_autocast_the_result_has_the_inputs_type(device):
    module, ((x, _, _, weights, _, _), index) = make(device).get_submodule(NAME).float(), layer(device)
    expected = module(x.float(), index, weights)
    patch(module)
    with torch.autocast(device, torch.bfloat16), expect_products(2):
        found = module(x.float(), index, weights)
    assert found.dtype is torch.float32
    assert_close(found, expected, roundings=4)


@pytest.mark.parametrize(
    ("kind", "name", "value"), [("qwen3_moe", "act_fn", torch.nn.Mish()), ("gpt_oss", "limit", 1.0)]
)
def test_other_experts_are_left_to_transformers(device, kind, name, value):
    model, chosen = (make(device, kind, each) for each in ("eager", "gemmgen"))
    for each in (model, chosen):
        setattr(each.get_submodule(NAME), name, value)
    reason = f"{type(model.get_submodule(NAME)).__name__} has an activation or a gate that gemmgen lacks"
    expected = run_module(model.get_submodule(NAME), device)
    assert patch(model).left == {NAME: reason}
    with expect_products(0):
        assert torch.equal(run_module(model.get_submodule(NAME), device), expected)
        with pytest.warns(UserWarning, match=f"to transformers' grouped_mm, since {reason}"):
            assert_close(run_module(chosen.get_submodule(NAME), device), expected, roundings=4)


def test_each_call_looks_at_the_activation_and_the_gate(device):
    module = make(device).get_submodule(NAME)
    patch(module)
    expected = run_module(module, device)
    del module.act_fn
    module.act_fn = torch.nn.functional.silu
    with expect_products(2):
        assert torch.equal(run_module(module, device), expected)
    module._apply_gate = functools.partial(torch.narrow, dim=-1, start=0, length=INNER)
    with expect_products(0):
        run_module(module, device)
    assert "a gate that gemmgen lacks" in patch(module).left[""]


def test_a_module_is_watched_until_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "imported_later.py").write_text("value = 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    values = []
    when_imported("imported_later", lambda module: values.append(module.value))
    assert importlib.util.find_spec("imported_later") and not values
    module = importlib.import_module("imported_later")
    when_imported("imported_later", lambda module: values.append(-module.value))
    del sys.modules["imported_later"]
    assert values == [3, -3] and inspect.getsource(module) == "value = 3\n"
