"""What the launches of a module's small kernels have in common: those that repack, sort, sum and finish."""

from collections.abc import Iterable

from gemmgen.language.schedule import Expr
from gemmgen.lowering.design import Design
from gemmgen.manifest.format import Launch, Parameter


def capped_blocks(design: Design, blocks: Expr, blocks_per_sm: int) -> Expr:
    """Limits the grid of a kernel whose blocks loop over their work. With `max_sms`, each SM gets one."""
    return ("min", blocks, design.max_sms or ("*", "sm_count", blocks_per_sm))


def auxiliary_launch(
    design: Design,
    module: int,
    symbol: str,
    *,
    when: Expr,
    blocks: Expr,
    threads: int,
    shared_bytes: int = 0,
    parameters: Iterable[Parameter],
) -> Launch:
    """Returns a launch with no clusters, which overlaps its neighbours if the product's own does."""
    return Launch(
        when=when,
        module=module,
        symbol=symbol,
        grid=(blocks, 1, 1),
        block=(threads, 1, 1),
        cluster=(1, 1, 1),
        shared_bytes=shared_bytes,
        programmatic=design.starts_early,
        parameters=tuple(parameters),
    )
