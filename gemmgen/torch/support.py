"""These checks say which tensors gemmgen takes. torch.compile traces all but the constant answers."""

import functools
import os

import torch
from torch import Tensor

from gemmgen.api.selection import complete_for
from gemmgen.errors import Error, UsageError
from gemmgen.language.reader import read_schedule
from gemmgen.torch.private import (
    TRACED_TENSORS,
    fp32_precision,
    has_autocast,
    has_storage,
    is_transformed,
    is_zero_tensor,
)

REAL = (Tensor, torch.nn.Parameter)
# Any other subclass may give `linear` a meaning of its own, as sharded and quantized tensors do.
_PLAIN = (*REAL, *TRACED_TENSORS)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDEX_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested


def has_its_values(tensor: Tensor) -> bool:
    """Return whether the tensor's memory can be read as it is."""
    return type(tensor) in REAL and has_storage(tensor) and not (tensor.is_neg() or is_zero_tensor(tensor))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Ask outside the trace, since some versions of Dynamo answer yes under torch.compile too."""
    return bool(torch.compiler.is_exporting())


def _refusal(index: int, dtype: str) -> str:
    try:
        complete_for(read_schedule({"dtype": dtype}), device=index)
    except Error as error:
        return str(error)
    return ""


@functools.cache
def _has_tf32(device: torch.device) -> bool:
    return not _refusal(device.index or 0, "tf32")


def allows_tf32() -> bool:
    return bool(
        # This is `torch.backends.cuda.matmul.fp32_precision`, which reflects the older switches too.
        fp32_precision("cuda", "matmul") == "tf32"
        # NVIDIA's libraries let 0 overrule the program.
        and os.environ.get("NVIDIA_TF32_OVERRIDE", "1") == "1"
    )


def uses_tf32(device: torch.device) -> bool:
    """Return whether PyTorch's own fp32 products round their inputs to tf32 on this GPU."""
    return allows_tf32() and _has_tf32(device)


@functools.cache
def _objection(device: torch.device, dtype: torch.dtype) -> str:
    if dtype not in _DTYPES:
        return f"it is {dtype}, and gemmgen.torch takes bfloat16, float16, float32 and float64"
    if device.type != "cuda" or torch.version.hip:
        return f"it is on {device}, not on an NVIDIA GPU"
    return _refusal(device.index, str(dtype))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def objection(device: torch.device, dtype: torch.dtype) -> str:
    """Return why there is no kernel for such a tensor, or an empty string if there is one."""
    return _objection(device, dtype)


def autocast_type(x: Tensor) -> torch.dtype | None:
    """Return the type that autocast gives products on this tensor's device, or None if it is off."""
    is_on = has_autocast() and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_on else None


def check_beside(x: Tensor, name: str, value: Tensor, is_factor: bool = True) -> None:
    """Refuse a tensor on another device than x, or a factor of another type."""
    if value.device != x.device:
        raise UsageError(f"x is on {x.device} but {name} is on {value.device}")
    if is_factor and value.dtype is not x.dtype and not has_autocast():
        raise UsageError(f"x is {x.dtype} but {name} is {value.dtype}; convert one, or use autocast")


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype is not torch.float64 else tensor


def _autocast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Share autocast's one copy of a parameter, which only an op that autocast knows can reach."""
    if weight.requires_grad and weight.is_leaf and not torch.compiler.is_compiling():
        weight = torch.einsum("ij->ij", weight)  # This computes nothing, and returns a view of that copy.
    return _autocast(weight, dtype)


def fits(x: Tensor, weight: Tensor, bias: Tensor | None, k_axis: int) -> bool:
    """Return whether the shapes and devices agree, and the GPU has a kernel for the weight's type."""
    device, shape, sizes = x.device, x.shape, weight.shape
    if len(sizes) != 2 or not shape or shape[-1] != sizes[k_axis] or weight.device != device:
        return False
    if bias is not None and (bias.shape != (sizes[1 - k_axis],) or bias.device != device):
        return False
    return not objection(device, weight.dtype)


def accept(
    x: Tensor, weight: Tensor, bias: Tensor | None, k_axis: int
) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Return x, the weight as KxN and the bias, after autocast. None leaves the call to PyTorch."""
    if not (is_plain(x) and is_plain(weight) and (bias is None or is_plain(bias))) or is_transformed():
        return None
    if not fits(x, weight, bias, k_axis):
        return None
    if (lower := autocast_type(x)) is not None:
        if objection(x.device, lower):
            return None
        x, weight = _autocast(x, lower), _autocast_weight(weight, lower)
        bias = None if bias is None else _autocast(bias, lower)
    dtype = weight.dtype
    if x.dtype is not dtype or (bias is not None and bias.dtype is not dtype):
        return None
    return x, weight.t() if k_axis else weight, bias
