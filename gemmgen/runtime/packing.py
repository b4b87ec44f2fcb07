"""A manifest is evaluated for one problem, and its launches are packed so that calls only patch them."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gemmgen.errors import UsageError
from gemmgen.language.schedule import Expr
from gemmgen.manifest.expressions import evaluate_stored
from gemmgen.manifest.format import MAX_GRID, MAX_SIZE, Launch, Parameter, TensorMap
from gemmgen.manifest.signature import stored_signature
from gemmgen.runtime import driver
from gemmgen.runtime.context import Context
from gemmgen.runtime.problem import CallProblem
from gemmgen.runtime.strides import Strides
from gemmgen.toolchain.artifact import Artifact

WORKSPACE = -1  # the last of a call's addresses
_MAP_WORDS = driver.TENSOR_MAP_BYTES // 8
_ADDRESS_BITS = (1 << 47) - 16  # those in which two aligned addresses can differ
_UNREAD = Strides(step=1)  # as in C, where every step is 1
_REALS: dict[str, Any] = {"f32": "f", "f64": "d"}  # as `memoryview.cast` names them


@dataclass(frozen=True, eq=False)
class Address:
    """This stands in expressions for one of a call's addresses, of which only the alignment is known."""

    index: int
    misalignment: int = 0
    offset: int = 0

    def __add__(self, offset: int) -> "Address":
        return Address(self.index, self.misalignment, self.offset + offset)

    __radd__ = __add__

    def __mod__(self, divisor: int) -> int:
        return (self.misalignment + self.offset) % divisor

    # The default comparison is the right one: an address that is present is true, and unequal to 0.


@dataclass(frozen=True, eq=False, kw_only=True)
class GateAddress(Address):
    """This is a gated B whose halves lie apart. A manifest adds to B only to reach its second half."""

    up: Address

    def __add__(self, offset: int) -> Address:
        return self.up


shared_address = functools.cache(Address)  # the same few serve every problem


@functools.lru_cache(maxsize=1024)
def _stride_variables(array: str) -> tuple[str, ...]:
    return tuple(f"{array}.{field}" for field in Strides._fields)


class Evaluation(dict[str, Any]):
    """This holds the variables of the variant that a problem takes, and the launches that it makes."""

    __slots__ = "_context", "_cubins", "_variant", "launches", "scalars", "workspace_bytes"

    def __init__(
        self,
        artifact: Artifact,
        context: Context,
        problem: CallProblem,
        strides: Mapping[str, Strides],
        addresses: Mapping[str, Address],
    ) -> None:
        manifest = artifact.manifest
        self._cubins, self._context = artifact.cubins, context
        self.scalars = tuple(f"operands.{name}" for name in problem.scalars)
        self.update(problem.sizes)
        self.update(sm_count=driver.device_info(context.device).sm_count, workspace=shared_address(WORKSPACE))
        for name, spec in stored_signature(manifest).arrays.items():
            self[spec.variable] = addresses[name] if name in strides else 0
            self.update(zip(_stride_variables(spec.variable), strides.get(name, _UNREAD), strict=True))
        self._variant = next(variant for variant in manifest.variants if evaluate_stored(variant.when, self))
        for entry in self._variant.values:
            self[entry.name] = evaluate_stored(entry.value, self)
        for requirement in self._variant.requires:
            if not evaluate_stored(requirement.holds, self):
                raise UsageError(f"kernel {manifest.name} cannot run this problem: {requirement.message}")
        self.workspace_bytes = int(evaluate_stored(self._variant.workspace, self))
        self.launches = [launch for launch in self._variant.launches if evaluate_stored(launch.when, self)]

    def __missing__(self, name: str) -> int:
        launch = {f"resident.{launch.symbol}": launch for launch in self._variant.launches}[name]
        function = self.function(launch)
        return self._context.resident_clusters(function, launch.block, launch.cluster, launch.shared_bytes)

    def function(self, launch: Launch) -> int:
        return self._context.function(self._cubins[launch.module], launch.symbol, launch.shared_bytes)


Places = tuple[tuple[int, int, int], ...]  # each is a word, the index of an address, and an offset


class Patches(NamedTuple):
    """These are the places in packed parameters that change from call to call."""

    pointers: Places  # those in tensor maps too
    scalars: bool


def _numbers(expressions: Sequence[Expr], evaluation: Evaluation) -> list[int]:
    return [each if type(each) is int else int(evaluate_stored(each, evaluation)) for each in expressions]


class Packed:
    """This holds the parameters of a problem's launches in host memory, which one thread uses at a time."""

    def __init__(self, evaluation: Evaluation, addresses: Sequence[int]) -> None:
        parameters = [parameter for launch in evaluation.launches for parameter in launch.parameters]
        maps = sum(parameter.type == "tensor_map" for parameter in parameters)
        # Tensor maps, then a word for each other parameter, then the driver's pointer to each parameter.
        size = maps * driver.TENSOR_MAP_BYTES + (2 * len(parameters) - maps) * 8
        self._buffer = ctypes.create_string_buffer(size + driver.TENSOR_MAP_ALIGNMENT)
        padding = -ctypes.addressof(self._buffer) % driver.TENSOR_MAP_ALIGNMENT
        self.base = ctypes.addressof(self._buffer) + padding
        self.words = memoryview(self._buffer).cast("B")[padding : padding + size].cast("q")
        self._maps: Places = ()
        self._pointers: Places = ()
        self._scalars: tuple[tuple[Any, int], ...] = ()  # a view of one real number, and its scalar's index
        self._replace = driver.address_replacer()
        self.addresses = addresses
        self.launchers: list[Callable[[int], None]] = []

        next_map, next_word, next_pointer = 0, maps * driver.TENSOR_MAP_BYTES, size - len(parameters) * 8
        for launch in evaluation.launches:
            grid = tuple(_numbers(launch.grid, evaluation))
            if any(blocks > most for blocks, most in zip(grid, MAX_GRID, strict=True)):
                raise UsageError(f"the problem is too large: a grid of {grid} blocks exceeds {MAX_GRID}")
            geometry = driver.Geometry(
                grid, launch.block, launch.cluster, launch.shared_bytes, launch.programmatic
            )
            launcher = driver.launcher(evaluation.function(launch), geometry, self.base + next_pointer)
            self.launchers.append(launcher)
            for parameter in launch.parameters:
                if isinstance(parameter.value, TensorMap):
                    place, next_map = next_map, next_map + driver.TENSOR_MAP_BYTES
                    self._encode(place, parameter.value, evaluation)
                else:
                    place, next_word = next_word, next_word + 8
                    self._store(place // 8, parameter, evaluation)
                self.words[next_pointer // 8] = self.base + place
                next_pointer += 8
        self._has_plain_maps = all(map(self._starts_with_address, self._maps))

    @property
    def patches(self) -> Patches | None:
        """This is None if only the driver can give the tensor maps new addresses."""
        return Patches(self._maps + self._pointers, bool(self._scalars)) if self._has_plain_maps else None

    def _starts_with_address(self, place: tuple[int, int, int]) -> bool:
        """Say whether the driver, to replace this tensor map's address, just stores it in the first word.

        That store costs a twentieth of the call. A map's layout is not documented, so each map is tried.
        """
        word = place[0]
        words = self.words[word : word + _MAP_WORDS]
        address, *others = words.tolist()
        encoded, other = words.tobytes(), address ^ _ADDRESS_BITS
        is_plain = not self._replace(self.base + 8 * word, other) and words.tolist() == [other, *others]
        words.cast("B")[:] = encoded
        return is_plain

    def _encode(self, place: int, recipe: TensorMap, evaluation: Evaluation) -> None:
        if not evaluate_stored(recipe.when, evaluation):
            return
        sizes = _numbers(recipe.sizes, evaluation)
        if sizes[0] > MAX_SIZE:  # older manifests of precision: split do not refuse this themselves
            raise UsageError(f"the problem is too large: a length of {sizes[0]:,} exceeds {MAX_SIZE:,}")
        address = evaluate_stored(recipe.address, evaluation)
        if isinstance(address, Address):
            self._maps += ((place // 8, address.index, address.offset),)
            address = self.addresses[address.index] + address.offset
        driver.encode_tensor_map(
            self.base + place,
            recipe.dtype,
            address,
            sizes,
            _numbers(recipe.strides, evaluation),
            _numbers(recipe.box, evaluation),
            recipe.swizzle,
            recipe.l2_promotion,
        )

    def _store(self, word: int, parameter: Parameter, evaluation: Evaluation) -> None:
        assert not isinstance(parameter.value, TensorMap)
        if parameter.type in _REALS:
            real = self.words[word : word + 1].cast("B").cast(_REALS[parameter.type])
            self._scalars += ((real, evaluation.scalars.index(str(parameter.value))),)
            return
        value = evaluate_stored(parameter.value, evaluation)
        if isinstance(value, Address):
            self._pointers += ((word, value.index, value.offset),)
            value = self.addresses[value.index] + value.offset
        bits = 32 if parameter.type == "i32" else 64
        if not -(1 << bits - 1) <= value < 1 << bits - 1:
            raise UsageError(f"the problem is too large: {parameter.name} = {value} exceeds {bits} bits")
        self.words[word] = value  # little-endian, so an i32 is the word's first half

    def move(self, addresses: Sequence[int]) -> None:
        words = self.words
        for word, index, offset in self._maps:
            address = addresses[index] + offset
            if self._has_plain_maps and address and not address & 15:
                words[word] = address
            elif status := self._replace(self.base + 8 * word, address):
                raise driver.bad_replacement(status)
        for word, index, offset in self._pointers:
            words[word] = addresses[index] + offset
        self.addresses = addresses

    def set_scalars(self, scalars: Sequence[float]) -> None:
        for real, index in self._scalars:
            real[0] = scalars[index]
