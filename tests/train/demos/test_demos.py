"""Recording Minari datasets, and cloning them. The mixed test checks each recorded step."""

import json
import shutil
from pathlib import Path

import gymnasium
import h5py
import minari
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from minari.data_collector import EpisodeBuffer

from tests.train.conftest import SMALL
from vecenv import InputError
from vecenv.cli import main
from vecenv.train import evaluate, load_agent, train
from vecenv.train.learn.rate_scale import LearningRateScale

pytestmark = pytest.mark.filterwarnings("ignore:.* is (set to )?None:UserWarning:minari")


@pytest.fixture(autouse=True)
def _local_datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


class Recall(gymnasium.Env):
    """It shows a cue once, and pays for naming it twelve steps later, which is past a segment."""

    observation_space, action_space = Discrete(4), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def teacher(self):
        return self.cue if self.time == 12 else 0

    def step(self, action):
        self.time += 1
        over = self.time > 12
        return 2 + (self.time == 12), float(over and action == self.cue), over, False, {}


class Aim(gymnasium.Env):
    observation_space, action_space = Box(100, 200, (1,)), Box(10, 20, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.np_random.uniform(100, 200, 1).astype(np.float32)
        return self.obs, {}

    def teacher(self):
        return self.obs / 10

    def step(self, action):
        return self.obs, -float(abs(action - self.teacher())[0]), True, False, {}


def demonstrate(kind, episodes, name="mine/teacher-v0", **keywords):
    """With Minari's own writer."""
    env, buffers = kind(), []
    for seed in range(episodes):
        obs, steps, over = [env.reset(seed=seed)[0]], [], False
        while not over:
            seen, reward, over, _, _ = env.step(action := env.teacher())
            obs.append(seen)
            steps.append((action, reward, over, False))
        names = ("actions", "rewards", "terminations", "truncations")
        fields = dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))
        buffers.append(EpisodeBuffer(observations=np.array(obs), **fields))
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers(name, buffers, **spaces, **keywords)
    return name


def cloning_log(folder):
    return [json.loads(line) for line in Path(folder, "cloning.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("core", ["lstm", "lru"])
def test_a_clone_learns_to_remember_and_ppo_keeps_it(fit, core):
    demos = demonstrate(Recall, 60)
    result, log = fit(Recall, demos=demos, total_timesteps=0, core=core)
    assert not log
    assert cloning_log(result.run_dir)[-1]["held_out_accuracy"] == 1
    assert evaluate(load_agent(result.run_dir), episodes=50).mean_return > 0.9
    before = cloning_log(result.run_dir)
    _, log = fit(Recall, resume=True, run_dir=result.run_dir, total_timesteps=640)
    assert (
        log[0]["learning_rate_scale"] == LearningRateScale().scale < log[-1]["learning_rate_scale"]
    )
    assert log[-1]["episode_return"] > 0.85
    assert cloning_log(result.run_dir) == before


def test_a_clone_acts_in_the_envs_units_and_a_run_from_it_does_not_clone_again(fit):
    result, _ = fit(Aim, demos=demonstrate(Aim, 100), total_timesteps=0, lstm_layers=0)
    assert evaluate(result.agent, episodes=50, deterministic=True).mean_return > -0.2
    assert "accuracy" not in cloning_log(result.run_dir)[0]
    later = train(init_from=result.run_dir, total_timesteps=32, quiet=True)
    assert not (later.run_dir / "cloning.jsonl").exists()
    assert "learning_rate_scale" in (later.run_dir / "metrics.jsonl").read_text()


def test_the_scale_halves_the_rate_after_a_large_step_and_never_passes_the_usual_one():
    rate_scale = LearningRateScale(0.5)
    rate_scale.follow(approx_kl=0.1)
    assert rate_scale.scale == 0.25
    for _ in range(50):
        rate_scale.follow(approx_kl=0)
    assert rate_scale.scale == 1


def test_minari_loads_a_recording_by_its_id_and_its_env_replays_it(fit, capsys):
    fit("CartPole-v1", native=True, run_dir="run", env_kwargs={"max_episode_steps": 14})
    main(
        [
            "--mode",
            "record",
            "--checkpoint",
            "run",
            "--episodes",
            "9",
            "--seed",
            "5",
            "--output",
            "datasets/my/pole-v3",
        ]
    )
    dataset = minari.load_dataset("my/pole-v3")
    assert f"9 episodes of {dataset.total_steps} steps" in capsys.readouterr().out
    assert dataset.filter_episodes(lambda _: True).total_steps == dataset.total_steps
    env = dataset.recover_environment()
    seeds = {env.reset(seed=seed)[0].tobytes(): seed for seed in range(5, 14)}
    for episode in dataset:
        env.reset(seed=seeds.pop(episode.observations[0].tobytes()))
        obs, _, terminated, truncated, _ = zip(*map(env.step, episode.actions), strict=True)
        assert np.array_equal(obs, episode.observations[1:])
        assert (terminated, truncated) == (tuple(episode.terminations), tuple(episode.truncations))


def test_a_mission_is_recorded_as_text_and_cloned(fit):
    level, settings = "MiniGrid-GoToDoor-5x5-v0", {"native": True, "text_bytes": 32}
    fit(level, run_dir="run", **settings)
    main(["--mode", "record", "--checkpoint", "run", "--episodes", "4", "--output", "demos"])
    dataset = minari.MinariDataset("demos/data")
    assert dataset.observation_space["mission"].contains(dataset[0].observations["mission"][0])
    for more in ({}, {"drop_keys": ["mission"], "text_bytes": 256}):
        assert fit(level, demos="demos", clone_epochs=1, **settings | more)
    with pytest.raises(InputError, match=r"episode 0 of the demos .*does not fit its field of 4"):
        fit(level, demos="demos", text_bytes=4)


def test_a_recording_replaces_nothing_and_leaves_nothing_if_it_fails(fit, capsys):
    fit("tests.games:Needle", run_dir="run")
    for output, message in (("run", "is not empty"), ("demos", "cannot hold a Sequence")):
        with pytest.raises(SystemExit):
            main(["--mode", "record", "--checkpoint", "run", "--output", output])
        assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_other_spaces_are_named(fit):
    with pytest.raises(InputError, match=r"observation is Discrete\(4\) in the demos and Box"):
        fit(Aim, demos=demonstrate(Recall, 1))
    with pytest.raises(InputError, match="downloads nothing"):
        fit(Aim, demos="D4RL/door/human-v2")
    with pytest.raises(InputError, match="unless there are demos"):
        fit(Aim, total_timesteps=0)
    assert not Path("runs").exists()


def test_loading_calls_nothing_that_a_dataset_names(fit):
    file = Path("datasets", demos := demonstrate(Aim, 2), "data/metadata.json")
    spec = gymnasium.envs.registration.EnvSpec("X-v0", "os:mkdir", kwargs={"path": "made"})
    metadata = json.loads(file.read_text()) | {"env_spec": spec.to_json()}
    file.write_text(json.dumps(metadata))
    fit(Aim, demos=demos, clone_epochs=1)
    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="states no spaces"):
        fit(Aim, demos=demos)
    assert not Path("made").exists()


def test_a_damaged_episode_is_named(fit):
    sound = Path("datasets", demonstrate(Recall, 3))
    damages = [
        ("actions", np.full(13, 2), "action holds 2"),
        ("actions", np.zeros(12, int), "13 rewards"),
        ("observations", np.full(14, 9), "observation holds 9"),
        ("rewards", np.full(13, np.nan), "not finite"),
        ("infos/action_mask", np.tile([False, True], (14, 1)), "forbids its action"),
        ("observations", None, "observations"),
    ]
    for number, (name, values, message) in enumerate(damages):
        folder = shutil.copytree(sound, Path(str(number)))
        with h5py.File(folder / "data/main_data.hdf5", "a") as file:
            file["episode_1"].pop(name, None)
            if values is not None:
                file["episode_1"][name] = values
        with pytest.raises(InputError, match=f"episode 1 of the demos {number}: .*{message}"):
            train(Recall, demos=folder, **SMALL)


def test_both_paths_clone_alike(fit):
    demos = demonstrate(Recall, 30)
    runs = (
        fit(Recall, demos=demos, clone_epochs=3, feed=["action", "reward"], compiled=compiled)[0]
        for compiled in (True, False)
    )
    torch.testing.assert_close(*(cloning_log(run.run_dir) for run in runs), rtol=1e-3, atol=1e-4)


def test_a_game_is_recorded_whole_and_its_pure_clone_expects_masks(fit):
    fit("tictactoe", native=True, run_dir="run")
    main(["--mode", "record", "--checkpoint", "run", "--episodes", "20", "--output", "demos"])
    marks = [x.observations["observation"][0].sum() for x in minari.MinariDataset("demos/data")]
    assert sorted(marks) == [0] * 10 + [1] * 10
    result, _ = fit("tictactoe", native=True, demos="demos", clone_epochs=1, total_timesteps=0)
    assert torch.load(result.run_dir / "checkpoint.pt")["has_masks"]
    history = (result.run_dir / "history.json").read_text()
    fit(None, run_dir=result.run_dir, resume=True, total_timesteps=8)
    assert '"demos-' in history == (result.run_dir / "history.json").read_text()


def test_a_wrong_eval_env_does_not_lose_the_clone(fit):
    settings = {"demos": demonstrate(Aim, 2), "clone_epochs": 1, "eval_every": 50}
    with pytest.raises(InputError, match="the run and the env have different spaces"):
        fit(Aim, run_dir="run", eval_env="CartPole-v1", **settings)
    assert (
        "eval_return"
        in fit(Aim, run_dir="run", resume=True, eval_env=None, total_timesteps=8)[1][-1]
    )
