"""Divides one budget among a suite's problems, by their calls times their predicted time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gemmgen.completion.complete import complete
from gemmgen.completion.search import predicted_seconds
from gemmgen.language.schedule import Schedule
from gemmgen.measure.products import SuiteProduct
from gemmgen.targets import Gpu
from gemmgen.tuning.search import Outcome

LEAST_SECONDS = 5.0  # a search takes about so long for its first heat and its final
MOST_SPANS = 48  # that are tuned for one product, whose file can hold only so many variants
_MOST_SAMPLES = 32  # of a product's sizes, at which the model is asked
_TOLERATED_LOSS = 1.02


@dataclass(frozen=True, eq=False)
class Span:
    """These neighbouring sizes of one product share a search, which runs at the largest."""

    product: SuiteProduct
    costs: Mapping[int, float]  # the predicted seconds of all calls, by rising number of tokens

    @property
    def least(self) -> int:
        return min(self.costs)

    @property
    def tokens(self) -> int:
        return max(self.costs)

    @property
    def cost(self) -> float:
        return sum(self.costs.values())

    @property
    def schedule(self) -> Schedule:
        return self.product.at(self.product.shape_for(self.tokens))


def _sample(sizes: Sequence[int]) -> list[int]:
    """Returns all of a few sizes, or some of many. The first and the last are always among them."""
    places = np.linspace(0, len(sizes) - 1, min(len(sizes), _MOST_SAMPLES)).round()
    return [sizes[int(place)] for place in places]


def _predict(product: SuiteProduct, tokens: int, gpu: Gpu, kernel: Schedule | None = None) -> float:
    """Predicts the time of a completed kernel, or else of the untuned pick."""
    shape = product.shape_for(tokens)
    kernel = kernel or complete(product.at(shape), batch=product.batch, gpu=gpu)
    return predicted_seconds(replace(kernel, shape=shape, variants=()), batch=product.batch, gpu=gpu)


def _costs(product: SuiteProduct, gpu: Gpu) -> dict[int, float]:
    calls = {shape[product.axis]: count for shape, count in product.counts.items()}
    sampled = _sample(list(calls))
    seconds = np.interp(list(calls), sampled, [_predict(product, tokens, gpu) for tokens in sampled])
    return {tokens: count * float(each) for (tokens, count), each in zip(calls.items(), seconds, strict=True)}


def _cut(product: SuiteProduct, costs: Mapping[int, float], worth_a_search: float) -> list[Span]:
    """The costliest size that is left takes those just below it, down to half, unless one is costly too."""
    if product.schedule.shape:  # which gives every size one kernel
        return [Span(product, costs)]
    sizes, spans = list(costs), []
    taken: set[int] = set()
    for last in sorted(range(len(sizes)), key=lambda place: -costs[sizes[place]]):
        if sizes[last] in taken:
            continue
        first = last
        while first and (below := sizes[first - 1]) not in taken:
            if 2 * below <= sizes[last] or costs[below] >= worth_a_search:
                break
            first -= 1
        taken.update(sizes[first : last + 1])
        spans.append(Span(product, {size: costs[size] for size in sizes[first : last + 1]}))
    return spans


class Budget:
    """Hands out the spans, the costliest first. What one search leaves over goes to the later ones.

    It depends only on the suite and on the outcomes, so a resumed run takes the same course.
    """

    def __init__(self, products: Sequence[SuiteProduct], gpu: Gpu, seconds: float) -> None:
        self._gpu, self.seconds, self.spent = gpu, seconds, 0.0
        costs = [_costs(product, gpu) for product in products]
        self.total_cost = sum(sum(each.values()) for each in costs)
        worth_a_search = self.total_cost * LEAST_SECONDS / seconds
        self._waiting = [
            span
            for product, own in zip(products, costs, strict=True)
            if not product.schedule.variants  # whose author has chosen its kernels
            for span in _cut(product, own, worth_a_search)
        ]
        self._searches: Counter[str] = Counter()  # by product
        self._skipped: list[Span] = []

    def untuned(self, product: SuiteProduct) -> list[Span]:
        """Lists the spans that no winner serves, the costliest first."""
        spans = (each for each in (*self._waiting, *self._skipped) if each.product is product)
        return sorted(spans, key=lambda span: -span.cost)

    def take(self) -> tuple[Span, float] | None:
        """Returns the next span and its seconds. The first is returned however small the budget is."""
        left = self.seconds - self.spent
        eligible = (each for each in self._waiting if self._searches[each.product.name] < MOST_SPANS)
        spans = sorted(eligible, key=lambda span: -span.cost)
        if not spans or (left < LEAST_SECONDS and self._searches):
            return None
        # The time is shared in proportion, among as many spans as can each have the least.
        shared = spans[0].cost
        for span in spans[1:]:
            if left * span.cost / (shared + span.cost) < LEAST_SECONDS:
                break
            shared += span.cost
        self._waiting.remove(spans[0])
        self._searches[spans[0].product.name] += 1
        return spans[0], left * spans[0].cost / shared

    def skip(self, span: Span, seconds: float) -> None:
        """Notes a search that failed after so long."""
        self.spent += seconds
        self._skipped.append(span)

    def settle(self, span: Span, outcome: Outcome) -> Span:
        """Returns the part of the span that the winner serves. The rest waits for a search of its own."""
        self.spent += outcome.spent
        least = self._least_served(span, outcome)
        if rest := {size: cost for size, cost in span.costs.items() if size < least}:
            self._waiting.append(Span(span.product, rest))
        return Span(span.product, {size: cost for size, cost in span.costs.items() if size >= least})

    def _least_served(self, span: Span, outcome: Outcome) -> int:
        """The winner serves smaller sizes until the untuned pick is likely to be faster.

        The model says how their ratio changes with the size, and the final says where it starts.
        """
        product, final = span.product, outcome.final
        if product.schedule.shape or not final.untuned_seconds:
            return span.least

        def ratio(tokens: int) -> float:
            return _predict(product, tokens, self._gpu, outcome.winner) / _predict(product, tokens, self._gpu)

        least, *smaller = reversed(_sample(list(span.costs)))
        scale = final.seconds / final.untuned_seconds / ratio(least)
        for tokens in smaller:
            if scale * ratio(tokens) > _TOLERATED_LOSS:
                break
            least = tokens
        return least
