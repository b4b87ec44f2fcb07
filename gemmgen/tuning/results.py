"""The winners of searches, as a schedule file and as saved tunings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from gemmgen import __version__
from gemmgen.completion.complete import complete
from gemmgen.completion.tunings import Tuning, fixed_fields, with_saved_tuning
from gemmgen.language.conditions import parse_condition
from gemmgen.language.reader import MAX_VARIANTS
from gemmgen.language.schedule import Schedule, Variant
from gemmgen.language.writer import to_mapping, to_yaml
from gemmgen.measure.problem import Problem
from gemmgen.measure.products import SuiteProduct
from gemmgen.measure.runner import Machine
from gemmgen.targets import Gpu
from gemmgen.tuning.budget import Span
from gemmgen.tuning.search import Outcome, kernel_key

_TUNED, _UNTUNED = "Tuned by gemmgen", "Not tuned, but chosen by gemmgen"
_USUAL_TOKENS = tuple(1 << power for power in range(15))


def merge(kernels: Mapping[int, Schedule], axis: int = 0) -> Schedule:
    """Returns the kernel for the most tokens, with a variant wherever the kernel changes below that."""
    sizes = sorted(kernels)
    variants = [
        Variant(*parse_condition(f"{'mnk'[axis]} <= {size}"), kernels[size])
        for size, following in pairwise(sizes)
        if kernel_key(kernels[size]) != kernel_key(kernels[following])
    ]
    return replace(kernels[sizes[-1]], variants=tuple(variants))


def merge_product(
    product: SuiteProduct, tuned: Mapping[Span, Outcome], untuned: Sequence[Span], gpu: Gpu
) -> Schedule:
    """Returns one schedule for any number of tokens. Where no winner serves, it runs what `matmul` would."""

    def pick(tokens: int) -> Schedule:
        given = with_saved_tuning(product.at(product.shape_for(tokens)), product.batch, gpu)
        return complete(given, batch=product.batch, gpu=gpu)

    kernels = {span.tokens: outcome.winner for span, outcome in tuned.items()}
    if product.schedule.shape or product.schedule.variants:  # the caller has ruled out a choice by size
        return next(iter(kernels.values()), None) or pick(max(product.counts)[product.axis])
    usual = [x for x in _USUAL_TOKENS if not any(span.least <= x <= span.tokens for span in tuned)]
    others = [*usual, *(span.tokens for span in untuned)][: MAX_VARIANTS + 1 - len(kernels)]
    return merge({tokens: pick(tokens) for tokens in others} | kernels, product.axis)


def describe_result(result: Outcome) -> str:
    final = result.final
    rivals = {
        "untuned": final.untuned_seconds,
        "cuBLAS's plain product" if final.is_cublas_plain else "cuBLAS": final.cublas_seconds,
    }
    ratios = [f"{seconds / final.seconds:.3f}x {name}" for name, seconds in rivals.items() if seconds]
    words = ", ".join([f"{final.seconds * 1e6:,.2f} us", *ratios, f"best of {result.timed}"])
    return f"{result.problem.size}: {words}"


def to_file(schedule: Schedule, results: Sequence[Outcome], given: Schedule, machine: Machine) -> str:
    gpu, problem = machine.gpu, Problem.of(schedule)
    layout = f"{problem.layout.a}/{problem.layout.b}/{problem.layout.out}"
    comments = [
        f"{_TUNED if results else _UNTUNED} {__version__} on {gpu.name}, {gpu.sm_count} SMs",
        machine.libraries,
        f"{problem.arithmetic} to {problem.out_dtype}, {layout}, {problem.epilogue.text}",
    ]
    if results:
        comments += [
            f"Fixed before the search: {', '.join(fixed_fields(given)) or 'nothing'}",
            "A ratio is the other's time over this schedule's, in one race.",
            *map(describe_result, results),
        ]
    # YAML knows more line breaks than Python's escapes do, and all are outside printable ASCII.
    lines = (f"# {text.encode('unicode_escape').decode()}\n" for text in comments)
    return "".join(lines) + to_yaml(schedule)


def is_own_file(text: str) -> bool:
    return text.startswith((f"# {_TUNED}", f"# {_UNTUNED}"))


def to_tuning(result: Outcome, given: Schedule, least_m: int | None = None) -> Tuning:
    """It serves the Ms from `least_m` to its own, or else only its own."""
    m, n, k = result.problem.shape
    winner, fixed = to_mapping(result.winner), fixed_fields(given)
    return Tuning(m, n, k, result.problem.matrices, least_m or m, winner, fixed, result.final.is_general)


def to_tunings(results: Sequence[Outcome], given: Schedule) -> list[Tuning]:
    """Each tuning serves the Ms down to the previous one's, but none that is half its own or less."""
    ms = [result.problem.shape[0] for result in results]
    least = [ms[0], *(max(before, m // 2) + 1 for before, m in pairwise(ms))]
    return [to_tuning(result, given, least_m) for result, least_m in zip(results, least, strict=True)]


def span_tuning(span: Span, result: Outcome) -> Tuning:
    """A tuning can serve a range of M, but only one K, and only one shape that its caller has fixed."""
    given = span.product.schedule
    return to_tuning(result, given, None if span.product.axis or given.shape else span.least)
