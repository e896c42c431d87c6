from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import vecenv
from tests.envs import Sampler
from tests.games import Either, Needle, Neighbours
from tests.random_spaces import random_variable_space
from tests.train.networks import policy_of
from vecenv.config.settings import Config
from vecenv.rows.layout import Layout
from vecenv.rows.spaces import difference
from vecenv.rows.variable import presence
from vecenv.train import evaluate, export, load_agent
from vecenv.train.saving.spaces import decode_space, encode_space


@pytest.mark.parametrize("task", [Needle, Neighbours, Either])
@pytest.mark.slow
def test_a_task_that_needs_the_contents_is_solved(fit, task):
    sizes = {"num_envs": 32, "segment_length": 4, "minibatch_size": 64, "hidden_size": 32}
    settings = {"lstm_layers": 0, "learning_rate": 4e-3, "max_items": 8}
    result, _ = fit(task, total_timesteps=5000, **sizes, **settings)
    agent = load_agent(result.run_dir)
    assert evaluate(agent, episodes=200, deterministic=True).mean_return > 0.97
    env = task()
    for seed in range(5):
        assert agent.act(env.reset(seed=seed)[0], deterministic=True)[0] == env.answer


@pytest.mark.parametrize("seed", range(24))
def test_padding_changes_neither_output_nor_gradient(seed):
    rng = np.random.default_rng(seed)
    space = random_variable_space(rng, 1)
    assert difference(decode_space(encode_space(space)), space, "observation") is None
    space.seed(seed)
    values, live = [space.sample() for _ in range(5)], np.ones(5, bool)
    layouts = [Layout(space, "observation", 8, max_items=most) for most in (90, 97)]
    policy = policy_of(Config(hidden_size=8), layouts[0], Layout(spaces.Discrete(2), "action", 8))
    results = []
    for layout, spoil in zip(layouts, (False, True), strict=True):
        rows, codec = np.zeros((5, layout.nbytes), np.uint8), layout.codec()
        for row, value in enumerate(values):
            codec.pack(value, rows, row)
        inputs = policy.features.for_layout(layout)(rows, live)
        present = dict(presence(layout.root, layout.unpack(rows), live))
        for leaf, part in zip(layout.leaves, inputs, strict=True) if spoil else ():
            part[~present[leaf.path]] = np.nan if part.dtype.kind == "f" else 1
        policy.zero_grad()
        (encoded := policy.encoder(list(map(torch.from_numpy, inputs)))).square().sum().backward()
        results.append([encoded, *(p.grad for p in policy.parameters() if p.grad is not None)])
    assert len(results[0]) > 1 and results[0][0].any()
    assert all(map(torch.equal, *results))


def test_normalisers_learn_only_from_what_is_present(session):
    run = session(partial(Sampler, spaces.Sequence(spaces.Box(5, 7, ())), spaces.Discrete(2)))
    run.collect()
    _, mean, variance = run.policy.normalizers[0].moments
    assert mean == pytest.approx(6, abs=0.2) and variance < 0.5


def test_max_items_may_be_raised_for_a_trained_agent(fit):
    fit(Needle, run_dir="run", max_items=6)
    longer = {"env_kwargs": {"most": 30}}
    with pytest.raises(vecenv.WorkerError, match="max_items is 6"):
        evaluate(load_agent("run"), **longer)
    assert evaluate(load_agent("run"), episodes=9, max_items=30, **longer).episodes == 9
    obs = {"things": ({"colour": 0, "number": 1.0},) * 30, "time": 0}
    assert load_agent("run", max_items=30).act(obs)[0] in (0, 1)
    result, log = fit(None, run_dir="run", resume=True, total_timesteps=192, max_items=30, **longer)
    assert log[-1]["step"] == 192
    with pytest.raises(vecenv.InputError, match="cannot be exported"):
        export(result.agent, "agent.onnx")


def test_an_encoder_of_your_own_gets_the_unpacked_form(fit):
    shapes = set()

    class Counting(torch.nn.Module):
        def forward(self, obs):
            shapes.add(obs["things"]["items"]["number"].shape[1:])
            return obs["things"]["length"][:, None].float()

    fit(Needle, encoder=Counting(), max_items=7)
    assert shapes == {(7,)}


def test_a_bad_item_names_its_env(fit):
    class Broken(Needle):
        def ask(self, rng, answer):
            return {"things": ({"colour": 1, "number": np.nan},) * 2, "time": 0}

    with pytest.raises(vecenv.NotFiniteError, match=r"in env 2, .*\['number'\] holds nan"):
        fit([Needle, Needle, Broken], num_envs=3)
