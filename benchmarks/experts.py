"""A mixture-of-experts layer, beside the faster of eager and compiled PyTorch.

Run it from the repository's root as `python -m benchmarks.experts`. It needs a Hopper GPU and PyTorch 2.9 or
later. It exits with 1 if a result is wrong.
"""

import contextlib
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from unittest import mock

import click
import torch
import yaml
from torch import Tensor

import gemmgen
from benchmarks.fused import activate, difference
from benchmarks.loss import COMPILED, EAGER, GEMMGEN, MOST_ERROR, Step, print_kernels, race, release, usage_of
from benchmarks.reductions import ROTATION_BYTES, Results, Tensors, normal
from gemmgen.api.selection import Selector
from gemmgen.language.reader import read_schedule
from gemmgen.runtime import dispatch
from gemmgen.runtime.problem import CallProblem
from gemmgen.toolchain.artifact import Artifact
from gemmgen.torch import experts
from gemmgen.torch.moe import products

EXPERTS, TOP_K = 128, 8
UNEVENNESS = 0.3  # the deviation of each expert's bias, where that of the scores is 1
STREAMING_BYTES = 3e9  # of inputs in rotation, where memory's speed decides
HOST_CALLS = 20
PRODUCT_CALLS = 5  # in a graph
MOST_DIFFERENCE = 0.01  # between two kernels for one product
SHOWN_FIELDS = ("tile", "warp_specialization", "cluster", "swap_ab", "stages")
LEAVES = ("x", "gate_up", "down", "weights")


@dataclass(frozen=True)
class Problem:
    tokens: int
    hidden: int
    inner: int
    trains: bool
    rotation: float = ROTATION_BYTES
    published: str = ""

    @property
    def flops(self) -> int:
        return (18 if self.trains else 6) * self.tokens * TOP_K * self.hidden * self.inner


_SONIC = "SonicMoE's published TFLOP/s on an H100, not measured here: {} forward and {} backward"
PROBLEMS = {
    "train": Problem(8192, 2048, 768, True),
    "train-fine": Problem(24576, 1536, 256, True, published=_SONIC.format(365, 405)),
    "prefill": Problem(8192, 2048, 768, False),
    "decode": Problem(16, 2048, 768, False, STREAMING_BYTES),
    "train-wide": Problem(32768, 4096, 1024, True, published=_SONIC.format(560, 570)),
}
USUAL = tuple(PROBLEMS)[:4]


def make(problem: Problem) -> Tensors:
    scores = torch.randn(problem.tokens, EXPERTS, device="cuda")
    scores, index = (scores + UNEVENNESS * torch.randn(EXPERTS, device="cuda")).topk(TOP_K)
    return {
        "x": normal(problem.tokens, problem.hidden),
        "gate_up": normal(EXPERTS, 2 * problem.inner, problem.hidden, scale=problem.hidden**-0.5),
        "down": normal(EXPERTS, problem.hidden, problem.inner, scale=problem.inner**-0.5),
        "weights": scores.softmax(1).bfloat16(),
        "index": index,
        "gradient": normal(problem.tokens, problem.hidden),
    }


def unfused(x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """These are the steps of transformers' `grouped_mm` implementation."""
    chosen, order = index.flatten().sort()
    offsets = torch.searchsorted(chosen, torch.arange(EXPERTS, device=x.device), right=True, out_int32=True)
    inner = activate(torch._grouped_mm(x[order // TOP_K], gate_up.mT, offs=offsets))
    results = torch._grouped_mm(inner, down.mT, offs=offsets)
    by_token = torch.empty_like(results).index_copy_(0, order, results)
    return (by_token.view(*index.shape, -1) * weights[:, :, None]).sum(1)


def one_by_one(x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    total = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        tokens, choices = torch.nonzero(index == expert, as_tuple=True)
        total.index_add_(0, tokens, activate(x[tokens] @ first.T) @ second.T * weights[tokens, choices, None])
    return total


def step(
    function: Callable[..., Tensor], trains: bool, index: Tensor, gradient: Tensor, **inputs: Tensor
) -> Results:
    """Return the result and any gradients. The leaves are new, since autograd ties a leaf to one stream."""
    leaves = [inputs[name].detach().requires_grad_(trains) for name in LEAVES]
    out = function(*leaves[:3], index, leaves[3])
    return [out.detach(), *(torch.autograd.grad(out, leaves, gradient) if trains else ())]


class NotingSelector(Selector):
    """This describes the last kernel that it chose."""

    compiles_ahead = heeds_gradients = False
    note = ""

    def artifact_for(self, problem: CallProblem) -> Artifact:
        artifact = super().artifact_for(problem)
        schedule, spilled = artifact.manifest.schedule, sum(each.spill_stores for each in artifact.reports)
        self.note = ", ".join(f"{name} {schedule[name]}" for name in SHOWN_FIELDS) + f", spills {spilled}"
        return artifact


@dataclass(frozen=True)
class Product:
    """This is one of the layer's launches."""

    epilogue: str
    matrices: tuple[Tensor, Tensor, Tensor]
    operands: Mapping[str, Any]

    def launcher(self, fields: Mapping[str, Any]) -> tuple[Step, NotingSelector]:
        selector = NotingSelector(read_schedule({"epilogue": self.epilogue, **fields}, needs_types=False), {})
        return lambda: dispatch.run(selector, *self.matrices, self.operands, None, None), selector

    def __str__(self) -> str:
        a, b, out = ("x".join(map(str, each.shape)) for each in self.matrices)
        return f"{a} by {b} into {out}" + "".join(
            f", with {name}" for name in self.operands if "index" in name
        )


def list_products(call: Step, tensors: Tensors, launches: bool) -> list[Product]:
    found, launch = [], products.launch_into

    def record(epilogue: str, *matrices: Any, **operands: Any) -> None:
        found.append(Product(epilogue, matrices, operands))
        if launches:
            launch(epilogue, *matrices, **operands)

    with mock.patch.object(products, "launch_into", record):
        call(**tensors)
    return found


def compile_products(call: Step, tensors: Tensors, tries: Mapping[str, Any]) -> None:
    """Launch the products out of order, so that they compile in parallel. The results are discarded."""

    def launch(product: Product, fields: Mapping[str, Any]) -> None:
        with contextlib.suppress(gemmgen.ScheduleError):
            product.launcher(fields)[0]()

    found = list_products(call, tensors, False)
    with ThreadPoolExecutor() as threads:
        jobs = [threads.submit(launch, each, fields) for each in found for fields in ({}, *tries.values())]
    for job in jobs:
        job.result()
    torch.cuda.synchronize()


def race_products(call: Step, tensors: Tensors, tries: Mapping[str, Any], seconds: float) -> bool:
    """Race each product alone, on the values that it has in the layer. Return whether all agree."""
    is_right = True
    for product in list_products(call, tensors, True):
        out, launchers, notes = product.matrices[2], {}, {}
        expected = out.clone()
        for label, fields in {"as chosen": {}, **tries}.items():
            with contextlib.suppress(gemmgen.ScheduleError):
                launch, selector = product.launcher(fields)
                out.fill_(math.nan)
                launch()
                agrees = difference(out, expected) <= MOST_DIFFERENCE
                launchers[label] = launch
                notes[label] = selector.note + ", as chosen" * (not fields) + ", wrong" * (not agrees)
                is_right &= agrees
        out.copy_(expected)
        print(f"  {product}")
        for label, taken in race(launchers, [{}] * PRODUCT_CALLS, seconds).items():
            print(f"  {taken * 1e6:9,.1f} us  {notes[label]}", flush=True)
    return is_right


def host_seconds(call: Step, tensors: Tensors) -> float:
    """Return how long a call takes to return, which is the least that it costs outside a graph."""
    times = []
    for _ in range(HOST_CALLS):
        start = time.perf_counter()
        call(**tensors)
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return statistics.median(times)


def compare(problem: Problem, sets: Sequence[Tensors], seconds: float, kernels: bool) -> float | None:
    """Print one problem's rows. Return gemmgen's ratio, or None if it is wrong."""
    wide = {name: each.float() if each.is_floating_point() else each for name, each in sets[0].items()}
    expected = step(one_by_one, problem.trains, **wide)
    del wide
    torch.compiler.reset()
    functions = {GEMMGEN: experts, EAGER: unfused, COMPILED: torch.compile(unfused, dynamic=False)}
    contenders = {label: functools.partial(step, each, problem.trains) for label, each in functions.items()}
    usages = {label: usage_of(call, sets[0], expected) for label, call in contenders.items()}
    pairs = zip(usages[GEMMGEN].errors, usages[EAGER].errors, strict=True)
    if not all(own <= MOST_ERROR * other for own, other in pairs):
        print(f"  wrong: the errors are {usages[GEMMGEN].errors}, and eager's are {usages[EAGER].errors}")
        return None
    times = race(contenders, sets, seconds)
    baseline = min(times[EAGER], times[COMPILED])
    for label, usage in usages.items():
        speed = f"{times[label] * 1e6:9,.1f} us {problem.flops / times[label] / 1e12:6.1f} TFLOP/s"
        host = f"host {host_seconds(contenders[label], sets[0]) * 1e6:5,.0f} us"
        memory = f"peak {usage.peak / 2**20:6,.0f} MiB and {usage.kept / 2**20:3,.0f} kept"
        errors = " ".join(f"{error:.1e}" for error in usage.errors)
        print(f"  {speed}; ratio {baseline / times[label]:.3f}; {host}; {memory}; errors {errors}  {label}")
        if kernels and label != EAGER:
            print_kernels(contenders[label], sets[0])
    if problem.published:
        print(f"  {problem.published}")
    return baseline / times[GEMMGEN]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(PROBLEMS)))
@click.option("--kernels", is_flag=True, help="Print each kernel's time too.")
@click.option(
    "--try",
    "texts",
    multiple=True,
    metavar="'KEY: VALUE, ...'",
    help="In place of the layer, race each product alone with these fields, where they are legal.",
)
@click.option(
    "--seconds", type=click.FloatRange(0), default=0.3, show_default=True, help="Of each contender."
)
def main(names: Sequence[str], kernels: bool, texts: Sequence[str], seconds: float) -> None:
    tries = {text: yaml.safe_load(f"{{{text}}}") for text in texts}
    print(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}; {TOP_K} of {EXPERTS} experts")
    print(f"The errors are those of the result and of the gradients of {', '.join(LEAVES)}, against fp32.")
    is_right, training = True, []
    for name in names or USUAL:
        problem = PROBLEMS[name]
        print(f"{name}: {problem.tokens} tokens, hidden {problem.hidden}, inner {problem.inner}", flush=True)
        torch.manual_seed(0)
        sets = [make(problem)]
        sets += [
            make(problem) for _ in range(int(problem.rotation / sum(x.nbytes for x in sets[0].values())))
        ]
        fused = functools.partial(step, experts, problem.trains)
        compile_products(fused, sets[0], tries)
        with torch.cuda.stream(torch.cuda.Stream()):
            if tries:
                is_right &= race_products(fused, sets[0], tries, seconds)
            elif (ratio := compare(problem, sets, seconds, kernels)) is None:
                is_right = False
            elif problem.trains:
                training.append(ratio)
        del sets
        release()
    if training:
        print(
            f"training: geometric mean {statistics.geometric_mean(training):.3f}, worst {min(training):.3f}"
        )
    sys.exit(0 if is_right else 1)


if __name__ == "__main__":
    main()
