"""A setting that the user asked for applies, or is warned of."""

import warnings
from dataclasses import asdict
from pathlib import Path

import pytest
from torch import nn

from vecenv.cli import main
from vecenv.config.settings import configure
from vecenv.train import train
from vecenv.train.model.cores.gru import GRU

SMALL = {"vec": "serial", "num_envs": 2, "hidden_size": 4, "total_timesteps": 1, "quiet": True}
FLAGS = "--vec serial --num-envs 2 --hidden-size 4 --total-timesteps 1"
GRID = {"env": "MiniGrid-Empty-5x5-v0"}


def linear():
    return nn.Linear(4, 4)


def ignored(function, *args, **kwargs):
    """The settings that a call warns of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args, **kwargs)
    messages = [str(warning.message) for warning in caught]
    return sorted(text.partition("=")[0] for text in messages if "has no effect" in text)


@pytest.mark.parametrize(
    ("beside", "asked"),
    [
        ({}, {"num_workers": 2, "max_restarts": 1, "max_lag": 2}),
        ({}, {"eval_episodes": 3, "snapshot_every": 5, "text_bytes": 9, "max_items": 9}),
        ({}, {"center_images": True, "scale_rare_ids": True, "convolve_boards": True}),
        ({}, {"condition_on_text": True}),
        (GRID | {"drop_keys": ["mission"]}, {"condition_on_text": True}),
        (GRID | {"condition_on_text": True, "scale_rare_ids": True}, {}),
        ({"core": "gru"}, {"forget_bias": 2}),
        ({"lstm_layers": 0}, {"forget_bias": 2, "core": "gru"}),
        ({"core": GRU(4, 1)}, {"forget_bias": 2, "lstm_layers": 0}),
        ({"encoder": linear}, {"encoders": {"obs": "vector"}, "center_images": False}),
        ({"segment_length": 1}, {"gae_lambda": 0.5}),
        ({"env_batch_size": 1, "max_lag": 2, "forget_bias": 2, "lstm_layers": 2}, {}),
        ({"eval_every": 64, "eval_episodes": 1, "value_init": "zero"}, {}),
        (GRID | {"scale_rare_ids": True, "text_bytes": 64}, {}),
        (GRID | {"center_images": True, "encoders": {"image": "image-hwc"}}, {}),
        (GRID | {"preset": "minigrid", "core": "gru"}, {}),
        ({"core": "gru", "forget_bias": 0.0, "max_restarts": 0, "num_workers": None}, {}),
    ],
)
def test_only_a_setting_that_was_asked_for_and_cannot_apply_is_warned_of(beside, asked):
    assert ignored(train, **({"env": "CartPole-v1"} | SMALL | beside | asked)) == sorted(asked)


def test_the_warning_says_why():
    with pytest.warns(UserWarning, match=r"forget_bias=2.0 has no effect, because .* GRU"):
        train("CartPole-v1", core="gru", forget_bias=2, **SMALL)


def test_what_starts_a_network_has_no_effect_on_a_trained_one():
    first = {"forget_bias": 1, "value_init": "zero"}
    assert ignored(train, "CartPole-v1", run_dir="run", **first, **SMALL) == []
    assert ignored(train, init_from="run", **first, **SMALL) == sorted(first)
    assert ignored(train, init_from="run", quiet=True) == []
    assert ignored(train, run_dir="run", resume=True, **first, **SMALL) == []
    changed = {"forget_bias": 2, "init_from": "run", "exploration_bonus": 0.1}
    assert ignored(train, run_dir="run", resume=True, **changed, **SMALL) == sorted(changed)


def test_a_repeated_run_is_warned_of_what_somebody_chose_and_of_nothing_else():
    Path("mine.toml").write_text('env = "CartPole-v1"\nmax_lag = 2')
    assert ignored(main, f"--config mine.toml {FLAGS} --run-dir run".split()) == ["max_lag"]
    again = ["--config", "run/config.toml"]
    assert ignored(main, again) == ["max_lag"]
    saved = Path("run/config.toml")
    saved.write_text(saved.read_text().replace("max_lag = 2", "max_lag = 4"))
    assert ignored(main, again) == []
    assert ignored(main, [*again, "--eval-episodes", "3"]) == ["eval_episodes"]
    settings = asdict(configure({"env": "CartPole-v1", "vec": "serial"}))
    assert ignored(train, quiet=True, **settings | {"total_timesteps": 1}) == []


def test_a_sweep_warns_of_what_the_user_gave():
    line = (
        f"--mode sweep --trials 1 --env cartpole {FLAGS} --snapshot-every 5 --total-timesteps 256"
    )
    assert ignored(main, line.split()) == ["snapshot_every"]


def test_a_sweep_does_not_search_a_setting_that_has_no_effect(capsys):
    line = f"--mode sweep --trials 1 --env cartpole {FLAGS} --total-timesteps 256"
    assert ignored(main, [*line.split(), "--segment-length", "1"]) == []
    assert "gae_lambda" not in capsys.readouterr().out


def test_a_mode_that_trains_nothing_warns_of_a_flag_for_training():
    with pytest.warns(UserWarning, match="--gamma has no effect on --mode check"):
        main(["--mode", "check", "--env", "cartpole", "--vec", "serial", "--gamma", "0.5"])
