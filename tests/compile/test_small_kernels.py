"""The small kernels of gemmgen.torch compile for old and new chips, and keep their arrays in registers."""

import re

import pytest

pytest.importorskip("torch")

import torch

from gemmgen.targets import TARGETS
from gemmgen.toolchain.nvrtc import compile_source
from gemmgen.torch.loss_tokens import token_kernel
from gemmgen.torch.moe.activations import GPT_OSS, gate_kernel
from gemmgen.torch.moe.slots import combine_kernel, sort_kernels
from gemmgen.torch.quantized.blocks import quantizing_kernel
from gemmgen.torch.quantized.decoding import block_decoding_kernel


@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_75", torch.bfloat16), ("sm_80", torch.float16), ("sm_90a", torch.bfloat16)]
)
def test_they_compile_without_a_stack(arch, dtype):
    for kernel in (
        sort_kernels(128, 8, torch.int64, dtype)[0],
        combine_kernel(2048, 8, dtype, torch.float32)[0],
        gate_kernel(GPT_OSS, "experts_gate", 32, 2880, dtype),
        token_kernel("find_targets", dtype, 4),
        quantizing_kernel(dtype) if arch == "sm_90a" else block_decoding_kernel("bf16"),
    ):
        log = compile_source(kernel.source(TARGETS[arch]), arch).log
        assert set(re.findall(r"(\d+) bytes stack frame", log)) == {"0"} and "warning" not in log
