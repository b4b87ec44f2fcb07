"""A sample of the reducing and gathering cases on the GPU, launched from C."""

import pytest

from tests.cases.exported import EXPORTED, check_exported
from tests.cases.isolation import BUILD_SECONDS
from tests.embedding import tools

pytestmark = pytest.mark.skipif(bool(tools.missing_tool()), reason=tools.missing_tool() or "")


@pytest.mark.parametrize("schedule", EXPORTED)
def test_every_problem_from_c(worker, schedule, tmp_path):
    worker.call(check_exported, schedule, tmp_path, timeout=BUILD_SECONDS)
