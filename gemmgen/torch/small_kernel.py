"""This module launches the small kernels that run around the experts' and the loss's products."""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from gemmgen.codegen.environment import render
from gemmgen.runtime import driver
from gemmgen.runtime.context import Context, on_device
from gemmgen.runtime.libraries import library_of
from gemmgen.targets import TARGETS, Target
from gemmgen.toolchain import nvrtc

_MOST_GRIDS = 1024  # that one kernel keeps launchers for


class _Parameters(NamedTuple):
    """This holds a launch's parameters in host memory, which one thread uses at a time."""

    words: Any
    pointers: Any  # to each word, for the driver
    launch: Callable[[int], None]
    current_stream: Callable[[int], int]
    device: int


class SmallKernel:
    """The kernel's parameters are a count and then pointers and integers, all of 64 bits.

    `constants` are its template's.
    """

    def __init__(
        self,
        template: str,
        symbol: str,
        threads: int,
        shared_bytes: int,
        types: Iterable[str],
        **constants: Any,
    ) -> None:
        self._template, self._symbol, self._constants = template, symbol, constants
        self.threads, self._shared_bytes, self._types = threads, shared_bytes, sorted(set(types))
        self._functions: dict[int, int] = {}  # by context
        self._idle: dict[tuple[int | None, int, int], list[_Parameters]] = {}

    def source(self, target: Target) -> str:
        # A type's entry says whether the chip must round to it in software.
        stored = {dtype: dtype == "bf16" and "mma_sync" not in target.features for dtype in self._types}
        stored.pop("e8m0", None)  # which is only ever read
        return render(
            f"{self._template}.cu",
            arch=10 * target.capability[0] + target.capability[1],
            starts_early="tma" in target.features,
            threads=self.threads,
            arithmetic={"compute": "fp32"},
            epilogue={"widened": self._types, "stored": stored},
            **self._constants,
        )

    def _pack(self, context: Context, blocks: int, count: int, current_stream: Any) -> _Parameters:
        target = TARGETS[driver.device_info(context.device).require_arch()]
        if context.id not in self._functions:
            cubin = nvrtc.compile_source(self.source(target), target.arch).cubin
            self._functions[context.id] = context.function(cubin, self._symbol, self._shared_bytes)
        words = (ctypes.c_int64 * count)()
        pointers = (ctypes.c_void_p * count)(*(ctypes.addressof(words) + 8 * i for i in range(count)))
        geometry = driver.Geometry(
            (blocks, 1, 1), (self.threads, 1, 1), (1, 1, 1), self._shared_bytes, "tma" in target.features
        )
        launch = driver.launcher(self._functions[context.id], geometry, ctypes.addressof(pointers))
        return _Parameters(words, pointers, launch, current_stream, context.device)

    def launch(self, blocks: int, count: int, first: Tensor, *others: Tensor | int | None) -> None:
        """Launch on the current stream of the tensors' GPU. None stands for a null pointer."""
        key = driver.context_id(), first.get_device(), blocks
        try:
            idle = self._idle[key]
            parameters = idle.pop()
        except (KeyError, IndexError):
            library = library_of(type(first))
            assert library
            with on_device(library.view("a tensor", first).device) as context:
                if context.id != key[0]:
                    return self.launch(blocks, count, first, *others)
                parameters = self._pack(context, blocks, 2 + len(others), library.current_stream)
            if len(self._idle) >= _MOST_GRIDS:
                self._idle.clear()
            idle = self._idle.setdefault(key, [])
        words = [0 if x is None else x if isinstance(x, int) else x.data_ptr() for x in others]
        parameters.words[:] = [count, first.data_ptr(), *words]
        parameters.launch(parameters.current_stream(parameters.device))
        idle.append(parameters)
