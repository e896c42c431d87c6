"""A user's core, encoder and extra loss, and starting from another run's weights."""

import json
import sys
from functools import partial

import gymnasium
import pytest
import torch
from torch import nn

import vecenv
from examples.attention_core import Attention
from tests.envs import Counter, Recall
from tests.processes import finish, launch
from tests.train import parts
from tests.train.learn.test_ppo import ratios
from vecenv.cli import main
from vecenv.config.files import read_toml
from vecenv.train import evaluate, load_agent, train
from vecenv.train.model.cores.gru import GRU
from vecenv.train.model.cores.own import OwnCore
from vecenv.train.saving import checkpoint

HERE = "tests.train.parts"
ATTENTION = "examples.attention_core:Attention"


def weights(path):
    return checkpoint.load(path).policies[0].weights


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


@pytest.mark.parametrize("make", [partial(GRU, layers=2), parts.Heedless, parts.Leaky, Attention])
def test_whole_segments_equal_a_plain_loop_that_starts_each_episode_afresh(make):
    torch.manual_seed(0)
    core, x, first = OwnCore(make(6), 6), torch.randn(5, 12, 6), torch.rand(5, 12) < 0.25
    assert core.resets_itself == (make is not parts.Heedless)
    whole = core(x.flatten(0, 1), core.initial_state(5), first, first).view(5, 12, 6)
    for row in range(5):
        state = core.module.initial_state(1)
        for t in range(12):
            if first[row, t]:
                state = core.module.initial_state(1)
            y, state = core.module(x[row, t][None, None], state, torch.zeros(1, 1, dtype=bool))
            torch.testing.assert_close(whole[row, t], y[0, 0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("core", ["gru", f"{HERE}:Heedless", ATTENTION])
def test_the_update_sees_what_a_core_did_in_a_pool(session, core):
    pool = {"vec": "multiprocessing", "num_envs": 4, "num_workers": 2, "env_batch_size": 2}
    run = session(Counter, core=core, **pool)
    nn.init.normal_(run.policy.actor.out.weight)
    for _ in range(3):
        segments = run.collect()
        assert segments.first[:, 1:].any()
        assert (ratios(run.policy, segments) - 1).abs().max() < 1e-4


@pytest.mark.parametrize("core", ["gru", ATTENTION])
@pytest.mark.slow
def test_a_core_solves_the_memory_preset_and_goes_on_in_a_new_process(core):
    result = train("memory", core=core, vec="serial", target_return=0.9, run_dir="r", quiet=True)
    assert result.recent_return >= 0.9
    command = ["-m", "vecenv", "--vec", "serial"]
    code, out, err = finish(launch(*command, "--mode=eval", "--checkpoint=r", "--json"))
    assert code == 0, err
    assert json.loads(out)["mean_return"] >= 0.85
    step = checkpoint.load("r").training["progress"]["step"]
    code, out, err = finish(launch(*command, "--resume=r"))
    assert code == 0, err
    assert "evaluate it:  python -m vecenv --mode eval" in out
    assert checkpoint.load("r").training["progress"]["step"] > step


def test_named_parts_are_rebuilt_and_depend_on_the_seed_alone(fit, capsys):
    named = {"core": parts.Heedless, "encoder": f"{HERE}:encoder", "extra_loss": parts.ValueCopy}
    folders = [fit("cartpole", **named)[0].run_dir for _ in range(2)]
    assert same(*map(weights, folders))
    assert read_toml(folders[0] / "config.toml")["core"] == f"{HERE}:Heedless"
    assert evaluate(load_agent(folders[0]), episodes=2).episodes == 2
    assert f"importing '{HERE}' for the core" in capsys.readouterr().err
    before = checkpoint.load(folders[0]).training["extra_loss"]
    fit(None, run_dir=folders[0], resume=True, total_timesteps=128, learning_rate=0)
    assert same(checkpoint.load(folders[0]).training["extra_loss"], before)
    _, metrics = fit(None, run_dir=folders[0], resume=True, total_timesteps=160, extra_loss=None)
    assert ["copy" in line for line in metrics] == [True] * 4 + [False]


def test_loading_says_what_to_pass_for_a_part_with_no_name(fit, capsys):
    def unnamed(batch, outputs):
        return {}

    core = parts.Leaky(16)
    fit("cartpole", core=core, extra_loss=unnamed, run_dir="r", quiet=False)
    assert "load_agent('r', core=...)" in capsys.readouterr().out
    with pytest.raises(vecenv.InputError, match=r"Leaky object.*as core=, or give --core"):
        load_agent("r")
    fresh = parts.Leaky(16)
    load_agent("r", core=fresh)
    assert torch.equal(fresh.layer.weight, core.layer.weight)
    main(["--mode=eval", "--checkpoint=r", "--episodes=1", f"--core={HERE}:Leaky"])
    more = {"run_dir": "r", "resume": True, "total_timesteps": 128, "core": fresh}
    with pytest.raises(vecenv.InputError, match="as extra_loss="):
        fit(None, **more)
    assert len(fit(None, **more, extra_loss=unnamed)[1]) == 4
    with pytest.raises(vecenv.InputError, match="cannot change core"):
        fit(None, **more | {"core": "gru"})
    with pytest.raises(vecenv.InputError, match="do not fit the network"):
        load_agent("r", core=parts.Heedless(16))


@pytest.mark.parametrize("setting", ["core", "encoder", "extra_loss"])
def test_a_checkpoint_may_not_name_just_anything_as_a_part(fit, setting):
    named = {"core": f"{HERE}:Leaky", "encoder": "torch.nn:Flatten", "extra_loss": parts.push_left}
    file = fit("cartpole", **named)[0].run_dir / "checkpoint.pt"
    load_agent(file)
    contents = torch.load(file)
    contents["config"][setting] = "this:s"
    torch.save(contents, file)
    with pytest.raises(vecenv.InputError, match="a file may not name"):
        train(run_dir=file, resume=True, total_timesteps=200)
    if setting != "extra_loss":
        with pytest.raises(vecenv.InputError, match="a file may not name"):
            load_agent(file)
    assert "this" not in sys.modules


def broken(**methods):
    return type("Broken", (parts.Leaky,), methods)(16)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"core": "gur"}, "lstm or gru or lru or module:name.*'gru'"),
        ({"core": 3}, "must be an nn.Module"),
        ({"core": nn.Linear(16, 16)}, "with initial_state"),
        ({"core": "torch.nn:Linear"}, "a factory that takes the width"),
        ({"core": f"{HERE}:Leeky"}, "no such class.*Leaky"),
        (
            {"core": broken(forward=lambda _, x, s, f: (x[..., :3], s))},
            r"\(2, 5, 16\), but has \(2, 5, 3\)",
        ),
        (
            {"core": broken(forward=lambda _, x, s, f: (x, s.T))},
            r"shape \(2, 16\), but its forward gave \(16, 2\)",
        ),
        ({"core": broken(forward=lambda _, x, s, f: x)}, r"must return \(output, state\)"),
        (
            {"core": broken(initial_state=lambda _, rows: torch.zeros(1, rows, 16))},
            r"\(3, ...\).*gave \(1, 3, 16\)",
        ),
        ({"encoder": nn.Flatten(0)}, r"here \(2, any\), but it gave shape \(8,\)"),
        ({"extra_loss": lambda b, o: o.values.mean()}, "must return a dict"),
        ({"extra_loss": lambda b, o: {"x": o.hidden}}, r"\(4, 8\), but has \(4, 8, 16\)"),
        ({"extra_loss": lambda b, o: {"x": 1.0}}, "must be a tensor"),
        ({"extra_loss": lambda b, o: {"entropy": o.entropy}}, "names another metric"),
        ({"extra_loss": lambda b, o: {"x": o.values / 0}}, "extra_loss's 'x' is not finite"),
    ],
)
def test_a_wrong_part_is_refused_with_what_it_gave(fit, settings, message):
    with pytest.raises(vecenv.VecEnvError, match=message):
        fit("cartpole", **settings)


def test_an_extra_loss_is_added_and_logged(fit):
    result, metrics = fit("cartpole", extra_loss=parts.push_left, total_timesteps=2000)
    assert metrics[0]["left"] == pytest.approx(5 * 0.693, rel=0.05)
    assert metrics[-1]["left"] < 0.5
    assert evaluate(result.agent, episodes=10).mean_length < 12


def test_an_extra_loss_of_zero_changes_nothing_and_sees_matching_samples(fit):
    def watching(batch, outputs):
        assert batch.obs.shape == batch.mask.shape == batch.returns.shape == (4, 8)
        assert outputs.features.shape == outputs.hidden.shape == (4, 8, 16)
        assert torch.equal(batch.first[:, 1:], batch.dones[:, :-1])
        chosen = outputs.logits[:, :, 0].gather(2, batch.discrete_actions)[..., 0]
        torch.testing.assert_close(chosen, outputs.log_probs)
        return {"nothing": 0 * outputs.values.sum()}

    runs = [fit(Recall, compiled=False, extra_loss=x)[0].run_dir for x in (None, watching)]
    assert same(*map(weights, runs))


def test_a_new_run_starts_from_old_weights_on_another_env(fit):
    old = fit("cartpole", core="gru", gamma=0.9)[0].run_dir
    still = {"init_from": old, "learning_rate": 0, "total_timesteps": 1, "quiet": True}
    for env, gamma in ((None, 0.9), ("CartPole-v0", 0.5)):
        new = train(env, **still, **({"gamma": 0.5, "vec": "serial"} if env else {})).run_dir
        saved, before = checkpoint.load(new), weights(old)
        assert (saved.config.core, saved.config.gamma) == ("gru", gamma)
        assert saved.training["progress"]["update"] == 1
        learnt = [name for name in before if name.startswith(("encoder", "core", "actor"))]
        assert all(torch.equal(saved.policies[0].weights[name], before[name]) for name in learnt)
        counts = [
            x["normalizers.0._extra_state"][0, 0] for x in (saved.policies[0].weights, before)
        ]
        assert counts[0] - counts[1] == saved.config.num_envs * (saved.config.segment_length + 1)
    old.rename("gone")
    assert train(run_dir=new, resume=True, total_timesteps=600, quiet=True)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("cartpole", {"hidden_size": 8, "core": "gru"}, "is 16 there, and 8 here; core is 'lstm'"),
        ("Acrobot-v1", {}, r"different spaces: observation.*\(4,\).*\(6,\)"),
        (partial(gymnasium.make, "CartPole-v1"), {"encoder": nn.Flatten()}, "not trained with an"),
        ("cartpole", {"init_from": "nowhere"}, "no checkpoint at nowhere"),
    ],
)
def test_what_differs_from_the_old_run_is_named(fit, env, settings, message):
    fit("cartpole", run_dir="old")
    with pytest.raises(vecenv.InputError, match=message):
        fit(env, **{"init_from": "old"} | settings)


class Drawn(nn.Module):
    """None of its random buffers is saved."""

    def __init__(self):
        super().__init__()
        own = torch.randn(4, 4, generator=torch.Generator().manual_seed(123))
        self.register_buffer("own", own, persistent=False)
        self.register_buffer("seeded", torch.randn(4, 4), persistent=False)
        # A generator of the CPU's would be refused on any other device.
        self.modes = torch.overrides._get_current_function_mode_stack()

    def forward(self, obs):
        return obs @ self.own @ self.seeded


def test_a_factory_draws_as_it_was_written_and_the_same_again_when_its_weights_are_loaded(fit):
    def encoder_of(agent):
        return agent._policies[0].encoder.module

    first = encoder_of(fit("CartPole-v1", encoder=Drawn, run_dir="first", seed=3)[0].agent)
    assert torch.equal(first.own, Drawn().own) and first.modes == []
    fit("CartPole-v1", init_from="first", run_dir="second", seed=4)
    assert torch.equal(encoder_of(load_agent("second")).seeded, first.seeded)


class DrawnLoss(nn.Module):
    def __init__(self, *_):
        super().__init__()
        self.register_buffer("drawn", torch.rand(()), persistent=False)

    def forward(self, *_):
        return {"drawn": self.drawn}


def test_an_extra_loss_is_drawn_again_as_it_was_when_a_later_run_resumes(fit):
    fit("CartPole-v1", run_dir="first", seed=3)
    loss = f"{__name__}:DrawnLoss"
    fit("CartPole-v1", init_from="first", run_dir="second", seed=4, extra_loss=loss)
    _, metrics = fit(None, run_dir="second", resume=True, total_timesteps=160)
    assert metrics[-1]["drawn"] == pytest.approx(metrics[0]["drawn"])


class Masking(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask = nn.Parameter(torch.tensor([0, 0, 0, -torch.inf]), requires_grad=False)

    def forward(self, obs):
        return (obs + self.mask).softmax(-1)


def test_a_constant_of_a_users_module_need_not_be_finite(fit):
    folder = fit("CartPole-v1", encoder=Masking)[0].run_dir
    assert evaluate(load_agent(folder), episodes=1).episodes == 1


def test_a_tuple_of_envs_is_evaluated_as_a_list_is(fit):
    _, metrics = fit((Counter,) * 4, eval_every=64, eval_episodes=2)
    assert metrics[-1]["eval_return"] is not None
