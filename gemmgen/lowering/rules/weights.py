"""Rules on what goes with a quantized weight."""

from gemmgen.language.messages import Objections, listed
from gemmgen.language.schedule import Schedule
from gemmgen.lowering.design import Design
from gemmgen.quantized.formats import FORMATS
from gemmgen.quantized.packing import legal_group_sizes

# Of a tile's K, by the bits of a code. Each is whole groups or a whole part of one, and fits one box of TMA.
DEPTHS = {4: (64, 128, 256), 8: (64, 128)}


def weight_fields(schedule: Schedule) -> Objections:
    if not schedule.dtype.is_quantized:
        for field in ("group_size", "zero_points"):
            if getattr(schedule, field):
                yield field, "is for a quantized weight, as in dtype: {a: bf16, b: int4}; leave it out"
        return
    format = FORMATS[schedule.dtype.b]
    sizes = legal_group_sizes(format)
    if schedule.group_size not in (None, *sizes):
        yield "group_size", f"{format.name} takes {listed(map(str, sizes))}, not {schedule.group_size}"
    if schedule.zero_points and not format.is_integer:
        yield "zero_points", f"{format.name} has none; only the integer formats do"
    if schedule.layout.b != "col":
        yield "layout", "a quantized weight is packed along K; use b: col"
    if schedule.swap_ab is False:
        yield (
            "swap_ab",
            "a quantized weight is decoded into the MMA's left operand; use true, or leave it out",
        )
    if schedule.cut == "k":
        yield "grouped", "offsets cannot cut a quantized weight along K; use true, for a weight in each group"
    if schedule.gathered == "b":
        yield "gather", "a quantized weight's rows are packed together, so only a can be gathered"
    if schedule.cluster and schedule.cluster[0] > 1:
        cause = "blocks along M would share the quantized weight, which is not multicast"
        yield "cluster", f"{cause}; [1, {schedule.cluster[1]}] would work"
    if schedule.backend == "cute":
        yield "backend", "cute does not cover quantized weights; use cuda"


def weight_depth(design: Design) -> Objections:
    if design.quantization:
        depths, depth = DEPTHS[design.quantization.weight_format.bits], design.tile[2]
        if depth not in depths:
            yield (
                "tile",
                f"K is {depth}, but with {design.dtype.b} weights it must be {listed(map(str, depths))}",
            )
