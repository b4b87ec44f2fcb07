"""The verifier, set up for one problem, on a real GPU or on the stand-in."""

from contextlib import contextmanager
from functools import partial

import numpy as np

from gemmgen.language.reader import read_schedule
from gemmgen.measure.problem import Problem
from gemmgen.measure.trial import queue_of
from gemmgen.measure.verifier import Verifier
from gemmgen.runtime import driver
from gemmgen.runtime.context import on_device
from gemmgen.runtime.device_array import Allocation, DeviceArray
from gemmgen.runtime.taken import Taken
from tests.fake_gpu import arithmetic


def problem_of(shape, batch=1, **fields):
    return Problem.of(read_schedule({"dtype": "bf16", "shape": shape, **fields}), batch)


def typed_problem(kind, shape, batch=1, fields=None, **types):
    """`kind` is spelled like `Problem.arithmetic`."""
    inputs, _, mode = kind.partition(" ")
    a, _, b = inputs.partition("/")
    acc, precision = ("fp16", None) if mode == "acc=fp16" else (None, mode or None)
    dtype = {"a": a, "b": b or a, "acc": acc, **types}
    return problem_of(shape, batch, dtype=dtype, precision=precision, **fields or {})


@contextmanager
def verifier_for(problem, seed=0):
    with on_device() as context:
        queue, scratch = queue_of(context), Verifier.scratch_bytes(problem)
        memory = Allocation(scratch + Verifier.operand_bytes(problem))
        yield Verifier(queue, problem, seed, memory.address, memory.address + scratch), queue


@contextmanager
def editing(array, queue):
    """A device array's elements on the host. They go back with whatever lies between them."""
    size = array.dtype.itemsize
    count = 1 + sum((extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True))
    span = DeviceArray(array.address, count * size, "int8", device=array.device).numpy()
    yield np.ndarray(array.shape, array.dtype, span, strides=[stride * size for stride in array.strides])
    driver.copy(array.address, span.ctypes.data, span.nbytes, queue.stream)
    queue.wait()


def to_host(value):
    """The keywords of a call, or one of their values."""
    if isinstance(value, dict):
        return {name: to_host(each) for name, each in value.items()}
    if isinstance(value, tuple):
        return tuple(map(to_host, value))
    if isinstance(value, Taken):
        lines = arithmetic.gathered(value.array.numpy(), value.index.numpy())
        return lines.T if value.is_transposed else lines
    return value if isinstance(value, float) else value.numpy()


def check_of(
    problem,
    inputs,
    product=None,
    change_result=None,
    store=arithmetic.convert,
    skipped=None,
    change_call=None,
    output="out",
    fold=arithmetic.fold,
):
    """Of a kernel that is simulated on the host: a right one, except for the parts given.

    `change_call` edits its copy of the arguments. `change_result` and `skipped` are for that output.
    """
    product = product or partial(arithmetic.product, problem.dtype, problem.precision)
    with verifier_for(problem) as (verifier, queue), np.errstate(all="ignore"):
        arguments = verifier.prepare(inputs).arguments(0)
        call = to_host(arguments)
        if change_call:
            change_call(call)
        offsets = call.get("offsets")
        acc = arithmetic.multiply(product, call["a"], call["b"], call.get("block_scales"), offsets)
        exact = arithmetic.apply_epilogue(
            problem.dtype,
            problem.epilogue,
            acc,
            call["operands"],
            offsets if problem.cuts_rows else None,
            fold,
        )
        results = {name: store(values, problem.arrays[name].dtype) for name, values in exact.items()}
        if change_result:
            change_result(results[output])

        def launch():
            for name, result in results.items():
                with editing((arguments["operands"] | arguments)[name], queue) as elements:
                    if skipped and name == output:
                        result[skipped] = elements[skipped]
                    arithmetic.write(elements, result)

        return verifier.check(launch)


def failure_of(*arguments, **keywords):
    return check_of(*arguments, **keywords).failure
