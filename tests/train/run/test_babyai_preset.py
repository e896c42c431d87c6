"""--preset babyai."""

import pytest

from vecenv import InputError
from vecenv.train import evaluate, load_agent, train

PRESET = {"preset": "babyai", "native": True}


@pytest.mark.slow
def test_it_learns_to_follow_the_mission_and_plays_the_original():
    sizes = {"total_timesteps": 120_000, "num_envs": 64, "minibatch_size": 256}
    result = train("BabyAI-PickupDistDebug-v0", quiet=True, **sizes, **PRESET)
    # The wrong one of five objects loses, so an agent that does not read wins about a third.
    returns = evaluate(load_agent(result.run_dir), episodes=100, native=False).returns
    assert sum(x > 0 for x in returns) > 70


@pytest.mark.parametrize("wrapper", ["FullyObsWrapper", "ImgObsWrapper", "RGBImgPartialObsWrapper"])
def test_it_trains_inside_minigrids_wrappers(fit, wrapper):
    _, log = fit("BabyAI-GoToObj-v0", wrappers=[f"minigrid.wrappers:{wrapper}"], **PRESET)
    assert log[-1]["value_loss"] > 0


def test_one_levels_agent_starts_another(fit):
    first, _ = fit("BabyAI-GoToObj-v0", **PRESET)
    _, log = fit("BabyAI-BossLevel-v0", init_from=first.run_dir, **PRESET)
    assert log[-1]["value_loss"] > 0
    with pytest.raises(InputError, match="condition_on_text is True there, and False here"):
        fit("BabyAI-GoToObj-v0", init_from=first.run_dir, condition_on_text=False, **PRESET)


def test_starting_from_an_agent_that_ignores_missions_is_warned_of(fit):
    first, _ = fit("minigrid", native=True, core="gru")
    with pytest.warns(UserWarning, match="condition_on_text and drop_keys and text_bytes will not"):
        fit("BabyAI-GoToObj-v0", init_from=first.run_dir, **PRESET)


def test_the_summary_says_whether_grids_are_conditioned(capsys):
    small = {"num_envs": 2, "total_timesteps": 1} | PRESET
    for conditioned in (True, False):
        train("BabyAI-GoToObj-v0", condition_on_text=conditioned, **small)
        assert ("conditioned on the text" in capsys.readouterr().out) == conditioned
