"""These array libraries are read directly, because DLPack costs more than a whole launch.

A library is only ever found in `sys.modules`: nobody can pass its arrays without having imported it.
"""

import functools
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from gemmgen.dtypes import DTYPES, dtype_name
from gemmgen.errors import OutOfMemoryError, UsageError, out_of_memory
from gemmgen.runtime import driver
from gemmgen.runtime.device_array import Allocation, DeviceArray
from gemmgen.runtime.views import View, numpy_dtype, strides_in_elements

Scan = tuple[list[int], tuple[object, ...]]


def lacks_type(library: str, dtype: str) -> UsageError:
    return UsageError(
        f"the result is {dtype}, and {library} has no {DTYPES[dtype].array_name} arrays; "
        "pass a DeviceArray as out, or choose another type for it"
    )


def no_room_for(purpose: str, like: View, error: Exception) -> OutOfMemoryError:
    return out_of_memory(error, like.size * like.itemsize, like.device, purpose)


class Library(ABC):
    has_streams = True  # a current stream, which also orders the reuse of freed memory
    memory_error: type[Exception] = OutOfMemoryError  # what its allocator raises
    # If the library counts the writes to its arrays, this tells it of one to each.
    mark_written: Callable[[Sequence[Any]], object] | None = None
    has_guards = False
    grad_enabled: Callable[[], bool] | None = None

    @abstractmethod
    def scan(self, arrays: Sequence[Any]) -> Scan | None:
        """On the hot path, return the addresses, and a key of all else that a launch depends on.

        Return None if any of the arrays is not this library's.
        """

    @abstractmethod
    def view(self, name: str, array: Any) -> View: ...

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def allocator(self, like: View) -> Callable[[], Any]: ...

    @abstractmethod
    def current_stream(self, device: int) -> int: ...

    def guard(self, arrays: Sequence[Any]) -> Callable[..., bool] | None:
        """Return a fast test of whether other arrays differ from these only in their addresses and values."""
        return None

    def tracks_gradient(self, array: Any) -> bool:
        return False

    def resolve(self, array: Any) -> Any:
        """Return the array, or a copy if its memory does not hold its values."""
        return array

    def reserve(self, like: View, stream: int) -> Any:
        """Allocate an array that outlives the call. It is ready on `stream`, which is gemmgen's own."""
        return self.allocator(like)()


def _on_new_thread(function: Callable[[], Any]) -> Any:
    outcome: Future[Any] = Future()

    def work() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    # An executor would refuse work once the main thread has ended, though others may still be serving.
    thread = threading.Thread(target=work, name="gemmgen allocator")
    thread.start()
    thread.join()
    return outcome.result()


@functools.cache
def torch_dtype_name(dtype: object) -> str:
    return dtype_name(str(dtype).removeprefix("torch."))


class _Torch(Library):
    grad_enabled: Callable[[], bool]

    def __init__(self, torch: Any) -> None:
        self._torch, self.grad_enabled = torch, torch.is_grad_enabled
        # Compiled graphs check and allocate their tensors with these, which skip Python and the dispatcher.
        helpers = torch._C._dynamo.guards if torch.__version__ >= (2, 6) else None
        self._guards = getattr(helpers, "TensorGuards", None)
        self._bare_empty = getattr(helpers, "_empty_strided_cuda", None)
        self.has_guards = self._guards is not None
        self.memory_error = torch.cuda.OutOfMemoryError
        self._is_jit_tracing = torch._C._is_tracing
        # The public function takes twice as long, but alone takes the same argument in older releases.
        self.mark_written = torch._C._increment_version if torch.__version__ >= (2, 6) else self._mark_each
        # Fifty times cheaper than the public call, and what Triton and Inductor use.
        if raw_stream := getattr(torch._C, "_cuda_getCurrentRawStream", None):
            self.current_stream = raw_stream  # type: ignore[method-assign]

    def scan(self, arrays: Sequence[Any]) -> Scan | None:
        addresses: list[int] = []
        key: tuple[object, ...] = ()
        try:
            if (count := len(arrays)) >= 3:  # the loop below is written out for three, which saves a fifth
                a, b, c = arrays if count == 3 else arrays[:3]
                x, y, z = a.data_ptr(), b.data_ptr(), c.data_ptr()
                tracked = (a.requires_grad or b.requires_grad or c.requires_grad) and self.grad_enabled()
                if x and y and z and not (tracked or a.is_neg() or b.is_neg() or c.is_neg()):
                    addresses = [x, y, z]
                    key = (
                        a.shape, a.stride(), a.dtype, a.get_device(), x & 15,
                        b.shape, b.stride(), b.dtype, b.get_device(), y & 15,
                        c.shape, c.stride(), c.dtype, c.get_device(), z & 15,
                    )  # fmt: skip
                    if count == 3:
                        return addresses, key
            for array in arrays[len(addresses) :]:
                address = array.data_ptr()
                if array.is_neg():
                    return None
                addresses.append(address)
                tracked = array.requires_grad and self.grad_enabled()
                alignment = address & 15 if address else None  # a wrapper subclass has no memory
                key += array.shape, array.stride(), array.dtype, array.get_device(), alignment, tracked
        except (AttributeError, RuntimeError):  # not a tensor, or one without plain storage
            return None
        return addresses, key

    def guard(self, arrays: Sequence[Any]) -> Callable[..., bool] | None:
        """It compares classes, shapes, strides, types, devices, `requires_grad` and dispatch keys.

        Those keys tell a lazy negation or a sparse layout, and the thread's autocast and transforms.
        They miss some dispatch modes. It must never be given a nested tensor.
        """
        torch, guards = self._torch, self._guards
        if guards is None or not {*map(type, arrays)} <= {torch.Tensor, torch.nn.Parameter}:
            return None
        guard = functools.partial(guards, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        if len({*map(id, arrays)}) == len(arrays):
            return guard(*arrays).check  # type: ignore[no-any-return]
        singles = list(map(guard, arrays))  # one guard refuses a tensor that comes twice
        return lambda *others: all(map(guards.check, singles, others))

    def view(self, name: str, array: Any) -> View:
        if self._is_jit_tracing():  # no traced call is warm, since its shapes hold tensors
            raise UsageError(
                "torch.jit.trace is tracing this call, and would record no product; "
                "use torch.compile, or wrap the call in a torch.library.custom_op"
            )
        if not array.is_cuda:
            raise UsageError(f"{name} is a tensor on {array.device}, not on a GPU; move it with .cuda()")
        if array.is_neg():
            raise UsageError(
                f"{name} is a lazily negated view, which gemmgen cannot write; pass a plain tensor"
            )
        try:
            address, shape, strides = array.data_ptr(), tuple(array.shape), array.stride()
        except RuntimeError as error:
            raise UsageError(f"{name} is not a dense tensor: {error}") from error
        if not address and all(shape):
            raise UsageError(f"{name} has no memory of its own; pass a plain tensor")
        return View(
            address, shape, strides, torch_dtype_name(array.dtype), array.element_size(), array.get_device()
        )

    def address(self, array: Any) -> int:
        return array.data_ptr()  # type: ignore[no-any-return]

    def allocator(self, like: View) -> Callable[[], Any]:
        if (dtype := getattr(self._torch, DTYPES[like.dtype].array_name, None)) is None:
            raise lacks_type("this PyTorch", like.dtype)
        if self._bare_empty and driver.device_count() == 1:  # which spares each call a question
            return functools.partial(self._bare_empty, like.shape, like.strides, dtype)
        return functools.partial(self._allocate, like.shape, like.strides, dtype, like.device)

    def _allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: object, device: int) -> Any:
        torch = self._torch
        if self._bare_empty and torch._C._cuda_getDevice() == device:  # it knows only the current device
            return self._bare_empty(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", device))

    def current_stream(self, device: int) -> int:
        return int(self._torch.cuda.current_stream(device).cuda_stream)

    def tracks_gradient(self, array: Any) -> bool:
        return bool(array.requires_grad and self.grad_enabled())

    def _mark_each(self, arrays: Sequence[Any]) -> None:
        for array in arrays:
            self._torch.autograd.graph.increment_version(array)

    def resolve(self, array: Any) -> Any:
        if not array.is_neg():
            return array
        # The copy keeps the strides, since they decide the layout.
        shape, strides = array.shape, array.stride()
        span = View(0, shape, strides, "", 1, 0).extent()[1]
        return array.detach().as_strided((span,), (1,)).resolve_neg().as_strided(shape, strides)

    def reserve(self, like: View, stream: int) -> Any:
        """A graph's private pool takes the allocations of one thread or of one stream, so both are avoided.

        CUDA graph trees forbid anything in that pool to outlive a call, even while they only warm up. On a
        stream of its own, the array also never splits and so pins a large block of the caller's cache.
        """
        cuda = self._torch.cuda

        def allocate() -> Any:
            cuda.set_device(like.device)
            cuda.set_stream(cuda.ExternalStream(stream))
            with driver.beside_capture():
                return self.allocator(like)()

        return _on_new_thread(allocate)


class _CuPy(Library):
    memory_error = MemoryError

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._side_streams: dict[int, Any] = {}  # by device

    def scan(self, arrays: Sequence[Any]) -> Scan | None:
        addresses = []
        key: list[object] = []
        for array in arrays:
            if not isinstance(array, self._cupy.ndarray):
                return None
            data = array.data
            addresses.append(data.ptr)
            key += array.shape, array.strides, array.dtype, data.device_id, data.ptr & 15
        return addresses, tuple(key)

    def view(self, name: str, array: Any) -> View:
        strides = strides_in_elements(name, array.strides, array.itemsize)
        dtype = dtype_name(array.dtype.name)
        return View(array.data.ptr, array.shape, strides, dtype, array.itemsize, array.data.device_id)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def allocator(self, like: View) -> Callable[[], Any]:
        cupy, dtype, transposed = self._cupy, numpy_dtype(like.dtype), not like.is_dense()
        shape = (*like.shape[:-2], like.shape[-1], like.shape[-2]) if transposed else like.shape

        def allocate() -> Any:
            with cupy.cuda.Device(like.device):
                try:
                    array = cupy.empty(shape, dtype)
                except (TypeError, ValueError) as error:
                    raise lacks_type("this CuPy", like.dtype) from error
            return array.swapaxes(-1, -2) if transposed else array

        return allocate

    def current_stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)

    def reserve(self, like: View, stream: int) -> Any:
        """CuPy's pool keeps each stream's blocks apart, so none that this takes is still in use."""
        with self._cupy.cuda.Device(like.device), driver.beside_capture():
            if like.device not in self._side_streams:
                self._side_streams[like.device] = self._cupy.cuda.Stream(non_blocking=True)
            with self._side_streams[like.device] as side:
                array = self.allocator(like)()
                side.synchronize()  # its allocator may be a stream-ordered one
        return array


class _DeviceArrays(Library):
    has_streams = False

    def scan(self, arrays: Sequence[Any]) -> Scan | None:
        addresses = []
        key: list[object] = []
        for array in arrays:
            if not isinstance(array, DeviceArray):
                return None
            view = array._view
            addresses.append(view.address)
            key += view[1:], view.address & 15
        return addresses, tuple(key)

    def view(self, name: str, array: DeviceArray) -> View:
        return array._view

    def address(self, array: DeviceArray) -> int:
        return array.address

    def allocator(self, like: View) -> Callable[[], Any]:
        def allocate() -> DeviceArray:
            memory = Allocation(like.size * like.itemsize, like.device)
            return DeviceArray(
                memory.address, like.shape, like.dtype, like.strides, device=like.device, owner=memory
            )

        return allocate

    def current_stream(self, device: int) -> int:
        return 0


DEVICE_ARRAYS: Library = _DeviceArrays()


@functools.cache
def _adapter(adapter: Callable[[Any], Library], module: str) -> Library:
    return adapter(sys.modules[module])


class _LibraryOfType(dict[type, Library | None]):
    """A dict answers in a third of the time of `functools.lru_cache`."""

    def __missing__(self, kind: type) -> Library | None:
        if len(self) >= 64:  # a program may make classes without end
            self.clear()
        found = DEVICE_ARRAYS if issubclass(kind, DeviceArray) else None
        for module, base, adapter in (("torch", "Tensor", _Torch), ("cupy", "ndarray", _CuPy)):
            if issubclass(kind, getattr(sys.modules.get(module), base, ())):
                found = _adapter(adapter, module)
        self[kind] = found
        return found


library_of = _LibraryOfType().__getitem__
