"""`from_pretrained` loads a quantized checkpoint into a model of transformers."""

import copy
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from gemmgen.errors import UnavailableError, UsageError
from gemmgen.language.messages import abridged
from gemmgen.quantized.arrays import arrays_of
from gemmgen.quantized.checkpoint import open_checkpoint
from gemmgen.torch.quantized.placeholders import load_weights, replace_placeholders
from gemmgen.torch.quantized.stacking import other_tensors

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_REFUSED_OPTIONS = (
    *("quantization_config", "state_dict", "gguf_file", "variant", "tp_plan", "distributed_config"),
    *("output_loading_info", "ignore_mismatched_sizes"),
)


def _folder(source: str | os.PathLike[str], subfolder: str, hub_options: dict[str, Any]) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"from_pretrained takes a model's name or its folder, not a {type(source).__name__}")
    if os.path.exists(source) or not isinstance(source, str) or source.startswith((".", "/", "~")):
        return Path(source).expanduser() / subfolder
    from huggingface_hub import snapshot_download

    *wanted, deeper = (Path(subfolder, each).as_posix() for each in ("*.json", "*.safetensors", "*/*"))
    return Path(
        snapshot_download(source, allow_patterns=wanted, ignore_patterns=deeper, **hub_options), subfolder
    )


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


def _config(transformers: ModuleType, folder: Path, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the config of the model without its quantization, and the options that are not the config's."""
    config = copy.deepcopy(options.pop("config", folder))
    if isinstance(config, str | os.PathLike):
        config, options = transformers.AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, **options
        )
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    if (folder / "generation_config.json").exists():
        options.setdefault("generation_config", transformers.GenerationConfig.from_pretrained(folder))
    return config, options


def _model_class(transformers: ModuleType, config: Any, folder: Path) -> Any:
    name = next(iter(config.architectures or ()), "")
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        cause = f"names {name!r}, which transformers does not have" if name else "names no architecture"
        raise UsageError(
            f"{folder / 'config.json'} {cause}; "
            "if one of transformers' classes fits, pass it as in architectures=['LlamaForCausalLM']"
        )
    return found


def from_pretrained(name_or_folder: str | os.PathLike[str], **options: Any) -> nn.Module:
    """Load a quantized checkpoint, whose layers then run on gemmgen's kernels. It needs only transformers.

    The options are those of transformers' `from_pretrained`. The model goes to one device, which by default
    is the current GPU.
    """
    try:
        import transformers
    except ImportError as error:
        raise UnavailableError("from_pretrained needs transformers; pip install transformers") from error
    if refused := [name for name in _REFUSED_OPTIONS if options.pop(name, None)]:
        raise UsageError(f"gemmgen's from_pretrained does not take {refused[0]}")
    hub_options = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    folder = _folder(name_or_folder, options.pop("subfolder", None) or "", hub_options)
    checkpoint, device = open_checkpoint(folder), _device(options.pop("device_map", None))
    given_dtype = options.pop("dtype", options.pop("torch_dtype", None))
    config, options = _config(transformers, folder, options)
    model_class, dtype = _model_class(transformers, config, folder), _dtype(given_dtype, config)

    with torch.device("meta"):
        outline = model_class(copy.deepcopy(config))
    host = arrays_of({"host": torch.empty(0, device="cpu")})
    state = {name: host.from_numpy(checkpoint.tensors[name]) for name in other_tensors(checkpoint)}
    weights = load_weights(checkpoint, outline, state, torch.empty(0, dtype=dtype, device=device))
    options |= {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with torch.device("cpu"):  # Any other default device would copy the placeholders.
        model, found = model_class.from_pretrained(None, config=config, state_dict=state, **options)
    if missing := sorted(found["missing_keys"]):
        raise UsageError(f"{folder} has no tensor for {abridged(missing, 3)}")
    for name, stored, wanted in sorted(found["mismatched_keys"])[:1]:
        raise UsageError(f"{name} has the shape {list(stored)}, but the model's config needs {list(wanted)}")
    replace_placeholders(model, weights)
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
    return model.to(device)
