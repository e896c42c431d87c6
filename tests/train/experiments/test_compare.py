import json
import shutil
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from PIL import Image, ImageColor

from tests.processes import ROOT
from vecenv.cli import main
from vecenv.config.settings import Config
from vecenv.train import train


def write_run(name, slope, updates=10, size=100, logged=lambda n: {}, **settings):
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    (folder / "config.toml").write_text(Config(**settings).to_toml())
    lines = (
        {"step": size * n, "seconds": n, "episode_return": 0, "recent_return": slope * n}
        | ({"eval_return": -n} if n % 5 == 0 else {})
        | logged(n)
        for n in range(1, updates + 1)
    )
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines) + '{"st')


@pytest.fixture
def runs():
    for seed in (1, 2, 3):
        write_run(f"a{seed}", seed, seed=seed, gamma=0.9, tensorboard=seed == 1)
        write_run(f"b{seed}", 5 + seed, updates=7 + seed, seed=seed, gamma=0.5)


@pytest.mark.usefixtures("runs")
def test_two_settings_with_three_seeds_are_two_lines_with_bands_and_a_table(capsys):
    main(["--mode", "compare", "--runs", "runs", "runs/a1", "--output", "out.png"])
    _, first, second, _ = (line.split() for line in capsys.readouterr().out.splitlines())
    assert first == ["gamma=0.9", "3", "1,000", "20", "10", "to", "30", "10", "10", "30", "10"]
    assert second == ["gamma=0.5", "3", "800", "56", "48", "to", "64", "8", "48", "64", "9"]
    pixels, heights = np.asarray(Image.open("out.png").convert("RGB"))[:450].astype(float), []
    for colour in map(np.array, map(ImageColor.getrgb, ("#0072b2", "#d55e00"))):
        band = 255 + (colour - 255) * 0.18
        assert (np.abs(pixels - band).max(-1) < 3).sum() > 5000
        heights.append(np.nonzero(np.abs(pixels - colour).max(-1) < 30)[0].mean())
    assert heights[0] > heights[1]  # the second is the better, and so nearer the top


@pytest.mark.parametrize(("layers", "groups"), [(1, 1), (0, 2)])
def test_whole_segments_tells_runs_apart_only_where_it_has_an_effect(capsys, layers, groups):
    for seed in (1, 2):
        write_run(f"a{seed}", 1, seed=seed, lstm_layers=layers, whole_segments=seed == 1)
    main(["--mode", "compare", "--runs", "runs", "--output", "out.png"])
    _heading, *rows, _wrote = capsys.readouterr().out.splitlines()
    assert len(rows) == groups


def test_a_run_without_memory_is_not_labelled_with_a_core(capsys):
    write_run("gru", 1, core="gru")
    write_run("plain", 1, lstm_layers=0)
    main(["--mode", "compare", "--runs", "runs", "--json"])
    labels = [set(group["label"].split()) for group in json.loads(capsys.readouterr().out)]
    assert labels == [{"core=gru", "lstm_layers=1"}, {"core=none", "lstm_layers=0"}]


@pytest.mark.usefixtures("runs")
def test_any_metric_and_release_1s_runs_can_be_compared(capsys):
    main(["--mode", "compare", "--runs", "runs", "--metric", "eval_return", "--json"])
    assert [(g["step"], g["mean"]) for g in json.loads(capsys.readouterr().out)] == [
        (1000, -10),
        (500, -5),
    ]
    main(["--mode", "compare", "--runs", str(ROOT / "tests/fixtures/release-1/runs"), "--json"])
    assert "Taxi-v4" in [group["label"] for group in json.loads(capsys.readouterr().out)]


@pytest.mark.usefixtures("runs")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs --runs"),
        ("--runs nowhere", "nowhere is no run's folder"),
        ("--runs runs --output x.gif", "must be a .png"),
        ("--runs runs --metric eval_retrun", "'eval_return'"),
        ("--runs runs --gamma 0.5", "--gamma has no effect"),
        ("--runs damaged", "metrics.jsonl is damaged"),
    ],
)
def test_bad_input_is_named(capsys, flags, message):
    shutil.copytree("runs/a1", "damaged")
    Path("damaged/metrics.jsonl").write_text("[1]\n")
    with pytest.raises(SystemExit, match="2"):
        main(["--mode", "compare", *flags.split()])
    assert message in capsys.readouterr().err


def test_a_run_with_no_return_yet_is_left_out_with_a_note(capsys):
    write_run("early", 1, seed=3, updates=2, logged=lambda n: {"recent_return": None})
    with pytest.raises(SystemExit, match="2"):
        main(["--mode", "compare", "--runs", "runs"])
    assert "early has logged no number for 'recent_return'" in capsys.readouterr().err

    for seed in (1, 2):
        write_run(f"a{seed}", seed, seed=seed)
    write_run("starting", 1, seed=4, updates=0)  # its log holds half a line
    main(["--mode", "compare", "--runs", "runs", "--json"])
    out, err = capsys.readouterr()
    assert [(x["seeds"], x["step"], x["mean"]) for x in json.loads(out)] == [([1, 2], 1000, 15)]
    assert err.splitlines() == [
        "note: runs/early is left out, as it has logged no number for 'recent_return'",
        "note: runs/starting is left out, as it has made no update",
    ]


def test_a_score_from_after_its_groups_last_step_has_a_note(capsys):
    write_run("short", 1, seed=1, updates=2)
    write_run("slow", 1, seed=2, logged=lambda n: {"recent_return": n if n >= 5 else None})
    main(["--mode", "compare", "--runs", "runs", "--json"])
    out, err = capsys.readouterr()
    assert [(x["step"], x["scores"]) for x in json.loads(out)] == [(200, [2, 5])]
    assert "runs/slow has no recent_return by step 200" in err
    assert "its first value, from step 500" in err


def noted_as_early(capsys, metric="recent_return"):
    main(["--mode", "compare", "--runs", "runs", "--metric", metric, "--json"])
    notes = capsys.readouterr().err.splitlines()
    return [note.split()[1] for note in notes if "has fewer episodes than agents" in note]


@pytest.mark.parametrize(
    ("metric", "end", "is_early"),
    [
        ("recent_return", 500, True),
        ("recent_return", 799, True),  # partly from the value at step 700
        ("recent_return", 800, False),
        ("info/keys", 500, True),
        ("eval_return", 500, False),
    ],
)
def test_a_score_from_fewer_episodes_than_agents_has_a_note(capsys, metric, end, is_early):
    def logged(n):
        counts = {"episodes": 2 * n, "learning_agents": 16, "ranks": 1}
        return counts | {"info/keys": 1, "eval_return": 1}

    write_run("long", 1, seed=1, logged=logged)
    write_run("short", 1, seed=2, updates=1, size=end, logged=lambda n: logged(8))
    assert noted_as_early(capsys, metric) == (["runs/long"] if is_early else [])


def test_the_agents_that_a_run_began_with_decide_whether_its_score_is_early(capsys):
    def resumed(before, after):
        return lambda n: {"episodes": n, "learning_agents": before if n < 9 else after}

    write_run("grown", 1, seed=1, logged=resumed(4, 64))
    write_run("shrunk", 1, seed=2, logged=resumed(64, 4))
    write_run("old", 1, seed=3, logged=lambda n: {"episodes": 1})
    assert noted_as_early(capsys) == ["runs/shrunk"]


def test_both_seats_of_a_game_count_towards_an_early_score(capsys):
    settings = {"native": True, "self_play": False, "num_envs": 64, "segment_length": 3}
    train("tictactoe", total_timesteps=1, run_dir="runs/game", quiet=True, **settings)
    (line,) = map(json.loads, Path("runs/game/metrics.jsonl").read_text().splitlines())
    assert 64 <= line["episodes"] < line["learning_agents"] == 128
    assert noted_as_early(capsys) == ["runs/game"]


def compared(capsys):
    """The names of each group's runs, by its label, and the notes."""
    capsys.readouterr()
    main(["--mode", "compare", "--runs", "runs", "--metric", "step", "--json"])
    out, err = capsys.readouterr()
    groups = json.loads(out)
    assert len({group["label"] for group in groups}) == len(groups)
    return {group["label"]: "".join(Path(x).name for x in group["runs"]) for group in groups}, err


def fit(name, seed, env="cartpole", **settings):
    small = {"vec": "serial", "num_envs": 2, "hidden_size": 4, "total_timesteps": 128}
    train(env, run_dir=f"runs/{name}", seed=seed, quiet=True, **small | settings)


def resume(name, **settings):
    train(run_dir=f"runs/{name}", resume=True, quiet=True, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "<<lambda> in train.py>"},
        {"env": "<make.<locals>.thunk in envs>"},
        {"env": "<Maker.make in train.py>"},
        {"env": "<list object in builtins>"},
        {"core": "<partial object in functools>"},
        {"encoder": "<Encoder object in train.py>"},
        {"extra_loss": "<decorated in losses>"},
    ],
)
def test_runs_of_something_unnamed_are_kept_apart_with_a_remedy(capsys, settings):
    write_run("a", 1, seed=1, **settings)
    write_run("b", 1, seed=2, **settings)
    groups, notes = compared(capsys)
    assert list(groups.values()) == ["a", "b"]
    ((setting, name),) = settings.items()
    assert f"their {setting} is saved only as {name}" in notes
    assert "Pass a class or function" in notes


@pytest.mark.parametrize("env", ["<Maze in train.py>", "<make_env in __main__>", "envs:Maze"])
def test_seeds_of_one_class_or_function_are_merged_whichever_release_logged_them(capsys, env):
    write_run("a", 1, seed=1, env=env)
    write_run("b", 1, seed=2, env=env, logged=lambda n: {"ranks": 1})
    assert compared(capsys) == ({env: "ab"}, "")


def test_two_partials_are_not_seeds_of_each_other(capsys):
    for seed, name in enumerate("ab"):
        fit(name, seed, partial(gymnasium.make, "CartPole-v1", max_episode_steps=5 + seed))
    assert list(compared(capsys)[0].values()) == ["a", "b"]


def test_other_numbers_of_ranks_are_other_conditions(capsys):
    for seed, (name, ranks) in enumerate({"a": 1, "b": 2, "c": 2}.items()):
        write_run(name, 1, seed=seed, logged=lambda n, ranks=ranks: {"ranks": ranks})
    write_run("d", 1, seed=4, logged=lambda n: {"ranks": 1 if n < 4 else 2})
    expected = {"ranks=1": "a", "ranks=2": "bc", "ranks=1 until step 300, then 2": "d"}
    assert compared(capsys) == (expected, "")


def test_in_older_logs_the_ranks_show_in_the_size_of_an_update(capsys):
    for seed, (name, size) in enumerate({"a": 300, "b": 400, "c": 300}.items()):
        write_run(name, 1, seed=seed, size=size)
    groups, notes = compared(capsys)
    assert groups == {"minigrid [a, c]": "ac", "minigrid [b]": "b"}
    assert "other numbers of ranks" in notes


def test_in_older_logs_a_change_at_a_resume_shows_in_the_learning_rate(capsys):
    settings = {"learning_rate": 0.5, "anneal_lr": False}
    for seed, (name, first) in enumerate({"a": 0.5, "b": 0.1, "c": 0.5}.items()):

        def rate(n, first=first):
            return {"update": n, "learning_rate": first if n < 5 else 0.5}

        write_run(name, 1, seed=seed, logged=rate, **settings)
    assert list(compared(capsys)[0].values()) == ["ac", "b"]


def test_runs_with_one_seed_are_not_seeds(capsys):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        write_run(name, 1, seed=seed)
    groups, notes = compared(capsys)
    assert list(groups.values()) == ["a", "b", "c"]
    assert "several have the seed 1" in notes


def test_settings_that_changed_at_a_resume_are_conditions_too(capsys):
    fit("a", 1, anneal_lr=False)
    for seed, (name, gamma) in enumerate({"b": 0.5, "c": 0.5, "d": 0.995}.items(), 2):
        fit(name, seed, gamma=gamma, total_timesteps=64, anneal_lr=False, checkpoint_seconds=5)
        resume(name, gamma=0.995, total_timesteps=128, checkpoint_seconds=60)
    assert compared(capsys) == ({"cartpole": "ad", "gamma until step 64=0.5": "bc"}, "")


def test_a_run_that_was_lengthened_had_another_schedule(capsys):
    fit("a", 1)
    fit("b", 2, total_timesteps=64)
    resume("b", total_timesteps=128)
    assert list(compared(capsys)[0].values()) == ["a", "b"]


def test_a_branch_whose_past_is_not_in_its_folder_is_kept_apart(capsys):
    fit("a", 1, anneal_lr=False)
    fit("../trunk", 2, anneal_lr=False, total_timesteps=64)
    Path("runs/b").mkdir()
    shutil.copy("trunk/checkpoint.pt", "runs/b")
    resume("b", total_timesteps=128)
    groups, notes = compared(capsys)
    assert list(groups.values()) == ["a", "b"]
    assert "Copy the run's whole folder" in notes


@pytest.mark.filterwarnings("ignore:.*without specifying any render mode")
def test_what_a_callback_gives_the_envs_is_a_condition_and_what_it_logs_is_not(capsys):
    fit("a", 1)
    fit("b", 2, callback=lambda run: run.log(length=run.envs.get_attr("length")[0]))
    fit("c", 3, callback=lambda run: run.envs.set_attr("length", 2.0))
    fit("d", 4, callback=lambda run: run.envs.set_attr("length", 2.0))
    fit("e", 5, callback=lambda run: run.envs.call("render"))
    fit("f", 6, callback=lambda run: run.envs.call("__repr__"))
    groups, notes = compared(capsys)
    assert groups == {"cartpole": "abf", "callback length=2.0": "cd", "callback render=[]": "e"}
    assert "runs/c, runs/d are averaged as seeds, though callbacks changed their envs" in notes


def test_runs_from_one_file_are_apart_if_its_weights_changed_between_them(capsys):
    fit("../trunk", 1)
    fit("a", 1, init_from="trunk")
    fit("b", 2, init_from="trunk")
    resume("../trunk", total_timesteps=256)
    fit("c", 3, init_from="trunk")
    assert list(compared(capsys)[0].values()) == ["ab", "c"]
