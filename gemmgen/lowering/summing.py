"""How the partial sums of a tile that several blocks share are added up."""

from dataclasses import dataclass

from gemmgen.lowering.design import Design
from gemmgen.lowering.registers import Registers
from gemmgen.lowering.tiling import Tiling

# Each part that a warp loads costs it a trip to L2, unless several are in flight together. Each level of a
# tree costs about three trips, for a store, a count and a look at the counter.
MOST_IN_FLIGHT, LOADING_REGISTERS = 16, 128
LEAST_FAN_IN, MOST_FAN_IN, TRIPS = 8, 32, 4


@dataclass(frozen=True)
class Summing:
    parts_in_flight: int
    fan_in: int  # parts that one warp adds. If a tile has more, their sums are parts in turn
    is_tree: bool  # a tile may have more


def plan_summing(design: Design, tiling: Tiling, registers: Registers) -> Summing:
    spare = min(LOADING_REGISTERS, registers.consumer - registers.usual - registers.held)
    fitting = max(1, min(MOST_IN_FLIGHT, spare // tiling.accumulators))
    in_flight = 1 << (fitting.bit_length() - 1)
    fan_in = min(MOST_FAN_IN, max(LEAST_FAN_IN, TRIPS * in_flight))
    if design.scheduler == "split_k":
        return Summing(min(in_flight, design.split_k), fan_in, design.split_k > fan_in)
    return Summing(in_flight, fan_in, True)
