from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import GraphInstance

import vecenv
from tests.envs import Sampler
from tests.games import Needle
from vecenv.rows.layout import Layout

PAIR, THREE = spaces.Box(0, 9, (2,), np.int16), spaces.Discrete(3)
GRAPH = spaces.Graph(THREE, THREE)
LINK = np.array([[0, 1]])


def packed(space, *values):
    layout = Layout(space, "observation", 8, max_items=3)
    row, codec = np.zeros((1, layout.nbytes), np.uint8), layout.codec()
    for value in values:
        codec.pack(value, row, 0)
    return layout.unpack(row)


def test_a_shorter_sequence_leaves_nothing_of_the_last():
    got = packed(spaces.Sequence(PAIR), [[1, 2]] * 3, ((3, 4),))
    assert (got["items"].tolist(), got["length"].tolist()) == ([[[3, 4], [0, 0], [0, 0]]], [1])
    assert packed(spaces.Sequence(PAIR), [[1, 2]], ())["items"].sum() == 0


def test_a_graph_may_have_links_with_no_edge_space():
    got = packed(spaces.Graph(THREE, None), GraphInstance(np.array([2, 1]), None, LINK))
    assert list(got) == ["nodes", "edge_links", "num_nodes", "num_edges"]
    assert (got["edge_links"][0, 0].tolist(), got["num_edges"][0]) == ([0, 1], 1)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Sequence(THREE), (0,) * 4, "has 4 items, but max_items is 3"),
        (spaces.Sequence(THREE, stack=True), np.zeros(32, int), "has 32 items"),  # a row's bytes
        (spaces.Sequence(spaces.Sequence(THREE)), ((), (1,) * 5), r"\['items'\] has 5 items"),
        (spaces.Sequence(THREE), 2, "expected a tuple or an array of items"),
        (spaces.Sequence(THREE), (0.5,), "0.5 at .* does not fit"),
        (spaces.Sequence(PAIR), (1, 2), r"expected shape \(2, 2\)"),
        (spaces.Sequence(spaces.Text(2)), ("long",), "does not fit its field of 2"),
        (
            spaces.Sequence(spaces.Dict(a=THREE, b=THREE), stack=True),
            {"a": [1], "b": [1, 2]},
            "different numbers of items",
        ),
        (GRAPH, GraphInstance(np.zeros(4), None, None), "has 4 nodes"),
        (GRAPH, GraphInstance(np.zeros(2), np.zeros(4), LINK.repeat(4, 0)), "has 4 edges, but max"),
        (GRAPH, GraphInstance(np.zeros(1), np.zeros(1), LINK), "links node 1, but there are 1"),
        (GRAPH, GraphInstance(np.zeros(2), None, LINK), "0 edges but 1 edge_links"),
        (spaces.Graph(THREE, None), GraphInstance(np.zeros(2), [1], LINK), "no edge_space"),
        (GRAPH, {"nodes": [0]}, "expected a GraphInstance"),
        *(
            [
                (spaces.OneOf([THREE, PAIR]), (2, 0), "the index is 2, not 0 to 1"),
                (spaces.OneOf([THREE, PAIR]), (1, 0), r"\['values'\]\[1\]: expected shape \(2,\)"),
                (spaces.OneOf([THREE, PAIR]), 1, r"expected \(index, value\)"),
            ]
            if hasattr(spaces, "OneOf")
            else []
        ),  # Gymnasium 0.29 has none
    ],
)
def test_a_wrong_value_is_refused(space, value, message):
    with pytest.raises(vecenv.InputError, match=message):
        packed(space, value)


def test_too_many_items_names_the_env_the_key_and_the_flag(make):
    envs = make(Needle, 2, env_kwargs=[{"most": 1}, {"most": 500}], max_items=2)
    with pytest.raises(vecenv.WorkerError, match=r"env 1 .*\['things'\] has \d+ .*--max-items"):
        envs.reset(seed=0)


def test_limits(start):
    deep = spaces.Sequence(spaces.Sequence(spaces.Sequence(PAIR)))
    with pytest.raises(vecenv.InputError, match=r"GiB.*lower max_items"):
        start(partial(Sampler, deep, THREE), backend="serial", max_items=100_000)
    with pytest.raises(vecenv.InputError, match="max_items must be a whole number of at least 1"):
        start(Needle, max_items=0)
    with pytest.raises(vecenv.InputError, match="action has the space Sequence"):
        start(partial(Sampler, THREE, spaces.Sequence(THREE)), backend="serial")
