"""Chooses the outline for a problem."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from gemmgen.completion.candidates import elaborate, sound_design
from gemmgen.completion.outlines import outlines
from gemmgen.completion.ranking import contenders, predict
from gemmgen.completion.regions import Posed, token_axis
from gemmgen.lowering.design import Design
from gemmgen.lowering.tiling import MMA_ROWS, ceil_div
from gemmgen.model.table import Numbers, Table
from gemmgen.model.waves import oriented

MENU_SIZE = 12
# The token counts that a menu is chosen for. So is N, since many products are square.
_ROUND_COUNTS = (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
_OTHER_COUNTS = (8, 48, 96, 160, 192, 272, 384, 576, 768, 1088, 1536, 3072, 6272)
_DEEP_COUNTS = (32768, 131072, 1048576)  # for K alone, whose length decides how finely it is split
_GROUPED_COUNTS = (32768, 65536, 131072, 262144, 1048576)  # which many groups share
_TALL_SIDE, _TALL_COUNTS = 512, (65536, 524288)  # so narrow a layer may take every pixel of a batch
_ROUND_SHARE = 5.0  # callers pad to powers of two
_SHORTEST_SLICED = 512
_RUN = 250  # consecutive counts that are predicted together
_MOST_FORESEEN = 16384
_LEAST_GAIN = 0.02  # in summed regret, for which a further kernel is worth compiling


def _cover(times: Numbers) -> tuple[list[int], list[int]]:
    """Chooses a few rows, among which every column finds nearly its least time.

    It returns them, and all the rows that were chosen on the way.
    """
    regret = times / times.min(axis=0) - 1
    shares = np.where(np.arange(times.shape[1]) < len(_OTHER_COUNTS), 1, _ROUND_SHARE)
    # One large loss is worse than several small ones.
    cost = np.asfortranarray(shares * regret * (1 + 20 * regret))
    nothing = np.full(len(shares), np.inf)

    def best_beside(least: Numbers) -> tuple[int, float]:
        """`least` is each column's cost with the other rows."""
        totals = np.add.reduce(np.minimum(cost, least), axis=1)
        return (row := int(totals.argmin())), totals[row]

    first: list[int] = []
    least, total = nothing, np.inf
    while len(first) < MENU_SIZE and (found := best_beside(least))[1] < total - _LEAST_GAIN:
        row, total = found
        first.append(row)
        least = np.minimum(least, cost[row])
    # The first ones were compromises, which later ones may have made needless.
    chosen, earlier = [], nothing  # each is chosen anew, beside the least costs of those before and after it
    for later in (*np.minimum.accumulate(cost[first[:0:-1]])[::-1], nothing):
        chosen.append(best_beside(np.minimum(earlier, later))[0])
        earlier = np.minimum(earlier, cost[chosen[-1]])
    return chosen, first + chosen


def _predict(table: Table, workload: Posed, m: int | None, counts: Sequence[int]) -> Numbers:
    """The tokens are M, or else K if `m` is given."""
    row = np.array([counts], np.float64)
    return predict(table, workload, row) if m is None else predict(table, workload, np.full_like(row, m), row)


def _counts(workload: Posed, m: int | None) -> list[int]:
    tall = (
        _TALL_COUNTS
        if workload.region and workload.batch == 1 and min(workload.n, workload.k) <= _TALL_SIDE
        else ()
    )
    further = _GROUPED_COUNTS if workload.schedule.grouped else tall if m is None else _DEEP_COUNTS
    return [*_OTHER_COUNTS, *_ROUND_COUNTS, workload.n, *further]


def _is_plausible(table: Table, workload: Posed, m: int | None) -> Numbers:
    """Saves predicting tiles that are far larger than the matrix, and slices of a short K."""
    tiles = oriented(table, (table.rows, table.columns))
    clusters = oriented(table, (table.down, table.across))
    fits = (table.slices + table.is_streamed == 1) | (m is not None or workload.k >= _SHORTEST_SLICED)
    for size, tile, cluster in zip((m, workload.n), tiles, clusters, strict=True):
        if size:
            fits &= (tile < 2 * size + MMA_ROWS) & (tile * (cluster - 1) < size)
    return np.asarray(fits[:, 0])


def _menu(workload: Posed, m: int | None, tokens: int) -> dict[int, float]:
    """Chooses the few outlines that serve every token count, so that a changing one soon stops compiling.

    It chooses anew until lowering has confirmed every outline that the choice depended on. `tokens` plays no
    part in the choice. Each outline comes with its time for so many, so the first pick needs no prediction.
    """
    field, served = contenders(workload.schedule, workload.region), _counts(workload, m)
    counts = served if tokens in served else [*served, tokens]
    times, assumed = np.empty((len(field.outlines), len(counts))), np.zeros(len(field.outlines))

    def confirm(indices: Numbers) -> bool:
        field.lower(indices.tolist())
        return bool((field.is_sound & (field.stages == assumed))[indices].all())

    is_plausible = _is_plausible(field.bounds, workload, m) if workload.region else True
    while (usable := np.flatnonzero(field.is_sound & is_plausible)).size:
        if (stale := usable[field.stages[usable] != assumed[usable]]).size:
            table = field.table(stale)
            times[stale], assumed[stale] = _predict(table, workload, m, counts), table.stages[:, 0]
        # The fastest for each count sets its regrets, so it counts whether or not it is chosen.
        usable_times = times[usable, : len(served)]
        if confirm(usable[usable_times.argmin(axis=0)]):
            chosen, tried = (usable[rows] for rows in _cover(usable_times))
            if confirm(tried):
                return dict(zip(chosen.tolist(), times[chosen, counts.index(tokens)].tolist(), strict=True))
    return {}


class Menu:
    """Picks among a few outlines for any number of tokens, and keeps its picks."""

    def __init__(self, workload: Posed, m: int | None, tokens: int, times: dict[int, float]) -> None:
        """`times` gives each outline's time for `tokens`, which is the first count that was asked about."""
        self._workload, self._m, self._outlines = workload, m, list(times)
        self._first_tokens, self._first_pick = tokens, min(times, key=times.__getitem__)
        self._table = contenders(workload.schedule, workload.region).table(self._outlines)
        self._runs: dict[int, bytes] = {}

    def _places(self, counts: Sequence[int]) -> bytes:
        """Returns, for each count, the place in the menu of its fastest outline."""
        return bytes(_predict(self._table, self._workload, self._m, counts).argmin(axis=0).tolist())

    def _run(self, run: int) -> bytes:
        if run not in self._runs:  # a whole run costs only as much as a few counts
            self._runs[run] = self._places(range(run * _RUN + 1, (run + 1) * _RUN + 1))
        return self._runs[run]

    def pick(self, tokens: int) -> int:
        """Returns an index into the schedule's outlines."""
        if tokens == self._first_tokens:  # many weights see no other
            return self._first_pick
        run, place = divmod(tokens - 1, _RUN)
        return self._outlines[self._run(run)[place]]

    def foresee(self, tokens: int) -> None:
        """Makes now the picks that counts of up to twice as many tokens would have to wait for."""
        for run in range(ceil_div(min(2 * tokens, _MOST_FORESEEN), _RUN)):
            self._run(run)

    def neighbours(self, tokens: int) -> dict[int, float]:
        """Returns, for each outline, a count near `tokens` that picks it, and by what factor that differs."""
        around = (math.ceil(tokens * 2 ** (step / 32)) for step in range(-96, 97))
        factors = {x: max(x / tokens, tokens / x) for x in (*around, *_counts(self._workload, self._m))}
        counts = sorted(factors, key=factors.__getitem__, reverse=True)
        nearest = dict(zip(self._places(counts), counts, strict=True))
        return {count: factors[count] for count in nearest.values()}


def with_tokens(shape: tuple[int, int, int], axis: int, tokens: int) -> tuple[int, int, int]:
    m, n, k = shape
    return (m, n, tokens) if axis else (tokens, n, k)


@dataclass(frozen=True)
class _MenuKey:
    """Keys that differ only in their tokens are equal, so they find the same menu in the cache."""

    workload: Posed
    m: int | None
    tokens: int = dataclasses.field(compare=False)


@lru_cache(maxsize=1024)
def _kept_menu(key: _MenuKey) -> Menu | None:
    workload, m, tokens = key.workload, key.m, key.tokens
    times = _menu(workload, m, tokens) if len(outlines(workload.schedule)) > MENU_SIZE else {}
    return Menu(workload, m, tokens, times) if times else None


def menu_for(workload: Posed, m: int) -> Menu | None:
    """Returns the menu of all problems that differ from this one only in their tokens, if they have one."""
    if (axis := token_axis(workload.schedule)) is None:
        return None
    key = _MenuKey(replace(workload, k=1), m, workload.k) if axis else _MenuKey(workload, None, m)
    return _kept_menu(key)


def choose(workload: Posed, m: int) -> Design | None:
    """Returns the fastest design, or None if the rules allow no outline at all."""
    schedule, field = workload.schedule, contenders(workload.schedule, workload.region)
    if menu := menu_for(workload, m):
        tokens = workload.k if token_axis(schedule) else m
        return elaborate(schedule, field.outlines[menu.pick(tokens)])[0]
    fallback = None
    for outline, _ in field.in_order(workload, m):
        if design := sound_design(schedule, outline):
            return design
        fallback = fallback or sound_design(schedule, outline, may_spill=True)
    return fallback
