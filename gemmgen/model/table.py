"""Kernels as columns of numbers, so that the model can take them all at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[Any]
ZERO: Any = np.float64(0)  # stands for a column of zeros, and is far cheaper to calculate with
KEPT_TABLES = 64  # in each cache of what follows from a table


@dataclass(frozen=True, eq=False)
class Table:
    """Each field is a column with a row for each kernel. Rows and columns are the MMA's, and flags 0 or 1.

    A table never changes, and equals only itself, so what follows from it alone can be cached cheaply.
    """

    rows: Numbers
    columns: Numbers
    depth: Numbers
    down: Numbers
    across: Numbers
    slices: Numbers
    stages: Numbers
    raster_group: Numbers  # panels that are walked together
    edge: Numbers  # operand elements that a warp of mma_sync, or a thread of simt, reads for each product
    read_elements: Numbers  # from shared memory by all the warps, for each unit of K; not for wgmma
    cuts: Numbers  # of a tile's width, into wgmmas
    is_swapped: Numbers
    is_pingpong: Numbers
    is_copied: Numbers
    is_balanced: Numbers
    is_streamed: Numbers
    is_lone: Numbers  # one warpgroup multiplies
    sums_in_cluster: Numbers
    family: Numbers  # an index into FAMILIES
    a_bytes: Numbers  # that are loaded at once, and that A must be aligned to
    b_bytes: Numbers
    sum_stages: Numbers  # the bytes of a tile's sums over those of a stage
    warps: Numbers  # that multiply
    residents: Numbers  # blocks that an SM holds at once
    transposes_left: Numbers  # it can, so that operand's layout alone causes no repack
    lanes_share_k: Numbers  # in simt's thin form

    def take(self, indices: Sequence[int] | Numbers) -> "Table":
        return Table(*np.array(list(vars(self).values())).take(indices, axis=1))
