"""How the partial sums of a tile that several blocks share are added up."""

from dataclasses import dataclass

from gemmgen.lowering.design import Design
from gemmgen.lowering.registers import Registers
from gemmgen.lowering.tiling import Tiling

# The tiles of a last wave are cut into only so many parts, since thin ones cost more than they save.
STREAM_MOST_PARTS = 6
# Each part that a warp loads costs it a trip to L2, unless several are in flight together. Adding them up in
# bands costs about five trips, however many they are.
MOST_IN_FLIGHT, LOADING_REGISTERS = 16, 128
BAND_TRIPS = 5


@dataclass(frozen=True)
class Summing:
    parts_in_flight: int
    most_for_one: int | None  # parts that one warp adds. More are added in bands, by several warps
    chunks_in_flight: int  # of a lane that adds up a band


def plan_summing(design: Design, tiling: Tiling, registers: Registers) -> Summing:
    spare = min(LOADING_REGISTERS, registers.consumer - registers.usual - registers.held)
    fitting = max(1, min(MOST_IN_FLIGHT, spare // tiling.accumulators))
    in_flight = 1 << (fitting.bit_length() - 1)
    if design.scheduler == "split_k":  # whose order of additions must not depend on the sizes
        return Summing(min(in_flight, design.split_k), None, 0)
    chunks = max(4, min(MOST_IN_FLIGHT, (spare + tiling.accumulators) // 4))
    # A share that spans two tiles gives each one part more.
    return Summing(in_flight, max(STREAM_MOST_PARTS + 1, BAND_TRIPS * in_flight), chunks)
