"""These are the steps: transformers' models in bf16, with random weights, no dropout and no optimizer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

_LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "rms_norm_eps": 1e-5}
LLAMA_8B = {**_LLAMA, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_1B = {**_LLAMA, "hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True}
_CONTEXT = 511  # tokens before the one that is decoded


@dataclass(frozen=True)
class Step:
    model: nn.Module
    forward: Callable[[nn.Module], Tensor]  # which returns the loss in training
    trains: bool = False
    is_graphed: bool = False


def _cached_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> Any:
    """Overwrite the last position of the layer's cache, so that every step does the same work."""
    module.keys[:, :, -1:], module.values[:, :, -1:] = key, value
    return sdpa_attention_forward(module, query, module.keys, module.values, None, **options)


# transformers makes no mask for an attention that it does not know. With one, SDPA loses its causal kernel.
transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
transformers.AttentionInterface.register("cached", _cached_attention)


def _make(kind: Any, config: Any, attention: str = "unmasked") -> Any:
    return kind.from_config(config, dtype=torch.bfloat16, attn_implementation=attention)


def _causal(config: Any, batch: int, length: int, adapt: Callable[[Any], Any] = lambda model: model) -> Step:
    model, tokens = (
        _make(transformers.AutoModelForCausalLM, config),
        torch.randint(config.vocab_size, (batch, length)),
    )
    model.loss_type = "ForCausalLM"  # GPT-2 would warn that it has none, which breaks the graph.
    return Step(adapt(model).train(), lambda model: model(tokens, labels=tokens, use_cache=False).loss, True)


def llama(sizes: dict[str, Any], layers: int) -> Step:
    return _causal(transformers.LlamaConfig(**sizes, num_hidden_layers=layers), 4, 2048)


def gpt2() -> Step:
    return _causal(transformers.GPT2Config(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0), 8, 1024)


def lora() -> Step:
    import peft

    def adapt(model: Any) -> Any:
        # By default each B is zero, and so is the gradient of each A.
        adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)

    return _causal(transformers.LlamaConfig(**LLAMA_1B, num_hidden_layers=2), 1, 2048, adapt)


def vit() -> Step:
    model = _make(transformers.AutoModelForImageClassification, transformers.ViTConfig(num_labels=1000))
    images = torch.randn(128, 3, 224, 224, dtype=torch.bfloat16)
    return Step(model.eval(), lambda model: model(images).logits)


def experts() -> Step:
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
    config = transformers.Qwen3MoeConfig(**sizes, norm_topk_prob=True, experts_implementation="grouped_mm")
    block = Qwen3MoeSparseMoeBlock(config).bfloat16()
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.02)
    x = torch.randn(1, 8192, 2048, dtype=torch.bfloat16, requires_grad=True)

    def forward(block: nn.Module) -> Tensor:
        x.grad = None
        return block(x).square().sum(dtype=torch.float32)

    return Step(block.train(), forward, True)


def decoder(layers: int) -> Any:
    config = transformers.LlamaConfig(**LLAMA_8B, num_hidden_layers=layers)
    return _make(transformers.AutoModelForCausalLM, config, "cached")


def decode(batch: int, is_graphed: bool, model: Any = None) -> Step:
    """The model gets new caches. By default it is a new `decoder` of 8 layers."""
    model = decoder(8) if model is None else model
    config = model.config
    shape = batch, config.num_key_value_heads, _CONTEXT + 1, config.head_dim
    for layer in model.model.layers:
        for name in ("keys", "values"):
            layer.self_attn.register_buffer(name, torch.randn(shape, dtype=torch.bfloat16))
    tokens, positions = torch.randint(config.vocab_size, (batch, 1)), torch.full((batch, 1), _CONTEXT)

    def forward(model: nn.Module) -> Tensor:
        return model(tokens, position_ids=positions, use_cache=False).logits

    return Step(model.eval(), forward, is_graphed=is_graphed)


BUILDERS: dict[str, Callable[[], Step]] = {
    "llama-8b": partial(llama, LLAMA_8B, 2),
    "llama-1b": partial(llama, LLAMA_1B, 4),
    "gpt2": gpt2,
    "vit": vit,
    "experts": experts,
    "decode-1": partial(decode, 1, True),
    "decode-16": partial(decode, 16, True),
    "decode-host": partial(decode, 1, False),
    "lora": lora,
}
