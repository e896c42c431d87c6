"""--render and --video."""

from pathlib import Path

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

import vecenv
from tests.envs import Counter
from vecenv import InputError
from vecenv.cli import main
from vecenv.train import evaluate


class Fading(gymnasium.Env):
    """Episodes of 3 steps, whose frames have odd sides and grow lighter."""

    observation_space = action_space = gymnasium.spaces.Discrete(4)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return self.steps, 0, self.steps == 3, False, {}

    def render(self):
        return np.full((33, 47, 3), 60 * self.steps, np.uint8)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a b.mp4", "h264"), ("-a.WEBM", "vp9"), ("a.gif", "GIF"), ("a.webp", "WEBP")],
)
def test_a_film_has_every_frame_in_the_format_of_its_name(fit, name, kind):
    evaluate(fit(Fading)[0].agent, Fading, episodes=1, video=name)
    if kind.isupper():
        with Image.open(name) as film:
            assert film.format == kind
            shades = [film.seek(n) or np.mean(film.convert("L")) for n in range(film.n_frames)]
    else:
        about, *frames = imageio_ffmpeg.read_frames(str(Path(name).absolute()))
        assert (about["codec"], about["fps"]) == (kind, 20)
        shades = [np.frombuffer(frame, np.uint8).mean() for frame in frames]
    assert shades == pytest.approx([0, 60, 120, 180] * 5, abs=6)


def test_render_draws_each_step_in_the_envs_window(fit, monkeypatch, capsys):
    modes = []
    cart_pole = type(gymnasium.make("CartPole-v1").unwrapped)
    draw = cart_pole.render
    monkeypatch.setattr(cart_pole, "render", lambda env: modes.append(env.render_mode) or draw(env))
    short = {"env_kwargs": {"max_episode_steps": 4}, "vec": "multiprocessing"}
    fit("cartpole", native=True, run_dir="run", **short)
    main(["--mode", "eval", "--checkpoint", "run", "--render", "--episodes", "2"])
    assert modes == ["human"] * (2 * 5 + 1)
    assert "2 episodes: mean return 4.000" in capsys.readouterr().out


def test_what_cannot_be_shown_is_refused_before_any_episode(fit):
    agent = fit(Counter)[0].agent
    with pytest.raises(vecenv.InputError, match=r"must end in \.mp4"):
        evaluate(agent, "no:env", video="a.txt")
    with pytest.raises(vecenv.InputError, match="takes render_mode='human'"):
        evaluate(agent, lambda: Counter(), render=True)


def test_a_path_in_place_of_an_agent_is_refused():
    with pytest.raises(InputError, match="takes an Agent, as from load_agent"):
        evaluate("runs/first")
