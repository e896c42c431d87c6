"""What derives from the table of a row's fields, and the keeper of episodes on its own."""

from dataclasses import fields, replace

import numpy as np
import pytest
from gymnasium import spaces

from vecenv import _C, Batch
from vecenv.backends.ray.packing import pack_rows, unpack_rows
from vecenv.engine.batches import batch_maker
from vecenv.rows.block import Block, block_bytes
from vecenv.rows.plan import Plan
from vecenv.rows.spec import build_spec


def new_block():
    """Three workers with two rows each, but the last with one."""
    spec = build_spec({None: (spaces.Box(0, 9, (3,)), spaces.Discrete(2))}, 1, (), 8)
    plan = Plan(num_envs=5, envs_per_worker=2, batch_size=5)
    return Block(np.zeros(block_bytes(spec, plan), np.uint8), spec, plan)


def random_block(seed):
    block, rng = new_block(), np.random.default_rng(seed)
    for rows in map(block.rows_of, range(3)):
        for array in vars(rows).values():
            array[...] = rng.integers(2 if array.dtype == bool else 99, size=array.shape)
        rows.final_obs[~(rows.terminated | rows.truncated)] = 0
    rows.has_action_mask[0] = True
    return block


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize(("workers", "ids"), [((1, 2), [2, 3, 4]), ((0, 2), [0, 1, 4])])
def test_each_field_of_a_batch_is_the_blocks_of_that_name(copy, workers, ids):
    block = random_block(0)
    written = [vars(block.rows_of(worker)) for worker in workers]
    expected = {name: np.concatenate([rows[name] for rows in written]) for name in written[0]}
    batch = batch_maker(block).make(workers, copy)
    expected |= {"ids": ids, "restarted": [False] * 3, "infos": {}, "final_infos": {}}
    expected["game_over"] = None  # as this is no PettingZoo env
    for field in fields(Batch):
        np.testing.assert_equal(getattr(batch, field.name), expected[field.name], field.name)
    assert np.shares_memory(batch.obs, block.obs) == (not copy and workers == (1, 2))


def test_no_two_workers_have_one_byte_fields_in_one_cache_line():
    block = new_block()
    lines = [
        {(address - block.obs.ctypes.data) // 64 for address in (x.ctypes.data, x[-1:].ctypes.data)}
        for rows in map(block.rows_of, range(3))
        for x in (rows.terminated, rows.truncated, rows.mask, rows.first)
    ]
    assert len(set.union(*lines)) == sum(map(len, lines)) == 12


@pytest.mark.parametrize("seed", range(4))
def test_packed_rows_carry_every_field_but_the_actions(seed):
    sent, received = random_block(seed).rows_of(1), random_block(seed + 10).rows_of(1)
    expected = vars(sent) | {"actions": received.actions.copy()}
    unpack_rows(pack_rows(sent), received)
    np.testing.assert_equal(vars(received), expected)


def test_an_absent_agents_observation_does_not_travel():
    sent, received = new_block().rows_of(0), random_block(0).rows_of(0)
    sent.obs[0], sent.mask[:] = 7, True
    whole = len(pack_rows(sent))
    sent.mask[1] = False
    packed = pack_rows(sent)
    assert len(packed) == whole - sent.obs[1].nbytes
    unpack_rows(packed, received)
    assert received.obs.tolist() == [[7] * 3, [0] * 3]


def test_an_episode_is_totalled_ended_and_cleared():
    rows = new_block().rows_of(0)
    episodes = _C.Episodes(rows)
    episodes.begin_where(np.ones(2, bool))
    assert rows.first.all() and rows.mask.all()
    for step in (1, 2):
        episodes.clear_outcomes()
        rows.rewards[:], rows.obs[:], rows.truncated[1] = step, step, step == 2
        assert episodes.record_all() == (step == 2)
    assert not rows.first.any()
    assert (rows.episode_returns.tolist(), rows.episode_lengths.tolist()) == ([0, 3], [0, 2])
    assert (rows.running_returns.tolist(), rows.running_lengths.tolist()) == ([3, 0], [2, 0])
    assert rows.final_obs.tolist() == [[0] * 3, [2] * 3]
    rows.truncated[:] = False  # as a user may do to a batch of views
    episodes.clear_outcomes()
    assert not (rows.final_obs.any() or rows.episode_returns.any() or rows.rewards.any())


def test_the_keeper_of_episodes_stays_inside_its_rows():
    rows = new_block().rows_of(0)
    episodes = _C.Episodes(rows)
    for call in (episodes.begin, episodes.vacate, lambda row: episodes.record(row, True)):
        for row in (-1, 2):
            with pytest.raises(IndexError):
                call(row)
    with pytest.raises(ValueError, match="expected a buffer of 2 bytes"):
        episodes.begin_where(np.ones(3, bool))
    with pytest.raises(ValueError, match="rewards has the wrong size"):
        _C.Episodes(replace(rows, rewards=np.zeros(1)))
    with pytest.raises(ValueError, match="no rows"):
        _C.Episodes(rows[:0])
