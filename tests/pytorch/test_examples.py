"""These tests run examples/torch/ on tiny models."""

import importlib
import re
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch

from gemmgen.runtime import dispatch

SIZES = {
    "gpt2": "n_layer=1 n_embd=32 n_head=2 vocab_size=47 bos_token_id=0 eos_token_id=0",
    "llama": "num_hidden_layers=2 hidden_size=32 intermediate_size=24 vocab_size=47 "
    "num_attention_heads=2 num_key_value_heads=1 head_dim=16",
}
OPTIONS = {
    "gpt2": "--batch 2 --length 12 --steps 2",
    "llama": "--batch 1 16 --context 7",
    "rms_norm": "--tokens 37 --width 264 --outputs 24",
    "fp8_mlp": "--tokens 37 --width 256 --inner 256",
}


def import_example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples/torch")
        return importlib.import_module(name)


def run_example(name, device, *more):
    if name in SIZES:
        pytest.importorskip("transformers")
    settings = [f"--set={setting}" for setting in SIZES.get(name, "").split()]
    arguments = [*settings, *OPTIONS[name].split(), "--rounds=1", "--repeats=1", f"--device={device}", *more]
    return import_example(name).main(arguments)


def test_gpt2(device, backend, capsys):
    status, printed = run_example("gpt2", device, f"--backend={backend}"), capsys.readouterr().out
    assert (status, printed.count("  ok\n")) == (0, 10), printed
    assert "gemmgen runs 5 of 5" in printed and "to torch.compile" in printed


def test_llama(device, backend, capsys):
    status, printed = run_example("llama", device, f"--backend={backend}"), capsys.readouterr().out
    assert (status, printed.count("  ok\n")) == (0, 6), printed
    assert "gemmgen runs 14 of 14" in printed and "Batch 16, a step" in printed


@pytest.mark.parametrize("command", ["gpt2 --compile=none --steps=1", "llama --compile=none --batch=1"])
def test_examples_notice_a_wrong_product(device, command, monkeypatch, capsys):
    run, (name, *more) = dispatch.run, command.split()

    def spoiled(source, a, *rest):
        return run(source, 1.1 * a, *rest)

    monkeypatch.setattr("gemmgen.torch.warm.launch_again", lambda *_: None)
    monkeypatch.setattr(dispatch, "run", spoiled)
    assert run_example(name, device, *more) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "checks"), [("rms_norm", 2), ("fp8_mlp", 3)])
def test_fused_layers(device, name, checks, capsys):
    status, printed = run_example(name, device), capsys.readouterr().out
    assert (status, printed.count("  ok\n")) == (0, checks), printed
    assert re.search(r"^  fused +[\d.]+ +[\d.]+$", printed, re.M), printed


@pytest.mark.parametrize(("name", "output"), [("rms_norm", "rstd"), ("fp8_mlp", "scale")])
def test_fused_layers_notice_a_wrong_reduction(device, name, output, monkeypatch, capsys):
    run = dispatch.run

    def spoiled(*arguments):
        results = run(*arguments)
        if isinstance(results, tuple):
            getattr(results, output).mul_(1.1)
        return results

    monkeypatch.setattr(dispatch, "run", spoiled)
    assert run_example(name, device) == 1
    assert "WRONG" in capsys.readouterr().out


def test_a_block_of_zeros_among_others_stays_zero_in_fp8(device):
    example = import_example("fp8_mlp")
    x, gate_up = torch.ones(3, 128, device=device), torch.ones(512, 128, device=device)
    gate_up[256:384] = 0  # the first half of up
    weights = (example.quantize(each, 128) for each in (gate_up, torch.ones(128, 256, device=device)))
    activation, result = example.fused(example.quantize(x), *weights)
    assert activation.codes.float().tolist() == [[0] * 128 + [448] * 128] * 3
    assert activation.scales.tolist() == [pytest.approx([1e-10 / 448, 128**2 / 448], rel=1e-5, abs=0)] * 3
    assert result.tolist() == [[128**3] * 128] * 3


@pytest.mark.parametrize("option", ["--width=200", "--inner=64", "--tokens=1"])
def test_the_fp8_example_refuses_sizes_that_it_cannot_quantize_or_check(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_example("fp8_mlp", "cpu", option)
    assert option.partition("=")[0] in capsys.readouterr().err
