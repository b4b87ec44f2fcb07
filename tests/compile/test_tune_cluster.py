"""`tune` on several hosts: first on stand-ins for them, then on a real Ray cluster of two nodes."""

import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest

from gemmgen import resources
from gemmgen.cli import tune_steps
from gemmgen.errors import UnavailableError
from gemmgen.language.reader import read_schedule
from gemmgen.tuning import hosts, space
from tests.compile.test_tune import ROOT, SHAPE, pace, tune
from tests.fake_gpu import cluster
from tests.fake_gpu.commands import invoke
from tests.fake_gpu.numpy_runner import needs_compiler

pytestmark = needs_compiler
RAY = "--ray", "auto"


class MortalHost(hosts.LocalHost):
    """It is lost once it has answered so many calls of one method."""

    def __init__(self, name, method=None, answers=0, **machine):
        super().__init__()
        self._name, self._method, self._answers, self._machine = name, method, answers, machine

    def _answer(self, method):
        self._answers -= method == self._method
        if self._answers < 0:
            raise hosts.HostLostError("its node died")

    def describe(self, device):
        return self._name

    def open(self):
        self._answer("open")
        equipment = super().open()
        return replace(equipment, machine=replace(equipment.machine, **self._machine))

    def compile(self, schedules):
        self._answer("compile")
        return super().compile(schedules)

    def measure(self, problem, kernels, options, timeout):
        self._answer("final" if options.cublas else "heat")
        return super().measure(problem, kernels, options, timeout)


@pytest.fixture
def use(fake, monkeypatch):
    pace(fake, lambda schedule, m: 1e6 * cluster.seconds_of(schedule))
    return lambda *own: monkeypatch.setattr(
        tune_steps, "cluster_hosts", lambda _: contextlib.nullcontext(own)
    )


def assert_won(fake, path="best.yaml"):
    assert cluster.seconds_of(read_schedule(path)) == min(map(cluster.seconds_of, fake.built))


def test_hosts_that_are_lost_at_any_step_cost_no_result(fake, use, monkeypatch):
    monkeypatch.setattr(space, "neighbours", lambda *_: ())
    steps = "final", "open", "compile", "heat"
    use(MortalHost("odd", nvrtc="12.0"), *(MortalHost(step, step) for step in steps), MortalHost("sound"))
    output = tune(*SHAPE, *RAY)
    assert "Tuning on 4 x" in output and "without odd: it is Fake H100 with 4 SMs and NVRTC 12.0" in output
    assert all(f"without {step}: its node died" in output for step in steps)
    assert f"best of {len(fake.built)}" in output and "left out" not in output
    assert_won(fake)


def test_after_the_last_host_is_lost_the_same_command_resumes(fake, use):
    Path("one.csv").write_text("name,m,n,k\nw,16,64,64\n")
    command = "tune", "--suite", "one.csv", "-o", "tuned", *RAY
    use(MortalHost("only", "heat", 1))
    assert "will resume from here.\nerror: its node died" in invoke(*command, status=1)
    use(MortalHost("other"))
    assert "Resuming w after 4 timed" in invoke(*command)


def test_a_bad_address_is_told_at_once(fake, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    for address in ("", "local", "127.0.0.1", "127.0.0.1:port"):
        assert "HOST:PORT" in tune(*SHAPE, "--ray", address, status=2)
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        arguments = *SHAPE, "--ray", f"127.0.0.1:{own.getsockname()[1]}"
        assert "no cluster answers" in tune(*arguments, status=UnavailableError.exit_status)
        own.listen()
        assert "gemmgen[ray]" in tune(*arguments, status=UnavailableError.exit_status)


@pytest.fixture
def nodes(fake, monkeypatch, tmp_path):
    """Starts a head node and a doomed one on the loopback address. Neither reaches for any other host."""
    if not (os.environ.get("GEMMGEN_ALL_CASES") and importlib.util.find_spec("ray")):
        pytest.skip("this starts a Ray cluster; install the extra ray, and set GEMMGEN_ALL_CASES=1")
    with tempfile.TemporaryDirectory() as scratch:  # pytest's paths are too long for a socket
        environment = {
            "HOME": scratch,  # for the cluster's token
            "RAY_TMPDIR": scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray would seek this machine's outer address
            "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
            "STUCK": str(tmp_path / "stuck"),
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        from ray._private import node, ray_constants
        from ray.cluster_utils import Cluster

        assert not ray_constants.ENABLE_RAY_CLUSTER
        # Even with the dashboard and the statistics off, that server asks clouds' metadata addresses.
        monkeypatch.setattr(node.Node, "start_api_server", lambda *_, **__: None)
        options = {"num_gpus": 1, "node_ip_address": "127.0.0.1", "include_dashboard": False}
        own = Cluster()
        try:
            own.add_node(**options, no_monitor=True)
            yield own, own.add_node(**options, resources={cluster.DOOMED: 1})
        finally:
            own.shutdown()


def test_a_real_cluster_loses_a_node_and_no_result(fake, nodes, monkeypatch, tmp_path):
    ray_cluster, doomed = nodes
    Path("calls.csv").write_text("name,m,n,k,count\nfirst,16,64,64,3\nsecond,16,128,64,1\n")
    arguments = "tune", "--suite", "calls.csv", "--seconds", "3000"
    command = sys.executable, "-m", cluster.__name__, *arguments, "-o", "spread", "--ray", ray_cluster.address
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            deadline = time.monotonic() + 200
            while not Path("stuck").exists() and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.1)
            journals = list(map(resources.read_entry, resources.cache_dir().glob("journals-*/*.journal")))
            ray_cluster.remove_node(doomed, allow_graceful=False)
            output, _ = process.communicate(timeout=200)
        finally:
            process.kill()
    assert process.returncode == 0 and "Tuning on 2 x" in output and "Ray lost it" in output, output
    assert "left out" not in output

    # Both nodes had raced, at different speeds, and their scores were on one scale.
    scores = json.loads(journals[0])["scores"]
    kernels = {key: read_schedule({"dtype": "bf16", **json.loads(key)}) for key in scores}
    scales = [cluster.seconds_of(kernels[key]) / score for key, score in scores.items()]
    assert len(scores) >= 8 and max(scales) == pytest.approx(min(scales))

    cluster.fix_the_candidates(monkeypatch)
    pace(fake, lambda schedule, m: 1e6 * cluster.seconds_of(schedule))
    invoke(*arguments, "-o", "alone", "--no-save")
    for name in ("first.yaml", "second.yaml"):
        assert Path("spread", name).read_text() == Path("alone", name).read_text()

    edited = "import gemmgen.resources as r, gemmgen.cli.main as m; r.program_digest = str; m.main()"
    refused = subprocess.run([sys.executable, "-c", edited, *command[3:]], capture_output=True, text=True)
    assert refused.returncode == 3 and "gemmgen differs" in refused.stderr, refused.stderr
