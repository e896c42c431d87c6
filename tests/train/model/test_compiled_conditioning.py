"""--condition-on-text, and texts that end early: the compiled network against torch."""

import numpy as np
import pytest
from gymnasium import spaces

from tests.train.model.twins import (
    assert_acts_as_torch,
    assert_gradient_is_torchs,
    assert_no_bit_depends_on_the_machine,
    assert_updates_as_torch,
    case_of,
    each_instruction_set,
)
from vecenv.train.model.features import Words


def random_grid(rng):
    channels = [(), (2,), (3,), (3,), (7,)][rng.integers(5)]
    return spaces.Box(0, rng.choice([2, 5, 254]), (*rng.integers(1, 10, 2), *channels), "u1")


def random_case(seed, shape=None, **settings):
    """A text and a grid, in any order among other leaves. The texts are padded as real ones are."""
    rng = np.random.default_rng(seed)
    others = [spaces.Discrete(4), spaces.Box(-1, 1, (3,)), spaces.Text(5), random_grid(rng)]
    leaves = [spaces.Text(int(rng.choice([1, 9, 321]))), random_grid(rng)]
    leaves += [leaf for leaf in others if rng.random() < 0.4]
    space = spaces.Dict({str(key): x for key, x in zip(rng.permutation(9), leaves, strict=False)})
    settings = {"condition_on_text": True} | settings
    case = case_of(space, seed, rng, shape, repeats=seed % 2, **settings)
    for (index, encoder), part in zip(
        case.policy.leaf_encoders(), case.policy.features.parts, strict=True
    ):
        if isinstance(part, Words):
            case.segments.inputs[index][..., rng.integers(1, 7) :] = 0
            encoder.words.weight.data[0] = 0
    return case


@each_instruction_set
@pytest.mark.parametrize("seed", range(12))
def test_acting_and_the_gradient_equal_torchs(seed, instruction_set):
    case = random_case(seed, condition_on_text=seed < 9)
    assert any(x.kind == "conditioned" for x in case.policy.description.encoders) == (seed < 9)
    assert_acts_as_torch(case, instruction_set, seed)
    assert_gradient_is_torchs(case, instruction_set, seed)


@pytest.mark.parametrize("seed", range(2))
def test_an_update_equals_torchs(seed):
    assert_updates_as_torch(random_case(seed, (6, 5)), None)


def test_no_bit_depends_on_the_threads():
    assert_no_bit_depends_on_the_machine(random_case(1, (40, 13), hidden_size=33))


@pytest.mark.parametrize(
    ("critic_keys", "kinds"),
    [
        (("map", "note"), ["grid", "text", "text", "conditioned"]),
        (("mission", "note"), ["grid", "text", "text", "grid"]),
    ],
)
def test_only_the_actors_texts_condition_and_only_its_grids(critic_keys, kinds):
    rng, grid, text = np.random.default_rng(0), spaces.Box(0, 5, (3, 3, 3), "u1"), spaces.Text(9)
    space = spaces.Dict({"map": grid, "mission": text, "note": text, "view": grid})
    case = case_of(space, 0, rng, (6, 5), condition_on_text=True, critic_keys=critic_keys)
    assert [encoder.kind for encoder in case.policy.description.encoders] == kinds
    assert_acts_as_torch(case, None, 0)
    assert_gradient_is_torchs(case, None, 0)
