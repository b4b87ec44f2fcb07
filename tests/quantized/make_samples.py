"""This script writes the checkpoints in samples/, each with its format's own writer. No test runs it.

    python tests/quantized/make_samples.py FOLDER [SAMPLE ...]

A sample is a checkpoint of a few tiny layers. Its folder expected/ holds each layer as the writer itself
dequantizes it, and that file's metadata names the writer's version. samples/README.md lists what to install.
"""

import json
import sys
import tempfile
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch
from huggingface_hub import hf_hub_download, save_torch_state_dict
from safetensors.torch import load_file, save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Q, UP, DOWN = (f"model.layers.0.{name}" for name in ("self_attn.q_proj", "mlp.up_proj", "mlp.down_proj"))


@cache
def pretrained():
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def corner(name, n, k, dtype):
    return pretrained()[f"{name}.weight"][:n, :k].to(dtype).clone()


def linear(name, n, k, dtype):
    layer = torch.nn.Linear(k, n, bias=False, dtype=dtype).requires_grad_(False)
    layer.weight.data = corner(name, n, k, dtype)
    return layer


def under(name, tensors):
    return {f"{name}.{key}": tensor for key, tensor in tensors.items()}


def gptqmodel(layers, **options):
    """Run GPTQ itself, with token embeddings as the calibration data."""
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import QuantizeConfig
    from gptqmodel.quantization.gptq import GPTQ
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module

    options |= {"offload_to_disk": False, "act_group_aware": False}
    config, tensors, expected = QuantizeConfig(**options), {}, {}
    for name, (n, k) in layers.items():
        layer, overrides = linear(name, n, k, torch.float16), config.dynamic_get(name)
        if overrides is False:
            tensors |= under(name, layer.state_dict())
            continue
        own = QuantizeConfig(**(options | {"dynamic": None} | (overrides or {})))
        if not own.sym:
            layer.weight[2] = layer.weight[2].abs() + 0.25  # this gives a zero point of 0
        solver = GPTQ(layer, own)
        solver.quantizer.configure(perchannel=True)
        solver.add_batch(corner("model.embed_tokens", 2048, k, torch.float16)[None], None)
        layer.weight.data, scales, zeros, groups, *_ = solver.quantize()
        packed = TorchLinear(own.bits, own.group_size, own.sym, own.desc_act, k, n)
        packed.pack_original(layer, scales, zeros, groups)
        if is_v1 := config.format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, own)
        tensors |= under(name, {key: tensor.clone() for key, tensor in packed.state_dict().items()})
        if is_v1:
            convert_gptq_v1_to_v2_format_module(packed, own.bits, torch.int32)
        expected[name] = packed.dequantize_weight().T
    settings = config.to_dict()
    del settings["meta"]  # it describes the run
    return "gptqmodel", settings, tensors, expected


def auto_round():
    from auto_round.data_type.int import quant_tensor_sym
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    layer = linear(Q, 32, 64, torch.float16)
    layer.weight.data, scales, zero = quant_tensor_sym(layer.weight, bits=4, group_size=32)
    packed = QuantLinear(4, 32, 64, 32, bias=False)
    packed.pack(layer, scales.reshape(32, -1), zero, device="cpu")
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
    return "auto-round", config, under(Q, packed.state_dict()), {Q: packed(torch.eye(64).half()).T}


def autoawq():
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    config = AwqConfig(q_group_size=64, modules_to_not_convert=["down_proj"])
    layer, quantizer = (
        linear(Q, 32, 192, torch.float16),
        SimpleNamespace(group_size=64, zero_point=True, w_bit=4),
    )
    layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(quantizer, layer.weight)
    packed = WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    tensors = under(Q, packed.state_dict()) | under(DOWN, linear(DOWN, 2, 64, torch.float16).state_dict())
    expected = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 64).T
    return "autoawq", config.to_transformers_dict(), tensors, {Q: expected}


def tree_of(layers):
    root = torch.nn.Module()
    for name, layer in layers.items():
        parent = root
        *path, last = name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        parent.add_module(last, layer)
    return root


def compressed_tensors(presets, shape=(13, 256), **changes):
    """`presets` maps each target to a scheme, and `changes` alters their weights. down_proj is ignored."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    layers = {name: linear(name, *shape, torch.bfloat16) for name in (Q, UP)[: len(presets)]}
    model = tree_of(layers | {DOWN: linear(DOWN, 2, 64, torch.bfloat16)})
    groups = {
        f"group_{i}": preset_name_to_scheme(preset, [target])
        for i, (target, preset) in enumerate(presets.items())
    }
    for scheme in groups.values():
        scheme.weights = scheme.weights.model_copy(update=changes)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=[DOWN]))
    for layer in layers.values():
        settings, overall = layer.quantization_scheme.weights, None
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.data = generate_gparam(layer.weight.min(), layer.weight.max())
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.data.fill_(1)
        in_groups = layer.weight
        if settings.strategy == "block":
            in_groups = (
                in_groups.unflatten(0, (len(layer.weight_scale), -1)).unflatten(2, (-1, 128)).transpose(1, 2)
            )
        in_groups = in_groups.reshape(*layer.weight_scale.shape, -1)
        scales, zeros = calculate_qparams(in_groups.amin(-1), in_groups.amax(-1), settings, overall)
        layer.weight_scale.data.copy_(scales)
        layer.weight_zero_point.data.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    tensors = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    compressor.decompress_model(model)
    return "compressed-tensors", config, tensors, {name: layer.weight.data for name, layer in layers.items()}


def gpt_oss():
    """gpt-oss's writer needs a GPU, so ModelOpt makes the bytes and transformers dequantizes them."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers import Mxfp4Config
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, expected = {}, {}
    for projection, source in {"gate_up_proj": UP, "down_proj": DOWN}.items():
        name = f"model.layers.0.mlp.experts.{projection}"
        packed, scales = MXFP4QTensor.quantize(corner(source, 18, 96, torch.bfloat16), 32)
        blocks, scales = packed._quantized_data.reshape(3, 6, 3, 16), scales.reshape(3, 6, 3)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales, f"{name}_bias": torch.zeros(3, 6)}
        expected[name] = convert_moe_packed_tensors(blocks, scales).mT
    tensors |= under(Q, linear(Q, 2, 64, torch.bfloat16).state_dict())
    config = Mxfp4Config(modules_to_not_convert=["model.layers.*.self_attn", "lm_head"])
    return "transformers", config.to_dict(), tensors, expected


def modelopt():
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, overall = NVFP4QTensor.quantize(corner(Q, 13, 176, torch.bfloat16), 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": overall}
    tensors = under(Q, tensors | {"input_scale": torch.tensor(1.0)})
    tensors |= under(DOWN, linear(DOWN, 2, 64, torch.bfloat16).state_dict())
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["model.layers.0.mlp*"]}
    expected = packed.dequantize(torch.float32, scale=scales, double_scale=overall, block_sizes={-1: 16})
    return (
        "nvidia-modelopt",
        convert_hf_quant_config_format({"quantization": settings}),
        tensors,
        {Q: expected},
    )


def bitsandbytes(shape, double, storage=torch.uint8):
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Linear4bit
    from transformers import BitsAndBytesConfig

    layer = Linear4bit(
        *shape[::-1], False, compress_statistics=double, quant_type="nf4", quant_storage=storage
    )
    layer.weight.data = corner(Q, *shape, torch.float16)
    layer = layer.to("cpu")  # moving it quantizes it
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=double,
        bnb_4bit_quant_storage=storage,
        llm_int8_skip_modules=["down_proj"],
    )
    tensors = under(Q, layer.state_dict()) | under(DOWN, linear(DOWN, 2, 64, torch.float16).state_dict())
    expected = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return "bitsandbytes", config.to_dict(), tensors, {Q: expected}


def block_fp8(scale_fmt):
    """The blocks have 4 rows, as a few of the usual 128 would outweigh all the other samples."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(4, 128), scale_fmt=scale_fmt)
    quantizer, experts = SimpleNamespace(quantization_config=config), "model.layers.0.mlp.experts.down_proj"
    weights = {
        f"{Q}.weight": corner(Q, 8, 256, torch.bfloat16),
        experts: corner(DOWN, 8, 256, torch.bfloat16).reshape(2, 4, 256),
    }
    tensors = Fp8Quantize(quantizer).convert(weights)
    expected = {
        key.removesuffix(".weight"): Fp8Dequantize(quantizer)._dequantize_one(
            tensors[key], tensors[f"{key}_scale_inv"], torch.bfloat16
        )
        for key in weights
    }
    return "transformers", config.to_dict(), tensors, expected


ASYMMETRIC = {"bits": 4, "group_size": 64, "sym": False, "desc_act": False}
OVERRIDES = {r"-:.*\.down_proj": {}, r"+:.*\.mlp\.": {"bits": 8, "group_size": -1, "sym": False}}
SAMPLES = {
    "gptq_v1": partial(gptqmodel, {Q: (32, 160)}, **ASYMMETRIC, format="gptq"),
    "gptq_v2": partial(gptqmodel, {Q: (32, 160)}, **ASYMMETRIC, format="gptq_v2"),
    "gptq_activation_order": partial(gptqmodel, {Q: (32, 160)}, **ASYMMETRIC | {"desc_act": True}),
    "gptq_dynamic": partial(
        gptqmodel, {Q: (32, 64), UP: (32, 96), DOWN: (2, 64)}, bits=4, group_size=32, dynamic=OVERRIDES
    ),
    "gptq_auto_round": auto_round,
    "awq": autoawq,
    "compressed_int4": partial(compressed_tensors, {"Linear": "W4A16"}),
    "compressed_int4_asymmetric": partial(compressed_tensors, {"Linear": "W4A16_ASYM"}),
    "compressed_int8_asymmetric": partial(
        compressed_tensors,
        {"Linear": "W8A16"},
        (7, 101),
        symmetric=False,
        strategy="channel",
        group_size=None,
    ),
    "compressed_mixed": partial(
        compressed_tensors, {"Linear": "W8A16", "re:.*up_proj": "NVFP4A16"}, (7, 256)
    ),
    "compressed_nvfp4": partial(compressed_tensors, {"Linear": "NVFP4"}, (13, 176)),
    "compressed_mxfp4": partial(compressed_tensors, {"Linear": "MXFP4A16"}, (13, 160)),
    "compressed_fp8_tensor": partial(compressed_tensors, {"Linear": "FP8"}, (6, 40)),
    "compressed_fp8_channel": partial(compressed_tensors, {"Linear": "FP8_DYNAMIC"}, (6, 200)),
    "compressed_fp8_block": partial(
        compressed_tensors, {"Linear": "FP8_BLOCK"}, (8, 256), block_structure=[4, 128]
    ),
    "gpt_oss": gpt_oss,
    "modelopt_nvfp4": modelopt,
    "nf4": partial(bitsandbytes, (13, 128), double=False, storage=torch.bfloat16),
    "nf4_double": partial(bitsandbytes, (43, 384), double=True),  # 258 scales make two blocks
    "block_fp8": partial(block_fp8, "float"),
    "block_fp8_ue8m0": partial(block_fp8, "ue8m0"),
}


def write(folder, name):
    writer, config, tensors, expected = SAMPLES[name]()
    (folder / "expected").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}, indent=2) + "\n")
    tensors, expected = (
        {key: x.contiguous().clone() for key, x in some.items()} for some in (tensors, expected)
    )
    # Shards this small part the tensors of one layer.
    save_torch_state_dict(tensors, folder, max_shard_size=3200 if name == "gptq_dynamic" else "1GB")
    save_file(expected, folder / "expected/model.safetensors", {"writer": f"{writer} {version(writer)}"})


if __name__ == "__main__":
    for sample in sys.argv[2:] or SAMPLES:
        write(Path(sys.argv[1], sample), sample)
