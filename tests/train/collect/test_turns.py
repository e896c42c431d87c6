"""Turn-based games and self-play."""

import json
import os
from functools import partial

import numpy as np
import pytest
import torch

import vecenv
from tests.adapters.test_turn_based import openspiel
from tests.games import Duel, Table
from tests.processes import kill
from tests.train.networks import step
from vecenv.cli import main
from vecenv.train import evaluate, load_agent
from vecenv.train.collect.self_play import KEPT_SNAPSHOTS
from vecenv.train.learn.targets import estimate_targets
from vecenv.train.runtime.seeds import training_seed
from vecenv.train.saving import checkpoint


def plain_transitions(policy, seed, actions):
    """PettingZoo's own loop on one env, for as long as each player's `actions` last."""
    env, steps, states = Table(), {agent: [] for agent in Table.possible_agents}, {}

    @torch.no_grad()
    def value(obs, agent):
        inputs = policy.features(obs[None], np.ones(1, bool))
        _, values, state = step(policy, inputs, states.get(agent, policy.initial_state(1)))
        return values.item(), state

    env.reset(seed=seed)
    while True:
        for agent in env.agent_iter():
            obs, reward, terminated, truncated, _ = env.last()
            now, state = value(obs, agent)
            first, done = agent not in states, terminated or truncated
            if not first:
                steps[agent][-1] |= {"rewards": reward, "dones": done}
                steps[agent][-1]["next_values"] = 0 if terminated else now
            if done:
                states.pop(agent, None)
                env.step(None)
                continue
            if len(steps[agent]) == len(actions[agent]):
                return steps
            states[agent] = state
            steps[agent].append({"values": now, "first": first})
            env.step(actions[agent][len(steps[agent]) - 1])
        env.reset()


@pytest.mark.parametrize(
    "layout", [{}, {"num_workers": 2, "env_batch_size": 1, "max_lag": 99}], ids=str
)
def test_stored_transitions_and_advantages_are_a_plain_loops(session, layout):
    settings = {"num_envs": 2, "segment_length": 4, "value_init": "zero"}
    run = session(Table, seed=5, **settings, **layout)
    torch.nn.init.normal_(run.policy.critic.out.weight)
    run.policy.normalizers[0].moments[0] = 1e12  # so many samples that these change nothing
    run.policy.normalizers[0].moments[2] = 100
    rows = [[] for _ in range(6)]
    for _ in range(10):
        segments = run.collect()
        assert segments.live.all()
        advantages, *_ = estimate_targets(segments, 0.9, 0.8, run.learner.network.threads)
        fields = vars(segments) | {"advantages": advantages}
        del fields["inputs"], fields["state"], fields["rows"]
        for at, row in enumerate(segments.rows):
            rows[row] += [{name: x[at, t] for name, x in fields.items()} for t in range(4)]

    compared = []
    for env in range(2):
        stored = dict(zip(Table.possible_agents, rows[3 * env : 3 * env + 3], strict=True))
        actions = {agent: [x["discrete"][0] for x in own] for agent, own in stored.items()}
        for agent, plain in plain_transitions(run.policy, training_seed(5, env), actions).items():
            advantage = 0
            for t in reversed(range((len(plain) - 1) // 4 * 4)):
                step = plain[t]
                carried = 0 if step["dones"] or t % 4 == 3 else 0.9 * 0.8 * advantage
                advantage = step["rewards"] + 0.9 * step["next_values"] - step["values"] + carried
                for name, expected in (step | {"advantages": advantage}).items():
                    assert stored[agent][t][name] == pytest.approx(expected, abs=1e-3), name
                compared.append(step)
    assert len(compared) > 120
    endings = [step["next_values"] == 0 for step in compared if step["dones"]]
    assert 5 < sum(endings) < len(endings) - 5  # terminations and truncations


def test_in_self_play_only_the_learners_seat_is_stored_and_it_alternates(session):
    run = session(partial(Duel, leaving=0), self_play=True, num_envs=1, segment_length=3)
    seats, stored = set(), 0
    for _ in range(12):
        stored += run.collect().live.sum()
        seats.add(int(run.opponents.seated.argmin()))
    assert seats == {0, 1}
    assert stored <= run.progress.step <= stored + 2 * 3
    assert run.progress.episodes == pytest.approx(run.progress.step / 4.5, rel=0.3)  # 9 moves each

    before = run.opponents.seated.copy()
    games = run.progress.episodes
    run.collect()
    flipped = (run.progress.episodes - games) % 2 == 1
    assert np.array_equal(run.opponents.seated, before ^ flipped)


def test_snapshots_are_frozen_saved_and_resumed(fit):
    settings = {"self_play": True, "snapshot_every": 1, "learning_rate": 0.01}
    fit("tests.games:Duel", run_dir="run", total_timesteps=200, **settings)
    saved = checkpoint.load("run")
    biases = [weights["actor.out.bias"] for weights in saved.training["snapshots"]]
    assert 2 < len(biases) < KEPT_SNAPSHOTS == 8
    assert not biases[0].any() and len({tuple(bias.tolist()) for bias in biases}) == len(biases)
    assert torch.equal(biases[-1], saved.policies[0].weights["actor.out.bias"])

    step = saved.training["progress"]["step"]
    fit(None, run_dir="run", resume=True, total_timesteps=step + 1)
    resumed = [x["actor.out.bias"] for x in checkpoint.load("run").training["snapshots"]]
    assert torch.equal(torch.stack(resumed[:-1]), torch.stack(biases))

    fit(None, run_dir="run", resume=True, total_timesteps=1000)
    kept = checkpoint.load("run").training["snapshots"]
    assert len(kept) == KEPT_SNAPSHOTS and not kept[0]["actor.out.bias"].any()


@pytest.mark.slow
def test_self_play_learns_tic_tac_toe_from_both_seats(fit, capsys):
    sizes = {"num_envs": 64, "hidden_size": 64, "segment_length": 4, "learning_rate": 3e-3}
    _, log = fit("tictactoe", run_dir="run", total_timesteps=20_000, eval_every=10**6, **sizes)
    fit("tictactoe", run_dir="blank", learning_rate=0)
    assert log[-1]["eval_return"] > 0.2
    # Random play wins 58% as the first player, and 29% as the second.
    for opponent in (["--deterministic"], ["--opponent", "blank"]):
        flags = ["--mode=eval", "--checkpoint=run", "--episodes=400", "--json"]
        main([*flags, *opponent])
        seats = json.loads(capsys.readouterr().out)["seats"]
        assert seats["player_1"]["win_rate"] > 0.75 and seats["player_2"]["win_rate"] > 0.42
        for seat in seats.values():
            assert seat["games"] == 200 and seat["mean_return"] == -seat["opponent_return"]
            assert seat["win_rate"] - seat["loss_rate"] == pytest.approx(seat["mean_return"])
    main(["--mode=eval", "--checkpoint=run", "--episodes=4", "--seat=player_2", "--gif=game.gif"])
    assert "as player_2: won" in capsys.readouterr().out


@pytest.mark.slow
def test_an_openspiel_game_trains_through_shimmy(fit):
    game = partial(openspiel, "tic_tac_toe")
    settings = {"num_envs": 32, "segment_length": 4, "learning_rate": 0.005, "lstm_layers": 0}
    result, _ = fit(game, self_play=True, total_timesteps=8000, **settings)
    assert evaluate(result.agent, game, episodes=600).mean_return > 0.15


@pytest.mark.parametrize("more", [{}, {"self_play": True}, {"teams": ["n", "s"]}], ids=str)
def test_a_pool_goes_on_when_a_worker_is_killed(fit, more):
    steps_since_replaced = []

    def kill_one(run):
        """Then train until the replacement has been in a batch, and for 600 steps more."""
        engine = run.envs._engine
        if run.metrics["update"] == 2:
            kill(engine.apply(lambda env: os.getpid(), {0: ()})[0])
        if engine.pool.restarts and not engine.pool.truncations:
            steps_since_replaced.append(run.step)
            if run.step >= steps_since_replaced[0] + 600:
                run.stop()

    pool = {"vec": "multiprocessing", "num_workers": 2, "env_batch_size": 2, "max_restarts": 1}
    with pytest.warns(RuntimeWarning, match="replacing it"):
        result, log = fit(Duel, total_timesteps=10**9, callback=kill_one, **pool, **more)
    assert log[-1]["step"] >= steps_since_replaced[0] + 600
    assert evaluate(result.agent, episodes=4, vec="serial").episodes == 4  # Duel asserts legality


def test_an_agent_plays_a_game_by_hand(fit):
    agent, env = load_agent(fit(Table)[0].run_dir), Table()
    env.reset(seed=0)
    states = {}
    for player in env.agent_iter():
        obs, _, terminated, truncated, info = env.last()
        action, states[player] = agent.act(obs, states.get(player), action_mask=info["action_mask"])
        env.step(None if terminated or truncated else action)
    assert env.moves and not env.agents


def test_what_has_no_seats_is_refused(fit):
    with pytest.raises(vecenv.InputError, match=r"two agents.*\['north', 'east', 'south'\]"):
        fit(Table, self_play=True)
    with pytest.raises(vecenv.InputError, match="cannot have teams"):
        fit(Duel, self_play=True, teams=["n", "s"])
    with pytest.raises(vecenv.InputError, match="an opponent needs a PettingZoo env"):
        evaluate(fit("CartPole-v1")[0].agent, opponent="random")
    agent = fit(Table)[0].agent
    with pytest.raises(vecenv.InputError, match="seat needs an opponent"):
        evaluate(agent, seat="north")
    with pytest.raises(vecenv.InputError, match="Did you mean 'north'"):
        evaluate(agent, opponent="random", seat="nroth")
