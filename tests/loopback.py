"""Runs a command that starts Ray or wandb so that it can reach nothing but this machine's loopback.

python tests/loopback.py .venv/bin/pytest --ray

By itself, Ray listens on the outward address, asks cloud metadata addresses where it is running,
and sends a report even with usage statistics off. wandb uploads runs and error reports.
The settings here stop each of those, and a network namespace with no other device makes sure.
"""

import contextlib
import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes loopback the node's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
KNOWN_CLUSTER = "ray_bootstrap_config.yaml"  # with this in HOME, Ray looks for no cloud provider
GET_FLAGS, SET_FLAGS, UP = 0x8913, 0x8914, 1  # from <linux/sockios.h>


def flags(device, request=GET_FLAGS, value=0):
    with socket.socket() as handle:
        answer = fcntl.ioctl(handle, request, struct.pack("16sH22x", device.encode(), value))
    return struct.unpack_from("H", answer, 16)[0]


def require_loopback():
    """Call this before anything starts Ray or wandb."""
    devices = [name for _, name in socket.if_nameindex() if flags(name) & UP]
    settled = SETTINGS.items() <= os.environ.items() and (Path.home() / KNOWN_CLUSTER).exists()
    if devices != ["lo"] or not settled:
        raise RuntimeError("refusing to start: run this through tests/loopback.py")


@contextlib.contextmanager
def two_nodes():
    """Two Ray nodes on this machine."""
    require_loopback()
    import ray
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 100 << 20}
    nodes = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
    try:
        nodes.add_node(**small)
        ray.init(address=nodes.address)
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        flags("lo", SET_FLAGS, flags("lo") | UP)
        require_loopback()
        os.execvp(sys.argv[2], sys.argv[2:])
    with tempfile.TemporaryDirectory() as home:
        Path(home, KNOWN_CLUSTER).write_text("{}\n")
        unshare = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
        command = [*unshare, sys.executable, __file__, "--inside", *sys.argv[1:]]
        sys.exit(subprocess.call(command, env=os.environ | SETTINGS | {"HOME": home}))
