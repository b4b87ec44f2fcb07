"""Which schedules get simt's transposing warps, and which have lanes that share K."""

import pytest

from gemmgen.completion.complete import complete
from gemmgen.language.reader import read_schedule
from gemmgen.lowering.design import Design
from tests.cases.structures import STRUCTURES


def design_of(structure, **changes):
    return Design.of(complete(read_schedule(STRUCTURES[structure] | changes)))


@pytest.mark.parametrize(
    ("changes", "transposed"),
    [
        ({}, (True, True)),
        ({"layout": "row"}, (True, False)),
        ({"layout": "row", "swap_ab": True}, (False, True)),
        ({"thread_tile": "8x4"}, (True, True)),
        ({"thread_tile": "8x4", "layout": "row"}, (False, False)),
        ({"tile": "64x128x16"}, (False, False)),
        ({"warp_specialization": "none"}, (False, False)),
        ({"gather": "a"}, (False, False)),
    ],
)
def test_spare_warps_transpose_what_is_stored_along_k(changes, transposed):
    assert design_of("transposed_in_stage", **changes).transposed == transposed


@pytest.mark.parametrize("structure", ["lanes_along_k", "lanes_along_k_in_16_bits", "lanes_across_lines"])
def test_the_lanes_of_a_thin_tile_share_k(structure):
    assert design_of(structure).lanes_share_k


def test_a_batch_invariant_tile_keeps_the_order_of_its_sums():
    assert not design_of("lanes_along_k", batch_invariant=True).lanes_share_k
