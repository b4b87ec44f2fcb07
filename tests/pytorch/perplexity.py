"""Compare a real model's perplexity in bf16, with quantized weights, and with those weights dequantized.

Run it as `python -m tests.pytorch.perplexity TEXT_FILE`. It downloads the model. Without a GPU the quantized
model's kernels run on the emulator, which is slow. It exits with 1 if the quantized model and its dequantized
twin differ by more than 1%.
"""

import contextlib
import copy
import sys

import click
import torch
import transformers

from gemmgen.quantized.formats import FORMATS
from gemmgen.torch import patch
from tests.pytorch.emulated import emulate_torch
from tests.pytorch.test_quantized_layers import twin_of

_MOST_DIFFERENCE = 0.01


@torch.no_grad()
def _perplexity(model, windows):
    losses = [model(window[None], labels=window[None], use_cache=False).loss for window in windows]
    return torch.stack(losses).mean().exp().item()


@click.command(help=__doc__)
@click.argument("text", type=click.File(encoding="utf-8"))
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--format", type=click.Choice(list(FORMATS)), default="int4", show_default=True)
@click.option("--group-size", type=int)
@click.option("--tokens", type=click.IntRange(2), default=512, show_default=True, help="Of each window.")
@click.option("--windows", "count", type=click.IntRange(1), default=1, show_default=True)
def main(text, name, format, group_size, tokens, count):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    encoded = transformers.AutoTokenizer.from_pretrained(name)(text.read(), return_tensors="pt").input_ids[0]
    if len(encoded) < count * tokens:
        raise click.UsageError(f"the text has {len(encoded)} tokens, and the windows need {count * tokens}")
    windows = encoded[: count * tokens].view(count, tokens).to(device)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    print(f"bf16: {_perplexity(model, windows):.3f}", flush=True)
    plain = copy.deepcopy(model)
    with contextlib.nullcontext() if device == "cuda" else emulate_torch():
        patch(model, weights=format, group_size=group_size)
        print(
            f"the dequantized twin: {(twin := _perplexity(twin_of(model, plain), windows)):.3f}", flush=True
        )
        print(f"{format}: {(quantized := _perplexity(model, windows)):.3f}")
    sys.exit(0 if abs(quantized / twin - 1) <= _MOST_DIFFERENCE else 1)


if __name__ == "__main__":
    main()
