"""The description says what the torch form builds, before anything is built."""

import pytest
from gymnasium import spaces

from tests.train.model.test_compiled_twin import random_case
from tests.train.networks import policy_of
from vecenv.config.names import BUILT_IN_CORES
from vecenv.config.settings import Config
from vecenv.rows.layout import Layout
from vecenv.train.model.cores import CORES

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element")


def assert_described(policy):
    built = {name: tuple(parameter.shape) for name, parameter in policy.named_parameters()}
    assert policy.description.parameter_shapes() == built
    assert policy.description.num_weights == policy.num_parameters


@pytest.mark.parametrize("core", BUILT_IN_CORES)
@pytest.mark.parametrize("seed", range(8))
def test_every_parameter_of_a_random_network_is_described(seed, core):
    assert_described(random_case(seed, (2, 1), core=core).policy)


@pytest.mark.parametrize(
    "shape", [(84, 84), (4, 84, 84), (40, 33, 3), (3, 32, 64), (2, 36, 36, 3), (36, 36, 3, 2)]
)
def test_so_is_every_parameter_of_an_image(shape):
    observations = Layout(spaces.Box(0, 255, shape, "uint8"), "observation", 8)
    policy = policy_of(Config(hidden_size=4), observations, Layout(spaces.Discrete(2), "action", 8))
    assert policy.description.has_images
    assert_described(policy)


def test_the_core_setting_takes_every_built_in_core():
    assert tuple(CORES) == BUILT_IN_CORES
