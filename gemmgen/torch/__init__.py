"""This package runs linear layers and experts on gemmgen's kernels. Importing it imports PyTorch."""

import torch

from gemmgen.errors import UnavailableError

# Only two numbers are compared, because a build such as 2.9.0a0 sorts before 2.9.
if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 9):
    raise UnavailableError(f"gemmgen.torch needs PyTorch 2.9 or later, and this is {torch.__version__}")

from gemmgen.torch import backend
from gemmgen.torch.layers import linear
from gemmgen.torch.loss import linear_cross_entropy
from gemmgen.torch.moe import models
from gemmgen.torch.moe.layer import experts
from gemmgen.torch.patching import patch, unpatch
from gemmgen.torch.quantized.loading import from_pretrained

__all__ = ["experts", "from_pretrained", "linear", "linear_cross_entropy", "patch", "unpatch"]

backend.register()
models.register()
