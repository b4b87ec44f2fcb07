"""Every use of PyTorch's private API by the backend is in this module. It is tested on 2.11 and 2.13."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import compile_fx, config, ir, lowering
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from gemmgen.torch.backend.site import UP, ArrayForm, SiteForm

_UNKNOWN_SIZE = 1024  # is assumed for a size that depends on the data
_IMPORT = "from gemmgen.torch.backend.site import ArrayForm, SiteForm, Site"
_NESTED = "gemmgen_nested"  # a key of a subgraph's `meta`
_ROOT = re.compile(r".*(\]|\(\))\.")  # how Dynamo reached the model, as in L['self'].

# Compiling


class _Pass(CustomGraphPass):  # type: ignore[misc]
    """This runs on each forward and backward graph, after Inductor's own patterns and the user's passes."""

    def __init__(self, rewrite: Callable[[Graph], None], key: str | None, earlier: Any) -> None:
        self._rewrite, self._key = rewrite, key
        self._earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] * bool(earlier)

    def __call__(self, graph: Graph) -> None:
        for earlier in self._earlier:
            earlier(graph)
        self._rewrite(graph)

    def uuid(self) -> Any:
        """Inductor's caches compare this, and keep no graph if it is None."""
        keys = self._key, *(x.uuid() if isinstance(x, CustomGraphPass) else None for x in self._earlier)
        return keys if all(keys) else None


class _Decompositions(dict[Any, Any]):
    """This holds Inductor's decompositions and the backend's own."""

    def __init__(self, own: Callable[[], Mapping[Any, Any]]) -> None:
        super().__init__({**select_decomp_table(), **own()})
        self._own = own

    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor's caches pickle the table, and keep no graph if that fails, as it does for an op."""
        return _Decompositions, (self._own,)


def _compile_inner(module: GraphModule, *arguments: Any, **keywords: Any) -> Any:
    """Mark the subgraphs, since a pass sees each of them alone and cannot tell it from a whole graph."""
    for each in module.modules():
        if each is not module and isinstance(each, GraphModule):
            each.meta[_NESTED] = True
    return compile_fx.compile_fx_inner(module, *arguments, **keywords)


def compile_with(
    rewrite: Callable[[Graph], None],
    key: str | None,
    decompositions: Callable[[], Mapping[Any, Any]],
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None,
    options: Mapping[str, Any] | None,
) -> Any:
    given = torch._TorchCompileInductorWrapper(mode, options, None).config  # which checks them
    earlier = given.get("post_grad_custom_post_pass", config.post_grad_custom_post_pass)
    # Inductor would time cuBLAS to decide on padded copies of a product's operands.
    patches = {"shape_padding": False, **given, "post_grad_custom_post_pass": _Pass(rewrite, key, earlier)}
    table = _Decompositions(decompositions)
    return compile_fx.compile_fx(module, inputs, _compile_inner, config_patches=patches, decompositions=table)


def reset() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    if torch.cuda.is_initialized():
        reset_cudagraph_trees()


def objection(graph: Graph) -> str:
    """Return why the graph cannot call gemmgen, or an empty string if it can."""
    if graph.owning_module.meta.get(_NESTED):  # Inductor runs it on fake tensors, which no launch takes.
        return "it is in a subgraph, as of torch.cond, torch.while_loop or nested_compile_region"
    return "cpp_wrapper and fx_wrapper cannot call gemmgen" if config.cpp_wrapper or config.fx_wrapper else ""


def keeps_roundings() -> bool:
    """Return whether the user wants each op's result rounded as in eager PyTorch, which no epilogue does."""
    return bool(config.emulate_precision_casts)


# Reading a graph. None of these adds a guard on a dynamic size.


def value_of(node: Node) -> Any:
    """Return the fake tensor that stands for the node's result."""
    return node.meta.get("val")


def is_same(first: Any, second: Any) -> bool:
    return bool(statically_known_true(first == second))


def likely(size: Any) -> int:
    """Return a size as it was in the call that is being compiled."""
    if isinstance(size, int):
        return size
    return _UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)


def is_dense(value: Any) -> bool:
    step = 1
    for size, stride in zip(reversed(value.shape), reversed(value.stride()), strict=True):
        if not (is_same(size, 1) or is_same(stride, step)):
            return False
        step *= size
    return True


def is_view(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def is_mutation(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_erased(node: Node) -> bool:
    return bool(node._erased)


def is_generated(node: Node) -> bool:
    """Return whether Inductor writes the op's kernel itself, and so can join it with its neighbours."""
    target = node.target
    if not isinstance(target, torch._ops.OpOverload) or target.overloadpacket.__name__.endswith("mm"):
        return False
    is_external = target in lowering.fallbacks or target in lowering.needs_realized_inputs
    return target in lowering.lowerings and not is_external


def share_context(first: Node, second: Node) -> bool:
    """Return whether two nodes have the same annotations, such as the stream to run on."""
    return bool((first.meta.get("custom") or {}) == (second.meta.get("custom") or {}))


def layer_of(node: Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return _ROOT.sub("", list(stack.values())[-1][0]) if stack else ""


# Changing a graph


def insert_op(place: Node, target: Any, *arguments: Any, **keywords: Any) -> Node:
    """Add a call before `place`, with the same annotations."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, arguments, keywords)
    with V.fake_mode:
        node.meta = {**place.meta, "val": target(*map_arg(arguments, value_of), **keywords)}
    return node


def share_storage(node: Node, other: Node) -> None:
    """Make a node's fake tensor a view of another's, which has as many elements. `insert_launch` says why."""
    with V.fake_mode:
        node.meta["val"] = value_of(other).view(value_of(node).shape)


def insert_launch(
    place: Node, form: SiteForm, inputs: Sequence[tuple[Node, Any]], stored: Sequence[Node]
) -> list[Node]:
    """Add a launch before `place`, and return a node for each result, which is like one of `stored`.

    Each input comes with the shape to view it in, or None.
    """
    graph, nodes = place.graph, [node for node, _ in inputs]
    with graph.inserting_before(place):
        launch = graph.call_function(gemmgen_launch, (repr(form[:3]), nodes))
        results = [graph.call_function(operator.getitem, (launch, index)) for index in range(len(stored))]
    # Each result keeps its fake tensor. Inductor finds a value's views by their fake storage, which 2.11 may
    # fail to update, and would then write in place to a result that a view still needs.
    values = tuple(map(value_of, stored))
    launch.meta = {**place.meta, "val": values, "gemmgen": (form, [shape for _, shape in inputs])}
    for result, node in zip(results, stored, strict=True):
        result.meta = dict(node.meta)
    return results


def _expressions(sizes: Sequence[Any]) -> list[Any]:
    return list(convert_shape_to_inductor(sizes))


def gemmgen_launch(description: str, inputs: list[Any]) -> tuple[Any, ...]:
    """Inductor calls this in place of a lowering, so no op is needed. The description is for readers."""
    node = V.graph.current_node
    (form, shapes), arrays = node.meta["gemmgen"], []
    for box, shape in zip(inputs, shapes, strict=True):
        box.realize()
        viewed = box if shape is None else lowering.view(box, _expressions(shape))
        arrays.append(ir.ExternKernel.realize_input(viewed))
        ir.as_storage_and_layout(arrays[-1], freeze=True)
    if form.inputs[-1].name == UP:  # The kernel reads it with b's strides, which Inductor may have padded.
        arrays[-1] = ir.ExternKernel.require_exact_strides(arrays[-1], arrays[1].get_stride())
    layouts = []
    for value in value_of(node):
        size, dtype = _expressions(value.shape), torch.int32 if value.dtype is torch.int64 else value.dtype
        layouts.append(ir.FixedLayout(value.device, dtype, size, ir.FlexibleLayout.contiguous_strides(size)))
    boxes = map(ir.TensorBox.create, _LaunchNode(form, arrays, layouts).get_outputs())
    return tuple(
        lowering.to_dtype(box, value.dtype) for box, value in zip(boxes, value_of(node), strict=True)
    )


gemmgen_launch._inductor_lowering_function = True  # type: ignore[attr-defined]
lowering.needs_realized_inputs.add(gemmgen_launch)


class _FurtherOutput(ir.InputsKernel):  # type: ignore[misc]
    """Inductor takes a buffer of this class to be in memory. It is no operation of its own."""

    def __init__(self, layout: Any, launch: Any) -> None:
        super().__init__(name=None, layout=layout, inputs=[])
        self.launch = launch
        self.name = V.graph.register_buffer(self)

    def get_defining_op(self) -> Any:
        return self.launch

    def get_operation_name(self) -> Any:
        return self.launch.get_operation_name()

    def should_allocate(self) -> bool:
        return True


def _address(array: Any) -> str:
    """Spell an array's address, if possible without making a tensor for a view."""
    base = array.data.data if isinstance(array, ir.ReinterpretView) and hasattr(array.data, "data") else None
    if not (isinstance(base, ir.Buffer) and base.dtype is array.dtype and base.get_layout().offset == 0):
        return f"{array.codegen_reference()}.data_ptr()"
    offset = array.layout.offset * array.dtype.itemsize
    moved = f" + {V.graph.wrapper_code.codegen_python_sizevar(sympy.sympify(offset))}" if offset != 0 else ""
    return f"{base.codegen_reference()}.data_ptr(){moved}"


class _LaunchNode(ir.ExternKernel):  # type: ignore[misc]
    """This is a launch in Inductor's IR, and also its first output. Inductor plans the memory of all."""

    def __init__(self, form: SiteForm, arrays: list[Any], layouts: list[Any]) -> None:
        super().__init__(None, layouts[0], self.unwrap_storage(arrays), python_kernel_name="gemmgen")
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        self.form, self.others = form, [_FurtherOutput(layout, self) for layout in layouts[1:]]

    def should_allocate(self) -> bool:
        return True

    def get_outputs(self) -> list[Any]:
        return [self, *self.others]

    def _final_form(self) -> tuple[SiteForm, list[Any]]:
        """Return the form with the strides that Inductor chose, and the expressions of its dynamic sizes."""
        dynamic: dict[Any, str] = {}

        def spell(size: Any) -> int | str:
            size = V.graph.sizevars.simplify(sympy.sympify(size))
            return int(size) if size.is_number else dynamic.setdefault(size, str(len(dynamic)))

        inputs = tuple(
            ArrayForm(own.name, own.dtype, tuple(map(spell, x.get_size())), tuple(map(spell, x.get_stride())))
            for own, x in zip(self.form.inputs, self.inputs, strict=True)
        )
        return self.form._replace(inputs=inputs), list(dynamic)

    def codegen(self, wrapper: Any) -> None:
        root = wrapper
        while hasattr(root, "parent_wrapper"):
            root = root.parent_wrapper
        if not (sites := vars(root).setdefault("gemmgen_sites", {})):
            root.header.writeline(_IMPORT)
        form, dynamic = self._final_form()
        # A site of its own keeps its weights' addresses packed. A shared one meets each new size only once.
        key = form if dynamic else len(sites)
        if key not in sites:
            sites[key] = f"gemmgen_{len(sites)}"
            hints = tuple(map(_likely_value, dynamic))
            root.header.writeline(f"{sites[key]} = Site({form!r}, {hints}).launch")
        for output in self.get_outputs():
            if output.get_name() in V.graph.removed_buffers:  # Nothing reads it, yet the kernel writes it.
                wrapper.writeline(wrapper.make_buffer_allocation(output))
        sizes = "".join(f"{wrapper.codegen_python_sizevar(size)}, " for size in dynamic)
        addresses = ", ".join(map(_address, (*self.inputs, *self.get_outputs())))
        self.codegen_comment(wrapper)
        wrapper.writeline(f"{sites[key]}(({sizes}), [{addresses}])")


def _likely_value(size: Any) -> int:
    sizes = V.graph.sizevars
    return int(sizes.optimization_hint(size, fallback=_UNKNOWN_SIZE))
