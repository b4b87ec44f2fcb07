"""These test which configs are refused, and which layers a config leaves unquantized."""

import pytest

from gemmgen.errors import UsageError
from gemmgen.quantized.checkpoint import Checkpoint
from tests.quantized.helpers import DOWN, UP, Q, sample

WEIGHTS = "config_groups.group_0.weights"
ROUTER, EXPERTS = "model.layers.10.mlp.gate", "model.layers.1.mlp.experts.down_proj"


def changed(name, changes):
    """Each key of `changes` is a dotted path into the sample's config."""
    config, tensors = sample(name)
    for path, value in changes.items():
        *outer, last = path.split(".")
        section = config
        for key in outer:
            section = section[key]
        section[last] = value
    return Checkpoint(config, tensors)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("awq", "quant_method", "hqq", 'is "hqq", but gemmgen reads only "gptq", "awq", '),
        ("awq", "quant_method", None, "is missing"),
        ("awq", "version", "gemv", 'is "gemv", but gemmgen reads only "gemm"'),
        ("awq", "format", "gemv_fast", "gemv_fast"),
        ("awq", "backend", "llm-awq", "llm-awq"),
        ("awq", "bits", 8, "is 8, but gemmgen reads only 4"),
        ("awq", "modules_to_not_convert", "gate", "a list of names"),
        ("gptq_v1", "bits", 3, "is 3, but gemmgen reads only 4 or 8"),
        ("gptq_v1", "bits", "4", 'is "4"'),
        ("gptq_v1", "group_size", 16, "32, 64, 128, 256 or -1"),
        ("gptq_v1", "checkpoint_format", "marlin", "marlin"),
        ("gptq_v1", "is_marlin_format", True, "Marlin's layout"),
        ("gptq_v1", "pack_dtype", "int16", "int16"),
        ("gptq_v1", "rotation", "hadamard", "without rotations"),
        ("gptq_v1", "adapter", {"rank": 8}, "without an adapter"),
        ("gptq_v1", "dynamic", {".*mlp": {"bits": 2}}, r"mlp\.bits is 2"),
        ("gptq_v1", "dynamic", {"+:(": {}}, "no regular expression"),
        ("gptq_v1", "dynamic", ["mlp"], "must be a mapping"),
        ("gptq_v1", "modules_in_block_to_quantize", 3, "a list of lists"),
        ("compressed_int4", "config_groups.group_0.format", "marlin-24", "marlin-24"),
        ("compressed_int4", f"{WEIGHTS}.num_bits", 3, "is 3"),
        ("compressed_int4", f"{WEIGHTS}.type", "float", "float"),
        ("compressed_int4", f"{WEIGHTS}.strategy", "tensor", '"group" or "channel"'),
        ("compressed_int4", "transform_config", {"config_groups": {"u": {}}}, "without transforms"),
        ("compressed_int4", "sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24-bitmask"),
        ("compressed_int4", "config_groups", {}, "groups that have weights"),
        ("compressed_nvfp4", f"{WEIGHTS}.group_size", 32, "reads only 16"),
        ("compressed_mxfp4", f"{WEIGHTS}.symmetric", False, "is false"),
        ("modelopt_nvfp4", "quant_algo", "NVFP4_AWQ", "NVFP4_AWQ"),
        ("nf4", "bnb_4bit_quant_type", "fp4", "fp4"),
        ("nf4", "load_in_4bit", False, "is false"),
        ("block_fp8", "weight_block_size", None, "is missing"),
        ("block_fp8", "weight_block_size", [64, 64], "blocks of 128 along K"),
        ("block_fp8", "fmt", "e5m2", "e5m2"),
        ("block_fp8", "expert_dtype", "fp4", "fp4"),
        ("block_fp8", "weight_scale_semantics", "inverse", "inverse scales"),
    ],
)
def test_a_config_is_refused_by_its_key(name, key, value, message):
    with pytest.raises(UsageError, match=rf"^quantization_config\.{key}.*{message}"):
        changed(name, {key: value})


def test_gptq_may_not_give_two_versions():
    with pytest.raises(UsageError, match="format and a checkpoint_format that disagree"):
        changed("gptq_v1", {"format": "gptq_v2"})


def test_compressed_tensors_with_activation_order_need_their_groups():
    assert changed("compressed_int4", {f"{WEIGHTS}.actorder": "weight"}).read(Q).permutation is None
    with pytest.raises(UsageError, match="the tensor weight_g_idx is missing"):
        changed("compressed_int4", {f"{WEIGHTS}.actorder": "group"}).read(Q)


def test_words_match_in_either_case():
    assert changed("awq", {"version": "GEMM", "quant_method": "AWQ"}).method == "awq"


@pytest.mark.parametrize(
    ("name", "changes", "left"),
    [
        ("gptq_v1", {}, {"lm_head"}),
        ("gptq_v1", {"lm_head": True}, set()),
        (
            "gptq_v1",
            {"dynamic": {".*up_proj": {}, "-:.*mlp": {}, "-:q_proj": {}}},
            {UP, DOWN, ROUTER, EXPERTS, "lm_head"},
        ),
        ("gptq_v1", {"modules_in_block_to_quantize": [["q_proj"], ["down_proj"]]}, {UP, ROUTER, "lm_head"}),
        ("awq", {"modules_to_not_convert": ["gate", "self_attn"]}, {Q, ROUTER, "lm_head"}),
        ("compressed_int4", {"ignore": ["lm_head", "re:.*gate$", "up_proj"]}, {ROUTER, "lm_head"}),
        ("compressed_int4", {"config_groups.group_0.targets": ["re:.*_proj"]}, {DOWN, ROUTER, "lm_head"}),
        ("gpt_oss", {}, {Q, UP, DOWN, ROUTER, "lm_head"}),
        ("modelopt_nvfp4", {"ignore": ["*.mlp.gate", "model.layers.0.self*"]}, {Q, ROUTER}),
        ("nf4", {"llm_int8_skip_modules": None}, {"lm_head"}),
        ("nf4", {"llm_int8_skip_modules": []}, set()),
        ("nf4", {"llm_int8_skip_modules": ["model.layers.1", "q_proj"]}, {Q, EXPERTS}),
        ("block_fp8", {"ignored_layers": ["*.mlp.gate", "model.layers.*.self_attn"]}, {Q, ROUTER}),
    ],
)
def test_which_layers_a_config_leaves(name, changes, left):
    checkpoint = changed(name, changes)
    assert set(filter(checkpoint.config_leaves, (Q, UP, DOWN, ROUTER, EXPERTS, "lm_head"))) == left
