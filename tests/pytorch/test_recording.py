"""`GEMMGEN_RECORD` sees gemmgen.torch's products. A warm call does not read it, so these sizes are new."""

import pytest

pytest.importorskip("torch")

import torch

from gemmgen.torch import experts, linear_cross_entropy, patch


def counts(recording):
    return {case.shape: case.count for case in recording.cases()}


def test_a_patched_layer_counts_each_pass_of_each_step(device, recording):
    patch(model := torch.nn.Sequential(torch.nn.Linear(136, 88, bias=False)).to(device, torch.bfloat16))
    x = torch.randn(56, 136, device=device, dtype=torch.bfloat16, requires_grad=True)
    for _ in range(3):
        model(x).backward(x.new_ones(56, 88))
    assert counts(recording) == {(56, 88, 136): 3, (56, 136, 88): 3, (88, 136, 56): 3}


def test_the_loss_records_its_reductions(device, recording):
    x, weight = (torch.randn(rows, 136, device=device, dtype=torch.bfloat16) for rows in (56, 88))
    for _ in range(2):
        linear_cross_entropy(x, weight, torch.zeros(56, dtype=torch.long, device=device))
    assert counts(recording) == {(56, 88, 136): 2}
    assert "logsumexp" in recording.path.read_text()


def test_experts_record_their_grouped_products(device, recording):
    x, gate_up, down = (
        torch.randn(shape, device=device, dtype=torch.bfloat16)
        for shape in ((12, 136), (4, 176, 136), (4, 136, 88))
    )
    scores, index = torch.randn(12, 4, device=device).topk(2)
    for _ in range(2):
        experts(x, gate_up, down, index, scores.softmax(1).bfloat16())
    assert counts(recording) == {(24, 176, 136): 2, (24, 136, 88): 2}
    assert [(case.groups, case.fields.get("gather")) for case in recording.cases()] == [(4, "a"), (4, None)]
