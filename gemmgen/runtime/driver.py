"""This module wraps the CUDA driver in plain functions over plain integers, and checks every status.

Call these as `driver.name(...)`, so that a stand-in can replace them. Stream 0 is the legacy default
stream. All but the device queries need a current context: see `context.on_device`.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from cuda.bindings import driver as cuda

from gemmgen.errors import DriverError, OutOfMemoryError, UnavailableError
from gemmgen.manifest.format import OLDEST_CUDA, PLAIN_SHARED_BYTES, TENSOR_MAP_TYPES
from gemmgen.targets import Gpu, present_gpu
from gemmgen.toolchain import installed

TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 128

_REMEMBERED_STREAMS = 128  # a launcher keeps its configuration for so many streams
_CURRENT_CONTEXT = cuda.CUcontext(0)
_UNIT_STEPS = (ctypes.c_uint32 * 5)(1, 1, 1, 1, 1)  # of a tensor map, whatever its rank
_HINTS = {
    "CUDA_ERROR_NOT_INITIALIZED": "a process forked after CUDA started cannot use it; use the spawn method",
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "the kernel was built for another GPU",
    "CUDA_ERROR_INVALID_IMAGE": (
        f"the cubin is damaged, or newer than the driver; for one older than CUDA 13: {installed.CU12_EXTRA}"
    ),
}


class Geometry(NamedTuple):
    grid: tuple[int, ...]  # three counts of blocks
    block: tuple[int, ...]
    cluster: tuple[int, ...] = (1, 1, 1)
    shared_bytes: int = 0
    programmatic: bool = False


class _Direct:
    """These calls of a launch bypass the bindings' wrappers.

    Those cost twice as much, and encode a tensor map into a Python object that lacks a map's alignment.
    """

    def bind(self) -> None:
        pointer, number = ctypes.c_void_p, ctypes.c_int
        brief = ctypes.PyDLL("libcuda.so.1")  # keeps the GIL, for calls that never wait
        self.encode, self.replace = brief.cuTensorMapEncodeTiled, brief.cuTensorMapReplaceAddress
        self.encode.argtypes = [pointer, number, number, *[pointer] * 5, *[number] * 4]
        self.replace.argtypes = [pointer, pointer]
        self.library = ctypes.CDLL("libcuda.so.1")
        self.launch = self.library.cuLaunchKernelEx
        # For these two, the bindings of CUDA 13 ask for revisions that came with CUDA 12.3 and 12.8.
        self.capture_info, self.elapsed = brief.cuStreamGetCaptureInfo_v2, brief.cuEventElapsedTime
        self.capture_info.argtypes, self.elapsed.argtypes = [pointer] * 6, [pointer] * 3


_direct = _Direct()


def _failure(name: str, status: int) -> DriverError:
    cause = cuda.CUresult(status).name
    kind = OutOfMemoryError if cause == "CUDA_ERROR_OUT_OF_MEMORY" else DriverError
    return kind(f"{name} failed with {cause}" + (f": {_HINTS[cause]}" if cause in _HINTS else ""))


def _call(name: str, *arguments: object) -> Any:
    status, *results = getattr(cuda, name)(*arguments)
    if status:
        raise _failure(name, status)
    return results[0] if len(results) == 1 else results


@contextmanager
def beside_capture() -> Iterator[None]:
    """Allow calls that a capture anywhere in the process forbids, because no replay would repeat them."""
    relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = _call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", previous)


# Devices and contexts


@functools.cache
def device_count() -> int:
    """Start the driver. Raise UnavailableError if there is none, or no GPU."""
    if (version := installed.driver_cuda()) and version[0] < OLDEST_CUDA:
        raise UnavailableError(
            f"the NVIDIA driver is too old: it supports CUDA {version[0]}.{version[1]}, "
            f"and gemmgen needs CUDA {OLDEST_CUDA} or later"
        )
    try:
        _call("cuInit", 0)
    except DriverError as error:
        raise UnavailableError(f"no usable GPU: {error}") from None
    except (RuntimeError, OSError) as error:
        raise UnavailableError("no NVIDIA driver is installed (libcuda could not be loaded)") from error
    _direct.bind()
    return int(_call("cuDeviceGetCount"))


def driver_version() -> tuple[int, int]:
    """Return the newest CUDA version that the driver supports."""
    device_count()
    version = int(_call("cuDriverGetVersion"))
    return version // 1000, version % 1000 // 10


def _device_attribute(handle: Any, name: str) -> int:
    key = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_call("cuDeviceGetAttribute", key, handle))


@functools.cache
def device_info(device: int) -> Gpu:
    if not 0 <= device < (count := device_count()):
        raise UnavailableError(f"there is no GPU {device}: the driver sees {count}")
    handle = _call("cuDeviceGet", device)
    attribute = functools.partial(_device_attribute, handle)
    return present_gpu(
        name=_call("cuDeviceGetName", 256, handle).split(b"\0")[0].decode(),
        capability=(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        sm_count=attribute("MULTIPROCESSOR_COUNT"),
        memory_bytes=int(_call("cuDeviceTotalMem", handle)),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        sm_clock_khz=attribute("CLOCK_RATE"),
        memory_clock_khz=attribute("MEMORY_CLOCK_RATE"),
        memory_bus_bits=attribute("GLOBAL_MEMORY_BUS_WIDTH"),
    )


def context_id() -> int | None:
    """Return the id of the thread's context, if it has a usable one. Unlike handles, ids never recur."""
    try:
        status, identity = cuda.cuCtxGetId(_CURRENT_CONTEXT)
    except (RuntimeError, OSError):  # no libcuda, which `device_count` explains
        return None
    return None if status else identity


def context_device() -> int:
    return int(_call("cuCtxGetDevice"))


def push_primary_context(device: int) -> None:
    _call("cuCtxPushCurrent", _primary_context(device))


@functools.cache
def _primary_context(device: int) -> Any:
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device))


def pop_context() -> None:
    _call("cuCtxPopCurrent")


def synchronize() -> None:
    """Wait for the whole context. This invalidates any capture in it, on whatever thread."""
    _call("cuCtxSynchronize")


# Memory


def allocate(size: int) -> int:
    with beside_capture():
        return int(_call("cuMemAlloc", size))


def free(address: int) -> None:
    """Free memory. Drivers first wait for the device's work, but promise only that they may."""
    with beside_capture():
        _call("cuMemFree", address)


def free_memory() -> int:
    return int(_call("cuMemGetInfo")[0])


def pointer_device(address: int) -> int:
    key = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(_call("cuPointerGetAttribute", key, address))


def memset(address: int, byte: int, size: int, stream: int = 0) -> None:
    _call("cuMemsetD8Async", address, byte, size, stream)


def copy(destination: int, source: int, size: int, stream: int = 0) -> None:
    """Copy within or between host and device memory. Synchronize before touching the host's side."""
    _call("cuMemcpyAsync", destination, source, size, stream)


# Streams, events and graphs


def create_stream() -> int:
    """Create a stream that does not wait for the legacy default stream."""
    with beside_capture():
        return int(_call("cuStreamCreate", int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)))


def destroy_stream(stream: int) -> None:
    with beside_capture():
        _call("cuStreamDestroy", stream)


def synchronize_stream(stream: int) -> None:
    with beside_capture():
        _call("cuStreamSynchronize", stream)


def stream_id(stream: int) -> int:
    """Return the id of a stream that is not being captured. Unlike handles, ids never recur."""
    status, identity = cuda.cuStreamGetId(stream)
    if status:
        raise _failure("cuStreamGetId", status)
    return int(identity)


def create_event(timing: bool = True) -> int:
    return int(_call("cuEventCreate", 0 if timing else int(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)))


def destroy_event(event: int) -> None:
    _call("cuEventDestroy", event)


def record_event(event: int, stream: int) -> None:
    _call("cuEventRecord", event, stream)


def wait_event(stream: int, event: int) -> None:
    _call("cuStreamWaitEvent", stream, event, 0)


def event_done(event: int) -> bool:
    with beside_capture():
        (status,) = cuda.cuEventQuery(event)
    if status and status != cuda.CUresult.CUDA_ERROR_NOT_READY:
        raise _failure("cuEventQuery", status)
    return not status


def synchronize_event(event: int) -> None:
    with beside_capture():
        _call("cuEventSynchronize", event)


def elapsed_seconds(start: int, end: int) -> float:
    """Wait for `end`, and return the time between the two events."""
    synchronize_event(end)
    milliseconds = ctypes.c_float()
    if status := _direct.elapsed(ctypes.byref(milliseconds), start, end):
        raise _failure("cuEventElapsedTime", status)
    return milliseconds.value / 1000


def begin_capture(stream: int) -> None:
    _call("cuStreamBeginCapture", stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)


def capture_id(stream: int) -> int | None:
    """Return the id of the capture that the stream is part of, if any."""
    status, capturing = cuda.cuStreamIsCapturing(stream)
    if status:
        raise _failure("cuStreamIsCapturing", status)
    return _capture(stream)[0] if capturing else None


def _capture(stream: int) -> tuple[int, int]:
    """Return the id of the stream's capture, and its graph."""
    state, identity, graph = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_void_p()
    if status := _direct.capture_info(stream, *map(ctypes.byref, (state, identity, graph)), None, None):
        raise _failure("cuStreamGetCaptureInfo", status)
    return identity.value, graph.value or 0


def legacy_stream_is_barred() -> bool:
    """Work on stream 0 would invalidate the capture of any stream that synchronizes with it."""
    return bool(cuda.cuStreamIsCapturing(0)[0] == cuda.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)


def attach_to_graph(stream: int, destructor: Any, arguments: Sequence[int]) -> None:
    """Have the driver call a C function with each argument once the graph being captured is gone."""
    graph = _capture(stream)[1]
    if not graph:
        raise DriverError("the stream's capture was invalidated by an earlier error")
    flags = int(cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    with beside_capture():
        for argument in arguments:
            handle, value = ctypes.c_void_p(), ctypes.c_void_p(argument)
            if status := _direct.library.cuUserObjectCreate(
                ctypes.byref(handle), value, destructor, 1, flags
            ):
                raise _failure("cuUserObjectCreate", status)
            move = int(cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
            if status := _direct.library.cuGraphRetainUserObject(ctypes.c_void_p(graph), handle, 1, move):
                raise _failure("cuGraphRetainUserObject", status)


def end_capture(stream: int) -> int:
    """Return the captured work, instantiated for `launch_graph`."""
    graph = _call("cuStreamEndCapture", stream)
    try:
        return int(_call("cuGraphInstantiate", graph, 0))
    finally:
        _call("cuGraphDestroy", graph)


def launch_graph(graph: int, stream: int) -> None:
    _call("cuGraphLaunch", graph, stream)


def destroy_graph(graph: int) -> None:
    _call("cuGraphExecDestroy", graph)


# Kernels


def load_module(cubin: bytes) -> int:
    with beside_capture():
        return int(_call("cuModuleLoadData", cubin))


def get_function(module: int, symbol: str, shared_bytes: int = 0) -> int:
    """Find a kernel, and allow it that much dynamic shared memory."""
    with beside_capture():
        function = _call("cuModuleGetFunction", module, symbol.encode())
        keys = cuda.CUfunction_attribute
        needed = shared_bytes + _call(
            "cuFuncGetAttribute", keys.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
        )
        if needed > PLAIN_SHARED_BYTES:
            most = _device_attribute(_call("cuCtxGetDevice"), "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
            if needed > most:
                raise UnavailableError(
                    f"{symbol} needs {needed:,} bytes of shared memory, and this GPU gives a block "
                    f"{most:,}; build it with --arch native"
                )
            key = keys.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call("cuFuncSetAttribute", function, key, shared_bytes)
    return int(function)


def resident_clusters(function: int, block: Sequence[int], cluster: Sequence[int], shared_bytes: int) -> int:
    """Return how many clusters the device holds at once. A cluster of 1 is a block."""
    if max(cluster) > 1:
        geometry = Geometry(tuple(cluster), tuple(block), tuple(cluster), shared_bytes)
        return int(_call("cuOccupancyMaxActiveClusters", function, _config(geometry, 0)))
    threads = block[0] * block[1] * block[2]
    blocks = _call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, shared_bytes)
    return int(blocks) * device_info(context_device()).sm_count


@functools.cache
def _map_modes(dtype: str, swizzle: int, l2_promotion: int) -> tuple[int, tuple[int, ...]]:
    """Return the driver's number for a tensor map's type, and its four last arguments."""
    swizzle_name = f"{swizzle}B" if swizzle else "NONE"
    promotion_name = f"L2_{l2_promotion}B" if l2_promotion else "NONE"
    modes = (
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle_name}"),
        getattr(cuda.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_{promotion_name}"),
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    kind = getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{TENSOR_MAP_TYPES[dtype]}")
    return int(kind), tuple(map(int, modes))


def encode_tensor_map(
    host_address: int,
    dtype: str,
    address: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int,
    l2_promotion: int,
) -> None:
    """Write a tensor map at `host_address`. The other arguments are those of `manifest.TensorMap`."""
    kind, modes = _map_modes(dtype, swizzle, l2_promotion)
    rank = len(sizes)
    wide, narrow = f"{rank}q", f"{rank}i"  # bytes cost a third of what ctypes' arrays do
    arrays = struct.pack(wide, *sizes), struct.pack(wide, *strides, 0), struct.pack(narrow, *box), _UNIT_STEPS
    if status := _direct.encode(host_address, kind, rank, address, *arrays, *modes):
        raise _failure("cuTensorMapEncodeTiled", status)


def address_replacer() -> Callable[[int, int], int]:
    """Return the driver's bare function that gives the tensor map at a host address a new device address.

    Its caller raises `bad_replacement` of any status but 0.
    """
    return _direct.replace


bad_replacement = functools.partial(_failure, "cuTensorMapReplaceAddress")


@functools.lru_cache(maxsize=4096)
def _config(geometry: Geometry, stream: int) -> Any:
    """The driver only reads a configuration, so launches share it. Most problems fill the same grid."""
    attributes = []
    if max(geometry.cluster) > 1:
        cluster = cuda.CUlaunchAttribute()
        cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = geometry.cluster
        attributes.append(cluster)
    if geometry.programmatic:
        overlap = cuda.CUlaunchAttribute()
        overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        attributes.append(overlap)
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.block
    config.sharedMemBytes = geometry.shared_bytes
    config.hStream = stream
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class _Launcher:
    """A closure's cells would give Python's collector more objects to count for each problem."""

    def __init__(self, function: int, geometry: Geometry, parameters: int) -> None:
        self._geometry = geometry
        # Converted once, which halves the cost of the call.
        self._function, self._parameters = map(ctypes.c_void_p.from_param, (function, parameters))
        self._by_stream: dict[int, tuple[Any, Any]] = {}  # a configuration's address, and its owner

    def launch(self, stream: int) -> None:
        try:
            address, config = self._by_stream[stream]
        except KeyError:
            if len(self._by_stream) >= _REMEMBERED_STREAMS:
                self._by_stream.clear()
            config = _config(self._geometry, stream)
            address = ctypes.c_void_p.from_param(config.getPtr())
            self._by_stream[stream] = address, config
        if status := _direct.launch(address, self._function, self._parameters, None):
            raise _failure("cuLaunchKernelEx", status)


def launcher(function: int, geometry: Geometry, parameters: int) -> Callable[[int], None]:
    """Return a callable that launches on the stream it is given. Every launch goes through one.

    `parameters` is the host address of an array of pointers, one to each parameter. Each launch copies
    their values at that time.
    """
    return _Launcher(function, geometry, parameters).launch


def launch(function: int, geometry: Geometry, arguments: Sequence[Any], stream: int = 0) -> None:
    """Launch once, with a ctypes value (`c_int64(n)`, a `Structure`) for each parameter."""
    pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    launcher(function, geometry, ctypes.addressof(pointers))(stream)
