"""Native envs train in the trainer's process, unless the user asks for what takes workers."""

import signal
import tomllib
import warnings

import pytest

from tests.processes import finish, script
from tests.train.collect.ports import plain_port
from vecenv.cli.arguments import parse
from vecenv.config.settings import configure
from vecenv.machine import usable_cores
from vecenv.train import evaluate, train

SHORT = {"num_envs": 4, "hidden_size": 4, "total_timesteps": 1, "quiet": True}
WORKERS = [{"num_workers": 2}, {"env_batch_size": 2}, {"timeout": 60.0}, {"max_restarts": 1}]


def backend_of(result):
    return tomllib.loads((result.run_dir / "config.toml").read_text())["vec"]


@pytest.mark.parametrize("env", ["CartPole-v1", "minigrid", "mountaincar", "pendulum"])
def test_only_the_users_settings_give_native_envs_workers(env):
    assert configure({"env": env}).vec == "multiprocessing"
    native = {"env": env, "native": True}
    assert configure(native).vec == "serial"
    assert configure(native | {"timeout": None, "max_restarts": 0}).vec == "serial"
    for asked in (*WORKERS, {"vec": "multiprocessing"}):
        assert configure(native | asked).vec == "multiprocessing"
    assert configure(native | {"vec": "serial", "env_batch_size": 2}).vec == "serial"


def test_a_factory_of_native_envs_follows_the_same_rule():
    port = plain_port()
    assert backend_of(train(port, **SHORT)) == "serial"
    assert backend_of(train(port, num_workers=2, **SHORT)) == "multiprocessing"
    train(port, run_dir="run", **SHORT)
    assert backend_of(train(port, init_from="run", **SHORT)) == "serial"
    more = {"total_timesteps": 400, "quiet": True, "max_restarts": 1}
    assert backend_of(train(port, run_dir="run", resume=True, **more)) == "multiprocessing"


@pytest.mark.filterwarnings("ignore:num_workers=2 has no effect")
def test_envs_of_two_ports_keep_a_worker_each():
    ports = [plain_port(), plain_port(after_step="batch->rewards[env] = 1;")]
    settings = SHORT | {"num_envs": 2}
    assert backend_of(train(ports, num_workers=2, vec="serial", **settings)) == "serial"
    if usable_cores() > 1:
        assert backend_of(train(ports, **settings)) == "multiprocessing"


@pytest.mark.parametrize("asked", [{"env_batch_size": 2}, {"num_workers": 2}])
def test_repeating_a_serial_runs_settings_keeps_it_serial(asked):
    with warnings.catch_warnings(action="ignore"):  # num_workers has no effect
        train("CartPole-v1", native=True, vec="serial", run_dir="run", **SHORT | asked)
    resumed = train(run_dir="run", resume=True, total_timesteps=400, quiet=True, **asked)
    assert backend_of(resumed) == "serial"


def test_a_later_use_of_such_a_run_may_ask_for_workers():
    result = train("CartPole-v1", native=True, run_dir="run", **SHORT)
    assert evaluate(result.agent, episodes=2, timeout=60.0).episodes == 2
    more = {"timeout": 60.0, "total_timesteps": 200, "quiet": True}
    assert backend_of(train(init_from="run", **more)) == "multiprocessing"
    assert backend_of(train(run_dir="run", resume=True, **more)) == "multiprocessing"


def test_a_runs_config_file_gets_workers_with_a_flag_that_needs_them():
    train("CartPole-v1", native=True, run_dir="run", **SHORT)
    assert parse(["--config", "run/config.toml"])[1]["vec"] == "serial"
    assert parse(["--config", "run/config.toml", "--timeout", "9"])[1]["vec"] == "multiprocessing"


def faulty_run(fault):
    return script(f"""
        from tests.train.collect.ports import plain_port
        from vecenv.train import train

        port = plain_port({f"if (state->steps == 200) {{ {fault} }}"!r})
        train(port, vec="serial", num_envs=64, hidden_size=32, quiet=True, device="cpu")
    """)


def test_a_second_signal_ends_a_run_whose_port_is_stuck():
    process = faulty_run('puts("stuck"); fflush(stdout); for (volatile int k = 1; k;) {}')
    assert process.stdout.readline() == "stuck\n"
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGTERM)
    code, _, err = finish(process)
    assert code in (128 + signal.SIGINT, 128 + signal.SIGTERM)
    assert "A native env may be stuck" in err


def test_a_port_that_crashes_on_any_thread_leaves_a_traceback():
    code, _, err = finish(faulty_run("*(volatile int *)0 = 1;"))
    assert code == -signal.SIGSEGV
    assert "Segmentation fault" in err


def test_the_time_of_envs_that_step_in_c_is_logged():
    log = []
    train("CartPole-v1", native=True, on_update=log.append, **SHORT | {"total_timesteps": 500})
    assert all(line["env_seconds"] > 0 and line["act_seconds"] > 0 for line in log)
