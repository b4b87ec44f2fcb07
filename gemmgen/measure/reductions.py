"""The intervals of an epilogue's reductions: the memory that they take, and the launches that find them."""

from ctypes import Structure, c_int64
from dataclasses import dataclass

from gemmgen.language.tree import Extent
from gemmgen.lowering.tiling import ceil_div
from gemmgen.measure.kernels import Queue, members
from gemmgen.measure.problem import Problem

RESULT_BYTES, STATE_BYTES = 72, 64

_THREADS = 1 << 18  # enough to fill a GPU
_FAN_IN = 16  # a thread takes at least so many terms, or so many states


class _Folding(Structure):
    _fields_ = members(c_int64, "states count shares")


@dataclass(frozen=True)
class Cells:
    """Cuts a product into the parts that have one value each."""

    keeps_rows: bool
    width: int  # 0 stands for all the columns

    @classmethod
    def of(cls, extent: Extent) -> "Cells":
        widths = {"matrix": 1, "column": 1, "block": extent.block}
        return cls(extent.kind not in ("column", "single"), widths.get(extent.kind, 0))

    def count(self, problem: Problem, rows: int) -> int:
        """Counts those of the whole batch or of all groups, where so many rows are in use."""
        across = ceil_div(problem.width, self.width or problem.width)
        return across * (problem.results * rows if self.keeps_rows else problem.matrices)

    def size(self, problem: Problem) -> int:
        """No cell has more elements than this."""
        return min(self.width or problem.width, problem.width) * (1 if self.keeps_rows else problem.shape[0])


def _cells(problem: Problem) -> list[Cells]:
    return [Cells.of(each.extent) for each in problem.epilogue.reductions]


def _shares(problem: Problem, cells: Cells) -> int:
    """So many threads share the terms of one result."""
    return max(1, min(_THREADS // cells.count(problem, problem.shape[0]), cells.size(problem) // _FAN_IN))


def lay_out(problem: Problem, start: int = 0) -> list[int]:
    """Returns the address of each reduction's results, then that of the threads' states, and then the end."""
    addresses, states = [start], 0
    for cells in _cells(problem):
        count, shares = cells.count(problem, problem.shape[0]), _shares(problem, cells)
        addresses.append(addresses[-1] + count * RESULT_BYTES)
        states = max(states, count * shares * (shares > 1))
    return [*addresses, addresses[-1] + states * STATE_BYTES]


def compute_reductions(
    queue: Queue, problem: Problem, source: str, reference: Structure, states: int, rows: int
) -> None:
    """They run in order, since one may use a block's result. In a grouped product, `rows` are in use."""
    for number, cells in enumerate(_cells(problem)):
        count, shares = cells.count(problem, rows), _shares(problem, cells)
        job = _Folding(states, count, shares)
        queue.launch_over(f"fold_{number}", count * shares, reference, job, source=source)
        while shares > 1:
            earlier, shares = shares, ceil_div(shares, _FAN_IN)
            job = _Folding(states, count, shares)
            queue.launch_over(f"merge_{number}", count * shares, reference, job, earlier, source=source)
