"""These are the functions and types of PyTorch's private API that this package needs outside Inductor.

Most are aliases, since a wrapper would delay every call of a layer. `backend/inductor.py` has Inductor's.
"""

from collections.abc import Callable

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

# Tensors.
TRACED_TENSORS = (FakeTensor, FunctionalTensor)
has_storage = torch._C._has_storage
is_zero_tensor = torch.Tensor._is_zerotensor

# The state of the thread.
has_autocast = torch._C._is_any_autocast_enabled
has_function_mode = torch._C._is_torch_function_mode_enabled
without_function_modes = torch._C.DisableTorchFunction
is_profiling = torch._C._autograd._profiler_enabled
fp32_precision = torch._C._get_fp32_precision_getter

# The dispatcher.
DispatchMode = _python_dispatch.TorchDispatchMode
count_dispatch_modes = torch._C._len_torch_dispatch_stack
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
push_mode, pop_mode = _python_dispatch._push_mode, _python_dispatch._pop_mode
dispatch_key = torch._C._parse_dispatch_key
has_key = torch._C._dispatch_tls_is_dispatch_key_included
switch_key = torch._C._dispatch_tls_set_dispatch_key_included

# Autograd.
PRODUCT_NODES = (torch._C._functions.AddmmBackward0, torch._C._functions.MmBackward0)
top_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
will_execute = torch._C._will_engine_execute_node
wants_every_gradient = torch.autograd._is_checkpoint_valid

# Dynamo.
graph_break = torch._dynamo.graph_break
register_backend = torch._dynamo.register_backend


def keep_dynamo_out(*functions: Callable[..., object]) -> None:
    """Do as `torch.compiler.disable` would, but without a wrapper that every product pays for."""
    for function in functions:
        set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def is_transformed() -> bool:
    """Return whether torch.func, forward-mode differentiation or torch.jit.trace needs PyTorch's ops."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state()
    )
