import copy
import math
import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

import vecenv
from tests.envs import Constant, Counter, OneLegal, Recall, Sampler, Village, on
from tests.train.networks import step
from vecenv.train import load_agent
from vecenv.train.learn.targets import estimate_targets
from vecenv.train.model.heads import Action


def ratios(policy, segments):
    """Of the live samples: the probability now, over that with which the action was drawn."""
    part = segments.map(torch.from_numpy)
    with torch.no_grad():
        distribution, *_ = policy(part.inputs, part.state, part.first, part.action_mask)
    now = distribution.log_prob(Action(part.discrete.flatten(0, 1), part.continuous.flatten(0, 1)))
    return (now - part.log_probs.flatten()).exp()[part.live.flatten()]


def test_the_update_sees_the_policy_that_acted(session):
    pool = {"vec": "multiprocessing", "num_envs": 6, "num_workers": 3, "env_batch_size": 2}
    run = session(partial(Counter, delay=0.002), lstm_layers=2, **pool)
    torch.nn.init.normal_(run.policy.actor.out.weight)  # so that the memory sways the action
    straddled, updates = False, 0
    while updates < 6 or not straddled:  # which worker answers first decides when one does
        updates += 1
        segments = run.collect()
        assert segments.first[:, 1:].any()
        assert (ratios(run.policy, segments) - 1).abs().max() < 1e-5
        straddled |= (segments.version[:, 0] != segments.version[:, -1]).any()
        run.learner.update(segments, learning_rate=0)


def test_a_pool_stores_each_rows_steps_in_order(session):
    pool = {"vec": "multiprocessing", "num_workers": 4, "env_batch_size": 1}
    run = session(partial(Counter, delay=0.002), **pool)
    for _ in range(5):
        segments = run.collect()
        t = segments.rewards - segments.discrete[..., 0] / 8  # the env's step in its episode
        assert np.array_equal(t[:, 1:], np.where(segments.dones[:, :-1], 1, t[:, :-1] + 1))
        assert np.array_equal(segments.first, t == 1)


@pytest.mark.filterwarnings("ignore:max_lag=2 has dropped")  # as it may, of the slow env
def test_lag_is_zero_without_a_pool_and_bounded_in_one(fit):
    assert {m["lag"] for m in fit(Counter)[1]} == {0}
    factories = [partial(Counter, delay=delay) for delay in (0, 0.003)]
    pool = {"vec": "multiprocessing", "num_envs": 2, "env_batch_size": 1}

    def stop_at_a_late_lag(run):
        if run.step >= 1500 and run.metrics["lag"]:
            run.stop()

    _, metrics = fit(
        factories,
        max_lag=2,
        total_timesteps=10**9,
        learning_rate=0,
        callback=stop_at_a_late_lag,
        **pool,
    )
    assert 1 <= max(m["lag"] for m in metrics) <= 2


@pytest.mark.parametrize(("terminate", "low", "high"), [(False, 9.5, 10.5), (True, 2, 4.5)])
def test_a_time_limit_bootstraps_and_a_termination_wins(fit, terminate, low, high):
    env = partial(Constant, terminate=terminate)
    result, _ = fit(env, gamma=0.9, total_timesteps=4000, learning_rate=3e-3)
    policy = result.agent._policies[0]
    inputs = policy.features(np.zeros((1, 2), np.float32), np.ones(1, bool))
    assert low < step(policy, inputs, policy.initial_state(1))[1].item() < high


def test_a_truncation_bootstraps_from_the_final_observation_with_the_old_memory(session):
    run = session(lambda: TimeLimit(Recall(), 2), num_envs=1, value_init="zero")
    torch.nn.init.normal_(run.policy.critic.out.weight)
    segments, state = run.collect(), run.policy.initial_state(1)
    for obs in (segments.inputs[0][0, 0], 2, 2):
        _, value, state = step(run.policy, [np.array([obs], np.uint8)], state)
    assert segments.dones[0, :2].tolist() == [False, True]
    assert segments.next_values[0, 1] == pytest.approx(value.item(), abs=1e-6)


def test_a_reward_on_the_last_step_reaches_the_advantages(session):
    run = session(partial(Constant, length=99), num_envs=1, segment_length=3, value_init="zero")
    torch.nn.init.normal_(run.policy.critic.out.weight)
    segments, following = run.collect(), run.collect()
    assert segments.rewards.tolist() == [[1, 1, 1]]
    assert segments.next_values[0].tolist() == [*segments.values[0, 1:], following.values[0, 0]]
    numbers = np.float32([[[0, 0, 1]], [[1, 2, 3]], [[2, 3, 4]]])
    segments = replace(segments, rewards=numbers[0], values=numbers[1], next_values=numbers[2])
    threads = run.learner.network.threads
    # The deltas are 0, -0.5 and 0 with gamma 0.5; with gamma 1 they are 1, 1 and 2.
    assert estimate_targets(segments, 0.5, 0.5, threads).advantages.tolist() == [[-0.125, -0.5, 0]]
    assert estimate_targets(segments, 1.0, 0.5, threads).advantages.tolist() == [[2, 2, 2]]


def test_a_batch_has_the_size_asked_for_or_is_refused(session):
    assert session(Counter, batch_size=80).collect().live.sum() == 80
    for size in (33, 16):
        with pytest.raises(ValueError, match=f"batch_size={size} must be"):
            session(Counter, batch_size=size)
    with pytest.raises(ValueError, match="GiB"):
        session(Counter, batch_size=8 * 10**11)


@pytest.mark.parametrize("source", ["obs", "info", "method"])
def test_a_mask_holds_in_the_rollout_and_the_update(session, source):
    run = session(partial(OneLegal, source))  # the env raises on an illegal action
    for _ in range(2):
        segments = run.collect()
        assert (segments.action_mask.sum(-1) == 1).all()
        assert (ratios(run.policy, segments) == 1).all()
        losses = run.learner.update(segments, 1e-3)
        assert losses["entropy"] == 0
        assert all(map(math.isfinite, losses.values()))


class MaskedVillage(Village):
    def step(self, actions):
        *result, infos = super().step(actions)
        return *result, {agent: {"action_mask": [0, 1, 1]} for agent in infos}


def test_dead_agents_have_no_legal_action_and_give_no_loss(session):
    results = []
    for garbage in (0, 1e6):
        run = session(MaskedVillage, num_envs=2)
        segments = run.collect()
        dead = ~segments.live
        assert dead.any()
        assert not segments.action_mask[:, 1:][dead[:, 1:]].any()  # masks begin with the first step
        segments.rewards[dead] = segments.values[dead] = segments.log_probs[dead] = garbage
        results.append(run.learner.update(segments, 1e-3))
    assert results[0] == results[1]
    assert all(map(math.isfinite, results[0].values()))


@pytest.mark.filterwarnings("ignore:.*replacing it")
def test_a_restart_is_not_learnt_from(session):
    env = partial(Counter, hook=on("step", partial(os._exit, 1), step=6))
    run = session(env, vec="multiprocessing", num_envs=1, max_restarts=1)
    segments = run.collect()
    assert np.flatnonzero(~segments.live[0]).tolist() == [5]
    assert run.progress.episodes == (segments.dones & segments.live).sum()


@pytest.mark.parametrize(("nan", "message"), [("obs", "observation holds nan"), ("reward", "nan")])
def test_a_nan_stops_training_and_names_the_env(fit, nan, message):
    with pytest.raises(vecenv.VecEnvError, match=f"env 2, .*{message}"):
        fit([Constant, Constant, partial(Constant, nan=nan), Constant], run_dir="run")
    policy = load_agent("run")._policies[0]
    assert all(tensor.isfinite().all() for tensor in policy.state_dict().values())
    assert np.isfinite(policy.normalizers[0].moments).all()


def test_choices_with_a_start_reach_the_env_whole(session):
    seen = set()

    class Watching(Sampler):
        def step(self, action):
            seen.add(int(action))
            return super().step(action)

    space = spaces.Discrete(3, start=-1)
    session(partial(Watching, space, space)).collect()
    assert seen == {-1, 0, 1}


@pytest.mark.parametrize(("layers", "low", "high"), [(1, 0.95, 1), (0, 0.3, 0.7)])
def test_recalling_a_cue_needs_memory(fit, layers, low, high):
    settings = {"num_envs": 32, "total_timesteps": 12_000, "learning_rate": 1e-2}
    result, _ = fit(Recall, lstm_layers=layers, **settings)
    assert low <= result.episode_return <= high


def test_only_send_and_recv_count_as_env_time(session, monkeypatch):
    run, now = session(Counter, num_envs=1), [0.0]

    def taking(seconds, owner, name):
        function = getattr(owner, name)

        def timed(*args, **kwargs):
            now[0] += seconds
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, timed)

    taking(1, run.envs, "send")
    taking(10, run.envs, "recv")
    taking(1000, run.writer.storage, "add_actions")
    taking(1000, run.writer.actor, "decode")
    taking(1000, run.writer.storage, "close_segments")
    clock = SimpleNamespace(perf_counter=lambda: now[0])
    for module in ("collector", "compiled"):
        monkeypatch.setattr(f"vecenv.train.collect.{module}.time", clock)
    for receives in (9, 8):  # the first collection also receives the reset
        run.collect()
        assert run.collector.env_seconds == 8 + 10 * receives


def test_the_learners_draws_do_not_change_what_is_collected(session):
    actions = []
    for epochs in (1, 3):
        run = session(Counter, update_epochs=epochs)
        run.learner.update(run.collect(), learning_rate=0)
        actions.append(run.collect().discrete)
    assert np.array_equal(*actions)


def test_the_policy_clears_its_state_where_an_episode_begins(session):
    policy = session(Recall).policy
    inputs, state = [np.zeros(2, np.uint8)], torch.ones_like(policy.initial_state(2))
    after = step(policy, inputs, state, np.array([True, False]))[2]
    torch.testing.assert_close(after[0], step(policy, inputs, policy.initial_state(2))[2][0])
    torch.testing.assert_close(after[1], step(policy, inputs, state)[2][1])
    assert state.all()


def test_normalisers_travel_with_the_weights(session):
    trained, fresh = (session(partial(Constant, level=50, noise=2)) for _ in range(2))
    trained.collect()
    obs, live = np.float32([[51, 49]]), np.ones(1, bool)
    (expected,) = trained.policy.features(obs, live)
    assert abs(expected).max() < 2
    fresh.policy.load_state_dict(trained.policy.state_dict())
    twin = copy.deepcopy(trained.policy)
    trained.collect()  # which must change neither copy
    for policy in (fresh.policy, twin):
        assert np.array_equal(policy.features(obs, live)[0], expected)
