"""The verifier's kernels through g++, judging generated kernels that run on the emulator."""

import os
from dataclasses import replace

import pytest

from gemmgen.measure import kernels, trial
from gemmgen.measure.problem import Candidate, Options
from tests.cases import weights
from tests.cases.building import compile_for_hopper
from tests.cases.given import scaled
from tests.emulated.device import Emulator, emulate
from tests.fake_gpu.checking import problem_of
from tests.fake_gpu.numpy_runner import needs_compiler, support_work
from tests.gpu.test_verifier_fused import EVERYTHING, INDEXED
from tests.gpu.test_verifier_reductions import REDUCING

pytestmark = needs_compiler


class EmulatorWithVerifier(Emulator):
    """The emulator's global memory is the host's, so the verifier's kernels can read it as it is."""

    def load(self, cubin):
        return cubin if isinstance(cubin, str) else super().load(cubin)

    def kernel(self, module, symbol, shared_bytes):
        return (module, symbol) if isinstance(module, str) else super().kernel(module, symbol, shared_bytes)

    def work(self, kernel, geometry, parameters, sizes=None):
        if sizes:
            return support_work(*kernel, geometry, parameters, sizes)
        return super().work(kernel, geometry, parameters)


@pytest.fixture
def emulator(monkeypatch):
    monkeypatch.setattr(kernels, "_compile", lambda source, arch: source)
    with emulate(EmulatorWithVerifier()):
        yield


def test_grouped_matmul_passes_with_every_feature_at_once(emulator):
    problem = problem_of((150, 256, 272), 4, **EVERYTHING)
    (row,) = trial.measure(problem, [Candidate("matmul")], Options(timed=False))
    assert (row.status, len(row.checks)) == ("ok", 4), row.message


@pytest.mark.parametrize("types", [("bf16", "e8m0"), ("e8m0", "fp16")])
def test_block_scales_of_other_types_pass(emulator, types):
    problem = problem_of((75, 136, 272), **scaled(*types))
    (row,) = trial.measure(problem, [Candidate("matmul")], Options(timed=False))
    assert (row.status, len(row.checks)) == ("ok", 4), row.message
    assert (row.schedule["dtype"]["a.scales"], row.schedule["dtype"]["b.scales"]) == types


@pytest.mark.parametrize(("shape", "batch", "fields"), [*REDUCING, *INDEXED])
def test_generated_reductions_gathers_and_groups_pass(emulator, shape, batch, fields):
    (row,) = trial.measure(problem_of(shape, batch, **fields), [Candidate("matmul")], Options(timed=False))
    assert row.status == "ok", row.message


@pytest.mark.parametrize(
    "name", weights.SCHEDULES if os.environ.get("GEMMGEN_ALL_CASES") else ["int4 wide", "nvfp4 gated"]
)
def test_quantized_weights_pass(emulator, name):
    schedule = weights.SCHEDULES[name]
    candidate = Candidate(name, compile_for_hopper(schedule).artifact)
    problem = problem_of(
        (5, 96 if "epilogue" in schedule else 50, 200), 2 if "gather" not in schedule else 1, **schedule
    )
    (row,) = trial.measure(problem, [candidate], Options(timed=False))
    assert row.status == "ok" and len(row.checks) >= 3, row.message


def test_a_kernel_that_misreads_a_weight_fails(emulator):
    kernel = compile_for_hopper(schedule := weights.SCHEDULES["int4 wide"]).artifact
    source = kernel.cubins[0].replace(b"(zeros[slot % IN_PLACE], half)", b"(zeros[slot % IN_PLACE], 0)")
    candidate = Candidate("faulty", replace(kernel, cubins=(source,)))
    (row,) = trial.measure(problem_of((5, 50, 200), **schedule), [candidate], Options(timed=False))
    assert row.status == "wrong"
