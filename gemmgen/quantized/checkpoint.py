"""A checkpoint is a `quantization_config` and the tensors that it describes, read one layer at a time.

For example, this unpacks each quantized layer on the GPU:

    checkpoint = open_checkpoint(folder)
    for name in checkpoint.layers:
        layer = checkpoint.read(name, like=torch.empty(0, device="cuda"))
"""

import bisect
import contextlib
import functools
import os
from collections.abc import Mapping
from pathlib import Path

from gemmgen.errors import UsageError
from gemmgen.quantized import saved
from gemmgen.quantized.arrays import Array, type_of
from gemmgen.quantized.files import TensorFiles, read_json
from gemmgen.quantized.layer import LayerTensors, QuantizedLayer
from gemmgen.quantized.methods import METHODS
from gemmgen.quantized.settings import Settings
from gemmgen.quantized.weight import FLOATS

# These tensors of a layer have no bearing on its weight. Any other that the reader leaves is refused.
_BESIDE_THE_WEIGHT = {
    *(".bias", ".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale"),
    *(".output_scale", ".output_zero_point", ".k_scale", ".v_scale", ".k_bias", ".v_bias"),
}
# Some writers keep their config in a file of its own, which may not name the method.
_CONFIG_FILES = {"quantize_config.json": "gptq", "hf_quant_config.json": "modelopt"}


class Checkpoint:
    """`tensors` maps full names to arrays. It may be a state dict, or the files of a folder."""

    def __init__(self, config: Mapping[str, object], tensors: Mapping[str, Array]) -> None:
        settings = Settings(config, "quantization_config")
        self.method = settings.choice("quant_method", [*METHODS])
        self.tensors = tensors
        self._marks = METHODS[self.method].marks
        self._recipe = METHODS[self.method].recipe(settings)
        self._names = sorted(tensors)

    def config_leaves(self, name: str, kind: str = "Linear") -> bool:
        """Say whether the config leaves a layer unquantized. `kind` is the name of the layer's class.

        Writers leave more than their configs say, such as routers and vision towers, and their versions
        differ in how they match names. So where the two disagree, `layers` is right.
        """
        return self._recipe.skips(name, kind) or self._recipe.reader(name, kind) is None

    @functools.cached_property
    def layers(self) -> tuple[str, ...]:
        """These are the layers that are stored quantized, even those that `read` will refuse."""
        return tuple(sorted({layer for name in self._names if (layer := self._layer_of(name))}))

    def _layer_of(self, name: str) -> str | None:
        for mark in self._marks:
            if name.endswith(mark):
                return name.removesuffix(mark)
        # Codes that have lost their scales must not pass for weights.
        dtype = type_of(self.tensors[name])
        if dtype == "e4m3" or (name.endswith(".weight") and dtype not in FLOATS):
            return name.removesuffix(".weight")
        return None

    def names_of(self, layer: str) -> list[str]:
        """Name a layer's tensors. Those of a bare parameter follow an underscore, not a dot."""
        first, last = (bisect.bisect(self._names, layer + after) for after in (".", "/"))  # "/" follows "."
        beside = [layer + suffix for suffix in ("", *self._marks) if not suffix.startswith(".")]
        return self._names[first:last] + [name for name in beside if name in self.tensors]

    def read(self, name: str, kind: str = "Linear", *, like: Array | None = None) -> QuantizedLayer:
        """Read one layer. NumPy arrays are first moved to the library and device of `like`."""
        found = {each.removeprefix(name): self.tensors[each] for each in self.names_of(name)}
        if not found:
            raise UsageError(f"the checkpoint has no tensors for {name}")
        try:
            if not any(self._layer_of(name + suffix) for suffix in found) and self.config_leaves(name, kind):
                raise UsageError("quantization_config leaves it unquantized")
            if not (reader := self._recipe.reader(name, kind)):
                raise UsageError(f"it is stored quantized, but quantization_config targets no such {kind}")
            tensors = LayerTensors(found, like)
            with tensors.arrays.computing():
                layer = reader(tensors)
            if unknown := sorted(tensors.unread - _BESIDE_THE_WEIGHT):
                names = ", ".join(name + suffix for suffix in unknown)
                raise UsageError(f"gemmgen does not know what to do with {names}")
        except UsageError as error:
            raise UsageError(f"cannot read the {self.method} layer {name}: {error}") from None
        return layer


def _config_of(folder: Path) -> dict[str, object]:
    path = folder / "config.json"
    model = Settings(read_json(path), str(path))
    if "quantization_config" not in model and "text_config" in model:
        model = model.section("text_config")
    config = model.section("quantization_config").values
    for file, method in _CONFIG_FILES.items():
        if config.get("quant_method", method) == method and (folder / file).exists():
            own = {"quant_method": method} | read_json(folder / file)
            # Where the two agree, the writer's own is kept, since config.json may have sorted `dynamic`.
            config = own | {key: value for key, value in config.items() if own.get(key) != value}
    if config:
        return config
    # `save_pretrained` writes no such config for a model that gemmgen has quantized.
    with contextlib.suppress(UsageError):
        if any(name.endswith(saved.MARKS[0]) for name in TensorFiles(folder)):
            return {"quant_method": saved.METHOD}
    raise UsageError(f"{path} has no quantization_config, so this is not a quantized checkpoint")


def open_checkpoint(folder: str | os.PathLike[str]) -> Checkpoint:
    """Open a folder that holds config.json and safetensors files, sharded or not."""
    return Checkpoint(_config_of(Path(folder)), TensorFiles(Path(folder)))
