"""Run folders, checkpoints, resuming and evaluation."""

import contextlib
import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.envs import Constant, Counter, Recall, on
from tests.processes import ROOT, finish, script
from vecenv.config.files import read_toml
from vecenv.config.formats import RUN_FORMAT
from vecenv.config.settings import configure
from vecenv.train import evaluate, load_agent
from vecenv.train.saving import checkpoint


def untimed(metrics):
    return [{k: v for k, v in m.items() if k != "sps" and "seconds" not in k} for m in metrics]


def test_a_run_folder_holds_config_metrics_checkpoint_curve_and_events(fit):
    result, metrics = fit("cartpole", total_timesteps=320, tensorboard=True)
    folder = result.run_dir
    assert [m["step"] for m in metrics] == list(range(32, 321, 32))
    assert metrics[0]["episode_return"] is None
    assert metrics[-1]["episode_return"] == result.episode_return > 0
    assert configure(read_toml(folder / "config.toml")) == checkpoint.load(folder).config
    assert torch.load(folder / "checkpoint.pt", weights_only=True)["format"] == RUN_FORMAT
    assert Image.open(folder / "curve.png").width > 300
    assert len(EventAccumulator(str(folder)).Reload().Scalars("entropy")) == 10


def test_a_new_run_never_overwrites_an_old_one(fit):
    first, second = (fit("cartpole")[0].run_dir for _ in range(2))
    assert first != second
    before = (first / "checkpoint.pt").read_bytes()
    with pytest.raises(ValueError, match=r"already holds a run.*--resume"):
        fit("cartpole", run_dir=first)
    assert (first / "checkpoint.pt").read_bytes() == before


def test_a_seed_gives_the_same_metrics_on_either_backend(fit):
    def run(**settings):
        return untimed(
            fit("minigrid", total_timesteps=320, env_kwargs={"max_steps": 9}, **settings)[1]
        )

    torch.manual_seed(0)
    mine = torch.get_rng_state()
    assert run() == run(vec="multiprocessing", num_workers=2) != run(seed=2)
    assert torch.equal(torch.get_rng_state(), mine)


def test_a_policy_from_8_envs_evaluates_on_1_and_on_3(fit):
    result, _ = fit(Recall, num_envs=8, env_batch_size=4, total_timesteps=8000, learning_rate=2e-2)
    for num_envs in (1, 3):
        evaluation = evaluate(result.agent, episodes=20, num_envs=num_envs, deterministic=True)
        assert (evaluation.episodes, evaluation.mean_return, evaluation.mean_length) == (20, 1, 4)


def test_short_episodes_are_not_over_counted(fit):
    envs = [partial(Constant, length=length) for length in (1, 100)]
    evaluation = evaluate(fit(Constant)[0].agent, envs, episodes=10)
    assert (evaluation.episodes, evaluation.mean_length) == (10, 50.5)
    assert evaluation.std_return == pytest.approx(np.std([1, 100] * 5, ddof=1))


def test_an_episode_that_never_ends_is_an_error_not_a_hang(fit, monkeypatch):
    monkeypatch.setattr("vecenv.train.evaluation.quotas.MAX_EPISODE_STEPS", 50)
    with pytest.raises(ValueError, match="add a time limit"):
        evaluate(fit(Constant)[0].agent, partial(Constant, length=10**9), episodes=2)


def test_normalisers_are_saved_and_frozen(fit):
    result, _ = fit(partial(Constant, level=1000, noise=2), run_dir="run")
    moments = result.agent._policies[0].normalizers[0].moments.copy()
    np.testing.assert_allclose(moments[1:], [[1000] * 2, [4] * 2], atol=1.5)
    evaluate(result.agent, Constant, episodes=2)
    state = result.agent.act([1001, 999])[1]
    assert np.array_equal(result.agent._policies[0].normalizers[0].moments, moments)
    code, out, _ = finish(script("""
        from vecenv.train import load_agent
        print(load_agent("run").act([1001, 999])[1].tolist())
    """))  # fmt: skip
    assert (code, json.loads(out)) == (0, state.tolist())


def test_an_agent_plays_one_ordinary_env_within_its_mask(fit):
    agent, env = load_agent(fit("Taxi")[0].run_dir), gymnasium.make("Taxi")
    (obs, info), state = env.reset(seed=0), None
    for _ in range(30):
        action, state = agent.act(obs, state, action_mask=info["action_mask"])
        assert info["action_mask"][action]
        obs, *_, info = env.step(action)
    with pytest.raises(ValueError, match=r"observation: expected shape \(\)"):
        agent.act([1, 2])


def test_a_signal_that_an_env_swallows_still_stops_the_run(fit):
    def swallow():
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        fit(partial(Counter, hook=on("step", swallow, 3)), num_envs=1, run_dir="run")
    assert checkpoint.load("run").training["progress"]["update"] == 1


def stop_at(update):
    def check(metrics):
        if metrics["update"] == update:
            raise KeyboardInterrupt

    return check


def test_a_resumed_run_continues_optimiser_schedule_counters_and_log(fit):
    _, whole = fit("cartpole", total_timesteps=320)
    with pytest.raises(KeyboardInterrupt):
        fit("cartpole", total_timesteps=320, run_dir="run", on_update=stop_at(5))
    with Path("run/metrics.jsonl").open("a") as log:  # as a kill between checkpoints leaves it
        log.write('{"update": 6, "step": 192, "episode_return": 1}\n{"update": 7, "st')
    with pytest.raises(ValueError, match="cannot change hidden_size"):
        fit(None, run_dir="run", resume=True, hidden_size=5)
    _, resumed = fit(None, run_dir="run", resume=True)
    assert untimed(resumed[:5]) == untimed(whole[:5])
    for key in ("update", "step", "learning_rate"):
        assert [m[key] for m in resumed] == [m[key] for m in whole]
    for key in ("seconds", "episodes"):
        assert [m[key] for m in resumed] == sorted(m[key] for m in resumed)
    assert checkpoint.load("run").training["optimizer"]["state"][0]["step"] == 10 * 4


def test_a_kill_during_a_save_leaves_the_last_checkpoint():
    code, _, _ = finish(script("""
        import os, signal
        from vecenv.train import train

        def sabotage(metrics):
            os.fsync = lambda fd: (os.ftruncate(fd, 100), os.kill(os.getpid(), signal.SIGKILL))

        train("cartpole", vec="serial", run_dir="run", checkpoint_seconds=0, on_update=sabotage)
    """))  # fmt: skip
    assert code == -9
    assert checkpoint.load("run").training["progress"]["update"] == 1


class Payload:
    def __reduce__(self):
        return os.mkdir, ("pickled code ran",)


def test_a_checkpoint_that_cannot_be_used_says_why(fit):
    good = fit("cartpole")[0].run_dir / "checkpoint.pt"
    data, contents, bad = good.read_bytes(), torch.load(good), Path("bad.pt")
    middle = data.index(contents["weights"]["hidden.weight"].numpy().tobytes())
    for damaged in (b"", data[: len(data) // 2], data[:middle] + b"flip" + data[middle + 4 :]):
        bad.write_bytes(damaged)
        with pytest.raises(ValueError, match="truncated, damaged"):
            load_agent(bad)
    for saved, message in [
        (contents | {"format": RUN_FORMAT + 1}, f"format {RUN_FORMAT + 1}, newer"),
        (contents | {"architecture": "other"}, "of the kind 'other'.*upgrade"),
        ({"weight": torch.zeros(1)}, "states no format"),
        ({"format": 1}, "not a whole checkpoint"),
        (contents | {"config": Payload()}, "more than tensors and plain values"),
    ]:
        torch.save(saved, bad)
        with pytest.raises(ValueError, match=message):
            load_agent(bad)
    assert not Path("pickled code ran").exists()
    with pytest.raises(ValueError, match="no checkpoint at"):
        load_agent("nowhere")
    with pytest.raises(ValueError, match="different spaces: observation is Box"):
        evaluate(load_agent(good), "Pendulum-v1")


def test_a_run_folder_of_format_1_still_opens(fit):
    folder = shutil.copytree(ROOT / "tests/fixtures/run-format-1", Path("run"))
    recorded = json.loads((folder / "expected.json").read_text())
    action, state = load_agent(folder).act(recorded["obs"], deterministic=True)
    assert [np.asarray(part).tolist() for part in action][:2] == recorded["action"][:2]
    np.testing.assert_allclose(action[2], recorded["action"][2], atol=1e-5)
    np.testing.assert_allclose(state, recorded["state"], atol=1e-5)
    assert configure(read_toml(folder / "config.toml")) == checkpoint.load(folder).config
    _, metrics = fit(None, run_dir=folder, resume=True, total_timesteps=48)
    assert [m["step"] for m in metrics] == [16, 32, 48]


def test_env_kwargs_are_saved_in_plain_types_or_refused_before_training(fit):
    result, _ = fit("tests.envs:Constant", env_kwargs={"level": np.float64(2)})
    assert checkpoint.load(result.run_dir).config.env_kwargs == {"level": 2}
    with pytest.raises(ValueError, match="cannot hold a ndarray"):
        fit("tests.envs:Constant", env_kwargs={"level": np.ones(2)})
