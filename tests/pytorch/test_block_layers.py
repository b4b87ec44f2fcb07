"""Layers with block-scaled FP8 weights, whose activations are quantized for each call."""

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

from gemmgen.quantized.layer import QuantizedLayer
from gemmgen.quantized.weight import plain_weight
from gemmgen.runtime.taken import Taken
from gemmgen.torch.quantized.blocks import quantize_rows
from gemmgen.torch.quantized.decoding import decode
from gemmgen.torch.quantized.forms import form_text, packed
from gemmgen.torch.quantized.modules import QuantizedLinear
from tests.pytorch.test_backend import slow_on_a_cpu
from tests.pytorch.test_quantized_layers import assert_near


def spread(scales, shape, rows=128):
    return scales.repeat_interleave(rows, -2).repeat_interleave(128, -1)[..., : shape[-2], : shape[-1]]


def in_blocks(weight):
    """Return the codes, the scales and the fp32 values. Each block has a scale that is plainly its own."""
    shape = *weight.shape[:-2], -(-weight.shape[-2] // 128), -(-weight.shape[-1] // 128)
    scales = (1 + 3 * torch.rand(shape)) * weight.abs().max().float() / 448
    codes = (weight / spread(scales, weight.shape)).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread(scales, weight.shape)


def block_weight(device, *shape):
    codes, scales, values = (each.to(device) for each in in_blocks(torch.randn(shape) / 16))
    of_rows = scales.repeat_interleave(128, -2)[..., : shape[-2], :]
    plain = plain_weight(codes.view(torch.uint8), "e4m3", of_rows)
    return packed(QuantizedLayer(plain, block_rows=128)), values


def block_layer(device):
    torch.manual_seed(0)
    layer, (weight, values) = nn.Linear(272, 200).to(device), block_weight(device, 200, 272)
    QuantizedLinear.adopt(layer, weight)
    return layer.bfloat16(), values  # which must leave the scales in fp32


def test_activations_round_to_the_nearest_code(device):
    torch.manual_seed(0)
    x = (torch.randn(7, 272) * 10.0 ** torch.arange(-30, 40, 10)[:, None]).to(device, torch.bfloat16)
    x[1, :128], x[2, 130], x[3, 271] = 0, torch.nan, torch.inf
    codes, scales = (each.cpu() for each in quantize_rows(x))
    largest = torch.stack([part.abs().amax(1) for part in x.cpu().float().split(128, 1)], 1)
    torch.testing.assert_close(scales, (largest / 448).clamp(2.0**-126), atol=0, rtol=1e-6, equal_nan=True)
    expected = (x.cpu().float() * spread(1 / scales, x.shape, 1)).to(codes.dtype)
    torch.testing.assert_close(codes.float(), expected.float(), atol=0, rtol=0, equal_nan=True)

    tokens = torch.tensor([6, -1, 0], dtype=torch.int32, device=device)
    taken, taken_scales = (each.cpu() for each in quantize_rows(Taken(x.T.contiguous().T, tokens)))
    assert torch.equal(taken.float()[::2], codes.float()[[6, 0]]) and not taken.float()[1].any()
    assert torch.equal(taken_scales[::2], scales[[6, 0]])


def test_the_decoding_kernel_of_blocks_is_exact(device):
    weight, values = block_weight(device, 2, 256, 144)
    assert torch.equal(decode(weight.data, form_text(weight.form), torch.bfloat16), values.bfloat16())


@pytest.mark.parametrize("tokens", [6, 2, 300])
def test_a_block_layer_multiplies_in_fp8(device, backend, tokens):
    if tokens != 6:
        slow_on_a_cpu(device)
    layer, values = block_layer(device)
    x = torch.randn(2, tokens // 2, 272, dtype=torch.bfloat16, device=device)
    x[0, 0] = 0
    codes, scales = quantize_rows(x.flatten(0, 1))
    rounded = (codes.float() * spread(scales, codes.shape, 1)).view(x.shape)
    with torch.no_grad():
        y = layer(x)
        assert_near(y, (rounded @ values.T + layer.bias).bfloat16(), 0.004)
        assert torch.equal(y[0, 0], layer.bias) and layer(x[:0]).shape == (0, tokens // 2, 200)
        assert_near(layer(x[1, 0]), y[1, 0], 0.004)
    if tokens == 2:
        found = torch.compile(layer, backend=backend, fullgraph=True)(x.requires_grad_())
        assert torch.equal(found, y)
        assert_near(torch.autograd.grad(found, x, y)[0], (y.float() @ values).bfloat16())
