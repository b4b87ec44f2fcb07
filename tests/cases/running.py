"""Runs a case through the public interface, on whichever device the driver module leads to."""

import functools
import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gemmgen import DeviceArray, Kernel, load, take
from gemmgen.manifest.format import COUNTER_BYTES, OUTPUT_KINDS, SCALE_BLOCK, OperandEntry
from gemmgen.runtime import driver
from gemmgen.runtime.context import on_device
from tests.cases.arrays import READ_ONLY_FORMS, GuardedArray, output
from tests.cases.epilogues import BY_CANONICAL_TEXT
from tests.cases.folding import Folder
from tests.cases.problems import CaseProblem, problems

ALPHA = 0.5
_WORKSPACE_GUARD = 4096
_FEWEST_GROUPS = 4
_PRODUCT = re.compile(r"_kernel(_0)?$")


def room_of(kernel: Kernel) -> int:
    """How many of the base kernel's clusters run at once."""
    launches = kernel.artifact.manifest.variants[-1].launches
    (launch,) = (each for each in launches if _PRODUCT.search(each.symbol))
    with on_device() as context:
        function = context.function(kernel.artifact.cubins[launch.module], launch.symbol, launch.shared_bytes)
        room = context.resident_clusters(function, launch.block, launch.cluster, launch.shared_bytes)
    return min(room, (kernel.schedule.max_sms or 1 << 30) // math.prod(launch.cluster))


def dirty_workspace(size: int) -> DeviceArray:
    workspace = DeviceArray.empty(size, np.uint8)
    with on_device():
        driver.memset(workspace.address, 0xFF, size)
    return workspace


def launch(kernel: Kernel, a: Any, b: Any, out: DeviceArray | None = None, **operands: Any) -> None:
    """With a dirty workspace of exactly the size asked for, whose counters must be left clear."""
    size = kernel.workspace_size(a, b, out=out, **operands)
    if not size:
        kernel(a, b, out=out, **operands)
        return
    memory = dirty_workspace(size + _WORKSPACE_GUARD)
    kernel(a, b, out=out, workspace=memory[:size], **operands)
    assert not memory[:COUNTER_BYTES].numpy().any(), "the workspace's counters were not left clear"
    assert (memory[size:].numpy() == 0xFF).all(), "memory past the workspace was written"


def logsumexp_slack(exact: np.ndarray, is_fp64: bool) -> np.ndarray:
    """Allows for a few roundings of the result, and for a few hundred of the sum under its logarithm."""
    return (2.0**-53 if is_fp64 else 2.0**-24) * (400 + 4 * np.nan_to_num(abs(exact), posinf=0))


def _blocks(size: int) -> int:
    return -(-size // SCALE_BLOCK)


class _Case:
    def __init__(
        self, kernel: Kernel, problem: CaseProblem, seed: int, offsets: Sequence[int] | None
    ) -> None:
        self.kernel, self.manifest = kernel, kernel.artifact.manifest
        self.chance = np.random.default_rng(seed)
        self.forms: dict[str, str] = {}
        self.cut = kernel.schedule.cut
        if self.manifest.gated and self.manifest.block_scaled:
            problem = replace(problem, n=_blocks(problem.n) * SCALE_BLOCK)
        if self.manifest.gated and kernel.schedule.alignment == "16" and self.manifest.b.layout == "row":
            problem = replace(problem, n=problem.n + -problem.n % 16)  # up must be aligned too
        if self.manifest.gather:
            shared = [name for name in problem.shared if name not in ("a", "b")]
            problem = replace(problem, shared=(*shared, self.manifest.gather))
        if self.cut == "k":
            groups = max(problem.batch or 0, _FEWEST_GROUPS)
            depth = problem.k * max(2, groups // 2)
            problem = replace(problem, k=depth, batch=groups, shared=("a", "b"))
            self.offsets = self.routing(depth, groups) if offsets is None else np.array(offsets)
        elif self.cut:
            rows, groups = problem.m * (problem.batch or 1), max(problem.batch or 0, _FEWEST_GROUPS)
            if any(each.kind == "matrix" and each.batched for each in self.manifest.operands):
                groups = _FEWEST_GROUPS  # each has an array as large as the whole output
            problem = replace(problem, m=rows, batch=groups, shared=("a", "out"))
            self.offsets = self.routing(rows, groups) if offsets is None else np.array(offsets)
        self.problem = problem

    def routing(self, rows: int, groups: int) -> np.ndarray:
        """Groups of any length, of which one is empty. Some rows may be left over."""
        ends = self.chance.integers(rows + 1, size=groups - 1)
        ends[0] = rows if self.chance.random() < 0.7 else ends[0]
        return np.sort([*ends, self.chance.choice(ends)])

    def form(self, name: str, is_matrix: bool = True) -> str:
        form = str(self.chance.choice(self.problem.forms))
        promised = is_matrix and self.kernel.schedule.alignment == "16"
        self.forms[name] = (
            "padded" if promised or (name in self.manifest.outputs and form in READ_ONLY_FORMS) else form
        )
        return self.forms[name]

    def batch(self, name: str) -> tuple[int, ...]:
        return () if self.problem.batch is None or name in self.problem.shared else (self.problem.batch,)

    def matrix(self, name: str, shape: tuple[int, ...], dtype: str, layout: str) -> GuardedArray:
        return GuardedArray(shape, dtype, layout, self.form(name)).fill_integers(self.chance)

    def operand(self, operand: OperandEntry) -> tuple[GuardedArray, np.ndarray]:
        """And its values, in a shape that broadcasts to the result's."""
        m, n = self.problem.m, self.problem.n
        batch = self.batch(operand.name) if operand.batched else ()
        if operand.kind == "matrix":
            array = self.matrix(operand.name, (*batch, m, n), operand.dtype, self.manifest.out.layout)
            return array, array.values()
        shape = {"single": (1, 1), "row": (m, 1), "column": (1, n), "halves": (1, 2 * n)}[operand.kind]
        form = self.form(operand.name, is_matrix=False)
        array = GuardedArray((*batch, math.prod(shape)), operand.dtype, form=form).fill_integers(self.chance)
        return array, array.values().reshape(*batch, *shape)

    def scales(self, name: str, shape: tuple[int, ...]) -> GuardedArray:
        layout, form = str(self.chance.choice(["row", "col"])), self.form(name, is_matrix=False)
        array = GuardedArray(shape, self.manifest.scale_dtypes[name == "b_scales"], layout, form)
        if array.storage.dtype.name == "float8_e8m0fnu":
            return array.fill(2.0 ** self.chance.integers(-1, 2, shape))
        return array.fill_integers(self.chance)

    def factor(self, name: str, rows: int, columns: int) -> tuple[Any, np.ndarray]:
        """And its values. A gathered one has repeated lines, and a few that its source lacks."""
        stored = getattr(self.manifest, name)
        if name != self.manifest.gather:
            array = self.matrix(name, (*self.batch(name), rows, columns), stored.dtype, stored.layout)
            return array.upload(), array.values()
        count, length = (rows, columns) if stored.layout == "row" else (columns, rows)
        lines, dtype = int(self.chance.integers(1, 2 * count + 2)), self.manifest.index_dtype
        source = self.matrix(name, (lines, length), stored.dtype, "row")
        bounds = np.iinfo(dtype)
        wrong = [-1, lines, bounds.min, bounds.max, *([2**32, -(2**32)] if dtype == "int64" else [])]
        is_wrong = self.chance.random(count) < 0.1
        right = self.chance.integers(lines, size=count)
        index = GuardedArray((count,), dtype, form=self.vector_form())
        index.fill(np.where(is_wrong, self.chance.choice(wrong, count), right))
        taken, values = take(source.upload(), index.upload()), source.values()[right] * ~is_wrong[:, None]
        return (taken, values) if stored.layout == "row" else (taken.T, values.T)

    def vector_form(self) -> str:
        return str(self.chance.choice(["dense", "stepped", "backwards"]))

    def factors(self) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
        """The arguments that make the product, and the values of its factors once they are scaled."""
        manifest, m, k = self.manifest, self.problem.m, self.problem.k
        n = self.problem.n * (1 + manifest.gated)
        (a, left), (b, right) = self.factor("a", m, k), self.factor("b", k, n)
        given = {"a": a, "b": b}
        if manifest.block_scaled:
            of_a = self.scales("a_scales", (*self.batch("a"), m, _blocks(k)))
            of_b = self.scales("b_scales", (*self.batch("b"), _blocks(k), _blocks(n)))
            given["block_scales"] = of_a.upload(), of_b.upload()
            left *= of_a.values().repeat(SCALE_BLOCK, -1)[..., :k]
            right *= of_b.values().repeat(SCALE_BLOCK, -1).repeat(SCALE_BLOCK, -2)[..., :k, :n]
        if manifest.grouped:
            offsets = GuardedArray(self.offsets.shape, "int32", form=self.vector_form())
            given["offsets"] = offsets.fill(self.offsets).upload()
        return given, left, right

    def output(self, name: str) -> GuardedArray:
        m, n, layout = self.problem.m, self.problem.n, self.manifest.out.layout
        entry = next((each for each in self.manifest.operands if each.name == name), None)
        if entry is None or entry.kind == "output":
            dtype = (entry or self.manifest.out).dtype
            return output((*self.batch("out"), m, n), dtype, layout, self.form(name))
        extent = OUTPUT_KINDS[entry.kind]
        shapes = {"row": (m,), "column": (n,), "single": (1,), "block": (m, -(-n // (extent.block or 1)))}
        batch = self.batch("out" if extent.kind in ("row", "block") else name)
        return output((*batch, *shapes[extent.kind]), entry.dtype, form=self.form(name, is_matrix=False))

    def results(self, acc: np.ndarray, values: dict[str, Any], first_row: int = 0) -> dict[str, Any]:
        halved = [operand.name for operand in self.manifest.operands if operand.kind == "halves"]
        values = values | {name: np.split(values[name], 2, -1) for name in halved}
        sums = np.split(acc, 2, -1) if self.manifest.gated else [acc]
        if self.kernel.schedule.epilogue.reductions:
            m, n = map(np.arange, sums[0].shape[-2:])
            bound = 2**31 - 1 if self.manifest.a.dtype == "int8" else np.inf
            sums.insert(0, Folder(first_row + m[:, None], n, bound))
        found = BY_CANONICAL_TEXT[self.kernel.schedule.epilogue.text].compute(*sums, **values)
        return found if isinstance(found, dict) else {"out": found}

    def spans(self, size: int) -> list[slice]:
        """An offset counts as no less than the one before it, and no more than the size that it cuts."""
        ends = np.maximum.accumulate(np.clip(self.offsets, 0, size))
        return list(map(slice, [0, *ends], ends))

    def grouped_results(
        self, left: np.ndarray, right: np.ndarray, values: dict[str, Any], outputs: dict[str, GuardedArray]
    ) -> dict[str, Any]:
        results = {name: array.host.astype(np.float64) for name, array in outputs.items()}
        of_groups = {x.name for x in self.manifest.operands if x.kind in ("column_output", "single_output")}
        for group, rows in enumerate(self.spans(len(left))):
            own = {}
            for operand in (each for each in self.manifest.operands if each.name in values):
                value = values[operand.name][group] if operand.batched else values[operand.name]
                own[operand.name] = value[rows] if operand.kind in ("row", "matrix") else value
            for name, result in self.results(left[rows] @ right[group], own, rows.start).items():
                target = results[name][group if name in of_groups else rows]
                target[...] = result.reshape(target.shape)
        return results

    def may_replace_out(self, operand: OperandEntry) -> bool:
        return not self.cut or operand.batched == (self.cut == "k")

    def run(self) -> None:
        problem, manifest = self.problem, self.manifest
        formula = BY_CANONICAL_TEXT[self.kernel.schedule.epilogue.text]
        given, left, right = self.factors()
        outputs = {name: self.output(name) for name in manifest.outputs}

        values: dict[str, Any] = {}
        for operand in (each for each in manifest.operands if each.kind not in OUTPUT_KINDS):
            name, fits = operand.name, "out" in outputs and operand.dtype == manifest.out.dtype
            if operand.kind == "scalar":
                values[name] = given[name] = {"alpha": ALPHA, "beta": problem.beta}[name]
            elif name == "c" and problem.in_place and fits and self.may_replace_out(operand):
                values[name] = outputs["out"].fill_integers(self.chance).values()
            else:
                array, values[name] = self.operand(operand)
                unread = name == formula.under_beta and not problem.beta
                given[name] = (array.fill(np.nan) if unread else array).upload()
        given |= {name: array.upload() for name, array in outputs.items()}
        launch(self.kernel, **(dict.fromkeys(values, given.get("out")) | given))
        if self.cut == "k":
            results = self.results(np.stack([left[:, k] @ right[k] for k in self.spans(len(right))]), values)
        elif self.cut:
            results = self.grouped_results(left, right, values, outputs)
        else:
            results = self.results(left @ right, values)
        for name, array in outputs.items():
            exact = results[name].reshape(array.host.shape)
            slack = logsumexp_slack(exact, manifest.a.dtype == "fp64") if name in formula.inexact else None
            try:
                array.check(exact, slack)
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None


def seed_of(*names: str) -> int:
    return zlib.crc32(" ".join(names).encode()) >> 1


def run_problem(
    kernel: Kernel, problem: CaseProblem, seed: int = 0, offsets: Sequence[int] | None = None
) -> None:
    """Raises AssertionError unless the result is exact and nothing else was written."""
    case = _Case(kernel, problem, seed, offsets)
    try:
        case.run()
    except AssertionError as error:
        raise AssertionError(f"{error}\n  in {case.problem}\n  with {case.forms}") from None


def run_case(kernel: Kernel, schedule_name: str, problem_name: str) -> None:
    problem = problems(kernel.schedule, room_of(kernel))[problem_name]
    run_problem(kernel, problem, seed_of(schedule_name, problem_name))


_load = functools.cache(load)


def check_folder(folder: str, problem_name: str | None) -> None:
    """Runs a case on a built folder. With no problem, only loads it onto the device."""
    kernel = _load(folder)
    if problem_name is None:
        room_of(kernel)
    else:
        run_case(kernel, kernel.schedule.name, problem_name)
