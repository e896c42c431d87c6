import math
from pathlib import Path

import numpy as np
import pytest

from vecenv.cli.arguments import parse
from vecenv.config.files import read_toml
from vecenv.config.keywords import TrainKeywords
from vecenv.config.launch import factory_for
from vecenv.config.settings import Config, configure
from vecenv.presets.tasks import TASKS

TEXT = """# é
env = "minigrid"
seed = 5
gamma = 0.5
total_timesteps = 1e4
[env_kwargs]
max_steps = 9
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_flags_override_the_file_which_overrides_the_preset(encoding, newline):
    Path("c.toml").write_text(TEXT, encoding, newline=newline)
    config = configure(parse(["--config=c.toml", "--seed", "7", "--no-anneal-lr"])[1])
    assert (config.seed, config.gamma, config.total_timesteps) == (7, 0.5, 10_000)
    assert (config.num_envs, config.drop_keys, config.anneal_lr) == (48, ("mission",), False)
    assert config.env_kwargs == {"max_steps": 9}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"lerning_rate = 1", "no setting 'lerning_rate'. Did you mean 'learning_rate'"),
        (b"[train]\nseed = 1", "no setting 'train'"),
        (b'seed = "1"', "seed must be a whole number, got '1'"),
        (b"num_envs = 2.5", "num_envs must be a whole number"),
        (b"anneal_lr = 1", "must be true or false"),
        (b'drop_keys = "mission"', "must be a list"),
        (b'vec = "seriel"', "Did you mean 'serial'"),
        (b"gamma = 1.5", "at most 1"),
        (b"seed = 1\ngamma = 0,9", "line 2"),
        (b"# \xe9", "not UTF-8"),
        (b"#" * 2_000_000, "at most 1,048,576 bytes"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_wrong_file_is_refused_by_name(data, message):
    Path("c.toml").write_bytes(data)
    with pytest.raises(ValueError, match=f"c.toml.*{message}"):
        read_toml("c.toml")


@pytest.mark.parametrize("preset", TASKS)
def test_a_saved_config_reads_back_the_same(preset):
    config = configure({"env": preset, "env_kwargs": {"a b": ['"', {"c": 1.5}]}})
    Path("c.toml").write_text(config.to_toml())
    assert Config().updated(read_toml("c.toml")) == config


def test_numpy_numbers_and_whole_floats_become_plain_settings():
    config = Config(
        num_envs=np.int32(3), gamma=np.float32(0.5), seed=4.0, ent_coef=1, drop_keys=["a"]
    )
    values = (config.num_envs, config.gamma, config.seed, config.ent_coef, config.drop_keys)
    assert repr(values) == "(3, 0.5, 4, 1.0, ('a',))"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_envs": True}, "num_envs must be a whole number, got True"),
        ({"num_envs": None}, "num_envs must be a whole number, got None"),
        ({"num_workers": 0}, "num_workers must be above 0, got 0"),
        ({"seed": -1}, "seed must be 0 or more, got -1"),
        ({"seed": 2**70}, "seed must be at most 4294967295"),
        ({"timeout": math.inf}, "timeout must be a number, got inf"),
        ({"gamma": math.nan}, "gamma must be a number, got nan"),
        ({"drop_keys": [1]}, "drop_keys must be a list of strings"),
        ({"env_kwargs": [1]}, "env_kwargs must be a table"),
    ],
)
def test_a_value_outside_its_field_is_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        Config(**settings)


def test_every_setting_is_a_typed_keyword_of_train():
    named = {"env", "encoder"}  # parameters of their own
    assert TrainKeywords.__annotations__.keys() | named == vars(Config()).keys()


@pytest.mark.parametrize(
    ("settings", "num_envs"),
    [
        ({}, 128),
        ({"batch_size": 1024}, 16),
        ({"batch_size": 2048}, 32),
        ({"batch_size": 16384}, 128),
        ({"batch_size": 1024, "num_envs": 64}, 64),
    ],
)
def test_a_presets_envs_give_way_to_a_smaller_batch(settings, num_envs):
    assert configure({"env": "bipedal"} | settings).num_envs == num_envs


def test_a_preset_that_is_given_as_the_env_is_named_as_one():
    with pytest.raises(ValueError, match="'atari' is a preset: give it as --preset"):
        factory_for("atari")
