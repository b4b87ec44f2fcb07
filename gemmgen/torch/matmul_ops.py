"""These ops stand for `matmul` and `grouped_matmul` in a graph. None of them has a gradient.

All that is not a tensor or a number goes into one JSON string, so a graph means the same in any process,
and the compiler's caches tell calls apart. `gemmgen::matmul` returns new outputs. `gemmgen::matmul_into`
writes given ones, and `gemmgen::new_outputs` allocates any that its caller left out.
"""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from gemmgen.api.outputs import describe_outputs
from gemmgen.api.selection import Selector
from gemmgen.dtypes import DTYPES
from gemmgen.errors import UsageError
from gemmgen.language.reader import read_schedule
from gemmgen.language.schedule import Types
from gemmgen.language.writer import to_mapping
from gemmgen.manifest.signature import OFFSETS
from gemmgen.runtime import dispatch
from gemmgen.runtime.exchange import WORKSPACE
from gemmgen.runtime.libraries import torch_dtype_name
from gemmgen.runtime.taken import TAKES
from gemmgen.runtime.views import View
from gemmgen.torch.product import define_op

_UNKNOWN_SIZE = 256  # stands in for a size that depends on data. Every kernel takes it


class GraphCall(NamedTuple):
    """This holds a call's options, and the names of the values in each of an op's lists."""

    selector: Selector
    arrays: Sequence[str]
    scalars: Sequence[str]
    written: Sequence[str]

    def text(self) -> str:
        template = self.selector.template
        schedule = to_mapping(template)
        if template.dtype == Types():  # the arrays supply the types
            del schedule["dtype"]
        return json.dumps([schedule, self.selector.out_types, *self[1:]])

    def values(self, arrays: Sequence[Any], scalars: Sequence[Any], written: Sequence[Any]) -> dict[str, Any]:
        names = (*self.arrays, *self.scalars, *self.written)
        return dict(zip(names, (*arrays, *scalars, *written), strict=True))


# A graph holds only the text, and the packed arguments are kept by the selector's identity.
@functools.lru_cache(maxsize=dispatch.MAX_CALLS)
def _read(text: str) -> GraphCall:
    schedule, out_types, *names = json.loads(text)
    return GraphCall(Selector(read_schedule(schedule, needs_types=False), out_types), *names)


def _matmul(a: Tensor, b: Tensor, arrays: list[Tensor], scalars: list[Any], text: str) -> list[Tensor]:
    call = _read(text)
    result = dispatch.run(call.selector, a, b, None, call.values(arrays, scalars, ()), None, None)
    return list(result) if isinstance(result, tuple) else [result]


def _matmul_into(
    a: Tensor, b: Tensor, arrays: list[Tensor], scalars: list[Any], written: list[Tensor], text: str
) -> None:
    call = _read(text)

    def run(a: Tensor, b: Tensor, *arrays: Tensor) -> None:
        values = call.values(arrays, scalars, written)
        out, workspace = values.pop("out", None), values.pop(WORKSPACE, None)
        dispatch.run(call.selector, a, b, out, values, None, workspace)

    try:
        return run(a, b, *arrays)
    except UsageError:
        # Inductor drops the copy in `out=a.clone()`, as if every op could write over its inputs.
        storages = {tensor.untyped_storage().data_ptr() for tensor in written}
    return run(*(x.clone() if x.untyped_storage().data_ptr() in storages else x for x in (a, b, *arrays)))


def _example(number: Any, otherwise: int = _UNKNOWN_SIZE) -> Any:
    """Return the value that a symbol has in the traced call, and add no guard."""
    value = number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number
    return otherwise if value is None else value


def _view(tensor: Tensor) -> View:
    dtype = torch_dtype_name(tensor.dtype)
    return View(0, tuple(tensor.shape), tensor.stride(), dtype, tensor.element_size(), 0)


def _new_outputs(
    a: Tensor, b: Tensor, arrays: list[Tensor], scalars: list[Any], written: list[Tensor], text: str
) -> list[Tensor]:
    call = _read(text)
    values = call.values(arrays, scalars, written)
    tensors = {"a": a, "b": b, **values}
    views = {name: _view(x) for name, x in tensors.items() if name != WORKSPACE and name not in call.scalars}
    # An unknown scalar counts as 0, which asks for no array. The launch checks the real value.
    numbers = {name: float(_example(values[name], 0)) for name in call.scalars}
    return [
        a.new_empty_strided(like.shape, like.strides, dtype=getattr(torch, DTYPES[like.dtype].array_name))
        for name, like in describe_outputs(call.selector, views, numbers, _example).items()
        if name not in values
    ]


def _fake_matmul(a: Tensor, b: Tensor, arrays: list[Tensor], scalars: list[Any], text: str) -> list[Tensor]:
    return _new_outputs(a, b, arrays, scalars, [], text)


_READ = "Tensor a, Tensor b, Tensor[] arrays, Scalar[] scalars"
define_op("gemmgen::matmul", f"({_READ}, str text) -> Tensor[]", _matmul, _fake_matmul)
define_op(
    "gemmgen::matmul_into", f"({_READ}, Tensor(a!)[] written, str text) -> ()", _matmul_into, lambda *_: None
)
torch.library.define("gemmgen::new_outputs", f"({_READ}, Tensor[] written, str text) -> Tensor[]")
torch.library.impl("gemmgen::new_outputs", "CompositeImplicitAutograd", _new_outputs)


@register_flop_formula([torch.ops.gemmgen.matmul, torch.ops.gemmgen.matmul_into])  # type: ignore[untyped-decorator]
def _flops(a: Any, b: Any, arrays: list[torch.Size], *others: Any, **keywords: Any) -> int:
    shapes = {"a": a, "b": b, **dict(zip(_read(others[-1]).arrays, arrays, strict=True))}
    for name in shapes.keys() & TAKES.keys():  # the matrix is then the array that its rows come from
        matrix, layout = TAKES[name]
        shapes[matrix] = (*shapes[name], shapes[matrix][1])[:: 1 if layout == "row" else -1]
    a, b = shapes["a"], shapes["b"]
    batch = 1 if OFFSETS in shapes else math.prod(torch.broadcast_shapes(a[:-2], b[:-2]))
    return int(2 * batch * a[-2] * a[-1] * b[-1])
