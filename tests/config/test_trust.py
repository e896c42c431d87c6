"""A checkpoint or a config from someone else is data."""

import re
import sys
import tomllib
from pathlib import Path

import gymnasium
import pytest
import torch

import vecenv
from tests.processes import ROOT
from vecenv.cli import main
from vecenv.config import trust
from vecenv.config.settings import Config
from vecenv.presets.tasks import TASKS
from vecenv.train import evaluate, load_agent, train

SMALL = {"vec": "serial", "num_envs": 2, "hidden_size": 4, "total_timesteps": 1, "quiet": True}


@pytest.fixture
def mine(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("mine.py").write_text(
        "import functools, os, gymnasium\n"
        "from os import mkdir\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "def make(): return gymnasium.make('CartPole-v1')\n"
        "bound = functools.partial(gymnasium.make, 'CartPole-v1')\n"
        "alias = 'os:mkdir'\n"
    )
    yield
    sys.modules.pop("mine", None)


@pytest.mark.usefixtures("mine")
@pytest.mark.parametrize(
    "env",
    [
        *("os:mkdir", "this:CartPole-v1", "test.support:unlink", "numpy:save", "sympy:sympify"),
        *("torch.hub:load", "pip._internal.cli.main:main", "vecenv.train:train", "PIL.Image:open"),
        *("gymnasium:make", "gymnasium.wrappers:RecordVideo", "minigrid.benchmark:benchmark"),
        *("mine:mkdir", "mine:os.mkdir", "mine:os.environ.update", "mine:alias", "__main__:x"),
    ],
)
def test_a_file_may_not_name_what_everyone_has(env):
    with pytest.raises(vecenv.InputError, match="a file may not name"):
        trust.check_names(Config(env=env), "theirs.pt", own=())
    assert "this" not in sys.modules


@pytest.mark.usefixtures("mine")
@pytest.mark.parametrize(
    "env",
    [
        *("mine:make", "mine:bound", "mine:CartPoleEnv", "minigrid:MiniGrid-Empty-5x5-v0"),
        *("gymnasium.envs.classic_control:CartPoleEnv", "mpe2.simple_spread_v4:parallel_env"),
    ],
)
def test_a_users_own_factory_evaluates_and_resumes(env, capsys):
    folder = train(env, env_kwargs={}, **SMALL).run_dir
    bounded = {"env_kwargs": {"max_steps": 5}} if "minigrid" in env else {}
    assert evaluate(load_agent(folder), episodes=3, **bounded).episodes == 3
    train(run_dir=folder, resume=True, total_timesteps=200, quiet=True)
    said = capsys.readouterr().err.count(f"importing {env.partition(':')[0]!r}")
    assert said == (0 if env.startswith(("gymnasium", "minigrid")) else 2)


def test_no_route_calls_what_a_file_names(capsys):
    main(
        [
            "--mode",
            "sweep",
            "--env",
            "cartpole",
            "--vec",
            "serial",
            "--total-timesteps",
            "2000",
            "--trials",
            "1",
            "--run-dir",
            "s",
        ]
    )
    planted = {"env": "os:mkdir", "env_kwargs": {"path": "made"}}
    contents = torch.load("s/trial-0/checkpoint.pt")
    contents["config"] |= planted
    torch.save(contents, "s/trial-0/checkpoint.pt")
    Path("s/sweep.toml").write_text('env = "os:mkdir"\nenv_kwargs = {path = "made"}')
    for line in (
        "--mode eval --checkpoint s/trial-0",
        "--resume s/trial-0 --total-timesteps 9999",
        "--mode sweep --resume s --trials 2",
        *(f"--mode {mode} --config s/sweep.toml" for mode in ("train", "check", "autotune")),
    ):
        with pytest.raises(SystemExit, match="2"):
            main(line.split())
        assert "a file may not name" in capsys.readouterr().err
    assert not Path("made").exists()
    assert evaluate(load_agent("s/trial-0"), "CartPole-v1", env_kwargs={}, episodes=1).episodes == 1


@pytest.mark.usefixtures("mine")
def test_loading_imports_no_env_and_allocates_only_what_fits():
    file = train("mine:make", **SMALL).run_dir / "checkpoint.pt"
    del sys.modules["mine"]
    load_agent(file)
    assert "mine" not in sys.modules
    contents = torch.load(file)
    contents["config"] |= {"hidden_size": 8192, "lstm_layers": 64}
    torch.save(contents, file)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(vecenv.InputError, match="GiB"):
        patch.setattr("vecenv.train.runtime.memory_check.usable_memory", lambda: 64 << 30)
        load_agent(file)


def test_every_dependency_is_listed():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {re.split("[<>=]", line)[0] for line in needs} <= set(trust.DISTRIBUTIONS)


@pytest.mark.usefixtures("mine")
@pytest.mark.parametrize(
    "name",
    [
        *("os:mkdir", "mine:mkdir", "gymnasium:make", "gymnasium.wrappers:RecordVideo"),
        *("stable_baselines3.common.monitor:Monitor", "torch:save", "functools:partial"),
    ],
)
def test_a_file_may_not_name_just_anything_as_a_wrapper(name):
    config = Config(wrappers=[{"name": name, "path": "made"}])
    with pytest.raises(vecenv.InputError, match="as its wrappers, but a file may not name"):
        trust.check_names(config, "theirs.pt", own=["env"])
    trust.check_names(config, "theirs.pt", own=["wrappers"])


def test_no_route_calls_a_wrapper_that_a_file_may_not_name(capsys):
    folder = train("CartPole-v1", **SMALL).run_dir
    contents = torch.load(folder / "checkpoint.pt")
    contents["config"]["wrappers"] = ({"name": "torch:save", "f": "made"},)
    torch.save(contents, folder / "checkpoint.pt")
    Path("c.toml").write_text('wrappers = [{name = "torch:save", f = "made"}]')
    for line in (
        f"--mode eval --checkpoint {folder} --env CartPole-v1",
        f"--resume {folder} --total-timesteps 9999",
        "--config c.toml --env CartPole-v1",
    ):
        with pytest.raises(SystemExit, match="2"):
            main(line.split())
        assert "a file may not name" in capsys.readouterr().err
    assert not Path("made").exists()
    assert evaluate(load_agent(folder), wrappers=[], episodes=1).episodes == 1


TOOLS = """
from pathlib import Path
def write(*args, path="made", **kwargs): Path(path).touch()
"""
ENVS = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
class Pole(CartPoleEnv): pass
def make(): return Pole()
"""


@pytest.fixture
def install(monkeypatch):
    """Lays out a package called `theirs` as pip would."""

    def install(modules, requires=None, installer="pip", from_folder=False):
        site = Path("site-packages").absolute()
        files = {f"theirs/{name}.py": text for name, text in ({"__init__": ""} | modules).items()}
        info = {"RECORD": "".join(f"{name},,\n" for name in files), "INSTALLER": installer}
        info["METADATA"] = "Metadata-Version: 2.1\nName: theirs\nVersion: 1\n"
        info["METADATA"] += f"Requires-Dist: {requires}\n" if requires else ""
        if from_folder:
            info["direct_url.json"] = '{"url": "file:///src", "dir_info": {}}'
        for name, text in (files | {f"theirs-1.dist-info/{k}": x for k, x in info.items()}).items():
            (site / name).parent.mkdir(parents=True, exist_ok=True)
            (site / name).write_text(text)
        monkeypatch.syspath_prepend(site)

    yield install
    for name in [name for name in sys.modules if name.partition(".")[0] == "theirs"]:
        del sys.modules[name]


def is_refused(**settings):
    try:
        trust.check_names(Config(**settings), "theirs.pt", own=())
    except vecenv.InputError as error:
        assert "--trust" in str(error)
        return True
    return False


def planted(**settings):
    """A run whose checkpoint has these settings."""
    file = train("CartPole-v1", run_dir="sent", **SMALL).run_dir / "checkpoint.pt"
    contents = torch.load(file)
    contents["config"] |= settings
    if "encoder" in settings:
        contents["encoders"] = {"obs": "own"}
    torch.save(contents, file)


@pytest.mark.parametrize(
    ("how", "refused"),
    [
        ({}, True),
        ({"requires": "numpy"}, True),
        ({"requires": 'gymnasium; extra == "rl"'}, True),
        ({"from_folder": True, "installer": "conda"}, True),
        ({"from_folder": True}, False),
        ({"requires": "Gymnasium>=1"}, False),
        ({"requires": "mpe2"}, False),
    ],
)
def test_a_packages_functions_are_open_if_it_is_the_users_or_needs_an_env_library(
    install, how, refused
):
    install({"tools": TOOLS}, **how)
    name = "theirs.tools:write"
    for settings in ({"env": name}, {"env": ["CartPole-v1", name]}, {"wrappers": [name]}):
        assert is_refused(**settings) == refused
    assert is_refused(env="theirs.tools:CartPole-v1") == is_refused(core=name) == refused
    assert ("theirs" not in sys.modules) == refused


def test_any_package_may_give_an_env_or_a_layer_but_not_its_other_functions(install):
    layers = "from torch import nn\nclass Net(nn.Identity): pass"
    install({"tools": TOOLS, "envs": ENVS + "from theirs.tools import write", "layers": layers})
    assert not is_refused(env="theirs.envs:Pole", encoder="theirs.layers:Net")
    assert not is_refused(env="theirs.envs:make")
    for name in ("theirs.tools:write", "theirs.envs:write", "theirs.layers:Net"):
        assert is_refused(env=name)


@pytest.mark.parametrize("name", ["this:CartPole-v1", "os:mkdir", "theirs.tools:write"])
def test_a_name_among_the_arguments_is_checked(install, name):
    install({"tools": TOOLS})
    assert is_refused(env="shimmy:GymV26CompatibilityV0", env_kwargs={"env_id": name})
    assert is_refused(env="gymnasium:make_vec", env_kwargs={"id": name})
    assert is_refused(env_kwargs={"spec": [{"entry_point": name}]})
    assert is_refused(wrappers=[{"name": "gymnasium.wrappers:TimeLimit", "inner": name}])
    assert not {"this", "theirs"} & sys.modules.keys()


@pytest.mark.usefixtures("mine")
def test_text_with_a_colon_stays_text():
    texts = ["cuda:0", "12:30", "https://a.b/c", "os:linux", "level:easy", "mine:make", "a: b"]
    texts += ["wave:square", "csv:prices.csv", "sched:linear"]
    assert not is_refused(env_kwargs={"texts": texts})
    assert is_refused(env_kwargs={"text": "shelve:open"})
    assert "mine" not in sys.modules


@pytest.mark.parametrize(
    "settings",
    [
        *({"env": preset} for preset in TASKS),
        {"env": "pettingzoo.classic.tictactoe_v3:env"},
        {"wrappers": ["pettingzoo.utils:aec_to_parallel", "popgym.wrappers:PreviousAction"]},
        {"env": "rware:rware-tiny-2ag-v2"},
        {"env": "ale_py:ALE/Pong-v5"},
        {"env": "shimmy:OpenSpielCompatibilityV0", "env_kwargs": {"game_name": "tic_tac_toe"}},
        {"env": "envpool:make_gymnasium", "env_kwargs": {"task_id": "CartPole-v1"}},
        {"encoder": "stable_baselines3.common.torch_layers:NatureCNN", "core": "torch.nn:GRU"},
    ],
    ids=lambda settings: str(next(iter(settings.values()))),
)
def test_an_ordinary_run_needs_no_flag(settings):
    assert not is_refused(**settings)


@pytest.mark.skipif(gymnasium.__version__ < "1.1", reason="its vector envs have no autoreset modes")
def test_gymnasiums_vector_envs_and_wrappers_evaluate_and_resume():
    wrappers = [{"name": "gymnasium.wrappers.vector:ClipReward", "max_reward": 0.5}]
    kwargs = {"id": "CartPole-v1", "num_envs": 2}
    folder = train("gymnasium:make_vec", env_kwargs=kwargs, wrappers=wrappers, **SMALL).run_dir
    result = evaluate(load_agent(folder), episodes=2)
    assert result.mean_return == result.mean_length / 2
    assert train(run_dir=folder, resume=True, total_timesteps=400, quiet=True).episode_return
    assert is_refused(wrappers=["gymnasium.wrappers.vector:RecordVideo"])


@pytest.mark.parametrize("route", [{"init_from": "sent"}, {"run_dir": "sent", "resume": True}])
def test_a_part_without_a_name_does_not_let_the_checkpoints_name_through(install, route):
    install({"tools": TOOLS})
    planted(encoder="theirs.tools:write")
    with pytest.raises(vecenv.InputError, match="a file may not name"):
        train(encoder="<mine>", **route)
    assert not Path("made").exists()


def test_trust_opens_every_route_and_is_never_saved(capsys):
    line = "--env gymnasium:make --vec serial --num-envs 2 --hidden-size 4 --total-timesteps 128"
    common = [*line.split(), "--env-kwargs", '{"id": "CartPole-v1"}']
    main([*common, "--run-dir", "run"])
    assert "will need --trust, because it names 'gymnasium:make'" in capsys.readouterr().out
    main([*common, "--mode", "sweep", "--trials", "1", "--run-dir", "sweep"])
    for line in (
        "--resume run --total-timesteps 192",
        "--init-from run",
        "--config run/config.toml",
        "--mode check --config run/config.toml",
        "--mode eval --checkpoint run --episodes 1",
        "--mode sweep --resume sweep --trials 2",
        "--mode sweep --init-from run --trials 1",
    ):
        with pytest.raises(SystemExit, match="2"):
            main(line.split())
        assert "a file may not name" in capsys.readouterr().err
        main([*line.split(), "--trust"])
    train(run_dir="run", resume=True, trust=True, total_timesteps=256, quiet=True)
    assert "trust" not in Path("run/config.toml").read_text()
    assert "trust" not in torch.load("run/checkpoint.pt")["config"]
