from functools import partial

import pytest
from gymnasium import spaces
from numpy._core.multiarray import get_handler_name

import vecenv
from tests.rows.test_recycling import COUNT, IMAGE, ZEROS, Film, faults_a_call


class Stereo(Film):
    observation_space = spaces.Dict(left=IMAGE, right=IMAGE)

    def reset(self, *, seed=None, options=None):
        return dict.fromkeys(self.observation_space, super().reset()[0]), {}

    def step(self, action):
        frame, *rest = super().step(action)
        return dict.fromkeys(self.observation_space, frame), *rest


@pytest.mark.parametrize("name", ["GymnasiumVectorEnv", "SB3VecEnv"])
@pytest.mark.parametrize("factory", [Film, Stereo])
def test_the_drop_ins_recycle_their_copies(name, factory):
    envs = getattr(vecenv.compat, name)([factory] * COUNT, backend="serial")
    envs.reset()
    kept = envs.step(ZEROS)[0]
    faults = faults_a_call(partial(envs.step, ZEROS))
    envs.close()
    assert faults < 20
    for image in kept.values() if factory is Stereo else [kept]:
        assert (image == 2).all() and get_handler_name(image) == "vecenv_recycling"
    assert get_handler_name() == "default_allocator"  # the user's own arrays are left alone
