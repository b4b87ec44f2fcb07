"""How long training waits for gemmgen when the number of tokens varies, starting from an empty cache.

Run it from the repository's root as `python -m benchmarks.stalls`. It needs PyTorch with CUDA and
transformers. With `GEMMGEN_COMPILE_WORKERS=0` it shows what the waits are without the workers.
"""

import gc
import itertools
import os
import random
import statistics
import tempfile
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import gemmgen
import gemmgen.torch
from gemmgen.toolchain import background

STEPS, BATCH, LENGTHS = 100, 8, (64, 1024)
NEW_COUNTS = 300


def print_steps() -> None:
    """Run the same lengths twice. What a step takes longer the first time is what it waited."""
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(use_cache=False)).bfloat16().train()
    lengths = random.Random(0).choices(range(*LENGTHS), k=STEPS)

    collections: list[float] = []  # when each collection of garbage began and ended
    collecting: list[float] = []  # for each step, how long they took
    gc.callbacks.append(lambda phase, _: collections.append(time.perf_counter()))

    def step(length: int) -> float:
        ids = torch.randint(model.config.vocab_size, (BATCH, length), device="cuda")
        start = time.perf_counter()
        collections.clear()
        model(input_ids=ids, labels=ids).loss.backward()
        torch.cuda.synchronize()
        collecting.append(sum(collections[1::2]) - sum(collections[::2]))
        return time.perf_counter() - start

    # PyTorch's attention and allocator have stalls of their own on a new length.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        step(LENGTHS[1])
        gemmgen.torch.patch(model)
        cold, warm = list(map(step, lengths)), list(map(step, lengths))
    waits = [first - second for first, second in zip(cold, warm, strict=True)]
    print(f"GPT-2, {STEPS} steps with {background.worker_count()} workers: {sum(cold):.1f} s", end="")
    print(f", and {sum(warm):.1f} s again. The median step waited {statistics.median(waits) * 1e3:.1f} ms")
    for number, wait in enumerate(waits, 1):
        if wait > 0.05:
            print(f"  step {number} waited {wait:.2f} s; collecting garbage took {collecting[number]:.2f} s")
    gc.callbacks.pop()


def print_new_counts() -> None:
    x, rows, weight = (
        torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
        for shape in ((8192, 768), (8192, 2304), (2304, 768))
    )
    counts = iter(random.Random(1).sample(range(2, 8192), 4 * NEW_COUNTS))

    def print_times(axis: str, when: str) -> None:
        times = []
        for tokens in itertools.islice(counts, NEW_COUNTS):
            a, b = (x[:tokens], weight.T) if axis == "M" else (rows[:tokens].T, x[:tokens])
            torch.cuda.synchronize()
            start = time.perf_counter()
            gemmgen.matmul(a, b)
            times.append((time.perf_counter() - start) * 1e3)
        deciles = statistics.quantiles(times, n=10)
        print(f"A new {axis} {when}: median {deciles[4]:.2f} ms, 90th percentile {deciles[8]:.2f} ms")

    for axis in "MK":
        print_times(axis, "while the menu compiles")
        while not background.is_idle():
            time.sleep(0.05)
        print_times(axis, "afterwards")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["GEMMGEN_CACHE_DIR"] = folder
        print_steps()
        print_new_counts()
