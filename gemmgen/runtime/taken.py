"""`take` stands for some rows of an array, which a kernel then reads where they lie."""

from collections.abc import Mapping
from typing import Any

from gemmgen.errors import UsageError
from gemmgen.runtime.weights import PackedWeight

# An index travels among a call's named arrays. Its name there says which matrix it belongs to, and that
# matrix's layout: the rows that were taken are its lines.
TAKES = {
    "the index of a": ("a", "row"),
    "the index of a.T": ("a", "col"),
    "the index of b": ("b", "row"),
    "the index of b.T": ("b", "col"),
}


class Taken:
    """This stands for `array[index]`, or for its transpose, as an operand of a product."""

    def __init__(self, array: Any, index: Any, is_transposed: bool = False) -> None:
        self.array, self.index, self.is_transposed = array, index, is_transposed

    @property
    def T(self) -> "Taken":
        return Taken(self.array, self.index, not self.is_transposed)

    mT = T

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (*self.index.shape, *self.array.shape[1:])
        return shape[::-1] if self.is_transposed else shape

    def __repr__(self) -> str:
        return f"gemmgen.take({self.array!r}, {self.index!r}){'.T' * self.is_transposed}"


def take(array: Any, index: Any) -> Taken:
    """Stands for `array[index]` as either operand of a product, and copies nothing.

    The index is a vector of int32 or int64. An element of it that is no row of the array reads zeros.
    """
    if isinstance(array, Taken):
        raise UsageError("take needs an array, not the result of another take; combine the two indices")
    if isinstance(array, PackedWeight):
        raise UsageError("take cannot choose among the rows of a PackedWeight, which are packed together")
    if index is None or isinstance(index, (int, float, list, tuple, range, slice)):
        raise UsageError(f"take needs its index as an array of int32 or int64, not as {type(index).__name__}")
    return Taken(array, index)


def unwrap(a: Any, b: Any, named: Mapping[str, Any]) -> tuple[Any, Any, Mapping[str, Any]]:
    """Returns the arrays behind a and b, and the named values with any index among them."""
    if isinstance(a, Taken):
        if isinstance(b, Taken):
            raise UsageError("only one of a and b can come from take; gather the other with array[index]")
        return a.array, b, {**named, "the index of a.T" if a.is_transposed else "the index of a": a.index}
    if isinstance(b, Taken):
        return a, b.array, {**named, "the index of b.T" if b.is_transposed else "the index of b": b.index}
    return a, b, named
