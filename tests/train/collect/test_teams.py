import copy
import json

import numpy as np
import pytest
import torch
from gymnasium import spaces

import vecenv
from tests.games import Table, Unlike
from vecenv.cli import main
from vecenv.train import evaluate, export, load_agent
from vecenv.train.saving import checkpoint

TEAMS = {"teams": ["cat", "mouse"]}
CUE = {"cue": 2, "noise": np.ones(5, np.float32)}


@pytest.mark.parametrize("compiled", [True, False])
def test_teams_with_unlike_spaces_each_learn_their_own_task(fit, compiled):
    settings = {"learning_rate": 0.02, "gamma": 0, "lstm_layers": 0, "num_envs": 8}
    result, log = fit(Unlike, total_timesteps=6000, compiled=compiled, **TEAMS, **settings)
    assert log[-1]["return/cat"] > 3.5 and log[-1]["return/mouse"] > 35  # of 4 and of 40
    assert log[-1]["entropy"] == (log[-1]["entropy/cat"] + log[-1]["entropy/mouse"]) / 2

    agent = copy.copy(load_agent(result.run_dir))
    teams = evaluate(agent, episodes=30, deterministic=True).teams
    assert teams == {"cat": 4, "mouse": pytest.approx(40, rel=0.05)}
    assert agent.act(CUE, team="cat", deterministic=True)[0] == 2
    assert agent.act(np.array([-1.0]), agent="mouse_0", deterministic=True)[0] < -0.8

    seats = evaluate(agent, episodes=200, deterministic=True, opponent="random").seats
    assert (seats["cat"].mean_return, seats["cat"].games, seats["mouse"].games) == (4, 50, 100)
    assert abs(seats["cat"].opponent_return) < 6
    assert seats["mouse"].opponent_return == pytest.approx(4 / 3, abs=0.3)


def test_each_team_has_its_own_spaces_and_resumes(fit):
    env, teams = "mpe2.simple_tag_v4:parallel_env", ["adversary", "agent"]
    fit(env, run_dir="run", teams=teams, eval_every=100, eval_episodes=4)
    before = checkpoint.load("run")
    assert [x.observation_space.shape for x in before.policies] == [(16,), (14,)]
    _, log = fit(None, run_dir="run", resume=True, total_timesteps=512, learning_rate=0)
    after = checkpoint.load("run")
    for index, team in enumerate(teams):
        weights = (x.policies[index].weights["hidden.weight"] for x in (before, after))
        assert torch.equal(*weights)
        steps = [
            x.training["teams"][team]["optimizer"]["state"][0]["step"] for x in (before, after)
        ]
        assert steps[1] == 4 * steps[0] > 0
        assert {f"return/{team}", f"eval_return/{team}"} <= log[-1].keys()
    with pytest.raises(vecenv.InputError, match="cannot change teams"):
        fit(None, run_dir="run", resume=True, teams=["a"])
    assert len(fit(env, init_from="run")[0].agent._policies) == 2


def test_teams_in_a_turn_based_game_are_updated_as_each_is_ready(fit):
    _, log = fit(Table, teams=["n", "e", "s"], total_timesteps=1000)
    updated = [{team for team in "nes" if f"entropy/{team}" in line} for line in log]
    assert set().union(*updated) == {*"nes"} and min(map(len, updated)) < 3


def test_each_team_gets_its_own_copy_of_a_module(fit):
    encoder = torch.nn.Linear(3, 4)
    policies = fit(Table, teams=["n", "e", "s"], encoder=encoder)[0].agent._policies
    assert len({id(policy.encoder.module.weight) for policy in policies}) == 3


def test_keys_that_only_one_team_has(fit):
    settings = {"drop_keys": ["noise"], "encoders": {"cue": "vector"}}
    policies = fit(Unlike, **TEAMS, **settings)[0].agent._policies
    assert policies[0].features.kinds == {"cue": "vector"}
    assert policies[1].features.layout.space == spaces.Box(-1, 1, (1,), np.float64)
    with pytest.raises(vecenv.InputError, match="no key 'cues'"):
        fit(Unlike, **TEAMS, encoders={"cues": "vector"})


@pytest.mark.parametrize(
    ("teams", "message"),
    [
        (["cat", "mouse", "dog"], "no agent's name starts with 'dog'"),
        (["cat"], "'mouse_0' matches no prefix"),
        (["cat", "cat_1", "mouse"], "'cat_1' matches 'cat' and 'cat_1'"),
    ],
)
def test_wrong_prefixes_list_the_names(fit, teams, message):
    with pytest.raises(vecenv.InputError, match=rf"{message}.*\['cat_0', 'mouse_0', 'cat_1'\]"):
        fit(Unlike, teams=teams)


def test_other_misuses(fit):
    with pytest.raises(vecenv.InputError, match="train them apart with --teams"):
        fit(Unlike)
    with pytest.raises(vecenv.InputError, match="teams needs a PettingZoo env"):
        fit("CartPole-v1", teams=["a"])
    agent = fit(Unlike, **TEAMS)[0].agent
    with pytest.raises(vecenv.InputError, match=r"each of \['cat', 'mouse'\]"):
        agent.act(CUE)
    with pytest.raises(vecenv.InputError, match="Did you mean 'cat'"):
        export(agent, "cat.onnx", team="cats")
    assert export(agent, "cat.onnx", team="cat")["inputs"] == ["cue", "noise", "state"]


@pytest.mark.parametrize(
    "flags",
    [
        "--env tests.games:Unlike --teams cat mouse",
        "--env tictactoe",
        "--env tests.games:Needle",
        "--env tests.games:Neighbours",
        "--env tests.adapters.test_vector:pool",
        "--env tests.adapters.test_vector:cartpoles",
    ],
)
def test_every_kind_of_env_passes_its_check(capsys, flags, monkeypatch):
    monkeypatch.setattr("vecenv.tools.check_env._MOST_STEPS", 60)
    main(["--mode=check", "--vec=serial", "--json", *flags.split()])
    report = json.loads(capsys.readouterr().out)
    assert report["seed_reproduces"] and not report["faults"]
