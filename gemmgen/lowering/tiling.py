"""How a tile is divided among warps, and how tiles are handed out."""

import math
from dataclasses import dataclass

from gemmgen.dtypes import DTYPES
from gemmgen.lowering.design import Design

WARP = 32
GROUP_WARPS = 4
MMA_ROWS, MAX_MMA_COLUMNS = 64, 256  # of wgmma
FRAGMENT_ROWS, MICROTILE_COLUMNS = 16, 8  # a warp's share of any tensor-core instruction
BALANCED_RANGE = 32  # of widths, each of which adds its instructions to the main loop
CHUNK = 16  # bytes: what both loaders align addresses and strides to
WIDEST_LINE = 128  # bytes: the largest swizzle


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


@dataclass(frozen=True)
class Microtile:
    """A microtile is the smallest block of results that a warp holds. Each thread has `high` by `wide`."""

    rows: int
    columns: int
    high: int
    wide: int

    @property
    def values(self) -> int:
        return self.high * self.wide


@dataclass(frozen=True)
class Tiling:
    """Rows and columns are the MMA's: the user's N and M under `swap_ab`.

    With a gated epilogue, the first half of each warp's share along N is gate and the second is up.
    """

    rows: int
    columns: int
    warps_down: int
    warps_across: int
    teams: int  # sets of warps with a tile each: ping-pong has 2
    microtile: Microtile
    fragments: int  # of a warp, each one microtile high
    warp_columns: int
    halves: tuple[int, int]  # as in Design
    width_step: int  # between the widths of balanced tiles
    sum_words: int  # registers for each sum
    cluster_down: int
    cluster_across: int
    cluster_k: int
    raster_group: int
    scheduler: str  # single, persistent, balanced or shared: see templates/cuda/scheduler
    reduction: str | None  # cluster or workspace: a template in templates/cuda/reduction

    @property
    def out_rows(self) -> int:
        return self.rows // self.halves[0]

    @property
    def out_columns(self) -> int:
        return self.columns // self.halves[1]

    @property
    def out_fragments(self) -> int:
        return self.fragments // self.halves[0]

    @property
    def out_warp_columns(self) -> int:
        return self.warp_columns // self.halves[1]

    @property
    def covered_rows(self) -> int:
        """Counts the rows of all the warps' fragments. A wgmma may overhang the tile's own rows."""
        return self.warps_down * self.fragments * self.microtile.rows

    @property
    def out_warps_down(self) -> int:
        """Counts the warps down a tile that have results. The others hold only rows past a short tile."""
        return min(self.warps_down, ceil_div(self.out_rows, self.microtile.rows))

    @property
    def cluster_size(self) -> int:
        return self.cluster_down * self.cluster_across * self.cluster_k

    @property
    def multicast(self) -> bool:
        return self.cluster_size > self.cluster_k

    @property
    def widths(self) -> range:
        """Lists the widths of the kernel's MMA instructions, the widest first."""
        count = BALANCED_RANGE // self.width_step + 1 if self.scheduler == "balanced" else 1
        return range(self.warp_columns, 0, -self.width_step)[:count]

    @property
    def fragment_values(self) -> int:
        return self.warp_columns // self.microtile.columns * self.microtile.values

    @property
    def accumulators(self) -> int:
        """Counts the registers that a thread's sums take."""
        return self.fragments * self.fragment_values * self.sum_words

    @property
    def tile_warps(self) -> int:
        return self.warps_down * self.warps_across

    @property
    def consumer_warps(self) -> int:
        return self.teams * self.tile_warps

    @property
    def partial_bytes(self) -> int:
        """Counts the bytes of one block's partial sums."""
        return self.tile_warps * WARP * ceil_div(self.accumulators * 4, CHUNK) * CHUNK


@dataclass(frozen=True)
class Subtiles:
    """The epilogue works on one fragment of a warp's results, `columns` at a time."""

    transposed: bool
    columns: int
    across: int
    count: int

    def size(self, dtype: str) -> int:
        return FRAGMENT_ROWS * self.columns * DTYPES[dtype].size

    @property
    def box(self) -> tuple[int, int]:
        return (FRAGMENT_ROWS, self.columns) if self.transposed else (self.columns, FRAGMENT_ROWS)


def gated_runs(design: Design, tiling: Tiling) -> tuple[int, int]:
    """Returns the rows, and the columns, after which a tile turns from gate to up or back, or 0."""
    rows = tiling.out_fragments * tiling.microtile.rows * design.family.warps_per_mma
    return rows * (tiling.halves[0] > 1), tiling.out_warp_columns * (tiling.halves[1] > 1)


def tile_warps(design: Design, split_in_cluster: bool = False) -> Tiling:
    rows, columns = design.oriented(design.tile)
    warps_down, warps_across = design.oriented(design.warps)
    microtile = design.family.microtile(design)
    cluster_down, cluster_across = design.oriented(design.cluster)
    blocks = () if design.swap_ab else design.epilogue.blocks  # which a narrowed tile must hold whole
    shared = design.scheduler in ("split_k", "stream_k") and not split_in_cluster
    single = design.scheduler == "data_parallel" or split_in_cluster
    return Tiling(
        rows=rows,
        columns=columns,
        warps_down=warps_down,
        warps_across=warps_across,
        teams=2 if design.warp_specialization == "pingpong" else 1,
        microtile=microtile,
        fragments=ceil_div(rows, microtile.rows * warps_down),
        warp_columns=columns // warps_across,
        halves=design.halves,
        width_step=math.lcm(design.family.column_step(design), *blocks),
        sum_words=design.arithmetic.words,
        cluster_down=cluster_down,
        cluster_across=cluster_across,
        cluster_k=design.split_k if split_in_cluster else 1,
        raster_group=design.raster // cluster_down,
        scheduler="shared" if shared else "single" if single else design.scheduler,
        reduction="workspace" if shared else "cluster" if split_in_cluster else None,
    )


def cut_subtiles(design: Design, tiling: Tiling) -> Subtiles:
    columns, width = tiling.microtile.columns, tiling.out_warp_columns
    if design.is_staged:
        # 8-bit results wait in as many registers as 16-bit ones.
        columns = min(WIDEST_LINE // max(*design.subtile_sizes, 2), 1 << (width.bit_length() - 1))
    if design.backend == "cute":  # whose subtiles are all whole
        columns = math.gcd(columns, width)
    across = ceil_div(width, columns)
    return Subtiles(design.out_transposed, columns, across, across * tiling.out_fragments)
