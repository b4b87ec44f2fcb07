"""These move arrays between libraries, and open and write checkpoints."""

import json
from pathlib import Path

import numpy as np

from gemmgen.quantized.arrays import type_of
from gemmgen.quantized.files import TensorFiles

SAMPLES = Path(__file__).parent / "samples"
SAMPLE_NAMES = sorted(path.name for path in SAMPLES.iterdir() if path.is_dir())
Q, UP, DOWN = (f"model.layers.0.{name}" for name in ("self_attn.q_proj", "mlp.up_proj", "mlp.down_proj"))
FILE_TYPES = {"fp16": "F16", "bf16": "BF16", "fp32": "F32", "e4m3": "F8_E4M3", "uint8": "U8", "int32": "I32"}


def to_numpy(array):
    if hasattr(array, "get"):  # CuPy
        return array.get()
    if isinstance(array, np.ndarray):
        return array
    import torch

    data = array.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return data.view(str(array.dtype).removeprefix("torch.")).reshape(array.shape)


def sample(name):
    """Return a sample's config and tensors, which the caller may change."""
    config = json.loads((SAMPLES / name / "config.json").read_text())["quantization_config"]
    return config, {key: np.array(array) for key, array in TensorFiles(SAMPLES / name).items()}


def write_safetensors(path, tensors, **entry_changes):
    header, data = {}, b""
    for name, array in tensors.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": FILE_TYPES[type_of(array)], "shape": array.shape, "data_offsets": offsets}
        header[name] |= entry_changes
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
