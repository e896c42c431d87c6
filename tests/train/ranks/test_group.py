"""A group's choices that depend on its machine, with the other ranks' answers given."""

import os
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from vecenv.train.ranks.group import Group, _threads_that_wait_their_turn


class Uuid:
    """Like torch's own, it equals no other, and only its text identifies the GPU."""

    def __init__(self, text):
        self.text = text

    def __str__(self):
        return self.text


@pytest.mark.parametrize(
    ("gpus", "uses_nccl"),
    [
        ([(0, "a"), (0, "b")], True),  # SLURM has confined each rank to its own GPU
        ([(0, "a"), (1, "a")], False),  # two containers number one GPU differently
        ([(0, None), (1, None)], False),  # torch 2.4
    ],
)
def test_ranks_use_nccl_only_where_their_gpus_uuids_differ(monkeypatch, gpus, uses_nccl):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "ProcessGroupNCCL", Mock(), raising=False)
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    sent = []

    def gather(value):
        sent.append(value)
        return sent

    for rank, (index, uuid) in enumerate(gpus):
        properties = SimpleNamespace(uuid=Uuid(uuid)) if uuid else SimpleNamespace()
        monkeypatch.setattr(torch.cuda, "get_device_properties", Mock(return_value=properties))
        group = SimpleNamespace(
            rank=rank, count=2, store=dist.HashStore(), nccl=None, gather=gather
        )
        Group.set_device(group, torch.device("cuda", index))
    assert (group.nccl is not None) == uses_nccl


@pytest.mark.parametrize(
    ("refused", "expected"),
    [("nothing", ["batch", "other"]), ("batch", []), ("other", ["batch"]), ("asking", [])],
)
def test_a_job_goes_on_where_a_scheduling_policy_is_refused(monkeypatch, refused, expected):
    policies = []

    def get_policy(_):
        if refused == "asking":
            raise PermissionError
        return "other"

    def set_policy(_, policy, __):
        if policy == refused:
            raise PermissionError
        policies.append(policy)

    calls = {"sched_getscheduler": get_policy, "sched_setscheduler": set_policy, "sched_param": int}
    for name, value in (calls | {"SCHED_BATCH": "batch", "SCHED_OTHER": "other"}).items():
        monkeypatch.setattr(os, name, value, raising=False)
    with _threads_that_wait_their_turn():
        assert policies == expected[:1]
    assert policies == expected
