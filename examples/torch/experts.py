"""Run a mixture-of-experts layer and its gradients in one CUDA graph, whose routing changes on each replay.

    python examples/torch/experts.py

The routing never reaches the host: gemmgen sorts the tokens by expert on the device.
"""

import sys
from collections.abc import Callable

import torch
from torch import Tensor

import gemmgen.torch

TOKENS, HIDDEN, INNER = 512, 1024, 1536
EXPERTS, CHOSEN = 16, 2  # of the layer, and by each token
REPLAYS = 6
# The norm of an error over that of its result. A few roundings to bf16 make about 0.005.
MOST_ERROR = 0.015


def draw_weights(*shape: int) -> Tensor:
    """As in a checkpoint, a weight has a row for each output."""
    return (torch.randn(shape, device="cuda") * shape[-1] ** -0.5).bfloat16()


def draw_tokens(router: Tensor, replay: int) -> Tensor:
    """Each replay leans further towards a few experts, until others get no token."""
    favoured = router[torch.randperm(EXPERTS)[:3].tolist()].float().sum(0)
    return (torch.randn(TOKENS, HIDDEN, device=favoured.device) + replay * favoured).bfloat16()


def route(x: Tensor, router: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's experts, and their shares of its result."""
    scores, chosen = (x @ router.T).float().topk(CHOSEN)
    return chosen, scores.softmax(-1)


def reference(x: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Compute the layer with PyTorch alone, one expert at a time and in fp32."""
    x, gate_up, down = x.float(), gate_up.float(), down.float()
    total = torch.zeros_like(x)
    for expert in range(EXPERTS):
        tokens, choices = torch.nonzero(chosen == expert, as_tuple=True)
        gate, up = (x[tokens] @ gate_up[expert].T).chunk(2, dim=-1)
        result = (torch.nn.functional.silu(gate) * up) @ down[expert].T
        total[tokens] += shares[tokens, choices, None] * result
    return total


def step(layer: Callable[..., Tensor], chosen: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Return the layer's result, and the gradients of its input, its weights and the shares."""
    x, gate_up, down, shares = leaves = [each.detach().requires_grad_() for each in tensors]
    y = layer(x, gate_up, down, chosen, shares)
    return [y.detach(), *torch.autograd.grad(y.float().square().sum(), leaves)]


def largest_error(results: list[Tensor], expected: list[Tensor]) -> float:
    pairs = zip(results, expected, strict=True)
    return (
        torch.stack([(own.float() - right).norm() / right.float().norm() for own, right in pairs])
        .max()
        .item()
    )


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this example needs a GPU, and PyTorch finds none")
    torch.manual_seed(0)
    router = draw_weights(EXPERTS, HIDDEN)
    gate_up, down = draw_weights(EXPERTS, 2 * INNER, HIDDEN), draw_weights(EXPERTS, HIDDEN, INNER)
    x = draw_tokens(router, 0)
    chosen, shares = route(x, router)
    step(gemmgen.torch.experts, chosen, x, gate_up, down, shares)  # compiles and loads the kernels

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # anything that waited for the device would fail here
        chosen, shares = route(x, router)
        results = step(gemmgen.torch.experts, chosen, x, gate_up, down, shares)

    for replay in range(REPLAYS):
        x.copy_(draw_tokens(router, replay))
        graph.replay()
        error = largest_error(results, step(reference, chosen, x, gate_up, down, shares))
        loads = chosen.flatten().bincount(minlength=EXPERTS).tolist()
        print(f"replay {replay}: error {error:.4f}, rows of each expert {loads}")
        if not error <= MOST_ERROR:  # true for NaN
            sys.exit(f"that is above {MOST_ERROR}")
    print("every replay agrees with PyTorch")


if __name__ == "__main__":
    main()
