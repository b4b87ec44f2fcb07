"""This module makes CPU tensors pass for those of the emulator's GPU."""

import ctypes
import functools
from contextlib import contextmanager

import pytest
import torch

import gemmgen.api.tracing  # noqa: F401 (it must mark the real `dispatch.run`, and not the stand-in below)
from gemmgen.dtypes import DTYPES, dtype_name
from gemmgen.runtime import dispatch, driver
from gemmgen.runtime.libraries import library_of
from gemmgen.runtime.taken import unwrap
from gemmgen.runtime.views import View
from gemmgen.torch import support, warm
from gemmgen.torch.quantized import linear
from gemmgen.torch.small_kernel import SmallKernel
from tests.emulated.device import emulate

# The emulator's PTX layer names a product's operands, which the small kernels do not have.
_NO_OPERANDS = (
    "struct Left { using Element = float; static constexpr bool K_MAJOR = true; };\n"
    "using Right = Left;\nusing Input = float;\n"
)


def _view(name, tensor):
    dtype = dtype_name(str(tensor.dtype).removeprefix("torch."))
    return View(tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), dtype, tensor.element_size(), 0)


class _Memory:
    """The emulator checks every access against its own allocations, so each call gets copies there."""

    def __init__(self):
        self._addresses = []

    def empty(self, like):
        dtype = getattr(torch, DTYPES[like.dtype].array_name if like.dtype in DTYPES else like.dtype)
        if not like.size:
            return torch.empty(like.shape, dtype=dtype)
        size, misalignment = like.extent()[1], like.address % 16
        self._addresses.append(driver.allocate(misalignment + size))
        buffer = (ctypes.c_char * size).from_address(self._addresses[-1] + misalignment)
        return torch.frombuffer(buffer, dtype=dtype).as_strided(like.shape, like.strides)

    def reserve(self, like):
        tensor = self.empty(like)
        self._addresses.pop()  # it outlives the call
        return tensor

    def copy_of(self, tensor):
        if not isinstance(tensor, torch.Tensor):  # a launch scalar
            return tensor
        view = _view("", tensor)
        copy = self.empty(view)
        ctypes.memmove(copy.data_ptr(), view.address, view.extent()[1])
        return copy.requires_grad_(tensor.requires_grad)

    def run(self, run, source, a, b, out, operands, stream, workspace):
        try:
            a, b, operands = unwrap(a, b, operands)
            source, b = dispatch._unpack(source, a, b)
            given = {**operands, "out": out}
            # An output that is also an operand must stay one array.
            copies = {id(x): self.copy_of(x) for x in given.values() if isinstance(x, torch.Tensor)}
            operands = {name: copies.get(id(value), value) for name, value in given.items()}
            out = operands.pop("out")
            result = run(source, self.copy_of(a), self.copy_of(b), out, operands, stream, workspace)
            for name in source.signature.outputs:
                if given.get(name) is not None:
                    given[name].copy_(copies[id(given[name])])
            return result._make(x.clone() for x in result) if isinstance(result, tuple) else result.clone()
        finally:
            self.free()

    def launch_small(self, launch, kernel, blocks, count, *tensors):
        try:
            copies = [self.copy_of(tensor) for tensor in tensors]
            launch(kernel, blocks, count, *copies)
            for tensor, copy in zip(tensors, copies, strict=True):
                if isinstance(tensor, torch.Tensor):  # behind autograd's back, as a kernel writes
                    ctypes.memmove(tensor.data_ptr(), copy.data_ptr(), _view("", tensor).extent()[1])
        finally:
            self.free()

    def free(self):
        while self._addresses:
            driver.free(self._addresses.pop())

    def _plain_copy(self, tensor):
        """Any other tensor stays as it is, for the shortcuts to turn down."""
        is_plain = tensor is not None and support.is_plain(tensor) and support.has_its_values(tensor)
        is_operand = is_plain and (tensor.is_floating_point() or tensor.dtype is torch.int8)  # packed bytes
        return self.copy_of(tensor) if is_operand and tensor.is_cpu else tensor

    def launch_again(self, launch_again, caller, *tensors):
        try:
            result = launch_again(caller, *map(self._plain_copy, tensors))
            return None if result is None else result.clone()
        finally:
            self.free()

    def remember(self, remember, layout, first, second, bias, result):
        try:
            remember(layout, *map(self._plain_copy, (first, second, bias)), result)
        finally:
            self.free()


@contextmanager
def emulate_torch():
    library, memory, objection = library_of(torch.Tensor), _Memory(), support._objection.__wrapped__

    @functools.cache
    def cpu_as_gpu(device, dtype):
        return objection(torch.device("cuda", 0) if device.type == "cpu" else device, dtype)

    with emulate(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(support, "_objection", cpu_as_gpu)
        patch.setattr(library, "view", _view)
        patch.setattr(library, "allocator", lambda like: functools.partial(memory.empty, like))
        patch.setattr(library, "reserve", lambda like, stream: memory.reserve(like))
        patch.setattr(library, "current_stream", lambda device: 0)
        patch.setattr(dispatch, "run", functools.partial(memory.run, dispatch.run))
        launch, source = SmallKernel.launch, SmallKernel.source
        patch.setattr(SmallKernel, "launch", lambda *arguments: memory.launch_small(launch, *arguments))
        patch.setattr(SmallKernel, "source", lambda *arguments: _NO_OPERANDS + source(*arguments))
        for name in ("launch_again", "remember"):
            patch.setattr(warm, name, functools.partial(getattr(memory, name), getattr(warm, name)))
        patch.setattr(linear, "remember", functools.partial(memory.remember, linear.remember))
        yield
