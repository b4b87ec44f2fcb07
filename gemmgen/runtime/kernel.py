"""A built kernel is called with arrays, or bound to them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from gemmgen.errors import DriverError, UsageError
from gemmgen.language.fields import VARYING_FIELDS
from gemmgen.language.reader import read_schedule
from gemmgen.language.schedule import Schedule
from gemmgen.manifest.signature import stored_signature
from gemmgen.runtime import dispatch, driver
from gemmgen.runtime.call import Call
from gemmgen.runtime.context import on_device
from gemmgen.runtime.exchange import stream_handle
from gemmgen.runtime.problem import CallProblem
from gemmgen.toolchain.artifact import Artifact


class _Fixed:
    warns_of_repack, heeds_gradients = False, True

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self.signature = stored_signature(artifact.manifest)

    def artifact_for(self, problem: CallProblem) -> Artifact:
        return self._artifact

    def partial_schedule(self, problem: CallProblem) -> Schedule:
        return self._product

    @functools.cached_property
    def _product(self) -> Schedule:
        """This says what the kernel computes, and nothing of how it runs."""
        return read_schedule(self._artifact.manifest.schedule, dict.fromkeys([*VARYING_FIELDS, "variants"]))


class Launchable:
    """Takes a call's arrays, and runs the kernel that its source gives for them."""

    def __init__(self, source: dispatch.KernelSource) -> None:
        self._source = source

    def __call__(
        self,
        /,
        a: Any,
        b: Any,
        *,
        out: Any = None,
        stream: Any = None,
        workspace: Any = None,
        block_scales: tuple[Any, Any] | None = None,
        offsets: Any = None,
        operands: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> Any:
        """Launch, and return `out` or a new array of `a`'s kind. Several outputs come as a named tuple."""
        if operands is not None or block_scales is not None or offsets is not None:
            named = dispatch.merge_operands(named, operands, block_scales, offsets)
        return dispatch.run(self._source, a, b, out, named, stream, workspace)

    def workspace_size(
        self,
        /,
        a: Any,
        b: Any,
        *,
        out: Any = None,
        stream: Any = None,
        block_scales: tuple[Any, Any] | None = None,
        offsets: Any = None,
        operands: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> int:
        """Return the bytes that `workspace=` needs for this call. Arrays left out count as dense."""
        named = dispatch.merge_operands(named, operands, block_scales, offsets)
        arguments = dispatch.Arguments(self._source, a, b, out, named, stream, None)
        with arguments.exchange.borrow() as context:
            problem = self._with_every_operand(arguments.problem())
            return Call(self._source.artifact_for(problem), problem, context).workspace_bytes

    def _with_every_operand(self, problem: CallProblem) -> CallProblem:
        signature, given = self._source.signature, problem.operand_names
        arrays = {x.name: problem.dense(x) for x in signature.with_role("operand") if x.name not in given}
        scalars = {x.name: 1.0 for x in signature.with_role("scalar") if x.name not in given}
        return replace(problem, arrays={**problem.arrays, **arrays}, scalars={**problem.scalars, **scalars})

    def bind(
        self,
        /,
        a: Any,
        b: Any,
        *,
        out: Any = None,
        stream: Any = None,
        workspace: Any = None,
        block_scales: tuple[Any, Any] | None = None,
        offsets: Any = None,
        operands: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> Callable[..., Any]:
        """Check and pack a call once. The result launches it, as `launch()` or `launch(stream=...)`."""
        named = dispatch.merge_operands(named, operands, block_scales, offsets)
        for name in self._source.signature.outputs:
            if (out if name == "out" else named.get(name)) is None:
                raise UsageError(f"bind needs {name}=, the array that every launch writes")
        arguments = dispatch.Arguments(self._source, a, b, out, named, stream, workspace)
        exchange = arguments.exchange
        if exchange.on_host:
            raise UsageError(f"{exchange.on_host[0]} is a NumPy array; bind takes only arrays on the device")
        if exchange.resolved:
            raise UsageError(
                f"{exchange.resolved[0]} is a lazily negated view, which bind cannot read in place"
            )
        with exchange.borrow():
            call = arguments.call()
            exchange.wait_for_producers()
            # Python calls a method sooner than it calls an object.
            return BoundLaunch(call, arguments, call.result(arguments.arrays)).launch


class Kernel(Launchable):
    """`gemmgen.compile` and `gemmgen.load` return a kernel. It meets a GPU only when it is called."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(_Fixed(artifact))
        self.artifact = artifact

    @property
    def name(self) -> str:
        return self.artifact.manifest.name

    @functools.cached_property
    def schedule(self) -> Schedule:
        """Every field of this schedule is filled in."""
        return read_schedule(self.artifact.manifest.schedule)

    def __repr__(self) -> str:
        return f"<gemmgen.Kernel {self.name} for {self.artifact.manifest.arch}>"


class BoundLaunch:
    """A bound launch repeats one call, and keeps its arrays alive."""

    def __init__(self, call: Call, arguments: dispatch.Arguments, out: Any) -> None:
        exchange = arguments.exchange
        self._arguments, self._out = arguments, out
        self._context, self._stream = call.context, exchange.stream
        self._current_stream = exchange.leader.current_stream if exchange.leader else None
        self._mark_written = exchange.write_marker()
        addresses = [view.address for view in arguments.views().values()]
        scalars = list(arguments.scalars.values())
        self._launchers, self._parameters = call.bind(
            addresses, scalars, self._stream, arguments.workspace(), exchange.library
        )

    def launch(self, stream: Any = None) -> Any:
        if self._mark_written:
            self._mark_written()
        if stream is not None:
            stream = stream_handle(stream)
        elif self._current_stream:
            stream = self._current_stream(self._context.device)
        else:
            stream = self._stream
        if self._parameters:
            # The driver refuses a bare launch in the wrong context, so asking first would only cost time.
            try:
                for launch in self._launchers:
                    launch(stream)
                return self._out
            except DriverError:
                if driver.context_id() == self._context.id:
                    raise
        if driver.context_id() != self._context.id:
            with on_device(self._context.device) as current:
                if current is not self._context:
                    raise UsageError("this launch was bound in another CUDA context; bind it again here")
                return self.launch(stream)
        for launch in self._launchers:
            launch(stream)
        return self._out
