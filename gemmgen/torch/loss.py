"""This module holds `linear_cross_entropy`, and the ops by which autograd and torch.compile know it."""

import functools
import math
import numbers
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.flop_counter import register_flop_formula

from gemmgen.errors import UsageError
from gemmgen.language.messages import listed
from gemmgen.torch import loss_passes
from gemmgen.torch.launch import as_matrix
from gemmgen.torch.loss_passes import Gradients, new_sums, new_terms
from gemmgen.torch.product import define_op
from gemmgen.torch.rehearsal import rehearse_once
from gemmgen.torch.support import INDEX_TYPES, accept, check_beside, is_exporting, is_plain

_REDUCTIONS = ("mean", "sum", "none")
_FP32 = torch.finfo(torch.float32)


def _check_tensors(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> None:
    for name, value in (("x", x), ("weight", weight), ("target", target), ("bias", bias)):
        if not isinstance(value, Tensor) and (name != "bias" or value is not None):
            raise UsageError(f"{name} must be a tensor, not a {type(value).__name__}")
    if weight.ndim != 2 or x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        need = "x must have shape (..., hidden) and weight (classes, hidden)"
        raise UsageError(f"{need}, but they have {tuple(x.shape)} and {tuple(weight.shape)}")
    if target.dtype not in INDEX_TYPES:
        raise UsageError(f"target must hold the classes' indices as integers, but is {target.dtype}")
    if target.shape != x.shape[:-1]:
        need = f"target must have shape {tuple(x.shape[:-1])}, with a class for each row of x"
        raise UsageError(f"{need}, but has {tuple(target.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        need = f"bias must have shape {tuple(weight.shape[:1])}, with a value for each class"
        raise UsageError(f"{need}, but has {tuple(bias.shape)}")
    check_beside(x, "target", target, is_factor=False)


def _check_parameters(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """A subclass, such as a quantized weight, may have rules of its own."""
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None and is_plain(x) and is_plain(value):
            check_beside(x, name, value)


def _check_options(ignore_index: int, reduction: str, label_smoothing: float, softcap: float | None) -> None:
    if not (isinstance(ignore_index, numbers.Integral) and -(2**63) <= ignore_index < 2**63):
        raise UsageError(f"ignore_index must be an integer that int64 holds, not {ignore_index!r}")
    if reduction not in _REDUCTIONS:
        raise UsageError(f"reduction must be {listed(_REDUCTIONS)}, not {reduction!r}")
    if not (isinstance(label_smoothing, numbers.Real) and 0 <= label_smoothing <= 1):
        raise UsageError(f"label_smoothing must be a number from 0 to 1, not {label_smoothing!r}")
    if softcap is not None and not (isinstance(softcap, numbers.Real) and _FP32.tiny <= softcap <= _FP32.max):
        raise UsageError(f"softcap must be None or a positive, finite number, not {softcap!r}")


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """Compute `cross_entropy(linear(x, weight, bias).float(), target)`, a chunk of tokens at a time.

    `softcap` replaces each logit y by `softcap * tanh(y / softcap)`. PyTorch computes whatever gemmgen has no
    kernel for.
    """
    _check_tensors(x, weight, target, bias)
    _check_parameters(x, weight, bias)
    _check_options(ignore_index, reduction, label_smoothing, softcap)
    ignore_index, smoothing = int(ignore_index), float(label_smoothing)
    softcap = None if softcap is None else float(softcap)
    shape, x, target = target.shape, as_matrix(x), target.reshape(-1).long()
    is_served = is_plain(target) and x.numel() > 0 and weight.numel() > 0 and x.dtype is not torch.float64
    if not is_served or (operands := accept(x, weight, bias, 1)) is None:
        logits = functional.linear(x, weight, bias)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        loss = functional.cross_entropy(
            logits, target, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing
        )
        return loss.view(shape) if reduction == "none" else loss

    x, weight, bias = operands[0], operands[1].t(), operands[2]
    arguments = x, weight, bias, target, ignore_index, softcap
    wanted = [
        torch.is_grad_enabled() and each is not None and each.requires_grad for each in (x, weight, bias)
    ]
    if any(wanted) and not (reduction == "none" or smoothing or x.dtype is torch.float16 or is_exporting()):
        rows = loss_passes.chunk_rows(x.shape[0])
        total = torch.ops.gemmgen.begin_loss.default(*arguments, rows, wanted)[0]
    else:
        losses = torch.ops.gemmgen.losses.default(*arguments, smoothing)[0]
        if reduction == "none":
            return losses.view(shape)
        total = losses.sum()
    if reduction == "sum":
        return total
    count = (target != ignore_index).sum()
    # With nothing to average, the loss is NaN and its gradients are 0, as in PyTorch.
    return torch.where(count > 0, total, math.nan) / count


def _check_first_order() -> None:
    if torch.is_grad_enabled():
        raise UsageError(
            "linear_cross_entropy has no second derivative; for create_graph=True, use "
            "torch.nn.functional.cross_entropy on the logits"
        )


def _wanted_of(gradients: Gradients, wanted: list[bool]) -> list[Tensor | None]:
    of_x, of_weight, of_bias = gradients
    return [
        each if want else None
        for each, want in zip((of_x, of_weight, of_bias.squeeze(1)), wanted, strict=True)
    ]


def _save_begun(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])
    ctx.wanted = inputs[-1]


def _finish(ctx: Any, upstream: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    _check_first_order()
    if upstream is None:
        return (None,) * 8
    gradients = torch.ops.gemmgen.finish_loss.default(upstream, *ctx.saved_tensors)
    return *_wanted_of(gradients, ctx.wanted), *(None,) * 5


def _save_losses(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], *inputs[:4])
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, upstream: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
    _check_first_order()
    wanted = list(ctx.needs_input_grad[:3])
    gradients = torch.ops.gemmgen.loss_gradients.default(upstream, *ctx.saved_tensors, *ctx.options, wanted)
    return *_wanted_of(gradients, wanted), *(None,) * 4


def _form(x: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None) -> tuple[object, ...]:
    return x.device, x.dtype, weight.shape, bias is None, softcap is None


def _begin(x: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
    begin = functools.partial(loss_passes.begin, x, weight, bias, *others)
    _, _, softcap, _, wanted = others
    # The total stands in for the upstream gradient.
    rehearse_once(("begin", *_form(x, weight, bias, softcap), *wanted), lambda: loss_passes.finish(*begin()))
    return begin()


def _gradients(*arguments: Any) -> Gradients:
    gradients = functools.partial(loss_passes.gradients, *arguments)
    _, _, x, weight, bias, _, _, softcap, _, wanted = arguments
    rehearse_once(("gradients", *_form(x, weight, bias, softcap), *wanted), gradients)
    return gradients()


def _fake_begin(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    (tokens, width), classes, (rows, wanted) = x.shape, weight.shape[0], others[-2:]
    return (
        x.new_empty((), dtype=torch.float32),
        x.new_empty((tokens if wanted[0] else 0, width), dtype=torch.float32),
        *new_sums(x, classes, wanted),
        new_terms(x, classes, rows if wanted[1] or wanted[2] else 0),
        x.new_empty(rows, width),
        x.new_empty(rows, 1),
    )


def _fake_finish(upstream: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
    return tuple(saved[-1].new_empty(sums.shape) for sums in saved[:3])


def _fake_losses(x: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape[0], dtype=torch.float32) for _ in range(2))


def _fake_gradients(
    upstream: Tensor, others: Tensor, x: Tensor, weight: Tensor, *more: Any
) -> tuple[Tensor, ...]:
    shapes = x.shape, weight.shape, (weight.shape[0], 1)
    return tuple(
        x.new_empty(rows if want else 0, columns)
        for (rows, columns), want in zip(shapes, more[-1], strict=True)
    )


_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, float? softcap"
_GRADIENTS = "(Tensor, Tensor, Tensor)"
_BEGUN = "Tensor of_x, Tensor of_weight, Tensor of_bias, Tensor terms, Tensor scaled_x, Tensor scaled_ones"
define_op(
    "gemmgen::begin_loss",
    f"({_INPUTS}, SymInt rows, bool[] wanted) -> (Tensor total, {_BEGUN})",
    _begin,
    _fake_begin,
)
define_op(
    "gemmgen::finish_loss", f"(Tensor upstream, {_BEGUN}) -> {_GRADIENTS}", loss_passes.finish, _fake_finish
)
define_op(
    "gemmgen::losses", f"({_INPUTS}, float smoothing) -> (Tensor, Tensor)", loss_passes.losses, _fake_losses
)
define_op(
    "gemmgen::loss_gradients",
    f"(Tensor upstream, Tensor others, {_INPUTS}, float smoothing, bool[] wanted) -> {_GRADIENTS}",
    _gradients,
    _fake_gradients,
)
torch.library.register_autograd("gemmgen::begin_loss", _finish, setup_context=_save_begun)
torch.library.register_autograd("gemmgen::losses", _differentiate, setup_context=_save_losses)


@register_flop_formula(torch.ops.gemmgen.losses)  # type: ignore[untyped-decorator]
def _logits_flops(x: torch.Size, weight: torch.Size, *others: Any, **keywords: Any) -> int:
    return int(2 * math.prod(x) * weight[0])


@register_flop_formula(torch.ops.gemmgen.begin_loss)  # type: ignore[untyped-decorator]
def _begin_flops(x: torch.Size, weight: torch.Size, *others: Any, **keywords: Any) -> int:
    """This counts the last chunk's product too, which `finish_loss` runs."""
    return int(_logits_flops(x, weight) * (1 + sum(others[-1][:2])))


@register_flop_formula(torch.ops.gemmgen.loss_gradients)  # type: ignore[untyped-decorator]
def _gradients_flops(upstream: torch.Size, others: torch.Size, *inputs: Any, **keywords: Any) -> int:
    return int(_begin_flops(*inputs))
