"""This module measures one step, in a process of its own."""

import argparse
import copy
import logging
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence

import torch
import transformers
from torch import Tensor
from torch._inductor.utils import fresh_cache

import gemmgen.torch
from benchmarks.steps.models import BUILDERS, Step
from gemmgen.toolchain import background

_TURN_SECONDS = 0.1
_TOP_KERNELS = 22
_BACKENDS = {"compile": "inductor", "gemmgen": "gemmgen"}


class Contender:
    """This runs a copy of the model, which shares its parameters with the others."""

    def __init__(self, name: str, step: Step, fuses_loss: bool) -> None:
        shared = {id(each): each for each in (*step.model.parameters(), *step.model.buffers())}
        self.name, self.step, self.model = name, step, copy.deepcopy(step.model, shared)
        if name in ("patch", "gemmgen"):
            gemmgen.torch.patch(self.model, loss=fuses_loss and step.trains and name == "gemmgen")
        if name in _BACKENDS:
            self.model = torch.compile(self.model, backend=_BACKENDS[name], dynamic=False)
        self.parameters = [each for each in step.model.parameters() if each.requires_grad and step.trains]
        self.repeat: Callable[[], object] = self.run

    def run(self) -> list[Tensor]:
        """Return the result, and then the gradients."""
        with torch.set_grad_enabled(self.step.trains):
            result = self.step.forward(self.model)
        if self.step.trains:
            result.backward()
        gradients = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        return [result.detach(), *gradients]

    def capture(self) -> None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.run()
        self.repeat = graph.replay


def _seconds(function: Callable[[], object], repeats: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def _distance(found: Sequence[Tensor], expected: Sequence[Tensor]) -> str:
    """Return the relative distance in the Frobenius norm, over all the tensors of two lists."""
    if not expected:
        return "-"
    errors = [(own.float() - other).norm() for own, other in zip(found, expected, strict=True)]
    return f"{torch.stack(errors).norm() / torch.stack([x.float().norm() for x in expected]).norm():.2e}"


def _start(contender: Contender, expected: list[Tensor]) -> str:
    """Take the first steps, and return the columns that they give."""
    with fresh_cache(delete=False):  # so that neither compiled side finds the other's Triton kernels
        first = _seconds(contender.run)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = contender.run()
    peak = (torch.cuda.max_memory_allocated() - before) / 2**20
    if contender.step.is_graphed:
        contender.capture()
    distances = _distance(found[:1], expected[:1]), _distance(found[1:], expected[1:])
    return f"{peak:>10.0f}{first:>14.1f}{distances[0]:>10}{distances[1]:>11}"


def _race(contenders: list[Contender], rounds: int) -> dict[str, float]:
    """Return each one's median seconds. They take turns, so that all meet the same clocks."""
    times: dict[str, list[float]] = {each.name: [] for each in contenders}
    repeats = max(3, round(_TURN_SECONDS / _seconds(contenders[0].repeat, 3)))
    for turn in range(rounds):
        first = turn % len(contenders)
        for each in contenders[first:] + contenders[:first]:
            each.repeat()
            times[each.name].append(_seconds(each.repeat, repeats))
    return {name: statistics.median(each) for name, each in times.items()}


def _kernels(contender: Contender) -> tuple[Counter[str], Counter[str]]:
    """Return the microseconds and the launches of each kernel in one step.

    A kernel of gemmgen's starts while the one before it ends. That overlap counts for the earlier one.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _seconds(contender.repeat)
    events = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    times, counts, busy_until = Counter[str](), Counter[str](), 0
    for event in sorted(events, key=lambda event: event.time_range.start):
        times[event.name] += max(0, event.time_range.end - max(event.time_range.start, busy_until))
        counts[event.name] += 1
        busy_until = max(busy_until, event.time_range.end)
    return times, counts


def measure(name: str, options: argparse.Namespace) -> None:
    versions = f"PyTorch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{name}: {torch.cuda.get_device_name()}, {versions}")
    torch.manual_seed(0)
    with torch.device("cuda"):
        step = BUILDERS[name]()
    if options.log:
        logging.getLogger("gemmgen").addHandler(logging.StreamHandler())
        logging.getLogger("gemmgen").setLevel(logging.INFO)
    # Whichever side compiled first would otherwise pay for starting Inductor and its workers.
    torch.compile(lambda x: x.sin().sum())(torch.ones(8, device="cuda", requires_grad=True)).backward()
    expected = Contender("eager", step, False).run()
    contenders = [Contender(each, step, not options.plain_loss) for each in options.contenders]
    columns = {}
    for each in contenders:
        columns[each.name] = _start(each, expected)
        print(f"  {each.name} is ready:{columns[each.name]}", file=sys.stderr)
    while not background.is_idle():  # Kernels that are compiled ahead would slow every contender's host.
        time.sleep(0.1)
    times = _race(contenders, options.rounds)
    kernels = {each.name: _kernels(each) for each in contenders}

    print(f"  {'':<8}{'ms':>9}{'to eager':>10}{'to compile':>12}{'kernels, ms':>13}", end="")
    print(f"{'peak, MiB':>10}{'first step, s':>14}{'result':>10}{'gradients':>11}")
    for each, seconds in times.items():
        ratios = [
            f"{times[other] / seconds:.3f}" if other in times else "-" for other in ("eager", "compile")
        ]
        busy = kernels[each][0].total() / 1e3
        print(f"  {each:<8}{seconds * 1e3:>9.3f}{ratios[0]:>10}{ratios[1]:>12}{busy:>13.3f}{columns[each]}")
    for each in [each for each in _BACKENDS if options.kernels and each in kernels]:
        micros, counts = kernels[each]
        print(f"  The longest kernels of {each}, of {counts.total()} launches:")
        for kernel, total in micros.most_common(_TOP_KERNELS):
            print(f"  {total:>10.0f} us {counts[kernel]:>4} x {kernel[:110]}")
