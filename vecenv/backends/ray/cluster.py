"""The connection to Ray, which engines share, and the placing of workers on its nodes."""

import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import ray

from vecenv.errors import InputError, WorkerError

_PROBES_AT_ONCE = 64


class Node(NamedTuple):
    id: str
    address: str
    port: int
    cpus: float

    def answers(self) -> bool:
        try:
            with socket.create_connection((self.address, self.port), timeout=1):
                return True
        except OSError:
            return False


class Connection:
    """Ray is shut down with the last of these, and only if one of them started it."""

    _lock = threading.RLock()
    _open = 0
    _ours = False

    def __init__(self) -> None:
        with Connection._lock:
            if not ray.is_initialized():
                try:
                    ray.init(include_dashboard=False)
                except Exception as error:
                    raise InputError(f"cannot start or join a Ray cluster: {error}") from error
                Connection._ours = True
            Connection._open += 1
        self.closed = False

    def close(self) -> None:
        with Connection._lock:
            if not self.closed:
                self.closed = True
                Connection._open -= 1
                if Connection._ours and not Connection._open:
                    Connection._ours = False
                    ray.shutdown()


def require_connected() -> None:
    """Raise if Ray has been shut down: any other call of Ray's would start a new cluster."""
    if not ray.is_initialized():
        raise WorkerError("Ray was shut down while this engine was using it")


def nodes() -> list[Node]:
    """The live nodes that offer CPUs.

    Ray lists a dead node as alive for some seconds, and would place a worker on it, so each is
    tried. If none answers, as for a client outside the cluster's network, Ray's list is used.
    """
    listed: list[dict[str, Any]] = ray.nodes()
    found = [
        Node(
            node["NodeID"],
            node["NodeManagerAddress"],
            node["NodeManagerPort"],
            node["Resources"]["CPU"],
        )
        for node in listed
        if node["Alive"] and node["Resources"].get("CPU")
    ]
    if not found:
        raise InputError("the Ray cluster has no live node with a CPU to run envs on")
    with ThreadPoolExecutor(_PROBES_AT_ONCE) as probes:
        answers = list(probes.map(Node.answers, found))
    return sorted(itertools.compress(found, answers) if any(answers) else found)


def least_loaded(candidates: list[Node], taken: list[Node]) -> Node:
    """The next worker's node, chosen so that nodes get workers in proportion to their CPUs."""
    return min(candidates, key=lambda node: (taken.count(node) + 0.5) / node.cpus)
