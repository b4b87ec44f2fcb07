"""Arrays of any kind, or of several kinds, are brought to one device and one stream for one call."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from gemmgen.dtypes import dtype_name
from gemmgen.errors import OutOfMemoryError, UsageError, out_of_memory
from gemmgen.runtime import dlpack, driver
from gemmgen.runtime.context import Context, device_of, on_device, order
from gemmgen.runtime.device_array import DeviceArray, download
from gemmgen.runtime.libraries import DEVICE_ARRAYS, Library, lacks_type, library_of, no_room_for
from gemmgen.runtime.problem import FIXED_NAMES, common_device
from gemmgen.runtime.views import View, dense_strides, numpy_dtype, strides_in_elements

WORKSPACE = "the workspace"  # no identifier, so no operand's name


def _is_of(module: str, kind: str, value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def _is_jax(array: Any) -> bool:
    return _is_of("jax", "Array", array)


def stream_handle(stream: Any) -> int:
    """Return the handle of an integer, or of a stream of PyTorch, CuPy, cuda.core or cuda.bindings."""
    if type(stream) is not int:
        if hasattr(stream, "__cuda_stream__"):
            protocol = stream.__cuda_stream__
            stream = (protocol() if callable(protocol) else protocol)[1]
        elif hasattr(stream, "cuda_stream") or hasattr(stream, "ptr"):
            stream = stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.ptr
        elif type(stream).__name__ in ("CUstream", "cudaStream_t") or isinstance(stream, np.integer):
            stream = int(stream)
        elif _is_of("torch", "Stream", stream) and stream.device.type == "cuda":
            fields = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
            stream = sys.modules["torch"].cuda.Stream(**fields).cuda_stream
    if type(stream) is not int or stream < 0:
        raise UsageError(f"stream must be a CUDA stream or its handle, not {stream!r}")
    return 0 if stream == dlpack.LEGACY_STREAM else stream


def _read_interface(name: str, interface: Mapping[str, Any]) -> tuple[View, bool, int | None]:
    """Return the view, whether it may be written, and the stream that its data is ready on."""
    if str(interface.get("typestr"))[1:] in ("V1", "f1"):
        raise UsageError(
            f"{name} comes through __cuda_array_interface__, which cannot say which 8-bit float it holds; "
            "wrap it as DeviceArray(address, shape, 'e4m3'), or 'e5m2'"
        )
    try:
        (address, read_only), shape = interface["data"], tuple(map(operator.index, interface["shape"]))
        element, given = np.dtype(interface["typestr"]), interface.get("strides")
        if given is not None and len(given) != len(shape):
            raise ValueError("strides and shape differ in length")
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{name} has a malformed __cuda_array_interface__: {error!r}") from error
    if interface.get("mask") is not None or not element.isnative:
        raise UsageError(f"{name} is masked or big-endian, which gemmgen does not take")
    if not address and all(shape):
        raise UsageError(f"{name} has a null pointer")
    # The interface cannot spell bfloat16; PyTorch and CuPy both send two opaque bytes.
    dtype = "bf16" if element.str[1:] == "V2" else dtype_name(element.name)
    stream = interface.get("stream")
    strides = dense_strides(shape) if given is None else strides_in_elements(name, given, element.itemsize)
    device = device_of(name, address) if all(shape) else -1
    view = View(address or 0, shape, strides, dtype, element.itemsize, device)
    return view, not read_only, None if stream is None else stream_handle(stream)


def _dlpack_device(name: str, array: Any) -> int:
    """Return -1 for managed memory, which any GPU can use, and whose device DLPack always gives as 0."""
    try:
        kind, device = array.__dlpack_device__()
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        raise UsageError(f"{name} cannot be read through DLPack: {error}") from error
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise UsageError(f"{name} is not on a CUDA device; move it to one, or pass a NumPy array")
    return int(device) if kind == dlpack.CUDA else -1


def _named_stream(array: Any) -> int | None:
    """DLPack cannot name an array's stream, but an array that has both protocols may do so in the other."""
    try:
        stream = array.__cuda_array_interface__["stream"]
    except (AttributeError, BufferError, LookupError, RuntimeError, TypeError, ValueError):
        return None  # libraries refuse the interface for types that it cannot spell
    return None if stream is None else stream_handle(stream)


def _check_host_output(output: str, arrays: Mapping[str, Any], outputs: Sequence[str]) -> None:
    """Copies would hide an overlap, but NumPy arrays follow the same rule as the rest."""
    out = arrays[output]
    if not out.flags.writeable:
        raise UsageError(f"{output} is read-only")
    for name, array in arrays.items():
        if name != output and isinstance(array, np.ndarray) and np.shares_memory(out, array):
            exactly = array.__array_interface__ == out.__array_interface__
            if name in FIXED_NAMES or name in outputs or not exactly:
                raise UsageError(f"{output} shares elements with {name}")


class Exchange:
    """An exchange finds where the arrays are, chooses a stream, and then takes their views on it."""

    def __init__(self, arrays: Mapping[str, Any], stream: Any, outputs: Sequence[str]) -> None:
        self._arrays, self._written = arrays, (*outputs, WORKSPACE)
        self._located: dict[str, View] = {}
        self._producers: dict[str, int] = {}  # the stream that each array's own work runs on
        self._explicit, self._capturing = stream is not None, False
        self.on_host = [name for name, array in arrays.items() if isinstance(array, np.ndarray)]
        self.resolved: list[str] = []  # lazily negated views, which are read through a copy
        self.leader: Library | None = None  # whose current stream is used
        self.views: dict[str, View] = {}  # in the arrays' order
        self._owners: dict[str, Any] = dict(arrays)
        devices = {name: self._locate(name, array) for name, array in arrays.items()}
        known = {name: device for name, device in devices.items() if device >= 0}
        self.device = common_device(known) if known else self._managed_device()
        self.library = self.leader or DEVICE_ARRAYS  # whose allocator gives the workspace
        if stream is not None:
            self.stream, self.leader = stream_handle(stream), None
        elif self.leader and self.device is not None:
            self.stream = self.leader.current_stream(self.device)
        else:
            self.stream = next(iter(self._producers.values()), 0)

    def _managed_device(self) -> int | None:
        """Return the GPU that managed memory was allocated on, for a call in which no array names one."""
        for name, array in self._arrays.items():
            if name not in self.on_host and name not in self._located:
                view, _, _capsule = dlpack.borrow(name, array, dlpack.UNORDERED)
                if view.size:
                    return device_of(name, view.address)
        return None

    def _locate(self, name: str, array: Any) -> int:
        """Return the array's device, or -1 if any will do."""
        if isinstance(array, np.ndarray):
            if name == WORKSPACE:
                raise UsageError("workspace must be on the device")
            if name in self._written:
                _check_host_output(name, self._arrays, self._written)
            return -1
        if library := library_of(type(array)):
            if name not in self._written and (copy := library.resolve(array)) is not array:
                self.resolved.append(name)
                array = self._owners[name] = copy
            view = self._located[name] = library.view(name, array)
            if library.has_streams or not self._explicit:
                self._producers[name] = stream_handle(library.current_stream(view.device))
            if library.has_streams:
                self.leader = self.leader or library
            return view.device
        if _is_jax(array):
            if name in self._written:
                raise UsageError(f"{name} is a JAX array, which is immutable; use the returned array")
            if isinstance(array, sys.modules["jax"].core.Tracer):
                raise UsageError(f"{name} is a JAX tracer; only matmul and grouped_matmul take one")
        if hasattr(array, "__dlpack__"):
            if not _is_jax(array) and (producer := _named_stream(array)) is not None:
                self._producers[name] = producer
            return _dlpack_device(name, array)
        if interface := getattr(array, "__cuda_array_interface__", None):
            self._located[name], writable, producer = _read_interface(name, interface)
            if name in self._written and not writable:
                raise UsageError(f"{name} is read-only")
            if producer is not None:
                self._producers[name] = producer
            return self._located[name].device
        if name not in (*FIXED_NAMES, *self._written):
            raise UsageError(
                f"{name} is no option of this call, and an operand of the epilogue must be a real number "
                f"or an array, not a {type(array).__name__}"
            )
        raise UsageError(
            f"{name} is a {type(array).__name__}; pass a NumPy, PyTorch, CuPy or JAX array, "
            "a DeviceArray, or an object with DLPack or __cuda_array_interface__"
        )

    @contextmanager
    def borrow(self) -> Iterator[Context]:
        """Make the arrays' context current, and fill `views`."""
        with on_device(self.device) as context:
            if len(self.on_host) == len(self._arrays) and not self._explicit:
                self.stream = context.host_stream
            self._capturing = driver.capture_id(self.stream) is not None
            if self._capturing:
                self._check_capture(context.device)
            # Neither a producer's own calls nor a copy from the host may invalidate a capture.
            with driver.beside_capture() if self._capturing or self.on_host else nullcontext():
                for name, array in self._arrays.items():
                    self.views[name] = self._view(name, array, context)
                yield context

    def _check_capture(self, device: int) -> None:
        if self.on_host:
            raise UsageError(f"{self.on_host[0]} is a NumPy array, whose copy a graph cannot capture")
        for name in self.resolved:
            if self.library.current_stream(device) != self.stream:
                raise UsageError(
                    f"{name} is a lazily negated view, whose copy is made on the current stream and so "
                    f"would not be captured; pass {name}.resolve_neg()"
                )

    def _view(self, name: str, array: Any, context: Context) -> View:
        if name in self.on_host:
            copy = self._owners[name] = _upload(name, array, context.device)
            return DEVICE_ARRAYS.view(name, copy)
        if (view := self._located.get(name)) is None:
            stream = self.stream
            if self._capturing:
                # The producer must not tie the capture to work outside it. JAX takes any number for a stream.
                is_jax = _is_jax(getattr(array.__dlpack__, "__self__", None)) or _is_jax(array)
                stream = context.side_stream if is_jax else dlpack.UNORDERED
            view, writable, capsule = dlpack.borrow(name, array, stream)
            if name in self._written and not writable:
                raise UsageError(f"{name} is read-only")
            self._owners[name] = array, capsule
        return view if view.device == context.device else view._replace(device=context.device)

    def write_marker(self) -> Callable[[], object] | None:
        """Return a call that reports a launch's writes, if a library counts them. Only PyTorch does."""
        mark, counted = None, []
        for name in self._written:
            if (library := library_of(type(self._arrays.get(name)))) and library.mark_written:
                mark = library.mark_written
                counted.append(self._arrays[name])
        return functools.partial(mark, tuple(counted)) if mark else None

    def allocate(self, name: str, like: View) -> Any:
        """Allocate an output that the caller did not give."""
        a, element = self._arrays["a"], numpy_dtype(like.dtype)
        if _is_jax(a) and sys.modules["jax"].dtypes.canonicalize_dtype(element) != element:
            raise lacks_type("JAX without jax_enable_x64", like.dtype)  # it would round them silently
        library = library_of(type(a)) or DEVICE_ARRAYS
        try:
            out = library.allocator(like)()
        except library.memory_error as error:
            raise no_room_for(name, like, error) from error
        self.views[name], self._owners[name] = library.view(name, out), out
        return out

    def _other_streams(self) -> set[int]:
        # A capture may not depend on work outside it; whoever replays the graph orders that.
        return set() if self._capturing else set(self._producers.values()) - {self.stream}

    def wait_for_producers(self) -> None:
        for stream in self._other_streams():
            order(first=stream, then=self.stream)

    def finish(self, context: Context, results: Mapping[str, Any]) -> dict[str, Any]:
        """After the launches, order the producers' later work, and give each output its proper kind."""
        if mark := self.write_marker():
            mark()
        if not self._explicit:
            for stream in self._other_streams():
                order(first=self.stream, then=stream)
        waits = any((name if name in self._arrays else "a") in self.on_host for name in results)
        if not (waits or self._capturing):
            # An owner that knows nothing of this stream could reuse a temporary's memory under the kernel.
            context.keep_until_done(self._owners, self.stream)
        return {name: self._deliver(name, result) for name, result in results.items()}

    def _deliver(self, name: str, result: Any) -> Any:
        a, given = self._arrays["a"], name in self._arrays
        if name in self.on_host:
            result[...] = download(self.views[name], self.stream)
            return result
        if not given and "a" in self.on_host:
            return download(self.views[name], self.stream)
        if given or library_of(type(a)):
            return result
        if not self._capturing:
            order(first=self.stream, then=0)  # a DeviceArray tells consumers to wait for stream 0
        if not hasattr(a, "__array_namespace__"):
            return result
        try:
            return a.__array_namespace__().from_dlpack(result)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(
                f"a's library cannot take the {self.views[name].dtype} result through DLPack ({error}); "
                f"pass a DeviceArray as {name}, or choose another type for it"
            ) from error


def _upload(name: str, array: Any, device: int) -> DeviceArray:
    if isinstance(array, np.ma.MaskedArray):
        raise UsageError(f"{name} is a masked array, which gemmgen does not take")
    try:
        return DeviceArray.from_numpy(array, device=device)
    except OutOfMemoryError as error:
        raise out_of_memory(error, array.nbytes, device, f"a copy of {name}") from error
    except UsageError:
        raise UsageError(f"{name} has dtype {array.dtype}, which gemmgen does not take") from None
