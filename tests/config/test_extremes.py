"""Whatever the settings' table allows trains, or is refused by name."""

import sys
from dataclasses import fields
from pathlib import Path

import pytest

import vecenv
from vecenv.config.fields import field_type
from vecenv.config.settings import Config
from vecenv.train import load_agent, train

SMALL = {"vec": "serial", "num_envs": 2, "hidden_size": 4, "segment_length": 4}
NUMBERS = [field for field in fields(Config) if field_type(field).base in (int, float)]
# At their upper limits these train, but for minutes.
SLOW = ("num_envs", "hidden_size", "update_epochs")


def extremes(field):
    kind = field_type(field)
    beyond = [10**400] if kind.base is int else [5e-324, sys.float_info.max, -sys.float_info.max]
    limits = [] if field.name in SLOW else [limit.edge for limit in kind.limits if limit.edge]
    return dict.fromkeys(beyond + limits)


@pytest.mark.filterwarnings("ignore:.*has no effect")
@pytest.mark.parametrize("field", NUMBERS, ids=lambda field: field.name)
def test_an_extreme_number_trains_or_is_refused_by_name(field):
    for value in extremes(field):
        for compiled in (True, False):
            settings = SMALL | {"compiled": compiled, "quiet": True, field.name: value}
            try:
                result = train("CartPole-v1", callback=lambda run: run.stop(), **settings)
            except vecenv.VecEnvError as error:
                assert field.name in str(error), value
            else:
                assert getattr(load_agent(result.run_dir)._config, field.name) == value


def test_numbers_that_mean_no_limit_stay_valid():
    never = {"checkpoint_seconds": 1e99, "max_grad_norm": 1e99, "clip_coef": 1e9}
    config = Config(total_timesteps=10**20, max_lag=sys.maxsize, reward_clip=1e30, **never)
    assert config.total_timesteps == 10**20


@pytest.mark.parametrize("name", ["run_dir", "init_from"])
def test_a_path_that_is_not_utf8_is_refused(name):
    with pytest.raises(vecenv.InputError, match=f"{name} must be valid UTF-8"):
        train("CartPole-v1", **SMALL, **{name: Path("caf\udce9")})
    assert not any(Path().iterdir())


def test_the_atari_preset_refuses_continuous_actions():
    with pytest.raises(vecenv.VecEnvError, match=r"atari preset .* needs discrete actions"):
        train("ALE/Pong-v5", preset="atari", env_kwargs={"continuous": True}, **SMALL)
