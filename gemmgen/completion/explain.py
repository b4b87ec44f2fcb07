"""What a completed schedule takes and does on one problem, and how long the model expects that to be."""

from typing import Any

import numpy as np

from gemmgen.completion.call import describe_call, with_values
from gemmgen.completion.search import pose_completed
from gemmgen.dtypes import DTYPES
from gemmgen.language.schedule import DEFAULT_SHAPE, Schedule
from gemmgen.lowering.grid import grid_values
from gemmgen.lowering.plan import Plan
from gemmgen.lowering.registers import resident_blocks
from gemmgen.lowering.tiling import ceil_div
from gemmgen.model.calibration import calibration_for
from gemmgen.model.counts import Counts, count
from gemmgen.model.estimate import Breakdown, estimate
from gemmgen.model.streams import LINE
from gemmgen.model.waves import Grid, lay_grid
from gemmgen.targets import Gpu

# By field of Estimate: what the sentence calls it.
_BOUNDS = {
    "arithmetic": "the arithmetic",
    "shared_memory": "reads of shared memory",
    "loads": "the flow of operands from L2",
    "latency": "the latency of loads, which more stages would hide",
    "memory": "memory bandwidth",
    "epilogue": "the epilogue",
    "sums": "the summing of K slices",
    "repacking": "the repacking of operands",
    "launch": "the launch itself",
}
_NOTABLE_SLOWDOWN, _NOTABLE_FILL = 1.4, 0.9


def _scalars(columns: Counts | Breakdown) -> dict[str, float]:
    return {name: float(np.ravel(value)[0]) for name, value in columns._asdict().items()}


def _grid(plan: Plan, sizes: dict[str, int], clusters: int, likely: Grid) -> dict[str, Any]:
    """Evaluates the manifest's own grid.

    For groups the manifest gives only the most tiles or K blocks that there can be, so `likely` stands in.
    """
    tiling = plan.structure.tiling
    known = with_values({**sizes, f"resident.{plan.symbol}": clusters}, grid_values(plan))
    if plan.design.cuts_rows:
        known["tiles"] = min(known["tiles"], round(likely.tiles[0, 0]))
    if plan.design.cuts_k:
        known["k_blocks"] = round(float(np.ravel(likely.k_blocks)[0]))
    room = known.get("room", clusters)
    turns = known["tiles"] - known.get("shared_tiles", 0) + known.get("shares", 0)
    waves = ceil_div(turns, room)
    return {
        "blocks": known["clusters"] * tiling.cluster_size,
        "tiles": known["tiles"] * tiling.cluster_down * tiling.cluster_across,
        "shared_tiles": known.get("shared_tiles", 0) * tiling.cluster_size,
        "k_blocks": known["k_blocks"],
        "waves": waves,
        "last_wave_fill": (turns - (waves - 1) * room) / room,
    }


def _sentence(times: dict[str, float], grid: dict[str, Any]) -> tuple[str, str]:
    bound = max(_BOUNDS, key=times.__getitem__)
    text = f"Bound by {_BOUNDS[bound]}"
    if bound == "arithmetic" and times["slowdown"] > _NOTABLE_SLOWDOWN:
        text += ", at a clock that the power limit lowers"
    if bound not in ("memory", "launch", "repacking") and grid["last_wave_fill"] < _NOTABLE_FILL:
        text += f"; the last wave is only {grid['last_wave_fill']:.0%} full"
    return bound, f"{text}."


def explain(completed: Schedule, plan: Plan, batch: int, gpu: Gpu | None) -> dict[str, Any]:
    """Returns the report as plain data. The schedule has no variants, and its operands count as dense."""
    m, n, k = completed.shape or DEFAULT_SHAPE
    design, structure = plan.design, plan.structure
    tiling, memory, registers = structure.tiling, structure.memory, structure.registers
    arithmetic = design.arithmetic
    table, workload, size = pose_completed(completed, batch, gpu)
    calibration = calibration_for(workload.gpu, design.target)
    counts = count(table, workload, size, calibration.own_rates)
    estimated = estimate(counts, calibration.weights)
    counted, times = _scalars(counts), _scalars(estimated.parts())

    per_sm = resident_blocks(
        design,
        plan.threads,
        memory.total,
        registers.at_launch if registers.producer else min(registers.at_launch, registers.usual),
    )
    modelled = lay_grid(table, workload, size)
    clusters, width = int(modelled.room[0, 0]) * per_sm, float(modelled.width[0, 0])
    sizes = {"m": m, "n": n, "k": k, "batch": batch}
    grid = _grid(plan, sizes, clusters, modelled)
    call, unmet = describe_call(plan, sizes, workload.gpu.sm_count, clusters)
    warnings = [f"a launch would refuse this problem: {message}" for message in unmet]
    if not workload.gpu.has_known_rates:
        warnings.append(f"the peak rates of the {workload.gpu.name} are unknown, so the roofline is a guess")
    steps = grid["tiles"] * grid["k_blocks"]  # K blocks of all the thread blocks together
    rows = tiling.warps_down * tiling.fragments * tiling.microtile.rows
    to_bytes = workload.gpu.bandwidth * 1e-9
    written = counted["write"] * to_bytes  # with the per-element operands, which are as large
    results = sum(x["bytes"] for x in call["outputs"] if design.signature.arrays[x["name"]].is_reduced)
    # The reductions' partial states are written and read once. They reach DRAM only if L2 cannot keep them.
    states = call["workspace"]["reduction_bytes"]
    evicted = 2 * states * (states > workload.gpu.l2_bytes)
    loaded = memory.left.bytes / tiling.cluster_across + memory.right.bytes / tiling.cluster_down

    products = 1 if design.grouped else batch
    flops = 2 * products * m * n * k
    peak = workload.gpu.rate(arithmetic.unit)
    of_a = DTYPES[design.dtype.a].size
    of_b = design.quantization.bytes_per_weight if design.quantization else of_a
    weights = 1 if design.cuts_k else float(np.ravel(modelled.batch)[0])
    least_bytes = (products * m * of_a + weights * n * of_b) * k + written + results
    bound, sentence = _sentence(times, grid)
    return {
        "predicted_us": float(estimated.total[0, 0]) / 1e3,
        "floor_us": max(flops * len(arithmetic.products) / peak, least_bytes / workload.gpu.bandwidth) * 1e6,
        "bound": bound,
        "summary": sentence,
        "parts_us": {name: times[name] / 1e3 for name in _BOUNDS},
        "model": {
            "gpu": workload.gpu.name,
            "calibrated_on": calibration.gpu,
            "file": calibration.path and str(calibration.path),
            "median_error": calibration.median_error,
        },
        "counts": {
            "flops": flops,
            "issued_flops": round(2 * steps * rows * width * design.tile[2] * len(arithmetic.products)),
            "dram_bytes": round(
                (counted["read"] + counted["reload"] + counted["repack"]) * to_bytes
                + written
                + results
                + evicted
            ),
            "l2_bytes": round(steps * loaded + written + counted["repack"] * to_bytes + results + 2 * states),
            "shared_bytes_written": round(steps * memory.stage_bytes + written * design.is_staged),
            "shared_bytes_read": round(steps * counted["read_lines"] * LINE + written * design.is_staged),
            "barrier_waits": steps * _waits(plan),
        },
        "resources": {
            "threads": plan.threads,
            "shared_bytes": memory.total,
            "stage_bytes": memory.stage_bytes,
            "mbarriers": memory.barriers,
            "registers_estimated": min(registers.consumer, registers.usual + registers.held),
            "registers_limit": registers.consumer,
            "blocks_per_sm": per_sm,
        },
        "grid": grid,
        **call,
        "warnings": warnings,
    }


def _waits(plan: Plan) -> int:
    """Counts the barrier waits of a block's warps in one K block."""
    warps = plan.structure.tiling.tile_warps
    return warps + 1 if plan.design.loader == "tma" else warps * (2 if plan.design.stages == 1 else 1)
