"""These are the tests of transformers' experts on a GPU and with Inductor."""

from tests.gpu.test_backend import launches  # noqa: F401
from tests.pytorch.test_experts_patch import *  # noqa: F403
