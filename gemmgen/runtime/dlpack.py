"""DLPack capsules are read and made with ctypes."""

import ctypes
from typing import Any

from gemmgen.dtypes import dtype_name
from gemmgen.errors import UsageError
from gemmgen.runtime.views import View, dense_strides, phantom

CUDA, CUDA_MANAGED = 2, 13  # device types
LEGACY_STREAM = 1  # DLPack and the CUDA array interface forbid 0
UNORDERED = -1  # as a stream, it asks the producer to order nothing

_READ_ONLY, _COPIED = 1, 2
_CODES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e5m2": (12, 8),
    "float8_e8m0fnu": (14, 8),
}
_TYPES = {code: dtype_name(name) for name, code in _CODES.items()}
_CODE_OF = {name: code for code, name in _TYPES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Private prototypes: the attributes of ctypes.pythonapi are shared with every other library.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def borrow(name: str, array: Any, stream: int) -> tuple[View, bool, object]:
    """Return the array's view, which is ready on the stream, whether it is writable, and what keeps it alive.

    The capsule is left unconsumed, so dropping it runs the producer's deleter.
    """
    try:
        try:
            capsule = array.__dlpack__(stream=stream or LEGACY_STREAM, max_version=(1, 0))
        except TypeError:  # a producer from before DLPack 1.0
            capsule = array.__dlpack__(stream=stream or LEGACY_STREAM)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"{name} cannot be read through DLPack: {error}") from error
    if _is_named(capsule, b"dltensor"):
        tensor, writable = _Tensor.from_address(_pointer(capsule, b"dltensor")), True
    elif _is_named(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
        if managed.major != 1:
            raise UsageError(f"{name} uses DLPack {managed.major}; gemmgen reads DLPack 1 and older")
        tensor, writable = managed.tensor, not managed.flags & (_READ_ONLY | _COPIED)
    else:
        raise UsageError(f"{name}.__dlpack__() did not return an unused DLPack capsule")
    dtype = _TYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise UsageError(
            f"{name} has an unknown element type (DLPack code {tensor.code}, {tensor.bits} bits)"
        )
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    view = View(tensor.data + tensor.byte_offset, shape, strides, dtype, tensor.bits // 8, tensor.device_id)
    return view, writable, capsule


def export(view: View, owner: object) -> object:
    """Return a capsule that keeps `owner` alive.

    NumPy makes it, and it is then relabelled. So its deleter is C code, which unlike a ctypes callback is
    safe on any thread, while an exception is in flight, and at exit.
    """
    if view.dtype not in _CODE_OF:
        raise BufferError(f"DLPack has no type {view.dtype}")
    capsule = phantom(view, owner).__dlpack__()
    tensor = _Tensor.from_address(_pointer(capsule, b"dltensor"))
    tensor.device_type, tensor.device_id = CUDA, view.device
    tensor.code, tensor.bits = _CODE_OF[view.dtype]
    return capsule
