"""The spaces that the envs of the mixed test can have, and random values of them."""

import numpy as np
from gymnasium import Space, spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


class Sentence(Space):
    """Text that states no length, as MiniGrid's missions do."""

    def __init__(self):
        super().__init__(dtype=str)

    def __eq__(self, other):
        return isinstance(other, Sentence)


def vector(size=4):
    return Box(-5, 5, (size,), np.float32)


def grid():
    return Box(0, 60, (4, 4, 2), np.uint8)


# A step is recognised by the first array of its observation, so that must be large enough never to
# repeat. In a Dict it is called "a". `extra` makes a space larger, for agents that are unequal.
OBSERVATIONS = {
    "vector": lambda extra: vector(4 + extra),
    "categories": lambda extra: MultiDiscrete([100] * (12 + extra)),
    "grid": lambda extra: grid(),
    "planes": lambda extra: Box(0, 1, (5, 6, 3), np.uint8),
    "image": lambda extra: Box(0, 255, (36, 36, 3), np.uint8),
    "stacked": lambda extra: Box(0, 255, (2, 36, 36, 3), np.uint8),
    "nested": lambda extra: Dict(
        a=vector(4 + extra),
        seen=Dict(board=grid(), kind=Discrete(4, start=2)),
        stack=Tuple([MultiBinary(2), vector(1)]),
        view=vector(2),
    ),
    "text": lambda extra: Dict(
        a=vector(4 + extra), cells=Box(0, 3, (2, 3, 2), np.uint8), mission=Sentence()
    ),
    "sequence": lambda extra: Dict(a=vector(4 + extra), items=spaces.Sequence(vector(2))),
    "graph": lambda extra: Dict(a=vector(4 + extra), map=spaces.Graph(vector(2), Discrete(3))),
    "one_of": lambda extra: Dict(a=vector(4 + extra), tool=spaces.OneOf([vector(2), Discrete(3)])),
}
IMAGES = ("image", "stacked")
VARIABLE = ("sequence", "graph", "one_of")
DICTS = ("nested", "text", *VARIABLE)

ACTIONS = {
    "discrete": lambda extra: Discrete(4 + extra),
    "multi_discrete": lambda extra: MultiDiscrete([2, 3 + extra]),
    "box": lambda extra: Box(-2, 3, (2 + extra,), np.float32),
    "nested": lambda extra: Dict(
        hands=Tuple([Box(0, 1, (1 + extra,), np.float32), MultiBinary(2)]),
        move=Discrete(3, start=-1),
    ),
}


def choices(action_space):
    """The size of each choice of an action space that can have a mask."""
    return np.ravel(action_space.n if isinstance(action_space, Discrete) else action_space.nvec)


def sample_mask(action_space, rng):
    parts = []
    for size in choices(action_space):
        legal = rng.random(size) < 0.5
        legal[rng.integers(size)] = True
        parts.append(legal)
    return np.concatenate(parts)


def is_legal(action, action_space, mask):
    sizes = choices(action_space)
    return mask[sizes.cumsum() - sizes + np.ravel(action)].all()


def sample(space, rng):
    """Like `space.sample()`, but from the env's own generator, and much quicker."""
    match space:
        case Box() if space.dtype.kind == "f":
            return rng.uniform(-1, 1, space.shape).astype(space.dtype)
        case Box():
            return rng.integers(0, space.high.flat[0], space.shape, space.dtype, endpoint=True)
        case Discrete():
            return space.start + rng.integers(space.n)
        case MultiDiscrete():
            return rng.integers(space.nvec)
        case MultiBinary():
            return rng.integers(2, size=space.shape, dtype=np.int8)
        case Dict():
            return {key: sample(part, rng) for key, part in space.items()}
        case Tuple():
            return tuple(sample(part, rng) for part in space)
        case Sentence():
            return f"go to door {rng.integers(9)}"
        case spaces.Sequence():
            return tuple(sample(space.feature_space, rng) for _ in range(rng.integers(4)))
        case spaces.Graph():
            nodes = np.stack([sample(space.node_space, rng) for _ in range(rng.integers(1, 4))])
            edges = np.array([sample(space.edge_space, rng) for _ in range(rng.integers(1, 4))])
            links = rng.integers(len(nodes), size=(len(edges), 2))
            return spaces.GraphInstance(nodes, edges, links)
        case spaces.OneOf():
            index = rng.integers(len(space.spaces))
            return index, sample(space.spaces[index], rng)
    raise NotImplementedError(space)
