"""PPO's arithmetic on fixed numbers, each worked out by hand."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pytest import approx

from tests.train.networks import action_head, policy_of
from vecenv.config.settings import Config
from vecenv.rows.layout import Layout
from vecenv.train.learn import ppo
from vecenv.train.learn.loss import PPOLoss
from vecenv.train.model.decoding import ActionDecoder
from vecenv.train.model.description import Dense
from vecenv.train.model.heads import ValueHead
from vecenv.train.model.segments import Samples, Segments
from vecenv.train.model.torch_network import TorchNetwork
from vecenv.train.model.value_scale import ValueScale

CONFIG = Config(
    hidden_size=4, lstm_layers=0, update_epochs=1, gamma=0.0, clip_coef=0.2, value_init="zero"
)


def constant_policy():
    """It takes its two actions with probabilities 0.25 and 0.75, and values every state at 1."""
    layouts = (Layout(spaces.Discrete(2), role, 8) for role in ("observation", "action"))
    policy = policy_of(CONFIG, *layouts)
    with torch.no_grad():
        policy.actor.out.weight.zero_()
        policy.actor.out.bias.copy_(torch.tensor([0.25, 0.75]).log())
        policy.critic.out.bias.fill_(1)
    return policy


def segment(ratios=(1, 1, 1, 1), rewards=(0, 0, 0, 0), values=(0, 0, 0, 0)):
    """Four samples of action 1, whose probability is now `ratios` times what it was.

    A fifth sample is not live, and holds numbers that would spoil every result.
    """

    def steps(numbers):
        return np.float32([[*numbers, 50]])

    return Segments(
        inputs=[np.zeros((1, 5), np.uint8)],
        state=np.zeros((1, 0, 2, 4), np.float32),
        first=np.zeros((1, 5), bool),
        live=np.array([[True] * 4 + [False]]),
        action_mask=np.ones((1, 5, 2), bool),
        discrete=np.ones((1, 5, 1), np.int64),
        continuous=np.zeros((1, 5, 0), np.float32),
        log_probs=steps(np.log(0.75 / np.array(ratios))),
        values=steps(values),
        version=np.zeros((1, 5), np.int64),
        rewards=steps(rewards),
        dones=np.zeros((1, 5), bool),
        next_values=steps([0] * 4),
        rows=np.zeros(1, np.int64),
    )


def loss_terms(policy, samples, advantages=(0, 0, 0, 0), returns=(0, 0, 0, 0)):
    advantages, returns = (torch.tensor([*numbers, 50.0]) for numbers in (advantages, returns))
    _, terms = PPOLoss(CONFIG)(policy, Samples(samples.map(torch.from_numpy), advantages, returns))
    return {name: term.item() for name, term in terms.items()}


def update(policy, samples):
    return ppo.Learner(TorchNetwork(policy), CONFIG, samples.live.shape[1], seed=0).update(
        samples, learning_rate=0
    )


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "clipped"),
    [
        (1.1, 2, -2.2, 0),
        (1.5, 2, -2.4, 1),  # a gain counts only up to the clip
        (0.5, -2, 1.6, 1),
        (1.5, -2, 3.0, 1),  # a loss counts in full
        (0.5, 2, -1.0, 1),
    ],
)
def test_the_policy_loss_is_the_worse_of_clipped_and_unclipped(ratio, advantage, loss, clipped):
    terms = loss_terms(constant_policy(), segment([ratio] * 4), [advantage] * 4)
    assert (terms["policy_loss"], terms["clip_fraction"]) == approx((loss, clipped))


def test_the_value_loss_is_half_the_squared_error_in_standard_deviations():
    policy = constant_policy()
    policy.critic.std.fill_(2)  # so it predicts 2
    terms = loss_terms(policy, segment(), returns=[2, 4, -2, 8])
    assert terms["value_loss"] == approx(0.5 * (0 + 1 + 4 + 9) / 4)


def test_the_entropy_of_a_categorical():
    assert loss_terms(constant_policy(), segment())["entropy"] == approx(0.5623351)


def test_the_entropy_of_a_normal_sums_over_its_dimensions():
    head = action_head(spaces.Box(-1, 1, (3,)), 4)
    assert head(torch.ones(1, 4), None).entropy().item() == approx(3 * (1.4189385 - 0.5))


def test_the_kl_estimate_is_the_ratio_less_one_less_its_log():
    terms = loss_terms(constant_policy(), segment([1, 1, 2, 4]))
    assert terms["approx_kl"] == approx((1 + 3 - math.log(8)) / 4)


def test_explained_variance_compares_the_errors_with_the_returns():
    # With gamma 0 the returns are the rewards, of variance 5. The errors have variance 4.
    metrics = update(constant_policy(), segment(rewards=[0, 2, 4, 6], values=[2, 0, 6, 4]))
    assert metrics["explained_variance"] == approx(0.2)


@pytest.mark.parametrize(("error", "size"), [(2, 1), (0.15, 0.1)])
def test_advantages_are_standardised_but_small_ones_stay_small(error, size):
    # The returns' standard deviation is 5, so advantages are divided by at least 1.5.
    rewards = np.array([-5, -5, 5, 5])
    values = rewards - 7 - error * np.array([1, -1, 1, -1])
    metrics = update(constant_policy(), segment([1.1, 1, 1, 1], rewards, values))
    assert metrics["policy_loss"] == approx(-0.1 * size / 4, abs=1e-6)


def test_rescaling_the_value_head_follows_the_returns_and_keeps_its_predictions():
    head, hidden = ValueHead(Dense(2, 1)), torch.tensor([[1.0, 0], [0, 1]])
    head.out.weight.data = torch.tensor([[3.0, -1]])
    ValueScale(head).rescale(mean=10, variance=4, min_std=0.1)
    assert (head.mean.item(), head.std.item()) == approx((10, 2))
    assert head(hidden).tolist() == approx([3, -1], abs=1e-5)
    # The first batch now weighs 0.9 to this one's 1.
    ValueScale(head).rescale(mean=29, variance=0, min_std=0.1)
    assert (head.mean.item(), head.std.item()) == approx((20, math.sqrt(934.6 / 1.9 - 400)))
    assert head(hidden).tolist() == approx([3, -1], abs=1e-5)


def test_constant_returns_leave_the_value_head_a_usable_scale():
    head = ValueHead(Dense(2, 1))
    ValueScale(head).rescale(mean=5, variance=0, min_std=0.1)
    assert head.std.item() == approx(0.1)


@pytest.mark.parametrize(("anneal", "rates"), [(True, [8, 6, 4, 2]), (False, [8, 8, 8, 8])])
def test_the_learning_rate_falls_linearly_from_its_setting(fit, anneal, rates):
    result, metrics = fit("cartpole", total_timesteps=128, learning_rate=0.008, anneal_lr=anneal)
    assert [1000 * m["learning_rate"] for m in metrics] == approx(rates)
    optimizer = torch.load(result.run_dir / "checkpoint.pt")["training"]["optimizer"]
    assert 1000 * optimizer["param_groups"][0]["lr"] == approx(rates[-1])


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(2, 10, (4,)), [2, 4, 6.8, 10]),
        (spaces.Box(2, 10, (4,), np.int32), [2, 4, 7, 10]),
        (spaces.Box(-np.inf, np.inf, (4,)), [-3, -0.5, 0.2, 3]),
        (spaces.Box(0, np.inf, (4,)), [0, 0.5, 1.2, 4]),
        (spaces.Box(-np.inf, -10, (4,)), [-50, -25, -18, -10]),
        (spaces.Box(1e6, 5e6, (4,)), [1e6, 2e6, 3.4e6, 5e6]),
        (spaces.Box(-3e38, 3e38, (4,)), [-3, -0.5, 0.2, 3]),
    ],
)
def test_a_box_action_spans_its_bounds_from_minus_one_to_one(space, expected):
    decode = ActionDecoder(Layout(space, "action", 8), (), joint_bounds=False)
    (action,) = decode(np.zeros((1, 0), np.int64), np.float32([[-3, -0.5, 0.2, 3]]))
    assert action.dtype == space.dtype
    assert action.tolist() == approx(expected)


def draws(space, bias, action_mask=None):
    head, rows = action_head(space, 1), 40_000
    with torch.no_grad():
        head.out.bias.copy_(bias)
        mask = None if action_mask is None else torch.tensor([action_mask] * rows)
        return head(torch.zeros(rows, 1), mask).sample(torch.Generator().manual_seed(0))


def test_discrete_actions_are_drawn_as_often_as_their_probabilities_say():
    probabilities = torch.tensor([0.3, 0.7, 0.1, 0.5, 0.2, 0.2])
    mask = [True, True, True, False, True, True]
    discrete, _ = draws(spaces.MultiDiscrete([2, 4]), probabilities.log(), mask)
    first, second = (column.bincount(minlength=4) / len(column) for column in discrete.T)
    assert first.tolist() == approx([0.3, 0.7, 0, 0], abs=0.01)
    assert second.tolist() == approx([0.2, 0, 0.4, 0.4], abs=0.01)
    assert first[2:].sum() == second[1] == 0


def test_continuous_actions_have_their_mean_and_standard_deviation():
    _, continuous = draws(spaces.Box(-1, 1, (2,)), torch.tensor([0.5, -2]))
    assert continuous.mean(0).tolist() == approx([0.5, -2], abs=0.01)
    assert continuous.std(0).tolist() == approx([math.exp(-0.5)] * 2, abs=0.01)
