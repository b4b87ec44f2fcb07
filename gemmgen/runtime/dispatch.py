"""A caller's arguments lead to a cached `Call`, by a hot path for one library or by a general one."""

import functools
import inspect
import numbers
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from gemmgen.errors import UsageError
from gemmgen.language.schedule import Schedule
from gemmgen.manifest.signature import A_SCALES, B_SCALES, MATRICES, OFFSETS, Signature
from gemmgen.quantized.packed import WeightForm
from gemmgen.runtime import driver, shortcuts
from gemmgen.runtime.call import Call
from gemmgen.runtime.context import on_device
from gemmgen.runtime.counting import new_call
from gemmgen.runtime.exchange import WORKSPACE, Exchange, stream_handle
from gemmgen.runtime.libraries import DEVICE_ARRAYS, Library, library_of, no_room_for
from gemmgen.runtime.problem import CallProblem, read_problem
from gemmgen.runtime.repacks import explain_repacks
from gemmgen.runtime.taken import Taken, unwrap
from gemmgen.runtime.views import View
from gemmgen.runtime.weights import PackedWeight
from gemmgen.toolchain.artifact import Artifact

MAX_CALLS = 2048
UNSEEN_WRITE = "requires grad, and autograd would not see it written; use torch.no_grad()"
NO_GRADIENT = "requires grad, but gemmgen's result carries no gradient; use torch.no_grad()"
# A scalar of at most this size is 0 in fp32, and leaves an array unread. In fp64 only 0 itself does.
_UNDERFLOW = 2.0**-150

_PACKAGE = f"{Path(__file__).parent.parent}{os.sep}"
_calls: dict[tuple[object, ...], Call] = {}
_calls_lock = threading.Lock()


class KernelSource(Protocol):
    """A source says which kernel runs a problem. Sources are compared by identity."""

    warns_of_repack: bool
    heeds_gradients: bool  # if not, the caller sees to autograd itself
    signature: Signature

    def artifact_for(self, problem: CallProblem) -> Artifact: ...

    def partial_schedule(self, problem: CallProblem) -> Schedule: ...


class _WeightSource:
    """This stands for a source in the calls whose b is the bytes of a packed weight of one form."""

    def __init__(self, source: KernelSource, form: WeightForm) -> None:
        self.source, self.form, self.signature = source, form, source.signature
        self.warns_of_repack, self.heeds_gradients = source.warns_of_repack, source.heeds_gradients

    def artifact_for(self, problem: CallProblem) -> Artifact:
        return self.source.artifact_for(problem)

    def partial_schedule(self, problem: CallProblem) -> Schedule:
        return self.source.partial_schedule(problem)


_weight_source: Callable[..., KernelSource] = functools.lru_cache(maxsize=MAX_CALLS)(_WeightSource)


def _unpack(source: KernelSource, a: Any, b: Any) -> tuple[KernelSource, Any]:
    """Returns the array behind b, and a source that knows what it holds."""
    if isinstance(a, PackedWeight):
        raise UsageError("only b can be a PackedWeight; compute the transposed product, as in x @ w.T")
    if not isinstance(b, PackedWeight):
        return source, b
    if not b.is_transposed:
        raise UsageError("a PackedWeight is N by K, and is packed along K; pass its transpose, w.T")
    return _weight_source(source, b.form), b.data


def _problem(source: KernelSource, views: Mapping[str, View], scalars: Mapping[str, float]) -> CallProblem:
    form = source.form if isinstance(source, _WeightSource) else None
    return read_problem(views, scalars, source.signature, form)


def merge_operands(
    keywords: dict[str, Any],
    operands: Mapping[str, Any] | None,
    block_scales: Any = None,
    offsets: Any = None,
) -> dict[str, Any]:
    """Return all of a call's values but a, b and out, by name."""
    operands = {} if operands is None else operands
    if not isinstance(operands, Mapping):
        raise UsageError(f"operands must map names to values, not be a {type(operands).__name__}")
    for name in operands:
        if name in keywords or name in MATRICES or not (isinstance(name, str) and name.isidentifier()):
            cause = (
                "is also given as a keyword" if name in keywords else "is not a name that an operand may have"
            )
            raise UsageError(f"operand {name!r} {cause}")
    merged = {**keywords, **operands}
    if block_scales is not None:
        is_pair = isinstance(block_scales, tuple | list) and len(block_scales) == 2
        if not is_pair or block_scales[0] is None or block_scales[1] is None:
            raise UsageError("block_scales must be a pair of arrays: the scales of a, and those of b")
        merged[A_SCALES], merged[B_SCALES] = block_scales
    if offsets is not None:
        merged[OFFSETS] = offsets
    return merged


def split_operands(
    a: Any, b: Any, out: Any, operands: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, float]]:
    """Return the arrays and the scalars, each by name. An operand of None is absent."""
    arrays, scalars = {"a": a, "b": b} if out is None else {"a": a, "b": b, "out": out}, {}
    for name, value in operands.items():
        if isinstance(value, numbers.Real | np.generic):
            if isinstance(value, np.complexfloating | np.character | np.datetime64 | np.timedelta64):
                raise UsageError(f"{name} must be a real number or an array, not {value!r}")
            try:
                scalars[name] = float(value)
            except OverflowError:
                raise UsageError(f"{name} is too large for a floating-point number") from None
        elif value is not None:
            arrays[name] = value
    return arrays, scalars


def warn(message: str) -> None:
    """Warn at the caller's line, where Python's default filter shows each message once."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _check_gradients(arrays: Mapping[str, Any], source: KernelSource) -> None:
    for name, array in arrays.items() if source.heeds_gradients else ():
        if (library := library_of(type(array))) and library.tracks_gradient(array):
            if name in source.signature.outputs:
                raise UsageError(f"{name} {UNSEEN_WRITE}")
            warn(f"{name} {NO_GRADIENT}")


def _remember(source: KernelSource, key: tuple[object, ...], library: Library, problem: CallProblem) -> Call:
    artifact = source.artifact_for(problem)
    with on_device(problem.device) as context:
        call = new_call(artifact, problem, context, source.partial_schedule)
        if source.warns_of_repack:
            for message in explain_repacks(artifact, context, problem, call.launch_count):
                warn(message)
    call.allocators = {name: library.allocator(view) for name, view in call.new_outputs.items()}
    with _calls_lock:
        if len(_calls) >= MAX_CALLS:
            del _calls[next(iter(_calls))]  # the oldest: tracking use would slow every hit
        _calls[key] = call
    return call


def run(
    source: KernelSource, a: Any, b: Any, out: Any, operands: Mapping[str, Any], stream: Any, workspace: Any
) -> Any:
    """Launch, and return the result. Every line here is paid for on every call."""
    library = library_of(type(a))
    if library is None or (workspace is not None and library_of(type(workspace)) is not library):
        return _run_general(source, a, b, out, operands, stream, workspace)
    arrays: tuple[Any, ...] = (a, b) if out is None else (a, b, out)
    scalars: tuple[float, ...] = ()
    names: tuple[object, ...] = ()  # each is followed by the kind of its value
    owner: object = source
    if operands:
        for name in operands:
            value = operands[name]
            if type(value) is float or (type(value) is int and abs(value) < 1 << 64):
                scalars += (value,)
                names += name, abs(value) <= _UNDERFLOW and (not value or "tiny")
            elif value is not None:
                arrays += (value,)
                names += name, None
        owner = source, names
    is_usual = library.has_guards and stream is workspace is None
    if is_usual and (result := shortcuts.take(owner, arrays, scalars)) is not None:
        return result
    scan = library.scan(arrays)
    if scan is None:
        return _run_general(source, a, b, out, operands, stream, workspace)
    addresses, forms = scan
    context = driver.context_id()
    key = source, library, context, names, forms
    call = _calls.get(key)
    if call is None:
        with on_device(library.view("a", a).device) as wanted:
            if wanted.id != context:
                return run(source, a, b, out, operands, stream, workspace)
        named, numbers_by_name = split_operands(a, b, out, operands)
        _check_gradients(named, source)
        views = {name: library.view(name, array) for name, array in named.items()}
        call = _remember(source, key, library, _problem(source, views, numbers_by_name))
    elif is_usual:
        shortcuts.learn(owner, arrays, call, library, source.heeds_gradients, call.new_outputs)
    handle = library.current_stream(call.device)
    if stream is not None:
        current, handle = handle, stream_handle(stream)
        if handle != current and library.has_streams:
            return _run_general(source, a, b, out, operands, stream, workspace)
    if workspace is not None or call.returns_tuple:
        return _run_with_more(call, library, addresses, scalars, handle, {**operands, "out": out}, workspace)
    if out is None:
        try:
            out = call.allocators["out"]()
        except library.memory_error as error:
            raise no_room_for("out", call.new_outputs["out"], error) from error
        addresses.append(library.address(out))
    elif mark_written := library.mark_written:
        call.run(addresses, scalars, handle, None, library)
        mark_written((out,))
        return out
    call.run(addresses, scalars, handle, None, library)
    return out


def teach(
    owner: object,
    tensors: tuple[Any, ...],
    source: KernelSource,
    arrays: Mapping[str, Any],
    result: Any = None,
) -> None:
    """After `run`, let `shortcuts.take(owner, tensors)` repeat that call, which had no scalars.

    `arrays` are those that `run` was given, by name and in order, and each is a view of one of the tensors
    that starts where that does. A new `out` will have the shape and strides of `result`, if that is given.
    """
    library, (source, b) = library_of(type(tensors[0])), _unpack(source, arrays["a"], arrays["b"])
    arrays = {**arrays, "b": b}
    if not (library and library.has_guards and (scan := library.scan(tuple(arrays.values())))):
        return
    names = tuple(part for name in arrays if name not in MATRICES for part in (name, None))
    call = _calls.get((source, library, driver.context_id(), names, scan[1]))
    if call and scan[0] == list(map(library.address, tensors)):
        new = call.new_outputs if result is None else {"out": library.view("out", result)._replace(address=0)}
        shortcuts.learn(owner, tensors, call, library, source.heeds_gradients, new)


def _run_with_more(
    call: Call,
    library: Library,
    addresses: list[int],
    scalars: Sequence[float],
    stream: int,
    arrays: dict[str, Any],
    workspace: Any,
) -> Any:
    """Finish the hot path for a call that writes several outputs, or the caller's workspace."""
    written, given = [arrays[name] for name in call.outputs if name not in call.allocators], None
    if workspace is not None:
        given = workspace, library.view("workspace", workspace)
        written.append(workspace)
    for name, allocate in call.allocators.items():
        try:
            arrays[name] = allocate()
        except library.memory_error as error:
            raise no_room_for(name, call.new_outputs[name], error) from error
        addresses.append(library.address(arrays[name]))
    call.run(addresses, scalars, stream, given, library)
    if library.mark_written:
        library.mark_written(written)
    return call.result(arrays)


class Arguments:
    """This borrows a call's arguments, of any kind, as views on one stream."""

    def __init__(
        self,
        source: KernelSource,
        a: Any,
        b: Any,
        out: Any,
        operands: Mapping[str, Any],
        stream: Any,
        workspace: Any,
    ) -> None:
        a, b, operands = unwrap(a, b, operands)
        source, b = _unpack(source, a, b)
        self.arrays, self.scalars = split_operands(a, b, out, operands)
        self._source, self._workspace = source, workspace
        self.exchange = Exchange(
            self.arrays if workspace is None else {**self.arrays, WORKSPACE: workspace},
            stream,
            source.signature.outputs,
        )

    def views(self) -> dict[str, View]:
        return {name: array for name, array in self.exchange.views.items() if name != WORKSPACE}

    def workspace(self) -> tuple[object, View] | None:
        return None if self._workspace is None else (self._workspace, self.exchange.views[WORKSPACE])

    def problem(self) -> CallProblem:
        return _problem(self._source, self.views(), self.scalars)

    def call(self) -> Call:
        source = self._source
        _check_gradients(self.arrays, source)
        views = self.views()
        forms = [(name, view.address & 15, view[1:]) for name, view in views.items()]
        key = (
            source,
            driver.context_id(),
            *forms,
            *((name, not value, abs(value) <= _UNDERFLOW) for name, value in self.scalars.items()),
        )
        return _calls.get(key) or _remember(source, key, DEVICE_ARRAYS, self.problem())


def _run_general(
    source: KernelSource, a: Any, b: Any, out: Any, operands: Mapping[str, Any], stream: Any, workspace: Any
) -> Any:
    if isinstance(a, Taken) or isinstance(b, Taken):  # looking for these only here costs other calls nothing
        a, b, operands = unwrap(a, b, operands)
        return run(source, a, b, out, operands, stream, workspace)
    if isinstance(b, PackedWeight):
        source, b = _unpack(source, a, b)
        return run(source, a, b, out, operands, stream, workspace)
    arguments = Arguments(source, a, b, out, operands, stream, workspace)
    exchange = arguments.exchange
    with exchange.borrow() as context:
        call = arguments.call()
        results = {name: arguments.arrays[name] for name in call.outputs if name in arguments.arrays}
        results |= {name: exchange.allocate(name, like) for name, like in call.new_outputs.items()}
        exchange.wait_for_producers()
        addresses = [view.address for view in arguments.views().values()]
        call.run(
            addresses,
            list(arguments.scalars.values()),
            exchange.stream,
            arguments.workspace(),
            exchange.library,
        )
        return call.result(exchange.finish(context, results))
