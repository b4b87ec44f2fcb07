"""Which kernel `matmul` runs for a problem."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from gemmgen.api.preloaded import preloaded_artifact
from gemmgen.completion.choice import Menu, menu_for, with_tokens
from gemmgen.completion.complete import complete, pose
from gemmgen.completion.regions import is_open, token_axis
from gemmgen.completion.tunings import covering_tunings, with_saved_tuning
from gemmgen.errors import ScheduleError, UsageError
from gemmgen.language.messages import listed
from gemmgen.language.reader import read_schedule
from gemmgen.language.schedule import QUANTIZED_INPUTS, Layout, Schedule, Types
from gemmgen.manifest.signature import A_SCALES, B_SCALES, INDEX, MATRICES, signature_of
from gemmgen.quantized.packing import Quantization
from gemmgen.runtime import driver
from gemmgen.runtime.kernel import Kernel
from gemmgen.runtime.problem import CallProblem
from gemmgen.runtime.strides import check_operand_names
from gemmgen.targets import Gpu
from gemmgen.toolchain import background
from gemmgen.toolchain.artifact import Artifact
from gemmgen.toolchain.build import build_completed
from gemmgen.toolchain.parallel import map_in_threads

MAX_KERNELS = 256
_MOST_WEIGHTS = 1024  # of one selector
_MOST_COMPILATIONS = 8
_MOST_SMALLER_TILES = 3
# So many bytes cost far less than a smaller tile does. An expert's gradients spill more, but once a tile.
_HARMLESS_SPILL, _HARMLESS_GROUPED_SPILL = 32, 128

Shape = tuple[int, int, int]

_prepared: dict[Schedule, Kernel] = {}  # never evicted, as `prepare` promises


def _everywhere(schedule: Schedule, **changes: Any) -> Schedule:
    """Replaces fields in the schedule and in each of its variants."""
    variants = tuple(replace(each, schedule=replace(each.schedule, **changes)) for each in schedule.variants)
    return replace(schedule, variants=variants, **changes)


def with_arch(schedule: Schedule, gpu: Gpu) -> Schedule:
    """Gives the GPU's arch to a schedule that names no chip."""
    return _everywhere(schedule, arch=gpu.require_arch()) if schedule.arch in (None, "native") else schedule


def complete_for(schedule: Schedule, *, batch: int = 1, device: int = 0) -> Schedule:
    """Completes a schedule for a GPU, by its saved tunings or the model. The arch defaults to the GPU's."""
    return complete_on(driver.device_info(device), schedule, batch)


def complete_on(gpu: Gpu, schedule: Schedule, batch: int) -> Schedule:
    """Does the same for a GPU that need not be present."""
    return complete(with_saved_tuning(with_arch(schedule, gpu), batch, gpu), batch=batch, gpu=gpu)


def _key(schedule: Schedule, batch: int, gpu: Gpu) -> Schedule:
    """Returns the completed schedule without its shape, so that problems which run one kernel share it."""
    return _everywhere(complete_on(gpu, schedule, batch), shape=None)


@functools.lru_cache(maxsize=MAX_KERNELS)
def _recent_kernel(key: Schedule) -> Kernel:
    return Kernel(background.collect(key) or build_completed(key))


def _kernel(key: Schedule) -> Kernel:
    return _prepared.get(key) or _recent_kernel(key)


def _kept_kernel(key: Schedule) -> Kernel:
    return _prepared.setdefault(key, _kernel(key))


def _spills(kernel: Kernel) -> bool:
    most = _HARMLESS_GROUPED_SPILL if kernel.artifact.manifest.grouped else _HARMLESS_SPILL
    return any(report.spill_stores > most for report in kernel.artifact.reports)


def _smaller_tiles(tile: tuple[int, int, int]) -> Iterator[tuple[int, int, int]]:
    """Each leaves a thread more registers: the longer side drops to the next power of two."""
    m, n, k = tile
    for _ in range(_MOST_SMALLER_TILES):
        shorter = (1 << (max(m, n) - 1).bit_length()) // 2
        if shorter:
            m, n = (shorter, n) if m >= n else (m, shorter)
            yield m, n, k


def _pick(key: Schedule, schedule: Schedule, gpu: Gpu, kernel_of: Callable[[Schedule], Kernel]) -> Kernel:
    """Returns the kernel of `key`, which `schedule` was completed to, or a smaller one if that spills."""
    first = kernel_of(key)
    if _spills(first) and schedule.tile is None and key.tile:
        for tile in _smaller_tiles(key.tile):
            with contextlib.suppress(ScheduleError):  # the given fields rule this tile out
                # With no shape, so that one stand-in serves all the problems that chose `first`.
                kernel = kernel_of(_key(replace(schedule, tile=tile, shape=None), 1, gpu))
                if not _spills(kernel):
                    return kernel
    return first


def compile_pick(key: Schedule, schedule: Schedule, gpu: Gpu) -> Kernel:
    """Returns what `matmul` runs once it has completed the partial `schedule` to `key`."""
    return _pick(key, schedule, gpu, _kernel)


def pick_kernel(schedule: Schedule, *, batch: int = 1, device: int = 0) -> Kernel:
    """Returns what `matmul` runs for the types, layouts, epilogue and `shape` of a partial schedule."""
    gpu = driver.device_info(device)
    return compile_pick(_key(schedule, batch, gpu), schedule, gpu)


def prepare_kernels(schedules: Iterable[Schedule], batch: int, device: int) -> list[Kernel]:
    """Compiles all that `pick_kernel` would for these schedules, and keeps it."""
    gpu = driver.device_info(device)
    distinct = {_key(schedule, batch, gpu): schedule for schedule in schedules}
    return map_in_threads(lambda pair: _pick(*pair, gpu, _kept_kernel), distinct.items(), _MOST_COMPILATIONS)


class WeightKernels:
    """Finds the kernels of the problems that differ only in their tokens, without completing each anew."""

    def __init__(self, schedule: Schedule, shape: Shape, batch: int, gpu: Gpu) -> None:
        self._schedule, self._shape, self._batch, self._gpu = schedule, shape, batch, gpu
        self._axis = token_axis(schedule) or 0
        self._keys: dict[int, Schedule] = {}  # by the menu's pick
        self._first_tokens = 0
        self._has_varied = False

    @functools.cached_property
    def _menu(self) -> Menu | None:
        workload = pose(with_arch(self._schedule, self._gpu), (*self._shape, self._batch), self._gpu)
        return menu_for(workload, self._shape[0])

    @property
    def has_menu(self) -> bool:
        return self._menu is not None

    def key(self, tokens: int) -> Schedule:
        """Returns the completed schedule for so many tokens, without its shape."""
        shape = with_tokens(self._shape, self._axis, tokens)
        if self._menu is None or covering_tunings(self._gpu, shape, self._batch):
            return _key(replace(self._schedule, shape=shape), self._batch, self._gpu)
        if (pick := self._menu.pick(tokens)) not in self._keys:
            self._keys[pick] = _key(replace(self._schedule, shape=shape), self._batch, self._gpu)
        return self._keys[pick]

    def _compile_ahead(self, tokens: int, own: Schedule) -> None:
        """Starts on the other kernels of the menu, first on those for the nearest numbers of tokens."""
        # A caller of `prepare` has said which kernels it needs.
        if self._menu and own.backend == "cuda" and own not in _prepared and background.worker_count():
            ranks = {self.key(count): factor for count, factor in self._menu.neighbours(tokens).items()}
            background.compile_ahead({key: rank for key, rank in ranks.items() if key != own})

    def kernel_for(self, tokens: int, compiles_ahead: bool) -> Kernel:
        if not self._first_tokens:  # a menu comes with the pick for the shape that it is made for
            self._shape = with_tokens(self._shape, self._axis, tokens)
        key = self.key(tokens)
        if not self._first_tokens:
            if compiles_ahead:
                self._compile_ahead(tokens, key)
            self._first_tokens = tokens
        elif self._menu and not self._has_varied and tokens != self._first_tokens:
            self._menu.foresee(max(tokens, self._first_tokens))
            self._has_varied = True
        return compile_pick(key, self._schedule, self._gpu)


def _shape_of(problem: CallProblem) -> Shape:
    return max(problem.m, 1), max(problem.n, 1), max(problem.k, 1)


class Selector:
    """Holds `matmul`'s options, and finds the kernel that they give each problem."""

    warns_of_repack = heeds_gradients = True
    compiles_ahead = True  # off where a weight meets only one number of tokens

    def __init__(self, template: Schedule, out_types: Mapping[str, str]) -> None:
        """The arrays must have the types that the template states, and they supply the others."""
        self._template, self._out_types = template, out_types
        self.signature = signature_of(template.epilogue, None, template.layout)
        if "out" in out_types and "out" not in self.signature.outputs:
            example = {self.signature.outputs[0]: out_types["out"]}
            raise UsageError(f"the epilogue has no out; type its outputs by name, as in out_dtype={example}")
        for name in out_types:
            if name not in self.signature.outputs:
                raise UsageError(
                    f"out_dtype names {name!r}, but the outputs are {', '.join(self.signature.outputs)}"
                )
        self._is_open = is_open(template) and not (template.alignment or template.variants)
        self._with_arrays = functools.lru_cache(maxsize=64)(self._read)
        self._weight = functools.lru_cache(maxsize=_MOST_WEIGHTS)(WeightKernels)

    def artifact_for(self, problem: CallProblem) -> Artifact:
        schedule, batch, device = self._without_shape(problem), max(problem.batch, 1), problem.device
        if artifact := self._preloaded(schedule, problem):
            return artifact
        if schedule.shape or schedule.variants or (axis := token_axis(schedule)) is None:
            return pick_kernel(self.schedule_for(problem), batch=batch, device=device).artifact
        shape = _shape_of(problem)
        weight = self._weight(schedule, with_tokens(shape, axis, 1), batch, driver.device_info(device))
        return weight.kernel_for(shape[axis], self.compiles_ahead).artifact

    def start_compiling(self, problem: CallProblem) -> None:
        """Has a worker compile the kernel that `artifact_for` is about to need, before any other."""
        if not self.preloaded_for(problem):
            key = _key(self.schedule_for(problem), max(problem.batch, 1), driver.device_info(problem.device))
            background.compile_ahead({key: 0})

    def preloaded_for(self, problem: CallProblem) -> Artifact | None:
        return self._preloaded(self._without_shape(problem), problem)

    def _preloaded(self, schedule: Schedule, problem: CallProblem) -> Artifact | None:
        """With K = 1, a library may hold the product in either layout."""
        artifact = preloaded_artifact(schedule, problem)
        if artifact is None and problem.k == 1:
            return preloaded_artifact(self._without_shape(problem, may_turn=False), problem)
        return artifact

    @property
    def template(self) -> Schedule:
        return self._template

    @property
    def out_types(self) -> Mapping[str, str]:
        return self._out_types

    def _without_shape(self, problem: CallProblem, may_turn: bool = True) -> Schedule:
        arrays, default, grouped = problem.arrays, self._template.layout, problem.grouped
        # With K = 1 either layout describes A and B, but lines of one element would have to be copied.
        is_outer = problem.k == 1 and not (grouped or problem.gather or problem.weight) and self._is_open
        if (is_outer and may_turn) or grouped == "k":  # which copies any other layout too
            default = replace(default, a="col", b="row")
        layout = Layout(*(problem.layout_of(name, getattr(default, name)) for name in MATRICES))
        gather = (problem.gather[0], arrays[INDEX].dtype) if problem.gather else (None, None)
        weight = problem.weight and problem.weight.quantization
        return self._with_arrays(self._types(problem), layout, A_SCALES in arrays, grouped, *gather, weight)

    def partial_schedule(self, problem: CallProblem) -> Schedule:
        """Returns all that the call asks for, apart from its sizes."""
        return self._without_shape(problem)

    def schedule_for(self, problem: CallProblem) -> Schedule:
        schedule, shape = self._without_shape(problem), _shape_of(problem)
        if schedule.shape:
            return schedule
        variants = tuple(
            replace(each, schedule=replace(each.schedule, shape=each.schedule.shape or shape))
            for each in schedule.variants
        )
        return replace(schedule, shape=shape, variants=variants)

    def _types(self, problem: CallProblem) -> Types:
        for line in self._template.epilogue.lines:
            if not line.is_stored and line.name in problem.operand_names:
                raise UsageError(f"{line.name} is a let, which is not stored; leave out let to store it")
        check_operand_names([each.name for each in self.signature.operands], problem.operand_names)
        found = {name: view.dtype for name, view in problem.arrays.items()}
        if problem.weight:
            found["b"], found[B_SCALES] = (
                problem.weight.quantization.format,
                problem.weight.quantization.scale_dtype,
            )
            if found["a"] not in QUANTIZED_INPUTS:
                raise UsageError(
                    f"a PackedWeight is multiplied with {listed(QUANTIZED_INPUTS)}, but a is {found['a']}"
                )
        elif Types(found["a"], found["b"]).is_quantized:
            cure = "give both one type, or make b a weight with gemmgen.pack"
            raise UsageError(f"a is {found['a']} and b is {found['b']}; {cure}")
        given = self._template.dtype
        stated = {"a": given.a, "b": given.b, "out": given.out, **dict(given.arrays)}
        stated |= {A_SCALES: given.scales[0], B_SCALES: given.scales[1]}
        for name, wanted in self._out_types.items():
            if found.setdefault(name, wanted) != wanted:
                raise UsageError(f"out_dtype is {wanted}, but {name} is {found[name]}")
        for name, dtype in stated.items():
            if dtype and found.setdefault(name, dtype) != dtype:
                raise UsageError(f"the schedule takes {name} as {dtype}, but it is {found[name]}")
        arrays = [(name, found[name]) for name in self._template.epilogue.arrays if name in found]
        scales = found.get(A_SCALES), found.get(B_SCALES)
        return Types(found["a"], found["b"], given.acc, found.get("out"), tuple(sorted(arrays)), scales)

    def _read(
        self,
        types: Types,
        layout: Layout,
        has_scales: bool,
        grouped: bool | str,
        gather: str | None,
        index_dtype: str | None,
        weight: Quantization | None,
    ) -> Schedule:
        """The call's arrays supply the fields that the template leaves out."""
        found = {
            "scaling": has_scales and "block",
            "grouped": grouped,
            "gather": gather,
            "index_dtype": index_dtype,
            "group_size": weight and weight.group_size,
            "zero_points": weight and weight.zero_points,
        }
        supplied = {name: x for name, x in found.items() if x and getattr(self._template, name) is None}
        # Through the reader, so that its checks of how types combine apply here too.
        return read_schedule(_everywhere(self._template, dtype=types, layout=layout, **supplied))
