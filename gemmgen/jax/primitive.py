"""The primitive lowers to a callback, in which XLA lends its stream and its buffers to an ordinary call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir

from gemmgen.api.outputs import describe_outputs
from gemmgen.api.selection import Selector
from gemmgen.dtypes import dtype_name
from gemmgen.errors import UnavailableError
from gemmgen.manifest.signature import OFFSETS
from gemmgen.runtime import dispatch, dlpack
from gemmgen.runtime.context import on_device
from gemmgen.runtime.device_array import DeviceArray, download
from gemmgen.runtime.libraries import lacks_type
from gemmgen.runtime.views import View, dense_strides, numpy_dtype

MATMUL = Primitive("gemmgen_matmul")
MATMUL.multiple_results = True
PLATFORM = "cuda"


@dataclass(frozen=True)
class StagedCall:
    """This is the primitive's one parameter: all of a call but its arrays."""

    selector: Selector
    names: tuple[str, ...] = ("a", "b")  # of the primitive's operands
    scalars: tuple[tuple[str, float], ...] = ()
    traced_scalars: tuple[str, ...] = ()  # those among `names` that the epilogue takes as numbers

    def bind(self, *arrays: Any) -> list[Any]:
        return list(MATMUL.bind(*arrays, call=self))

    def outputs(self, arrays: Sequence[Any]) -> dict[str, View]:
        views = {
            name: View(0, x.shape, dense_strides(x.shape), dtype_name(x.dtype.name), x.dtype.itemsize, 0)
            for name, x in zip(self.names, arrays, strict=True)
            if name not in self.traced_scalars
        }
        # An unknown scalar counts as 0, which asks for no array. The launch checks the real value.
        scalars = dict(self.scalars) | dict.fromkeys(self.traced_scalars, 0.0)
        outputs = describe_outputs(self.selector, views, scalars)
        for view in outputs.values():
            if jax.dtypes.canonicalize_dtype(element := numpy_dtype(view.dtype)) != element:
                raise lacks_type("JAX without jax_enable_x64", view.dtype)
        return outputs


@dataclass(frozen=True)
class _Callback:
    """XLA calls this at each run. Its buffers are row-major, so those named `transposed` hold transposes."""

    call: StagedCall
    transposed: frozenset[str]

    def __call__(self, context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        call = self.call
        buffers = zip((*call.names, *call.selector.signature.outputs), (*inputs, *outputs), strict=True)
        stream = context.stream
        views = {name: dlpack.borrow(name, buffer, stream)[0] for name, buffer in buffers}
        values: dict[str, Any] = dict(call.scalars)
        for name, view in views.items():
            if name in call.traced_scalars:
                with on_device(view.device):
                    values[name] = float(download(view, stream))
            else:
                array = DeviceArray(view.address, view.shape, view.dtype, device=view.device)
                values[name] = array.T if name in self.transposed else array
        a, b, out = values.pop("a"), values.pop("b"), values.pop("out", None)
        dispatch.run(call.selector, a, b, out, values, stream, None)


def _run(*arrays: Any, call: StagedCall, transposed: frozenset[str] = frozenset()) -> list[Any]:
    outputs = call.outputs(arrays)
    transposed |= {name for name, view in outputs.items() if not view.is_dense()}
    shapes = [
        jax.ShapeDtypeStruct((*x.shape[:-2], *x.shape[:-3:-1]) if name in transposed else x.shape, element)
        for name, x in outputs.items()
        for element in [numpy_dtype(x.dtype)]
    ]

    def stored(names: Any, values: Sequence[Any]) -> list[Any]:
        return [x.mT if name in transposed else x for name, x in zip(names, values, strict=True)]

    results = buffer_callback(_Callback(call, transposed), shapes)(*stored(call.names, arrays))
    return stored(outputs, results)


def _abstract(*arrays: Any, call: StagedCall) -> list[Any]:
    return [jax.core.ShapedArray(x.shape, numpy_dtype(x.dtype)) for x in call.outputs(arrays).values()]


def _is_transpose(value: Any) -> bool:
    """Say whether an MLIR value is another with its last two axes exchanged, as `w.T` is."""
    source = value.owner
    if getattr(source, "name", None) != "stablehlo.transpose":  # a function's argument belongs to a block
        return False
    *leading, rows, columns = source.attributes["permutation"]
    if leading != list(range(len(leading))):
        return False
    return bool(rows > columns) != _is_transpose(source.operands[0])


def _lower(context: Any, *values: Any, call: StagedCall) -> Any:
    """A factor that is a transpose is transposed back. XLA cancels the pair, and so copies nothing."""
    if (platforms := tuple(context.module_context.platforms)) != (PLATFORM,):
        raise UnavailableError(f"gemmgen runs on CUDA GPUs, but JAX is compiling for {', '.join(platforms)}")
    factors = {"a": values[0], "b": values[1]}
    if OFFSETS in call.names and context.avals_in[1].ndim == 3:  # groups of rows need a row-major a
        del factors["a"]
    transposed = frozenset(name for name, value in factors.items() if _is_transpose(value))
    return mlir.lower_fun(_run, multiple_results=True)(context, *values, call=call, transposed=transposed)


MATMUL.def_impl(_run)
MATMUL.def_abstract_eval(_abstract)
mlir.register_lowering(MATMUL, _lower, cacheable=False)  # a cached rule would not see its operands' sources
