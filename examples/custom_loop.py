"""A training loop on the engine alone, with no torch: the cross-entropy method on CartPole."""

import numpy as np

import vecenv

POPULATION, ELITE = 64, 8

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    mean, std = np.zeros(4), np.ones(4)
    with vecenv.make("CartPole-v1", num_envs=POPULATION) as envs:
        for generation in range(6):
            weights = rng.normal(mean, std, (POPULATION, 4))  # a linear policy for each env
            returns = np.full(POPULATION, np.nan)
            batch = envs.reset(seed=generation * POPULATION)
            while np.isnan(returns).any():
                batch = envs.step((np.sum(weights * batch.obs, axis=1) > 0).astype(np.int64))
                first_ending = (batch.terminated | batch.truncated) & np.isnan(returns)
                returns[first_ending] = batch.episode_returns[first_ending]
            elite = weights[np.argsort(returns)[-ELITE:]]
            mean, std = elite.mean(0), elite.std(0) + 0.01
            print(f"generation {generation}: mean return {returns.mean():.0f}")
