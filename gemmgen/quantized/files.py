"""This module finds the tensors of a folder of safetensors files, and reads none until it is used."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gemmgen.errors import UsageError
from gemmgen.quantized.arrays import Array, array_name

_TYPES = {
    **{"F16": "fp16", "BF16": "bf16", "F32": "fp32", "F64": "fp64", "BOOL": "bool"},
    **{"F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "F8_E8M0": "e8m0"},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_LONGEST_HEADER = 100_000_000  # the format's own limit


def json_object(text: bytes, source: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise UsageError(f"{source} must hold a JSON object, not {type(value).__name__}")
    return value


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json_object(path.read_bytes(), path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and value >= 0 for value in values)


class _Shard:
    """A safetensors file is the length of a JSON header, that header, and then the tensors' bytes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            data = (
                np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.zeros(0, np.uint8)
            )
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
        length = int.from_bytes(data[:8].tobytes(), "little")
        if length > min(len(data) - 8, _LONGEST_HEADER):
            raise UsageError(f"{path} is not a safetensors file, or is cut short; download it again")
        self.entries = json_object(data[8 : 8 + length].tobytes(), f"the header of {path}")
        self.entries.pop("__metadata__", None)
        self._data = data[8 + length :]

    def tensor(self, name: str) -> Array:
        if name not in self.entries:
            raise UsageError(f"{self._path} lacks {name}, which the index puts there")
        entry = self.entries[name] if isinstance(self.entries[name], dict) else {}
        kind, shape, offsets = str(entry.get("dtype")), entry.get("shape", ""), entry.get("data_offsets", "")
        if not (_are_counts(shape) and _are_counts(offsets) and len(offsets) == 2):
            raise UsageError(f"{self._path} has a damaged entry for {name}")
        if kind not in _TYPES:
            raise UsageError(f"{name} in {self._path} has the type {kind}, which gemmgen cannot read")
        dtype, (start, end) = np.dtype(array_name(_TYPES[kind])), offsets
        if end - start != math.prod(shape) * dtype.itemsize:
            raise UsageError(f"{self._path} gives {end - start} bytes for {name}, which is {kind} {shape}")
        if end > len(self._data):
            raise UsageError(f"{self._path} ends before {name} does; download it again")
        return self._data[start:end].view(dtype).reshape(shape)


def _only(folder: Path, usual: str, pattern: str) -> Path | None:
    """Return the file of the usual name, or else the one that matches the pattern."""
    if (folder / usual).exists():
        return folder / usual
    found = sorted(folder.glob(pattern))
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise UsageError(f"{folder} has no model.safetensors.index.json to choose among {names}")
    return found[0] if found else None


class TensorFiles(Mapping[str, Array]):
    """This maps each tensor's name to a read-only NumPy view of its file. Shards open on first use."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shards: dict[str, _Shard] = {}
        self._homes: dict[str, str]
        # transformers also prefers the single file, since saving leaves an older index in place.
        is_whole = (folder / "model.safetensors").exists()
        if not is_whole and (
            index := _only(folder, "model.safetensors.index.json", "*.safetensors.index.json")
        ):
            self._homes = self._read_index(index)
        elif whole := _only(folder, "model.safetensors", "*.safetensors"):
            self._homes = dict.fromkeys(self._shard(whole.name).entries, whole.name)
        else:
            raise UsageError(f"{folder} has no .safetensors file; gemmgen reads no other kind of checkpoint")

    def _read_index(self, index: Path) -> dict[str, str]:
        homes = read_json(index).get("weight_map")
        if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
            raise UsageError(f"{index} must have a weight_map from tensors to files")
        for file in sorted({*homes.values()}):
            if Path(file).is_absolute() or ".." in Path(file).parts:
                raise UsageError(f"{index} names {file}, which is outside its folder")
            if not (self._folder / file).is_file():
                raise UsageError(f"{index} names {file}, which is missing; download it again")
        return homes

    def _shard(self, file: str) -> _Shard:
        if file not in self._shards:
            self._shards[file] = _Shard(self._folder / file)
        return self._shards[file]

    def __getitem__(self, name: str) -> Array:
        return self._shard(self._homes[name]).tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)
