"""The further outlines that a problem's sizes call for: small, narrow, deep and unaligned products.

Only the sizes that stay the same from call to call count, so that a weight has one menu.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from gemmgen.completion.outlines import ALONE, OutlineSet, Region
from gemmgen.completion.sizes import Sizes
from gemmgen.dtypes import DTYPES
from gemmgen.language.fields import VARYING_FIELDS
from gemmgen.language.schedule import DEFAULT_LOAD_BYTES, Schedule
from gemmgen.lowering.families import FAMILIES
from gemmgen.lowering.families.mma_sync import MmaSync
from gemmgen.lowering.families.simt import THIN_COLUMNS, Simt
from gemmgen.lowering.memory import NARROWEST_COPY
from gemmgen.lowering.summing import can_sum_apart
from gemmgen.lowering.tiling import CHUNK, ceil_div
from gemmgen.model.workload import CLUSTER_REACH, Workload
from gemmgen.targets import Gpu

_STRUCTURE = [name for name in VARYING_FIELDS if name not in ("shape", "alignment", "max_sms", "backend")]
_NARROW, _MIDDLING, _DEEP = 128, 1536, 2048  # sizes
_MOST_SLICES = 8  # that one warp adds up faster than a kernel of its own
_STREAM = (("stream_k", 1),)
# For a few dot products, MMAs would form one long chain. Eight stages let two of these blocks share an SM.
_DOT = OutlineSet(((16, THIN_COLUMNS, 256),), _STREAM, clusters=ALONE, mma=Simt.name, stages=8)


@dataclass(frozen=True)
class Posed(Workload):
    region: Region


class _Sizes(NamedTuple):
    """The size that counts tokens is None."""

    m: int | None
    n: int
    k: int | None

    @property
    def least(self) -> int:
        return min(size for size in self if size)


def token_axis(schedule: Schedule) -> int | None:
    """Says which of M, N and K comes and goes, as a number of tokens does.

    It is the outer axis of A. In a weight's gradient that is K, which is then the outer axis of B too.
    """
    layout = schedule.layout
    if schedule.cut == "k":
        return 2
    return 0 if layout.a == "row" else 2 if layout.b == "row" and not schedule.grouped else None


def is_open(given: Schedule) -> bool:
    """Says whether the schedule leaves the whole structure of its kernel to completion."""
    is_fixed = any(getattr(given, name) is not None for name in _STRUCTURE)
    return not (is_fixed or given.batch_invariant or given.backend == "cute")


def _fitting(size: int | None, sides: tuple[int, ...], most: int = 3) -> tuple[int, ...]:
    """Keeps the largest sides that a matrix of that size more than half fills, or else the least."""
    return (tuple(side for side in sides if side < 2 * size)[-most:] or sides[:1]) if size else sides


def _load_bytes(schedule: Schedule, sizes: _Sizes) -> tuple[int, int] | None:
    """Returns the widest loads that read dense operands in place."""
    size, layout = DTYPES[schedule.dtype.a].size, schedule.layout
    lengths = sizes.k if layout.a == "row" else sizes.m, sizes.n if layout.b == "row" else sizes.k
    a, b = (math.gcd(CHUNK, size * (length or CHUNK)) for length in lengths)
    return None if (a, b) == DEFAULT_LOAD_BYTES or schedule.alignment == "16" else (a, b)


def _warp_fed(sizes: _Sizes, load_bytes: tuple[int, int] | None) -> Iterator[OutlineSet]:
    """Many small blocks of mma_sync share an SM, and their threads load at any alignment."""
    plain = OutlineSet((), (("persistent", 1),), (False,), "none", ALONE, MmaSync.name, load_bytes)
    is_held = min(load_bytes or DEFAULT_LOAD_BYTES) < NARROWEST_COPY
    sides, depths = (16, 32, 64, 128), _fitting(sizes.k, (16, 32, 64, 128))
    if sizes.k:
        depths = depths[-1:] if sizes.k <= 32 else tuple(depth for depth in depths if depth > 16)
    for tile in product(_fitting(sizes.m, sides), _fitting(sizes.n, sides), depths):
        m, n, k = tile
        if k * (m + n) <= (64 * 192 if k <= 64 else 128 * 48):
            # A third stage takes the room of further blocks, and is of no use to loads into registers.
            is_short = is_held or k != 32 or (sizes.k or math.inf) <= k
            yield plain._replace(tiles=(tile,), stages=2 if is_short else None)
        if 16 * 16 < m * n <= (16 * 32 if is_held else 32 * 64) and k <= (16 if is_held else 32):
            yield plain._replace(tiles=(tile,), warps=(1, 1))
    if sizes.least <= 32 and (sizes.k or _DEEP) >= _DEEP:
        yield plain._replace(tiles=((16, 16, 128 if is_held else 256), (32, 32, 64)), schedulers=_STREAM)


def _narrow(sizes: _Sizes) -> Iterator[OutlineSet]:
    """These tiles hug the matrices. Their clusters keep all the SMs from asking L2 for one small B."""
    depths = _fitting(sizes.k, (16, 32, 64))[-1:] if sizes.k else (16, 64)
    heights, widths = _fitting(sizes.m, (64, 128, 256)), _fitting(sizes.n, (16, 32, 64, 128))[-2:]
    yield OutlineSet(tuple(product(heights, widths, depths)), clusters=((1, 1), (2, 1), (4, 1)))
    yield OutlineSet(tuple(product((64,), widths, depths)), clusters=ALONE, stages=4)


def _middling(sizes: _Sizes) -> Iterator[OutlineSet]:
    """A short side of the output leaves few ways to fill the last wave, so more tiles compete."""
    yield OutlineSet(((192, 128, 64), (192, 192, 64)), clusters=((1, 1), (1, 2)))
    yield OutlineSet(((128, 160, 64), (128, 96, 64)), swaps=(True,), clusters=((2, 1),))
    yield OutlineSet(((192, 96, 64), (128, 96, 64)), (("persistent", 1),), (True,), "pingpong", ALONE)
    if (sizes.k or _DEEP) >= _DEEP:
        yield OutlineSet(((64, 192, 64), (128, 96, 64)), (("split_k", 2),), clusters=ALONE)


def _deep(sizes: _Sizes) -> Iterator[OutlineSet]:
    """A few tiles share a long K among all the SMs. The tokens never take the MMA's columns here."""
    for swap, rows, columns in ((False, sizes.m, sizes.n), (True, sizes.n, sizes.m)):
        if not columns or (swap and columns >= sizes.n):
            continue
        for m, n in product(_fitting(rows, (64, 128)), _fitting(columns, (16, 32, 64, 96, 128, 192), 4)):
            downs = [down for down in (1, 2, 4) if m * (down - 1) < (rows or 2 * m)]
            clusters = [x for x in product(downs, (1, 2) if n < columns else (1,)) if math.prod(x) <= 4]
            depth = 256 if m + n <= 96 else 64
            yield OutlineSet(((m, n, depth),), _STREAM, (swap,), clusters=tuple(clusters))


def _filling(sets: Iterable[OutlineSet], m: int, n: int, sms: int) -> Iterator[OutlineSet]:
    """Gives each of these tiles just the slices that fill the GPU, if they are few."""
    for each in sets:
        rows, columns = (n, m) if each.swaps[0] else (m, n)
        for (high, wide, _), (down, across) in product(each.tiles, each.clusters):
            blocks = ceil_div(rows, high * down) * ceil_div(columns, wide * across) * down * across
            slices = int(sms * CLUSTER_REACH[down * across]) // blocks
            if 1 < slices <= _MOST_SLICES:
                yield each._replace(schedulers=(("split_k", slices),), clusters=((down, across),))


def region_of(given: Schedule, settled: Schedule, all_sizes: Sizes, gpu: Gpu) -> Region:
    """`settled` is `given` with the fields that no size decides."""
    is_special = settled.quantization or settled.grouped or settled.gather or settled.scaling
    if is_special or DTYPES[settled.dtype.a].size != 2 or not is_open(given):
        return ()
    (m, n, k, batch), axis, family = all_sizes, token_axis(settled), FAMILIES[str(settled.mma)]
    sizes = _Sizes(None if axis == 0 else m, n, None if axis == 2 else k)
    is_small, load_bytes = batch > 1 or sizes.least <= _NARROW, _load_bytes(settled, sizes)
    sets: list[OutlineSet] = []
    if family.uses_tensor_cores and (is_small or load_bytes):
        sets += _warp_fed(sizes, load_bytes)
    if family.is_asynchronous and is_small and (batch == 1 or not load_bytes):
        sets += _narrow(sizes)
    if family.is_asynchronous and batch == 1 and min(sizes.m or n, n) <= _MIDDLING:
        sets += _middling(sizes)
        is_few = (sizes.m or 1) * n <= _MIDDLING**2 / 2 and (sizes.k or _DEEP) >= _DEEP
        deep = list(_deep(sizes)) if is_few else []
        if deep and can_sum_apart(settled):
            sets += [*deep, _DOT] if n == 1 and all(settled.layout.along_k) else deep
        sets += _filling(deep, m, n, gpu.sm_count) if sizes.m else ()
    return tuple(sets)
