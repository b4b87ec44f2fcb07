"""Rules on how a design's fields go together."""

from gemmgen.language.messages import Objection, Objections
from gemmgen.lowering.design import Design
from gemmgen.lowering.rules.backends import cute_design
from gemmgen.lowering.rules.reductions import fixed_order, whole_blocks
from gemmgen.lowering.rules.weights import weight_depth
from gemmgen.lowering.tiling import CHUNK, MICROTILE_COLUMNS, ceil_div
from gemmgen.manifest.format import SCALE_BLOCK

MAX_SPLIT = 64
GROUPED_SCHEDULERS = ("persistent", "data_parallel")


def _cluster(design: Design) -> Objections:
    (down, across), most = design.oriented(design.cluster), design.target.max_cluster
    if down * across > 1 and design.loader != "tma":
        cause = f"only TMA can multicast, and {design.mma} has it only with a producer warp"
        yield "cluster", f"{cause}; use warp_specialization: cooperative, or [1, 1]"
    elif down * across > most:
        yield "cluster", f"{down * across} blocks exceed the limit of {most}; [2, 1] would work"
    if design.raster % down:
        legal = ceil_div(design.raster, down) * down
        yield (
            "raster",
            f"{design.raster} is not a multiple of the cluster's {down} blocks; {legal} would work",
        )


def _split(design: Design) -> Objections:
    if design.scheduler != "split_k" and design.split_k > 1:
        yield "split_k", f"{design.split_k} slices need scheduler: split_k, not {design.scheduler}"
    if design.scheduler == "split_k" and not 2 <= design.split_k <= MAX_SPLIT:
        yield "split_k", f"scheduler: split_k takes 2 to {MAX_SPLIT} slices, not {design.split_k}"


def _balance(design: Design) -> Objections:
    if design.scheduler != "balanced":
        return
    if not design.family.varies_width:
        yield "scheduler", f"balanced varies the width of a wgmma, which {design.mma} has not; use stream_k"
        return
    if design.arithmetic.promotion:
        cause = "ptxas serializes wgmmas of several widths whose sums are promoted"
        yield "scheduler", f"{cause}, as those of FP8 and of precision: split are; use persistent"
        return
    if design.epilogue.is_gated:
        yield (
            "scheduler",
            "balanced varies a tile's width, which gate and up halve at a fixed place; use persistent",
        )
        return
    axis = "M" if design.swap_ab else "N"
    if not design.k_major[1]:
        cuts = f"balanced cuts {axis} in steps of {MICROTILE_COLUMNS}"
        need = f"{cuts}, which TMA cannot load from {design.mn_major_right}"
        yield "scheduler", f"{need}; use persistent" + (", or flip swap_ab" if design.k_major[0] else "")
    if design.oriented(design.warps)[1] > 1:
        yield "warps", f"scheduler: balanced varies the tile's {axis}, so it takes only 1 warp along {axis}"


def _groups(design: Design) -> Objections:
    if design.grouped and design.scheduler not in GROUPED_SCHEDULERS:
        cause = f"{design.scheduler} needs the number of tiles, which for groups only the device knows"
        if design.cuts_k:
            cause = f"{design.scheduler} takes all tiles to be equally deep, which groups along K are not"
        yield "scheduler", f"{cause}; use persistent"


def _gather(design: Design) -> Objections:
    if not design.gather:
        return
    if design.loader == "tma" and not design.has_producer:
        yield "warp_specialization", f"with {design.mma}, a gather takes producer warps; use cooperative"
    axis = int(design.gather == "a")  # along which blocks would share the gathered tile
    if design.cluster[axis] > 1:
        legal = [1 if each == axis else design.cluster[each] for each in (0, 1)]
        cause = f"blocks along {'MN'[axis]} would share {design.gather}, but a gather cannot be multicast"
        yield "cluster", f"{cause}; {legal} would work"


def _scaling(design: Design) -> Objections:
    depth, most = design.tile[2], SCALE_BLOCK * design.family.scale_depths
    if design.scaling and most % depth:
        yield "tile", f"K is {depth}, but with block scales it must divide {most}; {SCALE_BLOCK} would work"


def _residency(design: Design) -> Objections:
    if design.warp_specialization == "pingpong" and not design.family.is_asynchronous:
        yield "warp_specialization", f"pingpong needs wgmma, not {design.mma}; use cooperative or none"
    if design.scheduler == "data_parallel" and design.warp_specialization == "pingpong":
        yield "warp_specialization", "pingpong needs several tiles a block; use scheduler: persistent"
    if design.max_sms is None:
        return
    blocks = design.cluster[0] * design.cluster[1]
    if design.scheduler == "data_parallel":
        yield "max_sms", "data_parallel launches a block for every tile; use scheduler: persistent"
    if design.max_sms < blocks:
        yield "max_sms", f"{design.max_sms} is fewer than one cluster; {blocks} would work"


def _invariance(design: Design) -> Objections:
    if design.batch_invariant and design.scheduler in ("split_k", "stream_k"):
        cause = "where K is cut would depend on the kernel that M selects"
        yield "batch_invariant", f"{cause}; leave out split_k and stream_k, or use batch_invariant: false"
    interval = design.arithmetic.promotion if design.family.is_asynchronous else None
    if design.batch_invariant and interval and design.tile[2] % interval:
        cause = f"K is {design.tile[2]}, so sums would be promoted at other places than in other kernels"
        yield "tile", f"{cause}; with batch_invariant, {interval} would work"


def _alignment(design: Design) -> Objections:
    causes = design.repack_causes if design.alignment == "16" else ()
    if "split" in causes:
        yield "alignment", "precision: split always repacks its operands; use any"
    elif "groups" in causes and design.cuts_k:
        yield "alignment", "groups along K always repack this layout; use any, or layout: {a: col, b: row}"
    elif "groups" in causes:
        yield "alignment", "a grouped product always repacks a column-major A; use any, or layout: {a: row}"
    elif "type" in causes:
        cause = f"{design.mma} reads {design.arithmetic.unit} only along K, so this layout is always repacked"
        yield "alignment", f"{cause}; use any, or layout: {{a: row, b: col}}"


def _load_bytes(design: Design) -> Objections:
    if not design.load_bytes:
        return
    limits = [_narrowest_load(design, index) for index in range(2)]
    legal = [max(width, least) for width, (least, _) in zip(design.load_bytes, limits, strict=True)]
    for name, width, (least, cause) in zip("ab", design.load_bytes, limits, strict=True):
        if width < least:
            yield "load_bytes", f"{name} {cause}, so it takes at least {least} bytes; {legal} would work"
            return
    if design.alignment == "16" and min(design.load_bytes) < CHUNK:
        yield (
            "load_bytes",
            "narrow loads gain nothing with alignment: 16; leave it out, or use alignment: any",
        )
    elif design.loader != "copy":
        cure = "warp_specialization: none" + " with mma: mma_sync" * design.family.is_asynchronous
        yield "load_bytes", f"is for threads' own loads, but TMA loads here; leave it out, or use {cure}"


def _narrowest_load(design: Design, index: int) -> tuple[int, str]:
    """Returns the fewest bytes that may be loaded at once from A (0) or B (1), and the reason."""
    if design.gather == "ab"[index]:
        return CHUNK, "is gathered"
    if index and design.quantization:
        return CHUNK, "is a packed weight"
    if design.repack_causes[index]:
        return CHUNK, "is always repacked"
    return design.arithmetic.size, "is loaded in whole elements"


FIELD_RULES = (
    _cluster,
    _split,
    _balance,
    _groups,
    _gather,
    _scaling,
    weight_depth,
    _residency,
    _invariance,
    _alignment,
    _load_bytes,
    whole_blocks,
    fixed_order,
    cute_design,
)


def check_fields(design: Design) -> list[Objection]:
    return [objection for rule in (design.family.check_tile, *FIELD_RULES) for objection in rule(design)]
