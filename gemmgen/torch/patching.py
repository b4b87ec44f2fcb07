"""`patch` decides which of a model's layers go to gemmgen, and `unpatch` gives them back."""

import sys
import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from gemmgen.errors import UsageError
from gemmgen.torch.loss_models import defer, has_other_hooks, is_causal_model, is_model, remove_hook
from gemmgen.torch.moe.models import is_experts, module_objection
from gemmgen.torch.quantized.converting import Quantizer, turn_off_fast_paths
from gemmgen.torch.quantized.modules import QuantizedModule
from gemmgen.torch.report import Report, make_report
from gemmgen.torch.routing import CONV1D_HOME, has_foreign_forward, is_routed, route, unroute
from gemmgen.torch.support import is_plain, objection


def _routable_classes() -> tuple[type, ...]:
    """No model can hold a `Conv1D` unless transformers has been imported."""
    return (nn.Linear, sys.modules[CONV1D_HOME].Conv1D) if CONV1D_HOME in sys.modules else (nn.Linear,)


def _is_linear(module: nn.Module) -> bool:
    """A quantized layer is often linear in name alone. An adapter only wraps layers that count themselves."""
    if isinstance(module, _routable_classes()):
        return True
    return type(module).__name__.endswith("Linear") and not any(map(_is_linear, module.children()))


def _is_layer(module: nn.Module) -> bool:
    return _is_linear(module) or is_experts(module) or isinstance(module, QuantizedModule)


def _layer_objection(layer: nn.Module) -> str:
    kind = type(layer)
    if nn.utils.parametrize.is_parametrized(layer):
        return "it is parametrized"
    if kind is nn.modules.linear.NonDynamicallyQuantizableLinear:
        return "MultiheadAttention uses its weight without calling it"
    if kind not in _routable_classes() and not is_experts(layer):
        return f"it is a {kind.__module__}.{kind.__qualname__}, which may compute something else"
    if has_foreign_forward(layer):
        return "its forward method has been replaced"
    return ""


def _parameter_objection(layer: nn.Module) -> str:
    if is_experts(layer):
        return module_objection(layer)
    weight = layer.weight
    for name, tensor in (("weight", weight), ("bias", layer.bias)):
        if tensor is not None and not is_plain(tensor):
            return f"its {name} is not a plain dense tensor ({type(tensor).__name__}, {tensor.layout})"
    return str(objection(weight.device, weight.dtype))


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"{function} takes a torch.nn.Module, not a {type(model).__name__}")


def _skipped(model: nn.Module, skip: str | Iterable[str]) -> dict[int, str]:
    """Return the reason for each layer that `skip` matches under any of its names, by the layer's id."""
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str | bytes) else [skip]
    layers = {name: each for name, each in model.named_modules(remove_duplicate=False) if _is_layer(each)}
    reasons: dict[int, str] = {}
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise UsageError(f"skip takes patterns of layer names, such as '*.down_proj', not {pattern!r}")
        names = [name for name in layers if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not names:
            message = f"skip={pattern!r} matches no linear layer; a pattern matches from the start of a name"
            warnings.warn(f"{message}, as '*.down_proj' does", stacklevel=3)
        reasons |= {id(layers[name]): f"it matches skip={pattern!r}" for name in names}
    return reasons


def _fuse_loss(model: nn.Module, skipped: dict[int, str]) -> str:
    """Fuse one causal model's loss. Return why PyTorch computes it for now, or an empty string."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return f"its head is a {type(head).__module__}.{type(head).__qualname__}, not a torch.nn.Linear"
    for name, inner in model.named_modules():
        if name and is_causal_model(inner) and inner.get_output_embeddings() is head:
            return f"its head belongs to {name}, which fuses a loss only if it is given the labels"
    if reason := skipped.get(id(head)) or _layer_objection(head):
        return f"PyTorch runs its head, since {reason}"
    if has_foreign_forward(model) and not is_routed(model):
        return "its forward method has been replaced"
    route(model)
    head.register_forward_pre_hook(defer)
    # Each call looks at these again.
    if reason := _parameter_objection(head):
        return f"PyTorch runs its head, since {reason}"
    return "its head has hooks, which need the logits" if has_other_hooks(head) else ""


def _fuse_losses(model: nn.Module, skipped: dict[int, str]) -> dict[str, str]:
    """A wrapper, such as peft's, holds the causal model as a child."""
    reasons = {
        name: _fuse_loss(each, skipped) for name, each in model.named_modules() if is_causal_model(each)
    }
    return reasons or {"": "it is not one of transformers' causal language models"}


def patch(
    model: nn.Module,
    *,
    loss: bool = False,
    weights: str | None = None,
    group_size: int | None = None,
    skip: str | Iterable[str] = (),
) -> Report:
    """Route the model's linear layers and transformers' experts through gemmgen, in place.

    Types, parameters and hooks are kept. `skip` holds shell-style patterns. A layer is left to PyTorch if one
    matches its name or a parent's. With `loss`, a causal model of transformers that gets labels uses
    `linear_cross_entropy`, and returns None for its logits. `weights` names a format, to which the routed
    layers are quantized for good.
    """
    _check_model("patch", model)
    if not isinstance(loss, bool):
        raise UsageError(f"loss must be True or False, not {loss!r}")
    if weights is None and group_size is not None:
        raise UsageError("group_size is for quantized weights; pass a format too, as in weights='int4'")
    quantizer = None if weights is None else Quantizer(model, weights, group_size, keeps_heads=loss)
    skipped, routed, left = _skipped(model, skip), [], {}
    for name, layer in model.named_modules():
        remove_hook(layer)
        if is_model(layer) and not loss:
            unroute(layer)
        if not _is_layer(layer):
            continue
        if quantizer and id(layer) not in skipped and not _layer_objection(layer):
            quantizer.convert(name, layer)
        if isinstance(layer, QuantizedModule):
            reason = ""
        elif reason := skipped.get(id(layer)) or ("" if is_routed(layer) else _layer_objection(layer)):
            unroute(layer)
        else:
            route(layer)
            # Each call looks at the parameters again, so the model may still be moved or converted.
            reason = _parameter_objection(layer)
        if reason:
            left[name] = reason
        else:
            routed.append(name)
    if quantizer:
        turn_off_fast_paths(model)
    return make_report(
        model, routed, left, _fuse_losses(model, skipped) if loss else {}, quantizer.left if quantizer else {}
    )


def unpatch(model: nn.Module) -> None:
    """Give every layer of the model back to PyTorch, in place."""
    _check_model("unpatch", model)
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedModule):
            raise UsageError(
                f"{name or 'the model'} is quantized, which cannot be undone; load the model again"
            )
    for layer in model.modules():
        remove_hook(layer)
        unroute(layer)
