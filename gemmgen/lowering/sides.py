"""The MMA's two operands as a loader sees them: the left one, and the right one."""

from dataclasses import dataclass, replace

from gemmgen.lowering.design import Design
from gemmgen.lowering.memory import Memory, OperandTile
from gemmgen.lowering.weights import WeightTile


@dataclass(frozen=True)
class Side:
    name: str  # "left" or "right", which opens the names of its parameters. The copy loader also has "up"
    struct: str  # that describes its tile in the source
    axis: str  # "row" or "column": which of a work item's coordinates chooses its tile
    shared: str  # "across" or "down": the way along which the tiles of the product share it
    tile: OperandTile | WeightTile
    ring: int  # its offset in shared memory
    is_transposed: bool  # by spare warps, within its stage

    @property
    def is_weight(self) -> bool:
        return isinstance(self.tile, WeightTile)

    @property
    def is_plain(self) -> bool:
        """Says whether it is a matrix of elements that is read without an index."""
        return not (self.is_weight or self.tile.is_gathered)

    @property
    def is_held(self) -> bool:
        """Says whether the copy loader's threads hold a K block of it in registers."""
        return isinstance(self.tile, OperandTile) and self.tile.is_held


@dataclass(frozen=True)
class Sides:
    left: Side
    right: Side
    up: Side | None  # the second half of a gated B, unless that is a packed weight

    @property
    def both(self) -> tuple[Side, Side]:
        return self.left, self.right

    @property
    def gathered(self) -> Side | None:
        return next((side for side in self.both if side.tile.is_gathered), None)

    @property
    def by_tma(self) -> list[Side]:
        """The TMA loader fetches these as boxes. B's boxes include those of `up`."""
        return [side for side in self.both if not side.tile.is_gathered]

    @property
    def by_threads(self) -> list[Side]:
        """The copy loader has a copier for each of these."""
        return [*self.both, self.up] if self.up else [*self.both]

    @property
    def by_cp_async(self) -> list[Side]:
        """Lists the plain ones among those that pass through no registers."""
        return [side for side in self.by_threads if side.is_plain and not side.is_held]


def plan_sides(design: Design, memory: Memory) -> Sides:
    left = Side("left", "Left", "row", "across", memory.left, memory.rings[0], design.transposed[0])
    right = Side("right", "Right", "column", "down", memory.right, memory.rings[1], design.transposed[1])
    b = design.oriented((left, right))[1]
    has_up = design.epilogue.is_gated and not b.is_weight
    return Sides(left, right, replace(b, name="up") if has_up else None)
