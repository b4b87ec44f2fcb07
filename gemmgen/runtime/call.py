"""A `Call` holds all that a call's shapes, strides, types and alignment settle, and makes its launches."""

import functools
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

from gemmgen.errors import UnavailableError, UsageError
from gemmgen.manifest.format import OLDEST_CUDA
from gemmgen.manifest.signature import stored_signature
from gemmgen.runtime import driver
from gemmgen.runtime.context import Context
from gemmgen.runtime.libraries import Library
from gemmgen.runtime.packing import Evaluation, GateAddress, Packed, Patches, shared_address
from gemmgen.runtime.problem import CallProblem
from gemmgen.runtime.strides import signature_strides
from gemmgen.runtime.views import View, overlap
from gemmgen.runtime.workspace import Workspace, callers_workspace, check_workspace, own_workspace
from gemmgen.targets import TARGETS
from gemmgen.toolchain.artifact import Artifact
from gemmgen.toolchain.installed import driver_objection

_ORIGIN = 1 << 60  # far enough from 0 for any distance between two arrays


def check_device(artifact: Artifact, device: int) -> None:
    manifest, info = artifact.manifest, driver.device_info(device)
    if not TARGETS[manifest.arch].runs_on(info.capability):
        raise UnavailableError(
            f"kernel {manifest.name} is built for {manifest.arch}, but GPU {device} ({info.name}) "
            f"has compute capability {info.capability[0]}.{info.capability[1]}"
        )
    cuda = max(module.cuda for module in manifest.modules)
    if cuda > OLDEST_CUDA and (objection := driver_objection(cuda, driver.driver_version())):
        raise UnavailableError(f"kernel {manifest.name} cannot be loaded: {objection}")


@functools.lru_cache(maxsize=1024)
def _overlap_at(out: View, other: View, distance: int) -> bool:
    return overlap(out._replace(address=_ORIGIN + distance), other._replace(address=_ORIGIN))


@functools.lru_cache(maxsize=256)
def _result_type(names: tuple[str, ...]) -> Any:
    return namedtuple("Outputs", names, rename=True)  # a keyword of Python is reached by position


class Call:
    """A call joins a problem and its kernel in one context. Its methods need that context to be current.

    They take the addresses in the order of `problem.arrays`, followed by those of `new_outputs`. If the
    second half of a gated B lies apart from the first, `up` describes it, and its address comes between.
    """

    def __init__(
        self, artifact: Artifact, problem: CallProblem, context: Context, up: View | None = None
    ) -> None:
        check_device(artifact, context.device)
        signature = stored_signature(artifact.manifest)
        strides = signature_strides(artifact.manifest.name, signature, problem)
        missing = [spec for spec in signature.with_role("output") if spec.name not in problem.arrays]
        self.new_outputs = {spec.name: problem.dense(spec) for spec in missing}
        self.outputs, self._specs, self._reduces = signature.outputs, signature.arrays, signature.reduces
        self.returns_tuple = self.outputs != ("out",)
        self.result_type: Any = _result_type(self.outputs) if self.returns_tuple else None
        apart = {"b": problem.arrays["b"]._replace(shape=up.shape), "up": up} if up else {}
        views = {**problem.arrays, **apart, **self.new_outputs}
        self.names, self._views = tuple(views), tuple(views.values())
        self.context, self.device = context, context.device
        self.allocators: dict[str, Callable[[], Any]]  # for `new_outputs`; the dispatcher sets them
        self.workspace_bytes = self.launch_count = 0
        self.idle: list[Packed] = []
        self.patches: Patches | None = None  # known after the first launch
        # For each output and other array, the range of its distance from that in which their extents meet.
        self.neighbours: tuple[tuple[int, int, int, int], ...] = ()
        if problem.empty and not (signature.reduces and problem.batch):
            return
        extents = {name: view.extent() for name, view in views.items() if view.size}
        for output, (index, name) in product(self.outputs, enumerate(views)):
            if name != output and name in strides and name in extents and output in extents:
                (low, high), (first, last) = extents[output], extents[name]
                self.neighbours += ((self.names.index(output), index, first - high, last - low),)
        addresses = {
            name: shared_address(index, view.address % 16) for index, (name, view) in enumerate(views.items())
        }
        if up:
            addresses["b"] = GateAddress(**vars(addresses["b"]), up=addresses["up"])
        self._evaluation = Evaluation(artifact, context, problem, strides, addresses)
        self.workspace_bytes = self._evaluation.workspace_bytes
        self.launch_count = len(self._evaluation.launches)

    def result(self, arrays: Mapping[str, Any]) -> Any:
        """Turn the outputs by name into what a call returns."""
        if not self.returns_tuple:
            return arrays["out"]
        return self.result_type(*(arrays[name] for name in self.outputs))

    def _check_overlaps(self, addresses: Sequence[int]) -> None:
        for output, index, low, high in self.neighbours:
            if low < (distance := addresses[output] - addresses[index]) < high:
                self._check_overlap(output, index, distance)

    def _check_overlap(self, output: int, index: int, distance: int) -> None:
        output_name, name = self.names[output], self.names[index]
        out, view = self._views[output], self._views[index]
        is_operand = self._specs[name].role == "operand"
        # Finishing kernels run after the product, and may read an operand that it has overwritten.
        may_replace = self._specs[output_name].may_replace(self._specs[name]) if self._reduces else is_operand
        in_place = not distance and may_replace and _same_places(view, out)
        if not in_place and _overlap_at(out, view, distance):
            allowed = "an operand with its index" if self._reduces else "a per-element operand"
            rule = f"; it may only be exactly {allowed}" if is_operand else ""
            raise UsageError(f"{output_name} shares elements with {name}{rule}")

    def _given_workspace(self, addresses: Sequence[int], stream: int, array: object, view: View) -> Workspace:
        if view.device != self.device:
            raise UsageError(f"a is on GPU {self.device} but workspace is on GPU {view.device}")
        check_workspace(view, self.workspace_bytes)
        used = View(0, (self.workspace_bytes,), (1,), "int8", 1, self.device)
        for address, name, other in zip(addresses, self.names, self._views, strict=False):
            first, last = other.extent()
            distance = view.address - address
            if first - self.workspace_bytes < distance < last and _overlap_at(used, other, distance):
                raise UsageError(f"workspace shares memory with {name}")
        return callers_workspace(array, view, stream, self.workspace_bytes)

    def bind(
        self,
        addresses: list[int],
        scalars: Sequence[float],
        stream: int,
        given: tuple[object, View] | None,
        library: Library,
    ) -> tuple[list[Callable[[int], None]], object]:
        """Return what to call with a stream, for these very arrays, and the owner of what that reads.

        Where there is such an owner, the calls are bare launches.
        """
        if not self.launch_count:
            return [], None
        self._check_overlaps(addresses)
        if not self.workspace_bytes:
            fixed = [*addresses, 0]
        elif given and driver.capture_id(stream) is None:
            fixed = [*addresses, self._given_workspace(addresses, stream, *given).address]
            driver.synchronize_stream(stream)  # its counters must be clear for a launch on any stream
        else:
            # The workspace follows the stream, so these parameters are patched like any other call's.
            return [lambda stream: self.run(addresses.copy(), scalars, stream, given, library)], None
        packed = Packed(self._evaluation, fixed)
        packed.set_scalars(scalars)
        return packed.launchers, packed

    def run(
        self,
        addresses: list[int],
        scalars: Sequence[float],
        stream: int,
        given: tuple[object, View] | None,
        library: Library,
    ) -> None:
        """Launch. The list of addresses is changed and kept, so the caller must not use it again."""
        if not self.launch_count:
            return
        if not self.workspace_bytes:
            workspace = None
        elif given:
            workspace = self._given_workspace(addresses, stream, *given)
        else:
            workspace = own_workspace(self.context, stream, self.workspace_bytes, library)
        addresses.append(workspace.address if workspace else 0)
        # Out of the list while in use, so that two threads never patch the same parameters.
        try:
            packed = self.idle.pop()
        except IndexError:
            self._check_overlaps(addresses)
            packed = Packed(self._evaluation, addresses)
            self.patches = packed.patches
        if addresses != packed.addresses:
            self._check_overlaps(addresses)
            packed.move(addresses)
        if scalars:
            packed.set_scalars(scalars)
        if workspace:
            with workspace.lock:
                for launch in packed.launchers:
                    launch(stream)
                if workspace.last_use:
                    driver.record_event(workspace.last_use, stream)
        else:
            for launch in packed.launchers:
                launch(stream)
        self.idle.append(packed)


def _same_places(first: View, second: View) -> bool:
    """Return whether, from one address, each element of one is the same element of the other."""

    def axes(view: View) -> list[tuple[int, int]]:
        return [axis for axis in zip(view.shape, view.strides, strict=True) if axis[0] != 1]

    same_matrix = first.shape[-2:] == second.shape[-2:]
    return same_matrix and first.itemsize == second.itemsize and axes(first) == axes(second)
