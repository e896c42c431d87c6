"""Runs a command that starts Ray or wandb so that it can reach nothing but this machine's loopback.

python tests/loopback.py .venv/bin/pytest --ray

By itself, Ray listens on the outward address, asks cloud metadata addresses where it is running,
and sends a report even with usage statistics off. wandb uploads runs and error reports.
The settings here stop each of those, and a network namespace with no other device makes sure.

python tests/loopback.py --torchrun --nproc-per-node=2 script.py

This form runs torchrun on one node, and works in a container that allows no namespace: settings
alone keep torchrun to the loopback. It still takes a namespace where it can.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

RANK_SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RES_OPTIONS": "attempts:0",  # torch would ask a name server for the name of each connection
}
SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes loopback the node's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    **RANK_SETTINGS,
}
UNSHARE = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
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


def require_rank_settings():
    """In place of `require_loopback`, for torchrun and ranks that may have no namespace."""
    is_local = os.environ.get("MASTER_ADDR", "127.0.0.1") == "127.0.0.1"
    if not (is_local and RANK_SETTINGS.items() <= os.environ.items()):
        raise RuntimeError("refusing to start: run this through tests/loopback.py --torchrun")


def can_make_namespace():
    probe = [*UNSHARE, "true"]
    return shutil.which("unshare") and subprocess.run(probe, capture_output=True).returncode == 0


def torchrun(arguments):
    """torchrun's own store would listen on every address. It shares one that is already open."""
    require_rank_settings()
    import torch.distributed.run

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    _store = torch.distributed.TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    torch.distributed.run.main([f"--master-addr={host}", f"--master-port={port}", *arguments])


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


def run_in_namespace(command):
    with tempfile.TemporaryDirectory() as home:
        Path(home, KNOWN_CLUSTER).write_text("{}\n")
        inside = [*UNSHARE, sys.executable, __file__, "--inside", *command]
        return subprocess.call(inside, env=os.environ | SETTINGS | {"HOME": home})


def main(first, *rest):
    if first == "--inside":
        flags("lo", SET_FLAGS, flags("lo") | UP)
        require_loopback()
        os.execvp(rest[0], rest)
    elif first == "--start-torchrun":
        torchrun(rest)
    elif first == "--torchrun":
        start = [sys.executable, "-P", __file__, "--start-torchrun", *rest]
        if can_make_namespace():
            sys.exit(run_in_namespace(start))
        os.execve(sys.executable, start, os.environ | SETTINGS)
    else:
        sys.exit(run_in_namespace([first, *rest]))


if __name__ == "__main__":
    main(*sys.argv[1:])
