"""A runner for `gemmgen.measure`: its own kernels run through g++, and products through NumPy.

A kernel named "errs", "hangs" or "faults" does so; "faults_late" faults only once it is being raced.
"""

import ctypes
import functools
import re
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from gemmgen.errors import DriverError
from gemmgen.language.reader import read_schedule
from gemmgen.manifest.signature import A_SCALES, B_SCALES, OFFSETS
from gemmgen.measure import cublas, kernels
from gemmgen.runtime import dispatch
from gemmgen.runtime.taken import Taken, unwrap
from gemmgen.runtime.views import numpy_dtype
from gemmgen.runtime.weights import PackedWeight
from gemmgen.toolchain import cache
from tests.fake_gpu import arithmetic
from tests.fake_gpu.cublas import FakeCublas, host_array
from tests.fake_gpu.driver import Enqueued, FakeDriver, Runner

PRODUCT_SECONDS = 4e-6
SMALL_KERNEL_SECONDS = 1e-6
_SHIM = Path(__file__).with_name("shim.hpp")

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


@functools.cache
def _host_library(source):
    text = _SHIM.read_text() + source
    text += "".join(f"EXPORT({name})\n" for name in re.findall(r"__global__ void (?:__\S+\s+)?(\w+)", source))
    path = cache.cache_dir() / f"host-{cache.key_of(text)}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{time.monotonic_ns()}")
        command = [
            "g++",
            "-std=c++17",
            "-O1",
            "-fcf-protection=none",
            "-shared",
            "-fPIC",
            "-o",
            draft,
            "-x",
            "c++",
            "-",
        ]
        subprocess.run(command, input=text, text=True, check=True)
        draft.rename(path)
    return ctypes.CDLL(str(path))


def support_work(source, symbol, geometry, parameters, sizes):
    """Return a launch of one of the verifier's or the timer's kernels."""

    def run():
        launch = getattr(_host_library(source), f"launch_{symbol}")
        launch.restype = ctypes.c_bool
        arguments = ctypes.c_void_p(parameters), (ctypes.c_size_t * len(sizes))(*sizes), len(sizes)
        assert launch(geometry.grid[0], geometry.block[0], *arguments), symbol

    return Enqueued(symbol, run, 500e-6 if symbol == "spin" else SMALL_KERNEL_SECONDS)


def on_host(array):
    if isinstance(array, PackedWeight):
        return replace(array, data=on_host(array.data)).dequantize()
    if isinstance(array, Taken):
        lines = arithmetic.gathered(on_host(array.array), on_host(array.index))
        return lines.T if array.is_transposed else lines
    return host_array(array.address, array.shape, array.strides, array.dtype)


class NumpyRunner(Runner):
    gpu_names = ("Fake H100",)
    sm_count = 4

    def attach(self, gpu, patch):
        self._gpu, self.cublas = gpu, FakeCublas(gpu)
        self.seconds_of = lambda manifest, shape: PRODUCT_SECONDS
        patch.setattr(kernels, "_compile", lambda source, arch: source.encode())
        patch.setattr(dispatch, "run", functools.partial(self._run, dispatch.run))
        patch.setattr(cublas, "_library", lambda: self.cublas)

    def work(self, kernel, geometry, parameters, sizes=None):
        """A product's own launches are dropped, since `_run` stands for them."""
        module, symbol = kernel
        return sizes and support_work(module.decode(), symbol, geometry, parameters, sizes)

    def replay(self, graph):
        """A replay only takes time."""
        name, replays = graph[0].name, self._gpu.replays
        if name.endswith("_late") and replays.count(replays[-1]) > 2:
            _misbehave(name.removesuffix("_late"))

    def _run(self, real, source, a, b, out, operands, stream, workspace):
        left, right, named = unwrap(a, b, operands)
        real(*_unpacked(source, left, right), out, named, stream, workspace)  # for its checks
        if stream not in self._gpu.captures:  # a capture repeats the call that came before it
            arguments = dispatch.Arguments(source, a, b, out, operands, stream, workspace)
            with arguments.exchange.borrow():
                problem = arguments.problem()
            self._kernel = source.artifact_for(problem).manifest
        manifest = self._kernel

        def multiply():
            _misbehave(manifest.name)
            values = {name: x if isinstance(x, float) else on_host(x) for name, x in operands.items()}
            schedule = read_schedule(manifest.schedule)
            product = functools.partial(arithmetic.product, schedule.dtype, schedule.precision)
            right = on_host(b).astype(left.dtype) if schedule.quantization else on_host(b)
            scales = (values[A_SCALES], values[B_SCALES]) if A_SCALES in values else None
            offsets, types = values.get(OFFSETS), dict(schedule.dtype.arrays, out=manifest.out.dtype)
            acc = arithmetic.multiply(product, on_host(a), right, scales, offsets)
            offsets = offsets if schedule.cut == "m" else None  # groups along K are a batch from here on
            results = arithmetic.apply_epilogue(schedule.dtype, schedule.epilogue, acc, values, offsets)
            for name, result in results.items():
                written = on_host(out) if name == "out" else values[name]
                arithmetic.write(written, arithmetic.convert(result, types[name]))
            if manifest.name == "errs":
                on_host(out)[..., 3, 5] += numpy_dtype(manifest.out.dtype).type(100)

        seconds = self.seconds_of(manifest, (*a.shape[:-1], b.shape[-1]) if out is None else out.shape)
        self._gpu.enqueue(stream, Enqueued(manifest.name, multiply, seconds, {"a": left.address}))
        return out


def _unpacked(source, a, b):
    source, b = dispatch._unpack(source, a, b)
    return source, a, b


def _misbehave(name):
    if name == "hangs":
        time.sleep(600)
    if name == "faults":
        raise DriverError("cuStreamSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS")


@functools.cache
def _install_for_good():
    return FakeDriver(pytest.MonkeyPatch(), NumpyRunner())


def call_on_fake(function, *arguments):
    """For a worker process."""
    _install_for_good()
    return function(*arguments)
