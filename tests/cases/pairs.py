"""For each family of MMA, plain, fused, reducing or indexed, legal schedules with every pair of values."""

import ast
import functools
import itertools
import math
import os
import random
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gemmgen.completion.complete import with_design
from gemmgen.dtypes import DTYPES
from gemmgen.language.epilogue import parse_epilogue
from gemmgen.language.numerics import complete_types
from gemmgen.language.schedule import Layout, Schedule, Types
from gemmgen.language.tree import Epilogue
from gemmgen.lowering.design import Design
from gemmgen.lowering.families import FAMILIES
from gemmgen.lowering.plan import derive
from gemmgen.lowering.rules import check_design, check_schedule
from gemmgen.resources import program_digest
from gemmgen.targets import TARGETS
from gemmgen.toolchain.cache import cached, key_of
from tests.cases.epilogues import FORMULAS, FUSED_FORMULAS, PLAIN_FORMULAS, REDUCING_FORMULAS

Choice = dict[str, Any]  # a value for each of its family's FIELDS
Pair = tuple[tuple[str, Any], tuple[str, Any]]

# A's type, B's, the sums', the precision, and the least K of a tile on tensor cores.
INPUTS = {
    "bf16": ("bf16", "bf16", "fp32", "full", 16),
    "fp16": ("fp16", "fp16", "fp32", "full", 16),
    "fp16_sums": ("fp16", "fp16", "fp16", "full", 16),
    "e4m3": ("e4m3", "e4m3", "fp32", "full", 32),
    "block_fp8": ("e4m3", "e4m3", "fp32", "full", 32),  # with block scales
    "mixed_fp8": ("e5m2", "e4m3", "fp32", "full", 32),
    "fast_fp8": ("e4m3", "e5m2", "fp32", "fast", 32),
    "int8": ("int8", "int8", "int32", "full", 32),
    "tf32": ("fp32", "fp32", "fp32", "tf32", 8),
    "split": ("fp32", "fp32", "fp32", "split", 16),
    "fp32": ("fp32", "fp32", "fp32", "full", 8),
    "fp64": ("fp64", "fp64", "fp64", "full", 16),
}

# With the K slices, and where they are summed.
_SCHEDULERS = (
    ("persistent", 1, None),
    ("data_parallel", 1, None),
    ("stream_k", 1, "workspace"),
    ("split_k", 3, "cluster"),
    ("split_k", 3, "workspace"),
)
_COMMON = {
    "band": (1, 2, 3, 8),  # raster, in clusters
    "max_sms": (None, 5),
    "swap_ab": (False, True),
    "batch_invariant": (False, True),
    "alignment": ("any", "16"),
    "a": ("row", "col"),
    "b": ("col", "row"),
    "out": ("row", "col"),
    "epilogue": tuple(PLAIN_FORMULAS),
    "output": ("bf16", "fp16", "fp32", "e4m3", "e5m2", "int8", "int32"),
    # The arrays take them in turn.
    "array_types": (
        ("bf16", "fp16"),
        ("fp16", "fp32"),
        ("fp32", "e5m2"),
        ("e4m3", "bf16"),
        ("int32", "int8"),
        ("int8", "int32"),
    ),
}
_SYNCHRONOUS = {
    **_COMMON,
    "steps": (2, 1, 3, 4),
    "stages": (2, 1, 3, 5),
    "warps": ((2, 2), (1, 1), (4, 2), (1, 3), (3, 4)),
    "cluster": ((1, 1), (2, 1), (2, 2)),
    "scheduler": _SCHEDULERS,
}
_HOPPER = (("sm_90a", "cooperative"), ("sm_90a", "none"))

# Sizes are the MMA's, so under swap_ab they run along N and M. `steps` counts the least K of a tile, and
# `chip` has the warp specialization too. The first value of each field is one that rules out little else.
FIELDS: dict[str, dict[str, tuple[Any, ...]]] = {
    "wgmma": {
        "input": tuple(name for name in INPUTS if name not in ("fp32", "fp64", "block_fp8")),
        "chip": (*_HOPPER, ("sm_90a", "pingpong")),
        "rows": (64, 16, 48, 80, 128, 192, 256, 384),
        "columns": (48, 8, 24, 64, 128, 136, 208, 256),
        "steps": (2, 1, 3, 4, 8, 16),
        "stages": (1, 2, 3, 4, 7),
        "warps": ((4, 1), (8, 1), (12, 1), (16, 1), (4, 2), (4, 3), (8, 2)),
        "cluster": ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 3), (2, 4)),
        "scheduler": (
            *_SCHEDULERS,
            ("balanced", 1, None),
            ("split_k", 2, "cluster"),
            ("split_k", 8, "cluster"),
            ("split_k", 9, "workspace"),
        ),
        **_COMMON,
    },
    "mma_sync": {
        "input": tuple(name for name in INPUTS if name not in ("fp32", "e4m3", "block_fp8")),
        "chip": (*_HOPPER, ("sm_80", "none"), ("sm_89", "none"), ("sm_120", "none")),
        "warp_tile": ((32, 32), (16, 16), (64, 32), (16, 48), (48, 80)),
        **_SYNCHRONOUS,
    },
    "simt": {
        "input": ("fp32", "fp64", "bf16", "fp16", "mixed_fp8", "int8"),
        "chip": (*_HOPPER, ("sm_86", "none"), ("sm_75", "none"), ("sm_61", "none")),
        "thread_tile": ((4, 4), (1, 1), (6, 4), (8, 16), (3, 2), (8, 8)),
        "lanes": ((8, 4), (4, 8), (16, 2), (1, 32)),
        **_SYNCHRONOUS,
    },
}


def _fused(mma: str, **fields: tuple[Any, ...]) -> dict[str, tuple[Any, ...]]:
    """Gates, several outputs, block scales and groups, beside fewer values of what they do not touch."""
    return FIELDS[mma] | {
        "epilogue": ("mixed", *FUSED_FORMULAS),
        "grouped": (False, True),
        "band": (1, 3),
        "max_sms": (None,),
        "batch_invariant": (False,),
        "output": ("bf16", "fp32", "e4m3"),
        "array_types": (("bf16", "fp32"), ("fp32", "int8"), ("e4m3", "fp16")),
        "stages": (2, 1, 3),
        "scheduler": _SCHEDULERS,
        **fields,
    }


FIELDS |= {
    "fused_wgmma": _fused(
        "wgmma",
        input=("bf16", "block_fp8", "e4m3", "int8", "tf32", "split"),
        rows=(128, 48, 64, 256),
        columns=(32, 16, 96, 128, 192, 256),
        steps=(2, 1, 4, 8),
        warps=((4, 1), (8, 1), (4, 2), (8, 2)),
        cluster=((1, 1), (2, 1), (1, 2), (2, 2), (4, 1)),
        scheduler=(*_SCHEDULERS, ("balanced", 1, None)),
    ),
    "fused_mma_sync": _fused(
        "mma_sync",
        input=("bf16", "block_fp8", "int8", "fp64"),
        chip=(*_HOPPER, ("sm_89", "none")),
        warp_tile=((32, 32), (16, 16), (64, 32), (32, 96)),
        steps=(2, 1, 4),
        warps=((2, 2), (1, 1), (4, 2), (1, 3)),
    ),
    "fused_simt": _fused(
        "simt",
        input=("fp32", "fp64", "bf16", "int8"),
        chip=(*_HOPPER, ("sm_75", "none")),
        thread_tile=((4, 4), (2, 2), (6, 4), (8, 16)),
        lanes=((8, 4), (4, 8), (1, 32)),
        steps=(2, 1, 3),
        warps=((2, 2), (1, 1), (4, 2), (1, 3)),
    ),
}


def _reducing(mma: str, **fields: tuple[Any, ...]) -> dict[str, tuple[Any, ...]]:
    """Reductions, beside few values of anything that does not change which warp holds which results."""
    return (
        FIELDS[f"fused_{mma}"]
        | {
            "epilogue": tuple(REDUCING_FORMULAS),
            "results": (None, "bf16", "int8"),  # the type of a formula's `typed` outputs
            "max_sms": (None, 5),
            "output": ("bf16", "fp32"),
            "array_types": (("bf16", "fp32"), ("int32", "int8")),
            "alignment": ("any",),
            "stages": (2,),
            "steps": (2,),
            "scheduler": (_SCHEDULERS[0], *_SCHEDULERS[2:4]),
            "cluster": ((1, 1), (2, 1)),
            **fields,
        }
    )


FIELDS |= {
    "reducing_wgmma": _reducing(
        "wgmma",
        input=("bf16", "block_fp8", "int8", "tf32"),
        rows=(128, 48, 64, 256),
        columns=(128, 24, 64, 96, 256),
        steps=(2, 4),
        batch_invariant=(False, True),
        alignment=("any", "16"),
        warps=((8, 1), (4, 1), (4, 2), (8, 2)),
        cluster=((1, 1), (2, 1), (1, 2), (2, 2)),
        scheduler=(*_SCHEDULERS, ("balanced", 1, None)),
    ),
    "reducing_mma_sync": _reducing(
        "mma_sync",
        input=("bf16", "int8", "fp64"),
        epilogue=("rows", "whole", "positions", "chained_blocks", "gated_blocks"),
        chip=(_HOPPER[0], ("sm_80", "none"), ("sm_120", "none")),
        warp_tile=((32, 64), (16, 16), (64, 48)),
        warps=((2, 2), (1, 1), (2, 4)),
    ),
    "reducing_simt": _reducing(
        "simt",
        input=("fp32", "fp64", "int8"),
        epilogue=("columns", "positions", "blocks_of_16", "blocks_of_128", "gated_extremes"),
        chip=(_HOPPER[0], ("sm_75", "none"), ("sm_61", "none")),
        thread_tile=((4, 8), (2, 2), (3, 4)),
        lanes=((8, 4), (4, 8), (2, 16)),
        warps=((2, 4), (1, 1), (3, 2)),
    ),
}


def _indexed(mma: str, **fields: tuple[Any, ...]) -> dict[str, tuple[Any, ...]]:
    """Gathers and groups along K, beside few values of anything that comes after the main loop."""
    kept = {
        name: values for name, values in FIELDS[f"fused_{mma}"].items() if name not in ("grouped", "a", "b")
    }
    return kept | {
        "indexing": tuple(_INDEXINGS),
        "index_dtype": ("int32", "int64"),
        "epilogue": ("mixed", "gated_outputs", "rows"),
        "output": ("fp32",),
        "array_types": (("fp32", "bf16"),),
        "band": (2,),
        "steps": (2, 3),
        "stages": (3, 1),
        "scheduler": _SCHEDULERS[:4],
        "cluster": ((1, 1), (2, 1)),
        **fields,
    }


# Each stands for the groups, the gathered matrix, and the layouts of A and B.
_INDEXINGS = {
    "k_groups": ("k", None, "col", "row"),
    "rows": (None, "a", "row", "col"),
    "columns": (None, "b", "col", "col"),
    "k_of_a": (None, "a", "col", "col"),
    "k_of_b": (None, "b", "row", "row"),
    "grouped_rows": (True, "a", "row", "row"),
    "grouped_k_of_a": ("k", "a", "col", "row"),
    "grouped_k_of_b": ("k", "b", "col", "row"),
    "repacked_k_groups": ("k", None, "row", "col"),
}
FIELDS |= {
    "indexed_wgmma": _indexed(
        "wgmma",
        input=("bf16", "block_fp8", "split"),
        rows=(128, 48, 256),
        columns=(32, 8, 96, 256),
        steps=(2, 3, 4),
        warps=((4, 1), (8, 1), (8, 2)),
        cluster=((1, 1), (2, 1), (1, 2)),
        scheduler=(*_SCHEDULERS[:4], ("balanced", 1, None)),
    ),
    "indexed_mma_sync": _indexed(
        "mma_sync",
        input=("bf16", "tf32", "int8", "fp64"),
        chip=(_HOPPER[0], ("sm_80", "none")),
        warp_tile=((32, 32), (16, 48)),
        warps=((2, 2), (1, 3)),
    ),
    "indexed_simt": _indexed(
        "simt",
        input=("fp32", "int8"),
        thread_tile=((4, 4), (6, 4)),
        lanes=((8, 4),),
        warps=((2, 2), (1, 3)),
    ),
}
_ENABLING = (
    "rows",
    "columns",
    "steps",
    "warps",
    "chip",
    "max_sms",
    "cluster",
    "lanes",
    "thread_tile",
    "warp_tile",
    "out",
    "swap_ab",
    "input",
    "array_types",
    "indexing",
)


@functools.cache
def _epilogue(name: str, grouped: bool) -> Epilogue:
    return parse_epilogue(FORMULAS[name].written(grouped))


def family_fields(family: str) -> Choice:
    return {"family": family, "mma": next(name for name in FAMILIES if family.endswith(name))}


@functools.cache
def _types(
    inputs: str, output: str, array_types: tuple[str, ...], formula: str, results: str | None
) -> Types:
    """Beside fp64 inputs there are only fp32 and fp64, which stand in for the other types."""
    a, b, acc = INPUTS[inputs][:3]
    stored = (output, *array_types)
    out, *types = [("fp32" if DTYPES[x].size == 4 else "fp64") for x in stored] if a == "fp64" else stored
    epilogue = _epilogue(formula, False)
    defaulted = {x.name for x in epilogue.outputs if x.extent.index}
    defaulted |= {x.name for x in epilogue.operands if x.is_index}
    arrays = dict(zip(sorted(set(epilogue.arrays) - defaulted), itertools.cycle(types)))
    if results:
        arrays |= dict.fromkeys(FORMULAS[formula].typed, "fp32" if a == "fp64" else results)
    return complete_types(Schedule(Types(a, b, acc, out, tuple(arrays.items())), epilogue=epilogue))


def _tile(choice: Choice) -> tuple[int, int, int]:
    a, *_, depth = INPUTS[choice["input"]]
    if choice["mma"] == "simt":
        depth = 16 if DTYPES[a].size == 1 else 8
    factors = [choice[name] for name in ("warps", "warp_tile", "lanes", "thread_tile") if name in choice]
    rows, columns = (
        (choice["rows"], choice["columns"])
        if "rows" in choice
        else map(math.prod, zip(*factors, strict=True))
    )
    return (*((columns, rows) if choice["swap_ab"] else (rows, columns)), depth * choice["steps"])


def _indexing(choice: Choice) -> tuple[Any, ...]:
    if "indexing" in choice:
        return _INDEXINGS[choice["indexing"]]
    return choice.get("grouped") or None, None, choice["a"], choice["b"]


def design_of(choice: Choice) -> Design:
    turn = -1 if choice["swap_ab"] else 1
    grouped, gather, *layouts = _indexing(choice)
    same = ("mma", "stages", "cluster", "swap_ab", "alignment", "max_sms", "batch_invariant")
    return Design(
        **{name: choice[name] for name in same},
        target=TARGETS[choice["chip"][0]],
        warp_specialization=choice["chip"][1],
        dtype=_types(*map(choice.get, ("input", "output", "array_types", "epilogue", "results"))),
        precision=INPUTS[choice["input"]][3],
        tile=_tile(choice),
        warps=choice["warps"][::turn],
        thread_tile=choice.get("thread_tile", ())[::turn] or None,
        layout=Layout(*layouts, choice["out"]),
        scheduler=choice["scheduler"][0],
        split_k=choice["scheduler"][1],
        raster=choice["band"] * choice["cluster"][choice["swap_ab"]],
        epilogue=_epilogue(choice["epilogue"], bool(grouped)),
        scaling="block" if choice["input"] == "block_fp8" else None,
        grouped=grouped,
        gather=gather,
        index_dtype=gather and choice["index_dtype"],
    )


def file_form(choice: Choice) -> dict[str, Any]:
    """The schedule as a user would write it."""
    design = design_of(choice)
    types, sizes = design.dtype, ("tile", "warps", "cluster", "thread_tile")
    plain = ("mma", "precision", "stages", "warp_specialization", "scheduler", "split_k", "raster", "swap_ab")
    optional = ("alignment", "max_sms", "batch_invariant", "scaling", "grouped", "gather", "index_dtype")
    return {
        "arch": design.target.arch,
        "dtype": {"a": types.a, "b": types.b, "acc": types.acc, "out": types.out, **dict(types.arrays)},
        "layout": asdict(design.layout),
        "epilogue": design.epilogue.text,
        **{name: list(size) for name in sizes if (size := getattr(design, name))},
        **{name: getattr(design, name) for name in plain},
        **{name: value for name in optional if (value := getattr(design, name))},
    }


def is_legal(choice: Choice) -> bool:
    design = design_of(choice)
    if design.family.obstacle(design.dtype, design.precision, design.target) or check_design(design):
        return False
    if design.cuts_rows and design.layout.out == "col":
        return False
    if "indexing" in choice and check_schedule(
        with_design(Schedule(design.dtype, arch=choice["chip"][0]), design)
    ):
        return False
    return derive(design).tiling.reduction == choice["scheduler"][2]


def pairs_of(choice: Choice) -> Iterator[Pair]:
    return itertools.combinations(((name, choice[name]) for name in FIELDS[choice["family"]]), 2)


def _plainest_with(family: str, pair: Pair) -> Choice | None:
    """A legal choice, if changing at most two further fields from their first values gives one."""
    fields = FIELDS[family]
    start = {name: values[0] for name, values in fields.items()} | dict(pair) | family_fields(family)
    free = [name for name in _ENABLING if name in fields and name not in dict(pair)]
    changes = [(name, value) for name in free for value in fields[name][1:]]
    tries = (start | dict(some) for count in range(3) for some in itertools.combinations(changes, count))
    return next(filter(is_legal, tries), None)


def _improve(choice: Choice, name: str, wanted: set[frozenset[Any]], chance: random.Random) -> Choice:
    """Gives one field the legal value that makes the most wanted pairs."""
    others = [item for item in choice.items() if item[0] != name]

    def gain(value: Any) -> float:
        return sum(frozenset(((name, value), other)) in wanted for other in others) + chance.random()

    options = (
        choice | {name: value} for value in sorted(FIELDS[choice["family"]][name], key=gain, reverse=True)
    )
    return next(option for option in options if option == choice or is_legal(option))


def _search(family: str) -> tuple[Choice, ...]:
    """Greedy: each choice starts from a pair that is still wanted, and takes in as many more as it can."""
    chance, fields = random.Random(0), FIELDS[family]
    every_pair = [
        ((first, x), (second, y))
        for first, second in itertools.combinations(fields, 2)
        for x, y in itertools.product(fields[first], fields[second])
    ]
    wanted, choices = set(map(frozenset, every_pair)), []
    for pair in every_pair:
        if frozenset(pair) in wanted and (choice := _plainest_with(family, pair)):
            free = [name for name in fields if name not in dict(pair)]
            for name in 2 * sorted(free, key=lambda _: chance.random()):
                choice = _improve(choice, name, wanted, chance)
            wanted -= set(map(frozenset, pairs_of(choice)))
            choices.append(choice)
    return tuple(choices)


def _cached_search(family: str) -> tuple[Choice, ...]:
    if "GEMMGEN_CACHE_DIR" not in os.environ:  # tests leave the user's own cache alone
        return _search(family)
    sources = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))]
    key = key_of("covering choices", family, program_digest(), *sources)
    return ast.literal_eval(cached(key, lambda: repr(_search(family)).encode()).decode())


@functools.cache
def covering_choices() -> dict[str, tuple[Choice, ...]]:
    """Returns each family's choices. The searches take 20 s, so pytest's workers start from opposite ends."""
    is_odd = int(os.environ.get("PYTEST_XDIST_WORKER", "0")[-1]) % 2
    found = {family: _cached_search(family) for family in (reversed(FIELDS) if is_odd else FIELDS)}
    return {family: found[family] for family in FIELDS}
