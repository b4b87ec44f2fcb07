"""The named arrays in a block's shared memory, apart from the rings of the two operands."""

from typing import NamedTuple

BARRIER_BYTES = 8


class SharedArray(NamedTuple):
    name: str  # of the constant that holds its offset
    bytes: int
    purpose: str  # for the map at the top of the generated source
    barriers: int = 0  # how many mbarriers it holds


def barrier_array(name: str, count: int, purpose: str) -> SharedArray:
    return SharedArray(name, count * BARRIER_BYTES, purpose, count)
