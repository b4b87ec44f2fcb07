"""Products with quantized weights, beside bf16 cuBLAS, PyTorch's int4 kernel and, if installed, Humming.

Run it from the repository's root as `python -m benchmarks.weights`. It needs a Hopper GPU and PyTorch. A
ratio is the time of `x @ w.T` in bf16 over the contender's. It exits with 1 if a result is wrong, unless
it is a peer's, which only gets a note.
"""

import contextlib
import copy
import dataclasses
import itertools
import math
import statistics
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click
import torch
import yaml

import gemmgen
from benchmarks.fused import difference
from benchmarks.loss import Step, race, release
from benchmarks.reductions import normal
from benchmarks.weight_peers import Peer, installed_peers
from gemmgen.api.selection import complete_for
from gemmgen.completion.search import predicted_seconds
from gemmgen.language.reader import read_schedule
from gemmgen.measure.compilers import Compilers, build_call
from gemmgen.quantized.formats import FORMATS
from gemmgen.quantized.packed import unpack
from gemmgen.runtime import driver

LAYERS = ("6144x4096", "4096x4096", "28672x4096", "4096x14336")  # N by K, of Llama 3 8B
TOKENS = (1, 16, 64, 128, 512, 4096)
ROTATION_BYTES = 1e9  # of packed weights
MOST_DIFFERENCE = 0.006  # from the product with the dequantized weight in fp32
CUBLAS, CHOSEN = "bf16 cuBLAS", "as chosen"

Fields = Mapping[str, Any]


def sweep(m: int) -> Iterator[Fields]:
    """Yields the schedules that are worth racing for so many tokens, whatever the model predicts."""
    tokens = min(max(m, 8), 256)

    def fields(rows: int, depth: int, slices: int | str, **more: Any) -> Fields:
        scheduler = slices if isinstance(slices, str) else "split_k" if slices > 1 else "persistent"
        split = {"split_k": slices} if scheduler == "split_k" else {}
        return {"tile": [tokens, rows, depth], "cluster": [1, 1], "scheduler": scheduler, **split, **more}

    if m <= 32:
        for rows, slices in ((64, 1), (64, 2), (64, 4), (96, 2), (128, 1), (128, 2), (128, 3), (128, 4)):
            yield fields(rows, 256, slices)
        yield from (fields(64, 256, slices, stages=3) for slices in (1, 2, 4))
        yield from (fields(128, 256, slices, stages=8) for slices in (1, 4))
        yield from (fields(128, 128, slices, stages=5) for slices in (1, 4, 8))
        yield from (fields(rows, 256, "stream_k") for rows in (64, 128))
        yield from (fields(rows, 256, slices) for rows, slices in ((112, 1), (192, 4), (224, 1), (256, 8)))
        yield from (fields(224, 256, 1, warps=[1, 16], **more) for more in ({}, {"stages": 3}))
        yield from (fields(rows, 128, 2, mma="mma_sync", tile=[max(m, 16), rows, 128]) for rows in (64, 128))
    elif m <= 128:
        for rows in (64, 128):
            yield from (fields(rows, 128, slices) for slices in (1, 2, 3, 4))
            yield fields(rows, 128, "stream_k")
        yield from (fields(rows, 128, slices) for rows, slices in ((96, 2), (192, 4), (224, 1), (256, 1)))
        yield from (
            fields(224, 128, 1, warps=[1, 16]),
            fields(128, 64, 1, stages=5),
            fields(128, 64, 4, stages=5),
        )
        yield from (fields(128, 128, slices, tile=[m // 2, 128, 128]) for slices in (1, 2))
        yield from (fields(64, 128, 2, cluster=[1, 2]), fields(128, 128, 2, cluster=[1, 2]))
    else:
        tiles = (
            [256, 128, 64],
            [176, 256, 64],
            [160, 192, 64],
            [128, 192, 128],
            [128, 256, 64],
            [128, 128, 128],
        )
        for tile, across in itertools.product(tiles, (1, 2)):
            yield fields(0, 0, "persistent", tile=tile, cluster=[1, across])
        yield from (fields(128, 64, "balanced", cluster=[1, across]) for across in (1, 2))
        yield from (fields(128, 64, 2), fields(128, 64, "stream_k"), fields(128, 64, 1, raster=8))
        yield fields(0, 0, 1, tile=[192, 128, 128])
        yield fields(0, 0, 1, tile=[256, 64, 64], warp_specialization="pingpong", cluster=[1, 2])


def describe(schedule: gemmgen.Schedule) -> str:
    sizes = (f"{name} {'x'.join(map(str, getattr(schedule, name)))}" for name in ("tile", "warps", "cluster"))
    scheduler = f"split_k {schedule.split_k}" if schedule.scheduler == "split_k" else schedule.scheduler
    others = (
        f"stages {schedule.stages}, raster {schedule.raster}, {schedule.mma}, {schedule.warp_specialization}"
    )
    return f"{', '.join(sizes)}, {scheduler}, {others}"


def list_schedules(
    base: Fields, shape: tuple[int, int, int], tries: Sequence[Fields]
) -> list[gemmgen.Schedule]:
    """Returns the schedule that `matmul` chooses, and then each distinct try that is legal."""
    found = [complete_for(read_schedule({**base, "shape": shape}))]
    for fields in tries:
        with contextlib.suppress(gemmgen.ScheduleError):
            found.append(complete_for(read_schedule({**base, "shape": shape, **fields})))
    return list(dict.fromkeys(found))


@contextlib.contextmanager
def excusing(peer: Peer) -> Iterator[None]:
    """Reports a peer's exception, so that the others still race."""
    try:
        yield
    except Exception:
        print(f"{peer.label} is left out, since it failed:\n{traceback.format_exc()}")


def make_sets(n: int, k: int, format: str, options: Fields) -> list[dict[str, Any]]:
    weight = gemmgen.quantize(normal(n, k, scale=k**-0.5), format, **options)
    dense, plain, peers = weight.dequantize("bf16"), unpack(weight.data, weight.form), {}
    for peer in installed_peers():
        if peer.takes(plain):
            with excusing(peer):
                peers[peer] = peer.convert(plain)
    return [
        {
            "packed": dataclasses.replace(weight, data=weight.data.clone()).T,
            "dense": dense.clone().T,
            "peers": {peer: copy.deepcopy(own) for peer, own in peers.items()},
        }
        for _ in range(math.ceil(ROTATION_BYTES / weight.nbytes))
    ]


def race_row(
    m: int, sets: Sequence[dict[str, Any]], kernels: Mapping[gemmgen.Schedule, gemmgen.Kernel], seconds: float
) -> dict[str, float] | None:
    """Prints a problem's contenders, the fastest first. Returns their ratios, or None if ours is wrong."""
    weight, gpu = sets[0]["packed"], driver.device_info(0)
    k, n = weight.shape
    x, out = normal(m, k), normal(m, n)
    contenders: dict[str, Step] = {CUBLAS: lambda dense, **_: torch.mm(x, dense, out=out)}
    rivals: dict[str, Step] = {}
    for peer, own in sets[0]["peers"].items():
        if m <= peer.most_tokens:
            with excusing(peer):
                peer.multiply(x, own, out)  # which may compile
                rivals[peer.label] = lambda peers, peer=peer, **_: peer.multiply(x, peers[peer], out)
    contenders |= rivals
    notes = {}
    for index, (schedule, kernel) in enumerate(kernels.items()):
        label = describe(schedule) if index else CHOSEN
        contenders[label] = lambda packed, kernel=kernel, **_: kernel(x, packed, out=out)
        predicted = f"predicted {predicted_seconds(schedule, gpu=gpu) * 1e6:.1f} us"
        notes[label] = "; ".join(
            ["", *[describe(schedule)] * (not index), predicted, *kernel.artifact.warnings]
        )
    expected, is_right = x.float() @ weight.dequantize(), True
    for label, call in contenders.items():
        out.fill_(math.nan)
        if not (error := difference(call(**sets[0]), expected)) <= MOST_DIFFERENCE:
            notes[label] = f"{notes.get(label, '')}; WRONG by {error:.1e}"
            is_right &= label in rivals
    times = race(contenders, sets, seconds)
    print(f"{m}x{n}x{k}")
    for label in sorted(times, key=times.__getitem__):
        speed = f"{times[label] * 1e6:7.2f} us {times[CUBLAS] / times[label]:5.2f}"
        print(f"  {speed}  {label}{notes.get(label, '')}")
    ratios = {label: times[CUBLAS] / times[label] for label in (CHOSEN, *rivals)}
    best = min(time for label, time in times.items() if label not in (CUBLAS, *rivals))
    return ratios | {"the best schedule": times[CUBLAS] / best} if is_right else None


@click.command(help=__doc__)
@click.option("--tokens", type=click.IntRange(1), multiple=True, default=TOKENS, help="A number of tokens.")
@click.option("--layer", "layers", multiple=True, default=LAYERS, metavar="NxK", help="A weight's size.")
@click.option("--format", type=click.Choice(list(FORMATS)), default="int4", show_default=True)
@click.option("--group-size", type=int)
@click.option("--zero-points", is_flag=True)
@click.option("--sweep", "sweeps", is_flag=True, help="Race some twenty further schedules on each problem.")
@click.option("--try", "texts", multiple=True, metavar="'KEY: VALUE, ...'", help="Race these fields too.")
@click.option(
    "--seconds", type=click.FloatRange(0), default=0.03, show_default=True, help="Of each contender."
)
def main(
    tokens: Sequence[int],
    layers: Sequence[str],
    format: str,
    sweeps: bool,
    texts: Sequence[str],
    seconds: float,
    **options: Any,
) -> None:
    print(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}; {format} with {options}")
    print(f"Peers installed: {', '.join(peer.label for peer in installed_peers())}")
    base, tries = (
        {"dtype": {"a": "bf16", "b": format}, **options},
        [yaml.safe_load(f"{{{x}}}") for x in texts],
    )
    sizes = [(int(n), int(k)) for n, k in (layer.split("x") for layer in layers)]
    schedules = {
        (m, n, k): list_schedules(base, (m, n, k), [*tries, *(sweep(m) if sweeps else ())])
        for (n, k), m in itertools.product(sizes, tokens)
    }
    with Compilers() as compilers:
        built = compilers.run({build_call(each) for row in schedules.values() for each in row})
    for failure in (each for each in built.values() if isinstance(each, Exception)):
        raise failure
    table: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    is_right = True
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        for n, k in sizes:
            sets = make_sets(n, k, format, options)
            for m in tokens:
                kernels = {each: gemmgen.Kernel(built[build_call(each)]) for each in schedules[m, n, k]}
                ratios = race_row(m, sets, kernels, seconds)
                is_right &= ratios is not None
                for label, ratio in (ratios or {}).items():
                    table[label][m].append(ratio)
                sys.stdout.flush()
            del sets
            release()
    print("Geometric means, and the worst ratios")
    for label, by_tokens in table.items():
        cells = (f"M = {m}: {statistics.geometric_mean(x):.2f} ({min(x):.2f})" for m, x in by_tokens.items())
        print(f"  {label}: {'; '.join(cells)}")
    sys.exit(0 if is_right else 1)


if __name__ == "__main__":
    main()
