"""Faults planted in generated source, each of which the emulator must catch."""

import re
from dataclasses import replace

import pytest

import gemmgen
from tests.cases.building import compile_for_hopper
from tests.cases.edges import EDGES
from tests.cases.running import run_case
from tests.cases.structures import STRUCTURES
from tests.emulated.device import KernelFault

WRONG = "results are wrong"
SEEDS = 8

# By name: a schedule, a problem, a pattern in the source, its replacement, and what the failure must say.
FAULTS = {
    "wrong phase": (
        *("held_results", "ring_laps"),
        *(r"(wait\(empty\(stage\), stage\.parity) \^ 1", r"\1"),
        r"deadlock(.|\n)*threads 0-255 wait for phase 0 of the mbarrier at offset \d+, which lacks 1 of 1",
    ),
    "phase never flips": (
        *("held_results", "ring_laps"),
        *(r"(wait\(full\(stage\)), stage\.parity", r"\1, 0"),
        f"{WRONG}|deadlock|more arrivals|on their way",
    ),
    "no wait for loads": (
        *("held_results", "at_tile"),
        *(r"ptx::wait\(full\(stage\), stage\.parity\);", ""),
        f"{WRONG}|on their way",
    ),
    "no wait for the last MMAs": ("held_results", "at_tile", r"ptx::mma_wait<0>\(\);", "", "wgmma in flight"),
    "early release": ("held_results", "ring_laps", r"mma_wait<1>", "mma_wait<2>", WRONG),
    "no wait for stores": (
        "held_results",
        "at_tile",
        r"stores<OUT_BUFFERS - 1>",
        "stores<OUT_BUFFERS>",
        WRONG,
    ),
    "exit before stores": (
        "held_results",
        "at_tile",
        r"stores<0>",
        "stores<1>",
        "exits before .* TMA stores",
    ),
    "too many bytes": (
        *("held_results", "at_tile"),
        *(r"(arrive_expecting\(full\(stage\),)", r"\1 16 +"),
        "deadlock(.|\n)*lacks 0 of 1 arrivals and 16 bytes",
    ),
    "too few bytes": (
        *("held_results", "ring_laps"),
        *(r"(arrive_expecting\(full\(stage\),)[^;]*;", r"\1 Left::BYTES);"),
        f"{WRONG}|deadlock",
    ),
    "whole boxes expected at an edge": (
        *("multicast", "above_tile"),
        *(r"if \(!is_cut\(\)\) return Tile::BYTES;", "return Tile::BYTES;"),
        "deadlock",
    ),
    "wrong operand swizzle": ("held_results", "at_tile", r"== 128 \? 1 :", "== 128 ? 2 :", WRONG),
    "wrong output swizzle": (
        "held_results",
        "at_tile",
        r"offset \^ offset / 128",
        "offset ^ offset / 256",
        WRONG,
    ),
    "dropped K tail": ("held_results", "above_tile", r"(work\.blocks = args\.k_blocks)", r"\1 - 1", WRONG),
    "no proxy fence": ("held_results", "at_tile", r"ptx::fence_async\(\);", "", "no proxy fence"),
    "TMA store of a ragged line": (
        *("held_results", "above_tile"),
        *(r" && length % PER_CHUNK == 0", ""),
        "outside out were written",
    ),
    "box off 16 bytes": (
        "held_results",
        "at_tile",
        r"(tma_load\(target, map, x)",
        r"\1 + 4",
        "multiple of 16",
    ),
    "read past a vector": (
        "held_results",
        "below_tile",
        r"data && inside",
        "data",
        "global .* out of bounds",
    ),
    "write past shared memory": (
        *("held_results", "at_tile"),
        *(r"(OUT_STAGING = )\d+", r"\g<1>262144"),
        "shared offset .* out of bounds",
    ),
    "registers overspent": (
        *("held_results", "one"),
        *(r"(CONSUMER_REGISTERS = \d+)", r"\1 + 8"),
        "deadlock(.|\n)*registers that no warp has given up",
    ),
    "no wait for the previous kernel": (
        *("held_results", "at_tile"),
        *(r"ptx::wait_for_previous_kernel\(\);", ""),
        "before the previous kernel",
    ),
    "no wait for peers' barriers": (
        *("multicast", "at_tile"),
        *(r"ptx::cluster_wait\(\);", ""),
        "has no mbarrier",
    ),
    "exit before peers' signals": (
        *("multicast", "at_tile"),
        *(r"loader\.await_peers\(\);", ""),
        "has exited|on their way",
    ),
    "exit before peers' reads": (
        *("split_in_cluster", "ring_laps"),
        *(r"ptx::cluster_wait\(\);(  // peers read)", r"\1"),
        "shared memory of block .* exited",
    ),
    "counter left set": (
        *("stream_k", "long_rounds"),
        *(r"store_global\(counter, 0u\)", "store_global(counter, 1u)"),
        "not left clear",
    ),
    "no proxy fence after a gather": (
        *("gathered_rows", "one"),
        *(r"ptx::fence_async\(\);(  // cp.async)", r"\1"),
        "wgmma reads copies of cp.async",
    ),
    "arrival before a gather has landed": (
        *("gathered_rows", "ring_laps"),
        *(r"ptx::arrive_after_copies\(full", "ptx::arrive(full"),
        f"{WRONG}|wgmma reads copies",
    ),
    "unchecked index": (
        "gathered_k",
        "ring_laps",
        r"line >= lines;",
        "int(line) < 0;",
        f"{WRONG}|out of bounds",
    ),
    "short wait for copies": ("copy_ring", "ring_laps", r"copies<STAGES - 2>", "copies<STAGES - 1>", WRONG),
    "exit before copies": (
        "copy_ring",
        "ring_laps",
        r"ptx::wait_for_copies<0>\(\);",
        "",
        "copies have landed",
    ),
    "copy past a line": (
        "copy_ring",
        "above_tile",
        r"smaller\(elements_left - x_of\(pass\), PER_PIECE\)",
        "PER_PIECE",
        WRONG,
    ),
    "copy past the last line": (
        "copy_ring",
        "at_tile",
        r"y_of\(pass\) < lines_left && x_of\(pass\) < elements_left",
        "true",
        "cp.async cannot|out of bounds",
    ),
    "no barrier before looking ahead": (
        "copy_ring_looking_ahead",
        "ring_laps",
        r"(wait_for_copies<STAGES - 2>\(\);\s+)ptx::sync_block\(\);",
        r"\1",
        WRONG,
    ),
    "stage refilled while it is read": (
        "single_stage",
        "ring_laps",
        r"(release\(Stage\) \{) ptx::sync_block\(\);",
        r"\1",
        WRONG,
    ),
    "no barrier after plain loads": (
        "plain_loads",
        "ring_laps",
        r"(begin_block\(\);\s+)ptx::sync_block\(\);",
        r"\1",
        WRONG,
    ),
    "release before the stage is read": (
        "simt_on_tma",
        "long_rounds",
        r"(?s)pipeline\.issue_copies\(0, 1\);(.*?)(pipeline\.release\(stage\);)",
        r"\2\1",
        f"{WRONG}|may overtake",
    ),
    "no proxy fence before a release": (
        "mma_sync_on_tma",
        "ring_laps",
        r"ptx::fence_async\(\);.*(\s+ptx::sync_warp\(\);\s+signal_empty)",
        r"\1",
        "may overtake",
    ),
    "fragments transposed": ("copy_ring", "at_tile", r"load_matrices<false>", "load_matrices<true>", WRONG),
    "short sum not cleared": ("promotion", "ring_laps", r"bool add = false", "bool add = true", WRONG),
    "square read before it is written": (
        "transposing_repack",
        "at_tile",
        r"(elements\[i\]\);\s+)ptx::sync_block\(\);",
        r"\1",
        WRONG,
    ),
    "gate loaded for up": ("gated", "at_tile", r": args\.up_map", ": args.right_map", WRONG),
    "scales of the first block only": (
        "looking_ahead_unspecialized",
        "ring_laps",
        r"next\[i\] \+= step;",
        "",
        WRONG,
    ),
    "staged scales of the first block only": (
        "staged_straddling_scales",
        "ring_laps",
        r"sources\[pass\] \+= k_step",
        "k_step",
        WRONG,
    ),
    "stores past a group": ("groups", "above_tile", r"work\.end - corner", "args.rows - corner", WRONG),
    **{
        f"{name} read before they are written": (
            *(name, "at_tile"),
            *(r"(?s)(::write\(args.*?)sync_block_tables\(warp\);", r"\1"),
            WRONG,
        )
        for name in ("own_block_tables", "shared_block_tables", "block_tables_in_turn")
    },
    "one barrier for both teams' block tables": (
        *("block_tables_in_turn", "short_rounds"),
        *(r"sync_threads<3,", "sync_threads<2,"),
        f"{WRONG}|deadlock",
    ),
    "one block table for both teams": (
        *("block_tables_in_turn", "short_rounds"),
        *(r"warp\.index / TILE_WARPS \* PARTS", "0"),
        WRONG,
    ),
    "parts combined before they are written": (
        *("finishers", "above_tile"),
        *(r"(sizeof\(State\)\), state\);\s+)ptx::sync_block\(\);", r"\1"),
        WRONG,
    ),
    "a tie goes to the higher index": (
        "finishers",
        "no_depth",
        r"(u32\(y\.index\)) <",
        r"\1 + 1 > 1 +",
        WRONG,
    ),
}


def with_fault(kernel, pattern, replacement):
    source, count = re.subn(pattern, replacement, kernel.artifact.sources[-1].text)
    assert count, f"the source no longer has {pattern}: plant this fault some other way"
    return gemmgen.Kernel(replace(kernel.artifact, cubins=(source.encode(),)))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(device, fault):
    schedule, problem, pattern, replacement, message = FAULTS[fault]
    sound = compile_for_hopper(STRUCTURES[schedule])
    faulty = with_fault(sound, pattern, replacement)
    with pytest.raises((AssertionError, KernelFault), match=message):
        for _ in range(SEEDS):  # each launch takes the next seed, and a race may need a few
            run_case(faulty, schedule, problem)
    run_case(sound, schedule, problem)


# By name: an edge, a pattern in the source, its replacement, and what the failure must say.
EDGE_FAULTS = {
    "sums in order of arrival": (
        "same_bits_every_run-split_in_workspace",
        r"return part < 2;",
        "return true;",
        "differs from run 0",
    ),
    "tf32 truncated": ("tf32_rounds-mma_sync", r"ptx::round_to_tf32", "", WRONG),
    "a product of terms left out": ("split_products-wgmma", r" visit\(1, 1\),", "", WRONG),
    "FLT_MAX split into infinity": ("split_products-wgmma", r"would_overflow \?", "false ?", WRONG),
    "an integer rounded twice": (
        "stores_of_integers-sm_90a-bf16",
        r"round_to_odd\((low|high)\)",
        r"\1",
        WRONG,
    ),
    "ties rounded up": ("stores_of_floats-sm_75-bf16", r"\(bits >> 16 & 1\)", "1", WRONG),
    "padding joins a row": (
        "padding_stays_out-wgmma",
        r"column < area\.columns - own_column",
        "true",
        WRONG,
    ),
    "padding joins a column": (
        "any_offsets-columns",
        r"column < area\.columns - own_column",
        "true",
        WRONG,
    ),
    "a maximum starts from 0": ("padding_stays_out-simt", r"is_max \? 0xff800000", "is_max ? 0", WRONG),
    "an infinite peak is subtracted": ("masked_rows", r"peak - peak == 0 \? peak : 0", "peak", WRONG),
    "a sum is not rescaled to the new peak": (
        *("special_terms-rows-simt", r"y\.sum \* exponential\(y\.peak - shift\(peak\)\)", "y.sum"),
        f"logsumexp_of: .*{WRONG}",
    ),
    "a later NaN beats the first": (
        *("special_terms-whole-simt", r" & \(y == y\)", ""),
        f"argmax_of: .*{WRONG}",
    ),
    "a maximum drops NaN": ("special_terms-columns-fp64", r"x != x \|\| ", "", f"max_of: .*{WRONG}"),
    "a short panel leaves a part unwritten": (
        *("long_and_short_panels-rows", r"&& work\.ends_short_panel", "&& false"),
        WRONG,
    ),
    "block tables written while they are read": (
        "tiles_in_quick_succession",
        *(r"sync_block_tables\(warp\);(  // so that no warp still reads)", r"\1"),
        WRONG,
    ),
    "a tile's slot is reused too soon": (
        *("many_groups-rows", r"ptx::wait\(barrier\(TAKEN_BARRIERS.*", ""),
        f"{WRONG}|deadlock|more arrivals",
    ),
    "groups share a part": (
        "any_offsets-whole",
        r"row_part \+ i64\(work\.batch\) \* PARTS_DOWN",
        "row_part",
        WRONG,
    ),
}


@pytest.mark.parametrize("fault", EDGE_FAULTS)
def test_an_edge_case_catches_a_planted_fault(device, fault):
    name, pattern, replacement, message = EDGE_FAULTS[fault]
    faulty = with_fault(compile_for_hopper(EDGES[name].schedule), pattern, replacement)
    with pytest.raises((AssertionError, KernelFault), match=message):
        EDGES[name].check(faulty)


def test_fp8_sums_without_promotion_are_caught(device):
    edge = EDGES["fp8_sums_keep_small_terms-wgmma"]
    with pytest.raises(AssertionError, match=r"is 65536\.0, not 65662"):
        edge.check(compile_for_hopper(edge.schedule | {"precision": "fast"}))
