"""Gathers a suite's rows into products: the problems that differ only in their number of tokens."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gemmgen.completion.choice import with_tokens
from gemmgen.completion.regions import token_axis
from gemmgen.language.names import MAX_LENGTH, name_from
from gemmgen.language.reader import read_schedule
from gemmgen.language.schedule import DEFAULT_SHAPE, Schedule, Types
from gemmgen.language.writer import to_mapping
from gemmgen.measure.suites import Case

Shape = tuple[int, int, int]
_DIGEST_LENGTH = 6


@dataclass(frozen=True)
class SuiteProduct:
    """A product is usually one weight of a model, with its epilogue."""

    name: str  # a C identifier, which no other product of the suite has in any case of letters
    schedule: Schedule  # what `matmul` would complete. It has a shape only if the caller fixed one
    batch: int  # or the number of groups
    axis: int  # of the tokens in a shape: 0 for M, or 2 for K, as in a weight's gradient
    counts: Mapping[Shape, int]  # of calls, by rising number of tokens

    def at(self, shape: Shape) -> Schedule:
        """Returns the partial schedule that `matmul` completes for a call of these sizes."""
        return self.schedule if self.schedule.shape else read_schedule(self.schedule, {"shape": shape})

    def shape_for(self, tokens: int) -> Shape:
        return with_tokens(next(iter(self.counts)), self.axis, tokens)


def list_products(cases: Sequence[Case], settings: Mapping[str, str] | None = None) -> list[SuiteProduct]:
    """Lists the products in the order of their first rows. `settings` are those of `--set`."""
    schedules: dict[str, Schedule] = {}  # a recording has many rows, and few kinds of them
    counts: dict[tuple[Schedule, int, int, Shape], Counter[Shape]] = {}
    names: dict[object, str] = {}
    for case in cases:
        if (kind := repr(case.fields)) not in schedules:
            schedules[kind] = read_schedule(read_schedule({"dtype": "bf16"}, case.fields), settings)
        schedule = schedules[kind]
        shape, axis = case.shape or schedule.shape or DEFAULT_SHAPE, token_axis(schedule) or 0
        key = schedule, case.batch_for(schedule), axis, with_tokens(shape, axis, 1)
        counts.setdefault(key, Counter())[shape] += case.count
        names[key] = names.get(key) or case.name or ("" if schedule.name == Schedule.name else schedule.name)
    products = [SuiteProduct("", *key[:3], dict(sorted(shapes.items()))) for key, shapes in counts.items()]
    return _named(products, list(names.values()))


def _named(products: Sequence[SuiteProduct], given: Sequence[str]) -> list[SuiteProduct]:
    """Gives each product its rows' name, or else one that stays the same whatever else the suite holds."""
    names = [name_from(name) if name else _own_name(each) for each, name in zip(products, given, strict=True)]
    uses = Counter(name.lower() for name in names)
    return [
        replace(each, name=name if uses[name.lower()] == 1 else _with_digest(name, each))
        for each, name in zip(products, names, strict=True)
    ]


def _own_name(product: SuiteProduct) -> str:
    (m, n, k), dtype = product.shape_for(1), product.schedule.dtype.a
    name = f"{dtype}_m{m}_n{n}" if product.axis else f"{dtype}_n{n}_k{k}"
    is_plain = product.batch == 1 and product.schedule == Schedule(Types(dtype, dtype))
    return name if is_plain else _with_digest(name, product)


def _with_digest(name: str, product: SuiteProduct) -> str:
    identity = json.dumps([to_mapping(product.schedule), product.batch, product.shape_for(1)], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:_DIGEST_LENGTH]
    return f"{name[: MAX_LENGTH - _DIGEST_LENGTH - 1]}_{digest}"
