"""This is the table of a checkpoint's quantization methods, and how each one's config is read.

To add a method, write its reader in `layouts.py`, and give it a function and a row here. The function checks
the whole config, so a checkpoint that cannot be read is refused before any of it is loaded.

Only weights are read. A config's settings for activations and the KV cache do not change their values.
"""

import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gemmgen.errors import UsageError
from gemmgen.quantized import layouts, saved
from gemmgen.quantized.formats import FORMATS, either
from gemmgen.quantized.layer import LayerTensors, QuantizedLayer
from gemmgen.quantized.settings import Settings

LayerReader = Callable[[LayerTensors], QuantizedLayer]
# It takes a layer's dotted name and the name of its class, such as "Linear".
LayerTest = Callable[[str, str], bool]


@dataclass(frozen=True)
class Recipe:
    """A recipe is a checked config."""

    readers: Sequence[tuple[LayerTest, LayerReader]]  # the first whose test passes reads a layer
    skips: LayerTest  # it passes for a layer that the config says to leave unquantized

    def reader(self, name: str, kind: str) -> LayerReader | None:
        return next((reader for test, reader in self.readers if test(name, kind)), None)


def _any_layer(name: str, kind: str) -> bool:
    return True


def _matching(patterns: Sequence[re.Pattern[str]]) -> LayerTest:
    return lambda name, kind: any(pattern.match(name) for pattern in patterns)


def _transformers_skips(config: Settings, *keys: str) -> LayerTest:
    """As in transformers, an entry is the end of a name, or a regular expression for its leading parts.

    Without a list, the output layer is left.
    """
    entries = config.names(*keys) if any(key in config for key in keys) else ["lm_head"]
    patterns = [re.compile(rf".*{re.escape(entry)}$") for entry in entries]
    for entry in entries:
        # Some lists hold wildcards such as "*.mlp.gate", which are no regular expressions.
        expression = f".{entry}" if entry.startswith("*") else entry
        patterns.append(config.pattern(rf"(?:{expression})(?:(?<=\.)|(?=\.|$))"))
    return _matching(patterns)


def _group_size(config: Settings, default: int | None = None) -> int:
    return config.choice("group_size", [*FORMATS["int4"].group_sizes, -1], default)


def _gptq_reader(config: Settings) -> LayerReader:
    versions = {"gptq": 1, "gptq_v2": 2}
    given = {config.choice(key, [*versions]) for key in ("checkpoint_format", "format") if key in config}
    if len(given) > 1:
        raise UsageError(f"{config.path} has a format and a checkpoint_format that disagree")
    config.choice("pack_dtype", ["int32"], "int32")
    config.forbid("is_marlin_format", "Marlin's layout")
    config.forbid("rotation", "rotations")
    config.forbid("adapter", "an adapter")
    return partial(
        layouts.read_gptq,
        bits=config.choice("bits", [4, 8]),
        group_size=_group_size(config, 128),
        activation_order=config.flag("desc_act", False),
        version=versions[given.pop()] if given else 1,
    )


def _with_overrides(
    config: Settings, reader_of: Callable[[Settings], LayerReader], skips: LayerTest
) -> Recipe:
    """Apply GPTQModel's `dynamic`, whose keys are regular expressions for layers' names.

    One that starts with "-:" skips its layers. Of the others, the first that matches overrides the config.
    """
    usual, dynamic = reader_of(config), config.section("dynamic")
    readers, skipped = [], []
    for key in dynamic.values:
        if key.startswith("-:"):
            skipped.append(dynamic.pattern(key.removeprefix("-:")))
        else:
            test, overrides = _matching([dynamic.pattern(key.removeprefix("+:"))]), dynamic.section(key)
            readers.append((test, reader_of(Settings(config.values | overrides.values, overrides.path))))
    is_skipped = _matching(skipped)
    return Recipe([*readers, (_any_layer, usual)], lambda *layer: is_skipped(*layer) or skips(*layer))


def _gptq(config: Settings) -> Recipe:
    key, has_head = "modules_in_block_to_quantize", config.flag("lm_head", False)
    steps = config.values.get(key, [])
    if not isinstance(steps, list):
        config.refuse(key, "a list of lists of names")
    chosen = tuple(name for step in steps for name in Settings({key: step}, config.path).names(key))

    def skips(name: str, kind: str) -> bool:
        if name.rpartition(".")[2] == "lm_head":
            return not has_head
        return bool(chosen) and not name.endswith(chosen)

    return _with_overrides(config, _gptq_reader, skips)


def _awq_reader(config: Settings) -> LayerReader:
    config.choice("bits", [4])
    for key in ("version", "format", "checkpoint_format"):
        config.choice(key, ["gemm"], "gemm")
    if config.values.get("backend") == "llm-awq":
        config.refuse("backend", "AutoAWQ's gemm layout")
    config.forbid("rotation", "rotations")
    config.forbid("adapter", "an adapter")
    return partial(layouts.read_awq, group_size=_group_size(config, 128))


def _awq(config: Settings) -> Recipe:
    """AutoAWQ leaves the output layer, and any layer whose name contains an entry."""
    entries = config.names("modules_to_not_convert") + ([] if config.flag("lm_head", False) else ["lm_head"])
    return _with_overrides(config, _awq_reader, lambda name, kind: any(entry in name for entry in entries))


def _compressed_integers(weights: Settings) -> LayerReader:
    weights.choice("type", ["int"], "int")
    is_grouped = weights.choice("strategy", ["group", "channel"]) == "group"
    order = weights.values.get("actorder")
    return partial(
        layouts.read_compressed_integers,
        bits=weights.choice("num_bits", [4, 8]),
        group_size=_group_size(weights) if is_grouped else -1,
        symmetric=weights.flag("symmetric", True),
        activation_order=is_grouped and order in (True, "group", "dynamic"),
    )


def _compressed_floats(reader: LayerReader, format: str, weights: Settings) -> LayerReader:
    weights.choice("type", ["float"])
    weights.choice("num_bits", [4])
    weights.choice("group_size", FORMATS[format].group_sizes)
    weights.choice("symmetric", [True], True)
    return reader


def _block_rows(config: Settings, key: str) -> int:
    rows, columns = config.counts(key, 2)
    if columns not in FORMATS["e4m3"].group_sizes:
        config.refuse(key, f"blocks of {either(FORMATS['e4m3'].group_sizes)} along K")
    return rows


def _compressed_fp8(weights: Settings) -> LayerReader:
    weights.choice("type", ["float"])
    weights.choice("num_bits", [8])
    weights.choice("symmetric", [True], True)
    strategy = weights.choice("strategy", ["tensor", "channel", "block"])
    if strategy != "block":
        return partial(layouts.read_compressed_fp8, has_row_scales=strategy == "channel")
    rows = _block_rows(weights, "block_structure")
    return partial(layouts.read_block_fp8, block_rows=rows, scale_suffix="_scale")


_COMPRESSED_FORMATS: dict[str, Callable[[Settings], LayerReader]] = {
    "pack-quantized": _compressed_integers,
    "nvfp4-pack-quantized": partial(_compressed_floats, layouts.read_compressed_nvfp4, "nvfp4"),
    "mxfp4-pack-quantized": partial(_compressed_floats, layouts.read_compressed_mxfp4, "mxfp4"),
    "float-quantized": _compressed_fp8,
}


def _compressed_tensors(config: Settings) -> Recipe:
    """A target is a layer's name, "re:" and a regular expression, or a class. They win in that order."""

    def by_name(target: str) -> LayerTest:
        if target.startswith("re:"):
            return _matching([config.pattern(target[3:])])
        return lambda name, kind: name == target

    def by_class(target: str) -> LayerTest:
        return lambda name, kind: kind == target

    config.forbid("transform_config", "transforms")
    config.section("sparsity_config").choice("format", ["dense"], "dense")
    config.forbid("moe_sparsity_config", "sparse experts")
    groups, readers = config.section("config_groups"), {}
    for group in map(groups.section, groups.values):
        if "weights" in group:
            format = (group if "format" in group else config).choice("format", [*_COMPRESSED_FORMATS])
            reader = _COMPRESSED_FORMATS[format](group.section("weights"))
            readers.update(dict.fromkeys(group.names("targets"), reader))
    if not readers:
        config.refuse("config_groups", "groups that have weights and targets")
    targets = sorted(readers, key=lambda target: (target.startswith("re:"), target))
    ignored = [test(entry) for test in (by_name, by_class) for entry in config.names("ignore")]
    return Recipe(
        [(test(target), readers[target]) for test in (by_name, by_class) for target in targets],
        lambda name, kind: any(test(name, kind) for test in ignored),
    )


def _gpt_oss(config: Settings) -> Recipe:
    is_experts = _matching([re.compile(r"(.*\.)?experts\.(gate_up|down)_proj$")])
    return Recipe([(is_experts, layouts.read_gpt_oss)], _transformers_skips(config, "modules_to_not_convert"))


def _modelopt(config: Settings) -> Recipe:
    """hf_quant_config.json has these keys one level down. Entries are shell wildcards."""
    if "quantization" in config:
        config = config.section("quantization")
    config.choice("quant_algo", ["NVFP4", "W4A16_NVFP4"])
    config.choice("group_size", FORMATS["nvfp4"].group_sizes, 16)
    patterns = [re.compile(fnmatch.translate(entry)) for entry in config.names("ignore", "exclude_modules")]
    return Recipe([(_any_layer, layouts.read_modelopt_nvfp4)], _matching(patterns))


def _bitsandbytes(config: Settings) -> Recipe:
    config.choice("load_in_4bit", [True], config.flag("_load_in_4bit", False))
    config.choice("bnb_4bit_quant_type", ["nf4"])
    return Recipe([(_any_layer, layouts.read_nf4)], _transformers_skips(config, "llm_int8_skip_modules"))


def _block_fp8(config: Settings) -> Recipe:
    config.choice("fmt", ["e4m3"], "e4m3")
    config.choice("scale_fmt", ["float", "ue8m0"], "float")
    config.choice("expert_dtype", ["fp8"], "fp8")
    # GPTQModel gives its tensors the same names, but divides by them.
    config.forbid("weight_scale_semantics", "GPTQModel's inverse scales")
    rows = _block_rows(config, "weight_block_size")
    skips = _transformers_skips(config, "modules_to_not_convert", "ignored_layers")
    return Recipe([(_any_layer, partial(layouts.read_block_fp8, block_rows=rows))], skips)


def _saved(config: Settings) -> Recipe:
    """Each of gemmgen's own layers describes itself."""
    return Recipe([(_any_layer, saved.read_saved)], _matching([]))


@dataclass(frozen=True)
class QuantMethod:
    recipe: Callable[[Settings], Recipe]
    marks: tuple[str, ...]  # a tensor whose name ends in one of these belongs to a quantized layer


METHODS = {
    "gptq": QuantMethod(_gptq, (".qweight", ".qzeros", ".g_idx")),
    "awq": QuantMethod(_awq, (".qweight", ".qzeros")),
    "compressed-tensors": QuantMethod(_compressed_tensors, (".weight_packed", ".weight_scale")),
    "mxfp4": QuantMethod(_gpt_oss, ("_blocks", "_scales")),
    "modelopt": QuantMethod(_modelopt, (".weight_scale", ".weight_scale_2")),
    "bitsandbytes": QuantMethod(_bitsandbytes, (".weight.absmax", ".weight.quant_map")),
    "fp8": QuantMethod(_block_fp8, (".weight_scale_inv", "_scale_inv")),
    saved.METHOD: QuantMethod(_saved, saved.MARKS),
}
