"""A Ray actor whose workers run on the stand-in GPU. As a program: `gemmgen`, with such actors."""

import os
import time
import zlib
from pathlib import Path

import pytest

from gemmgen.cli.main import main
from gemmgen.language.reader import read_schedule
from gemmgen.toolchain.worker import Worker
from gemmgen.tuning import cluster, hosts, space
from gemmgen.tuning.search import kernel_key
from tests.fake_gpu import numpy_runner
from tests.fake_gpu.tuning import FatedBuilder

DOOMED = "doomed"  # a resource of the node that the test will kill


def seconds_of(schedule):
    """Each kernel has a time of its own, from 2 to 4 microseconds."""
    return 2e-6 * (1 + zlib.crc32(kernel_key(schedule).encode()) / 2**32)


def fix_the_candidates(patch):
    """Which neighbours are tried depends on the size of a round, and so on the number of GPUs."""
    patch.setattr(space, "MOST_CANDIDATES", 20)
    patch.setattr(space, "neighbours", lambda *_: ())


def _call_on_fake(speed, function, *arguments):
    runner = numpy_runner._install_for_good().runner
    runner.seconds_of = lambda manifest, shape: seconds_of(read_schedule(manifest.schedule)) / speed
    return function(*arguments)


class ActorOnFake(cluster.GpuActor):
    """The doomed node's GPU is twice as fast. In its second heat it writes the file $STUCK, and waits."""

    def __init__(self):
        import ray

        own = ray.get_runtime_context().get_node_id()
        is_doomed = any(each["NodeID"] == own and DOOMED in each["Resources"] for each in ray.nodes())
        self._heats_left = 1 if is_doomed else -1

        class PacedWorker(Worker):
            def call(self, function, *arguments, **keywords):
                return super().call(_call_on_fake, 1 + is_doomed, function, *arguments, **keywords)

        patch = pytest.MonkeyPatch()
        patch.setattr(hosts, "Worker", PacedWorker)
        FatedBuilder(patch)
        super().__init__()

    def call(self, method, *arguments):
        if method == "measure":
            if not self._heats_left:
                Path(os.environ["STUCK"]).touch()
                time.sleep(600)
            self._heats_left -= 1
        return super().call(method, *arguments)


if __name__ == "__main__":
    from tests.fake_gpu import cluster as importable

    cluster.GpuActor = importable.ActorOnFake
    fix_the_candidates(pytest.MonkeyPatch())
    main()
