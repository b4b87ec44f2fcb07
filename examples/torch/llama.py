"""Decode one token through Llama-3 8B's decoder layers under a CUDA graph, with and without gemmgen.

Exits with 1 if gemmgen's results are wrong.
"""

import copy
import inspect
import sys

import comparison
import models
import torch
import transformers

import gemmgen.torch

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}


class JoinedMLP(torch.nn.Module):
    """The gate and up projections share one product, as they do in inference servers."""

    def __init__(self, gate_up, down_proj):
        super().__init__()
        self.gate_up, self.down_proj = gate_up, down_proj

    def forward(self, x):
        gate, up = torch.nn.functional.linear(x, self.gate_up).chunk(2, -1)
        return self.down_proj(torch.nn.functional.silu(gate) * up)


class FusedMLP(JoinedMLP):
    def forward(self, x):
        return self.down_proj(gemmgen.torch.linear(x, self.gate_up, activation="swiglu"))


def join_weights(mlp):
    """Stack the gate's rows on the up projection's. Both become views, so nothing is stored twice."""
    joined = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
    mlp.gate_proj.weight.data, mlp.up_proj.weight.data = joined.chunk(2)
    return joined


def variant(layers, joined, mlp=None):
    """Copy the layers but share their parameters, and replace each MLP if `mlp` is given."""
    layers = copy.deepcopy(layers, {id(parameter): parameter for parameter in layers.parameters()})
    if mlp:
        for layer, gate_up in zip(layers, joined, strict=True):
            layer.mlp = mlp(gate_up, layer.mlp.down_proj)
    return layers


class Token:
    """Holds one new token for each sequence, and acts as the cache of its random keys and values."""

    def __init__(self, model, batch, context):
        config, device = model.config, model.device
        self.hidden = model.embed_tokens(torch.randint(config.vocab_size, (batch, 1), device=device))
        self.rotation = model.rotary_emb(self.hidden, torch.full((batch, 1), context, device=device))
        shape = 2, batch, config.num_key_value_heads, context + 1, config.head_dim
        self.past = [torch.randn(shape, dtype=model.dtype, device=device) for _ in model.layers]
        # Its keyword depends on the version of transformers.
        keywords = inspect.signature(model.layers[0].forward).parameters
        self.cache = {"cache" if "cache" in keywords else "past_key_values": self}

    def update(self, key, value, layer, *_, **__):
        """The attention calls this. It overwrites the last position, so every step does the same work."""
        keys, values = self.past[layer].to(key.dtype)
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values

    def decode(self, layers, dtype=torch.bfloat16):
        hidden, rotation = self.hidden.to(dtype), tuple(x.to(dtype) for x in self.rotation)
        for layer in layers:
            hidden = layer(hidden, position_embeddings=rotation, **self.cache)
        return hidden


def capture(token, layers):
    """Return a function that repeats the step, and the result of one repeat."""
    result = token.decode(layers)  # compiles and loads every kernel
    if not result.is_cuda:
        return lambda: token.decode(layers), result
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = token.decode(layers)
    result.fill_(torch.nan)
    graph.replay()
    return graph.replay, result


def parse_options(arguments):
    parser = models.make_parser(__doc__)
    parser.add_argument("--batch", type=comparison.positive, nargs="+", default=[1, 16], help="sequences")
    parser.add_argument("--compile", choices=("mlp", "none"), default="mlp", help="what torch.compile takes")
    parser.add_argument("--context", type=comparison.positive, default=511, help="tokens already cached")
    return parser.parse_args(arguments)


@torch.no_grad()
def main(arguments=None):
    options = parse_options(arguments)
    model = models.load_model(options, transformers.AutoModel, transformers.LlamaConfig(**LLAMA_3_8B))
    config, layers = model.config, model.eval().layers
    if config.hidden_act != "silu" or config.mlp_bias:
        comparison.refuse("the fused MLP is written for SiLU and no bias")
    print(f"Llama: {len(layers)} layers of {config.hidden_size}, {options.context} tokens cached, bf16")

    joined = [join_weights(layer.mlp) for layer in layers]
    baselines = {"PyTorch": layers, "PyTorch, joined": variant(layers, joined, JoinedMLP)}
    ours = {"patched": variant(layers, joined), "patched, SwiGLU fused": variant(layers, joined, FusedMLP)}
    if options.compile == "mlp":  # The backend finds SwiGLU by itself, and needs no joined weight.
        for side, name in ((baselines, "MLP compiled"), (ours, "patched, MLP compiled")):
            side[name] = variant(layers, joined)
            for layer in side[name]:
                layer.mlp.compile(backend=models.backend_for(options, side is ours), dynamic=False)
    for name, each in ours.items():
        print(f"{name}: {models.patch_all(each)}")

    verdicts = []
    for batch in options.batch:
        token, steps, errors = Token(model, batch, options.context), {}, {}
        # One layer at a time, to spare 28 GB.
        exact = token.decode((copy.deepcopy(layer).float() for layer in layers), torch.float32)
        for name, each in (baselines | ours).items():
            steps[name], result = capture(token, each)
            errors[name] = comparison.relative_error([result], [exact])
        print(f"Batch {batch}, relative error against fp32:")
        verdicts += [comparison.compare_errors(name, errors[name], errors["PyTorch"]) for name in ours]
        print(f"Batch {batch}, a step{' under a CUDA graph' * exact.is_cuda}:")
        comparison.print_times(comparison.race(steps, options), baselines)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
