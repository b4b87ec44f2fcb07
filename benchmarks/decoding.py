"""Tokens a second and memory for decoding with Llama 3 8B, in bf16 and then with quantized weights.

Run it from the repository's root as `python -m benchmarks.decoding`. It needs a GPU with 24 GB, PyTorch and
transformers. The model is transformers' own, with random weights. A step is one token after 511, in a CUDA
graph. PyTorch runs the bf16 model. The embedding stays in bf16, and the output layer is quantized.
"""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import click
import torch

import gemmgen.torch
from benchmarks.steps.models import decode, decoder
from gemmgen.quantized.formats import FORMATS

ROUNDS, STEPS = 5, 10


@torch.no_grad()
def measure(model: Any, batch: int) -> tuple[float, int]:
    """Return a step's median seconds, and the most bytes that PyTorch held for it, weights included."""
    with torch.device("cuda"):
        step = decode(batch, True, model)
    step.forward(model)
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = step.forward(model)
    peak, times = torch.cuda.max_memory_allocated(), []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            graph.replay()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / STEPS)
    if not logits.isfinite().all():
        raise click.ClickException("the logits are not finite")
    return statistics.median(times), peak


@click.command(help=__doc__)
@click.option("--batch", "batches", type=click.IntRange(1), multiple=True, default=(1, 16))
@click.option("--format", type=click.Choice(list(FORMATS)), default="int4", show_default=True)
@click.option("--layers", type=click.IntRange(1), default=32, show_default=True)
@click.option("--compile", "compiles", is_flag=True, help="Let Inductor fuse each layer's small kernels.")
def main(batches: Sequence[int], format: str, layers: int, compiles: bool) -> None:
    print(
        f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}; {layers} layers; compiled: {compiles}"
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = decoder(layers)
    for layer in model.model.layers if compiles else ():
        layer.compile(dynamic=False)
    print(
        f"{'weights':<8}{'batch':>6}{'ms':>8}{'tokens/s':>10}{'ratio':>7}{'weights, GB':>13}{'peak, GB':>10}"
    )
    baseline: dict[int, float] = {}
    for name in ("bf16", format):
        if name == format:
            gemmgen.torch.patch(model, weights=format)
        size = sum(each.nbytes for each in model.parameters())
        for batch in batches:
            seconds, peak = measure(model, batch)
            ratio = baseline.setdefault(batch, seconds) / seconds
            speed = f"{seconds * 1e3:>8.2f}{batch / seconds:>10.0f}{ratio:>7.2f}"
            print(f"{name:<8}{batch:>6}{speed}{size / 1e9:>13.2f}{peak / 1e9:>10.2f}", flush=True)


if __name__ == "__main__":
    main()
