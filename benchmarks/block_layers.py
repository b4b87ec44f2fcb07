"""A block-scaled FP8 layer, with the kernel that quantizes its activations, beside bf16 cuBLAS.

Run it from the repository's root as `python -m benchmarks.block_layers`. It needs a Hopper GPU and PyTorch. A
ratio is the time of `x @ w.T` in bf16 over the layer's. It exits with 1 if a result is wrong.
"""

import math
import sys
from collections.abc import Sequence

import click
import torch

from benchmarks.fused import difference
from benchmarks.loss import race, release
from benchmarks.reductions import normal
from benchmarks.weights import LAYERS, TOKENS
from gemmgen.quantized.weight import plain_weight
from gemmgen.torch.quantized.blocks import BLOCK, BlockWeight
from gemmgen.torch.quantized.decoding import decode
from gemmgen.torch.quantized.forms import form_text
from gemmgen.torch.quantized.linear import quantized_linear

ROTATION_BYTES = 5e8  # of FP8 weights
MOST_DIFFERENCE = 0.04  # Rounding the activations to FP8 gives about 0.027.


def race_layer(n: int, k: int, tokens: Sequence[int], seconds: float) -> bool:
    """Print a row for each number of tokens, and return whether all the results are right."""
    codes = normal(n, k).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = 0.5 + torch.rand(n, math.ceil(k / BLOCK), device=codes.device)
    weight = BlockWeight.of(plain_weight(codes, "e4m3", scales))
    form, is_right = form_text(weight.form), True
    sets = [
        {"data": weight.data.clone(), "dense": decode(weight.data, form, torch.bfloat16)}
        for _ in range(math.ceil(ROTATION_BYTES / weight.data.nbytes))
    ]
    for m in tokens:
        x = normal(m, k)
        contenders = {
            "bf16": lambda data, dense, x=x: x @ dense.T,
            "fp8": lambda data, dense, x=x: quantized_linear(x, data, None, form),
        }
        error = difference(contenders["fp8"](**sets[0]), contenders["bf16"](**sets[0]))
        is_right &= error <= MOST_DIFFERENCE
        bf16, fp8 = race(contenders, sets, seconds).values()
        print(
            f"{f'{m}x{n}x{k}':<18}{bf16 * 1e6:>10.1f}{fp8 * 1e6:>10.1f}{bf16 / fp8:>7.2f}{error:>12.3f}",
            flush=True,
        )
    return is_right


@click.command(help=__doc__)
@click.option("--tokens", type=click.IntRange(1), multiple=True, default=TOKENS, help="A number of tokens.")
@click.option("--layer", "layers", multiple=True, default=LAYERS, metavar="NxK", help="A weight's size.")
@click.option(
    "--seconds", type=click.FloatRange(0), default=0.03, show_default=True, help="Of each contender."
)
def main(tokens: Sequence[int], layers: Sequence[str], seconds: float) -> None:
    print(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}")
    print(f"{'MxNxK':<18}{'bf16, us':>10}{'FP8, us':>10}{'ratio':>7}{'difference':>12}")
    torch.manual_seed(0)
    is_right = True
    with torch.cuda.stream(torch.cuda.Stream()):
        for layer in layers:
            n, k = map(int, layer.split("x"))
            is_right &= race_layer(n, k, tokens, seconds)
            release()
    sys.exit(0 if is_right else 1)


if __name__ == "__main__":
    main()
