"""This module writes a shortcut as a Python function without loops, which would cost a third of its time.

Its text holds nothing but this module's own names and integers. For `matmul(a, b, out=out)` it is:

    t0, t1, t2 = tensors
    if t0.is_nested or t1.is_nested or t2.is_nested: return None
    if not (fits(t0, t1, t2) and context_id() == context): return None
    p0 = t0.data_ptr()  # and so for p1 and p2
    if (p0 | p1 | p2) & 15 or not (p0 and p1 and p2): return None
    ...  # point the packed parameters at p0, p1 and p2, and launch
    mark_written((t2,))
    return t2
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from gemmgen.runtime import driver
from gemmgen.runtime.call import Call
from gemmgen.runtime.libraries import Library, no_room_for
from gemmgen.runtime.packing import WORKSPACE, Patches
from gemmgen.runtime.views import View

Shortcut = Callable[[tuple[Any, ...], Sequence[float]], Any]


class _Form(NamedTuple):
    """This is all that the text depends on. Arrays are known by their places in the call's list."""

    given: int
    new: int  # these follow the given ones
    outputs: tuple[int, ...]
    returns_tuple: bool
    needs_no_grad: bool
    neighbours: tuple[tuple[int, int], ...]  # each given output, with each array that it must not overlap
    patches: Patches | None  # None leaves the launches to `Call.run`


def _names(letter: str, places: Iterable[int], between: str = ", ") -> str:
    return between.join(f"{letter}{place:d}" for place in places)


def _recognize(form: _Form) -> Iterator[str]:
    given = range(form.given)
    yield f"{_names('t', given)} = tensors"
    # The guard asks for strides before all else, and aborts the process if a tensor has none.
    yield "try:"
    yield f"    if {' or '.join(f't{place:d}.is_nested' for place in given)}: return None"
    yield "except AttributeError: return None"
    yield f"if not (fits({_names('t', given)}) and context_id() == context): return None"
    if form.needs_no_grad:
        yield "if grad_enabled(): return None"
    yield from (f"p{place} = t{place}.data_ptr()" for place in given)
    yield f"if ({_names('p', given, ' | ')}) & 15 or not ({_names('p', given, ' and ')}): return None"


def _allocate(form: _Form) -> Iterator[str]:
    for place in range(form.given, form.given + form.new):
        yield f"try: t{place} = allocate{place}()"
        yield f"except memory_error as error: raise no_room{place}(error) from error"
        yield f"p{place} = t{place}.data_ptr()"


def _launch(form: _Form) -> Iterator[str]:
    """This is `Call.run` for arrays that lie apart, no workspace, and parameters that no thread is using."""
    places = range(form.given + form.new)
    general = f"run([{_names('p', places)}], scalars, current_stream(device), None, library)"
    if (patches := form.patches) is None:
        yield general
        return
    near = [f"low{at} < p{x:d} - p{y:d} < high{at}" for at, (x, y) in enumerate(form.neighbours)]
    yield f"try: packed = None if {' or '.join(near) or False} else idle.pop()"
    yield "except IndexError: packed = None"
    yield f"if packed is None: {general}"
    yield "else:"
    yield "    words = packed.words"
    for word, place, offset in patches.pointers:
        if place != WORKSPACE:  # A kernel may take one that this call does not need. Its address stays 0.
            yield f"    words[{word:d}] = p{place:d} + {offset:d}".replace(" + 0", "")
    yield f"    packed.addresses = [{_names('p', places)}, 0]"
    if patches.scalars:
        yield "    packed.set_scalars(scalars)"
    yield "    stream = current_stream(device)"
    yield "    for launch in packed.launchers: launch(stream)"
    yield "    idle.append(packed)"


def _finish(form: _Form) -> Iterator[str]:
    if written := [place for place in form.outputs if place < form.given]:
        yield f"mark_written(({_names('t', written)},))"
    outputs = _names("t", form.outputs)
    yield f"return result_type({outputs})" if form.returns_tuple else f"return {outputs}"


@functools.lru_cache(maxsize=256)
def _code(form: _Form) -> CodeType:
    """Its constants are globals, since a closure's variables would be copied at every call."""
    body = [line for part in (_recognize, _allocate, _launch, _finish) for line in part(form)]
    text = "\n    ".join(["def shortcut(tensors, scalars):", *body])
    namespace: dict[str, FunctionType] = {}
    exec(compile(text, "<gemmgen shortcut>", "exec"), namespace)
    return namespace["shortcut"].__code__


def unroll(
    call: Call,
    library: Library,
    fits: Callable[..., bool],
    needs_no_grad: bool,
    new_outputs: Mapping[str, View],
) -> Shortcut:
    """Return a function that makes the call for tensors that `fits` accepts, and returns None for others."""
    given = len(call.names) - len(new_outputs)
    neighbours = [each for each in call.neighbours if max(each[:2]) < given]
    constants = {
        **{"fits": fits, "context_id": driver.context_id, "context": call.context.id, "device": call.device},
        **{
            "library": library,
            "current_stream": library.current_stream,
            "grad_enabled": library.grad_enabled,
        },
        **{"mark_written": library.mark_written, "memory_error": library.memory_error},
        **{"run": call.run, "idle": call.idle, "result_type": call.result_type},
    }
    for place, (name, like) in enumerate(new_outputs.items(), given):
        constants[f"allocate{place}"] = library.allocator(like)
        constants[f"no_room{place}"] = functools.partial(no_room_for, name, like)
    for at, (_, _, low, high) in enumerate(neighbours):
        constants |= {f"low{at}": low, f"high{at}": high}
    form = _Form(
        given,
        len(new_outputs),
        tuple(map(call.names.index, call.outputs)),
        call.returns_tuple,
        needs_no_grad,
        tuple(each[:2] for each in neighbours),
        None if call.workspace_bytes else call.patches,
    )
    # Python adapts code to one dict of globals, so each shortcut gets a copy.
    return FunctionType(_code(form).replace(), constants)
