"""The runs that verify a problem, and the numbers that each array holds in them."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from gemmgen.dtypes import DTYPES, FP8
from gemmgen.language.operations import COMPARISON, OPERATIONS
from gemmgen.language.tree import Apply, Index, Read, Reduce, is_position, walk
from gemmgen.lowering.reductions import list_reductions
from gemmgen.manifest.signature import SOURCE_LINES
from gemmgen.measure.kernels import Distribution
from gemmgen.measure.problem import Problem
from gemmgen.measure.reductions import Cells


@dataclass(frozen=True)
class Inputs:
    name: str
    kind: Literal["integers", "positive", "above", "below", "sparse", "single", "random"]
    padded: bool = False

    @property
    def integers(self) -> bool:
        return self.kind not in ("single", "random")


# Every problem has these. The last leaves the inputs that are timed.
INPUTS = (
    Inputs("integers, padded", "integers", padded=True),
    Inputs("integers", "integers"),
    Inputs("reals", "random"),
)
# Sums of 128 products stay within the FP8 accumulator's exact range, and longer ones leave it.
POSITIVE = Inputs("positive integers", "positive")
# With one product in each sum, no error of summation can hide how the factors were rounded or split.
SINGLE = Inputs("single products", "single")
# A tile's padding holds sums of 0, which win a maximum only if all the real ones lie below that.
ONE_SIDED = Inputs("sums below zero", "below"), Inputs("sums above zero", "above")
# With so few terms that are not 0, even a long reduction's sum is exact, and a lost part of it shows.
SPARSE = Inputs("sparse integers", "sparse")

_SPARSE_PRODUCTS = 2**20  # for each sum of a reduction: fp32 holds their squares' total, four times over
_MOST_POSITIVE = 8  # e5m2 holds every integer up to it
_SMALL_PRODUCT_DEVIATION = 2  # of two integers from -2 to 2
_INT8_PRODUCT_DEVIATION = 256**2 / 12
_LEAST_FP8_DEVIATION = 2.0**-4  # four times e4m3's least normal number
# The greatest product of two block scales over the least, beside integers and beside reals.
_EXACT_SCALE_RANGE, SCALE_RANGE = 16, 4
_UNUSED_SHARE = 1 / 8  # of the rows, which lie past the last offset
_MISSING_SHARE = 1 / 16  # of a gather's indices, which lie just outside the array
_GROUP_SHARES = 0.2, 1.8  # of the mean


def inputs_for(problem: Problem) -> tuple[Inputs, ...]:
    *exact, last = INPUTS
    if any(each.operation != "sum" for each in problem.epilogue.reductions):
        exact += ONE_SIDED
    if _longest_sum(problem) * problem.shape[2] > _SPARSE_PRODUCTS:
        exact.append(SPARSE)
    if problem.dtype.a == "int8":
        return *exact, replace(last, name="all of int8")
    if problem.dtype.a == "fp32":
        return *exact, SINGLE, last
    is_promoted = problem.dtype.a in FP8 and problem.precision == "full"
    if is_promoted and problem.shape[2] * _MOST_POSITIVE**2 <= _exact_limit(problem):
        return *exact, POSITIVE, last
    return *exact, last


def distribution(problem: Problem, inputs: Inputs, name: str) -> Distribution:
    """Chooses the numbers of A, B or an array of the epilogue."""
    dtype, is_factor = problem.arrays[name].dtype, name in ("a", "b")
    if span := _index_span(problem, name):  # with one value on each side that names no element
        precision = DTYPES[dtype].precision
        return _uniform(-1, min(span, 2**precision if precision else int(DTYPES[dtype].largest)))
    if inputs in ONE_SIDED and is_factor:
        if name == "a":  # so much of it is kept that the sums stay four times below the limit
            return _uniform(1, 2, min(1, _exact_limit(problem) / 16 / problem.shape[2]))
        return _uniform(1, 2) if inputs.kind == "above" else _uniform(-2, -1)
    if inputs == SPARSE and name != "b":
        share = _SPARSE_PRODUCTS / _longest_sum(problem)
        return _uniform(-2, 2, min(share / problem.shape[2], _exact_density(problem)) if is_factor else share)
    if inputs.kind == "positive" and is_factor:
        return _uniform(0, _MOST_POSITIVE)
    if inputs.integers:
        return _uniform(-2, 2, _exact_density(problem) if name == "a" else 1)
    if dtype == "int32" == problem.compute == problem.out_dtype:
        return _uniform(-(2**26), 2**26)  # a detour through fp32 would lose bits of these
    if DTYPES[dtype].is_integer:
        return _uniform(-128, 127)
    if inputs.kind == "single":
        return Distribution(deviation=1, density=1, is_single=name == "a")
    # Sums of a deviation near 1 exercise an activation's curve, and let a wrong bias show.
    depth = max(1, problem.shape[2] / problem.matrices) if problem.cuts_k else problem.shape[2]
    deviation = _power_of_two(depth**-0.25) if is_factor else _array_deviation(problem, name)
    return Distribution(deviation=max(deviation, _LEAST_FP8_DEVIATION * (dtype in FP8)), density=1)


def block_scales(problem: Problem, inputs: Inputs, name: str, seed: int) -> NDArray[np.float32]:
    """Draws [batch, rows, columns] scales. Beside integers they are powers of two, which keep sums exact."""
    array, random = problem.arrays[name], np.random.default_rng(seed)
    shape = array.batch, array.rows, array.columns
    most = math.log2(_EXACT_SCALE_RANGE if inputs.integers else SCALE_RANGE) / 4
    if inputs.integers:
        return np.exp2(random.integers(-int(most), int(most), shape, endpoint=True)).astype(np.float32)
    return np.exp2(random.uniform(-most, most, shape)).astype(np.float32)


def uneven_sizes(rows: int, groups: int, random: np.random.Generator) -> NDArray[np.int64]:
    """The sizes add up to `rows`, and as few as can be are 0."""
    sizes = np.zeros(groups, np.int64)
    used = random.permutation(groups)[:rows]
    shares = random.uniform(*_GROUP_SHARES, len(used))
    sizes[used] = 1 + random.multinomial(rows - len(used), shares / shares.sum())
    return sizes


def group_ends(problem: Problem, inputs: Inputs, seed: int) -> NDArray[np.int32]:
    """Beside integers, some groups are empty and some rows are in none. The timed inputs use all."""
    rows, groups = problem.sizes[str(problem.signature.cut)], problem.matrices
    random = np.random.default_rng(seed)
    sizes, is_used = np.zeros(groups, np.int64), np.ones(groups, bool)
    if inputs.integers:
        rows = max(rows - math.ceil(rows * _UNUSED_SHARE), 1)
        # Where a search through the offsets slips: at both ends, and at two in a row.
        is_used[[0, groups // 2, groups - 1, groups // 2 + 1][: groups // 2]] = False
    sizes[is_used] = uneven_sizes(rows, int(is_used.sum()), random)
    return sizes.cumsum().astype(np.int32)


def taken_lines(problem: Problem, inputs: Inputs, seed: int) -> NDArray[np.int32]:
    """Beside integers, some lines repeat and some do not exist. The timed inputs take each line once."""
    lines, random = problem.sizes[SOURCE_LINES], np.random.default_rng(seed)
    if not inputs.integers:
        return random.permutation(lines).astype(np.int32)
    is_missing = random.random(lines) < _MISSING_SHARE
    return np.where(is_missing, random.choice([-1, lines], lines), random.integers(lines, size=lines)).astype(
        np.int32
    )


def _longest_sum(problem: Problem) -> int:
    """Counts the terms of the longest sum of real numbers that the epilogue has, if any."""
    reductions = list_reductions(problem.dtype, problem.epilogue)
    sums = (each for each in reductions if each.node.operation == "sum" and each.term == "fp32")
    return max((Cells.of(each.extent).size(problem) for each in sums), default=0)


def _index_span(problem: Problem, name: str) -> int:
    """Counts the positions that an operand is compared with, such as the columns for `n == target[m]`."""
    axes: set[str] = set()
    for node in problem.epilogue.nodes():
        if isinstance(node, Apply) and OPERATIONS[node.operation].precedence == COMPARISON:
            for each in walk(node) if Read(name) in node.arguments else ():
                if isinstance(each, Index):
                    axes.add(each.axis)
                elif isinstance(each, Reduce) and is_position(each):
                    axes.update({"column": "m", "single": "mn"}.get(each.extent.kind, "n"))
    is_index = any(each.name == name and each.is_index for each in problem.epilogue.operands)
    return math.prod({"m": problem.shape[0], "n": problem.width}[axis] for axis in axes) if is_index else 0


def _uniform(least: int, greatest: int, density: float = 1) -> Distribution:
    return Distribution(least=least, count=greatest - least + 1, density=density)


def _power_of_two(value: float) -> float:
    return 2.0 ** round(math.log2(value))


def _exact_limit(problem: Problem) -> int:
    """The accumulator holds every sum of integers up to this, whatever their block scales."""
    limit = 2**11 if problem.dtype.acc == "fp16" else 2**13 if problem.precision == "fast" else 2**24
    return limit // _EXACT_SCALE_RANGE if problem.is_block_scaled else limit


def _exact_density(problem: Problem) -> float:
    """With this share of A kept, eight deviations of a sum are integers that the accumulator holds."""
    return min(1, (_exact_limit(problem) / 8 / _SMALL_PRODUCT_DEVIATION) ** 2 / problem.shape[2])


def _array_deviation(problem: Problem, name: str) -> float:
    """It is 1, except that the first scale of an int8 product brings its sums back to the output's range."""
    scales = [
        operand.name
        for operand in problem.epilogue.operands
        if operand.is_scale and problem.arrays[operand.name].dtype in ("fp32", "bf16")
    ]
    if problem.dtype.a != "int8" or scales[:1] != [name]:
        return 1
    wanted = 64 if DTYPES[problem.out_dtype].is_integer else 1
    return _power_of_two(wanted / (_INT8_PRODUCT_DEVIATION * math.sqrt(problem.shape[2])))
