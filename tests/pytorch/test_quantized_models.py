"""transformers' models, loaded from quantized checkpoints and quantized by `patch`."""

import json
import zlib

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
from tests.pytorch.test_block_layers import in_blocks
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


def reordered(name, weight):
    """Every layer has an order of its own, but a gate's halves share theirs, as they do their inputs."""
    seed = zlib.crc32(name.replace("w3", "w1").encode())
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))
    groups = order.argsort() // 32
    order = groups.argsort(stable=True)
    plain, (parts, _) = round_to_nearest(weight[:, order], "int4", group_size=32), compress(name, weight)
    parts[f"{name}_packed"] = nibbles(plain.codes[:, order.argsort()]).view(torch.int32)
    parts |= {f"{name}_scale": plain.scales, f"{name}_g_idx": groups.int()}
    return parts, plain.dequantize("bf16")[:, order.argsort()]


def as_blocks(name, weight):
    codes, scales, values = in_blocks(weight)
    return {name: codes, f"{name}_scale_inv": scales}, values.bfloat16()


MOE = EXPERTS | {"num_experts": 3, "moe_intermediate_size": 32}
WIDE = {"hidden_size": 256, "moe_intermediate_size": 128, "initializer_range": 0.03}
# Each has a kind of model, its sizes, what quantizes a weight, the config, and the count of quantized layers.
CHECKPOINTS = {
    "llama": ("llama", {}, compress, COMPRESSED, 7),
    "mixtral": ("mixtral", MOE, compress, COMPRESSED, 5),
    "qwen3_moe": ("qwen3_moe", MOE, compress, COMPRESSED, 5),
    "gpt_oss": ("gpt_oss", MOE, as_gpt_oss, {"quant_method": "mxfp4"}, 1),
    "activation_order": ("mixtral", MOE | {"intermediate_size": 64}, reordered, COMPRESSED, 5),
    "block_fp8": (
        "qwen3_moe",
        MOE | WIDE,
        as_blocks,
        {"quant_method": "fp8", "weight_block_size": [128] * 2},
        5,
    ),
}


def checkpoint_and_twin(case, folder):
    kind, options, quantize, config, _ = CHECKPOINTS[case]
    tensors, stored = saved(make(kind, **options), folder), {}
    for name, weight in tensors.items():
        parts = {name: weight}
        if (
            name.endswith("_proj") if kind == "gpt_oss" else "layers" in name and weight.ndim == 2
        ):  # routers too
            parts, tensors[name] = quantize(name, weight)
        stored |= parts
    twin = transformers.AutoModelForCausalLM.from_pretrained(write(folder, tensors, None))
    return write(folder, stored, config), twin


def change(folder, function):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    return write(folder, function(tensors), COMPRESSED)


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


@pytest.mark.parametrize("case", CHECKPOINTS)
def test_a_checkpoint_generates_as_its_twin_does(device, case, tmp_path):
    if case != "llama":
        slow_on_a_cpu(device)
    folder, twin = checkpoint_and_twin(case, tmp_path)
    model = from_pretrained(folder, device_map=device, attn_implementation="eager")
    assert type(model) is type(twin) and model.config._attn_implementation == "eager"
    assert len(patch(model).quantized) == CHECKPOINTS[case][-1]
    assert not any(each.isnan().any() for each in model.parameters())
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found = model.generate(TEXT.to(device), max_new_tokens=2, **options)
    expected = twin.generate(TEXT, max_new_tokens=1, **options)
    assert_near(found.logits[0].cpu(), expected.logits[0], 0.12 if case == "block_fp8" else 0.03)
    assert found.sequences.shape == (1, 7)


def logits(model):
    """In fp64 no kernel runs, so these tests are quick and close."""
    model.set_experts_implementation("eager")
    return model.double()(TEXT).logits


@pytest.mark.parametrize("case", ["gpt_oss", "activation_order", "block_fp8"])
def test_a_loaded_model_is_saved_in_shards_and_loaded_again(case, tmp_path):
    folder, twin = checkpoint_and_twin(case, tmp_path / "given")
    model = from_pretrained(folder, device_map="cpu")
    model.save_pretrained(tmp_path / "own", max_shard_size="10KB")
    assert (tmp_path / "own/model.safetensors.index.json").exists()
    again = from_pretrained(tmp_path / "own", device_map="cpu")
    again.load_state_dict(model.state_dict())
    assert str(again) == str(model) and ("in blocks" in str(model.model.layers[0].mlp)) == (
        case == "block_fp8"
    )
    assert torch.equal(logits(again), logits(model))
    assert_near(logits(model), logits(twin), 0.01)


def test_a_layer_that_the_model_does_not_use_is_dropped(tmp_path):
    folder, twin = checkpoint_and_twin("llama", tmp_path)
    change(folder, lambda tensors: tensors | compress("mtp.fc.weight", torch.ones(4, 32))[0])
    assert_near(logits(from_pretrained(folder, device_map="cpu")), logits(twin))


def test_what_from_pretrained_refuses(tmp_path):
    make("llama").save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="not a quantized checkpoint"):
        from_pretrained(tmp_path)
    folder, _ = checkpoint_and_twin("activation_order", tmp_path)
    for message, options in {
        "does not take quantization_config": {"quantization_config": COMPRESSED},
        "must name one device": {"device_map": {"model": 0, "lm_head": 1}},
        "floating-point type": {"dtype": torch.int8},
        "names no architecture": {"architectures": None},
        "names 'LLaMA', which transformers does not have": {"architectures": ["LLaMA"]},
    }.items():
        with pytest.raises(UsageError, match=message):
            from_pretrained(folder, **options)
    change(
        folder,
        lambda tensors: {k: x.flip(0) if k.endswith("w3.weight_g_idx") else x for k, x in tensors.items()},
    )
    with pytest.raises(UsageError, match="differ in activation order"):
        from_pretrained(folder, device_map="cpu")


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        ("model.norm.weight", r"has no tensor for model\.norm\.weight"),
        (f"{Q}.weight_scale", "the tensor weight_scale is missing"),
        (".experts.1.w3.", "no quantized up_proj for expert 1"),
    ],
)
def test_a_missing_tensor_is_refused(dropped, message, tmp_path):
    folder, _ = checkpoint_and_twin("mixtral", tmp_path)
    change(folder, lambda tensors: {name: x for name, x in tensors.items() if dropped not in name})
    with pytest.raises(UsageError, match=message):
        from_pretrained(folder, device_map="cpu")


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "gpt_oss"])
def test_patch_quantizes_conv1d_and_experts(kind, device, tmp_path):
    slow_on_a_cpu(device)
    options = {} if kind == "gpt2" else EXPERTS
    model, twin, text = make(kind, **options).to(device), make(kind, **options).to(device), TEXT.to(device)
    report = patch(model, weights="int8", group_size=32, loss=True)
    assert len(report.quantized) == (4 if kind == "gpt2" else 5) and [*report.unquantized] == ["lm_head"]
    for layer in twin.modules():
        layer.is_transposed = getattr(layer, "is_transposed", type(layer).__name__ == "Conv1D")
    model.save_pretrained(tmp_path)
    found, again = model.float()(text).logits, from_pretrained(tmp_path, device_map=device)
    assert_near(found, twin_of(model, twin).float()(text).logits, 0.02)
    assert_near(again.float()(text).logits, found, 1e-5)


@pytest.mark.parametrize("case", ["llama", "activation_order"])
def test_lora_trains_on_a_quantized_model(device, case, tmp_path):
    slow_on_a_cpu(device)
    peft = pytest.importorskip("peft")
    folder, twin = checkpoint_and_twin(case, tmp_path / "base")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    text, gradients = TEXT.to(device), []
    for base in (twin, from_pretrained(folder, device_map=device)):
        torch.manual_seed(0)
        (model := peft.get_peft_model(base, config)).train()
        model(own := text.to(base.device), labels=own).loss.backward()
        gradients.append(torch.cat([x.grad.flatten().cpu() for x in model.parameters() if x.requires_grad]))
    assert_near(*gradients, 0.05)
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(from_pretrained(folder, device_map=device), tmp_path / "adapter")
    with torch.no_grad():
        assert_near(again(text).logits, model(text).logits)
