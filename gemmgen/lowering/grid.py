"""How many clusters a launch has, and which tiles they share, as expressions over the problem."""

from gemmgen.language.schedule import Expr, fold
from gemmgen.lowering.arrays import SPLIT_RUN, result_sizes
from gemmgen.lowering.plan import Plan
from gemmgen.lowering.tiling import ceil_div
from gemmgen.manifest.format import COUNTER_BYTES, MAX_SIZE, Requirement, Value

PARTIALS_BYTES = (32 << 20) - COUNTER_BYTES
# One warp adds up all the parts of its share of a tile, so many thin parts cost more than they save.
STREAM_MOST_PARTS = 6
STREAM_FEWEST_BLOCKS = 4
# A kernel of its own adds up the slices if the GPU has room for FEWEST_APART of every tile. Each slice must
# then load at least SLICE_LOADS times the bytes of its sums.
FEWEST_APART, SLICE_LOADS = 3, 4


def slot_bytes(plan: Plan) -> int:
    """Returns the bytes of the workspace that one cluster's partial sums of one tile take."""
    return plan.structure.tiling.cluster_size * plan.structure.tiling.partial_bytes


def _equal_slices(plan: Plan) -> Expr:
    """With equal slices, the blocks of different tiles stay at the same places along K, and so share L2."""
    structure = plan.structure
    fewest = max(2, ceil_div(SLICE_LOADS * structure.tiling.partial_bytes, structure.memory.stage_bytes))
    in_32_bits = ("/", ("/", ("/", (1 << 32) - 1, ("max", "k_blocks", 1)), "tiles"), "tiles")
    spare_slots = ("-", ("/", PARTIALS_BYTES // slot_bytes(plan), "tiles"), 1)
    return fold("min", ("/", "room", "tiles"), ("/", "k_blocks", fewest), in_32_bits, spare_slots)


def _sharing(plan: Plan) -> list[Value]:
    """Tiles are shared only as far as counters, slots and the kernel's 32-bit arithmetic reach."""
    tiling, design = plan.structure.tiling, plan.design
    counters = COUNTER_BYTES // 4 // (tiling.cluster_size * tiling.tile_warps)
    slots = PARTIALS_BYTES // slot_bytes(plan)
    blocks = ("*", "wanted_tiles", "k_blocks")
    tiles: Expr
    shares: Expr
    if design.scheduler == "split_k":
        tiles = ("min", "tiles", min(counters, slots // 3))  # two slices take three slots
        slices = fold("min", "k_blocks", design.split_k, ("-", ("/", slots, "wanted_tiles"), 1))
        shares = ("*", "wanted_tiles", slices)
    else:
        tiles = ("%", "tiles", "room")
        shares = fold(
            "min", "room", ("*", "wanted_tiles", STREAM_MOST_PARTS), ("/", blocks, STREAM_FEWEST_BLOCKS)
        )
    before, after = [], []
    if plan.summer:
        is_apart = (">=", "equal_slices", FEWEST_APART)
        shares = ("if", is_apart, ("*", "tiles", "equal_slices"), shares)
        before = [Value("equal_slices", _equal_slices(plan))]
        after = [Value("slices_apart", ("if", ("and", is_apart, "shared_tiles"), "equal_slices", 0))]
    possible = fold(
        "and",
        (">", "wanted_shares", "wanted_tiles"),
        ("<=", "wanted_tiles", counters),
        ("<=", ("+", "wanted_tiles", "wanted_shares"), slots),
        ("<", ("*", blocks, "wanted_shares"), 1 << 32),
    )
    return [
        *before,
        Value("wanted_tiles", tiles),
        Value("wanted_shares", shares),
        Value("shared_tiles", ("if", possible, "wanted_tiles", 0)),
        Value("shares", ("if", "shared_tiles", "wanted_shares", 0)),
        *after,
    ]


def _balancing(plan: Plan, columns: str, fewest: Expr) -> list[Value]:
    """Cuts as many tiles as the waves have room for, until narrower ones would be no faster."""
    tiling = plan.structure.tiling
    most = ("ceil_div", columns, tiling.widths[-1] * tiling.cluster_across)
    # In a single wave, narrowing only some panels would not end the kernel sooner.
    worthwhile = ("and", (">", "waves", 1), ("<", "tiles_across", most))
    return [
        Value("waves", ("ceil_div", ("*", "panels", fewest), "room")),
        Value("tiles_across", ("min", ("/", ("*", "waves", "room"), "panels"), most)),
        Value("long_panels", ("if", worthwhile, ("%", ("*", "waves", "room"), "panels"), 0)),
        Value("tiles", ("+", ("*", "panels", "tiles_across"), "long_panels")),
    ]


def grid_values(plan: Plan) -> list[Value]:
    """Defines `clusters`, among others. A tile here is a whole cluster's, and a panel is a row of them."""
    design, tiling = plan.design, plan.structure.tiling
    rows, columns = result_sizes(design)
    values = [
        *[Value("half_n", design.signature.width)] * design.signature.gated,
        Value("k_blocks", ("ceil_div", "k", design.tile[2])),
        Value("tiles_down", ("ceil_div", rows, tiling.out_rows * tiling.cluster_down)),
        Value("panels", "tiles_down" if design.cuts_rows else ("*", "tiles_down", "batch")),
    ]
    if tiling.scheduler != "single":
        room: Expr = f"resident.{plan.symbol}"
        if design.max_sms is not None:
            room = ("min", room, design.max_sms // tiling.cluster_size)
        values.append(Value("room", ("max", room, 1)))

    across = ("ceil_div", columns, tiling.out_columns * tiling.cluster_across)
    if tiling.scheduler == "balanced":
        values += _balancing(plan, columns, across)
    elif design.cuts_rows:  # the most that any offsets can give: each further group may cut a tile short
        along_m, along_n = design.oriented(("tiles_down", "tiles_across"))
        cuts = ("min", "m", ("+", along_m, ("-", "batch", 1)))
        values += [Value("tiles_across", across), Value("tiles", ("*", cuts, along_n))]
    else:
        values += [Value("tiles_across", across), Value("tiles", ("*", "panels", "tiles_across"))]

    turns: Expr = "tiles"
    if tiling.scheduler == "shared":
        values += _sharing(plan)
        turns = ("+", ("-", "tiles", "shared_tiles"), "shares")
    return [*values, Value("clusters", turns if tiling.scheduler == "single" else ("min", "room", turns))]


def grid_requirements(plan: Plan) -> list[Requirement]:
    most_tiles, planes = MAX_SIZE // plan.structure.tiling.cluster_size, plan.design.arithmetic.planes
    deepest = MAX_SIZE // (planes * SPLIT_RUN) * SPLIT_RUN
    cause = f"precision: split stores {planes} terms of each number, so K must not exceed {deepest:,}"
    return [
        *plan.design.signature.requirements,
        Requirement(
            ("<=", fold("max", *plan.design.signature.sizes), MAX_SIZE), f"a size exceeds {MAX_SIZE:,}"
        ),
        *[Requirement(("<=", "k", deepest), cause)] * (planes > 1),
        Requirement(("<=", "tiles", most_tiles), f"the problem has more than {most_tiles:,} tiles"),
    ]


def partials_bytes(plan: Plan) -> Expr:
    if plan.structure.tiling.reduction != "workspace":
        return 0
    return ("*", ("+", "shared_tiles", "shares"), slot_bytes(plan))
