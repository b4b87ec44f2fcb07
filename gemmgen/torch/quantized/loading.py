"""`from_pretrained` loads a quantized checkpoint into a model of transformers.

transformers loads the model as if it were not quantized, but gets a placeholder for each quantized weight:
one number, repeated to the weight's shape. So it renames the tensors and checks their shapes as it always
does, and no 16-bit weight ever exists. Each placeholder is then found by its address, and replaced.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gemmgen.errors import UnavailableError, UsageError
from gemmgen.language.messages import abridged
from gemmgen.quantized.arrays import arrays_of
from gemmgen.quantized.checkpoint import Checkpoint, open_checkpoint
from gemmgen.runtime.weights import PackedWeight, packed_from
from gemmgen.torch.moe.models import activation_of, is_experts, structure_objection, weight_names
from gemmgen.torch.quantized.modules import QuantizedExperts, QuantizedLinear
from gemmgen.torch.quantized.stacking import other_tensors, read_weights

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_HUB_FILES = ["*.json", "*.safetensors"]
_TRANSPOSED_EXPERTS = ("mxfp4",)  # for these methods, the model holds experts x inputs x outputs


@dataclass(frozen=True)
class _Loaded:
    name: str
    weight: PackedWeight
    input_order: Tensor | None
    placeholder: Tensor
    is_transposed: bool  # of the placeholder
    bias: Tensor | None


def _folder(source: str | os.PathLike[str], hub_options: dict[str, Any]) -> Path:
    if os.path.isdir(source) or not isinstance(source, str) or source.startswith((".", "/", "~")):
        return Path(source)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(source, allow_patterns=_HUB_FILES, ignore_patterns="*/*", **hub_options))


def _device(device_map: Any) -> torch.device:
    if isinstance(device_map, dict) and list(device_map) == [""]:
        device_map = device_map[""]
    if device_map is None or (device_map == "auto" and torch.cuda.device_count() <= 1):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.device(device_map)
    except (RuntimeError, TypeError):
        raise UsageError(f"device_map must name one device, such as 'cuda:0', not {device_map!r}") from None


def _dtype(given: Any, config: Any) -> torch.dtype:
    if given in (None, "auto"):
        return torch.float16 if getattr(config, "dtype", None) is torch.float16 else torch.bfloat16
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UsageError(f"dtype must be a floating-point type such as torch.bfloat16, not {given!r}")
    return dtype


def _load_weights(checkpoint: Checkpoint, state: dict[str, Tensor], like: Tensor) -> dict[int, _Loaded]:
    """Pack each weight, and put its placeholder into `state`. Return them by the placeholders' addresses."""
    found = {}
    for name, layer in read_weights(checkpoint, like):
        weight = packed_from(layer.weight)
        is_transposed = checkpoint.method in _TRANSPOSED_EXPERTS
        shape = weight.mT.shape if is_transposed else weight.shape
        state[name] = torch.full((), torch.nan, dtype=like.dtype, device="cpu").expand(shape)
        bias = state.get(f"{name.removesuffix('.weight')}.bias")
        found[state[name].data_ptr()] = _Loaded(
            name, weight, layer.permutation, state[name], is_transposed, bias
        )
    return found


def _replace(module: nn.Module, own: dict[str, _Loaded]) -> None:
    """A module that gemmgen has no class for, such as a router, gets the decoded weight."""
    if type(module) is nn.Linear:
        loaded = own["weight"]
        if module.bias is None and loaded.bias is not None and loaded.bias.any():
            module.bias = nn.Parameter(loaded.bias.to(loaded.placeholder.dtype))
        QuantizedLinear.adopt(module, loaded.weight, loaded.input_order)
    elif is_experts(module):
        names = weight_names(module)
        if reason := structure_objection(module) or ("" if {*names} == {*own} else "only some are quantized"):
            raise UsageError(f"gemmgen cannot run the experts of {next(iter(own.values())).name}: {reason}")
        if module.is_transposed != own[names[1]].is_transposed:
            raise UsageError(
                f"{own[names[1]].name} does not lie as {type(module).__name__} holds its experts"
            )
        QuantizedExperts.adopt(module, {name: own[name].weight for name in names}, activation_of(module))
    else:
        for name, loaded in own.items():
            if not isinstance(module, nn.Embedding) and not type(module).__name__.endswith(
                ("Router", "Gate")
            ):
                raise UsageError(
                    f"{loaded.name} is quantized, and gemmgen cannot run a {type(module).__name__}"
                )
            values = loaded.weight.dequantize().to(loaded.placeholder.dtype)
            values = values if loaded.input_order is None else values[:, loaded.input_order.argsort()]
            setattr(module, name, nn.Parameter(values))


def _replace_all(model: nn.Module, weights: dict[int, _Loaded]) -> None:
    unplaced = dict(weights)
    for module in model.modules():
        addresses = {name: each.data_ptr() for name, each in module.named_parameters(recurse=False)}
        if own := {name: weights[address] for name, address in addresses.items() if address in weights}:
            _replace(module, own)
            unplaced = {
                address: each for address, each in unplaced.items() if address not in addresses.values()
            }
    if unplaced:
        names = abridged([each.name for each in unplaced.values()], 3)
        raise UsageError(f"{type(model).__name__} has no layer that can take {names} as it is stored")


def from_pretrained(name_or_folder: str | os.PathLike[str], **options: Any) -> nn.Module:
    """Load a quantized checkpoint, whose layers then run on gemmgen's kernels. It needs only transformers.

    The options are those of transformers' `from_pretrained`. The model goes to one device, which by default
    is the current GPU.
    """
    try:
        import transformers
    except ImportError as error:
        raise UnavailableError("from_pretrained needs transformers; pip install transformers") from error
    folder = _folder(name_or_folder, {name: options.pop(name) for name in _HUB_OPTIONS if name in options})
    checkpoint = open_checkpoint(folder := folder / options.pop("subfolder", ""))
    device, given_dtype = (
        _device(options.pop("device_map", None)),
        options.pop("dtype", options.pop("torch_dtype", None)),
    )
    config, options = transformers.AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **options)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    architecture = next(iter(config.architectures or ()), "")
    if not hasattr(transformers, architecture):
        raise UsageError(f"transformers has no class {architecture!r}, which {folder / 'config.json'} names")
    if (folder / "generation_config.json").exists():
        options.setdefault("generation_config", transformers.GenerationConfig.from_pretrained(folder))

    dtype, host = _dtype(given_dtype, config), arrays_of({"host": torch.empty(0, device="cpu")})
    state = {name: host.from_numpy(checkpoint.tensors[name]) for name in other_tensors(checkpoint)}
    weights = _load_weights(checkpoint, state, torch.empty(0, dtype=dtype, device=device))
    options |= {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, found = getattr(transformers, architecture).from_pretrained(
        None, config=config, state_dict=state, **options
    )
    if missing := sorted(found["missing_keys"]):
        raise UsageError(f"{folder} has no tensor for {abridged(missing, 3)}")
    for name, stored, wanted in sorted(found["mismatched_keys"])[:1]:
        raise UsageError(f"{name} has the shape {list(stored)}, but the model's config needs {list(wanted)}")
    _replace_all(model, weights)
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
    return model.to(device)
