"""Jobs of several ranks. Each runs in a network namespace of its own, by tests/loopback.py."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.loopback import RANK_SETTINGS
from tests.processes import PATIENCE_SECONDS, ROOT, alive, eventually, finish, launch
from vecenv.cli import main
from vecenv.train.saving import checkpoint

PYTHON = shlex.quote(sys.executable)
TORCHRUN = f"{PYTHON} -m torch.distributed.run --master-addr=127.0.0.1"
FAULTY = (
    "-m tests.train.ranks.faulty --env=cartpole --num-envs=2 --hidden-size=8 --segment-length=8 "
    "--device=cpu --checkpoint-seconds=0"
)


def strays():
    """The processes that were started in this test's folder."""
    here = os.getcwd()
    found = (x for x in psutil.process_iter(["cwd"]) if x.info["cwd"] == here)
    return [x for x in found if x.pid != os.getpid() and alive(x.pid)]


@pytest.fixture
def job():
    """Runs a shell command, or tests/loopback.py with a list, and checks that no process stays."""

    def run(command, timeout=PATIENCE_SECONDS):
        arguments = ["bash", "-c", command] if isinstance(command, str) else command
        result = finish(launch(ROOT / "tests/loopback.py", *arguments), timeout)
        assert eventually(lambda: not strays()), [x.cmdline() for x in strays()]
        return result

    yield run
    for process in strays():
        process.send_signal(signal.SIGKILL)


def steps(folder):
    return [json.loads(x)["step"] for x in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("device", "count"),
    [
        ("cpu", 2),
        pytest.param("cpu", 3, marks=pytest.mark.slow),
        *[("cuda", 2)] * torch.cuda.is_available(),
    ],
)
def test_ranks_agree_with_each_other_and_with_one_learner(job, monkeypatch, device, count):
    monkeypatch.setenv("DEVICE", device)
    arguments = ["--torchrun", f"--nproc-per-node={count}", "-m", "tests.train.ranks.agreement"]
    code, out, err = job(arguments, 880)
    assert code == 0, err
    assert out.count("agrees") == count


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_ranks_with_a_gpu_each_sum_through_nccl(job):
    Path("script.py").write_text(
        "import torch\n"
        "from vecenv.train.runtime.device import pick_device\n"
        "from vecenv.train.ranks.group import joined\n"
        "with joined() as ranks:\n"
        "    ranks.set_device(device := pick_device('cuda', True, ranks.local_rank))\n"
        "    ranks.sum(ones := torch.ones(3, device=device))\n"
        "    assert ranks.nccl and ones.tolist() == [ranks.count] * 3\n"
    )
    code, _, err = job(["--torchrun", "--nproc-per-node=gpu", "script.py"])
    assert code == 0, err


@pytest.mark.slow
def test_where_no_namespace_is_allowed_torchrun_listens_only_on_the_loopback(job):
    """This test's own namespace stands for the container, whose `unshare` is refused."""
    Path("unshare").write_text("#!/bin/sh\nexit 1\n")
    Path("unshare").chmod(0o755)
    Path("script.py").write_text(
        "import os, psutil\n"
        "from vecenv.train.ranks.group import joined\n"
        "with joined():\n"
        "    sockets = psutil.net_connections('tcp')\n"
        "    listening = {x.laddr.ip for x in sockets if x.status == 'LISTEN'}\n"
        "    assert listening == {'127.0.0.1'}, listening\n"
        f"    assert {RANK_SETTINGS}.items() <= os.environ.items()\n"
        "    print('checked')\n"
    )
    loopback = shlex.quote(str(ROOT / "tests/loopback.py"))
    code, out, err = job(
        f"unset {' '.join(RANK_SETTINGS)}; "
        f"PATH=$PWD:$PATH {PYTHON} {loopback} --torchrun --nproc-per-node=2 script.py"
    )
    assert (code, out.count("checked")) == (0, 2), err


@pytest.mark.slow
def test_without_torchrun_ranks_meet_for_a_second_run_and_for_a_second_command(job):
    first, second = (f"{PYTHON} -m tests.train.ranks.repeated {x}" for x in ("a b", "c"))
    code, _, err = job(
        "export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29400; "
        f"rank() {{ export RANK=$1; {first} && {second}; }}; rank 0 & rank 1 && wait $!"
    )
    assert code == 0, err
    assert [steps(folder) for folder in "abc"] == [[32]] * 3


@pytest.mark.slow
def test_two_nodes_end_when_a_rank_is_killed_and_the_run_resumes_on_one(job):
    node = f"APART=1 FAULT=1:SIGKILL {TORCHRUN} --nnodes=2 --master-port=29400"
    flags = f"{FAULTY} --run-dir=run"
    code, out, err = job(f"{node} --node-rank=1 {flags} & {node} --node-rank=0 {flags}; wait $!")
    assert code == 1
    assert "error: rank 0 stopped, because rank 1 died or cannot be reached" in err
    assert out.count("ranks: 2") == out.count("continue it") == 1
    assert checkpoint.load("run").training["progress"]["step"] == 64
    main(["--resume=run", "--total-timesteps=96", "--vec=serial"])
    assert steps("run") == [32, 64, 80, 96]


@pytest.mark.slow
def test_a_restart_by_torchrun_continues_the_run(job):
    flags = f"{FAULTY} --vec=serial --total-timesteps=160"
    code, out, err = job(f"FAULT=0:SIGKILL {TORCHRUN} --nproc-per-node=2 --max-restarts=1 {flags}")
    assert code == 0, err
    assert "rank 1 stopped, because rank 0 (process" in err
    assert "resumed at step 64" in out
    (folder,) = Path("runs").iterdir()
    assert steps(folder) == [32, 64, 96, 128, 160]


def test_a_restart_does_not_take_over_another_run(job):
    main(["--env=cartpole", "--vec=serial", "--total-timesteps=1", "--run-dir=run"])
    command = f"{TORCHRUN} --max-restarts=1 -m vecenv --env=cartpole --run-dir=run"
    code, _, err = job(command)
    assert (code, err.count("already holds a run"), len(steps("run"))) == (1, 2, 1)


def test_ctrl_c_saves_the_last_update_and_blames_no_rank(job):
    flags = (
        f"{FAULTY} --vec=serial --checkpoint-seconds=1000 --total-timesteps=1000000 --run-dir=run"
    )
    _, _, err = job(f"FAULT=1:SIGINT exec {TORCHRUN} --nproc-per-node=2 {flags}")
    assert err.count("interrupted\n") == 2 and "stopped, because" not in err
    assert checkpoint.load("run").training["progress"]["step"] == steps("run")[-1] >= 96


def test_a_rank_that_freezes_is_named_even_without_torchrun(job):
    rank = f"APART=1 FAULT=1:SIGSTOP WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29400 {PYTHON}"
    flags = f"{FAULTY} --vec=serial --run-dir=run"
    code, _, err = job(
        f"RANK=1 {rank} {flags} & RANK=0 {rank} {flags}; code=$?; kill -9 $!; exit $code"
    )
    assert code == 1
    assert "error: rank 0 stopped, because rank 1 has not answered for 3 s" in err
    assert checkpoint.load("run").training["progress"]["step"] == 64


def test_a_sweep_is_refused(monkeypatch, capsys):
    job = {"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29400"}
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit):
        main(["--mode=sweep"])
    assert "without torchrun" in capsys.readouterr().err
