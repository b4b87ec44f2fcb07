"""`tune --suite` on the stand-in, and how its budget is divided."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import gemmgen
from gemmgen.completion import tunings
from gemmgen.completion.complete import complete
from gemmgen.language.reader import MAX_VARIANTS, read_schedule
from gemmgen.manifest.expressions import evaluate
from gemmgen.measure import trial
from gemmgen.measure.products import list_products
from gemmgen.measure.suites import Case
from gemmgen.recording.recorder import recorder_for
from gemmgen.resources import cache_dir
from gemmgen.runtime import driver
from gemmgen.targets import TARGETS
from gemmgen.tuning import results, space
from gemmgen.tuning.budget import LEAST_SECONDS, Budget
from gemmgen.tuning.search import kernel_key
from tests.compile import test_tune
from tests.compile.test_tune import GPU, pace, picked, untuned
from tests.fake_gpu.commands import invoke
from tests.fake_gpu.numpy_runner import needs_compiler

pytestmark = needs_compiler
races = test_tune.races
PART = TARGETS["sm_90a"].part


@pytest.fixture
def tune(fake, monkeypatch):
    monkeypatch.setattr(space, "MOST_CANDIDATES", 3)
    monkeypatch.setattr(space, "neighbours", lambda *_: ())

    def tune(suite, *arguments, status=0):
        if suite:
            Path("calls.csv").write_text(suite)
        return invoke("tune", "--debug", "--suite", "calls.csv", "-o", "tuned", *arguments, status=status)

    return tune


def kernel_at(schedule, **sizes):
    chosen = (each.schedule for each in schedule.variants if evaluate(each.condition, sizes))
    return kernel_key(next(chosen, schedule))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the recorded calls multiply unset memory
def test_a_recording_is_tuned_into_files_and_for_matmul(fake, tune, monkeypatch):
    monkeypatch.setenv("GEMMGEN_RECORD", path := str(Path("calls.csv").resolve()))
    for m, n, calls in ((16, 64, 90), (12, 64, 1), (16, 128, 1)):
        a, b, out = (gemmgen.DeviceArray.empty(shape, "bf16") for shape in ((m, 64), (n, 64), (m, n)))
        for _ in range(calls):
            gemmgen.matmul(a, b.T, out=out)
    recorder_for(path).write()
    recorded, usual = Path(path).read_text(), kernel_key(untuned())
    pace(fake, lambda x, m: 4 if kernel_key(x) == usual else 2)

    assert "serve 2 of 3 problems, which take 99%" in tune(None, "--seconds", "5")
    heavy, light = (Path(f"tuned/bf16_n{n}_k64.yaml") for n in (64, 128))
    assert "16x64x64: 2.00 us, 2.000x untuned" in heavy.read_text() and "Not tuned" in light.read_text()
    assert usual != kernel_key(picked(16)) == kernel_key(picked(12))
    for m in (1, 8, 12, 16, 512, 16384):
        assert kernel_at(complete(read_schedule(heavy)), m=m) == kernel_key(picked(m))
        assert kernel_at(read_schedule(light), m=m) == kernel_key(picked(m, 128))
    recorder_for(path).write()
    assert Path(path).read_text() == recorded and not list(cache_dir().glob("journals-*/*"))

    before = heavy.read_text()
    assert f"Kept {heavy}" in tune("m,n,k,count\n16,64,64,1\n16,128,64,999\n", "--seconds", "5")
    assert heavy.read_text() == before and light.read_text().startswith("# Tuned")


def test_each_kind_of_row_keeps_its_fields(tune):
    tune(
        "name,m,n,k,a,b,groups,fields\n"
        "gradient,64,64,32,col,row,,\n"
        "experts,32,64,64,row,col,2,gather: a\n"
        "shaped,8,64,64,row,col,,shape: 32x64x64\n"
        'chosen,8,64,64,row,col,,"variants: [{when: m < 9, stages: 2}]"\n',
        *("--set", "raster=4"),
    )
    files = {path.stem: complete(read_schedule(path)) for path in Path("tuned").iterdir()}
    assert {each.raster for each in files.values()} == {4} and len(files) == 4
    assert {each.when[0] for each in files["gradient"].variants} == {"k"}
    assert (files["experts"].gather, files["experts"].grouped) == ("a", True)
    assert (files["shaped"].shape, files["shaped"].variants) == ((32, 64, 64), ())
    assert [(each.when, each.schedule.stages) for each in files["chosen"].variants] == [("m < 9", 2)]
    saved = tunings.read_tunings(tunings.tunings_paths(GPU)[0])
    assert sorted((x.least_m, x.m, x.k, x.batch) for x in saved) == [
        *((32, 32, 64, 1), (32, 32, 64, 2), (64, 64, 32, 1))
    ]


def test_an_interrupted_run_repeats_no_race(tune, races, monkeypatch):
    suite, spy = "name,m,n,k,count\nfirst,16,64,64,2\nsecond,16,128,64,1\n", trial.measure

    def interrupt_the_second_final(problem, candidates, options):
        if options.cublas and problem.shape[1] == 128:
            raise KeyboardInterrupt
        return spy(problem, candidates, options)

    with monkeypatch.context() as patch:
        patch.setattr(trial, "measure", interrupt_the_second_final)
        assert "will resume" in tune(suite, status=130)
    races.clear()
    assert "Resuming second after" in tune(suite) and len(races) == 1
    assert len(tunings.read_tunings(tunings.tunings_paths(GPU)[0])) == 2


def test_a_product_that_fails_does_not_stop_the_others(tune):
    suite = "name,m,n,k,fields\nhuge,99999,99999,64,\nwrong,16,64,64,name: errs\nsound,16,64,64,\n"
    output = tune(suite, status=1)
    assert "GB of GPU memory" in output and "no kernel passed" in output
    assert {path.name: path.read_text()[:7] for path in Path("tuned").iterdir()} == {
        **{"huge.yaml": "# Not t", "sound.yaml": "# Tuned"}
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("mlp_up", "takes no schedule"),
        ("--m 16", "takes no schedule and no sizes"),
        ("-o calls.csv", "names a folder"),
        ("-o best.yaml", "names a folder"),
        ("-o calls.csv/below", "cannot be made"),
        ("-o .", "mine.yaml: tune did not write this"),
        ("--set tile=128x256x64 --set stages=50", "mine, the product of 16x64x64: stages"),
    ],
)
def test_bad_usage_is_refused_before_the_gpu_is_sought(tune, monkeypatch, arguments, cause):
    monkeypatch.setattr(driver, "device_count", None)
    Path("mine.yaml").write_text("dtype: bf16\n")
    assert cause in tune("name,m,n,k\nmine,16,64,64\n", *arguments.split(), status=2)


# The budget


def budget_for(counts, seconds):
    (product,) = list_products([Case(shape=(m, 4096, 4096), count=count) for m, count in counts.items()])
    return product, Budget([product], PART, seconds)


def outcome(span, spent, gain=9.0):
    final = SimpleNamespace(seconds=1.0, untuned_seconds=gain)
    return SimpleNamespace(winner=complete(span.schedule), spent=spent, final=final)


def spend(budget, share=1.0):
    """Each search takes that share of the time that it is given."""
    turns = []
    while turn := budget.take():
        span = budget.settle(turn[0], outcome(turn[0], share * turn[1]))
        turns.append((span.least, span.tokens, turn[1], span.cost))
    return turns


def test_time_goes_where_calls_times_time_is_greatest():
    counts = {1: 1000, 16: 3000, 8192: 50, 200: 1}
    turns = spend(budget_for(counts, 100)[1])
    assert [tokens for _, tokens, _, _ in turns] == [16, 8192, 1]
    rates = [seconds / cost for _, _, seconds, cost in turns]
    assert sum(turn[2] for turn in turns) == pytest.approx(100) and min(rates) == pytest.approx(max(rates))
    assert [turn[1] for turn in spend(budget_for(counts, 100)[1], share=0.5)] == [16, 8192, 1, 200]
    assert [turn[1:3] for turn in spend(budget_for(counts, 0.1)[1])] == [(16, 0.1)]


def test_rare_sizes_join_a_costly_one_above_them_and_costly_ones_stand_alone():
    turns = spend(budget_for({64: 1, 65: 1, 100: 900, 101: 1, 120: 1, 128: 1000}, 100)[1])
    assert [turn[:2] for turn in turns] == [(101, 128), (64, 100)]


def test_a_winner_does_not_serve_sizes_at_which_it_is_likely_to_lose():
    product, budget = budget_for({70: 1, 128: 1, 129: 1, 136: 10_000}, 100)
    span, _ = budget.take()
    assert (span.least, budget.settle(span, outcome(span, 1, gain=1.0)).least) == (70, 129)
    assert [(each.least, each.tokens) for each in budget.untuned(product)] == [(70, 128)]


def test_thousands_of_sizes_fit_one_file():
    product, budget = budget_for({m: 1 + m * 7919 % 13 for m in range(1, 3000)}, 86_400)
    tuned = {}
    while turn := budget.take():
        result = outcome(turn[0], LEAST_SECONDS)
        result.winner = replace(result.winner, raster=2 * len(tuned) + 2)
        tuned[budget.settle(turn[0], result)] = result
    merged = read_schedule(results.merge_product(product, tuned, budget.untuned(product), PART))
    assert len(tuned) < len(merged.variants) <= MAX_VARIANTS
    assert all(kernel_at(merged, m=x.least) == kernel_key(result.winner) for x, result in tuned.items())
