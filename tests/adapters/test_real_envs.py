"""Real envs give through the engine exactly what they give in a plain loop."""

from functools import partial

import numpy as np
import pytest

from tests.oracle import compare
from tests.processes import finish, script
from vecenv.adapters.factories import resolve

MPE = {"max_cycles": 12}


@pytest.mark.parametrize(
    ("name", "kwargs", "steps"),
    [
        ("CartPole-v1", {}, 80),
        ("MiniGrid-LavaGapS7-v0", {"max_episode_steps": 20}, 50),
        ("BabyAI-BossLevel-v0", {"max_episode_steps": 15}, 35),
        ("ALE/Pong-v5", {"max_episode_steps": 25}, 60),
        ("HalfCheetah-v5", {"max_episode_steps": 25}, 60),
        ("Blackjack-v1", {}, 40),
        ("Taxi-v4", {"max_episode_steps": 25}, 60),
        ("popgym-RepeatPreviousEasy-v0", {}, 110),
        ("mpe2.simple_spread_v4:parallel_env", MPE, 30),
        ("mpe2.simple_adversary_v3:parallel_env", MPE, 30),
        ("mpe2.simple_speaker_listener_v4:parallel_env", MPE, 30),
        ("mpe2.simple_speaker_listener_v4:parallel_env", MPE | {"continuous_actions": True}, 30),
        ("pettingzoo.butterfly.knights_archers_zombies_v11:parallel_env", {"spawn_delay": 2}, 200),
    ],
)
@pytest.mark.sampled(3)
def test_a_real_env_matches_a_plain_loop(make, name, kwargs, steps):
    envs = make(name, 3, num_workers=2, env_kwargs=kwargs)
    assert compare(envs, partial(resolve(name), **kwargs), steps) > 0


def test_minigrid_fills_a_block_of_6_by_8_by_160(make):
    name = "MiniGrid-LavaGapS7-v0"
    envs = make(name, 48, num_workers=6, batch_size=8, drop_keys=["mission"], copy=False)
    assert envs.buffers.obs.shape == (6, 8, 160)
    batch = envs.reset(seed=1)
    assert batch.obs.shape == (8, 160)
    envs.get_attr("step_count")  # waits for the other five
    worker, before = batch.ids[0] // 8, envs.buffers.obs.copy()
    assert np.shares_memory(batch.obs, envs.buffers.obs[worker])
    envs.send([1] * 8)
    envs.get_attr("step_count")
    assert np.flatnonzero((envs.buffers.obs != before).any((1, 2))).tolist() == [worker]
    assert compare(envs, resolve(name), steps=90) > 0


def test_taxis_mask_is_carried_but_not_enforced(make):
    envs = make("Taxi-v4", 2)
    batch = envs.reset(seed=0)
    assert batch.action_mask.tolist() == [batch.infos[i]["action_mask"].tolist() for i in (0, 1)]
    assert envs.step(batch.action_mask.argmin(1)).rewards.max() < 0


def test_ales_ids_without_a_prefix_are_found():
    code, out, err = finish(script("""
        import vecenv
        with vecenv.make("PongNoFrameskip-v4") as envs:
            print(envs.reset().obs.shape)
    """))  # fmt: skip
    assert (code, out) == (0, "(1, 210, 160, 3)\n"), err
