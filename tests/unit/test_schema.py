"""The JSON Schema is current, and agrees with the reader.

After a change to the field table: GEMMGEN_UPDATE_GOLDEN=1 pytest tests/unit/test_schema.py
"""

import json
import os
import re

import pytest
import yaml
from jsonschema import Draft7Validator
from jsonschema.validators import validator_for

from gemmgen.completion.complete import complete
from gemmgen.errors import ScheduleError
from gemmgen.language.fields import FIELDS, SPELLINGS
from gemmgen.language.reader import read_schedule, shipped_schedules
from gemmgen.language.schema import schema_text
from gemmgen.language.values import TRUTHS, TYPE_NAMES, TYPE_PREFIXES, Choice
from gemmgen.language.writer import to_mapping
from gemmgen.resources import SCHEDULES
from tests.docs.pages import each_snippet, whole_schedule

SCHEMA = json.loads(schema_text())
VALIDATOR = Draft7Validator(SCHEMA)


@pytest.fixture
def verdicts(tmp_path):
    """Whether the reader takes some lines of a file, and whether the schema does."""

    def judge(lines):
        path = tmp_path / "s.yaml"
        text = lines if re.search("(?<!index.)d.?type:", lines, re.IGNORECASE) else f"{lines}\ndtype: bf16"
        path.write_text(text, encoding="utf-8")
        valid = VALIDATOR.is_valid(yaml.safe_load(text))
        try:
            read_schedule(path)
        except ScheduleError:
            return False, valid
        return True, valid

    return judge


def test_the_committed_file_is_current():
    path = SCHEDULES / "schedule.schema.json"
    if os.environ.get("GEMMGEN_UPDATE_GOLDEN") == "1":
        path.write_text(schema_text())
    assert schema_text() == path.read_text(), "if the change is meant, run again with GEMMGEN_UPDATE_GOLDEN=1"


def test_it_is_a_schema_that_needs_no_other_file():
    assert validator_for(SCHEMA, default=None) is Draft7Validator
    Draft7Validator.check_schema(SCHEMA)
    references = set(re.findall(r'"\$ref": "(.*)"', schema_text()))
    assert references == {f"#/definitions/{name}" for name in SCHEMA["definitions"]}


def test_every_field_is_offered_with_one_line():
    assert list(SCHEMA["properties"]) == list(FIELDS)
    for name in FIELDS:
        assert re.fullmatch(r".{15,100}\.", SCHEMA["definitions"][name]["description"]), name


@pytest.mark.parametrize("name", shipped_schedules())
def test_shipped_schedules(name):
    VALIDATOR.validate(yaml.safe_load(shipped_schedules()[name].read_text("utf-8")))


@each_snippet("yaml")
def test_schedules_in_the_manual(snippet):
    VALIDATOR.validate(yaml.safe_load(whole_schedule(snippet)))


def test_what_gemmgen_writes():
    variants = [{"when": "m <= 64", "tile": "64x64x64", "alignment": 16}]
    VALIDATOR.validate(to_mapping(complete(read_schedule("mlp_up", {"variants": variants, "cluster": None}))))


def test_several_outputs():
    VALIDATOR.validate({"dtype": "bf16", "epilogue": {"pre": "acc + bias[n]", "out": "gelu(pre)"}})


def test_every_word_of_the_tables(verdicts):
    choices = {name: field.form for name, field in FIELDS.items() if isinstance(field.form, Choice)}
    choices |= {"dtype": TYPE_NAMES, "layout": FIELDS["layout"].form.form}
    lines = [f"{name}: {word}" for name, form in choices.items() for word in (*form.words, *form.spellings)]
    lines += [f"{name}: null" for name in SPELLINGS if name != "dtype"]
    lines += [f"swap_ab: {quote}{word}{quote}" for word in TRUTHS for quote in ("", "'")]
    lines += [line.upper().replace("_", "-") for line in lines]
    lines += [f"dtype: {prefix}float16" for prefix in TYPE_PREFIXES]
    assert [line for line in lines if verdicts(line) != (True, True)] == []


@pytest.mark.parametrize(
    "lines",
    [
        "tile: 128x256x64",
        "tile: 128 \u00d7 256 \u00d7 64",
        "tile: (128, 256, 64)",
        "tile: 128 256 64",
        "tile: [128X256X64]",
        "tile: {K: 64, m: 128, n: 256}",
        "Tile-Shape: ['128', 256, 64]",
        "cluster_shape: [2, 1, 1]",
        "cluster: 2x1x1",
        *(f"load_bytes: {text}" for text in ("4", "'8'", "[2, 16]", "4x16", "{a: 8, b: 4}")),
        "cluster: {m: 1, n: 2, k: 1}",
        "shape: ['4_096', 1.0, 8]",
        "numStages: '010'",
        "name: Mlp-Up",
        "arch: SM90A",
        "alignment: '16'",
        "warp-specialization: Ping-Pong",
        "layout: {A: Column-Major, out: null}",
        "layout: col, row",
        "layout: [row, col, col]",
        "dtype: TF32",
        "dtype: {a: tf32, b: tf32, out: null}",
        "dtype: {A: fp8, B: e5m2, acc: float, Out: half, bias: bf16}\nepilogue: bias_relu",
        "format: 1",
        "variants: [{When: m <= 64, num_stages: 2, cluster: null}]",
        "variants: [&small {when: m <= 8, stages: 2}, {<<: *small, when: m <= 64}]",
    ],
)
def test_spellings_are_not_flagged(verdicts, lines):
    assert verdicts(lines) == (True, True)


@pytest.mark.parametrize(
    "lines",
    [
        "# dtype: bf16\nstages: 4",
        "dtype: null",
        "dtype: bf17",
        "dtype: [bf16, bf16]",
        "dtype: {a: bf16}",
        "dtype: {a: fp32, b: fp32, out: tf32}",
        "dtype: {a: bf16, b: bf16, bias: real}\nepilogue: bias",
        "stagse: 4",
        *(f"stages: {text}" for text in ("0", "'0'", "-4", "4.5", "2000", "true", "four", "[4]")),
        "num_stages: 0",
        *(f"tile: {text}" for text in ("128", "[128]", "[128, 256]", "128x256", "0x64x64", "8x8x8x8")),
        "tile: [128, 256, 64, 1]",
        "tile: [128, 256, 8192]",
        "tile: {m: 128, n: 256}",
        "tile: {m:128, n:256, k:64}",
        "cluster: [2, 1, 2]",
        "cluster: 2x1x2",
        "scheduler: persistant",
        "arch: sm_35",
        "swap_ab: maybe",
        "swap_ab: 2",
        "alignment: 8",
        *(f"load_bytes: {text}" for text in ("3", "32", "true", "[4]", "[4, 4, 4]", "[4, 32]")),
        "scaling: true",
        *(f"layout: {text}" for text in ("TN", "{c: row}", "{a: n}", "[row]", "row, row, row, row")),
        *(f"name: {text}" for text in ("../up", "2x", "x" * 65)),
        *(f"epilogue: {text}" for text in ("''", "[relu]", "{out: [relu]}", "{}")),
        "format: 2",
        "variants: {when: m < 4}",
        "variants: [small]",
        "variants: [{stages: 2}]",
        "variants: [{when: m < 4, stages: x}]",
        "variants: [{when: m < 4, epilogue: relu}]",
        pytest.param("variants: [" + "{when: m < 4}," * 65 + "]", id="many variants"),
    ],
)
def test_mistakes_are_flagged(verdicts, lines):
    assert verdicts(lines) == (False, False)
