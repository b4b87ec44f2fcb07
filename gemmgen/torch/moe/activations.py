"""This table holds the experts' activations. Each joins the product before it and that of its gradient.

`forward` takes x by slot, and writes the inner activations and any pre-activation that it is given.
`backward` takes the result's gradient by slot. `in_pytorch` is the activation alone.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gemmgen.runtime.libraries import torch_dtype_name
from gemmgen.torch.moe.products import launch_biased, launch_grouped
from gemmgen.torch.moe.slots import VECTOR_BYTES
from gemmgen.torch.small_kernel import SmallKernel

_GATE_WARPS = 8


class SlotGradients(NamedTuple):
    """These have a row for each slot."""

    of_pre: Tensor
    weighted: Tensor | None  # the inner activations times the routing weight, if `down` needs a gradient
    of_shares: Tensor


class Curve(NamedTuple):
    """This is a function of one value, `z`, in PyTorch and in the epilogue language."""

    in_pytorch: Callable[[Tensor], Tensor]
    forward: str
    backward: str  # lines that define its `value` and its `slope`


_LINEAR, _CUBIC = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715
_SILU = Curve(
    functional.silu, "silu(z)", "let t: sigmoid(z); let value: z * t; let slope: t + value * (1 - t)"
)
_GELU = Curve(
    functional.gelu,
    "gelu(z)",
    f"let t: 0.5 + 0.5 * erf(z * {math.sqrt(0.5)}); let value: z * t; "
    f"let slope: t + z * {1 / math.sqrt(2 * math.pi)} * exp2(z * z * {-0.5 * math.log2(math.e)})",
)
_GELU_TANH = Curve(
    lambda z: functional.gelu(z, approximate="tanh"),
    "gelu_tanh(z)",
    f"let t: sigmoid(z * ({_LINEAR} + {_CUBIC} * z * z)); let value: z * t; "
    f"let slope: t + value * (1 - t) * ({_LINEAR} + {3 * _CUBIC} * z * z)",
)
_RELU = Curve(torch.relu, "relu(z)", "let value: relu(z); let slope: z > 0")
_RELU2 = Curve(
    lambda z: torch.relu(z).square(),
    "relu(z) * relu(z)",
    "let value: relu(z) * relu(z); let slope: 2 * relu(z)",
)


def _launch_backward(
    lines: str,
    gradient: Any,
    down: Tensor,
    offsets: Tensor,
    shares: Tensor,
    with_weighted: bool,
    **arrays: Tensor,
) -> tuple[Tensor | None, Tensor]:
    """The lines see `upstream`, the gradient of the inner activations, and define those as `inner`."""
    weighted = down.new_empty(len(shares), down.shape[2]) if with_weighted else None
    of_shares = torch.empty_like(shares)
    epilogue = f"let upstream: acc * shares[m]; {lines}"
    epilogue += "; weighted: inner * shares[m]" * with_weighted + "; of_shares[m]: sum(acc * inner)"
    launch_grouped(
        epilogue, gradient, down, offsets, shares=shares, weighted=weighted, of_shares=of_shares, **arrays
    )
    return weighted, of_shares


@dataclass(frozen=True)
class Ungated:
    curve: Curve
    halves: ClassVar[int] = 1  # so many columns of the pre-activation make one inner activation

    def in_pytorch(self, pre: Tensor) -> Tensor:
        return self.curve.in_pytorch(pre)

    def forward(
        self, x: Any, gate_up: Tensor, bias: Tensor | None, offsets: Tensor, inner: Tensor, pre: Tensor | None
    ) -> None:
        z = "acc" if bias is None else "acc + bias[group, n]"
        lines = f"{'let ' * (pre is None)}z: {z}; out: {self.curve.forward}"
        launch_grouped(lines, x, gate_up.mT, offsets, inner, bias=bias, z=pre)

    def backward(
        self, gradient: Any, down: Tensor, pre: Tensor, offsets: Tensor, shares: Tensor, with_weighted: bool
    ) -> SlotGradients:
        lines = f"let z: pre[m, n]; {self.curve.backward}; let inner: value; out: upstream * slope"
        of_pre = torch.empty_like(pre)
        others = _launch_backward(lines, gradient, down, offsets, shares, with_weighted, pre=pre, out=of_pre)
        return SlotGradients(of_pre, *others)


@dataclass(frozen=True)
class Gated:
    """The curve of the first half of the columns multiplies the second half."""

    curve: Curve
    halves: ClassVar[int] = 2

    def in_pytorch(self, pre: Tensor) -> Tensor:
        gate, up = pre.chunk(2, -1)
        return self.curve.in_pytorch(gate) * up

    def forward(
        self, x: Any, gate_up: Tensor, bias: Tensor | None, offsets: Tensor, inner: Tensor, pre: Tensor | None
    ) -> None:
        z, u = ("gate", "up") if bias is None else ("gate + bias[group, gate]", "up + bias[group, up]")
        let, halves = ("let ", (None, None)) if pre is None else ("", pre.tensor_split(2, 1))
        lines = f"{let}z: {z}; {let}u: {u}; out: {self.curve.forward} * u"
        launch_grouped(lines, x, gate_up.mT, offsets, inner, bias=bias, z=halves[0], u=halves[1])

    def backward(
        self, gradient: Any, down: Tensor, pre: Tensor, offsets: Tensor, shares: Tensor, with_weighted: bool
    ) -> SlotGradients:
        lines = (
            f"let z: pre[m, n]; {self.curve.backward}; let inner: value * u[m, n]; "
            "out: upstream * u[m, n] * slope; of_u: upstream * value"
        )
        of_pre = torch.empty_like(pre)
        halves = *pre.tensor_split(2, 1), *of_pre.tensor_split(2, 1)
        arrays = dict(zip(("pre", "u", "out", "of_u"), halves, strict=True))
        return SlotGradients(
            of_pre, *_launch_backward(lines, gradient, down, offsets, shares, with_weighted, **arrays)
        )


@dataclass(frozen=True)
class Interleaved:
    """This is gpt-oss's clamped gate, whose columns alternate. It runs as a kernel of its own."""

    alpha: float
    limit: float
    halves: ClassVar[int] = 2

    def in_pytorch(self, pre: Tensor) -> Tensor:
        gate, up = pre[:, ::2].clamp(max=self.limit), pre[:, 1::2].clamp(-self.limit, self.limit)
        return (up + 1) * gate * torch.sigmoid(self.alpha * gate)

    def _launch(self, symbol: str, offsets: Tensor, pre: Tensor, *others: Tensor) -> None:
        kernel, slots = gate_kernel(self, symbol, len(offsets), pre.shape[1] // 2, pre.dtype), len(pre)
        if slots:
            kernel.launch(-(-slots // _GATE_WARPS), slots, offsets, pre, *others)

    def forward(
        self, x: Any, gate_up: Tensor, bias: Tensor | None, offsets: Tensor, inner: Tensor, pre: Tensor | None
    ) -> None:
        pre = inner.new_empty(len(inner), gate_up.shape[1]) if pre is None else pre
        self._launch("experts_gate", offsets, launch_biased(x, gate_up.mT, bias, offsets, pre), inner)

    def backward(
        self, gradient: Any, down: Tensor, pre: Tensor, offsets: Tensor, shares: Tensor, with_weighted: bool
    ) -> SlotGradients:
        inner = launch_biased(gradient, down, None, offsets, pre.new_empty(len(pre), down.shape[2]))
        of_pre, of_shares = torch.empty_like(pre), torch.empty_like(shares)
        self._launch("experts_gate_gradients", offsets, pre, shares, inner, of_pre, of_shares)
        return SlotGradients(of_pre, inner if with_weighted else None, of_shares)


@functools.cache
def gate_kernel(gate: Interleaved, symbol: str, experts: int, width: int, dtype: torch.dtype) -> SmallKernel:
    element, length = torch_dtype_name(dtype), math.gcd(width, VECTOR_BYTES // dtype.itemsize // 2)
    constants = {"element": element, "experts": experts, "length": length, "vectors": width // length}
    return SmallKernel("experts/gate", symbol, 32 * _GATE_WARPS, 0, [element], **constants, **vars(gate))


GPT_OSS = Interleaved(alpha=1.702, limit=7.0)
ACTIVATIONS: dict[str, Ungated | Gated | Interleaved] = {
    "swiglu": Gated(_SILU),
    "geglu": Gated(_GELU),
    "geglu_tanh": Gated(_GELU_TANH),
    "reglu": Gated(_RELU),
    "gpt_oss": GPT_OSS,
    "silu": Ungated(_SILU),
    "gelu": Ungated(_GELU),
    "gelu_tanh": Ungated(_GELU_TANH),
    "relu": Ungated(_RELU),
    "relu2": Ungated(_RELU2),
}
