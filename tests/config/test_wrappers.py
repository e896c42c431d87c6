"""--wrappers and --preset, from each place that settings come from."""

import json
from pathlib import Path

import gymnasium
import pytest
from PIL import Image

import vecenv
from vecenv.cli import main
from vecenv.config.files import read_toml
from vecenv.config.launch import make_envs
from vecenv.config.settings import configure
from vecenv.presets.hyperparameters import PRESETS
from vecenv.train import evaluate, load_agent, train

SMALL = {"num_envs": 2, "hidden_size": 4, "total_timesteps": 1, "quiet": True}
LIMIT = {"name": "gymnasium.wrappers:TimeLimit", "max_episode_steps": 3}
ADD, TIMES = "tests.envs:AddToReward", "tests.envs:ScaleReward"


def test_wrappers_apply_in_order_to_every_env(backend):
    for wrappers, reward in (([ADD, TIMES], 4), ([TIMES, {"name": ADD, "amount": 5}], 7)):
        settings = {"env": "cartpole", "vec": backend, "num_envs": 2, "wrappers": wrappers}
        with make_envs(configure(settings)) as envs:
            envs.reset(seed=0)
            assert envs.step([0, 0]).rewards.tolist() == [reward] * 2


@pytest.mark.parametrize("source", ["flags", "file", "classes"])
def test_evaluation_video_and_resume_need_no_flags(source, capsys):
    common = "--env CartPole-v1 --vec serial --num-envs 2 --total-timesteps 1 --run-dir run"
    if source == "flags":
        main([*common.split(), "--wrappers", json.dumps(LIMIT), ADD])
    elif source == "file":
        Path("c.toml").write_text(
            f'wrappers = [{{name = "{LIMIT["name"]}", max_episode_steps = 3}}, "{ADD}"]'
        )
        main([*common.split(), "--config", "c.toml"])
    else:
        from tests.envs import AddToReward

        wrappers = [LIMIT | {"name": gymnasium.wrappers.TimeLimit}, AddToReward]
        train("CartPole-v1", wrappers=wrappers, vec="serial", run_dir="run", **SMALL)
    capsys.readouterr()
    main(["--mode", "eval", "--checkpoint", "run", "--json", "--gif", "a.gif"])
    assert json.loads(capsys.readouterr().out)["mean_return"] == 6
    assert Image.open("a.gif").n_frames <= 5 * 4
    assert train(run_dir="run", resume=True, total_timesteps=300, quiet=True).episode_return == 6
    assert configure(read_toml("run/config.toml")).wrappers[1] == ADD


def test_wrappers_apply_to_a_factory_and_to_a_list_of_them():
    for env in (lambda: gymnasium.make("CartPole-v1"), ["CartPole-v1"] * 2):
        agent = train(env, wrappers=[LIMIT], vec="serial", **SMALL).agent
        assert evaluate(agent, env, episodes=2).mean_return == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"wrappers": ADD}, "must be a list"),
        ({"wrappers": ["TimeLimit"]}, 'must be "module:Name"'),
        ({"wrappers": [{"max_episode_steps": 3}]}, "or a table such as"),
        ({"wrappers": ["gymnasium.wrappers:TimeLimt"]}, "no such class.*TimeLimit"),
        ({"wrappers": ["nowhere:Thing"]}, "wrapper 'nowhere:Thing' needs the module"),
        ({"wrappers": [lambda env: env]}, "define it in a module, or apply it in the env's"),
        ({"wrappers": [LIMIT | {"max_episode_steps": {3}}]}, "wrappers cannot hold a set"),
        ({"wrappers": [LIMIT], "native": True}, "leave out --native"),
        ({"wrappers": [LIMIT["name"]]}, "max_episode_steps"),
        ({"wrappers": ["builtins:print"]}, "returned None"),
        ({"preset": "mujocco"}, "preset must be one of.*mujoco"),
        ({"preset": "atari"}, "for ALE's games.*not CartPoleEnv"),
        ({"preset": "carracing"}, "for CarRacing, not CartPoleEnv"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(settings, message):
    with pytest.raises(vecenv.VecEnvError, match=message):
        train("CartPole-v1", vec="serial", **SMALL, **settings)
    assert not Path("runs").exists()


def test_a_family_comes_between_the_envs_preset_and_the_users_settings():
    config = configure({"env": "pendulum", "preset": "mujoco", "num_envs": 3})
    assert (config.num_envs, config.gamma) == (3, PRESETS["mujoco"]["gamma"])
    assert configure({"env": "pong"}) == configure({"env": "pong", "preset": "atari"})


def test_a_run_keeps_its_family():
    folder = train("InvertedPendulum-v5", preset="mujoco", vec="serial", **SMALL).run_dir
    assert load_agent(folder)._config.preset == "mujoco"
    with pytest.raises(vecenv.InputError, match="cannot change preset"):
        train(run_dir=folder, resume=True, preset=None)
