"""The kernel structures that completion chooses among, with a schedule's given fields laid over them."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from gemmgen.dtypes import DTYPES
from gemmgen.language.schedule import Schedule
from gemmgen.language.tree import BLOCKS
from gemmgen.lowering.families import FAMILIES
from gemmgen.lowering.memory import MAX_BOX
from gemmgen.lowering.rules.backends import CUTE_VALUES
from gemmgen.lowering.rules.fields import GROUPED_SCHEDULERS
from gemmgen.lowering.rules.weights import DEPTHS
from gemmgen.model.workload import arithmetic_of
from gemmgen.targets import TARGETS

_Tiles = tuple[tuple[int, int, int], ...]


class Outline(NamedTuple):
    """Holds the fields that decide a kernel's speed. Its raster follows from them."""

    tile: tuple[int, int, int]
    swap_ab: bool
    warp_specialization: str
    cluster: tuple[int, int]
    scheduler: str
    split_k: int
    mma: str
    load_bytes: tuple[int, int] | None
    stages: int | None  # None leaves these two to their rules
    warps: tuple[int, int] | None


class OutlineSet(NamedTuple):
    """Stands for every combination of its values. Tiles and clusters are the MMA's rows by its columns.

    A tile's K is that for 16-bit inputs, and holds as many bytes of any other.
    """

    tiles: _Tiles
    schedulers: tuple[tuple[str, int], ...] = (("persistent", 1),)
    swaps: tuple[bool, ...] = (False,)
    warp_specialization: str = "cooperative"
    clusters: tuple[tuple[int, int], ...] = ((1, 1), (2, 1))
    mma: str | None = None  # None is the schedule's family
    load_bytes: tuple[int, int] | None = None
    stages: int | None = None
    warps: tuple[int, int] | None = None


Region = tuple[OutlineSet, ...]  # what a problem's sizes add to its family's usual sets


def _tiles(rows: int, depth: int, *columns: int) -> _Tiles:
    return tuple((rows, each, depth) for each in columns)


_BOTH = (False, True)
_BALANCED = (("balanced", 1),)
_SPLITS = (*(("split_k", slices) for slices in (2, 3, 5, 8, 16)), ("stream_k", 1))

_THIN = (*_tiles(32, 256, 8, 16, 32), *_tiles(48, 256, 8, 16), *_tiles(64, 256, 8, 16))

ALONE = ((1, 1),)  # as `clusters`: each block works by itself
_PAIRS = ((1, 1), (2, 1), (1, 2))

_WGMMA = (
    # Large products.
    OutlineSet(_tiles(128, 64, 256, 192, 128)),
    OutlineSet(_tiles(128, 64, 192) + _tiles(64, 64, 256), warp_specialization="pingpong"),
    OutlineSet(_tiles(128, 64, 128), warp_specialization="pingpong", clusters=((1, 1),)),
    OutlineSet(_tiles(128, 64, 256, 216) + _tiles(256, 64, 160), _BALANCED, _BOTH),
    OutlineSet(_tiles(128, 64, 208), _BALANCED, _BOTH, "pingpong"),
    OutlineSet(_tiles(128, 64, 168), _BALANCED, _BOTH, "pingpong", ((1, 1), (1, 2))),
    # Few tiles and a long K.
    OutlineSet(_tiles(128, 64, 256, 192, 128) + _tiles(192, 64, 192) + _tiles(64, 128, 64), _SPLITS),
    # One wave of small tiles.
    OutlineSet(_tiles(128, 64, 224, 160, 144, 112, 96, 80, 64) + _tiles(64, 64, 128, 64), clusters=_PAIRS),
    OutlineSet(_tiles(64, 128, 112, 96, 80, 64, 48, 32), clusters=_PAIRS),
    OutlineSet(_tiles(128, 64, 80, 72), swaps=_BOTH, clusters=((2, 2),)),
    # One or two hundred tokens, shared by a pair of blocks, on the side that can be cut finely.
    OutlineSet(
        _tiles(128, 64, 96, 80) + _tiles(64, 64, 96, 80),
        (("persistent", 1), ("split_k", 2)),
        (True,),
        clusters=((1, 2),),
    ),
    # A few hundred, cut as finely as they need.
    OutlineSet(
        _tiles(128, 64, 144, 112) + _tiles(192, 64, 160, 112), _BALANCED, (True,), clusters=((1, 1), (1, 2))
    ),
    OutlineSet(_tiles(128, 64, 144, 112), (("split_k", 2), ("split_k", 3)), (True,), clusters=((1, 1),)),
    OutlineSet(_tiles(192, 64, 96, 48), (("persistent", 1), ("split_k", 2)), clusters=((1, 1), (1, 2))),
    # One thin side, which takes the MMA's columns.
    OutlineSet(_THIN + _tiles(48, 128, 32) + _tiles(112, 128, 8, 16, 32), swaps=_BOTH),
    OutlineSet(_tiles(64, 128, 32, 48), swaps=_BOTH, clusters=_PAIRS),
)
# Promoted sums need a second warpgroup to cover their waits. At the largest tiles those waits leave no slack
# for a cluster's, and no registers for sharing tiles.
_PROMOTED = (
    OutlineSet(_tiles(128, 64, 256, 224, 192) + _tiles(256, 64, 128), clusters=((1, 1),)),
    *(
        each._replace(tiles=tuple(tile for tile in each.tiles if tile[0] * tile[1] <= 128 * 160))
        for each in _WGMMA
        if each.warp_specialization != "pingpong" and each.schedulers != _BALANCED
    ),
)
# In tf32, a row-major B needs no repack if it is the left operand.
_TURNED = (
    OutlineSet(_tiles(128, 64, 256, 192, 160, 144, 128, 112, 96, 64), swaps=(True,), clusters=((1, 1),)),
    OutlineSet(_tiles(128, 64, 256, 128) + _tiles(64, 128, 64), _SPLITS, (True,)),
)
# Gates and groups cannot be balanced, and the thin tiles above have no room for both gate and up.
_WIDE = (
    OutlineSet(
        tuple(tile for rows in (16, 32, 64) for tile in _tiles(rows, 64, *range(64, 257, 32))),
        (("persistent", 1), ("split_k", 2)),
        clusters=((1, 1),),
    ),
    OutlineSet(_tiles(128, 64, 208, 176, 112), warp_specialization="pingpong", clusters=((1, 1),)),
    OutlineSet(
        _tiles(128, 64, 8, 16, 32, 48, 64) + _tiles(256, 64, 16, 32, 48, 64, 112),
        swaps=(True,),
        clusters=((1, 1),),
    ),
)

# A quantized weight takes the MMA's rows. The more columns share a decoded row, the less decoding costs.
# In races on an H200, clusters won by 2% at most, and no smaller tile won with stream_k or three slices.
_FEW_SPLITS = (("persistent", 1), *(("split_k", slices) for slices in (2, 4, 8)))
_QUANTIZED = (
    OutlineSet(_tiles(128, 64, 256, 192), (*_FEW_SPLITS[:2], ("stream_k", 1)), (True,), clusters=ALONE),
    OutlineSet(_tiles(128, 64, 256, 216) + _tiles(192, 64, 160), _BALANCED, (True,), clusters=ALONE),
    OutlineSet(
        tuple(tile for rows in (64, 128, 192, 256) for tile in _tiles(rows, 128, 32, 64, 96, 128))
        + tuple(tile for rows in (64, 96, 128, 192, 224) for tile in _tiles(rows, 256, 8, 16)),
        _FEW_SPLITS,
        (True,),
        clusters=ALONE,
    ),
)


def _synchronous(large: _Tiles, small: _Tiles, thin: _Tiles) -> tuple[OutlineSet, ...]:
    """Returns the sets for mma_sync or simt, whose tiles are loaded by TMA or by their own threads."""
    schedulers = (("persistent", 1), *_SPLITS)
    return tuple(
        OutlineSet(tiles, schedulers, swaps, kind, ((1, 1),))
        for kind in ("cooperative", "none")
        for tiles, swaps in ((large + small, (False,)), (thin, _BOTH))
    )


_MMA_SYNC = _synchronous(
    _tiles(128, 64, 256, 128) + _tiles(128, 32, 256, 128),
    _tiles(128, 64, 64) + _tiles(64, 64, 64) + _tiles(32, 64, 64),
    _tiles(128, 64, 16, 32) + _tiles(64, 128, 16, 32),
)
_QUANTIZED_MMA_SYNC = tuple(
    each._replace(swaps=(True,))
    for each in _synchronous(
        _tiles(128, 64, 128, 64) + _tiles(256, 64, 64) + _tiles(256, 64, 128),
        _tiles(128, 128, 32) + _tiles(64, 128, 64, 32),
        _tiles(128, 128, 16) + _tiles(64, 256, 16) + _tiles(32, 256, 16),
    )
)

# The widest block of gate and up takes 256 columns. With simt or fp64, only a short tile holds them.
_WHOLE_BLOCKS = _synchronous((), _tiles(64, 64, 256) + _tiles(32, 64, 256) + _tiles(32, 32, 256), ())


def _deep_fp64(schedule: Schedule) -> OutlineSet:
    """A deeper K block saves waits. It spills beside an operand, and with stream_k if no input is K-major."""
    schedulers = (("persistent", 1), *[("stream_k", 1)] * any(schedule.layout.along_k))
    tiles = () if schedule.epilogue.operands else _tiles(128, 128, 128)
    return OutlineSet(tiles, schedulers, clusters=ALONE)


def _simt(schedule: Schedule) -> tuple[OutlineSet, ...]:
    """ptxas keeps a thread's 128 sums off their operands' register banks only in some arrangements.

    An operand that is read along K must take the longer side. If both are, it manages only 64 sums.
    With fp32, a producer's spare warps transpose such operands, unless they gather.
    """
    is_fp32 = schedule.dtype.a == "fp32"
    largest = {("row", "row"): _tiles(256, 64, 128), ("row", "col"): ()}.get(
        (schedule.layout.a, schedule.layout.b), _tiles(128, 64, 256)
    )
    with_producer = _tiles(128, 64, 256) + _tiles(64, 64, 256) if is_fp32 and not schedule.gather else largest
    large = _tiles(128, 64, 128) + _tiles(128, 32, 128) + _tiles(128, 16, 128)
    small = _tiles(128, 64, 64) + _tiles(64, 64, 64) + _tiles(64, 32, 64)
    small += _tiles(32, 64, 32) + _tiles(16, 32, 16)
    thin = _tiles(128, 64, 8, 16)
    if is_fp32 and not schedule.batch_invariant:  # the lanes of these tiles share K
        thin += _tiles(32, 512, 8) + _tiles(16, 512, 8)
    return tuple(
        each
        for kind, tiles in (("cooperative", with_producer), ("none", largest))
        for each in _synchronous(tiles + large, small, thin)
        if each.warp_specialization == kind
    )


def _sets(schedule: Schedule) -> tuple[OutlineSet, ...]:
    family = FAMILIES[str(schedule.mma)]
    if family.is_asynchronous and schedule.quantization:
        return _QUANTIZED
    if family.is_asynchronous:
        usual = _PROMOTED if arithmetic_of(schedule).promotion else _WGMMA
        if schedule.precision == "tf32" and schedule.layout.b == "row":
            usual += _TURNED
        return usual + _WIDE if schedule.grouped or schedule.epilogue.is_gated else usual
    sets = _MMA_SYNC if family.uses_tensor_cores else _simt(schedule)
    if schedule.quantization:
        sets = _QUANTIZED_MMA_SYNC
    elif schedule.epilogue.is_gated and max(BLOCKS) in schedule.epilogue.blocks:
        sets += _WHOLE_BLOCKS
    elif schedule.dtype.a == "fp64" and family.uses_tensor_cores:
        sets += (_deep_fp64(schedule),)
    has_tma = "tma" in TARGETS[str(schedule.arch)].features
    return tuple(each for each in sets if has_tma or each.warp_specialization == "none")


def _wider(schedule: Schedule) -> Iterator[OutlineSet]:
    """Yields what only the tuner considers: more widths, clusters and slices, either way round."""
    schedulers = (("persistent", 1), *_SPLITS, *(("split_k", slices) for slices in (4, 6, 12)))
    clusters = ((1, 1), (2, 1), (1, 2), (2, 2))
    if not FAMILIES[str(schedule.mma)].is_asynchronous:
        for each in _sets(schedule):
            yield each._replace(
                schedulers=(("data_parallel", 1), *schedulers), swaps=_BOTH, clusters=clusters[:2]
            )
        return
    widths = (8, 16, 24, *range(32, 257, 16))
    shallow = tuple(tile for rows in (64, 128, 192, 256) for tile in _tiles(rows, 64, *widths))
    deep = _tiles(64, 128, *widths[:10]) + _tiles(128, 128, *widths[:8]) + _THIN
    yield OutlineSet(shallow + deep, schedulers, _BOTH, clusters=clusters)
    for kind in ("cooperative", "pingpong"):
        large = tuple(tile for tile in shallow if tile[0] * tile[1] >= 64 * 192)
        yield OutlineSet(large, (("persistent", 1), *_BALANCED), _BOTH, kind, clusters[:3])


def _expand(schedule: Schedule, sets: Iterable[OutlineSet]) -> Iterator[Outline]:
    size, quantization = DTYPES[schedule.dtype.a].size, schedule.quantization
    deepest = max(DEPTHS[quantization.weight_format.bits]) if quantization else MAX_BOX
    for each in sets:
        others = each.mma or str(schedule.mma), each.load_bytes, each.stages, each.warps
        # A given tile may work only one way round.
        swaps = _BOTH if schedule.tile or schedule.warps else each.swaps
        for tile, cluster, (scheduler, slices), swap_ab in product(
            each.tiles, each.clusters, each.schedulers, swaps
        ):
            tile = (*tile[:2], min(deepest, tile[2] * 2 // size))
            if swap_ab if schedule.swap_ab is None else schedule.swap_ab:
                tile, cluster = (tile[1], tile[0], tile[2]), (cluster[1], cluster[0])
            yield Outline(tile, swap_ab, each.warp_specialization, cluster, scheduler, slices, *others)


@lru_cache(maxsize=256)
def outlines(schedule: Schedule, wide: bool = False) -> tuple[Outline, ...]:
    """Lists a schedule's outlines for any sizes, the plainest first. Some may break the rules."""
    return outlines_in(schedule, (*_sets(schedule), *(_wider(schedule) if wide else ())), wide)


def outlines_in(schedule: Schedule, sets: Iterable[OutlineSet], wide: bool = False) -> tuple[Outline, ...]:
    given = {name: value for name in Outline._fields if (value := getattr(schedule, name)) is not None}
    del given["mma"]  # a set names another family only if the user has named none
    if given.get("split_k", 1) > 1:
        given.setdefault("scheduler", "split_k")
    if given.get("scheduler", "split_k") != "split_k":
        given.setdefault("split_k", 1)
    found = (outline._replace(**given) for outline in _expand(schedule, sets))
    if given.get("scheduler") == "split_k" and "split_k" not in given:
        found = (outline._replace(split_k=max(outline.split_k, 2)) for outline in found)
    if schedule.batch_invariant and "scheduler" not in given:  # a split would come and go with M
        found = (outline for outline in found if outline.scheduler not in ("split_k", "stream_k"))
    if schedule.grouped and "scheduler" not in given:
        found = (outline for outline in found if outline.scheduler in GROUPED_SCHEDULERS)
    if schedule.gather and "cluster" not in given:  # a gathered tile cannot be multicast
        is_a = schedule.gather == "a"
        found = (x._replace(cluster=(x.cluster[0], 1) if is_a else (1, x.cluster[1])) for x in found)
    if schedule.quantization and "cluster" not in given:  # nor can a quantized weight
        found = (x._replace(cluster=(1, x.cluster[1])) for x in found)
    if schedule.cut == "m" and not wide and "cluster" not in given:
        # A cluster along M would double the padding of every group.
        found = (outline._replace(cluster=(1, outline.cluster[1])) for outline in found)
    if schedule.epilogue.is_gated and "scheduler" not in given:
        found = (outline for outline in found if outline.scheduler != "balanced")
    if schedule.backend == "cute":
        found = (outline for outline in found if outline.scheduler in CUTE_VALUES["scheduler"])
    return tuple(dict.fromkeys(found))
