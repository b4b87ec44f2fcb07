"""Runs the launches that C code gives the stand-in driver on the emulator."""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint16, c_uint64, c_void_p

import numpy as np

from gemmgen.language.reader import read_schedule
from gemmgen.runtime.driver import TENSOR_MAP_BYTES, Geometry
from gemmgen.toolchain.artifact import Artifact
from gemmgen.toolchain.build import build_completed
from tests.embedding import stand_in
from tests.emulated.device import Emulator

_RUN = ctypes.CFUNCTYPE(c_int, c_void_p, c_char_p, POINTER(c_uint), POINTER(c_void_p), POINTER(c_int))
_MAP_TYPES = {0: "int8", 3: "int32", 6: "fp16", 7: "fp32", 8: "fp64", 9: "bf16", 11: "tf32"}
_LAUNCH_FAILED = 719


class _Map(ctypes.Structure):
    _fields_ = (
        ("address", c_uint64),
        *((name, c_uint64 * 5) for name in ("sizes", "strides")),
        ("box", c_uint16 * 5),
        *((name, c_uint16) for name in ("type", "rank", "swizzle", "promotion")),
    )


class EmulatedGpu:
    """Finds each launch's source by the cubin that the C code loaded."""

    def __init__(self, kernels: Iterable[Artifact]) -> None:
        self._kernels, self._emulator = list(kernels), Emulator()
        self._modules: dict[int, dict[str, int]] = {}
        self.faults: list[Exception] = []

    def array(self, values: np.ndarray) -> np.ndarray:
        """Returns a flat copy in the emulator's memory."""
        address, _ = self._emulator.allocate(max(values.nbytes, 1))
        copy = np.frombuffer((ctypes.c_char * values.nbytes).from_address(address), values.dtype)
        copy[:] = values.ravel()
        return copy

    def _module(self, image: int) -> dict[str, int]:
        if image not in self._modules:
            by_size = sorted(self._kernels, key=lambda each: len(each.cubins[0]))  # to read none past its end
            kernel = next(x for x in by_size if ctypes.string_at(image, len(x.cubins[0])) == x.cubins[0])
            (source,) = build_completed(read_schedule(kernel.manifest.schedule)).sources
            self._modules[image] = self._emulator.load(source.text.encode())
        return self._modules[image]

    def _translate(self, address: int) -> None:
        """Rewrites one of the stand-in's tensor maps as the emulator's."""
        given = _Map.from_buffer_copy(ctypes.string_at(address, ctypes.sizeof(_Map)))
        if rank := given.rank:
            shape = given.sizes[:rank], given.strides[1:rank], given.box[:rank]
            swizzle = given.swizzle and 16 << given.swizzle
            self._emulator.encode_tensor_map(address, _MAP_TYPES[given.type], *shape, swizzle, 0)
            c_uint64.from_address(address).value = given.address

    def run(self, image, symbol, geometry, parameters, sizes) -> int:
        try:
            index = 0
            while sizes[index]:
                if sizes[index] == TENSOR_MAP_BYTES:
                    self._translate(parameters[index])
                index += 1
            *shapes, shared_bytes, programmatic = geometry[:5]
            kernel = self._emulator.kernel(self._module(image), symbol.decode(), shared_bytes)
            launch = Geometry(*((size, 1, 1) for size in shapes), shared_bytes, bool(programmatic))
            self._emulator.work(kernel, launch, ctypes.cast(parameters, c_void_p).value).action()
        except Exception as error:  # which cannot pass through C
            self.faults.append(error)
            return _LAUNCH_FAILED
        return 0


@contextmanager
def emulating(kernels: Iterable[Artifact]) -> Iterator[EmulatedGpu]:
    gpu = EmulatedGpu(kernels)
    hook, callback = c_void_p.in_dll(stand_in.library, "stand_in_run"), _RUN(gpu.run)
    hook.value = ctypes.cast(callback, c_void_p).value
    try:
        yield gpu
    finally:
        hook.value = None
        if gpu.faults:
            raise gpu.faults[0]
