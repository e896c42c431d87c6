"""An Agent inside envs, as an opponent: its samples follow from each env's own seed."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import vecenv
from tests.train.conftest import SMALL
from vecenv.train import load_agent, train

ENVS, MOVES = 4, 5
ZEROS = np.zeros(1, np.float32)


def moves_of(agent):
    return tuple(int(agent.act(ZEROS)[0]) for _ in range(MOVES))


class Game(gymnasium.Env):
    """Its info has the moves of each of its opponents, and a number that the env itself drew."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(500)

    def __init__(self, **opponents):
        self.opponents, self.guest = opponents, None

    def play(self):
        seated = self.opponents | ({"guest": self.guest} if self.guest else {})
        moves = {name: moves_of(agent) for name, agent in seated.items()}
        return moves | {"own": self.np_random.random()}

    def play_in_a_thread(self):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self.play).result()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return ZEROS, self.play()

    def step(self, action):
        return ZEROS, 0.0, False, False, self.play()


class Solitaire(ParallelEnv):
    metadata = {}
    possible_agents = agents = ("solo",)

    def __init__(self, opponent):
        self.opponent = opponent

    def observation_space(self, agent):
        return Game.observation_space

    def action_space(self, agent):
        return Game.action_space

    def reset(self, seed=None, options=None):
        return {"solo": ZEROS}, {}

    def step(self, actions):
        return {"solo": ZEROS}, {}, {}, {}, {"solo": {"opponent": moves_of(self.opponent)}}


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("opponent")
    return train(Game, **SMALL, total_timesteps=32, run_dir=folder, quiet=True).run_dir


@pytest.fixture
def agent(run_dir):
    return load_agent(run_dir)


def episode(envs, seed):
    """Each env's infos, from a reset and a step."""
    batches = envs.reset(seed=seed), envs.step(np.zeros(envs.num_envs, np.int64))
    return [[batch.infos[env] for batch in batches] for env in range(envs.num_envs)]


def assert_all_differ(infos):
    moves = [moves for info in infos for name, moves in info.items() if name != "own"]
    assert len(set(moves)) == len(moves) > 1


def test_opponents_differ_and_follow_the_envs_seeds_however_they_got_there(start, agent, run_dir):
    def build(bound, keyword):
        return Game(closure=agent, loaded=load_agent(run_dir), bound=bound, keyword=keyword)

    factory = partial(build, agent)
    played = []
    for backend, workers in [("serial", 1), ("serial", 4), ("multiprocessing", 2)]:
        settings = {"backend": backend, "num_workers": workers, "env_kwargs": {"keyword": agent}}
        envs = start(factory, ENVS, **settings)
        envs.set_attr("guest", agent)
        first, other, again = (episode(envs, seed) for seed in (1, 100, 1))
        assert len(first[0][0]) == 6
        assert_all_differ(info for env in first + other for info in env)
        assert again == first
        played.append(first)
    assert played[0] == played[1] == played[2]


def test_an_envs_opponent_depends_on_its_seed_and_not_on_its_place(start, agent):
    envs = start(partial(Game, opponent=agent), 3, backend="serial")
    first, second, third = episode(envs, [7, 8, 7])
    assert first == third != second


def test_resetting_one_env_leaves_the_others_opponents_alone(start, agent):
    envs = start(partial(Game, opponent=agent), 2, backend="serial")
    envs.reset(seed=1)
    undisturbed = envs.call("play")
    envs.reset(seed=1)
    envs.reset(seed=[50], env_ids=[0])
    first, second = envs.call("play")
    assert first["opponent"] != undisturbed[0]["opponent"]
    assert second == undisturbed[1]


@pytest.mark.parametrize("seed", [None, 1])
def test_neither_a_new_copy_nor_an_unseeded_reset_replays_moves(start, agent, seed):
    envs = start(Game, ENVS, backend="serial")
    envs.reset(seed=seed)
    infos = []
    for _ in range(3):
        envs.set_attr("guest", agent)
        infos += envs.call("play")
        infos += envs.reset().infos.values()
    assert_all_differ(infos)


def test_snapshots_from_a_callback_play_anew_and_the_run_repeats(fit):
    def run():
        infos = []

        def callback(run):
            run.envs.set_attr("guest", run.agent)
            infos.extend(run.envs.call("play"))

        fit(Game, callback=callback, learning_rate=0)
        return infos

    infos = run()
    assert len(infos) > ENVS
    assert_all_differ(infos)
    assert run() == infos


def test_opponents_in_pettingzoo_envs_differ_and_repeat(start, agent):
    envs = start(Solitaire, ENVS, backend="serial", env_kwargs={"opponent": agent})

    def first_step():
        envs.reset(seed=1)
        return list(envs.step(np.zeros(ENVS, np.int64)).infos.values())

    assert_all_differ(infos := first_step())
    assert first_step() == infos


def test_an_env_may_play_its_opponent_in_a_thread(start, agent):
    envs = start(Game, ENVS, backend="serial", env_kwargs={"opponent": agent})
    envs.reset(seed=1)
    in_threads = envs.call("play_in_a_thread")
    assert_all_differ(in_threads)
    envs.reset(seed=1)
    assert envs.call("play") == in_threads


def test_an_opponent_leaves_the_envs_own_numbers_alone(start, agent):
    def own_numbers(factory):
        played = episode(start(factory, ENVS, backend="serial"), 1)
        return [info["own"] for env in played for info in env]

    assert own_numbers(partial(Game, opponent=agent)) == own_numbers(Game)


def test_playing_in_envs_does_not_change_an_agents_samples_in_your_own_loop(agent):
    untouched = copy.deepcopy(agent)
    with vecenv.make(lambda: Game(opponent=agent), ENVS, backend="serial") as envs:
        episode(envs, 1)
        assert moves_of(agent) == moves_of(untouched)
