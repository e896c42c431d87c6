"""No two runs, resumes or evaluations share an env's seed."""

import gymnasium
import numpy as np
import pytest

from vecenv.train import evaluate
from vecenv.train.runtime.seeds import evaluation_seed, training_seed

seen = []


class Logged(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def reset(self, *, seed=None, options=None):
        seen.extend([] if seed is None else [seed])
        return super().reset(seed=seed, options=options)


def three_members():
    return gymnasium.vector.SyncVectorEnv([Logged] * 3)


@pytest.mark.parametrize("env", [Logged, three_members])
def test_runs_their_resumes_and_their_evaluations_each_have_seeds_of_their_own(fit, env):
    seen.clear()
    for seed in (1, 2):
        result, _ = fit(env, seed=seed, run_dir=f"run-{seed}")
        for steps in (300, 500):
            fit(env, run_dir=f"run-{seed}", resume=True, total_timesteps=steps)
        evaluate(result.agent, episodes=4)
    evaluate(result.agent, episodes=4, seed=2)
    streams = [seed for seed in seen if seed]  # the engine tries an env out with a seed of 0
    assert len(set(streams)) == len(streams) >= 2 * 4 * 4 + 4


def test_an_evaluation_with_a_seed_keeps_gymnasiums_rule(fit):
    agent = fit(Logged)[0].agent
    seen.clear()
    evaluate(agent, episodes=4, seed=7)
    assert [seed for seed in seen if seed] == [7, 8, 9, 10]


@pytest.mark.parametrize("first", [0, 10**6, 2**31 - 500, 2**32 - 1000])
def test_a_thousand_runs_lie_far_apart_and_within_an_int32(first):
    seeds = range(first, first + 1000)
    starts = [training_seed(x, 0) for x in seeds] + [evaluation_seed(x, 5) for x in seeds]
    assert np.diff(sorted(starts)).min() > 200_000
    assert min(starts) >= 2**29 and max(starts) + 10**7 < 2**31
