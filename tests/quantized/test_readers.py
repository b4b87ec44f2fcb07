"""These test the readers on their own writers' files, on layers written out by hand, and on damaged ones."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from numpy.testing import assert_allclose, assert_array_equal

from gemmgen.errors import UsageError
from gemmgen.quantized.arrays import arrays_of, type_of
from gemmgen.quantized.checkpoint import Checkpoint, open_checkpoint
from gemmgen.quantized.files import TensorFiles
from tests.quantized.helpers import DOWN, SAMPLE_NAMES, SAMPLES, UP, Q, sample, to_numpy

STATE = "weight.quant_state.bitsandbytes__nf4"


def in_natural_order(layer):
    values = to_numpy(layer.weight.dequantize())
    return values if layer.permutation is None else values[..., np.argsort(to_numpy(layer.permutation))]


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_a_sample_dequantizes_as_its_writer_does(like, name):
    checkpoint, expected = open_checkpoint(SAMPLES / name), TensorFiles(SAMPLES / name / "expected")
    assert checkpoint.layers == tuple(sorted(expected)) != ()
    for key, theirs in expected.items():
        layer = checkpoint.read(key, like=like)
        assert type(layer.weight.codes) is type(like) and not checkpoint.config_leaves(key)
        assert (layer.permutation is not None) == (name == "gptq_activation_order")
        ours = in_natural_order(layer)
        if layer.weight.format.has_global_scale:  # the writers round the product of the two scales
            assert_allclose(
                ours, theirs.astype(np.float32), rtol=2e-7 if type_of(theirs) == "fp32" else 2**-8
            )
        else:
            assert_array_equal(ours.astype(theirs.dtype).astype(np.float32), theirs.astype(np.float32))
    for key in checkpoint.tensors:
        if key.endswith(".weight") and (plain := key.removesuffix(".weight")) not in expected:
            assert checkpoint.config_leaves(plain)
            with pytest.raises(UsageError, match=f"{plain}: quantization_config leaves it unquantized"):
                checkpoint.read(plain)


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_a_state_dict_reads_as_its_files_do(name):
    like = pytest.importorskip("torch").zeros(1)
    config, tensors = sample(name)
    tensors = {key: arrays_of({"like": like}).from_numpy(array) for key, array in tensors.items()}
    ours, files = Checkpoint(config, tensors), open_checkpoint(SAMPLES / name)
    for key in files.layers:
        assert_array_equal(in_natural_order(ours.read(key)), in_natural_order(files.read(key)))


def test_the_samples_hold_what_they_are_meant_to_test():
    def described(name, key):
        weight = open_checkpoint(SAMPLES / name).read(key).weight
        return weight.format.name, weight.group_size, weight.zero_points is not None

    assert [described("gptq_dynamic", key) for key in (Q, UP)] == [("int4", 32, False), ("int8", 96, True)]
    assert [described("compressed_mixed", key)[0] for key in (Q, UP)] == ["int8", "nvfp4"]
    assert described("compressed_int8_asymmetric", Q) == ("int8", 101, True)
    assert open_checkpoint(SAMPLES / "gptq_v1").read(Q).weight.zero_points[2].tolist() == [0, 0, 0]
    homes = json.loads((SAMPLES / "gptq_dynamic/model.safetensors.index.json").read_text())["weight_map"]
    assert len({file for key, file in homes.items() if key.startswith(UP)}) > 1


def words(shape, value):
    return np.full(shape, value, np.uint32).view(np.int32)


def read(config, **tensors):
    return Checkpoint(config, {f"layer.{key}": array for key, array in tensors.items()}).read("layer")


def test_awq_orders_its_slots_and_a_zero_point_of_0_does_not_wrap():
    tensors = {"qweight": words((128, 1), 0x76543210), "qzeros": words((1, 1), 0)}
    layer = read({"quant_method": "awq", "bits": 4}, **tensors, scales=np.ones((1, 8), np.float16))
    assert layer.weight.dequantize().sum(1).tolist() == [128 * code for code in (0, 4, 1, 5, 2, 6, 3, 7)]


@pytest.mark.parametrize(
    ("keys", "stored"),
    [({}, 0x77777777), ({"format": "gptq_v2"}, 0x88888888), ({"checkpoint_format": "gptq_v2"}, 0x88888888)],
)
def test_only_the_first_gptq_stores_zero_points_less_1(keys, stored):
    tensors = {"qweight": words((16, 5), 0x99999999), "qzeros": words((1, 1), stored)}
    layer = read({"quant_method": "gptq", "bits": 4} | keys, **tensors, scales=np.ones((1, 5), np.float16))
    assert layer.weight.dequantize().sum(1).tolist() == [128] * 5 and layer.weight.zero_points is None


def test_activation_order_follows_the_tensors_and_not_the_flag():
    k, scales = np.arange(256, dtype=np.int32), np.float16([[1] * 8, [2] * 8])
    gptq = {"qweight": words((32, 8), 0x99999999), "qzeros": words((2, 1), 0x77777777), "scales": scales}
    config = {"quant_method": "gptq", "bits": 4}
    compressed = {"weight_packed": words((8, 32), 0x99999999), "weight_shape": np.array([8, 256])}
    for layer in (
        read(config | {"desc_act": False}, **gptq, g_idx=k % 2),
        read(sample("compressed_int4")[0], **compressed, weight_scale=scales.T, weight_g_idx=k % 2),
    ):
        assert ((k % 2 == 0)[layer.permutation] @ layer.weight.dequantize().T).tolist() == [128] * 8
    assert read(config | {"desc_act": True}, **gptq, g_idx=k // 128).permutation is None


def test_fp8_blocks_may_be_cut_short_on_both_axes():
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    scales = np.float32([[1, 2, 3], [4, 5, 6]])
    layer = read(config, weight=np.full((130, 260), 2, float8_e4m3fn), weight_scale_inv=scales)
    assert_array_equal(layer.weight.dequantize(), np.kron(scales, np.full((128, 128), 2))[:130, :260])
    assert layer.block_rows == 128


def test_fp8_blocks_of_the_usual_size_from_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    config, original = transformers.FineGrainedFP8Config(), torch.linspace(-1, 9, 256 * 384).reshape(256, 384)
    tensors = fp8.Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"layer.weight": original})
    ours = Checkpoint(config.to_dict(), tensors).read("layer").weight.dequantize()
    assert_allclose(ours, original, rtol=2**-4, atol=1e-5)


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_no_missing_misshapen_or_mistyped_tensor_is_read(name):
    config, tensors = sample(name)
    for layer in (layers := Checkpoint(config, tensors).layers):
        for key in (key for key in tensors if key.startswith(layer)):
            if key.endswith(("bias", "input_scale", "input_global_scale")):
                continue
            array = np.atleast_1d(tensors[key])
            damaged = [np.concatenate([array, array], axis) for axis in range(array.ndim)]
            if key.endswith(".weight"):  # Along an axis that has one scale, only the model knows its size.
                del damaged[{"compressed_fp8_tensor": 0, "compressed_fp8_channel": 1}.get(name, array.ndim) :]
            damaged += [array[..., None, None], np.zeros(array.shape, np.complex128)]
            states = [tensors | {key: each} for each in damaged]
            if not key.endswith("g_idx") or config["desc_act"]:
                states.append({other: each for other, each in tensors.items() if other != key})
            for state in states:
                checkpoint = Checkpoint(config, state)
                assert checkpoint.layers == layers
                with pytest.raises(UsageError, match=f"cannot read the {checkpoint.method} layer {layer}: "):
                    checkpoint.read(layer)


def state_with(**changes):
    return lambda state: np.frombuffer(json.dumps(json.loads(state.tobytes()) | changes).encode(), np.uint8)


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("gptq_v1", "qzeros", None, "the tensor qzeros is missing"),
        ("gptq_v1", "scales", np.transpose, r"scales must have the shape \[3, 32\], not \[32, 3\]"),
        ("gptq_v1", "qweight", lambda x: x[:15], "qweight has 15 rows, but g_idx has 160 inputs"),
        ("gptq_v1", "g_idx", lambda x: x % 2, "g_idx does not divide the 160 inputs into groups of 64"),
        ("awq", "qweight", lambda x: x.view(np.int16), "qweight must be int32, not int16"),
        ("awq", "qweight", lambda x: x[:0], "qweight is empty"),
        ("block_fp8", "weight_scale_inv", None, "the tensor weight_scale_inv is missing"),
        ("modelopt_nvfp4", "pre_quant_scale", lambda _: np.ones(176), f"what to do with {Q}.pre_quant_scale"),
        ("compressed_int4", "weight_zero_point", lambda _: words((2, 2), 0), "do with .*weight_zero_point"),
        ("compressed_nvfp4", "weight_global_scale", np.zeros_like, "must be positive and finite, not 0.0"),
        ("nf4", "weight.quant_map", np.flip, "weight.quant_map is not the NF4 table"),
        ("nf4", STATE, state_with(blocksize=128), "blocksize is 128, but gemmgen reads only 64"),
        ("nf4", STATE, state_with(shape=[52, 32]), "K is 32, so bitsandbytes' blocks of 64 cross rows"),
        ("nf4", STATE, lambda x: x[:-1], "is not valid JSON"),
    ],
)
def test_an_error_names_the_tensor_and_the_cause(name, key, change, message):
    config, tensors = sample(name)
    before = tensors.pop(f"{Q}.{key}", None)
    if change:
        tensors[f"{Q}.{key}"] = change(before)
    with pytest.raises(UsageError, match=message):
        Checkpoint(config, tensors).read(Q)


def test_a_layer_takes_only_its_own_tensors():
    config, tensors = sample("awq")
    others = {
        f"{Q}{rest}": np.ones(2, np.float32) for rest in (".bias", "_norm.weight", "2.weight", "-a.weight")
    }
    checkpoint = Checkpoint(config, tensors | others)
    assert checkpoint.layers == (Q,) and checkpoint.read(Q).weight.shape == (32, 192)
    with pytest.raises(UsageError, match=f"the checkpoint has no tensors for {UP}"):
        checkpoint.read(UP)


def test_the_tensors_say_which_layers_are_quantized():
    config, tensors = sample("awq")
    checkpoint = Checkpoint(config | {"modules_to_not_convert": ["q_proj"]}, tensors)
    assert checkpoint.layers == (Q,) and checkpoint.read(Q).weight.shape == (32, 192)
    with pytest.raises(UsageError, match=f"{DOWN}: the tensor qweight is missing"):
        checkpoint.read(DOWN)
    with pytest.raises(
        UsageError, match="stored quantized, but quantization_config targets no such Embedding"
    ):
        open_checkpoint(SAMPLES / "compressed_int4").read(Q, "Embedding")
