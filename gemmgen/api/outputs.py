"""This module checks a call and describes its outputs from shapes and types alone, as tracers need."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from gemmgen.api.selection import Selector
from gemmgen.errors import ScheduleError
from gemmgen.language.numerics import type_objections
from gemmgen.manifest.signature import OFFSETS, schedule_signature
from gemmgen.runtime.problem import factors, read_problem
from gemmgen.runtime.strides import signature_strides
from gemmgen.runtime.views import View


def describe_outputs(
    selector: Selector,
    arrays: Mapping[str, View],
    scalars: Mapping[str, float],
    example: Callable[[Any], int] = int,
) -> dict[str, View]:
    """Return a dense view of each output, in order. Raise what the call would, as far as no GPU decides it.

    Sizes may be symbols, of which `example` gives a value. The checks see only those values, and so tie
    no symbol down. The outputs' sizes are expressions of the symbols.
    """
    examples = {
        name: view._replace(shape=tuple(map(example, view.shape)), strides=tuple(map(example, view.strides)))
        for name, view in arrays.items()
    }
    problem = read_problem(examples, scalars, selector.signature)
    schedule = selector.schedule_for(problem)
    if objections := list(type_objections(schedule)):
        raise ScheduleError(schedule.origin.fault(*objection) for objection in objections)
    signature = schedule_signature(schedule)
    signature_strides(schedule.name, signature, problem)

    a, b = factors(arrays)
    (m, k), n = a.shape[-2:], b.shape[-1]
    batches = (
        arrays[name].shape[0]
        for name in ("b", "a", *signature.outputs)
        if name in arrays and examples[name].shape[:-2] == (problem.batch,)
    )
    batch = arrays[OFFSETS].shape[0] if signature.cut == "k" else next(batches, problem.batch)
    symbolic = replace(problem, m=m, n=n, k=k, batch=batch)
    return {name: symbolic.dense(signature.arrays[name]) for name in signature.outputs}
