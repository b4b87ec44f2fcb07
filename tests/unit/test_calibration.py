"""Calibration files, and the fit that makes them."""

import json
import random
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest

from gemmgen.completion import search
from gemmgen.language.reader import read_schedule
from gemmgen.model.calibration import (
    SHIPPED,
    Calibration,
    calibration_for,
    calibration_path,
    read_calibration,
    write_calibration,
)
from gemmgen.model.weights import Weights
from gemmgen.targets import TARGETS
from gemmgen.tuning.fit import Race, fit, score

HOPPER = TARGETS["sm_90a"]
GPU = replace(HOPPER.part, name="Some GPU", is_present=True)
FORMAT_1 = Path(__file__).with_name("calibration_format_1.json")  # as users have it: never rewrite it
SHIPPED_WEIGHTS = read_calibration(SHIPPED, Weights()).weights


@pytest.fixture
def path(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMGEN_DATA_DIR", str(tmp_path))
    calibration_for.cache_clear()
    (tmp_path / "calibration").mkdir()
    yield calibration_path(GPU.name)
    calibration_for.cache_clear()


def content(**changes):
    return json.dumps({"format": 1, "gpu": GPU.name, "weights": {}} | changes)


def test_the_shipped_file_has_every_weight():
    assert set(json.loads(SHIPPED.read_text())["weights"]) == set(Weights._fields)


def test_a_saved_file_serves_that_gpu_alone(path):
    assert calibration_for(GPU, HOPPER).gpu is None
    write_calibration(saved := Calibration(Weights(launch=4321), GPU.name, 0.07), path)
    assert calibration_for(GPU, HOPPER) == replace(saved, path=path)
    for gpu in (HOPPER.part, replace(GPU, name="NVIDIA H100 PCIe")):
        other = calibration_for(gpu, HOPPER)
        assert other.weights == SHIPPED_WEIGHTS and other.gpu and not other.path


def test_format_1_still_reads():
    calibration = read_calibration(FORMAT_1, Weights())
    assert (calibration.gpu, calibration.median_error, calibration.weights.launch) == ("Some GPU", 0.05, 777)


def test_unknown_and_missing_weights(path):
    path.write_text(content(weights={"launch": 5, "of_a_later_version": "any"}))
    assert calibration_for(GPU, HOPPER).weights == SHIPPED_WEIGHTS._replace(launch=5)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (content(format=2), r"json has format 2, and this gemmgen reads 1;"),
        *((text, "no calibration file") for text in ("", "[]", "[" * 9999, content(weights=3))),
        *((content(weights={"tile": x}), "no calibration file") for x in ("x", None, 10**400)),
        *((content(weights={"tile": x}), "tile must be above 0") for x in (0, -1, 1e300, float("nan"))),
        (content(median_error=float("nan")), "median_error must be"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_file_is_passed_over(path, text, words):
    path.write_text(text)
    with pytest.warns(UserWarning, match=words):
        assert calibration_for(GPU, HOPPER) == Calibration(SHIPPED_WEIGHTS, None)


def test_the_fit_recovers_the_weights_that_made_the_times(path):
    prior = Weights()
    changed = {"launch": 2, "wgmma": 1.5, "memory_read": 1.4, "latency": 0.7}
    truth = prior._replace(**{name: getattr(prior, name) * factor for name, factor in changed.items()})
    write_calibration(Calibration(truth, GPU.name), path)
    draw, base, races = random.Random(0), read_schedule({"dtype": "bf16"}), []
    for _ in range(32):
        shape = tuple(2 ** draw.randint(least, 13) for least in (3, 8, 8))
        picks = islice(search.ranked(replace(base, shape=shape), gpu=GPU, wide=False), 0, 30, 5)
        races.append(Race({each: search.predicted_seconds(each, gpu=GPU) for each, _ in picks}, 1, GPU))
    fitted = fit(races[8:], prior)
    assert score(races[:8], prior).median_error > 0.1
    assert score(races[:8], fitted).median_error < 0.02
    assert score(races[:8], fitted).mean_pick > 0.98
    assert fitted.memory_read == pytest.approx(truth.memory_read, rel=0.15)
