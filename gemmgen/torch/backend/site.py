"""Inductor's generated code launches each product through a site, with nothing but addresses.

Inductor has already settled every type, shape and stride, so a site never looks at a tensor.
"""

import functools
import operator
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from gemmgen.api.selection import Selector
from gemmgen.dtypes import DTYPES
from gemmgen.language.reader import read_schedule
from gemmgen.runtime import driver
from gemmgen.runtime.call import Call
from gemmgen.runtime.context import on_device
from gemmgen.runtime.counting import new_call
from gemmgen.runtime.libraries import library_of
from gemmgen.runtime.problem import CallProblem, read_problem
from gemmgen.runtime.views import View

UP = "up"  # names the last input, if a gated product's weights lie apart. The gate's is then b.
_MOST_CALLS = 1024  # of one site, for as many sets of dynamic sizes


class ArrayForm(NamedTuple):
    """Where a size or a stride is dynamic, it is a string: the place of its value among a call's `sizes`."""

    name: str
    dtype: str
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]


@functools.lru_cache(maxsize=1024)
def _selector(epilogue: str, precision: str, outputs: tuple[tuple[str, str], ...], varies: bool) -> Selector:
    template = read_schedule({"epilogue": epilogue, "precision": precision}, needs_types=False)
    selector = Selector(template, dict(outputs))
    selector.compiles_ahead = varies  # With static sizes, no other kernel of the menu will ever run.
    return selector


class SiteForm(NamedTuple):
    """This describes a launch, apart from its addresses."""

    epilogue: str
    precision: str
    device: int
    inputs: tuple[ArrayForm, ...]
    outputs: tuple[tuple[str, str], ...]  # the name and the type of each. All are contiguous.

    @property
    def selector(self) -> Selector:
        varies = any(type(size) is str for each in self.inputs for size in each.shape)
        return _selector(self.epilogue, self.precision, self.outputs, varies)

    def views(self, sizes: tuple[int, ...], addresses: list[int]) -> dict[str, View]:
        views = {}
        for (name, dtype, *extents), address in zip(self.inputs, addresses, strict=False):
            shape, strides = (tuple(sizes[int(x)] if type(x) is str else x for x in each) for each in extents)
            views[name] = View(address, shape, strides, dtype, DTYPES[dtype].size, self.device)
        return views

    def problem(self, sizes: tuple[int, ...] = (), addresses: list[int] | None = None) -> CallProblem:
        views = self.views(sizes, addresses or [0] * len(self.inputs))
        if views.pop(UP, None):
            *leading, columns = views["b"].shape
            views["b"] = views["b"]._replace(shape=(*leading, 2 * columns))
        return read_problem(views, {}, self.selector.signature)


_compilers = ThreadPoolExecutor(os.cpu_count(), "gemmgen compiler")


@functools.lru_cache(maxsize=4096)
def _start_compiling(form: SiteForm, sizes: tuple[int, ...]) -> Future[Any]:
    return _compilers.submit(lambda: form.selector.artifact_for(form.problem(sizes)))


class Site:
    def __init__(self, form: SiteForm, likely_sizes: tuple[int, ...]) -> None:
        """Start to compile the likely kernel, while Inductor waits for its own and loads the other sites."""
        self.form = form
        self._compiling = _start_compiling(self.form, likely_sizes)
        self._calls: dict[tuple[object, ...], Call] = {}
        self._library = library_of(torch.Tensor)

    def launch(self, sizes: tuple[int, ...], addresses: list[int]) -> None:
        """The addresses are those of the inputs and then of the outputs. Every line here delays each step."""
        key: tuple[object, ...] = sizes, driver.context_id()
        if functools.reduce(operator.or_, addresses) & 15:
            key += tuple(address & 15 for address in addresses)
        if (call := self._calls.get(key)) is None:
            return self._launch_first(key, sizes, addresses)
        library: Any = self._library
        call.run(addresses, (), library.current_stream(call.device), None, library)

    def _launch_first(self, key: tuple[object, ...], sizes: tuple[int, ...], addresses: list[int]) -> None:
        with on_device(self.form.device) as context:
            if context.id == key[1]:  # Otherwise the thread had no context, as autograd's may not at first.
                self._compiling.exception()  # This only waits. A fault is raised again below.
                problem = self.form.problem(sizes, addresses)
                if len(self._calls) >= _MOST_CALLS:
                    self._calls.clear()
                up, selector = self.form.views(sizes, addresses).get(UP), self.form.selector
                artifact = selector.artifact_for(problem)
                self._calls[key] = new_call(artifact, problem, context, selector.partial_schedule, up)
            self.launch(sizes, addresses)
