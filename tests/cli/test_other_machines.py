"""Command lines on a machine that lacks something, or whose files have odd names."""

from pathlib import Path

import pytest
import torch

from tests.cli.test_modes import run
from tests.processes import finish, script
from vecenv.train import train
from vecenv.train.saving import checkpoint

TINY = "--env cartpole --vec serial --num-envs 2 --hidden-size 4 --total-timesteps 64"
ABSENT = "cuda:99"


def as_if_trained_on_an_absent_device(folder):
    for file in Path(folder).rglob("*.toml"):
        file.write_text(file.read_text().replace('"auto"', f'"{ABSENT}"'))
    for file in Path(folder).rglob("checkpoint.pt"):
        contents = torch.load(file)
        contents["config"]["device"] = ABSENT
        torch.save(contents, file)


@pytest.mark.parametrize(
    "line",
    [
        "--resume run --total-timesteps 128",
        "--resume run --config run/config.toml --total-timesteps 128",
        "--init-from run",
        "--config run/config.toml",
    ],
)
def test_a_run_goes_on_without_its_device_unless_that_is_asked_for(capfd, line):
    run(capfd, f"{TINY} --run-dir run")
    as_if_trained_on_an_absent_device("run")
    code, _, err = run(capfd, f"{line} --device {ABSENT}")
    assert (code, f"device is {ABSENT}" in err) == (2, True)
    assert run(capfd, "--mode eval --config run/config.toml --episodes 1")[0] == 0
    with pytest.warns(UserWarning, match=f"saved with device='{ABSENT}'"):
        assert run(capfd, line)[0] == 0


def test_train_resumes_without_the_runs_device(capfd):
    run(capfd, f"{TINY} --run-dir run")
    as_if_trained_on_an_absent_device("run")
    with pytest.warns(UserWarning, match="this machine does not have"):
        train(run_dir="run", resume=True, total_timesteps=128, quiet=True)
    assert checkpoint.load("run").training["progress"]["step"] == 128


def test_a_sweep_resumes_without_its_device(capfd):
    line = f"--mode sweep {TINY} --total-timesteps 256 --trials 1 --run-dir sweep"
    assert run(capfd, line)[0] == 0
    as_if_trained_on_an_absent_device("sweep")
    with pytest.warns(UserWarning, match="this machine does not have"):
        assert run(capfd, "--mode sweep --resume sweep --trials 2")[0] == 0
    assert run(capfd, "--mode sweep --resume sweep --trials 3 --device cpu")[0] == 0


@pytest.mark.parametrize(
    "line",
    [
        *("--run-dir", "--resume", "--init-from", "--config", "--mode sweep --run-dir"),
        *("--mode eval --checkpoint", "--mode eval --gif", "--mode eval --opponent"),
        *("--mode export --output", "--mode compare --runs"),
    ],
)
def test_a_path_that_is_not_utf8_is_refused(capfd, line):
    code, _, err = run(capfd, line, "caf\udce9")
    assert (code, "must be valid UTF-8, got 'caf\\udce9'" in err) == (2, True)


def test_without_torch_each_mode_works_or_says_what_to_install():
    code, out, err = finish(
        script("""
            import sys
            sys.modules["torch"] = None
            from vecenv.cli import main
            for mode in ("train", "eval", "export", "sweep", "check"):
                try:
                    main(["--mode", mode, "--env", "cartpole", "--vec", "serial"])
                except SystemExit as exit:
                    print(mode, exit.code)
        """)
    )
    assert code == 0, err
    assert out.startswith("train 2\neval 2\nexport 2\nsweep 2\n")
    assert "no faults found" in out
    assert err.count("pip install torch") == err.count("\n") == 4
    assert not Path("runs").exists()
