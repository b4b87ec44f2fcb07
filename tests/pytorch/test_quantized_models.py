"""transformers' models, loaded from quantized checkpoints and quantized by `patch`."""

import json

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers.integrations.moe")

import torch
import transformers
from safetensors.torch import load_file, save_file

from gemmgen import UsageError
from gemmgen.quantized.files import TensorFiles
from gemmgen.quantized.rounding import round_to_nearest
from gemmgen.torch import from_pretrained, patch
from tests.pytorch.test_backend import slow_on_a_cpu
from tests.pytorch.test_quantized_layers import assert_near, twin_of
from tests.quantized.helpers import SAMPLE_NAMES, SAMPLES, Q

SIZES = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 50, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "eos_token_id": None, "pad_token_id": 0}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 3, "initializer_range": 0.1}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"all": {"targets": ["Linear"], "weights": INT4}},
}
TEXT = torch.tensor([[3, 14, 15, 9, 26]])


def make(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def write(folder, tensors, quantization):
    """Replace the tensors of a saved model."""
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def saved(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def nibbles(codes):
    return codes[..., ::2] | codes[..., 1::2] << 4


def compress(name, weight):
    plain, layer = round_to_nearest(weight, "int4", group_size=32), name.removesuffix(".weight")
    parts = {
        "packed": nibbles(plain.codes).view(torch.int32),
        "scale": plain.scales,
        "shape": torch.tensor(weight.shape),
    }
    return {f"{layer}.weight_{part}": tensor for part, tensor in parts.items()}, plain.dequantize("bf16")


def as_gpt_oss(name, weight):
    plain = round_to_nearest(weight.mT, "mxfp4")
    blocks = nibbles(plain.codes).unflatten(-1, (-1, 16))
    return {f"{name}_blocks": blocks, f"{name}_scales": plain.scales}, plain.dequantize("bf16").mT


def checkpoint_and_twin(kind, folder, **options):
    tensors, stored = saved(make(kind, **options), folder / "twin"), {}
    for name, weight in tensors.items():
        if kind == "gpt_oss" and name.endswith("_proj"):
            parts, tensors[name] = as_gpt_oss(name, weight)
        elif kind != "gpt_oss" and "layers" in name and weight.ndim == 2:  # routers too
            parts, tensors[name] = compress(name, weight)
        else:
            parts = {name: weight}
        stored |= parts
    twin = transformers.AutoModelForCausalLM.from_pretrained(write(folder / "twin", tensors, None))
    return write(
        folder / "twin", stored, {"quant_method": "mxfp4"} if kind == "gpt_oss" else COMPRESSED
    ), twin


@pytest.mark.parametrize("name", [name for name in SAMPLE_NAMES if name != "gpt_oss"])
def test_each_writer_s_layer_loads(name, tmp_path):
    """This needs no kernel, since an fp32 layer decodes its weight."""
    expected = torch.tensor(TensorFiles(SAMPLES / name / "expected")[Q].astype(np.float32))
    n, k = expected.shape
    options = {"num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": k, "head_dim": n}
    tensors = saved(make("llama", **options | {"head_dim": n + n % 2}), tmp_path)
    del tensors[f"{Q}.weight"]
    for file in (SAMPLES / name).glob("*.safetensors"):
        tensors |= {key: tensor for key, tensor in load_file(file).items() if key.startswith(Q)}
    write(tmp_path, tensors, json.loads((SAMPLES / name / "config.json").read_text())["quantization_config"])
    if n % 2:  # which no attention can have
        with pytest.raises(
            UsageError, match=rf"q_proj.weight has the shape \[{n}, {k}\], but .* \[{n + 1}, {k}\]"
        ):
            from_pretrained(tmp_path, device_map="cpu")
        return
    layer = from_pretrained(tmp_path, dtype=torch.float32, device_map="cpu").get_submodule(Q)
    assert layer.weight.dtype is torch.int8
    assert_near(layer(torch.eye(k)).T, expected, 0.004)


@pytest.mark.parametrize("kind", ["llama", "mixtral", "qwen3_moe", "gpt_oss"])
def test_a_checkpoint_generates_as_its_twin_does(device, kind, tmp_path):
    slow_on_a_cpu(device)
    options = {} if kind == "llama" else EXPERTS | {"num_experts": 3, "moe_intermediate_size": 32}
    folder, twin = checkpoint_and_twin(kind, tmp_path, **options)
    model = from_pretrained(folder, device_map=device, attn_implementation="eager")
    assert type(model) is type(twin) and len(patch(model).quantized) == {"llama": 7, "gpt_oss": 1}.get(
        kind, 5
    )
    assert not any(each.isnan().any() for each in model.parameters())
    options = {
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
        "max_new_tokens": 2,
    }
    found, expected = model.generate(TEXT.to(device), **options), twin.generate(TEXT, **options)
    assert_near(found.logits[0].cpu(), expected.logits[0], 0.03)
    assert found.sequences.shape == (1, 7)


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        ("model.norm.weight", r"has no tensor for model\.norm\.weight"),
        (f"{Q}.weight_scale", "the tensor weight_scale is missing"),
        (".experts.1.w3.", "no quantized up_proj for expert 1"),
    ],
)
def test_a_missing_tensor_is_refused(dropped, message, tmp_path):
    folder, _ = checkpoint_and_twin("mixtral", tmp_path, **EXPERTS)
    tensors = {
        name: x.clone() for name, x in load_file(folder / "model.safetensors").items() if dropped not in name
    }
    with pytest.raises(UsageError, match=message):
        from_pretrained(write(folder, tensors, COMPRESSED), device_map="cpu")


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "gpt_oss"])
def test_patch_quantizes_conv1d_and_experts(kind, device):
    slow_on_a_cpu(device)
    options = {} if kind == "gpt2" else EXPERTS
    model, twin, text = make(kind, **options).to(device), make(kind, **options).to(device), TEXT.to(device)
    report = patch(model, weights="int8", group_size=32, loss=True)
    assert len(report.quantized) == (4 if kind == "gpt2" else 5) and [*report.unquantized] == ["lm_head"]
    for layer in twin.modules():
        layer.is_transposed = getattr(layer, "is_transposed", type(layer).__name__ == "Conv1D")
    assert_near(model.float()(text).logits, twin_of(model, twin).float()(text).logits, 0.02)
