"""These test how a folder's config and tensors are found, and what a damaged folder says."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmgen.errors import UsageError
from gemmgen.quantized.checkpoint import open_checkpoint
from gemmgen.quantized.files import TensorFiles
from tests.quantized.helpers import SAMPLE_NAMES, SAMPLES, Q, sample, to_numpy, write_safetensors

INDEX = "model.safetensors.index.json"


def copy_of(name, tmp_path):
    return shutil.copytree(SAMPLES / name, tmp_path / name)


def values(folder):
    return open_checkpoint(folder).read(Q).weight.dequantize()


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_tensors_are_those_that_safetensors_reads(name):
    load_file = pytest.importorskip("safetensors.torch").load_file
    paths = (SAMPLES / name).glob("*.safetensors")
    theirs = {key: to_numpy(tensor) for path in paths for key, tensor in load_file(path).items()}
    ours = TensorFiles(SAMPLES / name)
    assert sorted(ours) == sorted(theirs)
    for key, array in theirs.items():
        assert (ours[key].dtype, ours[key].shape, ours[key].tobytes()) == (
            array.dtype,
            array.shape,
            array.tobytes(),
        )


def test_reading_a_layer_loads_no_other_and_keeps_no_file(tmp_path):
    folder, (_, tensors) = copy_of("modelopt_nvfp4", tmp_path), sample("modelopt_nvfp4")
    # The odd byte leaves every other tensor unaligned.
    others = {"odd": np.zeros(1, np.uint8), "large.weight": np.zeros(1 << 21, np.float32)}
    write_safetensors(folder / "model.safetensors", others | tensors)
    tracemalloc.start()
    checkpoint = open_checkpoint(folder)
    (weight,) = (checkpoint.read(name).weight for name in checkpoint.layers)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20 and not np.shares_memory(weight.scales, checkpoint.tensors[f"{Q}.weight_scale"])
    assert_array_equal(weight.dequantize(), values(SAMPLES / "modelopt_nvfp4"))


def test_a_config_may_stand_in_other_places(tmp_path):
    def check(name, **files):
        folder = copy_of(name, tmp_path / str(len([*tmp_path.iterdir()])))
        for file, content in files.items():
            (folder / f"{file}.json").write_text(json.dumps(content))
        (folder / "model.safetensors").rename(folder / "gptq_model-4bit.safetensors")
        assert_array_equal(values(folder), values(SAMPLES / name))

    check("awq", config={"text_config": {"quantization_config": sample("awq")[0]}})
    check("modelopt_nvfp4", config={}, hf_quant_config={"quantization": {"quant_algo": "NVFP4"}})
    check("gptq_v1", config={}, quantize_config={"bits": 4, "group_size": 64})
    partial = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 64}}
    check("gptq_v2", config=partial, quantize_config={"checkpoint_format": "gptq_v2"})


def test_the_first_override_wins_in_the_order_of_the_writers_own_file(tmp_path):
    folder = copy_of("gptq_v1", tmp_path)
    config = sample("gptq_v1")[0] | {"dynamic": {"model.*q_proj": {}, ".*": {"bits": 8}}}
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}, sort_keys=True))
    with pytest.raises(UsageError, match="at 8 bits"):
        values(folder)
    (folder / "quantize_config.json").write_text(json.dumps(config))
    assert_array_equal(values(folder), values(SAMPLES / "gptq_v1"))


def test_a_folder_of_links_opens_as_the_hubs_cache_is(tmp_path):
    for path in (SAMPLES / "gptq_dynamic").iterdir():
        (tmp_path / path.name).symlink_to(path)
    assert_array_equal(values(str(tmp_path)), values(SAMPLES / "gptq_dynamic"))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", None, "cannot read .*config.json: No such file"),
        ("config.json", lambda data: data[:-9], "config.json is not valid JSON"),
        ("config.json", lambda _: b"[]", "must hold a JSON object, not list"),
        ("config.json", lambda _: b"{}", "has no quantization_config"),
        ("model.safetensors", None, "has no .safetensors file"),
        ("model.safetensors", lambda _: b"", "is not a safetensors file"),
        ("model.safetensors", lambda _: b"version 1\noid sha256:0\n", "is not a safetensors file"),
        ("model.safetensors", lambda data: data[:8] + b"?" + data[9:], "the header of .* is not valid JSON"),
        ("model.safetensors", lambda data: data[:-1], f"ends before {Q}.* does"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, change, message):
    path = copy_of("gptq_v1", tmp_path) / file
    data = path.read_bytes()
    path.unlink()
    if change:
        path.write_bytes(change(data))
    with pytest.raises(UsageError, match=message):
        values(path.parent)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "F4"}, "has the type F4"),
        ({"shape": [3]}, r"gives 8 bytes for x, which is F32 \[3\]"),
        ({"data_offsets": [-8, 0]}, "damaged entry for x"),
        ({"shape": None}, "damaged entry for x"),
    ],
)
def test_a_damaged_entry_is_named(tmp_path, changes, message):
    write_safetensors(tmp_path / "model.safetensors", {"x": np.ones(2, np.float32)}, **changes)
    with pytest.raises(UsageError, match=message):
        TensorFiles(tmp_path)["x"]


def test_a_damaged_index_is_named(tmp_path):
    folder = copy_of("gptq_dynamic", tmp_path)
    homes = json.loads((folder / INDEX).read_text())["weight_map"]
    for weight_map, message in (
        (None, "must have a weight_map"),
        (homes | {"x": "lost.safetensors"}, "names lost.safetensors, which is missing"),
        (homes | {"x": "../other.safetensors"}, "which is outside its folder"),
        (homes | {f"{Q}.bias": homes[f"{Q}.scales"]}, f"lacks {Q}.bias, which the index puts there"),
    ):
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
        with pytest.raises(UsageError, match=message):
            values(folder)
    (folder / INDEX).unlink()
    with pytest.raises(UsageError, match=f"has no {INDEX} to choose among model-00001"):
        values(folder)
