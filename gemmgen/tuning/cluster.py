"""Hosts on a Ray cluster: one actor for each GPU, which runs the same workers as a local host.

The actors keep no results. The journal stays with the command, so a lost node costs only its current call.
"""

import contextlib
import socket
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from gemmgen import resources
from gemmgen.errors import Error, UnavailableError, UsageError
from gemmgen.language.messages import show
from gemmgen.language.schedule import Schedule
from gemmgen.measure.problem import Options, Problem, Row
from gemmgen.toolchain.artifact import Artifact
from gemmgen.tuning.hosts import Equipment, HostLostError, LocalHost

_CONNECT_SECONDS = 10.0
_PLACE_SECONDS = 120.0  # for an actor to get its GPU, which another job may have taken


class GpuActor:
    """Ray shows this process one GPU, as its device 0."""

    def __init__(self) -> None:
        import ray

        own = ray.get_runtime_context().get_node_id()
        (node,) = (each for each in ray.nodes() if each["NodeID"] == own)
        self._name = f"GPU {ray.get_gpu_ids()[0]} of {node['NodeManagerAddress']}"
        self._host = LocalHost(max(int(node["Resources"].get("CPU", 0) // node["Resources"]["GPU"]), 1))

    def introduce(self) -> tuple[str, str]:
        return self._name, resources.program_digest()

    def call(self, method: str, *arguments: Any) -> Any:
        """An error of gemmgen's is returned, since Ray would wrap a raised one's message in a traceback."""
        try:
            return getattr(self._host, method)(*arguments)
        except Error as error:
            return error


class RemoteHost:
    def __init__(self, actor: Any) -> None:
        self._actor, self._name = actor, "a GPU of the cluster"

    def _get(self, reference: Any, timeout: float | None = None) -> Any:
        import ray

        try:
            answer = ray.get(reference, timeout=timeout)
        except ray.exceptions.GetTimeoutError:
            raise HostLostError(f"it was not free within {timeout:g} s") from None
        except ray.exceptions.RayError as error:
            raise HostLostError(f"Ray lost it: {str(error).strip().splitlines()[-1]}") from error
        if isinstance(answer, Error):
            raise answer
        return answer

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._get(self._actor.call.remote(method, *arguments))

    def open(self) -> Equipment:
        try:
            self._name, digest = self._get(self._actor.introduce.remote(), _PLACE_SECONDS)
        except HostLostError as error:
            need = "each node needs a free GPU, and gemmgen in the Python that runs Ray"
            raise UnavailableError(f"no worker started ({need}): {error}") from error
        if digest != resources.program_digest():
            raise UnavailableError("a node's gemmgen differs from this machine's; install the same on each")
        try:
            equipment: Equipment = self._call("open")
        except UnavailableError as error:
            raise UnavailableError(f"on a node of the cluster, {error}") from None
        return equipment

    def describe(self, device: int) -> str:
        return self._name

    def warm(self, problem: Problem) -> None:
        self._actor.call.remote("warm", problem)  # if the node is lost, the next call says so

    def compile(self, schedules: Sequence[Schedule]) -> list[Artifact | Exception]:
        return list(self._call("compile", schedules))

    def measure(
        self, problem: Problem, kernels: Sequence[Artifact], options: Options, timeout: float
    ) -> list[Row]:
        return list(self._call("measure", problem, kernels, options, timeout))

    def cancel(self) -> None:
        """The actor's workers end with it."""
        import ray

        ray.kill(self._actor)

    def close(self) -> None:
        pass


def _check_address(address: str) -> None:
    """Ray would try a wrong address for minutes, and would start a cluster of its own for some words."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise UsageError(f"--ray: needs the head node's HOST:PORT, or auto; got {show(address)}")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise UnavailableError(f"--ray {address}: no cluster answers there ({error})") from None


@contextlib.contextmanager
def cluster_hosts(address: str) -> Iterator[list[RemoteHost]]:
    """Joins a running cluster, and takes every GPU that is free."""
    _check_address(address)
    try:
        import ray
    except ImportError:
        raise UnavailableError("--ray needs Ray: pip install 'gemmgen[ray]'") from None
    try:
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise UnavailableError(f"--ray {address}: {error}") from error
    try:
        if not (count := int(ray.available_resources().get("GPU", 0))):
            raise UnavailableError(f"--ray {address}: the cluster has no free GPU")
        # Asking for no core lets an actor start wherever a GPU is free.
        actors = ray.remote(num_gpus=1, num_cpus=0)(GpuActor)
        yield [RemoteHost(actors.remote()) for _ in range(count)]
    finally:
        ray.shutdown()
