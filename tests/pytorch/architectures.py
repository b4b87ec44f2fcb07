"""Check the backend on small models of transformers and timm, in training and in inference.

`python -m tests.pytorch.architectures [NAME ...]` runs them on a GPU, or on the emulator where PyTorch has
none. The emulator takes too long for every commit, so among the tests only those in tests/gpu run them.
"""

import contextlib
import copy
import sys

import pytest
import torch

from tests.pytorch import sites
from tests.pytorch.emulated import emulate_torch

_MOST_ERROR_RATIO = 1.5  # to eager PyTorch's own error in bf16
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOKENS = {"vocab_size": 72, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_SIZES, **_TOKENS, "num_key_value_heads": 1}


def _text(name, kind="AutoModelForCausalLM", attention="sdpa", **settings):
    def build():
        transformers = pytest.importorskip("transformers")
        config = transformers.AutoConfig.for_model(name, **settings)
        config.use_cache = False
        model = getattr(transformers, kind).from_config(config, attn_implementation=attention)
        tokens = torch.randint(3, config.vocab_size, (2, 12))
        return model, {"input_ids": tokens} | ({"decoder_input_ids": tokens} if "Seq2Seq" in kind else {})

    return build


def _image(name, **settings):
    def build():
        model = pytest.importorskip("timm").create_model(name, num_classes=24, **settings)
        return model, {"x": torch.randn(2, 3, 32, 32)}

    return build


_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
ARCHITECTURES = {
    "gpt2": _text("gpt2", n_embd=64, n_layer=1, n_head=2, **_TOKENS),
    "llama": _text("llama", **_DECODER),
    "gemma2": _text("gemma2", attention="eager", head_dim=32, **_DECODER),
    "phi3": _text("phi3", **_DECODER),
    "qwen3": _text("qwen3", head_dim=32, **_DECODER),
    "gpt_neox": _text("gpt_neox", **_SIZES, **_TOKENS),
    "bloom": _text("bloom", attention="eager", hidden_size=64, n_layer=1, n_head=2, **_TOKENS),
    "mixtral": _text("mixtral", **_DECODER, **_EXPERTS),
    "bert": _text("bert", "AutoModelForMaskedLM", **_SIZES, **_TOKENS),
    "t5": _text(
        "t5",
        "AutoModelForSeq2SeqLM",
        "eager",
        d_model=64,
        d_ff=96,
        d_kv=32,
        num_layers=1,
        num_heads=2,
        feed_forward_proj="gated-gelu",  # With ReLU, one rounding across 0 decides the gradients' error.
        **_TOKENS,
    ),
    "vit": _image("vit_tiny_patch16_224", img_size=32, patch_size=8, embed_dim=48, depth=1, init_values=0.5),
    "swin": _image(
        "swin_tiny_patch4_window7_224", img_size=32, window_size=4, embed_dim=24, depths=(2,), num_heads=(3,)
    ),
    "convnext": _image(
        "convnext_nano", depths=(1, 1, 1, 1), dims=(16, 16, 32, 32), conv_mlp=False, ls_init_value=0.5
    ),
}


def _results(model, inputs, dtype, device, compiles=False):
    """Return the result in inference, that in training, and all the gradients. Dropout stays off."""
    model = copy.deepcopy(model).to(device, dtype).eval()
    inputs = {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in inputs.items()}
    called = torch.compile(model, backend="gemmgen") if compiles else model

    def forward():
        result = called(**inputs)
        return result if isinstance(result, torch.Tensor) else result.logits

    with torch.no_grad():
        inferred = forward()
    trained = forward()
    trained.backward(torch.randn(trained.shape, generator=torch.Generator().manual_seed(0)).to(trained))
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return [each.detach().double() for each in (inferred, trained, torch.cat(gradients))]


def check_architecture(name, device, launches):
    """Return each error over that of eager PyTorch in bf16, both against fp32."""
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name]()
    model.bfloat16()  # so that all three runs start from the same weights
    inputs = {key: x.bfloat16() if x.is_floating_point() else x for key, x in inputs.items()}
    exact, eager = (_results(model, inputs, dtype, device) for dtype in (torch.float32, torch.bfloat16))
    found = _results(model, inputs, torch.bfloat16, device, compiles=True)
    ratios = [((x - z).norm() / (y - z).norm()).item() for x, y, z in zip(found, eager, exact, strict=True)]
    assert all(ratio <= _MOST_ERROR_RATIO for ratio in ratios), ratios
    assert {*launches.epilogues} - {"out: acc", "out: acc + x0[n]"}, "nothing was fused"
    return ratios


def main(names):
    if unknown := [name for name in names if name not in ARCHITECTURES]:
        sys.exit(f"there is no architecture {unknown[0]}; there are {', '.join(ARCHITECTURES)}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with emulate_torch() if device == "cpu" else contextlib.nullcontext():
        for name in names or ARCHITECTURES:
            with sites.watch(sites.on_emulator) if device == "cpu" else sites.watch() as launches:
                ratios = " ".join(f"{ratio:.2f}" for ratio in check_architecture(name, device, launches))
                counts = f"{len(launches)} launches of {len({*launches.epilogues})} epilogues"
                print(f"{name}: {counts}; errors over eager's: {ratios}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
