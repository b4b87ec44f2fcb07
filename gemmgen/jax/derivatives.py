"""These rules differentiate `acc` and `acc + bias[n]`. Each derivative's products are gemmgen's too."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.interpreters import ad

from gemmgen.api.selection import Selector
from gemmgen.dtypes import dtype_name
from gemmgen.errors import UsageError
from gemmgen.jax.primitive import StagedCall
from gemmgen.language.messages import listed
from gemmgen.language.schedule import Schedule, Types
from gemmgen.language.tree import Accumulator, Apply, Epilogue, Read
from gemmgen.manifest.signature import SIDES
from gemmgen.runtime.taken import TAKES

_DIFFERENTIABLE = ("fp16", "bf16", "fp32", "fp64")


def differentiate(primals: Sequence[Any], tangents: Sequence[Any], *, call: StagedCall) -> tuple[Any, Any]:
    if obstacle := _obstacle(call, primals):
        raise UsageError(
            f"gemmgen cannot differentiate {obstacle}. It differentiates matmul with the epilogue acc or "
            f"acc + bias[n], in {listed(_DIFFERENTIABLE)}; give any other call a jax.custom_vjp, "
            "or put jax.lax.stop_gradient on its inputs"
        )
    (out,) = call.bind(*primals)
    (a, b, *_), (of_a, of_b, *of_bias) = primals, tangents
    pairs = [pair for pair in ((of_a, b), (a, of_b)) if not any(isinstance(x, ad.Zero) for x in pair)]
    terms = [_multiply(call, left, right, out.dtype) for left, right in pairs]
    if of_bias and not isinstance(of_bias[0], ad.Zero):
        # Transposed, this broadcast is the sum over the rows, which must not be taken in 16 bits.
        rows = of_bias[0].astype(jnp.promote_types(out.dtype, jnp.float32))
        width = out.shape[-1]
        rows = rows.reshape(*[-1 if width else 1] * (out.ndim - 2), 1, width)
        terms.append(jnp.broadcast_to(rows, out.shape).astype(out.dtype))
    return [out], [functools.reduce(jnp.add, terms)]


def transpose(cotangents: Sequence[Any], a: Any, b: Any, *others: Any, call: StagedCall) -> list[Any]:
    """Return the gradient of the one factor that is unknown."""
    is_of_a = ad.is_undefined_primal(a)
    unknown, known = (a, b) if is_of_a else (b, a)
    if others or ad.is_undefined_primal(known) or call.selector.template.epilogue != Epilogue():
        raise UsageError(
            "only a plain product is linear, and only in a or in b, so this cannot be transposed"
        )
    gradient = ad.instantiate_zeros(cotangents[0]).astype(known.dtype)
    left, right = (gradient, known.mT) if is_of_a else (known.mT, gradient)
    shape = unknown.aval.shape
    if gradient.ndim == 3 and shape[:-2] != gradient.shape[:1]:
        # The whole batch shares this factor. Laying the members along K sums them in the accumulator.
        left, right = _stack_rows(left.mT).mT, _stack_rows(right)
    result = _multiply(call, left, right, known.dtype).reshape(shape)
    return [result, None] if is_of_a else [None, result]


def _stack_rows(matrices: Any) -> Any:
    *leading, rows, columns = matrices.shape
    return matrices.reshape((leading[0] if leading else 1) * rows, columns)


def _obstacle(call: StagedCall, arrays: Sequence[Any]) -> str | None:
    epilogue = call.selector.template.epilogue
    if side := next((SIDES[name] for name in call.names if name in SIDES), None):
        return f"a product with {side.keyword}"
    if any(name in TAKES for name in call.names):
        return "a product with take"
    if not _is_plain_or_biased(epilogue):
        return f"the epilogue {epilogue.text}"
    types = dtype_name(arrays[0].dtype.name), call.outputs(arrays)["out"].dtype
    return next((f"a product in {dtype}" for dtype in types if dtype not in _DIFFERENTIABLE), None)


def _is_plain_or_biased(epilogue: Epilogue) -> bool:
    if not epilogue.is_one_expression or [x.kind for x in epilogue.operands] not in ([], ["column"]):
        return False
    terms = {Accumulator(), *(Read(operand.name) for operand in epilogue.operands)}
    root = epilogue.root
    summands = root.arguments if isinstance(root, Apply) and root.operation == "add" else (root,)
    return len(summands) == len(terms) and set(summands) == terms


def _multiply(call: StagedCall, left: Any, right: Any, dtype: Any) -> Any:
    template = call.selector.template
    selector = _plain_selector(template.precision, template.batch_invariant, dtype_name(dtype.name))
    return StagedCall(selector).bind(left, right)[0]


@functools.cache
def _plain_selector(precision: str | None, batch_invariant: bool | None, out: str) -> Selector:
    selector = Selector(Schedule(Types(), precision=precision, batch_invariant=batch_invariant), {"out": out})
    selector.warns_of_repack = False  # a derivative's layouts are not the caller's to change
    return selector
