"""Every shipped schedule builds cleanly, and some have their source committed in generated/.

After a deliberate change to that source: GEMMGEN_UPDATE_GOLDEN=1 pytest tests/compile/test_shipped.py
"""

import os
from pathlib import Path

import pytest

from gemmgen.completion.complete import complete
from gemmgen.language.reader import read_schedule
from gemmgen.lowering.plan import lower
from gemmgen.toolchain.backends import BACKENDS
from gemmgen.toolchain.build import build
from tests.cases.building import buildable_shipped

GENERATED = Path(__file__).resolve().parents[2] / "generated"


@pytest.mark.parametrize("name", buildable_shipped())
def test_no_spills_or_notes(name):
    artifact = build(read_schedule(name))
    assert artifact.warnings == ()
    launched = {launch.symbol for variant in artifact.manifest.variants for launch in variant.launches}
    launched |= {each.symbol for each in [artifact.manifest.packer] if each}
    assert {report.symbol for report in artifact.reports} == launched


@pytest.mark.parametrize("name", ["decode", "gemm_bf16", "mlp_up", "residual", "cute_mlp_up"])
def test_golden_source(name):
    (plan,) = lower(complete(read_schedule(name)))
    for file, text in BACKENDS[plan.design.backend].render_source(plan).files.items():
        golden = GENERATED / name / file
        if os.environ.get("GEMMGEN_UPDATE_GOLDEN") == "1":
            golden.parent.mkdir(parents=True, exist_ok=True)
            golden.write_text(text)
        assert text == golden.read_text(), "if the change is meant, run again with GEMMGEN_UPDATE_GOLDEN=1"


def test_spelling_does_not_change_the_artifact():
    plain = {"dtype": "bf16", "tile": [128, 128, 64], "epilogue": "relu(acc + bias[n])"}
    other = {"Epilogue": "relu( (acc)+bias[n] )", "tile-shape": "128x128x64", "dtype": "torch.bfloat16"}
    first, second = build(read_schedule(plain)), build(read_schedule(other))
    assert (first.sources, first.manifest) == (second.sources, second.manifest)
