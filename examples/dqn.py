"""Another algorithm on the engine: double DQN, which learns CartPole in some seconds.

python examples/dqn.py

The engine resets an env in the step that ends its episode. So the observation that followed an
action is `final_obs` where the episode ended, and `obs` elsewhere.
"""

import copy

import numpy as np
import torch
from torch import nn

import vecenv

NUM_ENVS, STEPS = 32, 3000  # each step is one of every env, and one gradient step
CAPACITY, BATCH_SIZE = 50_000, 128
GAMMA, LEARNING_RATE, TARGET_EVERY = 0.99, 2e-3, 10


class ReplayBuffer:
    def __init__(self, size: int) -> None:
        # The observation, the action, the reward, whether it terminated, and the next observation.
        shapes = [(size,), (), (), (), (size,)]
        self.fields = [np.zeros((CAPACITY, *shape), np.float32) for shape in shapes]
        self.added = 0

    def add(self, *transitions: np.ndarray) -> None:
        places = (self.added + np.arange(NUM_ENVS)) % CAPACITY
        for field, values in zip(self.fields, transitions, strict=True):
            field[places] = values
        self.added += NUM_ENVS

    def sample(self, rng: np.random.Generator) -> list[torch.Tensor]:
        places = rng.integers(min(self.added, CAPACITY), size=BATCH_SIZE)
        return [torch.from_numpy(field[places]) for field in self.fields]


def loss_of(online: nn.Module, target: nn.Module, samples: list[torch.Tensor]) -> torch.Tensor:
    obs, actions, rewards, terminated, next_obs = samples
    with torch.no_grad():
        next_values = target(next_obs).gather(1, online(next_obs).argmax(1, keepdim=True))[:, 0]
        wanted = rewards + GAMMA * (1 - terminated) * next_values  # a truncation is no ending
    return nn.functional.mse_loss(online(obs).gather(1, actions.long()[:, None])[:, 0], wanted)


def main(seed: int = 1) -> None:
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    rng, returns = np.random.default_rng(seed), []
    with vecenv.make("CartPole-v1", NUM_ENVS, native=True, backend="serial") as envs:
        (size,), choices = envs.single_observation_space.shape, int(envs.single_action_space.n)
        layers = [nn.Linear(size, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
        online = nn.Sequential(*layers, nn.Linear(64, choices))
        target, replay = copy.deepcopy(online), ReplayBuffer(size)
        optimizer = torch.optim.Adam(online.parameters(), fused=True)

        batch = envs.reset(seed=seed)
        for step in range(1, STEPS + 1):
            with torch.no_grad():
                greedy = online(torch.from_numpy(batch.obs)).argmax(1).numpy()
            explores = rng.random(NUM_ENVS) < max(0.02, 1 - 4 * step / STEPS)
            actions = np.where(explores, rng.integers(choices, size=NUM_ENVS), greedy)

            obs, batch = batch.obs, envs.step(actions)
            ended = batch.terminated | batch.truncated
            next_obs = np.where(ended[:, None], batch.final_obs, batch.obs)
            replay.add(obs, actions, batch.rewards, batch.terminated, next_obs)
            returns += batch.episode_returns[ended].tolist()

            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / STEPS)
            optimizer.zero_grad()
            loss_of(online, target, replay.sample(rng)).backward()
            optimizer.step()
            if step % TARGET_EVERY == 0:
                target.load_state_dict(online.state_dict())
            if step % 500 == 0:
                print(f"step {step * NUM_ENVS:,}: return {np.mean(returns[-NUM_ENVS:]):.0f}")


if __name__ == "__main__":
    main()
