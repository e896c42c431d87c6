"""--preset minatar, on MinAtar's own games."""

import gymnasium
import numpy as np
import pytest
from PIL import Image

from vecenv import InputError
from vecenv.config.launch import env_factory
from vecenv.config.settings import configure
from vecenv.presets.preprocessing import minatar_game
from vecenv.train import evaluate, load_agent


def game(name, **kwargs):
    return env_factory(configure({"env": name, "preset": "minatar"}))(**kwargs)


def length_of_an_episode_without_deaths(env):
    env.unwrapped.game.act = lambda action: (0, False)
    env.reset(seed=0)
    return next(step for step in range(1, 9999) if env.step(0)[3])


@pytest.mark.parametrize(
    ("name", "kwargs", "limit"),
    [
        ("MinAtar/Breakout-v1", {}, 1000),
        ("MinAtar/Asterix-v0", {"sticky_action_prob": 0.0}, 1000),
        ("MinAtar/Freeway-v1", {"difficulty_ramping": False}, 2500),
        ("MinAtar/Breakout-v1", {"max_episode_steps": 1200}, 1200),
    ],
)
def test_episodes_are_cut_whatever_the_other_keywords(name, kwargs, limit):
    assert length_of_an_episode_without_deaths(game(name, **kwargs)) == limit


def test_a_factorys_own_time_limit_is_kept():
    game("MinAtar/Breakout-v1")  # which registers it
    env = minatar_game(lambda: gymnasium.make("MinAtar/Breakout-v1", max_episode_steps=1500))
    assert length_of_an_episode_without_deaths(env) == 1500


def test_a_seeded_episode_does_not_repeat_the_action_that_ended_the_last():
    env, firsts = game("MinAtar/Breakout-v1", sticky_action_prob=1.0), []
    for last_action in (1, 3):
        env.unwrapped.game.last_action = last_action
        env.reset(seed=0)
        firsts.append(env.step(0)[0])
    assert np.array_equal(*firsts)


def test_without_the_preset_its_frames_of_floats_are_not_filmed_as_black(fit):
    result, _ = fit("MinAtar/Breakout-v1", minibatch_size=32)
    evaluate(result.agent, episodes=1, gif="game.gif")
    with Image.open("game.gif") as film:
        assert np.asarray(film.convert("RGB")).max() > 100


def test_a_frame_can_be_filmed():
    env = game("MinAtar/Seaquest-v1", render_mode="rgb_array")
    env.reset(seed=0)
    frame = env.render()
    assert (frame.shape, frame.dtype) == ((320, 320, 3), np.uint8)
    assert frame.max() > 100


def test_a_run_reads_a_board_and_opens_again_without_trust(fit):
    result, _ = fit("MinAtar/Breakout-v1", preset="minatar", minibatch_size=32)
    agent = load_agent(result.run_dir)
    assert agent._policies[0].features.kinds == {"obs": "board-hwc"}
    assert evaluate(agent, episodes=2).mean_return >= 0


def test_another_env_is_refused():
    with pytest.raises(InputError, match="is for MinAtar's games"):
        game("CartPole-v1")
