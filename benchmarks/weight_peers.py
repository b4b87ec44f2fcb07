"""Other libraries' int4 kernels, which `benchmarks.weights` races on the same codes and scales."""

import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemmgen.quantized.weight import PlainWeight


@dataclass(frozen=True)
class Peer:
    label: str
    package: str  # without which it stays out of the race
    takes: Callable[[PlainWeight], bool]
    convert: Callable[[PlainWeight], Any]  # to the peer's own weight, which is deep-copied for the rotation
    multiply: Callable[[Tensor, Any, Tensor], Tensor]  # x, that weight, and an output that it may use
    most_tokens: float = math.inf


def torch_weight(plain: PlainWeight) -> tuple[Tensor, int, Tensor]:
    scales = plain.scales.T
    offsets = 0 * scales if plain.zero_points is None else (8 - plain.zero_points.T.bfloat16()) * scales
    codes = torch._convert_weight_to_int4pack(plain.codes[:, ::2] << 4 | plain.codes[:, 1::2], 8)
    return codes, plain.group_size, torch.stack([scales, offsets], 2).contiguous()


def humming_layer(plain: PlainWeight) -> Any:
    """Humming's codes are offset by 8, as ours are. A word holds eight, the first in its lowest bits."""
    from humming.layer import HummingLayer

    n, k = plain.shape
    config = {"dtype": "int4", "group_size": plain.group_size}
    layer = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=torch.bfloat16)
    words = (plain.codes[:, ::2] | plain.codes[:, 1::2] << 4).contiguous().view(torch.int32)
    layer.to(words.device).load_from_tensors({"weight": words, "weight_scale": plain.scales})
    layer.transform()
    return layer


def humming_choice(layer: Any, tokens: int) -> Any:
    """Returns Humming's default for so many tokens. Unless told it, a layer compiles those of every count."""
    from humming.tune import get_heuristics_config

    ranges = get_heuristics_config(layer.humming_config)
    return next(choice for above, most, choice in ranges if above < tokens <= most)


PEERS = (
    Peer(
        "torch._weight_int4pack_mm",
        "torch",
        takes=lambda plain: plain.format.name == "int4",
        convert=torch_weight,
        multiply=lambda x, weight, _: torch._weight_int4pack_mm(x, *weight),
        most_tokens=64,  # beyond which it is many times slower than cuBLAS
    ),
    Peer(
        "Humming",
        "humming",
        takes=lambda plain: (
            (plain.format.name, plain.group_size) == ("int4", 128) and plain.zero_points is None
        ),
        convert=humming_layer,
        multiply=lambda x, layer, out: layer(x, outputs=out, tuning_config=humming_choice(layer, len(x))),
    ),
)


def installed_peers() -> list[Peer]:
    return [peer for peer in PEERS if importlib.util.find_spec(peer.package)]
