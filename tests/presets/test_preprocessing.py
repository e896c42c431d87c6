"""Each family's preprocessing against the plain env."""

import gymnasium
import numpy as np
import pytest

import vecenv
from vecenv.config.launch import env_factory, make_envs
from vecenv.config.settings import configure
from vecenv.presets.atari import LIFE_LOST
from vecenv.train.run.session import Session


def atari(env, **settings):
    return configure({"env": env, "preset": "atari", "vec": "serial"} | settings)


@pytest.mark.parametrize(
    ("name", "sticky"),
    [("ALE/Pong-v5", 0.25), ("BreakoutNoFrameskip-v4", 0), ("ALE/Freeway-v5", 0.25)],
)
def test_any_game_gives_four_grey_frames_after_a_random_start(name, sticky):
    env = env_factory(atari(name))()
    starts = {env.reset(seed=seed)[1]["episode_frame_number"] for seed in range(3)}
    before = env.unwrapped.ale.getEpisodeFrameNumber()
    obs, *_, info = env.step(0)
    assert (obs.shape, obs.dtype) == ((4, 84, 84), np.uint8)
    assert info["episode_frame_number"] == before + 4
    assert len(starts) > 1
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == sticky


def test_a_game_that_skips_frames_itself_is_refused():
    with pytest.raises(vecenv.InputError, match="frameskip=1"):
        env_factory(atari("ALE/Pong-v5"))(frameskip=4)


def test_lives_and_clipping_shape_the_learning_but_not_the_score():
    scored = []

    class Scorer(gymnasium.RewardWrapper):
        def reward(self, reward):
            scored.append(reward)
            return reward

    def game():
        return Scorer(vecenv.adapters.factories.resolve("ALE/SpaceInvaders-v5")(frameskip=1))

    config = atari("unnamed", num_envs=1, segment_length=100, hidden_size=4, seed=3)
    with make_envs(config, game) as envs:
        run, batches = Session(config, envs), []
        while not run.progress.episodes:
            run.collector.collect()
            batches.append(run.trainers[0].take_batch(0))
    assert run.progress.episodes == 1
    run.progress.finish_update(1)
    length = int(run.progress.episode_length)
    rewards, dones, next_values = (
        np.concatenate([getattr(b, name)[0] for b in batches])[:length]
        for name in ("rewards", "dones", "next_values")
    )
    assert dones.sum() == 3  # its lives
    assert not next_values[dones].any()
    assert set(rewards) == {0, 1}
    hits = [reward for reward in scored if reward][: int(rewards.sum())]
    assert run.progress.episode_return == sum(hits) > 5 * len(hits)


def test_a_game_that_waits_for_fire_is_played_to_its_end_without_it():
    env, lost = env_factory(atari("BreakoutNoFrameskip-v4"))(), 0
    env.reset(seed=0)
    for _ in range(1000):
        *_, terminated, _, info = env.step(0)
        lost += LIFE_LOST in info
        if terminated:
            break
    assert (terminated, lost) == (True, 4)


def scripted(config, steps=260):
    with make_envs(config) as envs:
        batches = [envs.reset(seed=4)]
        batches += [envs.step(np.full(envs.num_agents, step // 9 % 4)) for step in range(steps)]
        return envs.num_envs, batches


def test_ales_vector_env_runs_the_games_and_their_split_changes_nothing():
    configs = [atari("ALE/Breakout-v5", num_envs=4, num_workers=count) for count in (1, 2)]
    (one, whole), (two, halves) = map(scripted, configs)
    assert (one, two) == (1, 2)
    for a, b in zip(whole, halves, strict=True):
        assert np.array_equal(a.obs, b.obs) and np.array_equal(a.final_obs, b.final_obs)
        assert a.infos == b.infos and a.mask.all()
    assert len({whole[-1].obs[row].tobytes() for row in range(4)}) == 4


def test_the_vector_env_and_the_wrappers_preprocess_alike(monkeypatch):
    monkeypatch.setattr("vecenv.presets.atari._MOST_NOOPS", 0)  # which each draws in its own way
    plain = {"wrappers": ["gymnasium.wrappers:RecordEpisodeStatistics"]}
    (_, fast), (_, slow) = (
        scripted(atari("BreakoutNoFrameskip-v4", num_envs=1, **more), 400) for more in ({}, plain)
    )
    for batches in (fast, slow):
        end = next(at for at, batch in enumerate(batches) if batch.terminated[0])
        assert sum(LIFE_LOST in batch.infos.get(0, ()) for batch in batches[: end + 1]) == 4
        assert not batches[0].obs[0, :3].any()
    # The two shrink the screen with different rounding.
    assert np.abs(fast[0].obs[0, 3].astype(int) - slow[0].obs[0, 3]).mean() < 1


def test_skipping_the_drawing_changes_nothing_in_car_racing():
    fast = env_factory(configure({"env": "carracing"}))(max_episode_steps=30)
    plain = gymnasium.make("CarRacing-v3", max_episode_steps=30)
    assert np.array_equal(fast.reset(seed=1)[0], plain.reset(seed=1)[0])
    action = np.float32([0.2, 1, 0])
    for repeats in (4,) * 7 + (2,):
        steps = [plain.step(action) for _ in range(repeats)]
        obs, reward, *flags, _ = fast.step(action)
        rows = 96 if repeats == 4 else 84  # an early ending shows the score a frame later
        assert np.array_equal(obs[:rows], steps[-1][0][:rows])
        assert (reward, *flags) == (sum(step[1] for step in steps), *steps[-1][2:4])
