"""`DeviceArray` holds device memory for programs that use no array library."""

import contextlib
import math
import operator
import os
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from gemmgen.dtypes import DTYPES, dtype_name
from gemmgen.errors import Error, OutOfMemoryError, UsageError, out_of_memory
from gemmgen.runtime import dlpack, driver
from gemmgen.runtime.context import Context, current_device, device_of, on_device, order
from gemmgen.runtime.views import View, dense_strides, numpy_dtype, phantom


class Allocation:
    """This device memory is freed with its last reference. Freeing waits for the kernels that use it."""

    def __init__(self, size: int, device: int | None = None, purpose: str = "an array") -> None:
        with on_device(device) as context:
            with contextlib.suppress(IndexError):
                while True:
                    driver.free(context.unfreed.pop())
            try:
                self.address = driver.allocate(max(size, 1))
            except OutOfMemoryError as error:
                raise out_of_memory(error, size, context.device, purpose) from error
        self.size, self.device = size, context.device
        # At exit the driver takes everything back, and may be gone already.
        weakref.finalize(self, _free, self.address, context, os.getpid()).atexit = False


def _free(address: int, owner: Context, process: int) -> None:
    if process == os.getpid():  # a forked child has the reference, but not the memory
        # A context that has faulted or been destroyed frees nothing, and there is no caller to tell.
        with contextlib.suppress(Error), on_device(owner.device) as context:
            if context is owner:
                driver.free(address)
            else:  # if the owner was destroyed, the address may be someone else's by now
                owner.unfreed.append(address)


def _element_type(dtype: Any) -> np.dtype[Any]:
    try:
        result = numpy_dtype(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    except TypeError:
        raise UsageError(f"unknown dtype {dtype!r}; use one of {', '.join(DTYPES)} or a NumPy type") from None
    if dtype_name(result.name) not in DTYPES and (result.kind not in "biuf" or result.itemsize > 8):
        raise UsageError(f"a DeviceArray holds real numbers of up to 8 bytes, not {result}")
    return result


def _integers(name: str, values: int | Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values if isinstance(values, Sequence) else (values,)))
    except TypeError:
        raise UsageError(f"{name} must be whole numbers, not {values!r}") from None


def _shape(values: int | Sequence[int]) -> tuple[int, ...]:
    shape = _integers("shape", values)
    if any(size < 0 for size in shape):
        raise UsageError(f"shape {shape} has a negative size")
    return shape


def download(view: View, stream: int) -> np.ndarray[Any, Any]:
    """Return a copy in host memory, made after the stream's work so far."""
    element = numpy_dtype(view.dtype)
    if not view.size:
        return np.empty(view.shape, element)
    low, high = view.extent()
    span = np.empty(high - low, np.uint8)
    driver.copy(span.ctypes.data, view.address + low, high - low, stream)
    driver.synchronize_stream(stream)
    strides = [stride * view.itemsize for stride in view.strides]
    result: np.ndarray[Any, Any] = np.ndarray(view.shape, element, span, -low, strides)
    return result if span.nbytes == result.nbytes else result.copy()


class DeviceArray:
    """This is a strided view of device memory. Slicing and `.T` make further views, and never copy.

    `DeviceArray(address, shape, dtype)` wraps memory that something else owns; `strides` are in elements,
    and `owner` is kept alive. `empty`, `zeros` and `from_numpy` allocate.
    """

    def __init__(
        self,
        address: int,
        shape: int | Sequence[int],
        dtype: Any,
        strides: Sequence[int] | None = None,
        *,
        device: int | None = None,
        owner: object = None,
    ) -> None:
        address, shape, element = int(address), _shape(shape), _element_type(dtype)
        strides = dense_strides(shape) if strides is None else _integers("strides", strides)
        if len(strides) != len(shape):
            raise UsageError(f"shape {shape} needs {len(shape)} strides, not {len(strides)}")
        if address <= 0 and all(shape):
            raise UsageError(f"{address} is not a device address")
        if device is None:
            device = device_of("address", address) if all(shape) else current_device()
        self._view = View(address, shape, strides, dtype_name(element.name), element.itemsize, device)
        self._owner = owner

    @classmethod
    def empty(cls, shape: int | Sequence[int], dtype: Any, *, device: int | None = None) -> "DeviceArray":
        shape, element = _shape(shape), _element_type(dtype)
        if not isinstance(device, int | np.integer | None):
            raise UsageError(f"device must be a GPU's number, such as 0, not {device!r}")
        memory = Allocation(math.prod(shape) * element.itemsize, device)
        return cls(memory.address, shape, element, device=memory.device, owner=memory)

    @classmethod
    def zeros(cls, shape: int | Sequence[int], dtype: Any, *, device: int | None = None) -> "DeviceArray":
        array = cls.empty(shape, dtype, device=device)
        if array.nbytes:
            with on_device(array.device) as context:
                driver.memset(array.address, 0, array.nbytes, context.host_stream)
                driver.synchronize_stream(context.host_stream)
        return array

    @classmethod
    def from_numpy(cls, array: Any, *, device: int | None = None) -> "DeviceArray":
        """Make a dense copy. Matrices whose columns are contiguous stay column-major."""
        host = np.asarray(array)
        if host.ndim >= 2 and host.strides[-2] == host.itemsize != host.strides[-1]:
            return cls.from_numpy(host.swapaxes(-1, -2), device=device).T
        host = np.asarray(host, host.dtype.newbyteorder("=") if not host.dtype.isnative else None, order="C")
        result = cls.empty(host.shape, host.dtype, device=device)
        if host.size:
            with on_device(result.device) as context, driver.beside_capture():
                driver.copy(result.address, host.ctypes.data, host.nbytes, context.host_stream)
                driver.synchronize_stream(context.host_stream)
        return result

    def numpy(self) -> np.ndarray[Any, Any]:
        """Return a copy in host memory, made once all work on the device has finished."""
        with on_device(self.device):
            driver.synchronize()
            return download(self._view, 0)

    @property
    def address(self) -> int:
        return self._view.address

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """Strides count elements."""
        return self._view.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self._view.dtype)

    @property
    def device(self) -> int:
        return self._view.device

    @property
    def nbytes(self) -> int:
        return self._view.size * self._view.itemsize

    @property
    def T(self) -> "DeviceArray":
        """This view has the last two axes exchanged."""
        return self._like(phantom(self._view).swapaxes(-1, -2)) if len(self.shape) >= 2 else self

    def __getitem__(self, index: Any) -> "DeviceArray":
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            # Anything else would have NumPy gather elements through a device address.
            basic = part is None or part is ... or isinstance(part, int | np.integer | slice)
            if isinstance(part, bool) or not basic:
                raise UsageError(f"a DeviceArray takes integers and slices as indices, not {part!r}")
        return self._like(phantom(self._view)[parts if ... in parts else (*parts, ...)])

    def _like(self, model: np.ndarray[Any, Any]) -> "DeviceArray":
        strides = [stride // model.itemsize for stride in model.strides]
        address = model.__array_interface__["data"][0]
        return DeviceArray(address, model.shape, self.dtype, strides, device=self.device, owner=self._owner)

    def _byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * self._view.itemsize for stride in self.strides)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self._view.dtype}, device={self.device})"

    def __reduce__(self) -> NoReturn:
        # The default would copy the address alone, which dangles once the original is freed.
        raise TypeError("a DeviceArray cannot be copied or pickled; go through numpy() and from_numpy()")

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray[Any, Any]:
        raise TypeError("a DeviceArray is not copied to the host implicitly; call its numpy()")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "data": (self.address if self.nbytes else 0, False),
            "shape": self.shape,
            "strides": None if self._view.is_dense() else self._byte_strides(),
            "typestr": self.dtype.str,
            "stream": dlpack.LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray is exported only in place, on its own device")
        if stream not in (None, dlpack.UNORDERED, 0, dlpack.LEGACY_STREAM):
            with on_device(self.device):
                # A capture may not depend on work outside it; whoever replays the graph orders that.
                if driver.capture_id(stream) is None and not driver.legacy_stream_is_barred():
                    order(first=0, then=stream)
        return dlpack.export(self._view, self)
