"""The verifier on gates, several outputs, block scales and groups. These also run on the stand-in."""

import numpy as np
import pytest

from gemmgen.measure.inputs import INPUTS, POSITIVE, inputs_for
from gemmgen.runtime.device_array import DeviceArray
from tests.fake_gpu.checking import check_of, failure_of, problem_of, to_host, verifier_for

PADDED, INTEGERS, REALS = INPUTS
SCALED = {"dtype": "e4m3", "scaling": "block"}
# Each epilogue compiles the comparison anew, so the tests share these.
GATED = "silu(gate + bias[gate]) * (up + bias[up]) + v[n] * c[m, n]"
TWO = {"epilogue": "pre: acc + bias[n]; out: gelu(pre)", "dtype": {"a": "bf16", "b": "bf16", "pre": "fp32"}}
EVERYTHING = {
    "epilogue": "pre: gate * r[group, m] + bias[group, gate]; out: silu(pre) * (up + bias[group, up])",
    "dtype": {"a": "e4m3", "b": "e4m3", "pre": "e4m3"},
    "scaling": "block",
    "grouped": True,
}
ALONG_K = {"grouped": "k", "layout": "col,row"}
INDEXED = [
    ((70, 40, 50), 4, {"grouped": True, "gather": "a", "index_dtype": "int64"}),
    ((20, 134, 150), 5, {"grouped": "k", "layout": "col,row,col", "gather": "b"}),
    ((20, 33, 40), 2, {"gather": "b"}),
]
on_integers_and_reals = pytest.mark.parametrize("inputs", [PADDED, REALS], ids=lambda inputs: inputs.name)


@pytest.mark.parametrize(
    ("shape", "batch", "fields"),
    [
        ((33, 134, 70), 1, {"epilogue": GATED}),
        ((20, 2, 9), 2, {"epilogue": GATED, "layout": "col,row,col"}),
        ((33, 70, 70), 2, {**TWO, "layout": "row,row,col"}),
        ((70, 200, 300), 1, SCALED),
        ((1, 1, 1), 1, SCALED),
        ((9, 260, 129), 2, {**SCALED, "layout": "col,row,col"}),
        ((5, 512, 140), 2, {**SCALED, "epilogue": GATED, "layout": "row,col,col"}),
        ((150, 40, 50), 8, {"grouped": True}),
        ((3, 40, 50), 9, {"grouped": True, "layout": "col,row"}),
        ((1, 8, 8), 1, {"grouped": True}),
        ((40, 256, 140), 4, EVERYTHING),
        ((20, 34, 3), 9, {**ALONG_K, "gather": "a", "epilogue": GATED}),
        ((20, 34, 90), 3, {**ALONG_K, "epilogue": "out: acc + c[group, m, n]; total[m]: sum(out)"}),
        *INDEXED,
    ],
)
def test_right_fused_kernels_pass(shape, batch, fields):
    problem = problem_of(shape, batch, **fields)
    for inputs in inputs_for(problem):
        assert not failure_of(problem, inputs), inputs.name


def test_the_reference_of_everything_at_once_agrees_with_numpy():
    m, n, k = 30, 512, 150
    with verifier_for(problem_of((m, n, k), 3, **EVERYTHING)) as (verifier, _):
        call = to_host(verifier.prepare(REALS).arguments(0))
        a_scales, b_scales = (each.astype(np.float64) for each in call["block_scales"])
        a = call["a"].astype(np.float64) * a_scales.repeat(128, 1)[:, :k]
        b = call["b"].astype(np.float64) * b_scales.repeat(128, 1).repeat(128, 2)[:, :k]
        exact = np.concatenate([x @ y for x, y in zip(np.split(a, call["offsets"][:-1]), b, strict=True)])
        sums = DeviceArray(verifier.sums, (2, m, n // 2), "fp64", device=0).numpy()
        np.testing.assert_allclose(np.concatenate(sums, 1), exact, rtol=0, atol=1e-12)


@on_integers_and_reals
def test_a_group_along_k_that_takes_its_neighbours_line_is_caught(inputs):
    def move_one_end(call):
        call["offsets"][1] += 1

    failure = failure_of(problem_of((20, 30, 200), 4, **ALONG_K), inputs, change_call=move_one_end)
    assert "within group 1.." in failure


def test_a_gather_that_reads_a_missing_line_is_caught():
    def fill_missing_lines(call):
        is_missing = ~call["a"].any(1)
        assert 0 < is_missing.sum() < 20
        call["a"][is_missing] = 1

    problem = problem_of((100, 30, 64), gather="a")
    assert "elements are wrong" in failure_of(problem, PADDED, change_call=fill_missing_lines)


def test_the_passes_vary_the_scales_and_the_groups():
    problem = problem_of((400, 256, 300), 8, **SCALED, grouped=True)
    with verifier_for(problem) as (verifier, _):
        for inputs in inputs_for(problem):
            arguments = verifier.prepare(inputs).arguments(0)
            sizes = np.diff(arguments["offsets"].numpy(), prepend=0)
            assert (sizes.sum(), (sizes == 0).sum()) == ((350, 4) if inputs.integers else (400, 0))
            assert sizes.max() > 1.3 * sizes[sizes > 0].min()
            for scales, shape in zip(arguments["block_scales"], ((400, 3), (8, 3, 2)), strict=True):
                assert scales.shape == shape and scales.strides[-1 if inputs.padded else -2] == 1
                values = set(scales.numpy().flat)
                assert values == {0.5, 1, 2} if inputs.integers else len(values) > 0.9 * np.prod(shape)


@on_integers_and_reals
def test_swapped_halves_are_caught(inputs):
    problem = problem_of((20, 64, 64), epilogue=GATED)

    def swap_weights(call):
        call["b"] = np.roll(call["b"], 32, -1)

    def swap_biases(call):
        call["operands"]["bias"] = np.roll(call["operands"]["bias"], 32)

    for fault in (swap_weights, swap_biases):
        assert "of 640 elements are wrong" in failure_of(problem, inputs, change_call=fault)


@on_integers_and_reals
@pytest.mark.parametrize("output", ["pre", "out"])
def test_a_fault_in_one_output_is_caught_and_named(inputs, output):
    problem = problem_of((20, 30, 64), **TWO)

    def nudge(result):
        result[11, 17] += 1e-3 if output == "pre" else 1  # which only an fp32 output's own bound tells

    failure = failure_of(problem, inputs, change_result=nudge, output=output)
    assert failure.startswith(f"in {output}, 1 of 600 elements are wrong, within row 11..11, column 17..17")
    assert failure.count("elements are wrong") == 1
    assert "(30 never written)" in failure_of(problem, inputs, skipped=np.s_[3, :], output=output)


def test_the_errors_of_several_outputs_are_those_of_the_worst():
    check = check_of(problem_of((20, 30, 64), **TWO), REALS)
    assert 2**-12 < check.relative_error < 2**-8 and 0 < check.worst_error <= check.worst_bound


@pytest.mark.parametrize("inputs", [*INPUTS, POSITIVE], ids=lambda inputs: inputs.name)
def test_one_wrong_block_scale_is_caught_where_it_applies(inputs):
    problem = problem_of((8, 140, 1100), **SCALED)

    def scale(factor, place):
        def change(call):
            call["block_scales"][factor][place] *= 1.25

        return change

    assert "within row 5..5," in failure_of(problem, inputs, change_call=scale(0, (5, 3)))
    assert "row 0..7, column 128..139;" in failure_of(problem, inputs, change_call=scale(1, (8, 1)))


@on_integers_and_reals
def test_another_groups_arrays_are_caught(inputs):
    problem = problem_of((24, 256, 64), 4, **EVERYTHING)
    with verifier_for(problem) as (verifier, _):
        start, end = verifier.prepare(inputs).arguments(0)["offsets"].numpy()[:2]

    for pick in (
        lambda call: call["b"],
        lambda call: call["block_scales"][1],
        lambda call: call["operands"]["bias"],
    ):

        def take_the_next(call, pick=pick):
            pick(call)[1] = pick(call)[2]

        assert f"within row {start}..{end - 1}," in failure_of(problem, inputs, change_call=take_the_next)


def test_a_row_past_the_last_offset_is_to_be_left_alone():
    problem = problem_of((40, 24, 32), 3, grouped=True)

    def move_the_end(rows):
        def change(call):
            call["offsets"][-1] += rows

        return change

    failure = failure_of(problem, PADDED, change_call=move_the_end(2))
    assert (
        failure == "stray writes outside the output: 48, the first past the last offset, at row 35, column 0"
    )
    failure = failure_of(problem, PADDED, change_call=move_the_end(-1))
    assert failure.startswith("24 of 840 elements are wrong (24 never written), within row 34..34,")
