import importlib
import math

import gymnasium
import numpy as np
import pytest
import torch

import vecenv
from vecenv.config.files import read_toml
from vecenv.config.settings import configure
from vecenv.native.minigrid import longest_mission
from vecenv.native.minigrid_levels import LEVELS
from vecenv.train import evaluate, load_agent, train

PRESET = {"preset": "minigrid", "native": True}
FULL, IMAGE = (f"minigrid.wrappers:{name}ObsWrapper" for name in ("Fully", "Img"))


@pytest.mark.parametrize(
    ("env", "settings", "drop_keys", "text_bytes"),
    [
        ("MiniGrid-Unlock-v0", {}, ("mission",), 256),
        ("MiniGrid-Unlock", {"wrappers": [FULL]}, ("mission",), 256),
        ("MiniGrid-ObstructedMaze-1Dl-v0", {}, ("mission",), 256),
        ("minigrid:MiniGrid-GoToDoor-5x5-v0", {}, (), len("go to the purple door")),
        ("MiniGrid-GoToDoor-5x5-v0", {"text_bytes": 99}, (), 99),
        ("MiniGrid-Unlock-v0", {"drop_keys": []}, (), 256),
        ("doorkey", {"wrappers": [IMAGE]}, (), 256),
        ("BabyAI-GoToRedBall-v0", {}, (), 256),
        ("not_imported:MiniGrid-Unlock-v0", {}, (), 256),
    ],
)
def test_the_mission_is_dropped_only_where_it_never_varies(env, settings, drop_keys, text_bytes):
    config = configure({"env": env, "preset": "minigrid"} | settings)
    assert (config.drop_keys, config.text_bytes) == (drop_keys, text_bytes)


def test_the_missions_are_known_without_building_an_env(monkeypatch):
    importlib.import_module("minigrid")
    ids = [name for name, spec in gymnasium.registry.items() if spec.entry_point in LEVELS]
    missions = {name: gymnasium.make(name).observation_space["mission"] for name in ids}
    monkeypatch.setattr("minigrid.minigrid_env.MiniGridEnv.__init__", None)
    assert len(missions) > 70
    for name, space in missions.items():
        config = configure({"env": name, "preset": "minigrid"})
        if math.prod(map(len, space.ordered_placeholders or ())) == 1:
            assert config.drop_keys == ("mission",), name
        else:
            assert (config.drop_keys, config.text_bytes) == ((), len(longest_mission(space))), name


def test_a_misspelt_id_gets_a_suggestion():
    with pytest.raises(vecenv.InputError, match="MiniGrid-Unlock-v0"):
        train("MiniGrid-Unlok-v0", **PRESET)


@pytest.mark.slow
def test_it_learns_to_read_the_mission_and_plays_the_original():
    result = train("MiniGrid-GoToDoor-5x5-v0", total_timesteps=800_000, quiet=True, **PRESET)
    # There are four doors, so an agent that does not read gets at most a quarter.
    assert evaluate(load_agent(result.run_dir), native=False).mean_return > 0.6


def test_a_native_run_with_wrappers_is_the_python_run(fit):
    runs = [
        fit("MiniGrid-Fetch-5x5-N2-v0", preset="minigrid", native=native, wrappers=[FULL, IMAGE])
        for native in (True, False)
    ]
    losses = [[metrics["value_loss"] for metrics in log] for _, log in runs]
    assert losses[0] == losses[1]
    folder = runs[0][0].run_dir
    assert configure(read_toml(folder / "config.toml")).native
    scores = [evaluate(load_agent(folder), episodes=4, native=native) for native in (True, False)]
    assert scores[0] == scores[1]


@pytest.mark.parametrize("compiled", [True, False])
def test_rare_ids_are_scaled_once_and_forget_gates_start_open(fit, compiled):
    def weights(**settings):
        own = {"learning_rate": 0, "compiled": compiled, "text_bytes": 28} | settings
        result, _ = fit("MiniGrid-Fetch-5x5-N2-v0", native=True, **own)
        return torch.load(result.run_dir / "checkpoint.pt")["weights"]

    plain, scaled = weights(), weights(scale_rare_ids=True, forget_bias=2)
    cells, words = (
        (scaled[name] / plain[name])[:, 0].numpy()
        for name in ("encoder.parts.1.0.table", "encoder.parts.2.words.weight")
    )
    wall, key, lava = cells[[2, 5, 9]]
    assert wall < 0.1 < 1 < key <= lava + 1e-5
    assert lava == pytest.approx(10)  # the most, as it is never seen
    assert (np.nanmin(words), np.nanmax(words)) == pytest.approx((1, 4))  # "a" is in each mission
    gates = (scaled["core.cells.0.bias_ih"] - plain["core.cells.0.bias_ih"]).view(4, -1)
    assert gates.mean(1).tolist() == [0, 2, 0, 0]
