"""How right kernels round, in NumPy: the sums of each precision, the epilogue and the store."""

import itertools
from functools import partial

import ml_dtypes
import numpy as np

from gemmgen.dtypes import DTYPES, FP8
from gemmgen.language.numerics import compute_type, integer_parts
from gemmgen.language.operations import OPERATIONS
from gemmgen.language.tree import HALVES, POSITIONS, Accumulator, Constant, Index, Read, Reduce, Result
from gemmgen.runtime.views import numpy_dtype


def slices(a, b, depth):
    a, b = a.astype(np.float64), b.astype(np.float64)
    return ((a[..., k : k + depth], b[..., k : k + depth, :]) for k in range(0, a.shape[-1], depth))


def truncate(values, bits, beside=None):
    """Towards zero, to that many significant bits of `beside` or else of the values themselves."""
    unit = np.ldexp(1.0, np.frexp(values if beside is None else beside)[1] - bits)
    return np.trunc(values / unit) * unit


def rounded_product(a, b, dtype, depth=1):
    total = dtype(0)
    for x, y in slices(a, b, depth):
        total = (total + x @ y).astype(dtype)
    return total


def truncating_product(a, b, depth=16):
    """As tensor cores sum: several products at a time, towards zero."""
    total = 0.0
    for x, y in slices(a, b, depth):
        total = truncate(total + x @ y, 24)
    return total.astype(np.float32)


def fp8_product(a, b):
    """32 products and the sum so far are each cut to 14 bits of the largest, and so is their sum."""
    total = np.zeros(())
    for x, y in slices(a, b, 32):
        products = x[..., None] * y[..., None, :, :]
        largest = np.maximum(abs(products).max(-2), abs(total))
        aligned = truncate(products, 14, largest[..., None, :]).sum(-2) + truncate(total, 14, largest)
        total = truncate(aligned, 14)
    return total.astype(np.float32)


def promoted(product, a, b):
    return sum(product(x, y) for x, y in slices(a, b, 128))


def to_tf32(values, increment=0x1000):
    """By default to the nearest, and ties away from zero."""
    bits = np.ascontiguousarray(values).view(np.uint32)
    return ((bits + np.uint32(increment)) & np.uint32(0xFFFFE000)).view(np.float32)


def split_product(a, b, pairs=((0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (2, 0))):
    """Of these pairs of bf16 terms, the largest first: the order that truncates most."""

    def terms(rest):
        for _ in range(3):
            yield (term := rest.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float64))
            rest = rest - term

    def stretch(x, y):
        total = 0.0
        for left, right in slices(x, y, 16):
            lefts, rights = list(terms(left)), list(terms(right))
            for i, j in pairs:
                total = truncate(total + lefts[i] @ rights[j], 24)
        return total.astype(np.float32)

    return promoted(stretch, a, b)


_PRODUCTS = {
    "tf32": lambda a, b: truncating_product(to_tf32(a), to_tf32(b), 8),
    "split": split_product,
    "fast": fp8_product,
    **dict.fromkeys(FP8, partial(promoted, fp8_product)),
    **dict.fromkeys(("fp16", "bf16"), truncating_product),
    "fp32": partial(rounded_product, dtype=np.float32),
    "fp64": partial(rounded_product, dtype=np.float64, depth=4),
    "int8": lambda a, b: (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int32),
}


def product(types, precision, a, b):
    if types.acc == "fp16":
        return rounded_product(a, b, np.float16, 16)
    return _PRODUCTS[types.a if precision == "full" else precision](a, b)


def scaled_product(product, a, b, a_scales, b_scales):
    a_scales, b_scales = a_scales.astype(np.float32), b_scales.astype(np.float32)
    by_column = np.repeat(b_scales, 128, -1)[..., : b.shape[-1]]
    return sum(
        product(x, y) * (a_scales[..., block, None] * by_column[..., None, block, :])
        for block, (x, y) in enumerate(slices(a, b, 128))
    )


def gathered(array, index):
    exists = (index >= 0) & (index < len(array))
    return np.where(exists[:, None], array[index * exists], array.dtype.type(0))


def multiply(product, a, b, block_scales=None, offsets=None):
    """With groups of rows, only the rows that are in one."""
    if offsets is None:
        return scaled_product(product, a, b, *block_scales) if block_scales else product(a, b)
    parts, spans = [], list(itertools.starmap(slice, itertools.pairwise((0, *offsets))))
    if b.ndim == 2:
        zeros = np.zeros_like(product(a[:, :1], b[:1]))
        return np.stack([product(a[:, k], b[k]) if k.start < k.stop else zeros for k in spans])
    for group, rows in enumerate(spans):
        scales = block_scales and (block_scales[0][rows], block_scales[1][group])
        parts.append(multiply(product, a[rows], b[group], scales))
    return np.concatenate(parts)


def fold(operation, terms):
    """Reduces the last axis in the terms' own type. A sum has chains as long as the bound allows."""
    if operation in POSITIONS:
        return getattr(np, operation)(terms, -1) if terms.shape[-1] else np.full(terms.shape[:-1], -1)
    if operation == "sum":
        runs = np.split(terms, range(1024, terms.shape[-1], 1024), -1)
        return sum(run.cumsum(-1, dtype=run.dtype)[..., -1:].sum(-1, dtype=run.dtype) for run in runs)
    least, most = (-np.inf, np.inf) if terms.dtype.kind == "f" else (-(2**31), 2**31 - 1)
    if operation != "logsumexp":
        identity = {} if terms.size else {"initial": least if operation == "max" else most}
        return getattr(np, operation)(terms, -1, **identity)
    shift = np.nan_to_num(terms.max(-1, initial=least, keepdims=True), posinf=0, neginf=0)
    return shift[..., 0] + np.log(fold("sum", np.exp(terms - shift)))


def _reduce(node, terms, first_row, fold):
    """Returns values that broadcast against the terms."""
    width, kind = terms.shape[-1], node.extent.kind

    def part(values, first):
        result = fold(node.operation, values)
        return np.where(result < 0, -1, result + first) if node.operation in POSITIONS else result

    if kind == "column":
        return part(terms.swapaxes(-1, -2), first_row)[..., None, :]
    if kind == "single":
        return part(terms.reshape(*terms.shape[:-2], -1), first_row * width)[..., None, None]
    step = node.extent.block or width
    blocks = np.stack([part(terms[..., n : n + step], n) for n in range(0, width, step)], -1)
    return blocks.repeat(step, -1)[..., :width]


def apply_epilogue(types, epilogue, acc, operands, offsets=None, fold=fold):
    """Each output, by name. Rounds to the compute type, or wraps, after every operation."""
    if offsets is None:
        return _apply(types, epilogue, acc, operands, 0, fold)
    groups = []
    for group, (start, end) in enumerate(itertools.pairwise((0, *offsets))):
        own = {x.name: operands[x.name][group] if x.batched else operands[x.name] for x in epilogue.operands}
        own |= {x.name: own[x.name][start:end] for x in epilogue.operands if x.kind in ("row", "matrix")}
        groups.append(_apply(types, epilogue, acc[start:end], own, int(start), fold))
    return {
        line.name: (np.stack if line.extent.kind in ("column", "single") else np.concatenate)(
            [results[line.name] for results in groups]
        )
        for line in epilogue.outputs
    }


def _apply(types, epilogue, acc, operands, first_row, fold):
    described = {operand.name: operand for operand in epilogue.operands}
    compute = numpy_dtype(compute_type(types, epilogue))
    integers = integer_parts(types, epilogue)
    *batch, rows, width = shape = *acc.shape[:-1], acc.shape[-1] // (1 + epilogue.is_gated)
    results = {}

    def half(values, name):
        return np.split(values, 2, -1)[HALVES.index(name)] if name in HALVES else values

    def read(operand):
        values = operands[operand.name]
        if operand.kind in ("scalar", "matrix"):
            return values
        return np.expand_dims(values, -1 if operand.kind == "row" else -2)

    def unrounded(node):
        if isinstance(node, Accumulator):
            return half(acc, node.name)
        if isinstance(node, Constant):
            return node.value
        if isinstance(node, Result):
            return results[node.name]
        if isinstance(node, Read):
            return half(read(described[node.name]), node.half)
        if isinstance(node, Index):
            return np.arange(width) if node.axis == "n" else first_row + np.arange(rows)[:, None]
        if isinstance(node, Reduce):
            terms = value(node.argument) if node in integers else value(node.argument).astype(compute)
            return _reduce(node, np.broadcast_to(terms, shape), first_row, fold)
        form = OPERATIONS[node.operation].numpy
        if node in integers:  # only the condition of a `where` can be real
            return form(
                *(value(x) if x in integers else value(x) != 0 for x in node.arguments), dtype="int64"
            )
        return form(*(value(argument).astype(compute) for argument in node.arguments))

    def value(node):
        if node in integers:
            return np.asarray(unrounded(node)).astype(np.int64)
        return (
            np.asarray(unrounded(node)).astype(np.int64 if compute.kind == "i" else compute).astype(compute)
        )

    def stored(line):
        values, kind = results[line.name], line.extent.kind
        if kind in ("column", "single"):
            return np.broadcast_to(values, (*batch, 1, width if kind == "column" else 1))[..., 0, :]
        return np.broadcast_to(values, shape)[..., 0 if kind == "row" else np.s_[:: line.extent.block or 1]]

    with np.errstate(all="ignore"):
        for line in epilogue.lines:
            results[line.name] = value(line.root)
    return {line.name: stored(line) for line in epilogue.outputs}


def write(array, result):
    """Fills an output, but for any rows past the last offset."""
    array[tuple(map(slice, result.shape))] = result


def convert(values, name):
    """As a store does."""
    dtype = DTYPES[name]
    if dtype.is_integer:
        values = np.clip(np.rint(np.nan_to_num(values.astype(np.float64))), -dtype.largest - 1, dtype.largest)
    elif dtype.saturates:
        values = np.clip(values, -dtype.largest, dtype.largest)
    with np.errstate(all="ignore"):
        return values.astype(np.float32 if dtype.size < 4 else values.dtype).astype(numpy_dtype(name))
