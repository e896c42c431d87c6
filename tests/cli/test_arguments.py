import shlex
from pathlib import Path

import pytest

from vecenv.cli.arguments import Command, parse


@pytest.mark.parametrize(
    ("line", "options", "settings"),
    [
        ("", {}, {}),
        (
            "--num_envs=1_000 --gamma .5 --seed 2 --seed 3",
            {},
            {"num_envs": 1000, "gamma": 0.5, "seed": 3},
        ),
        ("--num-workers None --no_anneal_lr", {}, {"num_workers": None, "anneal_lr": False}),
        ("--drop-keys=a b_c --native", {}, {"drop_keys": ("a", "b_c"), "native": True}),
        ("--drop-keys", {}, {"drop_keys": ()}),
        (
            """--env-kwargs='{"a_b": "="}' --env None""",
            {},
            {"env_kwargs": {"a_b": "="}, "env": "None"},
        ),
        (
            """--env-kwargs '{"size": (4, 5), "on": true, "names": {1: None}}'""",
            {},
            {"env_kwargs": {"size": (4, 5), "on": True, "names": {1: None}}},
        ),
        (
            """--wrappers '{"name": "a:B", "shape": (2,)}'""",
            {},
            {"wrappers": ({"name": "a:B", "shape": (2,)},)},
        ),
        ("--mode eval --trust", {"mode": "eval", "trust": True}, {}),
        ("--resume a", {"resume": True, "run_dir": Path("a")}, {}),
        ("--resume --run-dir a", {"resume": True, "run_dir": Path("a")}, {}),
        ("--resume --no-resume --run-dir None", {}, {}),
        ("--mode eval --json --episodes 3", {"mode": "eval", "json": True, "episodes": 3}, {}),
    ],
)
def test_only_what_the_user_wrote_is_given(line, options, settings):
    assert parse(shlex.split(line)) == (Command(**options), settings)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num-workers two", "--num-workers: invalid int value: 'two'"),
        ("--env-kwargs {a}", "--env-kwargs: '{a}' is not JSON"),
        ("--env-kwargs {1:print(2)}", "nor a Python literal"),
        ("--mode trian", "--mode: invalid choice: 'trian'"),
        ("--seed", "--seed: expected one argument"),
        ("cartpole", "no flag cartpole"),
    ],
)
def test_a_wrong_word_is_named(line, message):
    with pytest.raises(ValueError, match=message):
        parse(line.split())


def test_help_shows_the_defaults_of_the_chosen_preset(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse(["--env", "pendulum", "--env-kwargs", '{"a": "5%"}', "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "Passes over each batch. (default: 8)" in text
    assert "5%" in text
