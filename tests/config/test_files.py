"""What a run writes in config.toml repeats it."""

import json
import math
import tomllib
from pathlib import Path

import gymnasium
import pytest
import tomli_w
import torch

import vecenv
from tests.processes import ROOT
from vecenv.cli import main
from vecenv.config.files import read_toml
from vecenv.config.formats import RUN_FORMAT
from vecenv.config.settings import Config, configure
from vecenv.train import evaluate, load_agent, train
from vecenv.train.saving import checkpoint

SMALL = {"vec": "serial", "hidden_size": 4, "segment_length": 8, "total_timesteps": 64}
ODD_VALUES = {
    "size": (4, 5),
    "nested": [(), [], {}, ((1,), None), {"b": {}, "a": 1}],
    "nothing": None,
    "by_number": {1: "a", (2, 3): None, None: True},
    "lookalike": {"__tuple__": [1]},
    "numbers": (math.inf, math.nan, -0.0, 1e-300, 2**70, True),
    'a "key"\n': "é\x7f\r\n\\",
}


def read(text):
    Path("c.toml").write_text(text, encoding="utf-8")
    return configure(read_toml("c.toml"))


def losses(folder):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["value_loss"] for line in lines]


class Shaped(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, shape, rewards, limit):
        assert limit is None
        self.observation_space, self.rewards = gymnasium.spaces.Box(0, 1, (2,) + shape), rewards  # noqa: RUF005

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low, {}

    def step(self, action):
        return self.observation_space.low, self.rewards[int(action)], True, False, {}


def test_every_plain_value_reads_back_with_its_type_and_order():
    config = Config(env_kwargs=ODD_VALUES, wrappers=[{"name": "a:B", **ODD_VALUES}, "c:D"])
    assert repr(read(config.to_toml())) == repr(config)


def test_a_runs_config_repeats_it_as_a_file_and_as_keywords():
    kwargs = {"shape": (3,), "rewards": {0: 1.0, 1: 2.0}, "limit": None}
    train(Shaped, env_kwargs=kwargs, run_dir="first", quiet=True, **SMALL)
    main(["--config", "first/config.toml", "--run-dir", "again"])
    train(run_dir="third", quiet=True, **tomllib.loads(Path("first/config.toml").read_text()))
    for folder in ("again", "third"):
        assert Path(folder, "config.toml").read_text() == Path("first/config.toml").read_text()
        assert losses(folder) == losses("first")


@pytest.mark.parametrize("release", [1, 2])
def test_a_releases_table_as_keywords_means_what_its_file_does(release):
    text = (ROOT / f"tests/fixtures/release-{release}/runs/continuous/config.toml").read_text()
    train(run_dir="again", quiet=True, **tomllib.loads(text))
    assert read(Path("again/config.toml").read_text()) == read(text)


def test_a_runs_table_takes_an_env_and_an_encoder_as_objects():
    train("CartPole-v1", run_dir="first", quiet=True, **SMALL)
    table = tomllib.loads(Path("first/config.toml").read_text())
    table["env"] = lambda: gymnasium.make("CartPole-v1")
    train(run_dir="again", quiet=True, **table)
    assert losses("again") == losses("first")
    assert train(encoder=torch.nn.Linear(4, 3), quiet=True, **table).agent


def test_a_long_file_that_was_written_by_hand_is_not_taken_for_an_old_one():
    old = (ROOT / "tests/fixtures/release-1/runs/continuous/config.toml").read_text()
    table = tomllib.loads(old)
    del table["drop_keys"], table["encoders"], table["text_bytes"]
    assert read(tomli_w.dumps(table)).value_init == "rewards"


def test_a_sweeps_files_keep_tuples():
    kwargs = "{'shape': (3,), 'rewards': {0: 1, 1: 2}, 'limit': None}"
    line = f"--mode sweep --env {__name__}:Shaped --vec serial --total-timesteps 64 --run-dir s"
    main([*line.split(), "--trials", "1", "--env-kwargs", kwargs])
    main(["--mode", "sweep", "--resume", "s", "--trials", "2"])
    assert repr(read_toml("s/best.toml")["env_kwargs"]) == kwargs


def test_a_presets_value_that_was_turned_off_stays_off():
    config = configure({"env": "pong", "preset": None, "reward_clip": None})
    assert read(config.to_toml()) == config


@pytest.mark.parametrize("release", [None, 1, 2])
def test_deleting_a_line_changes_only_that_setting(release):
    text = configure({"env": "bipedal", "env_kwargs": {"a": (1, 2)}, "seed": 4}).to_toml()
    if release:
        text = (ROOT / f"tests/fixtures/release-{release}/runs/continuous/config.toml").read_text()
    whole, lines = vars(read(text)), text.splitlines(keepends=True)
    for index, line in enumerate(lines):
        if (name := line.partition(" = ")[0]) in (*whole, "format"):
            rest = vars(read("".join(lines[:index] + lines[index + 1 :])))
            assert {key for key in whole if rest[key] != whole[key]} <= {name}


@pytest.mark.parametrize("run", ["release-2/runs/grid", "run-format-7/grid"])
def test_a_file_from_before_boards_gives_none(run):
    assert not read((ROOT / "tests/fixtures" / run / "config.toml").read_text()).convolve_boards


def test_a_file_that_says_its_format_is_not_taken_for_an_old_one():
    old = (ROOT / "tests/fixtures/release-1/runs/continuous/config.toml").read_text()
    assert (read(old).value_init, read(old).center_images) == ("zero", False)
    new = read(f"format = {RUN_FORMAT}\n{old}")
    assert (new.value_init, new.center_images, new.min_return_std) == ("rewards", True, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"format = {RUN_FORMAT + 1}\nnew_setting = 1", "newer than this vecenv's"),
        ('format = "5"', "format must be a whole number"),
        ("format = 2", "format must be a whole number, 5 or more"),
        ("env_kwargs = {a = {__tuple__ = 3}}", "write a tuple as"),
        ("env_kwargs = {a = {__dict__ = [[[], 1]]}}", "write a tuple as"),
        ("env_kwargs = {a = {__none__ = true, b = 1}}", "write a tuple as"),
        ("trust = true", "no setting 'trust'"),
    ],
)
def test_what_cannot_be_read_is_refused(text, message):
    with pytest.raises(vecenv.InputError, match=f"c.toml.*{message}"):
        read(text)


def test_what_config_toml_could_not_repeat_is_refused_at_the_start():
    loop = []
    loop.append(loop)
    for value, message in (("x" * 2**20, "config.toml may"), (loop, "itself"), ("\udcff", "UTF")):
        with pytest.raises(vecenv.InputError, match=f"env_kwargs.*{message}"):
            train("CartPole-v1", env_kwargs={"a": value}, **SMALL)
    assert not Path("runs").exists()


def test_a_list_of_ids_evaluates_resumes_and_repeats():
    ids = ["MiniGrid-Empty-5x5-v0", "minigrid:MiniGrid-Empty-6x6-v0"]
    train(ids, env_kwargs={"max_steps": 5}, run_dir="first", quiet=True, **SMALL)
    assert tomllib.loads(Path("first/config.toml").read_text())["env"] == ids
    agent = load_agent("first")
    assert evaluate(agent, episodes=4) == evaluate(agent, ids, episodes=4)
    main(["--config", "first/config.toml", "--run-dir", "again"])
    assert losses("again") == losses("first")

    widths = []

    def look(run):
        widths[:] = run.envs.get_attr("width")

    train(run_dir="first", resume=True, total_timesteps=96, num_envs=4, callback=look, quiet=True)
    assert widths == [5, 6, 5, 6]
    with pytest.warns(UserWarning, match="num_envs=3 is not a multiple of the 2 entries"):
        evaluate(agent, episodes=6, num_envs=3)
    assert checkpoint.load("first").config.env == checkpoint.load("again").config.env
