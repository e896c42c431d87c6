"""An Agent and an evaluation use the compiled network where training would, and torch's agree."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import numpy as np
import pytest
import torch

from vecenv.backends.process.backend import Multiprocessing
from vecenv.train import evaluate, load_agent
from vecenv.train.model.compiled_network import CompiledNetwork
from vecenv.train.model.policy import Policy

POLE = np.float32([0.1, -0.2, 0.03, 0.4])


def in_torch(folder):
    contents = torch.load(folder / "checkpoint.pt")
    contents["config"]["compiled"] = False
    torch.save(contents, "torch.pt")
    return load_agent("torch.pt")


def play(agent, steps=30):
    actions, state = [], None
    for _ in range(steps):
        action, state = agent.act(POLE, state)
        actions.append(action)
    return actions, state


@pytest.mark.parametrize("compiled", [True, False])
def test_torch_acts_only_for_a_run_that_was_not_compiled(fit, monkeypatch, compiled):
    folder, calls, act = fit("cartpole", compiled=compiled)[0].run_dir, [], Policy.act
    monkeypatch.setattr(Policy, "act", lambda *args: calls.append(None) or act(*args))
    agent = load_agent(folder)
    for use in (play, lambda agent: evaluate(agent, episodes=2)):
        calls.clear()
        use(agent)
        assert bool(calls) != compiled


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("cartpole", {}),
        ("pendulum", {"env_kwargs": {"max_episode_steps": 9}}),
        ("minigrid", {"native": True, "segment_length": 8}),
        ("tictactoe", {"lstm_layers": 1}),
    ],
)
def test_an_evaluation_gives_what_torchs_does(fit, env, settings):
    folder = fit(env, **settings)[0].run_dir
    mine, its = (evaluate(x, episodes=12) for x in (load_agent(folder), in_torch(folder)))
    assert (mine.episodes, mine.mean_length) == (its.episodes, its.mean_length)
    assert mine.mean_return == pytest.approx(its.mean_return, rel=1e-4)


def test_a_native_evaluation_starts_workers_only_if_asked_and_plays_the_same(fit, monkeypatch):
    agent = fit("cartpole", native=True, vec="multiprocessing", timeout=60)[0].agent
    with_workers = evaluate(agent, episodes=9, num_workers=2)
    monkeypatch.setattr(Multiprocessing, "__init__", mock.Mock(side_effect=ZeroDivisionError))
    assert evaluate(agent, episodes=9) == with_workers
    with pytest.raises(ZeroDivisionError):
        evaluate(agent, episodes=9, num_workers=2)


def test_an_agent_draws_torchs_actions_and_either_takes_the_others_state(fit):
    folder = fit("cartpole")[0].run_dir
    agents = load_agent(folder), in_torch(folder)
    (actions, state), (expected, its_state) = map(play, agents)
    assert actions == expected
    torch.testing.assert_close(state, its_state)
    torch.testing.assert_close(agents[0].act(POLE, its_state)[1], agents[1].act(POLE, state)[1])


def test_the_live_agent_follows_each_update_and_a_copy_stays(fit):
    kept = []

    def check(run):
        _, state = load_agent(run.save("now")).act(POLE)
        assert torch.equal(run.agent.act(POLE)[1], state)
        kept.append((copy.copy(run.agent), pickle.loads(pickle.dumps(run.agent)), state))

    fit("cartpole", callback=check)
    assert not torch.equal(kept[0][2], kept[1][2])
    for *copies, state in kept:
        assert all(torch.equal(agent.act(POLE)[1], state) for agent in copies)


def test_sending_the_live_agent_to_another_process_changes_nothing_in_the_run(fit):
    def send(run):
        pickle.loads(ForkingPickler.dumps(run.agent))  # as a multiprocessing Queue does

    plain, sent = (fit("cartpole", callback=x)[0].run_dir for x in (None, send))
    torch.testing.assert_close(*(torch.load(x / "checkpoint.pt")["weights"] for x in (plain, sent)))


def test_weights_whose_packing_was_interrupted_are_packed_again(fit):
    policy = fit("cartpole")[0].agent._policies[0]
    network, fresh = CompiledNetwork(policy), CompiledNetwork(policy)
    arguments = ([POLE[None]], network.initial_state(1), np.ones(1, bool), None, None)
    kernel, network.kernel = network.kernel, mock.Mock(**{"load.side_effect": KeyboardInterrupt})
    with pytest.raises(KeyboardInterrupt):
        network.act(*arguments)
    network.kernel = kernel
    assert network.act(*arguments).values == fresh.act(*arguments).values != 0


def test_an_agent_acts_on_the_cpu_whatever_torchs_default_device(fit):
    agent = fit("cartpole")[0].agent
    expected = play(copy.copy(agent))
    with torch.device("meta"):
        actions, state = play(pickle.loads(pickle.dumps(agent)))
        assert evaluate(agent, episodes=2).episodes == 2
    assert actions == expected[0] and torch.equal(state, expected[1])


def test_threads_that_take_turns_share_one_network(fit):
    agent = fit("cartpole")[0].agent
    for _ in range(3):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(play, agent).result()
    assert len(agent._raw[0].idle_networks[1]) == 1


def test_the_live_agent_acts_and_evaluates_in_eval_mode(fit):
    def run(**settings):
        torch.manual_seed(0)
        encoder = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        return torch.load(fit("cartpole", encoder=encoder, **settings)[0].run_dir / "checkpoint.pt")

    def use(run):
        assert torch.equal(run.agent.act(POLE)[1], copy.copy(run.agent).act(POLE)[1])
        evaluate(run.agent, episodes=1)

    watched = run(callback=use, eval_every=32, eval_episodes=2)
    torch.testing.assert_close(watched["weights"], run()["weights"], rtol=0, atol=0)


def test_several_threads_may_use_one_agent_at_once(fit):
    agent = fit("cartpole", hidden_size=256)[0].agent
    with ThreadPoolExecutor(4) as threads:
        states = list(threads.map(lambda _: play(agent, 200)[1], range(4)))
    assert all(torch.equal(state, states[0]) for state in states)
