import numpy as np
import pytest

from tests.envs import Counter, Village
from vecenv import _C
from vecenv.config.settings import Config
from vecenv.train.learn.shape import batch_shape


@pytest.mark.parametrize(("asked", "used"), [(64, 64), (10_000, 192), (100, 96), (1, 32)])
@pytest.mark.parametrize(
    "settings",
    [{}, {"lstm_layers": 0, "whole_segments": True}, {"lstm_layers": 0, "extra_loss": "a:b"}],
)
def test_a_minibatch_of_whole_segments_is_exact_or_its_adjustment_is_stated(asked, used, settings):
    shape, note = batch_shape(Config(minibatch_size=asked, **settings), rows=6)
    assert (shape.segments, shape.minibatch) == (6, used)
    assert note is None if asked == used else f"is {used}, not {asked}: it must be whole" in note


@pytest.mark.parametrize(("asked", "used"), [(1, 1), (12, 12), (48, 48), (50, 48), (999, 192)])
def test_without_memory_a_minibatch_need_only_divide_the_batch(asked, used):
    shape, note = batch_shape(Config(minibatch_size=asked, lstm_layers=0), rows=6)
    assert shape.minibatch == used
    assert note is None if asked == used else f"is {used}, not {asked}: it must divide" in note


@pytest.mark.parametrize(("whole", "steps"), [(False, 3 * 16), (True, 3 * 4)])
def test_an_update_takes_a_step_for_each_minibatch(session, whole, steps):
    settings = {"lstm_layers": 0, "minibatch_size": 2, "update_epochs": 3, "whole_segments": whole}
    run = session(Counter, **settings)
    run.learner.update(run.collect(), 1e-3)
    assert run.learner.state_dict()["optimizer"]["state"][0]["step"] == steps


def test_a_minibatch_with_no_live_sample_takes_no_step(session):
    run = session(Village, lstm_layers=0, minibatch_size=1, update_epochs=1)
    segments = run.collect()
    assert not segments.live.all()
    metrics = run.learner.update(segments, 1e-3)
    assert np.isfinite(list(metrics.values())).all()
    assert run.learner.state_dict()["optimizer"]["state"][0]["step"] == segments.live.sum()


@pytest.mark.parametrize(("count", "size"), [(1, 7), (5, 1), (4, 1500)])
def test_each_epoch_deals_every_member_once_and_no_bit_follows_the_threads(count, size):
    dealt = _C.deal_minibatches(_C.ThreadPool(1), 7, 1, 3, count, size)
    for epoch in dealt.reshape(3, -1):
        assert sorted(epoch) == list(range(count * size))
    assert (dealt // count == np.arange(size)).all()
    assert np.array_equal(_C.deal_minibatches(_C.ThreadPool(3), 7, 1, 3, count, size), dealt)


def test_every_order_is_as_likely_and_each_epoch_update_and_seed_has_its_own():
    deals = [
        _C.deal_minibatches(_C.ThreadPool(1), seed, update, 2, 3, 6000).reshape(2, 3, -1) % 3
        for seed, update in ((0, 1), (0, 2), (1, 1))
    ]
    orders = [3 * epoch[0] + epoch[1] for deal in deals for epoch in deal]
    _, counts = np.unique(orders, return_counts=True)
    assert counts.tolist() == pytest.approx([6000] * 6, rel=0.05)
    for other in orders[1:]:
        assert (other == orders[0]).mean() == pytest.approx(1 / 6, abs=0.02)
