import pytest

from vecenv import machine
from vecenv.rows.plan import split


@pytest.mark.parametrize("cores", [1, 2, 5, 16])
def test_the_default_worker_count_fits_every_pool(cores):
    for num_envs in range(1, 40):
        for batch_size in range(1, num_envs):
            plan = split(num_envs, None, batch_size, cores)
            assert plan.num_workers * plan.envs_per_worker == num_envs
            assert plan.workers_per_batch * plan.envs_per_worker == batch_size


def test_a_count_that_does_not_fit_names_the_nearest_that_do():
    with pytest.raises(ValueError, match="num_workers=6 or 12"):
        split(48, 8, 8, cores=2)


@pytest.mark.parametrize(("quota", "expected"), [("50000 100000", 1), ("max 100000", None)])
def test_a_container_quota_limits_the_cores(tmp_path, monkeypatch, quota, expected):
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    unlimited = machine.usable_cores()
    (tmp_path / "cpu.max").write_text(quota)
    assert machine.usable_cores() == (expected or unlimited)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": "1024", "slurm/cpu.max": "1000 1000"}),
        (
            "4:memory:/job/step\n3:cpu,cpuacct:/job",
            {
                "memory/job/memory.limit_in_bytes": "1024",
                "cpu/job/cpu.cfs_quota_us": "1000",
                "cpu/job/cpu.cfs_period_us": "1000",
            },
        ),
    ],
)
def test_the_limits_of_a_nested_cgroup_count(tmp_path, monkeypatch, membership, files):
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "mine")
    for name, text in (files | {"mine": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (machine.usable_memory(), machine.usable_cores()) == (1024, 1)
