"""Under `vmap`, a call becomes one batched product where it can, and otherwise a loop on the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from gemmgen.jax.primitive import StagedCall
from gemmgen.manifest.signature import A_SCALES, B_SCALES, OFFSETS
from gemmgen.runtime.taken import TAKES

_MATRIX_OF = {"a": "a", "b": "b", A_SCALES: "a", B_SCALES: "b"}  # these take a batch axis together


def map_call(values: Sequence[Any], axes: Sequence[int | None], *, call: StagedCall) -> tuple[Any, Any]:
    arrays = dict(zip(call.names, values, strict=True))
    mapped = {
        name: jax.numpy.moveaxis(arrays[name], axis, 0)
        for name, axis in zip(call.names, axes, strict=True)
        if axis is not None
    }
    # This checks the call as its author wrote it, so that a message shows the shapes of one member.
    members = {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in mapped.items()}
    outputs = call.outputs(list((arrays | members).values()))
    if _fits_one_batch(call, arrays, members):
        size = len(next(iter(mapped.values())))
        merged = {name: jax.lax.collapse(x, 0, x.ndim - 2) for name, x in mapped.items()}
        results = call.bind(*(arrays | merged).values())
        results = [x.reshape(size, *like.shape) for x, like in zip(results, outputs.values(), strict=True)]
    else:
        results = jax.lax.map(lambda member: call.bind(*(arrays | member).values()), mapped)
    return results, [0] * len(results)


def _fits_one_batch(call: StagedCall, arrays: Mapping[str, Any], members: Mapping[str, Any]) -> bool:
    """Say whether the mapped axis can be the product's batch axis, or be merged with it."""
    if OFFSETS in arrays or any(operand.batched for operand in call.selector.template.epilogue.operands):
        return False
    if any(name in TAKES for name in arrays):  # whose array cannot have a batch
        return False
    if any((name in members) != (_MATRIX_OF.get(name) in members) for name in arrays):
        return False
    shared = [arrays[name] for name in ("a", "b") if name not in members]
    return len({x.shape[:-2] for x in members.values()}) == 1 and all(x.ndim == 2 for x in shared)
