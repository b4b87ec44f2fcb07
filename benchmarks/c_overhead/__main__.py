"""`python -m benchmarks.c_overhead`, from the repository's root: what a launch from C costs the host.

With `--library`, the launch is that of a library, which first chooses among a menu of kernels.
"""

import sys
import tempfile
from pathlib import Path

from tests.embedding import tools

if missing := tools.missing_tool():
    sys.exit(missing)
try:
    tools.libcuda()
except OSError:
    sys.exit("there is no NVIDIA driver")
with tempfile.TemporaryDirectory() as scratch:
    if sys.argv[1:] == ["--library"]:
        free = (f"--set={field}=null" for field in ("tile", "stages", "cluster"))
        folder, flags = tools.export_library("mlp_up", Path(scratch), "mlp_up", *free), ["-DLIBRARY"]
    else:
        folder, flags = tools.export("mlp_up", Path(scratch)), []
    program = tools.link(
        Path(scratch, "c_overhead"), Path(__file__).with_name("main.c"), f"-I{folder}", *flags
    )
    print(tools.run(program), end="")
