import numpy as np
from gymnasium import spaces

from tests.envs import Scripted
from tests.games import Table
from vecenv.engine.vec_env import engine_of
from vecenv.tools.random_actions import random_actions


class Unequal(Table):
    def action_space(self, agent):
        return spaces.Discrete({"north": 2, "east": 6, "south": 4}[agent])


def test_an_agent_with_no_legal_choice_draws_one_of_its_own_and_never_padding(start):
    spec = engine_of(start(Unequal, backend="serial")).spec
    masks = np.zeros((600, 6), np.bool_)
    actions = random_actions(spec, 600, masks, np.random.default_rng(0)).reshape(-1, 3)
    assert [set(own) for own in actions.T.tolist()] == [set(range(n)) for n in (2, 6, 4)]


def test_many_rows_of_a_box_begin_with_the_numbers_that_a_few_get(start):
    envs = start(lambda: Scripted(spaces.Discrete(2), spaces.Box(-1, 3, (2,))), backend="serial")
    spec = engine_of(envs).spec
    few, many = (random_actions(spec, rows, None, np.random.default_rng(0)) for rows in (5, 500))
    assert np.shape(many) == (500, 2) and np.array_equal(few, many[:5])
