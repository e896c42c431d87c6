"""Compiled convolutions against torch's, on seeded random images and boards."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.train.model import twins
from tests.train.model.twins import each_instruction_set
from vecenv.train.model.encoders import ImageEncoder

# The channels or the stack, around the two axes of space, and the order that reads them.
AXES = {
    "plane": (lambda plane: plane, "hwc"),
    "channels last": (lambda plane: (*plane, 3), "hwc"),
    "channels first": (lambda plane: (5, *plane), "chw"),
    "stack, channels last": (lambda plane: (2, *plane, 3), "hwc"),
    "stack, channels first": (lambda plane: (2, 3, *plane), "chw"),
}
# The encoder, the least and the greatest side, and the space's bounds and dtype.
CONTENTS = {
    "bytes under three layers": ("image", 60, 75, (0, 255), "u1"),
    "floats under two": ("image", 17, 45, (-2, 2), "f4"),
    "depths under one or none": ("image", 4, 16, (0, 3000), "u2"),
    "a board of flags": ("board", 1, 11, (0, 1), "?"),
    "a board of ids": ("board", 1, 11, (-3, 8), "i1"),
    "a board of numbers": ("board", 1, 11, (-math.inf, math.inf), "f4"),
}
pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element")
each_image = pytest.mark.parametrize(
    "kind", [(axes, contents) for axes in AXES for contents in CONTENTS], ids="; ".join
)


def image_case(axes, contents, shape=None):
    seed = list(AXES).index(axes) * len(CONTENTS) + list(CONTENTS).index(contents)
    rng = np.random.default_rng(seed)
    (around, order), (encoder, least, most, bounds, dtype) = AXES[axes], CONTENTS[contents]
    image = spaces.Box(*bounds, around(rng.integers(least, most, 2).tolist()), dtype)
    space = spaces.Dict(image=image, **({"other": spaces.Discrete(3)} if seed % 4 == 0 else {}))
    shapes = [(3, 2), (2, 4)] if most > 20 else [(2, 1), (7, 5), (3, 60), (70, 2)]
    return twins.case_of(
        space,
        seed,
        rng,
        shape or shapes[rng.integers(len(shapes))],
        repeats=seed % 5 == 0,
        encoders={"image": f"{encoder}-{order}"},
        center_images=seed % 7 > 1,
    )


@each_instruction_set
@each_image
def test_acting_and_the_gradient_equal_torchs(kind, instruction_set):
    case = image_case(*kind)
    twins.assert_acts_as_torch(case, instruction_set, seed=0)
    twins.assert_gradient_is_torchs(case, instruction_set, seed=0)


@each_instruction_set
@pytest.mark.parametrize("contents", ["floats under two", "a board of ids"])
def test_updates_move_the_filters_and_the_mean_image_as_torchs_do(contents, instruction_set):
    twins.assert_updates_as_torch(image_case("channels first", contents, (6, 5)), instruction_set)


@pytest.mark.parametrize("contents", ["depths under one or none", "a board of ids"])
def test_no_bit_depends_on_the_threads_or_on_the_width_of_fused_vectors(contents):
    twins.assert_no_bit_depends_on_the_machine(image_case("channels last", contents, (50, 3)))


@pytest.mark.parametrize("axes", AXES)
def test_the_encoder_sees_each_channel_as_a_plane_of_its_own(axes):
    (around, order), plane = AXES[axes], (6, 7)
    space = spaces.Box(0, 1, around(plane), np.float32)
    rng = np.random.default_rng(0)
    policy = twins.case_of(space, 0, rng, (2, 1), encoders={"obs": f"board-{order}"}).policy
    (encoder,) = policy.encoder.parts
    assert isinstance(encoder, ImageEncoder)
    board = rng.random(space.shape, np.float32)
    first_axis = space.shape.index(plane[0])
    planes = np.moveaxis(board, (first_axis, first_axis + 1), (-2, -1)).reshape(-1, *plane)
    assert np.array_equal(encoder.pixels(torch.from_numpy(board[None]))[0], planes)
