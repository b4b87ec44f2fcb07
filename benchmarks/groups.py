"""The products of a mixture of experts: groups along K, gathers, and the search for a tile's group.

Run it from the repository's root as `python -m benchmarks.groups`. It needs a Hopper GPU and PyTorch 2.9 or
later. It exits with 1 if a row is wrong or fails. Each kind of race has its own baseline:

\b
k       groups along K, against torch._grouped_mm
rows    groups of rows, against torch._grouped_mm
gather  a product with gemmgen.take, against the same product of a copy that was gathered beforehand
search  8 groups among 504 empty ones, against the 8 alone, on one kernel
"""

import contextlib
import functools
import math
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import click
import torch

import gemmgen
from benchmarks.fused import LEAST_ROUNDS, MOST_DIFFERENCE, capture, difference
from gemmgen.api.selection import pick_kernel
from gemmgen.cli.options import parse_assignments
from gemmgen.cli.problems import Seconds
from gemmgen.language.reader import read_schedule
from gemmgen.language.writer import to_mapping
from gemmgen.measure import report, timer
from gemmgen.measure.kernels import Queue
from gemmgen.measure.problem import Timing
from gemmgen.measure.trial import queue_of
from gemmgen.runtime.context import on_device
from gemmgen.toolchain.parallel import map_in_threads

BASELINE, CHOSEN = "baseline", "grouped_matmul"
TOP_K, MANY_GROUPS = 8, 512
_CALLS, _COMPILERS = 4, 16

KEPT_GATE = "g: gate; u: up; out: silu(g) * u"
GATE_GRADIENT = (
    "let p: acc * s[m]; let t: sigmoid(g[m, n]); let q: g[m, n] * t; let h: q * u[m, n]; "
    "out: p * u[m, n] * (t + q * (1 - t)); du: p * q; weighted: h * s[m]; ds[m]: sum(acc * h)"
)


@dataclass(frozen=True)
class Product:
    name: str
    shape: tuple[int, int, int]
    groups: int = 128
    layout: str = "row,col"  # col,row cuts K, and the others cut M
    gather: str = "none"
    epilogue: str = "acc"

    @property
    def cuts_k(self) -> bool:
        return self.layout == "col,row"

    def kernel(self, fields: Mapping[str, str]) -> gemmgen.Kernel:
        """Return what `grouped_matmul` runs, if it is given these fields."""
        problem = {"dtype": "bf16", "shape": self.shape, "layout": self.layout, "epilogue": self.epilogue}
        problem |= {"grouped": "k" if self.cuts_k else True, "gather": self.gather}
        return pick_kernel(read_schedule(problem, fields), batch=self.groups)


def layer(slots: int, width: int, inner: int) -> list[Product]:
    """List the products of one layer's forward and backward passes."""
    return [
        Product("x @ w1", (slots, 2 * inner, width), gather="a", epilogue=KEPT_GATE),
        Product("h @ w2", (slots, width, inner)),
        Product("dy @ w2", (slots, inner, width), layout="row,row", gather="a", epilogue=GATE_GRADIENT),
        Product("dy.T @ h", (width, inner, slots), layout="col,row", gather="a"),
        Product("dz.T @ x", (2 * inner, width, slots), layout="col,row", gather="b"),
        Product("dz @ w1", (slots, width, 2 * inner), layout="row,row"),
    ]


_LAYERS = [*layer(65536, 2048, 768), *layer(196608, 1536, 256), *layer(128, 2048, 768)[:2]]
RACES = {
    "k": [
        Product("dz.T @ x", (1536, 2048, 65536), layout="col,row"),
        Product("dz.T @ x", (14336, 4096, 16384), 8, "col,row"),
    ],
    "rows": [each for each in _LAYERS if each.gather == "none"],
    "gather": [each for each in _LAYERS if each.gather != "none"],
    "search": [
        Product("x @ w", (16384, 1024, 1024), 8),
        Product("x @ w, summed", (16384, 1024, 1024), 8, epilogue="out: acc; total[m]: sum(acc)"),
    ],
}


def route(slots: int, groups: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the token of each slot, sorted by expert, and the offsets. Some experts are more popular."""
    top_k = min(TOP_K, groups // 4)
    scores = torch.randn(slots // top_k, groups, device=device) + 0.3 * torch.randn(groups, device=device)
    experts, order = scores.topk(top_k).indices.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(groups, device=device), right=True, out_int32=True)
    return (order // top_k).int(), offsets


def make_operands(product: Product, device: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the keywords of a call, and those of the same call with any gather done beforehand."""
    m, n, k = product.shape
    index, offsets = route(k if product.cuts_k else m, product.groups, device)
    deviation = (k / product.groups if product.cuts_k else k) ** -0.25

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(deviation)

    taken: dict[str, Any] = {"offsets": offsets}
    if product.epilogue == GATE_GRADIENT:
        taken |= {"g": normal(m, n), "u": normal(m, n), "s": torch.rand(m, device=device)}
    copied = dict(taken)
    for name, width in (("a", m), ("b", n)) if product.cuts_k else (("a", k),):
        if name == product.gather:
            source = normal(int(index.max()) + 1, width)
            taken[name], copied[name] = gemmgen.take(source, index), source[index]
        else:
            taken[name] = copied[name] = normal(len(index), width)
    if product.cuts_k:
        taken["a"], copied["a"] = taken["a"].T, copied["a"].T
    else:
        is_weight = product.layout.endswith("col")
        taken["b"] = copied["b"] = (
            normal(product.groups, n, k).mT if is_weight else normal(product.groups, k, n)
        )
    return taken, copied


def among_empty_groups(operands: Mapping[str, Any]) -> dict[str, Any]:
    """Spread the groups evenly over many. The work stays the same, and so do the rows of the result."""
    b, offsets = operands["b"], operands["offsets"]
    spacing = MANY_GROUPS // len(offsets)
    spread = b.new_empty(MANY_GROUPS, *b.mT.shape[1:]).mT
    spread[::spacing] = b
    return {**operands, "b": spread, "offsets": offsets.repeat_interleave(spacing)}


def list_contenders(
    kind: str, product: Product, kernels: Mapping[str, gemmgen.Kernel], device: str
) -> dict[str, Callable[[], Any]]:
    operands, copied = make_operands(product, device)
    if kind in ("k", "rows"):
        baseline = functools.partial(torch._grouped_mm, copied["a"], copied["b"], offs=copied["offsets"])
    else:
        baseline = functools.partial(kernels[BASELINE], **copied)
    if kind == "search":
        operands = among_empty_groups(operands)
    return {label: functools.partial(each, **operands) for label, each in kernels.items()} | {
        BASELINE: baseline
    }


def worst_difference(results: Any, expected: Any) -> float:
    pairs = zip(results, expected, strict=True) if isinstance(results, tuple) else [(results, expected)]
    return max((difference(*pair) for pair in pairs), key=lambda x: math.inf if math.isnan(x) else x)


def race(
    queue: Queue, contenders: Mapping[str, Callable[[], Any]], seconds: float
) -> tuple[dict[str, Timing], dict[str, float]]:
    """Return each contender's time, and how far its results are from the baseline's."""
    stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # these calls warm up the stream that the captures use
        expected = contenders[BASELINE]()
        differences = {label: worst_difference(call(), expected) for label, call in contenders.items()}
    graphs = {label: capture(call, [{}], _CALLS, stream, pool) for label, call in contenders.items()}
    torch.cuda.synchronize()
    with contextlib.closing(timer.Timer(queue, _CALLS, None)) as clock:
        handles = {label: clock.enter(graph.raw_cuda_graph_exec()) for label, graph in graphs.items()}
        timings = clock.race(list(handles.values()), seconds * len(handles), LEAST_ROUNDS)
        return {label: timings[handle] for label, handle in handles.items()}, differences


def build_kernels(
    plan: Sequence[tuple[str, Product]], trials: Sequence[Mapping[str, str]]
) -> list[dict[str, gemmgen.Kernel]]:
    """Compile every race's kernels in parallel. A trial that the rules refuse is left out of that race."""
    jobs: list[tuple[int, str, Product, Mapping[str, str]]] = []
    for number, (kind, product) in enumerate(plan):
        jobs.append((number, CHOSEN, product, {}))
        if kind in ("gather", "search"):
            jobs.append((number, BASELINE, replace(product, gather="none"), {}))
        if kind != "search":
            jobs += [(number, f"trial {i}", product, fields) for i, fields in enumerate(trials, 1)]

    def build(job: tuple[int, str, Product, Mapping[str, str]]) -> gemmgen.Kernel | None:
        try:
            return job[2].kernel(job[3])
        except gemmgen.ScheduleError as error:
            print(f"{job[2].name}, {job[1]}: {error.faults[0].message}")
            return None

    kernels: list[dict[str, gemmgen.Kernel]] = [{} for _ in plan]
    for (number, label, *_), kernel in zip(jobs, map_in_threads(build, jobs, _COMPILERS), strict=True):
        if kernel:
            kernels[number][label] = kernel
    return kernels


def compare(
    queue: Queue, kind: str, product: Product, kernels: Mapping[str, gemmgen.Kernel], seconds: float
) -> dict[str, float]:
    """Print one race, and return its ratios by label. A wrong result has NaN."""
    timings, differences = race(queue, list_contenders(kind, product, kernels, "cuda"), seconds)
    ratios = {}
    for label, timing in sorted(timings.items(), key=lambda pair: pair[1].seconds):
        is_right = differences[label] <= MOST_DIFFERENCE
        ratios[label] = timings[BASELINE].seconds / timing.seconds if is_right else math.nan
        rate = 2 * math.prod(product.shape) / timing.seconds / 1e12
        kernel = kernels.get(label)
        remarks = [report.describe_schedule(to_mapping(kernel.schedule)) if kernel else "PyTorch"]
        remarks += ["spills"] * bool(kernel and any(each.spill_stores for each in kernel.artifact.reports))
        remarks += [f"wrong by {differences[label]:.2g}"] * (not is_right)
        figures = f"{timing.seconds * 1e6:8,.1f} us {rate:4,.0f} TFLOP/s, ratio {ratios[label]:.3f}"
        print(f"  {label:14} {figures}; {'; '.join(remarks)}", flush=True)
    return ratios


def run(kinds: Sequence[str], trials: Sequence[Mapping[str, str]], seconds: float, seed: int) -> bool:
    plan = [(kind, product) for kind in kinds for product in RACES[kind]]
    chosen: dict[str, list[float]] = {kind: [] for kind in kinds}
    is_sound = True
    with on_device(0) as context:
        queue = queue_of(context)
        print(f"{queue.gpu.name}; PyTorch {torch.__version__}; seed {seed}; medians of CUDA graphs, in turn")
        for (kind, product), kernels in zip(plan, build_kernels(plan, trials), strict=True):
            print(f"\n{kind}: {product.name}, {'x'.join(map(str, product.shape))} in {product.groups} groups")
            torch.manual_seed(seed)
            try:
                ratios = compare(queue, kind, product, kernels, seconds)
            except Exception as error:  # the other races are still worth their time
                print(f"  failed: {type(error).__name__}: {error}")
                ratios = {CHOSEN: math.nan}
            chosen[kind].append(ratios[CHOSEN])
            is_sound &= not any(map(math.isnan, ratios.values()))
            torch.cuda.empty_cache()
    print()
    for kind, values in chosen.items() if is_sound else ():
        print(f"{kind}: geometric mean {statistics.geometric_mean(values):.3f}, worst {min(values):.3f}")
    return is_sound


@click.command(help=__doc__)
@click.argument("kinds", nargs=-1, type=click.Choice(list(RACES)))
@click.option(
    "--try",
    "trials",
    multiple=True,
    metavar="'KEY=VALUE KEY=VALUE'",
    help="Race the schedule with these fields too; may be repeated.",
)
@click.option(
    "--seconds", type=Seconds(), default=0.2, show_default=True, help="Of each contender in a race."
)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="Of the inputs and the routing.")
def main(kinds: Sequence[str], trials: Sequence[str], seconds: float, seed: int) -> None:
    try:
        fields = [parse_assignments("--try", text.split()) for text in trials]
        if not torch.cuda.is_available():
            raise gemmgen.Error("this PyTorch finds no GPU")
        passed = run(list(dict.fromkeys(kinds or RACES)), fields, seconds, seed)
    except gemmgen.Error as error:
        raise click.ClickException(str(error)) from None
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
