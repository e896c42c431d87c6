"""Records BabyAI's own bot as a Minari dataset, for `--demos`. It needs the extra `demos`.

python examples/babyai_demos.py --episodes 10000
vecenv --env BabyAI-GoToLocal-v0 --preset babyai --native --demos babyai/GoToLocal-v0
"""

import argparse
import string
import warnings
from typing import Any

import gymnasium
import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minigrid.utils.baby_ai_bot import BabyAIBot

# Minari cannot store MiniGrid's own space of missions. `--demos` takes any Text in its place.
MISSIONS = spaces.Text(321, charset=string.ascii_lowercase + " ,")


FIRST_SEED = 10**6  # away from the small seeds that people evaluate with


class Bot(BabyAIBot):
    """In a few mazes the package's bot plans for ever. This one raises there instead."""

    def replan(self, action_taken: Any = None) -> Any:
        self.searches = 0
        return super().replan(action_taken)

    def _breadth_first_search(self, *args: Any, **kwargs: Any) -> Any:
        self.searches += 1
        assert self.searches <= 100, "it goes in circles"
        return super()._breadth_first_search(*args, **kwargs)


def play(env: gymnasium.Env, seed: int) -> EpisodeBuffer | None:
    """None unless the bot wins."""
    obs, _ = env.reset(seed=seed)
    bot, seen, steps, ended = Bot(env), [obs], [], False
    while not ended:
        try:
            action = int(bot.replan())
        except (AssertionError, TypeError):  # which is how the bot gives up
            return None
        obs, reward, terminated, truncated, _ = env.step(action)
        seen.append(obs)
        steps.append((action, float(reward), terminated, truncated))
        ended = terminated or truncated
    if not reward:
        return None
    actions, rewards, terminations, truncations = map(list, zip(*steps, strict=True))
    observations = {
        "direction": np.array([obs["direction"] for obs in seen]),
        "image": np.stack([obs["image"] for obs in seen]),
        "mission": [obs["mission"] for obs in seen],
    }
    return EpisodeBuffer(
        observations=observations,
        actions=actions,
        rewards=rewards,
        terminations=terminations,
        truncations=truncations,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--level", default="GoToLocal-v0", help="an id without its BabyAI-")
    parser.add_argument("--episodes", type=int, default=10_000)
    args = parser.parse_args()
    env = gymnasium.make(f"BabyAI-{args.level}")
    name = f"babyai/{env.spec.id.removeprefix('BabyAI-')}"
    if name in minari.list_local_datasets():
        parser.error(f"{name} exists. To record it again, first run: minari delete {name}")
    played = (play(env, FIRST_SEED + number) for number in range(args.episodes))
    if not (won := [episode for episode in played if episode]):
        parser.error(f"the bot cannot play {env.spec.id}")
    warnings.filterwarnings("ignore", module="minari")  # which asks for an author, and so on
    dataset = minari.create_dataset_from_buffers(
        name,
        won,
        observation_space=spaces.Dict({**env.observation_space, "mission": MISSIONS}),
        action_space=env.action_space,
        algorithm_name="BabyAIBot",
        description=f"The bot of the minigrid package on BabyAI-{args.level}",
    )
    print(f"{dataset.id}: {dataset.total_episodes} episodes won, {dataset.total_steps} steps")


if __name__ == "__main__":
    main()
